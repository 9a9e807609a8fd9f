"""Reader for one level of an OME-Zarr, with detection of missing chunks."""

from itertools import product
from typing import Any

import numpy as np

from wsi import storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import color, scenes
from wsi.types import Array

# A channel of a chunk may equal the fill value only if the others are within this fraction.
_MAX_FILL_DISTANCE = 0.25

PYRAMID_MARKER_ATTRIBUTE = "wsi_pyramid"
"""Marks a pyramid from wsi, which has every chunk. Other writers omit those of the fill value."""
CANVAS_ORIGIN_ATTRIBUTE = "wsi_canvas_origin"
"""The `Header.origin` of a converted slide."""


def make_incomplete_error(part: str) -> SlideError:
    """Return the error for an OME-Zarr in which `part` is missing."""
    return SlideError(f"it is incomplete: {part} is missing; finish copying it and run again")


class ZarrLevel:
    def __init__(self, group: Any, path: str, axes: list[str]) -> None:
        self._has_all_chunks = PYRAMID_MARKER_ATTRIBUTE in group.attrs
        self._array, self._axes = group.get(path), axes
        if self._array is None:
            raise make_incomplete_error(f"level {path}")
        self._sizes = dict(zip(axes, self._array.shape, strict=True))
        self._chunk_sizes = dict(zip(axes, self._array.shards or self._array.chunks, strict=True))
        self.shape = self._sizes["y"], self._sizes["x"]
        self.chunk_shape = self._chunk_sizes["y"], self._chunk_sizes["x"]
        """The (y, x) shape of one stored file: a chunk, or a shard of chunks."""
        self.channels: int = self._sizes.get("c", 1)
        self.bits: int = 8 * self._array.dtype.itemsize
        self._fill_value = self._array.fill_value or 0

    def check_layout(self) -> None:
        """Raise unless the array is one plane of unsigned 8- or 16-bit samples."""
        color.check_sample_type(self._array.dtype)
        for axis, size in self._sizes.items():
            if axis == "z" and size > 1:
                raise scenes.make_multiple_planes_error(size)
            if axis not in ("y", "x", "c") and size > 1:
                raise scenes.make_multiple_planes_error(
                    size, "time points" if axis == "t" else f"{axis} planes"
                )

    def read(self, box: Box) -> Array:
        """Return the samples of `box` as (y, x, channel)."""
        selection = {"y": box.slices[0], "x": box.slices[1], "c": slice(None)}
        samples = self._array[tuple(selection.get(axis, 0) for axis in self._axes)]
        output_axes = [axis for axis in self._axes if axis in selection]
        return np.atleast_3d(
            samples.transpose([output_axes.index(axis) for axis in "yxc" if axis in output_axes])
        )

    def find_missing_boxes(self, url: str, box: Box, samples: Array) -> list[Box]:
        """Return the boxes of the missing chunk files that intersect `box`.

        `samples` is the result of `read(box)`. Only chunks that equal the fill value are looked up.
        """
        height, width = self.chunk_shape
        rows, columns = box.to_grid_cells(height), box.to_grid_cells(width)
        missing_boxes = []
        for row, column in product(
            range(rows.top, rows.bottom), range(columns.left, columns.right)
        ):
            chunk_box = Box.from_shape(self.chunk_shape).translate(
                row * height, column * width
            ) & Box.from_shape(self.shape)
            chunk_samples = samples[(chunk_box & box).get_relative_slices(box)]
            missing_channels = [
                channel
                for channel in np.flatnonzero(chunk_samples[0, 0] == self._fill_value).tolist()
                if (chunk_samples[..., channel] == self._fill_value).all()
                and not storage.path_exists(f"{url}/{self._get_chunk_key(row, column, channel)}")
            ]
            if missing_channels and self._has_all_chunks:
                raise self.make_missing_chunk_error(chunk_box)
            if len(missing_channels) == self.channels:
                missing_boxes.append(chunk_box)
            elif missing_channels and self._is_far_from_fill(
                np.delete(self.read(chunk_box), missing_channels, 2)
            ):
                raise self.make_missing_chunk_error(chunk_box)
        return missing_boxes

    def _is_far_from_fill(self, samples: Array) -> bool:
        # 16-bit samples seldom use their full range.
        span = max(int(samples.max()), int(self._fill_value), 255)
        return bool(abs(samples.mean() - self._fill_value) > _MAX_FILL_DISTANCE * span)

    def _get_chunk_key(self, row: int, column: int, channel: int) -> str:
        indices = {"y": row, "x": column, "c": channel // self._chunk_sizes.get("c", 1)}
        key = self._array.metadata.encode_chunk_key(
            tuple(indices.get(axis, 0) for axis in self._axes)
        )
        return f"{self._array.path}/{key}"

    def make_missing_chunk_error(self, chunk_box: Box) -> SlideError:
        return make_incomplete_error(
            f"a chunk at x={chunk_box.left}, y={chunk_box.top} of level {self._array.basename}"
        )
