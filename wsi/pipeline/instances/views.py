"""The map step: select the views that cross a seam, and extract their pixels near each seam."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wsi.engine.parts import Part
from wsi.imaging.object_spans import ObjectSpans
from wsi.imaging.spans import compute_row_major_keys
from wsi.types import Array

VIEW_TABLE = "seam_views"
"""One row per view: the caller's columns, and those of this package, which start with a dot."""
WINDOW_TABLE = "seam_windows"
"""One row per connected component of a view in the window around a seam."""

# A window must be much wider than the disagreement of two tiles about an outline. It excludes the
# rest of the overlap, where a segmenter lacks context.
_MAX_WINDOW_MARGIN_PX = 16
# The (row, column) steps to the adjacent tiles that come later in row-major order.
_SIDE_STEPS, _DIAGONAL_STEPS = [(0, 1), (1, 0)], [(1, -1), (1, 1)]
_EXPANSION = np.array([-1, -1, 1, 1])


class TileGrid(NamedTuple):
    """The side of the cores and the width of the overlap, in pixels."""

    size: int
    overlap: int

    def get_cores(self, origins: Array) -> Array:
        """Return the (top, left, bottom, right) of the cores at the (n, 2) `origins`."""
        return np.hstack([origins, origins + self.size])

    def compute_tile_keys(self, points: Array) -> Array:
        """Return a key for the tile whose core contains each of the (row, column) `points`."""
        return compute_row_major_keys(*(points // self.size).T)


def get_origins(table: pa.Table) -> Array:
    """Return the (row, column) of the core of each row of `table`."""
    return np.stack([table[".top"].to_numpy(), table[".left"].to_numpy()], 1)


def build_view_columns(objects: ObjectSpans, origins: Array) -> dict[str, pa.Array]:
    """Return the pixels of `objects` and the `origins` of their cores as columns."""
    tops, lefts = np.broadcast_to(origins, (len(objects), 2)).T.astype(np.int64)
    return {".spans": objects.to_arrow(), ".top": pa.array(tops), ".left": pa.array(lefts)}


def get_row_columns(views: pa.Table) -> pa.Table:
    """Return `views` with only the caller's columns."""
    return views.select([name for name in views.column_names if not name.startswith(".")])


def append_columns(table: pa.Table, columns: Mapping[str, Any]) -> pa.Table:
    """Return `table` with `columns`, which replace those of the same name."""
    return pa.table({**dict(zip(table.column_names, table.columns, strict=True)), **columns})


def classify_objects(objects: ObjectSpans, origins: Array, grid: TileGrid) -> tuple[Array, Array]:
    """Return which `objects` are interior to their cores at `origins`, and which cross a seam.

    The others are entirely in the overlap. Without overlap, to touch a seam is to cross it.
    """
    cores, areas = grid.get_cores(origins), objects.compute_areas()
    is_in_core = objects.clip(cores).compute_areas() > 0
    interiors = cores if grid.overlap else cores - _EXPANSION
    is_interior = is_in_core & (objects.clip(interiors).compute_areas() == areas)
    return is_interior, is_in_core & ~is_interior


def build_label_views(objects: ObjectSpans, origins: Array, grid: TileGrid) -> dict[str, pa.Array]:
    """Return the columns for `describe_views`, for `objects` from label images.

    A tile owns an object if half its pixels, or an entire component, are in the core.
    """
    cores = grid.get_cores(origins)
    is_owned: Array = 2 * objects.clip(cores).compute_areas() >= objects.compute_areas()
    components, object_indices = objects.split_components(diagonal=True)
    core_areas = components.clip(cores[object_indices]).compute_areas()
    is_owned[object_indices[core_areas == components.compute_areas()]] = True
    return build_view_columns(objects, origins) | {".is_owned": pa.array(is_owned)}


def describe_views(views: pa.Table, grid: TileGrid, *, may_be_nested: bool = False) -> Part:
    """Return the tables that `resolve_views` needs, for all `views` of one task.

    `views` has the columns of `build_view_columns`, and ``.is_owned``, which is true if the object
    counts even when no other tile reports it. `may_be_nested` is true if the objects of one tile
    can contain each other, as polygons can.
    """
    objects, origins = ObjectSpans.from_arrow(views[".spans"]), get_origins(views)
    cores, boxes = grid.get_cores(origins), objects.compute_boxes()
    # Near the border of the tile, a segmenter may truncate an object without touching the border.
    is_central = ((boxes - cores) * _EXPANSION < grid.overlap // 2).all(1)
    component_counts = np.bincount(objects.split_components(True)[1], minlength=len(objects))
    columns = {
        ".area": objects.compute_areas(),
        ".core_area": objects.clip(cores).compute_areas(),
        ".is_whole": is_central & (component_counts == 1),
        ".box": pa.FixedSizeListArray.from_arrays(boxes.ravel(), 4),
    }
    views = append_columns(views, columns)
    windows = []
    for seam_index, step in enumerate(_SIDE_STEPS + _DIAGONAL_STEPS * bool(grid.overlap)):
        for is_second in (False, True):
            shift = np.multiply(step, -grid.size if is_second else grid.size)
            if grid.overlap:
                components, view_indices = _extract_window(objects, cores, shift, is_central, grid)
                allows_partial_match = ~(is_central[view_indices] & may_be_nested)
            else:
                components, view_indices = _extract_edge(objects, cores, np.sign(shift))
                tile_keys = grid.compute_tile_keys(origins[view_indices])
                allows_partial_match = ~_find_touching_runs(components, tile_keys, step[1])
            first_keys = grid.compute_tile_keys(origins[view_indices] + shift * is_second)
            window = {
                "seam": 4 * first_keys + seam_index,
                "is_second": np.full(len(components), is_second),
                "view": view_indices,
                "allows_partial_match": allows_partial_match,
                "spans": components.to_arrow(),
            }
            windows.append(pa.table(window))
    return {VIEW_TABLE: views, WINDOW_TABLE: pa.concat_tables(windows).combine_chunks()}


def _extract_window(
    objects: ObjectSpans, cores: Array, shift: Array, is_central: Array, grid: TileGrid
) -> tuple[ObjectSpans, Array]:
    """Return the components of `objects` that cross to the core at `shift`, and their objects.

    Components are compared instead of views, because two tiles can see different connections
    between the arms of one object. A central view has all its connections, so it is not split.
    """
    neighbors = cores + np.tile(shift, 2)
    seams = np.where(_EXPANSION < 0, np.maximum(cores, neighbors), np.minimum(cores, neighbors))
    clipped = objects.clip(seams + _EXPANSION * min(grid.overlap, _MAX_WINDOW_MARGIN_PX))
    span_objects = clipped.object_indices
    keys = np.where(is_central[span_objects], -1 - span_objects, clipped.label_components(True))
    components, first_spans = ObjectSpans.from_keys(clipped.spans, keys)
    object_indices = span_objects[first_spans]
    is_in_core, is_in_neighbor = (
        components.clip(boxes[object_indices]).span_counts > 0 for boxes in (cores, neighbors)
    )
    is_crossing = is_in_core & is_in_neighbor
    return components.select(is_crossing), object_indices[is_crossing]


def _extract_edge(objects: ObjectSpans, cores: Array, step: Array) -> tuple[ObjectSpans, Array]:
    """Return the runs of `objects` on the edge of `cores` in direction `step`, and their objects.

    The runs are moved to the last line of the first tile, so that adjacent pixels coincide.
    """
    axis, lines = int(step[1] != 0), cores.copy()
    is_second = step[axis] < 0
    lines[:, axis] = cores[:, axis] if is_second else cores[:, axis + 2] - 1
    lines[:, axis + 2] = lines[:, axis] + 1
    runs, object_indices = objects.clip(lines).split_components(diagonal=False)
    spans = runs.spans + (is_second * step[[0, 1, 1]]).astype(np.int32)
    return ObjectSpans(spans, runs.offsets), object_indices


def _find_touching_runs(runs: ObjectSpans, tile_keys: Array, is_vertical: int) -> Array:
    """Return which `runs` along an edge are adjacent to another run of the same tile."""
    tile_indices, boxes = np.unique(tile_keys, return_inverse=True)[1], runs.compute_boxes()
    starts, stops = (
        compute_row_major_keys(tile_indices, boxes[:, side - is_vertical]) for side in (1, 3)
    )
    return np.isin(starts, stops) | np.isin(stops, starts)
