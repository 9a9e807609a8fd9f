"""Slides as lazy xarray arrays, with one Dask task per Zarr chunk."""

from typing import Any

import dask.array
import numpy as np
import xarray
from dask.tokenize import tokenize

from wsi.slides import zarr_view
from wsi.slides.plane import Plane
from wsi.slides.readers.levels import Pair
from wsi.types import Array

_CHUNK_PX = 2048


def make_plane_data_array(
    plane: Plane, pixel_size: Pair | None, mpp: float | None, slide_key: object
) -> xarray.DataArray:
    """Return `plane` as a lazy (y, x, c) array.

    `pixel_size` is µm per pixel along y and x. `slide_key` identifies the slide in Dask task names.
    """
    pixels = zarr_view.make_plane_array(plane, (_CHUNK_PX, _CHUNK_PX))
    data = _to_dask_array(pixels, f"slide-{tokenize(slide_key, plane.scale)}")
    coordinates = {
        axis: (axis, (np.arange(length) + 0.5) * step, {"units": "µm"})
        for axis, length, step in zip("yx", plane.shape, pixel_size or (), strict=False)
    }
    return xarray.DataArray(data, coordinates, ("y", "x", "c"), "rgb", {"mpp": mpp} if mpp else {})


def make_tile_data_array(
    plane: Plane, core_origins: Array, size: int, overlap: int, mpp: float, slide_key: object
) -> xarray.DataArray:
    """Return the tiles of `plane` at `core_origins` as a lazy (tile, y, x, c) array."""
    origins = core_origins - overlap
    pixels = zarr_view.make_tile_array(plane, origins, size + 2 * overlap)
    data = _to_dask_array(pixels, f"tiles-{tokenize(slide_key, origins, size, overlap, mpp)}")
    coordinates = {"origin_y": ("tile", origins[:, 0]), "origin_x": ("tile", origins[:, 1])}
    attributes = {"mpp": mpp, "size": size, "overlap": overlap}
    return xarray.DataArray(data, coordinates, ("tile", "y", "x", "c"), "rgb", attributes)


def _to_dask_array(pixels: Any, name: str) -> Any:
    meta = np.empty((0,) * pixels.ndim, np.uint8)
    return dask.array.from_array(pixels, chunks=pixels.chunks, name=name, fancy=False, meta=meta)
