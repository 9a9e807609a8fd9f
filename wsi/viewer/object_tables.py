"""Properties of object tables that the viewer needs: column types, object size and spacing."""

import re
from functools import lru_cache

import numpy as np
import pyarrow as pa
import shapely

from wsi import registry
from wsi.declarations import Objects
from wsi.errors import UsageError
from wsi.io.spatial_table import SpatialTable
from wsi.report import html
from wsi.types import Array, Json
from wsi.viewer.images import TILE_PX
from wsi.viewer.workspace import Workspace

MAX_COLUMNS = 80
_LABELS = {"id": "ID", "x": "x, px", "y": "y, px"}


def get_object_declaration(name: str) -> Objects:
    """Return the object declaration of the table `name`, or defaults for an undeclared table."""
    table = registry.get_tables().get(name)
    return (table and table.objects) or Objects()


def is_categorical(data_type: pa.DataType) -> bool:
    return "string" in str(data_type) or pa.types.is_boolean(data_type)


def is_numeric(data_type: pa.DataType) -> bool:
    return bool(pa.types.is_floating(data_type) or pa.types.is_integer(data_type))


def describe_values(table_name: str, values: Json) -> list[tuple[str, str, str]]:
    """Return the label, text and tooltip of each of the `values` of a row that is not missing."""
    declaration = registry.get_tables().get(table_name)
    columns = declaration.columns if declaration else {}
    return [
        (
            format_column_label(name),
            html.format_value(value),
            f"{name}: {columns[name].meaning}" if name in columns else name,
        )
        for name, value in values.items()
        if name != "geometry" and html.is_present(value)
    ]


def format_column_label(name: str) -> str:
    """Return the label of the column `name` of an object table."""
    if name.startswith("p_"):
        return f"Probability of {name[2:].replace('_', ' ')}"
    return _LABELS.get(name) or re.sub(r"\bod\b", "OD", html.format_label(name))


def list_color_columns(table: SpatialTable) -> dict[str, str]:
    """Return the label of each column of `table` that objects can be colored by."""
    names = [
        field.name for field in table.schema if is_categorical(field.type) or is_numeric(field.type)
    ]
    return {
        name: format_column_label(name)
        for name in names[:MAX_COLUMNS]
        if name not in ("x", "y", "id")
    }


def open_object_table(workspace: Workspace, slide: str, name: str, by: str = "") -> SpatialTable:
    """Open the table `name` of `slide`, and check that it can be drawn and colored by `by`."""
    table = workspace.get_slide_results(slide).open_spatial_table(name)
    if not table.has_coordinates:
        raise UsageError(f"the table {name} cannot be drawn: it has no x and y coordinates")
    if by and by not in list_color_columns(table):
        raise UsageError(f"the table {name} cannot be coloured by the column {by!r}")
    return table


@lru_cache(maxsize=16)
def estimate_spacing_and_width(table: SpatialTable) -> tuple[float, float]:
    """Estimate the median nearest-neighbor distance and object width, in full-resolution pixels."""
    has_outlines = "geometry" in table.schema.names
    columns = ["x", "y", "geometry"] if has_outlines else ["x", "y"]
    # A small row group, such as that of manually added objects, is sparser than the table.
    sizes = np.array(
        [table.footer.row_group(index).num_rows for index in range(table.footer.num_row_groups)]
    )
    large_groups = np.flatnonzero(2 * sizes >= sizes.max()).tolist()
    rows = table.read_group(large_groups[len(large_groups) // 2], columns).drop_null()
    points = shapely.points(rows["x"].to_numpy(), rows["y"].to_numpy())
    subsample = slice(None, None, len(rows) // 300 + 1)
    _, distances = shapely.STRtree(points).query_nearest(
        points[subsample], return_distance=True, exclusive=True
    )
    spacing = float(np.median(distances)) if len(distances) else TILE_PX
    if not has_outlines:
        return spacing, spacing
    areas = shapely.area(shapely.from_wkb(rows["geometry"].to_numpy()[subsample]))
    return spacing, float(np.sqrt(np.median(areas))) if areas.any() else spacing


def to_float_array(column: pa.ChunkedArray) -> Array:
    return np.asarray(column.cast(pa.float64(), safe=False))


def get_source_mpp(table: SpatialTable) -> float:
    return table.provenance["source_mpp"] or 1
