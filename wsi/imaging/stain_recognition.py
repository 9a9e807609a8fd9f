"""Classification of a slide's stain from the color distribution of its tissue.

The features are fractions of the stained area, so a small area of dense ink has little weight.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.types import Array

CLASSES = (
    *("he", "dab", "hematoxylin", "red_chromogen"),
    *("trichrome", "giemsa", "pas", "green", "silver"),
)
"""`hematoxylin` is a violet counterstain alone, which H&E with no visible eosin resembles."""
MIN_PIXEL_COUNT = 200

_MAX_PIXEL_COUNT, _MIN_STRIDE = 30_000, 4
_STAINED_OD = 0.06
# The darkness percentiles that separate background, cytoplasm and nuclei.
_TIER_PERCENTILES = (45, 85)
_BIN_COUNT, _BIN_SIGMA = 14, 0.7
# Near gray, where hematoxylin and DAB mix, the histogram has the highest resolution.
_CHROMATICITY_SCALE = 0.3
_CHROMATICITY_AXES = np.array([[1, 0, -1], [-0.5, 1, -0.5]], np.float32).T
_QUANTILES = np.array([0.02, 0.15, 0.5, 0.85, 0.98])


def sample_densities(rgb: Array, glass: Array) -> Array:
    """Return the (n, 3) optical densities of the stained pixels on a grid over `rgb`."""
    stride = max(int(np.sqrt(rgb[..., 0].size / _MAX_PIXEL_COUNT)), _MIN_STRIDE)
    return select_stained(stains.compute_density(rgb[::stride, ::stride].reshape(-1, 3), glass))


def select_stained(densities: Array) -> Array:
    red, green, blue = densities.T
    return densities[np.maximum(np.maximum(red, green), blue) > _STAINED_OD]


def compute_color_features(densities: Array) -> Array:
    """Return the darkness quantiles of `densities`, and the chromaticities in each of its tiers."""
    densities = densities.clip(0).astype(np.float32)
    darkness = densities @ np.ones(3, np.float32)
    order = np.argsort(darkness, kind="stable")
    chromaticities = np.tanh(
        (densities @ _CHROMATICITY_AXES / darkness[:, None])[order] / _CHROMATICITY_SCALE
    )
    tiers = np.split(chromaticities, np.multiply(_TIER_PERCENTILES, len(order)) // 100)
    features = [np.log(_get_quantiles(darkness[order])) / 2]
    for tier in tiers:
        features += [_get_quantiles(np.sort(tier, 0)).ravel(), _compute_histogram(tier).ravel()]
    return np.concatenate(features).astype(np.float32)


def _get_quantiles(sorted_values: Array) -> Array:
    return sorted_values[(_QUANTILES * len(sorted_values)).astype(int)]


def _compute_histogram(chromaticities: Array) -> Array:
    """Return the cube root of the smoothed histogram, which emphasizes rare colors such as DAB."""
    counts = cv2.calcHist([chromaticities[None]], [0, 1], None, [_BIN_COUNT] * 2, [-1, 1.001] * 2)
    return np.cbrt(cv2.GaussianBlur(counts, (3, 3), _BIN_SIGMA) / len(chromaticities))


def predict_stain(densities: Array, weights: Mapping[str, Array]) -> dict[str, float]:
    """Return the probability of each of `CLASSES`, given at least `MIN_PIXEL_COUNT` densities.

    `weights` are the arrays of a ``stains`` model: a perceptron with one hidden layer.
    """
    hidden = compute_color_features(densities) @ weights["hidden_weights"] + weights["hidden_bias"]
    logits = hidden.clip(0) @ weights["output_weights"] + weights["output_bias"]
    odds = np.exp(logits - logits.max())
    return dict(zip(CLASSES, (odds / odds.sum()).tolist(), strict=True))
