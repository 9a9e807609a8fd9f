"""GET handlers for individual objects: drawing style, outline tiles and measurements."""

import numpy as np
import pyarrow as pa
import shapely

from wsi.io.spatial_table import SpatialTable
from wsi.types import Array, Json
from wsi.viewer import grid_tiles
from wsi.viewer.color_scales import get_color_scale
from wsi.viewer.images import TILE_PX, BinaryResponse, TileIndex, ZoomLevel, get_tile_box
from wsi.viewer.object_tables import (
    MAX_COLUMNS,
    describe_values,
    estimate_spacing_and_width,
    get_object_declaration,
    get_source_mpp,
    open_object_table,
)
from wsi.viewer.workspace import Workspace

# A heat map replaces the outlines if a tile would contain too many or they would be too small.
_MAX_OBJECTS_PER_TILE, _MIN_SCREEN_PX = 4000, 3
# Tables with at most this many rows are outlined at every zoom level.
_SMALL_TABLE_ROWS = 300
_STEPS_PER_PX, _VERTEX_SPACING_PX = 8, 2.5


def get_object_style(workspace: Workspace, slide: str, table: str, by: str = "") -> Json:
    """Return the colors of `table` by the column `by`, and the minimum zoom that shows outlines."""
    spatial_table = open_object_table(workspace, slide, table, by)
    color_scale = get_color_scale(spatial_table, table, by)
    spacing, width = estimate_spacing_and_width(spatial_table)
    # The mean spacing of objects is about twice their nearest-neighbor distance.
    downsample = min(2 * spacing * _MAX_OBJECTS_PER_TILE**0.5 / TILE_PX, width / _MIN_SCREEN_PX)
    is_small_table = spatial_table.footer.num_rows <= _SMALL_TABLE_ROWS
    colors = (
        grid_tiles.COLORMAP[:, ::-1].tolist()
        if color_scale.limits
        else [*color_scale.classes.values()]
    )
    return {
        "by": color_scale.by,
        "classes": list(color_scale.classes),
        "colors": colors,
        "limits": color_scale.limits,
        "min_zoom": -20 if is_small_table else min(-int(np.floor(np.log2(max(downsample, 1)))), 0),
        "steps_per_px": _STEPS_PER_PX,
    }


def _query_box(
    table: SpatialTable, name: str, box: Array, columns: list[str]
) -> tuple[pa.Table, Array]:
    """Return the rows and shapes whose bounds intersect `box` (left, top, right, bottom)."""
    has_outlines = "geometry" in table.schema.names
    margin = get_object_declaration(name).reach_um / get_source_mpp(table) if has_outlines else 0
    read_columns = ["x", *columns, "geometry"] if has_outlines else ["x", *columns]
    rows = table.query_box(box[:2] - margin, box[2:] + margin, read_columns)
    shapes = shapely.from_wkb(rows["geometry"].to_numpy() if has_outlines else [None] * len(rows))
    lacks_outline = shapely.is_missing(shapes)
    shapes[lacks_outline] = shapely.points(
        rows["x"].to_numpy()[lacks_outline], rows["y"].to_numpy()[lacks_outline]
    )
    bounds = shapely.bounds(shapes)
    intersects = ((bounds[:, :2] <= box[2:]) & (bounds[:, 2:] >= box[:2])).all(1)
    return rows.filter(intersects), shapes[intersects]


def encode_outline_tile(
    workspace: Workspace,
    slide: str,
    table: str,
    z: ZoomLevel,
    x: TileIndex,
    y: TileIndex,
    by: str = "",
) -> BinaryResponse:
    """Encode the outlines in tile (`z`, `x`, `y`) as little-endian 32-bit integers.

    The layout is: ring count, vertex count per ring, color index per ring, vertices (x, y).
    Vertices are relative to the tile's top left corner, in units of 1 / `_STEPS_PER_PX` pixels.
    """
    spatial_table, downsample = open_object_table(workspace, slide, table, by), 2**-z
    color_scale = get_color_scale(spatial_table, table, by)
    top, left, bottom, right = get_tile_box(x, y).expand(4)
    box = np.array([left, top, right, bottom], np.float64) * downsample
    rows, shapes = _query_box(spatial_table, table, box, [color_scale.by] if color_scale.by else [])
    row_indices = np.arange(len(shapes))
    if (shapely.get_num_geometries(shapes) > 1).any():
        shapes, row_indices = shapely.get_parts(shapes, return_index=True)
    has_holes = shapely.get_num_interior_rings(shapes) > 0
    shapes[has_holes] = shapely.get_exterior_ring(shapes[has_holes])
    points, ring_indices = shapely.get_coordinates(shapes, return_index=True)
    points = points / downsample - np.multiply((x, y), TILE_PX)
    vertex_mask = _select_vertices(points, ring_indices) if z else slice(None)
    lengths = np.bincount(ring_indices[vertex_mask], minlength=len(shapes))
    color_indices = color_scale.compute_color_indices(rows)[row_indices]
    parts = [len(shapes)], lengths, color_indices, points[vertex_mask] * _STEPS_PER_PX
    return BinaryResponse(
        np.concatenate(parts, None).astype("<i4").tobytes(), "application/octet-stream"
    )


def _select_vertices(points: Array, ring_indices: Array) -> Array:
    """Return a mask of each ring's end points and one vertex per `_VERTEX_SPACING_PX` of path."""
    path_lengths = np.hypot(*np.diff(points, axis=0, prepend=points[:1]).T).cumsum()
    segment_indices = path_lengths // _VERTEX_SPACING_PX
    is_end = np.diff(ring_indices, prepend=-1) | np.diff(ring_indices, append=-1)
    return (is_end != 0) | (np.diff(segment_indices, prepend=0) > 0)


def find_objects_near(
    workspace: Workspace, slide: str, table: str, x: float, y: float, radius: float
) -> tuple[pa.Table, Array]:
    """Return the rows and shapes within `radius` pixels of (`x`, `y`), by distance, then area."""
    spatial_table = open_object_table(workspace, slide, table)
    box = np.array([x - radius, y - radius, x + radius, y + radius])
    rows, shapes = _query_box(spatial_table, table, box, spatial_table.schema.names[:MAX_COLUMNS])
    distances = shapely.distance(shapes, shapely.Point(x, y))
    order = np.lexsort((shapely.area(shapes), distances))[: np.count_nonzero(distances <= radius)]
    return rows.take(order), shapes[order]


def get_object_measurements(
    workspace: Workspace, slide: str, table: str, x: float, y: float, radius: float
) -> Json | None:
    """Return the geometry and values of the object nearest to (`x`, `y`) within `radius` pixels."""
    rows, shapes = find_objects_near(workspace, slide, table, x, y, min(radius, TILE_PX))
    if not len(rows):
        return None
    return {
        "geometry": shapely.geometry.mapping(shapes[0]),
        "values": describe_values(table, rows.slice(0, 1).to_pylist()[0]),
    }
