"""Detection of blur and dark folds on the cell grid. `folds` detects pale, straight folds."""

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.types import Array

# Ratio of squared second differences at 1 µm to those at 3 µm: 1/81 for pure blur, about 0.1 for
# sharp tissue.
_MAX_BLUR_RATIO = 0.035
# Squared second differences per pixel, in gray levels².
_NOISE_ENERGY, _MIN_CONTRAST = 5.0, 25.0
_MIN_COUNTERSTAIN_OD, _MIN_BLURRED_CELLS = 0.012, 24

# A fold's density exceeds _FOLD_FACTOR * the reference tissue density + _FOLD_EXCESS_OD.
_FOLD_FACTOR, _FOLD_EXCESS_OD = 1.5, 0.01
_MIN_FOLD_ELONGATION, _MAX_FOLD_WIDTH_UM, _MIN_FOLD_LENGTH_UM = 4, 320, 300


def detect_blur(
    fine_energy: Array, coarse_energy: Array, pixel_count: Array, counterstain: Array, tissue: Array
) -> Array:
    """Return the mask of large, stained areas that have contrast but no fine detail.

    `fine_energy` and `coarse_energy` are sums of squared second differences over `pixel_count`
    pixels.
    """
    lacks_detail = (fine_energy - _NOISE_ENERGY * pixel_count < _MAX_BLUR_RATIO * coarse_energy) & (
        coarse_energy > _MIN_CONTRAST * pixel_count
    )
    cores = morphology.open_mask(lacks_detail & tissue & (counterstain > _MIN_COUNTERSTAIN_OD), 1.5)
    blurred = morphology.close_mask(morphology.remove_small_objects(cores, _MIN_BLURRED_CELLS), 2.3)
    # Sharp detail at the edge of the averaging window erodes the mask by one cell.
    return morphology.dilate_mask(blurred, 1) & tissue


def detect_dark_folds(
    counterstain: Array, min_density: Array, tissue: Array, cell_um: float
) -> Array:
    """Return the mask of elongated bands with a high mean and minimum counterstain density.

    Dense tumor and lymphoid aggregates are equally dark, but are not elongated.
    """
    if not tissue.any():
        return tissue
    dense = (
        tissue
        & _exceeds_fold_threshold(counterstain, tissue, 75)
        & _exceeds_fold_threshold(min_density, tissue, 50)
    )
    dense = morphology.open_mask(morphology.close_mask(dense, 1.5), 1)
    # The averaging window erodes the bands by one cell.
    return morphology.dilate_mask(_select_bands(dense, cell_um), 1) & tissue


def _exceeds_fold_threshold(density: Array, tissue: Array, percentile: float) -> Array:
    reference_density = max(float(np.percentile(density[tissue], percentile)), 0)
    return density > _FOLD_FACTOR * reference_density + _FOLD_EXCESS_OD


def _select_bands(mask: Array, cell_um: float) -> Array:
    """Return the connected components of `mask` that are long and narrow."""
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 5)
    width = np.zeros(count, np.float32)
    np.maximum.at(width, labels[mask], 2 * distance[mask])
    length = np.hypot(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT])
    is_band = (
        (length > _MIN_FOLD_ELONGATION * width)
        & (width * cell_um < _MAX_FOLD_WIDTH_UM)
        & (length * cell_um > _MIN_FOLD_LENGTH_UM)
    )
    return is_band[labels] & mask
