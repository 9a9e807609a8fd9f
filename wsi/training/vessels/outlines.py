"""Conversion of point and line annotations to instance labels for training."""

import cv2
import numpy as np
import shapely
from scipy import ndimage
from skimage import segmentation

from wsi.imaging import morphology
from wsi.training.vessels import examples
from wsi.training.vessels.examples import UNKNOWN, Example
from wsi.types import Array
from wsi.vessels import staining
from wsi.vessels.evaluation import MATCH_DISTANCE_UM, MarkedField

# Wall thresholds, as fractions of the reference density and of the local peak.
_WALL_THRESHOLD, _FAINT_THRESHOLD, _PEAK_FRACTION, _PEAK_UM = 0.36, 0.2, 0.4, 3.2
# Gaps of up to twice each radius are closed in turn, until a mark's lumen is enclosed.
_CLOSING_RADII_UM = 1, 2, 3.2, 5
_MIN_LUMEN_UM2, _MAX_LUMEN_UM2, _MAX_PORE_UM2 = 12, 20_000, 60
# Stain below `_STRONG_THRESHOLD` is included only within `_FAINT_RADIUS_UM` of strong stain, a
# lumen or a mark.
_STRONG_THRESHOLD, _FAINT_RADIUS_UM = 0.6, 4
_OPEN_LUMEN_UM = 36


def create_marked_example(field: MarkedField) -> Example:
    return examples.create_vessel_example(field.amounts, segment_marked_vessels(field))._replace(
        is_real=True
    )


def segment_marked_vessels(field: MarkedField) -> Array:
    """Label each mark's enclosing lumen and the stain that is geodesically nearest to it."""
    dab = staining.decode_amount(field.amounts[..., 0])
    seeds = _rasterize_marks(field.marks, dab.shape)
    threshold = np.where(
        morphology.dilate_mask(seeds > 0, 2 * MATCH_DISTANCE_UM), _FAINT_THRESHOLD, _WALL_THRESHOLD
    )
    peak = cv2.dilate(dab, morphology.make_disk(_PEAK_UM))
    wall = (dab > _PEAK_FRACTION * peak) & (
        (dab > _WALL_THRESHOLD) | ((dab > threshold) & (peak < _STRONG_THRESHOLD))
    )
    seeds = _add_lumina(seeds, wall)
    wall &= morphology.dilate_mask((dab > _STRONG_THRESHOLD) | (seeds > 0), _FAINT_RADIUS_UM)
    body = morphology.close_mask(wall | (seeds > 0), 1)
    body = ~morphology.remove_small_objects(~body, _MAX_PORE_UM2, connectivity=4)
    # Stain that extends from outside the annotated area may belong to an unmarked vessel.
    outside_label = len(field.marks) + 1
    seeds[~morphology.dilate_mask(field.marked, 2 * MATCH_DISTANCE_UM) & body & (seeds == 0)] = (
        outside_label
    )
    labels = segmentation.watershed(np.zeros(dab.shape), seeds, mask=body)
    for label, box in enumerate(ndimage.find_objects(labels, outside_label - 1), 1):
        if box:
            window = labels[box]
            window[ndimage.binary_fill_holes(window == label) & (window == 0)] = label
    stained = np.bincount(labels[wall & (labels > 0)], minlength=outside_label + 1) > 0
    # A mark with no connected stain lies in a lumen of unknown extent.
    open_lumen = morphology.dilate_mask((seeds > 0) & ~stained[labels], _OPEN_LUMEN_UM)
    unknown = (open_lumen & ~stained[labels]) | (labels == outside_label) | ~field.marked
    return np.where(unknown, UNKNOWN, labels)


def _rasterize_marks(marks: Array, shape: tuple[int, ...]) -> Array:
    seeds = np.zeros(shape, np.int32)
    for label, mark in enumerate(marks, 1):
        path = shapely.get_coordinates(mark).astype(np.int32).repeat(2, 0)
        cv2.polylines(seeds, [path], False, (label,), 2)
    return seeds


def _add_lumina(seeds: Array, wall: Array) -> Array:
    """Return `seeds` with each enclosed space that contains exactly one mark assigned to it."""
    seeds, pending = seeds.copy(), (seeds > 0) & ~wall
    for radius in _CLOSING_RADII_UM:
        non_wall = ~morphology.dilate_mask(wall, radius - 1) & ~morphology.close_mask(wall, radius)
        _, spaces, stats, _ = cv2.connectedComponentsWithStats(
            non_wall.view(np.uint8), connectivity=4
        )
        area = stats[:, cv2.CC_STAT_AREA]
        for space in np.unique(spaces[pending & non_wall]):
            space_mask = spaces == space
            marks = np.unique(seeds[pending & space_mask])
            if _MIN_LUMEN_UM2 <= area[space] <= _MAX_LUMEN_UM2 and len(marks) == 1:
                seeds[morphology.dilate_mask(space_mask, radius) & ~wall & (seeds == 0)] = marks[0]
                pending &= ~space_mask
    return seeds
