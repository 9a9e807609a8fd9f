"""Assembly of one Parquet file from column chunks that separate tasks have encoded.

A column chunk's bytes do not depend on its position. Only two offsets in its metadata do, so a file
is assembled by copying the chunks and writing a new footer. Field ids are those of parquet.thrift.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa

from wsi.io import thrift

_MAGIC = b"PAR1"
_FILE_ROW_COUNT, _FILE_ROW_GROUPS = 3, 4
_GROUP_COLUMNS, _CHUNK_METADATA = 1, 3
_VALUE_COUNT, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE = 5, 6, 7
_DATA_PAGE_OFFSET, _DICTIONARY_PAGE_OFFSET = 9, 11


class ColumnChunk(NamedTuple):
    """The pages of one column of one row group, and its metadata without the page offsets."""

    name: str
    pages: pa.Buffer
    row_count: int
    uncompressed_size: int
    dictionary_size: int
    """The size of the dictionary page that precedes the data pages, or 0."""
    metadata_head: bytes
    metadata_middle: bytes
    """The metadata between the data page offset and the dictionary page offset, if there is one."""
    metadata_tail: bytes

    def encode_metadata(self, offset: int) -> bytes:
        """Return the ColumnChunk struct for pages that start at `offset` in the file."""
        return b"".join(
            [
                self.metadata_head,
                thrift.encode_integer(offset + self.dictionary_size),
                self.metadata_middle,
                thrift.encode_integer(offset) if self.dictionary_size else b"",
                self.metadata_tail,
            ]
        )


def split_file(content: pa.Buffer, names: Sequence[str]) -> list[ColumnChunk]:
    """Return the chunks of `content`, a file with one row group of the flat columns `names`."""
    footer = _get_footer(content)
    # The header of a list with one element takes one byte.
    row_group = thrift.find_field(footer, 0, _FILE_ROW_GROUPS) + 1
    columns, _ = thrift.locate_elements(
        footer, thrift.find_field(footer, row_group, _GROUP_COLUMNS)
    )
    return [
        _parse_chunk(name, footer[column], content)
        for name, column in zip(names, columns, strict=True)
    ]


def _get_footer(content: pa.Buffer) -> bytes:
    size = int.from_bytes(content[-8:-4].to_pybytes(), "little")
    return bytes(content[-8 - size : -8].to_pybytes())


def _parse_chunk(name: str, struct: bytes, content: pa.Buffer) -> ColumnChunk:
    fields, _ = thrift.locate_fields(struct, thrift.find_field(struct, 0, _CHUNK_METADATA))
    data_field = fields[_DATA_PAGE_OFFSET]
    first_field = fields.get(_DICTIONARY_PAGE_OFFSET, data_field)
    start, data_start = (thrift.decode_integer(struct[f]) for f in (first_field, data_field))
    row_count, uncompressed_size, size = (
        thrift.decode_integer(struct[fields[field_id]])
        for field_id in (_VALUE_COUNT, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE)
    )
    return ColumnChunk(
        name,
        content.slice(start, size),
        row_count,
        uncompressed_size,
        data_start - start,
        struct[: data_field.start],
        struct[data_field.stop : first_field.start],
        struct[first_field.stop :],
    )


def stream_file(
    empty_file: pa.Buffer, row_groups: Iterable[Sequence[ColumnChunk]]
) -> Iterator[bytes | pa.Buffer]:
    """Yield the bytes of a Parquet file with the schema of `empty_file`, and `row_groups`."""
    yield _MAGIC
    offset, row_count, group_structs = len(_MAGIC), 0, []
    for chunks in row_groups:
        group_structs.append(_encode_row_group(chunks, offset))
        offset += sum(len(chunk.pages) for chunk in chunks)
        row_count += chunks[0].row_count
        yield from (chunk.pages for chunk in chunks)
    template = _get_footer(empty_file)
    fields, _ = thrift.locate_fields(template, 0)
    count_field, groups_field = fields[_FILE_ROW_COUNT], fields[_FILE_ROW_GROUPS]
    footer = b"".join(
        [
            template[: count_field.start],
            thrift.encode_integer(row_count),
            template[count_field.stop : groups_field.start],
            thrift.encode_struct_list(group_structs),
            template[groups_field.stop :],
        ]
    )
    yield footer + len(footer).to_bytes(4, "little") + _MAGIC


def _encode_row_group(chunks: Sequence[ColumnChunk], start: int) -> bytes:
    """Return the RowGroup struct of `chunks`, which are consecutive from the offset `start`."""
    if len(row_counts := {chunk.row_count for chunk in chunks}) != 1:
        raise ValueError(f"the columns of a row group have the row counts {sorted(row_counts)}")
    column_structs, offset = [], start
    for chunk in chunks:
        column_structs.append(chunk.encode_metadata(offset))
        offset += len(chunk.pages)

    def encode_field(id_delta: int, value: int) -> bytes:
        return thrift.encode_field_header(id_delta, thrift.I64) + thrift.encode_integer(value)

    # The fields are columns, total_byte_size, num_rows, file_offset and total_compressed_size.
    return b"".join(
        [
            thrift.encode_field_header(1, thrift.LIST),
            thrift.encode_struct_list(column_structs),
            encode_field(1, sum(chunk.uncompressed_size for chunk in chunks)),
            encode_field(1, chunks[0].row_count),
            encode_field(2, start),
            encode_field(1, offset - start),
            thrift.STOP,
        ]
    )


def to_table(chunks: Sequence[ColumnChunk]) -> pa.Table:
    """Return `chunks` as a table with one row each, for a part; it is not compressed again."""
    columns = dict(zip(ColumnChunk._fields, zip(*chunks, strict=True), strict=True))
    # `pa.array` would never release memoryviews of the pages.
    pages = pa.array([chunk.pages.to_pybytes() for chunk in chunks], pa.large_binary())
    return pa.table(columns | {"pages": pages}, metadata={"compression": "none"})


def is_chunk_table(table: pa.Table) -> bool:
    """Return whether `table` is a result of `to_table`."""
    return tuple(table.column_names) == ColumnChunk._fields


def from_table(table: pa.Table) -> list[ColumnChunk]:
    """Return the chunks that `to_table` stored in `table`, without copying their pages."""
    columns = (
        [pages.as_buffer() for pages in table[name]] if name == "pages" else table[name].to_pylist()
        for name in ColumnChunk._fields
    )
    return list(map(ColumnChunk, *columns, strict=True))
