"""Writer of OME-Zarr pyramids. Metadata is written last, so a partial pyramid does not open."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import cv2
import numpy as np

from wsi import storage
from wsi.imaging.boxes import Box
from wsi.io import zarr_arrays
from wsi.io.zarr_arrays import ZarrArray, ZarrFormat
from wsi.slides.readers.source import downsample_by_averaging
from wsi.slides.readers.zarr_level import CANVAS_ORIGIN_ATTRIBUTE, PYRAMID_MARKER_ATTRIBUTE
from wsi.types import Array, Json, OmeVersion

CHUNK_SIZE_PX = 1024
# A task writes one block of whole chunks, so that no chunk has two writers.
BLOCK_SIZE_PX = 2048
# A block is downsampled in memory while the result still consists of whole chunks.
_LEVELS_PER_TASK = (BLOCK_SIZE_PX // CHUNK_SIZE_PX).bit_length()
_MARKER = {PYRAMID_MARKER_ATTRIBUTE: 1}
_FILL_VALUES = {"float32": np.nan, "uint8": 255, "uint32": 0}


@dataclass(frozen=True)
class Pyramid:
    """A pyramid of (y, x) arrays, or (c, y, x) with `channels`, downsampled by 2 per level."""

    url: str
    shape: tuple[int, int]
    dtype: str
    channels: Sequence[str] = ()
    version: OmeVersion = "0.4"

    @property
    def level_count(self) -> int:
        return max(int(np.ceil(np.log2(max(self.shape) / CHUNK_SIZE_PX))), 0) + 1

    def get_level_box(self, level: int) -> Box:
        """Return the extent of `level` in its own pixels."""
        return Box.from_shape(self.shape).to_grid_cells(2**level)

    @property
    def _zarr_format(self) -> ZarrFormat:
        return 3 if self.version == "0.5" else 2

    def create_arrays(self) -> None:
        """Create the group and an empty array for each level, in a directory that is empty."""
        zarr_arrays.write_group(self.url, _MARKER, self._zarr_format)
        for level in range(self.level_count):
            self._get_array(level).write_metadata()

    def _get_array(self, level: int) -> ZarrArray:
        shape = self.get_level_box(level).shape
        channel_shape = (len(self.channels),) if self.channels else ()
        return ZarrArray(
            f"{self.url}/{level}",
            channel_shape + shape,
            np.dtype(self.dtype),
            (1,) * len(channel_shape) + tuple(min(side, CHUNK_SIZE_PX) for side in shape),
            "cyx" if self.channels else "yx",
            self._zarr_format,
            _FILL_VALUES[self.dtype],
            has_nested_keys=True,
            is_sparse=self.dtype == "uint32",
        )

    def _get_selection(self, box: Box) -> tuple[slice, ...]:
        return (slice(None), *box.slices) if self.channels else box.slices

    def read_block(self, level: int, box: Box) -> Array:
        """Read `box` of `level`."""
        return self._get_array(level)[self._get_selection(box)]

    def write_block(self, level: int, box: Box, values: Array) -> None:
        """Write `values` to `box` of `level`, which must consist of whole chunks."""
        self._get_array(level)[self._get_selection(box)] = values

    def downsample_block(self, level: int, box: Box) -> None:
        """Fill `box` of `level` from `level - 1`: uint8 by averaging, other types by sampling."""
        finer_pixels = self.read_block(level - 1, box.scale(2))
        self.write_block(
            level,
            box,
            np.array([downsample_by_averaging(channel, 2) for channel in finer_pixels])
            if self.dtype == "uint8"
            else finer_pixels[..., ::2, ::2],
        )

    def write_metadata(
        self,
        pixel_um: Sequence[float] | None,
        origin_um: Sequence[float] = (0, 0),
        canvas_origin: tuple[int, int] = (0, 0),
        **extra_attributes: Any,
    ) -> None:
        """Write the multiscales metadata. `origin_um` is the (y, x) center of the first pixel.

        `canvas_origin` is the slide's `Header.origin`, to which ASAP's coordinates are relative.
        """
        unit = {"unit": "micrometer"} if pixel_um else {}
        axes = [{"name": "c", "type": "channel"}][: len(self.channels)] + [
            {"name": name, "type": "space", **unit} for name in "yx"
        ]
        size = np.array(pixel_um or (1.0, 1.0))
        datasets = [
            {
                "path": str(level),
                "coordinateTransformations": self._build_transformations(
                    level, size, np.array(origin_um)
                ),
            }
            for level in range(self.level_count)
        ]
        multiscale: Json = {"axes": axes, "datasets": datasets}
        if self.version == "0.5":
            attributes: Json = {
                "ome": {"version": "0.5", "multiscales": [multiscale], **extra_attributes}
            }
        else:
            attributes = {"multiscales": [{"version": "0.4", **multiscale}], **extra_attributes}
        if any(canvas_origin):
            attributes[CANVAS_ORIGIN_ATTRIBUTE] = list(map(int, canvas_origin))
        zarr_arrays.write_group(self.url, _MARKER | attributes, self._zarr_format)

    def _build_transformations(self, level: int, pixel_size: Array, origin: Array) -> list[Json]:
        # An averaged pixel is centered on its source pixels; a sampled pixel is not shifted.
        shift = origin + pixel_size * (2**level - 1) / 2 * (self.dtype == "uint8")
        channel_axis_count = min(len(self.channels), 1)
        scale = {
            "type": "scale",
            "scale": [1.0] * channel_axis_count + (pixel_size * 2**level).tolist(),
        }
        translation = {
            "type": "translation",
            "translation": [0.0] * channel_axis_count + shift.tolist(),
        }
        return [scale, translation] if shift.any() else [scale]

    def build_omero_metadata(self, colors: Sequence[str], channel_maxima: Sequence[float]) -> Json:
        """Return the omero metadata: a color and a display range for each channel."""
        channels = [
            {
                "label": label,
                "color": color,
                "active": True,
                "window": {"min": 0, "max": maximum, "start": 0, "end": maximum},
            }
            for label, color, maximum in zip(self.channels, colors, channel_maxima, strict=True)
        ]
        return {"channels": channels, "rdefs": {"model": "color"}}


def _run_on_threads(tasks: list[Callable[[], None]]) -> None:
    storage.map_concurrently(operator.call, tasks)


def write_rgb(
    url: str,
    read: Callable[[Box], Array],
    shape: tuple[int, int],
    pixel_um: Sequence[float] | None,
    version: OmeVersion = "0.4",
    run: Callable[[list[Callable[[], None]]], object] = _run_on_threads,
    canvas_origin: tuple[int, int] = (0, 0),
) -> None:
    """Write the pixels from `read` as a lossless pyramid. `run` executes one level's tasks."""
    pyramid = Pyramid(url, shape, "uint8", ("red", "green", "blue"), version)
    # The directory itself may be a link or a mount point.
    for name in storage.list_names(url):
        storage.remove_path(f"{url}/{name}")
    pyramid.create_arrays()
    run(
        [
            partial(_copy_block, read, pyramid, block)
            for block in pyramid.get_level_box(0).iterate_blocks(BLOCK_SIZE_PX)
        ]
    )
    for level in range(_LEVELS_PER_TASK, pyramid.level_count):
        run(
            [
                partial(pyramid.downsample_block, level, block)
                for block in pyramid.get_level_box(level).iterate_blocks(BLOCK_SIZE_PX)
            ]
        )
    omero = pyramid.build_omero_metadata(["FF0000", "00FF00", "0000FF"], [255] * 3)
    pyramid.write_metadata(pixel_um, canvas_origin=canvas_origin, omero=omero)


def _copy_block(read: Callable[[Box], Array], pyramid: Pyramid, block: Box) -> None:
    rgb = read(block)
    for level in range(min(_LEVELS_PER_TASK, pyramid.level_count)):
        pyramid.write_block(level, block.to_grid_cells(2**level), np.stack(cv2.split(rgb)))
        rgb = downsample_by_averaging(rgb, 2)


def get_pyramid_state(url: str) -> Literal["absent", "partial", "complete", "foreign"]:
    """Return the state of the pyramid at `url`; "foreign" if this package did not write it."""
    import zarr

    if not storage.path_exists(url) or (
        storage.get_file_info(url)["type"] == "directory" and not storage.list_directory(url)
    ):
        return "absent"
    try:
        attributes = zarr.open_group(storage.open_zarr_store(url), mode="r").attrs
    except Exception:
        return "foreign"
    if PYRAMID_MARKER_ATTRIBUTE not in attributes:
        return "foreign"
    return "complete" if "multiscales" in attributes or "ome" in attributes else "partial"
