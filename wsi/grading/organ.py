"""Recognition of prostate among other organs, from the tissue encoder's features of a specimen."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from wsi import models
from wsi.models import Model
from wsi.types import Array

REVIEW_REASON = "it does not look like prostate"


class OrganClassifier(NamedTuple):
    """A linear classifier. It is stored with its network, so every model on that network has it."""

    weights: Array
    min_score: Array
    """The lowest score of prostate when the classifier was calibrated, as a scalar."""
    tolerance: Array = np.array(0.0)
    """The amount by which a derived model lowers `min_score`. It is not inherited."""

    @classmethod
    def from_network(cls, network: Model) -> Self | None:
        arrays = network.get_array_group("organ")
        return cls(**arrays) if arrays else None

    def add_to_network(self, network: Model) -> Model:
        arrays = models.prefix_arrays("organ", self._asdict())
        return replace(network, arrays={**network.arrays, **arrays})

    def is_prostate(self, values: Array, tissue_fractions: Array) -> bool:
        return bool(self.compute_score(values, tissue_fractions) >= self.min_score - self.tolerance)

    def compute_score(self, values: Array, tissue_fractions: Array) -> float:
        """Return the score of a specimen with the (window, feature) encoder features `values`."""
        return float(np.average(values @ self.weights, weights=tissue_fractions))
