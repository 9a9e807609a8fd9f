"""Zarr arrays and groups of format 2 or 3, written in whole chunks.

The zarr library takes several milliseconds for each array and each write, which is most of the
time of a small image.
"""

import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from compression import zstd
from dataclasses import dataclass, field
from typing import Any, Literal, Self

import imagecodecs
import numpy as np

from wsi import storage
from wsi.types import Array, Json

type ZarrFormat = Literal[2, 3]
type Selection = tuple[slice, ...]
"""A slice without a step for each leading axis."""

_LEVEL = 1
_FORMAT_3_CODECS = [
    {"name": "bytes", "configuration": {"endian": "little"}},
    {"name": "zstd", "configuration": {"level": _LEVEL, "checksum": False}},
]
# More readers of format 2 support Blosc than plain Zstandard.
_FORMAT_2_CODEC = {"id": "blosc", "cname": "zstd", "clevel": _LEVEL, "shuffle": 1, "blocksize": 0}


def encode_chunk(values: Array, zarr_format: ZarrFormat) -> bytes:
    """Return the content of the chunk file of the little-endian `values`."""
    if zarr_format == 3:
        return zstd.compress(values.tobytes(), _LEVEL)
    options: Json = {"compressor": "zstd", "shuffle": 1, "typesize": values.itemsize}
    return bytes(imagecodecs.blosc_encode(values.tobytes(), _LEVEL, numthreads=1, **options))


@dataclass(frozen=True)
class ZarrArray:
    """An array at `url`. Creating this object accesses no file."""

    url: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_shape: tuple[int, ...]
    dimensions: Sequence[str]
    zarr_format: ZarrFormat
    fill_value: float | None
    """The value of unwritten cells. None, which only format 2 allows, reads as 0."""
    has_nested_keys: bool = False
    """Whether each index of a chunk is a directory, as OME-Zarr requires."""
    is_sparse: bool = False
    """Whether chunks may be missing."""
    attributes: Json = field(default_factory=dict)

    @classmethod
    def from_metadata(cls, url: str, metadata: Json) -> Self:
        """Return the array of format 3, without nested keys, that wrote `metadata`."""
        return cls(
            url,
            tuple(metadata["shape"]),
            np.dtype(metadata["data_type"]),
            tuple(metadata["chunk_grid"]["configuration"]["chunk_shape"]),
            metadata["dimension_names"],
            3,
            float(metadata["fill_value"]),
        )

    def build_documents(self) -> dict[str, Json]:
        """Return the metadata files by name."""
        is_nan = self.fill_value is not None and np.isnan(self.fill_value)
        common: Json = {
            "zarr_format": self.zarr_format,
            "shape": self.shape,
            "fill_value": "NaN" if is_nan else self.fill_value,
        }
        if self.zarr_format == 2:
            array = common | {
                "chunks": self.chunk_shape,
                "dtype": self.dtype.str,
                "order": "C",
                "filters": None,
                "compressor": _FORMAT_2_CODEC,
                "dimension_separator": self._separator,
            }
            return {".zarray": array} | ({".zattrs": self.attributes} if self.attributes else {})
        array = common | {
            "node_type": "array",
            "data_type": self.dtype.name,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunk_shape}},
            "chunk_key_encoding": {
                "name": "default" if self.has_nested_keys else "v2",
                "configuration": {"separator": self._separator},
            },
            "codecs": _FORMAT_3_CODECS,
            "dimension_names": list(self.dimensions),
            "attributes": self.attributes,
        }
        return {"zarr.json": array}

    def write_metadata(self) -> None:
        _write_documents(self.url, self.build_documents())

    def get_chunk_url(self, index: Sequence[int]) -> str:
        prefix = "c/" if self.has_nested_keys and self.zarr_format == 3 else ""
        return f"{self.url}/{prefix}{self._separator.join(map(str, index))}"

    def __setitem__(self, selection: Selection, values: Array) -> None:
        """Write `values` to `selection`, which must consist of whole chunks within the array."""

        def write_chunk(index: tuple[int, ...], inner: Selection, outer: Selection) -> None:
            chunk = np.asarray(values[outer], self.dtype)
            if chunk.shape != self.chunk_shape:
                chunk = self._create_filled_array(self.chunk_shape)
                chunk[inner] = values[outer]
            storage.create_file(self.get_chunk_url(index), encode_chunk(chunk, self.zarr_format))

        self._apply_to_chunks(write_chunk, selection)

    def __getitem__(self, selection: Selection) -> Array:
        """Read `selection`. In a sparse array, missing chunks have the fill value."""
        values = self._create_filled_array(tuple(map(len, self._get_ranges(selection))))

        def read_chunk(index: tuple[int, ...], inner: Selection, outer: Selection) -> None:
            try:
                content = storage.read_file(self.get_chunk_url(index))
            except FileNotFoundError:
                if self.is_sparse:
                    return
                raise
            decode: Any = zstd.decompress if self.zarr_format == 3 else imagecodecs.blosc_decode
            chunk = np.frombuffer(decode(content), self.dtype).reshape(self.chunk_shape)
            values[outer] = chunk[inner]

        self._apply_to_chunks(read_chunk, selection)
        return values

    @property
    def _separator(self) -> str:
        return "/" if self.has_nested_keys else "."

    def _create_filled_array(self, shape: tuple[int, ...]) -> Array:
        if not self.fill_value:
            return np.zeros(shape, self.dtype)
        return np.full(shape, self.fill_value, self.dtype)

    def _get_ranges(self, selection: Selection) -> list[range]:
        slices = (*selection, *[slice(None)] * (len(self.shape) - len(selection)))
        return [range(size)[axis] for size, axis in zip(self.shape, slices, strict=True)]

    def _apply_to_chunks(self, action: Callable[..., None], selection: Selection) -> None:
        """Call `action` with each chunk's index, and its slices in the chunk and the selection."""
        axes = map(_split_range, self._get_ranges(selection), self.chunk_shape, strict=True)
        chunks = [tuple(zip(*chunk, strict=True)) for chunk in itertools.product(*axes)]
        if storage.is_local(self.url):
            for chunk in chunks:
                action(*chunk)
        else:
            storage.map_concurrently(lambda chunk: action(*chunk), chunks)


def _split_range(cells: range, chunk_size: int) -> Iterator[tuple[int, slice, slice]]:
    for index in range(cells.start // chunk_size, -(-cells.stop // chunk_size)):
        origin = index * chunk_size
        start, stop = max(cells.start, origin), min(cells.stop, origin + chunk_size)
        yield (
            index,
            slice(start - origin, stop - origin),
            slice(start - cells.start, stop - cells.start),
        )


def write_group(
    url: str,
    attributes: Json,
    zarr_format: ZarrFormat,
    consolidated_arrays: Mapping[str, ZarrArray] | None = None,
) -> None:
    """Write the metadata of a group, with a copy of that of `consolidated_arrays`."""
    copies = {
        f"{name}/{file_name}" if zarr_format == 2 else name: document
        for name, array in (consolidated_arrays or {}).items()
        for file_name, document in array.build_documents().items()
    }
    documents: dict[str, Json]
    if zarr_format == 2:
        documents = {".zgroup": {"zarr_format": 2}, ".zattrs": attributes}
        if copies:
            metadata = documents | copies
            documents[".zmetadata"] = {"zarr_consolidated_format": 1, "metadata": metadata}
    else:
        group: Json = {"zarr_format": 3, "node_type": "group", "attributes": attributes}
        if copies:
            inline = {"kind": "inline", "must_understand": False, "metadata": copies}
            group["consolidated_metadata"] = inline
        documents = {"zarr.json": group}
    _write_documents(url, documents)


def _write_documents(url: str, documents: Mapping[str, Json]) -> None:
    for name, document in documents.items():
        storage.create_file(f"{url}/{name}", json.dumps(document).encode())
