"""The invasive margin of a tumor mask: the band along its border with host tissue."""

import cv2
import numpy as np

from wsi.imaging.boxes import Box
from wsi.imaging.morphology import compute_distance_transform, dilate_mask
from wsi.types import Array

# Objects at the edge of the tissue can have their centers this many cells outside its mask.
_TISSUE_PADDING_CELLS = 3


def find_host_tissue(tumor: Array, other_tissue: Array, min_width: float) -> Array:
    """Return the part of the mask `other_tissue` that surrounds the mask `tumor`.

    It omits areas that the tumor encloses, and strips narrower than `min_width` cells, such as
    septa and the strip between an outline and the edge of the tissue.
    """
    labels = cv2.connectedComponents(np.pad(~tumor, 1, constant_values=True).view(np.uint8))[1]
    candidates = np.pad(other_tissue, 1) & (labels == labels[0, 0])
    disk_centers = _find_disk_centers(candidates, min_width)
    if not disk_centers.any():
        return np.zeros_like(tumor)
    host: Array = candidates & (compute_distance_transform(~disk_centers) <= (min_width + 1) / 2)
    return host[1:-1, 1:-1].copy()


def find_tumor_bed(tumor: Array, enclosed_tissue: Array, min_width: float) -> Array:
    """Return `tumor` with the `enclosed_tissue` between its nests, without narrow islands.

    An island of a few cells, often an error of a model, would otherwise have a full margin.
    """
    bed = tumor | enclosed_tissue
    count, labels = cv2.connectedComponents(bed.view(np.uint8))
    is_wide = np.zeros(count, np.bool_)
    is_wide[labels[_find_disk_centers(bed, min_width)]] = True
    return is_wide[labels] & bed


def _find_disk_centers(mask: Array, diameter: float) -> Array:
    """Return the cells at which a disk of `diameter` cells fits in `mask`."""
    return compute_distance_transform(mask) >= (diameter + 1) / 2


def compute_margin_mask(tumor: Array, host: Array, tissue: Array, radius: float) -> Array:
    """Return the cells within `radius` cells of the border between `tumor` and `host`.

    The band is confined to the connected fragment of `tissue` that contains the border.
    """
    tumor = tumor & tissue
    border = (tumor & dilate_mask(host, 1)) | (host & dilate_mask(tumor, 1))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(tissue.view(np.uint8))
    margin = np.zeros_like(tissue)
    for label in np.unique(labels[border]).tolist():
        left, top, width, height = statistics[label, :4].tolist()
        box = Box(top, left, top + height, left + width).expand(_TISSUE_PADDING_CELLS)
        window = (box & Box.from_shape(tissue.shape)).slices
        fragment = labels[window] == label
        padded_fragment = fragment | (
            dilate_mask(fragment, _TISSUE_PADDING_CELLS) & ~tissue[window]
        )
        # The centers of the border's cells are half a cell from the border itself.
        distances = compute_distance_transform(~(border[window] & fragment)) + 0.5
        margin[window] |= padded_fragment & (distances <= radius)
    return margin
