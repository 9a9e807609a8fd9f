"""Classification of a slide with round objects as a tissue microarray or not."""

import cv2
import numpy as np
import scipy

from wsi.imaging import morphology
from wsi.tma.cores import CoreFits, sample_image
from wsi.types import Array

# The minimum disk coverage of an intact core, and the minimum fraction of intact cores.
_INTACT_COVERAGE, _MIN_INTACT_FRACTION = 0.7, 0.4
# A few round objects can occur by chance, so they need a higher score.
_FEW_CORES, _MIN_SCORE, _MIN_SCORE_OF_FEW = 5, 0.55, 0.68
_MIN_FRACTION_IN_CORES = 0.87
# Lengths in units of the typical core's radius.
_MAX_NECK_DEPTH, _CORE_EXTENT = 0.5, 1.2
_LINE_RADIUS_DIVISOR, _MAX_LINE_RADIUS_PX = 6, 4


def is_microarray(fits: CoreFits, centers: Array) -> bool:
    """Return whether two or more distinct, round cores contain nearly all of the foreground."""
    intact_centers = centers[fits.sample_coverage(centers) > _INTACT_COVERAGE]
    if len(intact_centers) < max(2, _MIN_INTACT_FRACTION * len(centers)):
        return False
    min_score = _MIN_SCORE if len(intact_centers) > _FEW_CORES else _MIN_SCORE_OF_FEW
    return bool(
        np.median(sample_image(fits.score, intact_centers)) > min_score
        and _compute_neck_depth(fits, centers) < _MAX_NECK_DEPTH
        and _is_foreground_in_cores(fits, centers)
    )


def _compute_neck_depth(fits: CoreFits, centers: Array) -> float:
    """Return the median foreground depth midway between nearest `centers`, in core radii."""
    _, nearest = scipy.spatial.KDTree(centers).query(centers, 2)
    midpoints = (centers + centers[nearest[:, 1]]) / 2
    depth = cv2.distanceTransform(fits.foreground.view(np.uint8), cv2.DIST_L2, 5)
    return float(np.median(sample_image(depth, midpoints)) / fits.radius)


def _is_foreground_in_cores(fits: CoreFits, centers: Array) -> bool:
    """Return whether the cores contain the foreground, excluding thin lines, at a stride of 2."""
    line_radius = min(max(fits.radius / _LINE_RADIUS_DIVISOR, 1), _MAX_LINE_RADIUS_PX)
    thick = morphology.open_mask(fits.foreground, line_radius)
    points = np.argwhere(thick[::2, ::2])[:, ::-1] * 2.0
    distances, _ = scipy.spatial.KDTree(centers).query(points)
    return bool(
        (distances < _CORE_EXTENT * fits.radius).sum() > _MIN_FRACTION_IN_CORES * len(points)
    )
