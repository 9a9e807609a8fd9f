"""Heat maps that replace object outlines at low zoom.

They show the density of objects, the mean of a numeric column, or the most frequent class of a
categorical column. Hidden classes are omitted.
"""

import threading
from functools import lru_cache
from typing import Annotated

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import Field

from wsi.io.spatial_table import SpatialTable
from wsi.types import Array, Json
from wsi.viewer import grid_tiles
from wsi.viewer.color_scales import UNKNOWN_CLASS_COLOR, ColorScale, get_color_scale
from wsi.viewer.images import BinaryResponse, TileIndex, ZoomLevel
from wsi.viewer.object_tables import (
    estimate_spacing_and_width,
    get_source_mpp,
    open_object_table,
    to_float_array,
)
from wsi.viewer.workspace import Workspace

_MAX_CELLS_PER_SIDE = 1000
# Cells whose count is below this fraction of the count-weighted mean are transparent.
_MIN_COUNT_FRACTION = 0.15
_SMOOTHING_CELLS = 1.2
_BINNING_LOCK = threading.Lock()
ClassIndices = Annotated[str, Field(pattern=r"^(\d{1,2}(,\d{1,2})*)?$")]
"""Comma-separated indices into the classes of a color scale."""


def get_density_scale(
    workspace: Workspace, slide: str, table: str, by: str = "", hidden: ClassIndices = ""
) -> Json:
    """Return the color range, unit and maximum native zoom of the heat map of `table`."""
    grid, unit = _get_density_grid(workspace, slide, table, by, hidden)
    return {
        "limits": (grid.low, grid.high) if grid.palette is None else None,
        "unit": unit,
        # Beyond about 4 screen pixels per cell, the browser upscales the tiles.
        "max_native_zoom": min(int(np.log2(4 / grid.cell_px[0])), 0),
    }


def render_density_tile(
    workspace: Workspace,
    slide: str,
    table: str,
    z: ZoomLevel,
    x: TileIndex,
    y: TileIndex,
    by: str = "",
    hidden: ClassIndices = "",
) -> BinaryResponse:
    """Render tile (`z`, `x`, `y`) of the heat map of `table` as PNG."""
    return _get_density_grid(workspace, slide, table, by, hidden)[0].render_tile(z, x, y)


def _get_density_grid(
    workspace: Workspace, slide: str, table: str, by: str, hidden: str
) -> tuple[grid_tiles.ValueGrid, str]:
    """Return the cached grid of `table`, and the description of its values."""
    spatial_table = open_object_table(workspace, slide, table, by)
    hidden_indices = frozenset(map(int, filter(None, hidden.split(","))))
    # The tiles of a view are requested concurrently; the lock makes them share one table scan.
    with _BINNING_LOCK:
        return _build_grid(spatial_table, table, by, hidden_indices)


@lru_cache(maxsize=8)
def _build_grid(
    table: SpatialTable, name: str, by: str, hidden_indices: frozenset[int]
) -> tuple[grid_tiles.ValueGrid, str]:
    color_scale = get_color_scale(table, name, by)
    planes, cell_px = _bin_objects(table, name, by)
    geometry = (), (0, 0), (cell_px, cell_px)
    if color_scale.limits:
        means = planes[1] / _mask_sparse_cells(planes[0])
        limits = grid_tiles.compute_color_range(means)
        return grid_tiles.ValueGrid(means, *geometry, *limits, smooth=True), "mean"
    is_visible = np.array([index not in hidden_indices for index in range(len(planes))])
    planes = planes * is_visible[:, None, None]
    counts = _mask_sparse_cells(planes.sum(0))
    if by:
        palette = np.array([*color_scale.classes.values(), UNKNOWN_CLASS_COLOR], np.uint8)[:, ::-1]
        classes = np.where(np.isnan(counts), np.nan, planes.argmax(0))
        grid = grid_tiles.ValueGrid(classes, *geometry, 0, 255, palette=palette)
        return grid, "most frequent class"
    densities = counts / (cell_px * get_source_mpp(table) / 1000) ** 2
    high = grid_tiles.compute_color_range(densities)[1]
    return grid_tiles.ValueGrid(densities, *geometry, 0, high, smooth=True), "per mm²"


def _mask_sparse_cells(counts: Array) -> Array:
    threshold = _MIN_COUNT_FRACTION * np.square(counts).sum() / max(counts.sum(), 1)
    return np.where(counts > threshold, counts, np.nan)


@lru_cache(maxsize=2)
def _bin_objects(table: SpatialTable, name: str, by: str) -> tuple[Array, float]:
    """Return smoothed planes of totals per cell, and the cell size in full-resolution pixels.

    For a numeric column `by`, the planes are the count and the sum. Otherwise they are the count
    of each class, followed by the count of objects without a class.
    """
    color_scale = get_color_scale(table, name, by)
    extent = np.array(table.provenance["source_shape"])
    cell_px = max(2 * estimate_spacing_and_width(table)[0], extent.max() / _MAX_CELLS_PER_SIDE)
    shape = tuple(np.ceil(extent / cell_px).astype(int).tolist())
    plane_count = 2 if color_scale.limits else len(color_scale.classes) + 1
    totals = np.zeros((plane_count, np.prod(shape)), np.float32)
    has_removals = name == "vessels" and "kind" in table.schema.names
    columns = dict.fromkeys(filter(None, ["y", "x", color_scale.by, has_removals and "kind"]))
    for index in range(table.footer.num_row_groups):
        rows = table.read_group(index, list(map(str, columns)))
        if has_removals:
            rows = rows.filter(pc.field("kind") != "removed")
        positions = np.array([to_float_array(rows[axis]) for axis in "yx"])
        is_valid = np.isfinite(positions).all(0)
        cells = (positions[:, is_valid] / cell_px).astype(np.intp)
        cell_indices = np.ravel_multi_index(tuple(cells), shape, "clip")
        _add_rows(totals, cell_indices, rows.filter(is_valid), color_scale)
    planes = [cv2.GaussianBlur(flat.reshape(shape), (0, 0), _SMOOTHING_CELLS) for flat in totals]
    return np.array(planes), cell_px


def _add_rows(totals: Array, cell_indices: Array, rows: pa.Table, color_scale: ColorScale) -> None:
    """Add `rows`, which are in the cells `cell_indices`, to the planes `totals`."""
    if color_scale.limits:
        values = to_float_array(rows[color_scale.by]).astype(np.float32)
        has_value = np.isfinite(values)
        np.add.at(totals[0], cell_indices[has_value], np.float32(1))
        np.add.at(totals[1], cell_indices[has_value], values[has_value])
    else:
        plane_indices = color_scale.compute_color_indices(rows).astype(np.intp) % len(totals)
        np.add.at(totals.ravel(), plane_indices * totals.shape[1] + cell_indices, np.float32(1))
