"""The steps that compute the neighborhood columns of a slide's nuclei, one band at a time."""

from typing import NamedTuple

import numpy as np
import scipy

from wsi.analyses.nuclei.nucleus_index import NucleusIndex
from wsi.engine.steps import Step
from wsi.nuclei.neighbors import NeighborhoodIndex
from wsi.types import Array

_PARTS_PER_BAND = 16
# The pairs of this many nuclei are in memory at once.
_BATCH_SIZE = 10_000
# A band includes the nuclei within this distance, which is above any neighborhood's radius.
_MARGIN_UM = 128
_NEAREST = "nearest_neighbour_um"


class _Band(NamedTuple):
    """Consecutive nuclei in the order of y, with those in the margins above and below them."""

    points_um: Array
    orientation_deg: Array
    class_masks: dict[str, Array]
    inner_indices: range


def build_neighborhood_step(nucleus_index: Step, part_count: int, radius_um: float) -> Step:
    """Return the step whose value is the columns by name, in the order of `nucleus_index`."""
    band_count = part_count // _PARTS_PER_BAND + 1
    bands = (Step(_extract_band, nucleus_index, index, band_count) for index in range(band_count))
    band_columns = [Step(_compute_columns, band, radius_um) for band in bands]
    return Step(_join_bands, nucleus_index, band_columns)


def _extract_band(nucleus_index: NucleusIndex, band_index: int, band_count: int) -> _Band:
    y = nucleus_index.y
    first, end = (len(y) * index // band_count for index in (band_index, band_index + 1))
    start = stop = first
    if end > first:
        margin_px = nucleus_index.scope.get_cell_size_px(_MARGIN_UM)[0]
        start, stop = np.searchsorted(y, [y[first] - margin_px, y[end - 1] + margin_px]).tolist()
    rows = slice(start, stop)
    return _Band(
        nucleus_index.get_points_um(rows),
        nucleus_index.orientation_deg[rows],
        {name: mask[rows] for name, mask in nucleus_index.class_masks.items()},
        range(first - start, end - start),
    )


def _compute_columns(band: _Band, radius_um: float) -> dict[str, Array]:
    neighborhoods = NeighborhoodIndex(*band[:3], radius_um)
    indices = np.array(band.inner_indices, np.intp)
    batches = np.array_split(indices, len(indices) // _BATCH_SIZE + 1)
    columns = _concatenate_columns(list(map(neighborhoods.compute_columns, batches)))
    return {name: values.astype(np.float32) for name, values in columns.items()}


def _concatenate_columns(column_sets: list[dict[str, Array]]) -> dict[str, Array]:
    return {
        name: np.concatenate([columns[name] for columns in column_sets]) for name in column_sets[0]
    }


def _join_bands(
    nucleus_index: NucleusIndex, band_columns: list[dict[str, Array]]
) -> dict[str, Array]:
    """Concatenate `band_columns`. The nearest neighbor of an isolated nucleus is in any band."""
    columns = _concatenate_columns(band_columns)
    isolated_indices = np.flatnonzero(~(columns[_NEAREST] < _MARGIN_UM - 1))
    if len(band_columns) > 1 and len(isolated_indices) and len(nucleus_index.y) > 1:
        points = nucleus_index.get_points_um()
        tree = scipy.spatial.KDTree(points, balanced_tree=False, compact_nodes=False)
        columns[_NEAREST][isolated_indices] = tree.query(points[isolated_indices], 2)[0][:, 1]
    return columns
