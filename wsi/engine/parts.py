"""Read and write parts. A part is the named tables that one task computes, stored as one file.

The file has the size and the CRC-32 of a JSON index, the index, and an Arrow IPC stream per table.
Small tables come first, so that one short request reads them.
"""

import errno
import io
import json
import struct
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import imagecodecs
import numpy as np
import pyarrow as pa

from wsi import storage
from wsi.errors import RunStopped
from wsi.imaging.boxes import Box
from wsi.types import Array, Json

type Part = dict[str, pa.Table]
type TableNames = Collection[str] | None
"""The tables of a part to read, or None for all. Names that start with a dot are always read."""

_HEADER = struct.Struct("<II")
_ALIGNMENT = 8
_FIRST_READ_BYTES = 2**18


def write_part(url: str, part: Part) -> None:
    """Write `part` to `url` atomically.

    A table is compressed unless its schema metadata has ``compression`` set to ``none``.
    """
    streams = sorted(
        ((name, _serialize_table(table)) for name, table in part.items()),
        key=lambda item: len(item[1]),
    )
    index = json.dumps([(name, len(data), _compute_crc(data)) for name, data in streams]).encode()
    index += b" " * (-len(index) % _ALIGNMENT)
    with storage.write_atomically(url) as temporary_path, temporary_path.open("wb") as file:
        file.write(_HEADER.pack(len(index), _compute_crc(index)) + index)
        file.writelines(data for _, data in streams)


def _serialize_table(table: pa.Table) -> pa.Buffer:
    is_compressed = (table.schema.metadata or {}).get(b"compression") != b"none"
    options = pa.ipc.IpcWriteOptions(
        compression="lz4" if is_compressed else None, use_threads=False
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _compute_crc(data: bytes | memoryview | pa.Buffer) -> int:
    # libdeflate is five times as fast as zlib.
    return int(imagecodecs.deflate_crc32(memoryview(data).cast("B")))


def read_part(url: str, names: TableNames = None) -> Part | None:
    """Read the tables `names` of the part at `url`. Return None if it is missing or corrupt."""
    content = _read_prefix(url, None if names is None else _FIRST_READ_BYTES)
    if len(content) < _HEADER.size:
        return None
    index_size, index_crc = _HEADER.unpack_from(content)
    offset = _HEADER.size + index_size
    if names is not None and offset > len(content):
        content = _read_prefix(url, offset)
    if not index_size or _compute_crc(index := content[_HEADER.size : offset]) != index_crc:
        return None
    entries = []
    for name, size, crc in json.loads(index):
        if names is None or name in names or name.startswith("."):
            entries.append((name, slice(offset, offset + size), crc))
        offset += size
    if names is not None and entries and (end := entries[-1][1].stop) > len(content):
        content = _read_prefix(url, end)
    view, options = memoryview(content), pa.ipc.IpcReadOptions(use_threads=False)
    if any(_compute_crc(view[byte_range]) != crc for _, byte_range, crc in entries):
        return None
    return {
        name: pa.ipc.open_stream(view[byte_range], options=options).read_all()
        for name, byte_range, _ in entries
    }


def _read_prefix(url: str, size: int | None) -> bytes:
    """Return up to `size` bytes from the start of `url`, or no bytes if it is missing."""
    with storage.convert_storage_errors(url):
        try:
            return storage.read_ranges(url, [0], [size])[0] if size else storage.read_file(url)
        except OSError as error:
            # S3 rejects every range of an empty object.
            if isinstance(error, FileNotFoundError) or error.errno == errno.EINVAL:
                return b""
            raise


def get_part_url(directory: str, index: int) -> str:
    """Return the URL of part `index` in `directory`."""
    return f"{directory}/{index:06}"


def list_finished_parts(directory: str) -> dict[int, Json]:
    """Return the listing entry of each part in `directory`, by part index."""
    with storage.convert_storage_errors(directory):
        return {
            int(n): entry for n, entry in storage.list_directory(directory).items() if n.isdecimal()
        }


@dataclass(frozen=True)
class Parts:
    """An iterable of parts in the order of `indices`, which loads them on each iteration."""

    indices: Sequence[int]
    load_part: Callable[[int, TableNames], Part]
    prefetch_count: int = 0
    directory: str | None = None
    """The directory of the parts, if they are stored. It is deleted with them."""
    names: TableNames = None

    @classmethod
    def from_list(cls, parts: Sequence[Part]) -> Self:
        return cls(range(len(parts)), lambda index, _: parts[index])

    def select(self, *names: str) -> Self:
        """Return these parts for a reader that needs only the tables `names`."""
        return replace(self, names=names)

    def take(self, indices: Sequence[int]) -> Self:
        """Return the parts of the tasks `indices`."""
        return replace(self, indices=indices)

    def transform(self, function: Callable[[Part], Part]) -> Self:
        """Return these parts, with `function` applied to each when it is loaded."""
        return replace(self, load_part=lambda index, names: function(self.load_part(index, names)))

    def append(self, part: Part) -> Self:
        """Return these parts followed by `part`, which is in memory."""
        return replace(
            self,
            indices=[*self.indices, -1],
            load_part=lambda index, names: part if index < 0 else self.load_part(index, names),
        )

    def spill(self, name: str, part: Part) -> Callable[[], Part]:
        """Store the intermediate result `part` as `name`, and return a function that reads it."""
        if self.directory is None:
            return partial(dict, part)
        write_part(url := f"{self.directory}/{name}", part)
        return partial(_read_spilled_part, url)

    def __len__(self) -> int:
        return len(self.indices)

    def __iter__(self) -> Iterator[Part]:
        if not self.prefetch_count:
            yield from (self.load_part(index, self.names) for index in self.indices)
            return
        context = copy_context()
        with ThreadPoolExecutor(self.prefetch_count + 1) as pool:
            yield from pool.map(
                lambda index: context.copy().run(self.load_part, index, self.names),
                self.indices,
                buffersize=self.prefetch_count,
            )


def _read_spilled_part(url: str) -> Part:
    if (part := read_part(url)) is None:
        raise RunStopped(f"{url} is missing or corrupt; run again to resume")
    return part


def merge_parts(parts: Iterable[Part]) -> Part:
    """Concatenate the tables of `parts` that have the same name."""
    tables_by_name: dict[str, list[pa.Table]] = {}
    for part in parts:
        for name, table in part.items():
            tables_by_name.setdefault(name, []).append(table)
    return {n: pa.concat_tables(t, promote_options="permissive") for n, t in tables_by_name.items()}


def encode_patch(top: int, left: int, values: Array) -> pa.Table:
    """Encode the array `values` and its origin (`top`, `left`) as a one-row table."""
    content = io.BytesIO()
    np.save(content, values, allow_pickle=False)
    values_column = pa.array([content.getvalue()], pa.large_binary())
    return pa.table({"top": [top], "left": [left], "values": values_column})


def decode_patches(table: pa.Table) -> Iterator[tuple[Box, Array]]:
    """Yield the box and the array of each row that `encode_patch` created."""
    for row in table.to_pylist():
        values = np.load(io.BytesIO(row["values"]))
        yield Box.from_shape(values.shape).translate(row["top"], row["left"]), values
