"""Convert the return values of a user's function to parts, and parts to tables and arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi.analyses.custom import polygons, stitching
from wsi.engine import parts as part_files
from wsi.engine.parts import Part, Parts
from wsi.pipeline.instances.views import VIEW_TABLE, TileGrid, append_columns, get_row_columns
from wsi.pipeline.scope import Scope
from wsi.pipeline.tile_columns import build_tile_columns
from wsi.pipeline.tile_vectors import append_vectors, expand_vectors
from wsi.slides.tiles import Tile, TileBatch
from wsi.types import Array, Json

# The tables of a part. There is one table of vectors for each length.
_OBJECT_TABLE, _TILE_TABLE, _VECTOR_TABLE_PREFIX = "objects", "tiles", "vectors"
_LOCATION_SCHEMA = pa.schema({"region": pa.string(), "regions": pa.string()})


class ResultAccumulator:
    """Collects the results of one task.

    Single rows are buffered, because a table per row would cost more than most functions do.
    """

    def __init__(
        self, scope: Scope, covers: str | None, splitter: polygons.PolygonSplitter
    ) -> None:
        self._scope, self._covers, self._splitter = scope, covers, splitter
        self._rows: list[tuple[Tile, Json]] = []
        self._vectors: list[tuple[Tile, Array]] = []
        self._parts: list[Part] = []

    def add_result(self, result: Any, tile: Tile) -> None:
        """Add the `result` that the function returned for `tile`."""
        # A copy of `tile` does not keep its cached pixels in memory.
        tile = tile.replace_context(None)
        if isinstance(result, pd.DataFrame):
            self._add_table(result, tile)
        elif (geometries := _list_geometries(result)) is not None:
            self._add_table(pd.DataFrame({"geometry": geometries}), tile)
        elif isinstance(result, Mapping | pd.Series):
            values = {f"value_{k}" if k in ("x", "y") else str(k): v for k, v in result.items()}
            self._rows.append((tile, values))
        elif result is not None:
            self._add_array(np.asarray(result), result, tile)

    def _add_table(self, table: pd.DataFrame, tile: Tile) -> None:
        if "geometry" in table and not {"x", "y"} & set(table.columns):
            # The bounds of a missing or empty centroid are NaN, whereas `get_x` would raise.
            x, y, _, _ = shapely.bounds(shapely.centroid(table["geometry"].to_numpy(object))).T
            table = table.assign(x=x, y=y)
        has_coordinates = {"x", "y"} <= set(table.columns)
        if len(table) and not has_coordinates:
            raise TypeError(
                "a returned DataFrame needs x and y columns, or a geometry, in tile coordinates"
            )
        if len(table):
            rows = self._scope.owned_rows(self._splitter.remove_seam_rows(table, tile), tile)
            self._parts.append({_OBJECT_TABLE: rows})
        elif has_coordinates:
            # The dtypes of an empty DataFrame are arbitrary, so only its column names are stored.
            columns = {str(name): pa.nulls(0) for name in table.columns}
            self._parts.append(
                {_OBJECT_TABLE: pa.table(columns | dict.fromkeys("xy", np.zeros(0)))}
            )

    def _add_array(self, values: Array, result: Any, tile: Tile) -> None:
        if values.ndim == 2 and len(values) == 1 < values.shape[1]:
            values = values[0]
        if values.ndim >= 2:
            patch = stitching.crop_to_core(values, tile, self._covers)
            self._parts.append({stitching.ARRAY_TABLE: patch})
        elif values.ndim == 0:
            self._rows.append((tile, {"value": result if np.isscalar(result) else values[()]}))
        elif values.dtype.kind in "fiu" and values.size:
            # The function may reuse its output buffer.
            self._vectors.append((tile, values.copy()))
        else:
            self._rows.append((tile, {f"value_{i}": value for i, value in enumerate(values)}))

    def build_part(self) -> Part:
        """Return all added results as one part."""
        part = part_files.merge_parts(self._parts) | self._splitter.build_part()
        if self._rows:
            tiles, rows = zip(*self._rows, strict=True)
            values = pa.Table.from_pandas(pd.DataFrame(list(rows)), preserve_index=False)
            user_columns = dict(zip(values.column_names, values.columns, strict=True))
            part[_TILE_TABLE] = pa.table(self._describe_tiles(tiles) | user_columns)
        # One list column is faster than a column per element.
        for length in dict.fromkeys(len(vector) for _, vector in self._vectors):
            tiles, vectors = zip(*(v for v in self._vectors if len(v[1]) == length), strict=True)
            table = append_vectors(pa.table(self._describe_tiles(tiles)), np.stack(vectors))
            part[f"{_VECTOR_TABLE_PREFIX}{length}"] = table
        return part

    def _describe_tiles(self, tiles: Sequence[Tile]) -> dict[str, pa.Array]:
        origins, tile = np.array([tile.core_box[:2] for tile in tiles]), tiles[0]
        return build_tile_columns(self._scope, tile.mask, tile.mpp, origins, tile.core_box.shape[0])


def _list_geometries(result: Any) -> list[shapely.Geometry] | None:
    """Return `result` as a list if it is a geometry or a sequence of them, which may be empty."""
    if isinstance(result, shapely.Geometry):
        return [result]
    # Other dtypes hold a tile's values even if they are empty, as that of `value_counts()` can be.
    dtype_name = str(getattr(result, "dtype", ""))
    is_sequence = isinstance(result, list | tuple) or (
        dtype_name in ("object", "geometry") and result.ndim == 1
    )
    if is_sequence and all(isinstance(item, shapely.Geometry) for item in result):
        return list(result)
    return None


def split_result(result: Any, argument: Tile | TileBatch) -> Iterable[tuple[Tile, Any]]:
    """Return each tile of `argument` with its element of the function's `result`."""
    if isinstance(argument, TileBatch):
        return zip(argument, _split_batch_result(result, len(argument)), strict=True)
    return [(argument, result)]


def _split_batch_result(result: Any, tile_count: int) -> list[Any]:
    """Split the `result` of a batch into one result per tile."""
    if result is None:
        return [None] * tile_count
    if isinstance(result, Mapping):
        columns = [_split_batch_result(values, tile_count) for values in result.values()]
        return [dict(zip(result, row, strict=True)) for row in zip(*columns, strict=True)]
    tile_results = result if isinstance(result, list | tuple) else np.atleast_1d(result)
    if isinstance(result, pd.DataFrame) or len(tile_results) != tile_count:
        raise TypeError(
            f"a batch of {tile_count} tiles needs a list or an array with one result per tile"
        )
    return list(tile_results)


def iterate_tables(parts: Parts, scope: Scope, mpp: float, grid: TileGrid) -> Iterator[pa.Table]:
    """Yield the rows of `parts` with the columns of the stored result, and polygons merged."""
    for part, seam_tables in polygons.iterate_seam_rows(parts, scope, scope.slide.plane(mpp), grid):
        for name, table in part.items():
            if name == _OBJECT_TABLE:
                yield _add_locations(table, scope)
            elif name == _TILE_TABLE:
                yield table
            elif name.startswith(_VECTOR_TABLE_PREFIX):
                yield expand_vectors(table)
        yield from (_add_locations(table, scope) for table in seam_tables)


def _add_locations(objects: pa.Table, scope: Scope) -> pa.Table:
    """Append the region columns to `objects`, unless the function returned such columns."""
    locations = scope.locate_points(objects["x"].to_numpy(), objects["y"].to_numpy())
    return append_columns(
        objects, {n: v for n, v in locations.items() if n not in objects.column_names}
    )


def infer_output_types(parts: Iterable[Part]) -> tuple[pa.Schema | None, stitching.Layout | None]:
    """Return the table schema and the array layout that can represent all results in `parts`."""
    output_schemas: dict[pa.Schema, pa.Schema] = {}
    layout = None
    for part in parts:
        for name, table in part.items():
            if name == stitching.ARRAY_TABLE:
                for _, values in part_files.decode_patches(table):
                    layout = stitching.promote_layout(layout, values)
            elif (schema := table.schema.remove_metadata()) in output_schemas:
                continue
            elif name.startswith(_VECTOR_TABLE_PREFIX):
                output_schemas[schema] = expand_vectors(table.slice(0, 1)).schema
            elif name in (_OBJECT_TABLE, _TILE_TABLE, VIEW_TABLE):
                rows = get_row_columns(table) if name == VIEW_TABLE else table
                output_schemas[schema] = rows.schema.remove_metadata()
    if not output_schemas:
        return None, layout
    schema = pa.unify_schemas(list(output_schemas.values()), promote_options="permissive")
    locations = [field for field in _LOCATION_SCHEMA if field.name not in schema.names]
    return pa.schema([*schema, *locations]), layout
