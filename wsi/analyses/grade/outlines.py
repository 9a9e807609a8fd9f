"""Outlines of specimens and pattern regions, and their export as QuPath annotations."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi.analyses.grade.columns import PATTERN_CLASSES, PATTERN_COLORS
from wsi.grading import windows
from wsi.io import geojson
from wsi.pipeline.scope import Region
from wsi.slides.plane import Plane
from wsi.types import Array, Json

_COLORS = {
    PATTERN_CLASSES[pattern]: tuple(bytes.fromhex(color[1:]))
    for pattern, (_, color) in PATTERN_COLORS.items()
}
_METADATA_COLUMNS = (
    *("status", "gleason_score", "suggested_score", "model_gleason_score", "needs_review"),
    *("patient", "region", "corrections", "reviewed_by"),
)


def compute_cell_edges(plane: Plane) -> list[Array]:
    """Return the row and column edges, in full-resolution pixels, of the window cells.

    The cell of a window is the area that is nearer to its center than to any other.
    """
    return [
        np.r_[0, np.convolve(centers, (0.5, 0.5))[1:-1], length] * scale
        for length, scale in zip(plane.shape, plane.scale, strict=True)
        if len(centers := windows.compute_centers(length))
    ]


def _merge_window_cells(
    window_table: pd.DataFrame, region: Region, edges: list[Array]
) -> shapely.Geometry:
    row_edges, column_edges = edges
    rows = window_table["row"].to_numpy()
    columns = window_table["col"].to_numpy()
    boxes = shapely.box(
        column_edges[columns], row_edges[rows], column_edges[columns + 1], row_edges[rows + 1]
    )
    union = shapely.coverage_union_all(boxes).simplify(0)
    return union if region.geometry is None else union.intersection(region.geometry)


def _build_geometry_columns(shape: shapely.Geometry) -> Json:
    return {"geometry": shape.wkb, "x": shape.centroid.x, "y": shape.centroid.y}


def build_specimen_rows(
    row: Json, window_table: pd.DataFrame, region: Region, edges: list[Array]
) -> list[Json]:
    if region.status == "missing" or (region.geometry is None and window_table.empty):
        return []
    return [
        row
        | _build_geometry_columns(
            region.geometry or _merge_window_cells(window_table, region, edges)
        )
    ]


def iterate_pattern_rows(
    row: Json, window_table: pd.DataFrame, region: Region, edges: list[Array]
) -> Iterator[Json]:
    for pattern, pattern_windows in window_table[["row", "col", "pattern"]].groupby("pattern"):
        for polygon in shapely.get_parts(_merge_window_cells(pattern_windows, region, edges)):
            if polygon.area:
                yield row | _build_geometry_columns(polygon) | {"pattern": int(pattern)}


def _build_annotations(
    table: pa.Table, labels: list[str], metadata_columns: tuple[str, ...]
) -> list[Json]:
    return [
        geojson.create_feature(
            shapely.geometry.mapping(shapely.from_wkb(row["geometry"])),
            "annotation",
            label,
            measurements,
            _COLORS,  # type: ignore[arg-type]
            metadata={name: row[name] for name in metadata_columns if row.get(name)},
            **({"name": row["core"]} if row["core"] else {}),
        )
        for row, label, measurements in zip(
            table.to_pylist(), labels, geojson.extract_measurements(table), strict=True
        )
    ]


def export_scores(table: pa.Table, provenance: Json) -> list[Json]:
    labels = [row["gleason_score"] or row["status"] for row in table.to_pylist()]
    return _build_annotations(table, labels, _METADATA_COLUMNS)


def export_pattern_regions(table: pa.Table, provenance: Json) -> list[Json]:
    return _build_annotations(
        table, [PATTERN_CLASSES[k] for k in table["pattern"].to_pylist()], ("status",)
    )
