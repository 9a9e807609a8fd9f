"""Density maps on a grid whose cell size is the subimage stride.

Densities are normalized by tissue area, so they do not decrease at tissue edges.
"""

import cv2
import numpy as np

from wsi.types import Array

CELL_UM = 75.0
_SMOOTHING_UM = 125.0
_MIN_TISSUE_FRACTION = 0.1


def resample_sums(sums: Array, cell_um: float, shape: tuple[int, int]) -> Array:
    """Redistribute `sums` over cells of `cell_um` to a map of `shape`, in proportion to area."""
    # Each iteration resamples axis 0 and transposes, so two iterations restore the axis order.
    for length in shape:
        cumulative = np.concatenate([np.zeros((1, sums.shape[1])), sums.cumsum(0, np.float64)])
        edges = np.minimum(np.arange(length + 1) * CELL_UM / cell_um, len(sums))
        lower_index = np.minimum(edges.astype(np.intp), len(sums) - 1)
        sums = np.diff(
            cumulative[lower_index] + (edges - lower_index)[:, None] * sums[lower_index], axis=0
        ).T
    return sums


def compute_density_maps(
    points: Array, tissue_um2: Array, stained_um2: Array, cell_um: float, shape: tuple[int, int]
) -> dict[str, Array]:
    tissue, stained = (resample_sums(cells, cell_um, shape) for cells in (tissue_um2, stained_um2))
    edges = [np.arange(length + 1) * CELL_UM for length in shape]
    vessels = np.histogram2d(points[:, 1], points[:, 0], edges)[0]
    smoothed_tissue, smoothed_vessels, smoothed_stain = (
        cv2.GaussianBlur(
            np.ascontiguousarray(plane),
            (0, 0),
            _SMOOTHING_UM / CELL_UM,
            borderType=cv2.BORDER_CONSTANT,
        )
        for plane in (tissue, vessels, stained)
    )
    tissue_fraction = np.where(
        tissue >= _MIN_TISSUE_FRACTION * CELL_UM**2, tissue / CELL_UM**2, np.nan
    )
    smoothed_tissue[np.isnan(tissue_fraction)] = np.nan
    return {
        "mvd_per_mm2": smoothed_vessels / smoothed_tissue * 1e6,
        "area_fraction": smoothed_stain / smoothed_tissue,
        "tissue_fraction": np.minimum(tissue_fraction, 1),
    }


def compute_subimage_map(centers: Array, values: Array, shape: tuple[int, int]) -> Array:
    """Return the mean of `values` over the subimages, at most four, that cover each cell.

    `centers` holds the (x, y) of each subimage in µm.
    """
    total, count = np.zeros((2, shape[0] + 2, shape[1] + 2))
    columns, rows = np.rint(centers / CELL_UM).astype(np.intp).T
    for row_offset, column_offset in np.ndindex(2, 2):
        total[rows + row_offset, columns + column_offset] += values
        count[rows + row_offset, columns + column_offset] += 1
    return (total / np.where(count, count, np.nan))[1:-1, 1:-1]
