"""Rendering of stored maps and other value grids as colormapped PNG tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import cv2
import numpy as np
import zarr

from wsi import storage
from wsi.errors import UsageError
from wsi.imaging.boxes import Box
from wsi.report import figures, html
from wsi.results.slide import SlideResults
from wsi.types import Array, Json
from wsi.viewer.images import TILE_PX, BinaryResponse, TileIndex, ZoomLevel, get_tile_box
from wsi.viewer.workspace import Workspace

_MAX_CELLS_IN_MEMORY, _MAX_CHANNELS, _SAMPLED_CHUNKS = 4_000_000, 16, 16
COLORMAP = cv2.applyColorMap(np.arange(256, dtype=np.uint8), cv2.COLORMAP_VIRIDIS).reshape(256, 3)
"""The BGR color of each of the 256 colormap levels."""


def compute_color_range(values: Array) -> tuple[float, float]:
    """Return the 0.5th and 99.5th percentiles of the finite `values`, which excludes outliers."""
    finite = values[np.isfinite(values)].astype(np.float64)
    if not len(finite):
        return 0, 1
    low, high = np.percentile(finite, (0.5, 99.5)).tolist()
    if low == high:
        low, high = float(finite.min()), float(finite.max())
    return low, high if high > low else low + 1


def compute_colormap_indices(values: Array, low: float, high: float) -> Array:
    """Scale `values` from [`low`, `high`] to indices into `COLORMAP`. NaN becomes -1."""
    scaled = ((values.astype(np.float32) - low) / (high - low) * 255).clip(0, 255)
    return np.where(np.isnan(scaled), -1, scaled).astype(np.int16)


@dataclass(frozen=True)
class ValueGrid:
    """A 2D array positioned on the slide, with the value range of its colormap."""

    values: Any
    """A NumPy or Zarr array."""
    channel: tuple[int, ...]
    origin_px: tuple[float, float]
    """The top left corner (y, x), in full-resolution pixels."""
    cell_px: tuple[float, float]
    low: float
    high: float
    smooth: bool = False
    palette: Array | None = None
    """The BGR color of each class, if `values` are class indices."""

    def render_tile(self, z: int, x: int, y: int) -> BinaryResponse:
        """Render tile (`z`, `x`, `y`) as PNG. NaN cells are transparent."""
        downsample = 2**-z
        corners = (
            np.reshape(get_tile_box(x, y).scale(downsample), (2, 2)) - self.origin_px
        ) / self.cell_px
        stride = max(int(downsample / max(self.cell_px)), 1)
        box = Box(*corners.astype(int).ravel().tolist()).expand(2).align_to_grid(stride)
        box &= Box.from_shape(self.values.shape)
        if box.is_empty:
            return BinaryResponse(
                figures.encode_image(np.zeros((1, 1, 4), np.uint8), "png"), "image/png"
            )
        rows, columns = (slice(side.start, side.stop, stride) for side in box.slices)
        bgra = self._colorize_values(np.asarray(self.values[rows, columns, *self.channel]))
        step = np.divide(downsample / stride, self.cell_px)
        start = (corners[0] - box[:2]) / stride + step / 2 - 0.5
        image = cv2.warpAffine(
            bgra,
            np.array([[step[1], 0, start[1]], [0, step[0], start[0]]]),
            (TILE_PX, TILE_PX),
            flags=cv2.WARP_INVERSE_MAP | (cv2.INTER_LINEAR if self.smooth else cv2.INTER_NEAREST),
        )
        return BinaryResponse(figures.encode_image(image, "png"), "image/png")

    def _colorize_values(self, values: Array) -> Array:
        if self.palette is None:
            colors, indices = COLORMAP, compute_colormap_indices(values, self.low, self.high)
        else:
            colors, indices = self.palette, np.nan_to_num(values, nan=-1).astype(np.intp)
        return np.dstack([colors[indices.clip(0)], (indices >= 0) * np.uint8(255)])


def describe_map_layers(slide: SlideResults) -> Iterator[Json]:
    """Yield a layer description for each stored map of `slide`."""
    for name in slide.list_urls(".zarr"):
        titles = {
            key: html.format_label(key) for key in _list_variables(*_get_map_key(slide, name))
        }
        title = f"{html.format_label(name)} map"
        yield {
            "id": f"{name}.zarr",
            "kind": "map",
            "title": title,
            "is_default": False,
            "columns": titles,
        }


def get_map_scale(workspace: Workspace, slide: str, map: str, by: str) -> Json:
    """Return the color range of the variable `by` of a stored map."""
    grid = _get_grid(workspace, slide, map, by)
    return {"low": grid.low, "high": grid.high}


def render_map_tile(
    workspace: Workspace, slide: str, map: str, by: str, z: ZoomLevel, x: TileIndex, y: TileIndex
) -> BinaryResponse:
    """Render tile (`z`, `x`, `y`) of the variable `by` of a stored map as PNG."""
    return _get_grid(workspace, slide, map, by).render_tile(z, x, y)


def _get_grid(workspace: Workspace, slide: str, file_name: str, variable: str) -> ValueGrid:
    key = _get_map_key(workspace.get_slide_results(slide), file_name.removesuffix(".zarr"))
    return _load_grid(*key, variable)


def _get_map_key(slide: SlideResults, name: str) -> tuple[str, float | None]:
    """Return the URL and version of the map `name`. The version invalidates cached data."""
    return slide.get_url(f"{name}.zarr"), slide.get_record(f"{name}.zarr").finished


@lru_cache(maxsize=16)
def _open_group(url: str, version: object) -> Any:
    return zarr.open_consolidated(storage.open_zarr_store(url), mode="r")


def _list_variables(url: str, version: object) -> dict[str, tuple[Any, tuple[int, ...]]]:
    """Return the array and channel index of each 2D variable by name, with densities first."""
    arrays = sorted(
        _open_group(url, version).arrays(), key=lambda item: ("_per_" not in item[0], item[0])
    )
    return {
        " ".join([name, *map(str, channel)]): (array, channel)
        for name, array in arrays
        if array.ndim > 1
        for channel, _ in zip(np.ndindex(array.shape[2:]), range(_MAX_CHANNELS), strict=False)
    }


@lru_cache(maxsize=8)
def _load_grid(url: str, version: object, variable: str) -> ValueGrid:
    group, variables = _open_group(url, version), _list_variables(url, version)
    if variable not in variables:
        raise UsageError(f"the map has no variable {variable!r}")
    values, channel = variables[variable]
    if np.prod(values.shape[:2]) <= _MAX_CELLS_IN_MEMORY:
        sample = values = values[:, :, *channel]
        channel = ()
    else:
        sample = _sample_chunks(values, channel, storage.list_directory(f"{url}/{values.path}"))
    spans = [
        figures.compute_span(group[axis][:] / pixel_um)
        for axis, pixel_um in zip("yx", group.attrs["source_pixel_um"], strict=True)
    ]
    (top, height), (left, width) = spans
    cell_px = height / values.shape[0], width / values.shape[1]
    return ValueGrid(values, channel, (top, left), cell_px, *compute_color_range(sample))


def _sample_chunks(array: Any, channel: tuple[int, ...], files: Json) -> Array:
    """Return a flat sample of `array`'s values from the chunks that are listed in `files`."""
    chunks = [name.split(".")[:2] for name in files if name[0].isdecimal()]
    sampled_chunks = chunks[:: math.ceil(len(chunks) / _SAMPLED_CHUNKS) or 1]
    blocks = (
        array.blocks[int(row), int(column)][::4, ::4, *channel] for row, column in sampled_chunks
    )
    return np.concatenate([np.zeros(0), *(block.ravel() for block in blocks)])
