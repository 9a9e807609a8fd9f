"""The evidence images that the contour model follows, and their computation without a network."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.types import Array

LOGIT_STEP = 6 / 128
TYPE_CELL_PX = 4
ZERO_LOGIT = 127.5
MAX_DEPTH = 65535


class Evidence(NamedTuple):
    inside: Array
    """uint8 log-odds that a pixel is nuclear, in steps of `LOGIT_STEP` from `ZERO_LOGIT`."""
    depth: Array
    """uint16 depth: up to `MAX_DEPTH` at the center of a nucleus, and low on its boundary."""
    types: Array | None = None
    """uint8 (y, x, class): logits in steps of `LOGIT_STEP`, on cells of `TYPE_CELL_PX`."""


# The constants were chosen on training images. Lengths are pixels of the analysis plane.
_CHANNEL_WEIGHTS = np.array([[1, -0.12, -0.37]], np.float32)
# On DAB slides, both blue and brown nuclei must have high channel values.
_DAB_CHANNEL_WEIGHTS = np.array([[0.6, 0.2, 0]], np.float32)
_COMPRESSION = 0.85
_MIN_RANGE = 0.127
_BACKGROUND_WINDOW, _BACKGROUND_WEIGHT = (17, 17), 0.4
_LEVEL, _GAIN = 0.24, 7.4


class StainRange(NamedTuple):
    """The channel values of cytoplasm (`low`) and the darkest nuclei (`high`) of one slide."""

    low: float
    high: float
    weights: Array


def _compute_channel(rgb: Array, weights: Array) -> Array:
    """Return the smoothed sum of the compressed optical densities of `rgb`, with `weights`."""
    lookup_table = (-np.log10((np.arange(256) + 1) / 256)) ** _COMPRESSION
    return morphology.apply_gaussian_filter(
        cv2.transform(cv2.LUT(rgb, lookup_table.astype(np.float32)), weights), 0.7
    )


def estimate_stain_range(sample: Array, dab: bool = False) -> StainRange:
    """Estimate the channel range from percentiles of the RGB `sample`."""
    weights = _DAB_CHANNEL_WEIGHTS if dab else _CHANNEL_WEIGHTS
    low, high = np.percentile(
        _compute_channel(sample, weights)[::2, ::2], [27, 90 if dab else 98.5]
    )
    return StainRange(float(low), float(max(high, low + _MIN_RANGE)), weights)


def compute_stain_evidence(rgb: Array, mask: Array, stain: StainRange) -> Evidence:
    """Compute the evidence within `mask` from local contrast and the distance to the boundary."""
    channel = _compute_channel(rgb, stain.weights)
    scaled = np.clip((channel - stain.low) / (stain.high - stain.low), -0.15, 1.6) * mask
    background = cv2.blur(cv2.blur(scaled, _BACKGROUND_WINDOW), _BACKGROUND_WINDOW)
    contrast = scaled - np.float32(_BACKGROUND_WEIGHT) * background - np.float32(_LEVEL)
    inside = np.clip(ZERO_LOGIT + contrast * (_GAIN / LOGIT_STEP), 0, 255).astype(np.uint8) * mask
    distance = cv2.distanceTransform((inside > ZERO_LOGIT).view(np.uint8), cv2.DIST_L2, 3)
    height = 0.1 + 0.3 * contrast.clip(0.2, 0.9) + 0.027 * np.minimum(distance, 10)
    # A difference of Gaussians peaks on each lobe of a clump, where distance alone may not.
    clipped_contrast = contrast.clip(-0.2, 0.25)
    lobes = morphology.apply_gaussian_filter(
        clipped_contrast, 2.5
    ) - morphology.apply_gaussian_filter(clipped_contrast, 5)
    depth = morphology.apply_gaussian_filter(height, 1.5) + 0.6 * lobes
    return Evidence(inside, (depth.clip(0, 1) * MAX_DEPTH).astype(np.uint16))
