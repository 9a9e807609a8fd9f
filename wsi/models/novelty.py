"""Novelty detection: the distance of a feature vector from the training distribution."""

from collections.abc import Iterable

import numpy as np

from wsi.models import Model
from wsi.types import Array

WHITENING_KEY = "novelty/whitening"
_CLIP = 10
# Added to the covariance diagonal, because there may be fewer windows than features.
_RIDGE = 1e-4
# The novelty threshold is `_MARGIN` times this quantile of the held-out scores.
_MARGIN, _QUANTILE = 1.4, 0.95


def get_whitening(model: Model) -> Array:
    return model.arrays[WHITENING_KEY]


def fit_whitening(z: Array, ridge: float = _RIDGE) -> Array:
    """Return a matrix that decorrelates the standardized features `z`, with unit variance."""
    z = z.clip(-_CLIP, _CLIP)
    covariance = z.T @ z / len(z) + ridge * np.eye(z.shape[1])
    return np.linalg.cholesky(np.linalg.inv(covariance)).astype(np.float32)


def compute_novelty_score(z: Array, whitening: Array) -> Array:
    """Compute the Mahalanobis distance of each row of `z`, as a root mean square.

    A network produces features of typical magnitude for any image, but typical correlations only
    for tissue.
    """
    whitened = z.clip(-_CLIP, _CLIP) @ whitening
    return np.sqrt(np.mean(whitened**2, 1))


def fit_novelty_threshold(z: Array, folds: Iterable[Array]) -> float:
    """Compute the novelty threshold out of fold, because in-sample distances are too small."""
    scores = [compute_novelty_score(z[held_out], fit_whitening(z[~held_out])) for held_out in folds]
    return _MARGIN * float(np.quantile(np.concatenate(scores), _QUANTILE))
