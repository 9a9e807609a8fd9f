"""Parquet tables whose rows are encoded by parallel tasks, and only copied by the last one.

Columns that depend on the whole table, such as ids, are deferred: they are encoded on assembly.
"""

from collections.abc import Collection, Iterable, Iterator
from itertools import chain, groupby, islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from wsi import storage
from wsi.io import parquet, parquet_chunks
from wsi.io.parquet_chunks import ColumnChunk
from wsi.storage.streamed_writes import save_digest, write_chunks
from wsi.types import Json

# Fewer rows would make a row group that is mostly overhead, so they are merged on assembly.
_MIN_ENCODED_BYTES = 2**19


class Piece(NamedTuple):
    """Consecutive rows of a table."""

    packed_rows: pa.Table
    """A result of `pack_rows`."""
    deferred_columns: pa.Table = pa.table({})
    """The other columns. Those that are absent are null."""


def pack_rows(
    rows: pa.Table | pd.DataFrame, schema: pa.Schema, deferred_names: Collection[str] = ()
) -> pa.Table:
    """Return `rows` of a table with the flat `schema`, encoded unless they are few."""
    table = parquet.cast_to_schema(
        rows, pa.schema([field for field in schema if field.name not in deferred_names])
    )
    if table.nbytes < _MIN_ENCODED_BYTES:
        return table
    return parquet_chunks.to_table(_encode_chunks(table, parquet.get_writer_options(schema)))


def count_rows(packed_rows: pa.Table) -> int:
    """Return the number of rows from which `pack_rows` computed `packed_rows`."""
    is_encoded = parquet_chunks.is_chunk_table(packed_rows)
    return int(packed_rows["row_count"][0].as_py()) if is_encoded else len(packed_rows)


def assemble_table(url: str, schema: pa.Schema, pieces: Iterable[Piece], provenance: Json) -> None:
    """Write `pieces` to `url` as one Parquet file."""
    options = parquet.get_writer_options(schema)
    groups = _generate_row_groups(pieces, schema, options)
    first_groups = list(islice(groups, 2))
    if len(first_groups) < 2 and all(isinstance(group, pa.Table) for group in first_groups):
        parquet.write_table(url, schema, first_groups, provenance)
        return
    empty_file = pa.BufferOutputStream()
    pq.ParquetWriter(empty_file, parquet.add_metadata(schema, provenance), **options).close()
    encoded_groups = (
        _encode_chunks(group, options) if isinstance(group, pa.Table) else group
        for group in chain(first_groups, groups)
    )
    with storage.write_atomically(url) as temporary_path:
        digest = write_chunks(
            temporary_path, parquet_chunks.stream_file(empty_file.getvalue(), encoded_groups)
        )
    save_digest(Path(url), digest)


def _generate_row_groups(
    pieces: Iterable[Piece], schema: pa.Schema, options: Json
) -> Iterator[pa.Table | list[ColumnChunk]]:
    """Yield the chunks of each encoded piece, and merge consecutive other pieces."""
    for is_encoded, run in groupby(pieces, lambda piece: parquet_chunks.is_chunk_table(piece[0])):
        if is_encoded:
            yield from (_complete_chunks(piece, schema, options) for piece in run)
        else:
            yield from filter(len, parquet.group_batches(map(_complete_table, run), schema))


def _complete_table(piece: Piece) -> pa.Table:
    names = [name for table in piece for name in table.column_names]
    return pa.table([column for table in piece for column in table.columns], names)


def _complete_chunks(piece: Piece, schema: pa.Schema, options: Json) -> list[ColumnChunk]:
    chunks = parquet_chunks.from_table(piece.packed_rows)
    encoded_names = {chunk.name for chunk in chunks}
    if deferred_names := [name for name in schema.names if name not in encoded_names]:
        deferred_schema = pa.schema(map(schema.field, deferred_names))
        table = parquet.cast_to_schema(piece.deferred_columns, deferred_schema)
        chunks += _encode_chunks(table, options)
    chunk_by_name = {chunk.name: chunk for chunk in chunks}
    return [chunk_by_name[name] for name in schema.names]


def _encode_chunks(table: pa.Table, options: Json) -> list[ColumnChunk]:
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, row_group_size=len(table), store_schema=False, **options)
    return parquet_chunks.split_file(sink.getvalue(), table.column_names)
