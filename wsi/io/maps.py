"""Storage of maps as Zarr groups, with coordinates in µm, for `xarray.open_zarr`."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from wsi import storage
from wsi.io import zarr_arrays
from wsi.io.zarr_arrays import ZarrArray, ZarrFormat
from wsi.types import Array, Json

_MAX_CHUNK_SIZE = 1024


class MapLayout(NamedTuple):
    """The shape and dtype of a map, and the shape of its chunks."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_shape: tuple[int, ...]

    @classmethod
    def from_shape(cls, shape: tuple[int, ...], dtype: str) -> MapLayout:
        chunk_shape = tuple(max(min(size, _MAX_CHUNK_SIZE), 1) for size in shape)
        return cls(shape, np.dtype(dtype), chunk_shape)


class MapGroup(NamedTuple):
    """An opened group. Its arrays, which include y and x, are read by slicing."""

    arrays: dict[str, Any]
    provenance: Json


def create_maps(
    url: str,
    layouts: Mapping[str, MapLayout],
    y_um: Array,
    x_um: Array,
    provenance: Json,
    zarr_format: ZarrFormat,
) -> dict[str, ZarrArray]:
    """Create a group in the new directory `url`, and return its empty maps by name.

    Unwritten cells read as NaN, or 0 for integers. Format 3 needs fewer files, but here holds only
    floating-point maps.
    """

    def create_array(
        name: str, layout: MapLayout, dimensions: list[str], **attributes: Any
    ) -> None:
        shape, dtype, chunk_shape = layout
        arrays[name] = ZarrArray(
            f"{url}/{name}",
            shape,
            dtype.newbyteorder("<"),
            chunk_shape,
            dimensions,
            zarr_format,
            # xarray converts an integer array that has a fill value to floats.
            fill_value=np.nan if dtype.kind == "f" else None,
            attributes=attributes | ({"_ARRAY_DIMENSIONS": dimensions} if zarr_format == 2 else {}),
        )
        arrays[name].write_metadata()

    arrays: dict[str, ZarrArray] = {}
    for axis, values in ("y", y_um), ("x", x_um):
        create_array(axis, MapLayout.from_shape((len(values),), "f8"), [axis], units="µm")
        arrays[axis][()] = np.asarray(values)
    for name, layout in layouts.items():
        extra_dimensions = (f"c{i or ''}" for i in range(len(layout.shape) - 2))
        create_array(name, layout, ["y", "x", *extra_dimensions])
    zarr_arrays.write_group(url, provenance, zarr_format, arrays)
    return {name: arrays[name] for name in layouts}


def write_maps(
    url: str, maps: Mapping[str, Array], y_um: Array, x_um: Array, provenance: Json
) -> None:
    """Write the in-memory 2D `maps` as float32 arrays to the new directory `url`."""
    layouts = {name: MapLayout.from_shape(values.shape, "f4") for name, values in maps.items()}
    for name, array in create_maps(url, layouts, y_um, x_um, provenance, 3).items():
        array[()] = maps[name]


def open_maps(url: str) -> MapGroup:
    """Open the group at `url`, with its arrays in the order of their names."""
    try:
        group = json.loads(storage.read_file(f"{url}/zarr.json"))
    except FileNotFoundError:
        return storage.call_with_retries(url, lambda *_: _open_zarr2_maps(url))
    arrays = {
        name: ZarrArray.from_metadata(f"{url}/{name}", metadata)
        for name, metadata in sorted(group["consolidated_metadata"]["metadata"].items())
    }
    return MapGroup(arrays, group["attributes"])


def _open_zarr2_maps(url: str) -> MapGroup:
    """Open the map of a user's function, or the maps of result formats 1 and 2."""
    import zarr

    group = zarr.open_consolidated(storage.open_zarr_store(url), mode="r", zarr_format=2)
    return MapGroup(dict(sorted(group.arrays())), dict(group.attrs))


def read_maps(url: str) -> dict[str, Array]:
    """Read every array of the group at `url` into memory, including the coordinates."""
    return {
        name: storage.call_with_retries(url, lambda *_, array=array: array[()])
        for name, array in open_maps(url).arrays.items()
    }


def is_readable(url: str) -> bool:
    """Return whether every metadata document at `url` parses and every chunk decodes."""
    import zarr

    try:
        for name in storage.list_files_recursively(url):
            if name.rpartition("/")[2].startswith((".z", "zarr.json")):
                json.loads(storage.read_file(f"{url}/{name}"))
        group = zarr.open_group(storage.open_zarr_store(url), mode="r")
        for _, array in group.members(max_depth=None):
            for block in np.ndindex(array.cdata_shape) if isinstance(array, zarr.Array) else ():
                array.blocks[block]  # type: ignore[union-attr]
    except Exception:
        return False
    return True
