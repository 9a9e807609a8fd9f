"""A linear classifier of cell features, and the model arrays that store it."""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from wsi.models import Model, novelty, prefix_arrays
from wsi.types import Array

CONTEXT_UM = 40.0
# A cell is uncertain if the odds of its first class against its second are lower than this.
_CERTAIN_ODDS = 2.0


class CellClassifier(NamedTuple):
    """Class logits, and the distance from the training slides, of feature vectors."""

    weights: Array
    """(scale, feature, class), for the features smoothed locally and over `CONTEXT_UM`."""
    intercepts: Array
    mean: Array
    """The mean of the tissue encoder's features, which are the first in a vector."""
    whitening: Array

    @classmethod
    def from_model(cls, model: Model) -> Self:
        return cls(**model.get_array_group("classifier"))

    def to_arrays(self) -> dict[str, Array]:
        return prefix_arrays("classifier", self._asdict())

    def compute_logits(self, features: Array) -> Array:
        """Return the (n, class) logits of the smoothed (n, scale, feature) `features`."""
        return np.tensordot(features, self.weights) + self.intercepts

    def compute_logit_terms(self, features: Array) -> Array:
        """Return the term of each scale and class, as the last axis, for unsmoothed `features`.

        Smoothing is linear, so it can be applied to these few terms instead of the features.
        """
        local_terms, context_terms = (features @ weights for weights in self.weights)
        return np.concatenate([local_terms + self.intercepts, context_terms], -1)

    def compute_novelty(self, features: Array) -> Array:
        """Return the Mahalanobis distance of each of the (n, feature) `features`."""
        centered = features[:, : len(self.mean)] - self.mean
        return novelty.compute_novelty_score(centered, self.whitening)


def compute_probabilities(logits: Array) -> Array:
    """Return the probabilities of the `logits`, whose first axis is the class."""
    return special.softmax(logits, 0)


def find_uncertain_cells(logits: Array) -> Array:
    """Return the mask of the cells whose two highest `logits`, along the first axis, are close."""
    second, first = np.sort(logits, 0)[-2:]
    return first - second < np.log(_CERTAIN_ODDS)
