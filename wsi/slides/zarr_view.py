"""Zarr arrays whose chunks are decoded from a slide on demand."""

import asyncio
import json
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.slides.readers.levels import Pair, Shape
from wsi.slides.readers.source import GLASS
from wsi.types import Array, Json

_CHUNK_PX = 512
_METADATA = "zarr.json"


@dataclass(frozen=True)
class _VirtualArray:
    """A virtual uint8 array. `read` maps a chunk index to its pixels, with color last."""

    axes: tuple[str, ...]
    shape: tuple[int, ...]
    chunk: tuple[int, ...]
    read: Callable[[Sequence[int]], Array]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(-(-side // step) for side, step in zip(self.shape, self.chunk, strict=True))

    def to_metadata(self) -> Json:
        # OME-Zarr has color first. A transpose codec avoids reordering each decoded chunk.
        transpose_codecs = [{"name": "transpose", "configuration": {"order": [1, 2, 0]}}]
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": "uint8",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.chunk}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            "fill_value": GLASS,
            "codecs": [*(transpose_codecs if self.axes[0] == "c" else ()), {"name": "bytes"}],
            "dimension_names": self.axes,
        }


class SlideStore(Store):
    """A read-only Zarr group. It can be pickled, because it has no pixels or open files."""

    supports_writes = False
    supports_deletes = False
    supports_listing = True

    def __init__(self, arrays: Mapping[str, _VirtualArray], attributes: Json) -> None:
        super().__init__(read_only=True)
        self._arrays = arrays
        self._documents = {
            f"{name}/{_METADATA}": array.to_metadata() for name, array in arrays.items()
        }
        self._documents[_METADATA] = {
            "zarr_format": 3,
            "node_type": "group",
            "attributes": attributes,
        }

    def __eq__(self, other: object) -> bool:
        return self is other

    def __repr__(self) -> str:
        return "SlideStore"

    def _get_chunk_reader(self, key: str) -> Callable[[], Array] | None:
        """Return a function that reads the chunk at `key`, or None if `key` is not a chunk."""
        name, _, chunk_path = key.partition("/c/")
        array, index_parts = self._arrays.get(name), chunk_path.split("/")
        if (
            not array
            or len(index_parts) != len(array.grid)
            or not all(map(str.isdecimal, index_parts))
        ):
            return None
        index = list(map(int, index_parts))
        return partial(array.read, index) if np.less(index, array.grid).all() else None

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key in self._documents:
            content = np.frombuffer(json.dumps(self._documents[key]).encode(), np.uint8)
        elif read := self._get_chunk_reader(key):
            pixels = await asyncio.wrap_future(_get_decoder_pool(os.getpid()).submit(read))
            content = pixels.reshape(-1)
        else:
            return None
        return prototype.buffer.from_array_like(content[_to_slice(byte_range)])

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        return key in self._documents or self._get_chunk_reader(key) is not None

    async def set(self, key: str, value: Buffer) -> None:
        self._check_writable()

    async def delete(self, key: str) -> None:
        self._check_writable()

    def _iterate_keys(self) -> Iterator[str]:
        yield from self._documents
        for name, array in self._arrays.items():
            for index in np.ndindex(array.grid):
                yield "/".join([name, "c", *map(str, index)])

    async def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        for key in self._iterate_keys():
            if key.startswith(prefix):
                yield key

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        directory = f"{prefix.strip('/')}/".lstrip("/")
        keys = self._iterate_keys() if directory else self._documents
        relative_keys = (key.removeprefix(directory) for key in keys if key.startswith(directory))
        for name in dict.fromkeys(key.partition("/")[0] for key in relative_keys):
            yield name

    def list(self) -> AsyncIterator[str]:
        return self.list_prefix("")


@cache
def _get_decoder_pool(process_id: int) -> ThreadPoolExecutor:
    """Return the decoder thread pool of `process_id`; a forked process needs a new one.

    Zarr's pool would deadlock, because reading an OME-Zarr slide waits for that pool.
    """
    return ThreadPoolExecutor(thread_name_prefix="wsi-decoder")


def _to_slice(request: ByteRequest | None) -> slice:
    if request is None:
        return slice(None)
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    if isinstance(request, OffsetByteRequest):
        return slice(request.offset, None)
    return slice(-request.suffix, None) if request.suffix else slice(0)


def make_multiscale_group(planes: Sequence[Plane], pixel_size: Pair | None) -> zarr.Group:
    """Return an OME-Zarr 0.5 group with one (c, y, x) array for each of `planes`."""
    unit = {"unit": "micrometer"} if pixel_size else {}
    spatial_axes = [{"name": name, "type": "space", **unit} for name in "yx"]
    full_pixel_size = np.array(pixel_size or (1.0, 1.0))
    datasets = [
        {
            "path": str(level),
            "coordinateTransformations": _make_transformations(
                full_pixel_size * plane.scale, full_pixel_size
            ),
        }
        for level, plane in enumerate(planes)
    ]
    window = {"min": 0, "max": 255, "start": 0, "end": 255}
    channels = [
        {"label": label, "color": color, "active": True, "window": window}
        for label, color in (("red", "FF0000"), ("green", "00FF00"), ("blue", "0000FF"))
    ]
    ome = {
        "version": "0.5",
        "multiscales": [
            {"axes": [{"name": "c", "type": "channel"}, *spatial_axes], "datasets": datasets}
        ],
        "omero": {"channels": channels, "rdefs": {"model": "color"}},
    }
    chunk = choose_chunk_shape(planes[0].header.tile)
    arrays = {
        str(level): _make_virtual_array(plane, "cyx", chunk) for level, plane in enumerate(planes)
    }
    return zarr.open_group(SlideStore(arrays, {"ome": ome}), mode="r", zarr_format=3)


def _make_transformations(pixel_size: Array, full_pixel_size: Array) -> list[Json]:
    """Return a level's scale and translation. OME-Zarr coordinates refer to pixel centers."""
    return [
        {"type": "scale", "scale": [1.0, *pixel_size.tolist()]},
        {
            "type": "translation",
            "translation": [0.0, *((pixel_size - full_pixel_size) / 2).tolist()],
        },
    ]


def make_plane_array(plane: Plane, chunk: Shape) -> zarr.Array[Any]:
    """Return `plane` as a (y, x, c) Zarr array with the (y, x) shape `chunk` per chunk."""
    return _open_array(_make_virtual_array(plane, "yxc", chunk))


def make_tile_array(plane: Plane, origins: Array, side: int) -> zarr.Array[Any]:
    """Return a (tile, y, x, c) array with one `side`-pixel chunk at each of `origins`."""
    shape, read = (side, side, 3), partial(_read_tile, plane, origins, side)
    return _open_array(_VirtualArray(("tile", *"yxc"), (len(origins), *shape), (1, *shape), read))


def _open_array(chunks: _VirtualArray) -> zarr.Array[Any]:
    return zarr.open_array(SlideStore({"0": chunks}, {}), path="0", mode="r", zarr_format=3)


def choose_chunk_shape(tile_shape: Shape) -> Shape:
    """Return a chunk shape that is a multiple of `tile_shape`, so no tile is decoded twice."""
    height, width = (
        round(_CHUNK_PX / side) * side if side < 2 * _CHUNK_PX else 2 * _CHUNK_PX
        for side in tile_shape
    )
    return height, width


def _make_virtual_array(plane: Plane, axes: str, chunk_px: Shape) -> _VirtualArray:
    height, width = chunk_px
    sizes = {"c": (3, 3), "y": (plane.shape[0], height), "x": (plane.shape[1], width)}
    shape, chunk = zip(*(sizes[axis] for axis in axes), strict=True)
    read = partial(_read_chunk, plane, axes.index("y"), chunk_px)
    return _VirtualArray(tuple(axes), shape, chunk, read)


def _read_chunk(plane: Plane, y_axis: int, shape: Shape, index: Sequence[int]) -> Array:
    return plane.read(
        Box.from_shape(shape).translate(index[y_axis] * shape[0], index[y_axis + 1] * shape[1])
    )


def _read_tile(plane: Plane, origins: Array, side: int, index: Sequence[int]) -> Array:
    return plane.read(Box.from_shape((side, side)).translate(*origins[index[0]].tolist()))
