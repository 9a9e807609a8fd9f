"""The offsets and byte counts of the tiles or strips of one TIFF page."""

from typing import Any, NamedTuple

import numpy as np

from wsi import storage
from wsi.errors import SlideError
from wsi.types import Array, Json

# An index of up to this many segments is pickled whole, which saves a request per read.
_MAX_PICKLED_SEGMENTS = 256


class _StoredTable(NamedTuple):
    """The position and type of a tag's values in the file."""

    offset: int
    dtype: np.dtype[Any]


class SegmentIndex:
    """A validated index of segments, whose `shape` is (plane, row, column).

    The index of a scan takes megabytes. A pickled copy therefore omits it, and reads from the file
    only the entries that are looked up.
    """

    def __init__(self, url: str, page: Any, grid_shape: tuple[int, int]) -> None:
        self._url, self.shape = url, (int(page.shaped[0]), *grid_shape)
        offsets = np.array(page.dataoffsets, np.int64)
        lengths = np.array(page.databytecounts, np.int64)
        if not len(offsets) == len(lengths) == np.prod(self.shape):
            raise SlideError("the file is corrupt: its directory does not list every tile")
        file_size = page.parent.filehandle.size
        if (offsets + lengths)[(lengths > 0) & (offsets != 0)].max(initial=0) > file_size:
            raise SlideError(f"the file is truncated at {file_size:,} bytes; copy it again")
        self._arrays: tuple[Array, Array] | None = offsets, lengths
        self._tables = _locate_tables(page) if len(offsets) > _MAX_PICKLED_SEGMENTS else []

    def __getstate__(self) -> Json:
        return vars(self) | ({"_arrays": None} if self._tables else {})

    def look_up(self, indices: Array) -> tuple[Array, Array]:
        """Return the offsets and lengths at the flat `indices`. A missing segment has length 0."""
        arrays = self._arrays
        if arrays is None:
            first = int(indices.min())
            arrays, indices = self._read_tables(first, int(indices.max()) + 1), indices - first
        offsets, lengths = (array[indices].astype(np.int64, copy=False) for array in arrays)
        return offsets, lengths * (offsets != 0)

    def get_lengths(self) -> Array:
        """Return the length of every segment, in an array of `shape`."""
        return self.look_up(np.arange(np.prod(self.shape)))[1].reshape(self.shape)

    def _read_tables(self, start: int, stop: int) -> tuple[Array, Array]:
        starts, stops = (
            [table.offset + index * table.dtype.itemsize for table in self._tables]
            for index in (start, stop)
        )
        chunks = zip(storage.read_ranges(self._url, starts, stops), self._tables, strict=True)
        offsets, lengths = (
            np.frombuffer(data, table.dtype, stop - start) for data, table in chunks
        )
        return offsets, lengths


def _locate_tables(page: Any) -> list[_StoredTable]:
    """Return the tables of tile offsets and lengths, or [] if tifffile derived other values."""
    tags = page.tags.get("TileOffsets"), page.tags.get("TileByteCounts")
    if not all(tags) or (tags[0].value, tags[1].value) != (page.dataoffsets, page.databytecounts):
        return []
    return [
        _StoredTable(
            tag.valueoffset, np.dtype(f"{page.parent.byteorder}u{tag.valuebytecount // tag.count}")
        )
        for tag in tags
    ]
