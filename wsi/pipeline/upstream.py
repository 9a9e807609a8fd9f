"""Read the tables of a slide's upstream analyses for the tiles of a later one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi import registry
from wsi.engine.parts import Part
from wsi.errors import SlideError
from wsi.io import parquet, spatial_table
from wsi.io.spatial_table import SpatialTable
from wsi.slides.tiles import Tile
from wsi.study.records import StoredFile
from wsi.types import Array

_DEPENDENCY_TABLE = ".uses"


@dataclass
class UpstreamResults:
    """Reads upstream tables for one task, and records them as dependencies of its part."""

    directory: str
    files: Mapping[str, StoredFile]
    dependencies: dict[str, str] = field(default_factory=dict)
    """The digest of each file that was read, by file name."""

    def read_objects(
        self, name: str, tile: Tile, columns: Sequence[str] | None, intersecting: bool = False
    ) -> pd.DataFrame:
        """Return the rows of table `name` whose center is on `tile`, in tile coordinates.

        With `intersecting`, rows that have a geometry are selected by that instead.
        """
        if (file := self.files.get(f"{name}.parquet")) is None:
            table_names = [n.removesuffix(".parquet") for n in self.files if n.endswith(".parquet")]
            raise SlideError(
                f"the slide has no finished table {name!r} "
                f"(available: {', '.join(table_names) or 'none'}); "
                "run that analysis with the same out first"
            )
        self.dependencies[f"{name}.parquet"] = file.digest or ""
        url, scale = f"{self.directory}/{file.path}", np.array(tile.plane.scale[::-1])
        start = np.array(tile.origin[::-1])
        stop = start + tile.box.shape[::-1]
        table = spatial_table.open_table(url, file.digest)
        if not table.has_coordinates:
            raise SlideError(f"the table {file.path} has no x and y columns")
        if intersecting and "geometry" in table.schema.names:
            selected_rows = _query_intersecting(table, name, start * scale, stop * scale, columns)
        else:
            nearby_rows = table.query_box(start * scale - 1, stop * scale + 1, columns)
            centers = np.c_[nearby_rows["x"].to_numpy(), nearby_rows["y"].to_numpy()] / scale
            selected_rows = nearby_rows.filter(((centers >= start) & (centers < stop)).all(1))
        rows: pd.DataFrame = selected_rows.to_pandas()
        rows[["x", "y"]] = rows[["x", "y"]].to_numpy() / scale - start
        if "geometry" in rows:
            geometries = shapely.from_wkb(rows["geometry"].to_numpy())
            rows["geometry"] = shapely.transform(geometries, lambda points: points / scale - start)
        return rows

    def attach_dependencies(self, part: Part) -> Part:
        """Return `part` with a table that lists `dependencies`, if there are any."""
        columns = {"file": list(self.dependencies), "digest": list(self.dependencies.values())}
        return part | {_DEPENDENCY_TABLE: pa.table(columns)} if self.dependencies else part


def _query_intersecting(
    table: SpatialTable, name: str, min_xy: Array, max_xy: Array, columns: Sequence[str] | None
) -> pa.Table:
    """Return `columns` of the rows whose geometry intersects the box [`min_xy`, `max_xy`]."""
    radius = _get_max_radius(table, name)
    rows = table.query_box(min_xy - radius, max_xy + radius, columns and [*columns, "geometry"])
    box = shapely.box(*min_xy, *max_xy)
    shapely.prepare(box)
    rows = rows.filter(shapely.intersects(box, shapely.from_wkb(rows["geometry"])))
    return rows.drop_columns("geometry") if columns and "geometry" not in columns else rows


@lru_cache(maxsize=16)
def _get_max_radius(table: SpatialTable, name: str) -> float:
    """Return the maximum distance along an axis from the center of a row to its geometry.

    A table without a declared maximum is scanned, once per process.
    """
    analysis = registry.get_analyses().get(table.provenance["analysis"])
    declared_table = analysis.tables.get(name) if analysis else None
    if declared_table and declared_table.objects and "segmenter" not in table.provenance["recipe"]:
        return float(declared_table.objects.reach_um / table.provenance["source_mpp"])
    radius = 0.0
    for rows in parquet.stream_row_groups(table.url, ["x", "y", "geometry"]):
        offsets = shapely.bounds(shapely.from_wkb(rows["geometry"])) - np.tile(
            np.c_[rows["x"].to_numpy(), rows["y"].to_numpy()], 2
        )
        radius = np.nanmax(abs(offsets), initial=radius)
    return float(radius)


def get_dependencies(part: Part) -> dict[str, str]:
    """Return the digest of each upstream file that `part` was computed from, by file name."""
    rows = part[_DEPENDENCY_TABLE].to_pylist() if _DEPENDENCY_TABLE in part else ()
    return {row["file"]: row["digest"] for row in rows}


def remove_dependencies(part: Part) -> Part:
    """Return `part` without its dependency table."""
    return {name: table for name, table in part.items() if name != _DEPENDENCY_TABLE}
