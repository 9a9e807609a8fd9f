"""A stored classifier: one quadratic form per class, for QDA and logistic regression alike."""

from typing import NamedTuple, Self

import numpy as np

from wsi.grading.features import NUCLEAR_FAMILIES
from wsi.grading.parameters import PATTERNS
from wsi.models import Model
from wsi.types import Array

CLIP = 4.0


class Classifier(NamedTuple):
    features: Array
    classes: Array
    """Indices into `PATTERNS`."""
    centre: Array
    spread: Array
    quadratic: Array
    linear: Array
    constant: Array

    @classmethod
    def from_model(cls, model: Model) -> Self:
        return cls(**model.get_array_group("classifier"))

    @property
    def uses_nuclei(self) -> bool:
        return any(
            np.strings.startswith(self.features, family).any() for family in NUCLEAR_FAMILIES
        )

    def standardize(self, values: Array) -> Array:
        """Return the z-scores of `values`. A missing feature gets 0, the training mean."""
        return np.nan_to_num((values - self.centre) / self.spread)

    def predict_probabilities(self, values: Array) -> Array:
        """Return probabilities of shape (window, pattern); 0 for patterns absent from training."""
        z = self.standardize(values).clip(-CLIP, CLIP)
        scores = z @ self.linear.T + self.constant
        if self.quadratic.size:
            scores += ((z @ self.quadratic) * z).sum(-1).T
        odds = np.exp(scores - scores.max(1, keepdims=True))
        probabilities = np.zeros((len(values), len(PATTERNS)))
        probabilities[:, self.classes] = odds / odds.sum(1, keepdims=True)
        return probabilities
