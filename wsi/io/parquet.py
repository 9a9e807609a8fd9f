"""Streaming reads and atomic writes of Parquet and GeoParquet tables."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wsi import storage
from wsi.declarations import Column
from wsi.types import Array, Json

# The center's x and y, and half the side length.
type Square = tuple[float, float, float]

_GEOPARQUET_METADATA = {
    "version": "1.1.0",
    "primary_column": "geometry",
    # The CRS is null because the coordinates are pixels.
    "columns": {"geometry": {"encoding": "WKB", "geometry_types": [], "crs": None}},
}
# Row groups are small because a viewport or a tile reads a whole group to get a few rows.
_GROUP_BYTES = 3 * 2**20
_WIDE_COLUMN_COUNT = 64


def build_schema(columns: Mapping[str, Column]) -> pa.Schema:
    """Return the Arrow schema of the declared `columns`."""
    return pa.schema({name: pa.type_for_alias(column.type) for name, column in columns.items()})


def write_table(
    url: str, schema: pa.Schema, batches: Iterable[pa.Table | pd.DataFrame], provenance: Json
) -> None:
    """Write `batches` to `url`. Missing columns are null; those not in `schema` are dropped."""
    schema = add_metadata(schema, provenance)
    with (
        storage.write_atomically(url) as temporary_file,
        pq.ParquetWriter(temporary_file, schema, **get_writer_options(schema)) as writer,
    ):
        for group in group_batches(batches, schema):
            writer.write_table(group)


def add_metadata(schema: pa.Schema, provenance: Json) -> pa.Schema:
    """Return `schema` with `provenance`, and the GeoParquet metadata if it has a geometry."""
    metadata = {"wsi": json.dumps(provenance)} | (
        {"geo": json.dumps(_GEOPARQUET_METADATA)} if "geometry" in schema.names else {}
    )
    return schema.with_metadata(metadata)


def get_writer_options(schema: pa.Schema) -> Json:
    """Return the keywords of `pq.ParquetWriter` for a table with `schema`."""
    return {
        "compression": "none" if _is_wide(schema) else "snappy",
        "use_dictionary": [field.name for field in schema if field.type == pa.string()],
        "write_statistics": [name for name in ("x", "y") if name in schema.names],
        "write_page_checksum": True,
        "write_page_index": False,
    }


def _batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], min_size: int
) -> Iterator[list[T]]:
    """Yield consecutive `items` whose sizes total at least `min_size`, except in the last batch."""
    batch, total_size = [], 0
    for item in items:
        batch.append(item)
        if (total_size := total_size + get_size(item)) >= min_size:
            yield batch
            batch, total_size = [], 0
    if batch:
        yield batch


def _is_wide(schema: pa.Schema) -> bool:
    # Embeddings do not compress, and with so many columns small groups would be mostly overhead.
    return len(schema) > _WIDE_COLUMN_COUNT


def group_batches(
    batches: Iterable[pa.Table | pd.DataFrame], schema: pa.Schema
) -> Iterator[pa.Table]:
    """Yield `batches`, cast to `schema` and concatenated to the size of a row group."""
    tables = (cast_to_schema(batch, schema) for batch in batches)
    return concatenate_by_bytes(tables, _GROUP_BYTES * (20 if _is_wide(schema) else 1))


def concatenate_by_bytes(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in tables of at least `min_bytes`, except for the last."""
    return map(pa.concat_tables, _batch_by_size(tables, lambda table: table.nbytes, min_bytes))


def split_row_groups(sizes: Sequence[int], min_size: int) -> list[range]:
    """Divide row groups of `sizes` into ranges of at least `min_size`, except for the last."""
    batches = _batch_by_size(range(len(sizes)), sizes.__getitem__, min_size)
    return [range(indices[0], indices[-1] + 1) for indices in batches]


def split_into_groups(table: pa.Table) -> list[pa.Table]:
    """Return consecutive slices of `table` that have about the size of a row group."""
    group_count = max(round(table.nbytes / _GROUP_BYTES), 1)
    row_count = max(-(-len(table) // group_count), 1)
    return [table.slice(start, row_count) for start in range(0, len(table), row_count)]


def cast_to_schema(batch: pa.Table | pd.DataFrame, schema: pa.Schema) -> pa.Table:
    """Return `batch` with the columns of `schema`. Missing columns are null."""
    if isinstance(batch, pa.Table) and batch.schema.equals(schema):
        return batch
    names = set(batch.column_names if isinstance(batch, pa.Table) else batch.columns)

    def convert_column(field: pa.Field) -> Any:
        if field.name not in names or not len(batch):
            return pa.nulls(len(batch), field.type)
        values = batch[field.name]
        if isinstance(values, pd.Series):
            # Type inference would make a second pass over the objects of a WKB column.
            is_wkb = field.type == pa.binary() and values.dtype == object
            values = pa.array(values, field.type if is_wkb else None, from_pandas=True)
        return values.cast(field.type)

    return pa.table([convert_column(field) for field in schema], schema=schema)


def read_table(
    url: str, columns: Sequence[str] | None = None, near: Sequence[Square] | None = None
) -> pd.DataFrame:
    """Return `read_rows` as a DataFrame."""
    frame: pd.DataFrame = read_rows(url, columns, near).to_pandas()
    return frame


def read_rows(
    url: str, columns: Sequence[str] | None = None, near: Sequence[Square] | None = None
) -> pa.Table:
    """Read `columns` of `url`. With `near`, read only rows whose x, y is in one of its squares."""

    def read_groups(source: pq.ParquetFile) -> pa.Table:
        if near is None:
            return source.read(columns, use_threads=False)
        extents, tables = get_group_extents(source.metadata), []
        for group in np.flatnonzero(_intersects_squares(extents[:, :2], extents[:, 2:], near)):
            table = source.read_row_group(int(group), columns, use_threads=False)
            points = np.column_stack([table[axis].to_numpy() for axis in "xy"])
            tables.append(table.filter(_intersects_squares(points, points, near)))
        return pa.concat_tables(tables) if tables else source.read_row_groups([], columns)

    return _apply_to_file(url, read_groups)


def _intersects_squares(minima: Array, maxima: Array, squares: Sequence[Square]) -> Array:
    intersects = np.zeros(len(minima), np.bool_)
    for x, y, half_side in squares:
        intersects |= (
            (minima <= (x + half_side, y + half_side)) & (maxima >= (x - half_side, y - half_side))
        ).all(1)
    return intersects


def _open_file(filesystem: Any, path: str) -> Any:
    # Arrow reads a local file without passing through Python.
    return (
        pa.OSFile(path)
        if "file" in filesystem.protocol
        else filesystem.open(path, cache_type="none")
    )


def _apply_to_file[T](url: str, action: Callable[[pq.ParquetFile], T], **options: Any) -> T:
    def open_and_apply(filesystem: Any, path: str) -> T:
        with _open_file(filesystem, path) as file:
            # Prebuffering merges requests, on other threads; a local read does not need that.
            return action(pq.ParquetFile(file, pre_buffer=not storage.is_local(url), **options))

    return storage.call_with_retries(url, open_and_apply)


def read_schema(url: str) -> pa.Schema:
    """Read the Arrow schema of `url`."""
    return _apply_to_file(url, lambda source: source.schema_arrow)


def read_provenance(url: str) -> Json:
    """Read the provenance that `write_table` stored in `url`."""
    return parse_provenance(read_schema(url))


def parse_provenance(schema: pa.Schema) -> Json:
    """Parse the provenance in the metadata of `schema`."""
    return dict(json.loads(schema.metadata[b"wsi"]))


def get_group_extents(footer: pq.FileMetaData) -> Array:
    """Return (min x, min y, max x, max y) for each row group, or NaN for an empty group."""
    paths = [column.path for column in footer.schema]
    extents = np.full((footer.num_row_groups, 4), np.nan)
    for index, extent in enumerate(extents):
        x, y = (footer.row_group(index).column(paths.index(axis)).statistics for axis in "xy")
        if x and y and x.has_min_max and y.has_min_max:
            extent[:] = x.min, y.min, x.max, y.max
    return extents


def read_footer(url: str) -> tuple[pq.FileMetaData, pa.Schema]:
    """Read the file metadata and the Arrow schema of `url`."""
    return _apply_to_file(url, lambda source: (source.metadata, source.schema_arrow))


def read_group(
    url: str, index: int, columns: Sequence[str] | None, footer: pq.FileMetaData
) -> pa.Table:
    """Read row group `index`. `footer` is reused, since parsing it can cost as much as the read."""
    return _apply_to_file(
        url, lambda file: file.read_row_group(index, columns, use_threads=False), metadata=footer
    )


def stream_row_groups(
    url: str, columns: Sequence[str] | None = None, groups: Iterable[int] | None = None
) -> Iterator[pa.Table]:
    """Yield `columns` of each row group in `groups`, or of all row groups by default."""
    with storage.call_with_retries(url, _open_file) as file:
        source = storage.call_with_retries(url, lambda *_: pq.ParquetFile(file))
        for group in range(source.num_row_groups) if groups is None else groups:
            yield storage.call_with_retries(
                url, lambda *_, i=group: source.read_row_group(i, columns, use_threads=False)
            )


def list_vector_columns(schema: pa.Schema) -> list[str]:
    """Return the columns ``value_0``, ``value_1`` and so on, which hold one vector per row."""
    return [name for name in schema.names if re.fullmatch(r"value_\d+", name)]


def read_matrix(url: str, columns: Sequence[str]) -> Array:
    """Read `columns` of one type as a (row, column) array, in Fortran order (no transpose)."""

    def read_columns(source: pq.ParquetFile) -> Array:
        dtype = source.schema_arrow.field(columns[0]).type.to_pandas_dtype()
        matrix, start = np.empty((source.metadata.num_rows, len(columns)), dtype, order="F"), 0
        for index in range(source.num_row_groups):
            group = source.read_row_group(index, columns)
            for target, values in zip(matrix.T, group.columns, strict=True):
                target[start : start + len(group)] = values.to_numpy()
            start += len(group)
        return matrix

    return _apply_to_file(url, read_columns)


def is_readable(url: str) -> bool:
    """Return whether every row group of `url` decodes and has valid page checksums."""

    def read_all_groups(source: pq.ParquetFile) -> bool:
        return all(source.read_row_group(i) is not None for i in range(source.num_row_groups))

    try:
        return _apply_to_file(url, read_all_groups, page_checksum_verification=True)
    except OSError, pa.ArrowException:
        return False
