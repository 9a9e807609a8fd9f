"""Stitch the arrays that a function returns for its tiles into one map."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from wsi import storage
from wsi.engine import parts as part_files
from wsi.engine.parts import Part
from wsi.imaging.boxes import Box
from wsi.io import maps
from wsi.io.zarr_arrays import ZarrArray, ZarrFormat
from wsi.pipeline.work import Work
from wsi.slides.tiles import Tile
from wsi.types import Array

ARRAY_TABLE = "array"
# Format 2 has every dtype that a function can return.
ZARR_FORMAT: ZarrFormat = 2


class Layout(NamedTuple):
    """The shape and dtype of the array of one tile core."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def promote_layout(layout: Layout | None, values: Array) -> Layout:
    """Return `layout` with a dtype that also represents `values` without loss."""
    if layout and layout.shape != values.shape:
        raise TypeError(
            f"tiles returned arrays of different shapes: {layout.shape} and {values.shape}"
        )
    return Layout(values.shape, np.result_type(values, layout.dtype if layout else values))


def crop_to_core(values: Array, tile: Tile, covers: str | None) -> pa.Table:
    """Crop `values` to the core of `tile`, and encode it as a patch.

    `values` covers the tile or its core, optionally downsampled by an integer factor.
    """
    side, size, length = tile.box.shape[0], tile.core_box.shape[0], len(values)
    step = side // max(length, 1)
    is_square = length > 0 and values.shape[1] == length
    is_match_by_extent = {
        "tile": is_square and step * length == side and not (tile.overlap % step or size % step),
        "core": is_square and not size % length and (length == size or covers == "core"),
    }
    if not covers and tile.overlap and is_match_by_extent["tile"] and not size % length:
        raise TypeError(
            f"an array of {length} x {length} may cover the tile or its core; "
            'pass covers="tile" or covers="core"'
        )
    matching_extents = [
        name for name, is_match in is_match_by_extent.items() if is_match and covers in (None, name)
    ]
    if not matching_extents:
        expected_size = size if covers == "core" else side
        is_channel_first = values.ndim > 2 and values.shape[-1] == values.shape[-2] != length
        remedy = "; convert (C, H, W) to (H, W, C) with np.moveaxis(array, 0, -1)"
        raise TypeError(
            f"an array must start with the shape {(expected_size, expected_size)}, optionally "
            f"downsampled by an integer that divides size and overlap, not {values.shape}"
            + (remedy if is_channel_first else "")
        )
    if matching_extents[0] == "tile":
        core = slice(tile.overlap // step, (tile.overlap + size) // step)
        values = values[core, core]
    return part_files.encode_patch(*tile.core_box[:2], values)


def create_map(url: str, layout: Layout, work: Work, size: int, mpp: float) -> ZarrArray:
    """Create the Zarr array for cores of `size` pixels at `mpp`, with one chunk per core."""
    step = size // layout.shape[0]
    map_shape = work.slide.plane(mpp).box.to_grid_cells(step).shape
    y, x = ((np.arange(side) + 0.5) * mpp * step for side in map_shape)
    name = work.analysis.name
    layouts = {name: maps.MapLayout(map_shape + layout.shape[2:], layout.dtype, layout.shape)}
    return maps.create_maps(url, layouts, y, x, work.provenance, ZARR_FORMAT)[name]


def iterate_patches(parts: Iterable[Part], size: int) -> Iterator[tuple[Box, int, Array]]:
    """Yield the box in the map, the downsampling factor and the values of each array in `parts`."""
    tables = (part[ARRAY_TABLE] for part in parts if ARRAY_TABLE in part)
    for box, values in chain.from_iterable(map(part_files.decode_patches, tables)):
        step = size // len(values)
        yield (
            Box.from_shape(values.shape).translate(box.top // step, box.left // step),
            step,
            values,
        )


def stitch_arrays(parts: Iterable[Part], layout: Layout, work: Work, size: int, mpp: float) -> None:
    """Write the arrays of `parts`, for cores of `size` pixels at `mpp`, as one Zarr map."""
    url = work.file(f"{work.analysis.name}.zarr")
    array = create_map(url, layout, work, size, mpp)
    with storage.convert_storage_errors(url):
        for box, _, values in iterate_patches(parts, size):
            clipped_box = box & Box.from_shape(array.shape)
            array[clipped_box.slices] = values[clipped_box.get_relative_slices(box)]
