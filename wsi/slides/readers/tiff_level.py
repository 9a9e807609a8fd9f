"""One level of a TIFF as RGB, from one page or from one page per channel."""

from collections import ChainMap
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import color
from wsi.slides.readers.levels import Geometry
from wsi.slides.readers.prefetch import Segments
from wsi.slides.readers.tiff_page import PageReader
from wsi.types import Array, Json


class TiffLevel:
    """A level whose tifffile `pages` are in RGB order, with one of `readers` per page."""

    def __init__(
        self, pages: Sequence[Any], readers: Sequence[PageReader], geometry: Geometry, bits: int
    ) -> None:
        if len({(reader.shape, reader.segment) for reader in readers}) > 1:
            raise SlideError("its channels differ in size or tiling; save it as RGB")
        first_page = pages[0]
        self.geometry, self.segment, self._readers = geometry, readers[0].segment, readers
        self.max_decoder_shrink = min(reader.codec.max_decoder_shrink for reader in readers)
        self._bits = min(bits, first_page.bitspersample)
        self._palettes = [_read_palette(page, len(pages) > 1) for page in pages]
        self._sample_count, self._is_premultiplied = _count_color_samples(first_page)
        self.is_picklable = all(reader.codec.is_picklable for reader in readers)
        self.has_slow_decoder = readers[0].codec.is_slow
        self._is_missing = None if self.lengths.all() else self.lengths == 0

    def __getstate__(self) -> Json:
        # Reading pixels does not need `lengths`, which is as large as the segment index.
        return {name: value for name, value in vars(self).items() if name != "lengths"}

    @cached_property
    def lengths(self) -> Array:
        """The byte count of each segment of the level; 0 if any of its planes is missing."""
        planes = np.concatenate([reader.index.get_lengths() for reader in self._readers])
        stored_lengths = planes.sum(0) * planes.all(0)
        shape, segment = np.array(self.geometry.shape), np.array(self.segment)
        stored_shape = np.array(self._readers[0].shape)
        grid_shape = -(-shape // segment)
        rows, columns = np.where(stored_shape >= shape, grid_shape, stored_shape // segment)
        lengths = np.zeros(grid_shape, np.int64)
        lengths[:rows, :columns] = stored_lengths[:rows, :columns]
        return lengths

    def _get_segment_slices(self, box: Box) -> tuple[slice, slice]:
        """Return the slices of `lengths` for the segments that intersect `box`."""
        height, width = self.segment
        rows, columns = box.to_grid_cells(height), box.to_grid_cells(width)
        return slice(rows.top, rows.bottom), slice(columns.left, columns.right)

    def has_segments(self, box: Box) -> bool:
        """Return whether any stored segment intersects `box`."""
        if self._is_missing is None:
            return not (box & Box.from_shape(self.geometry.shape)).is_empty
        return not self._is_missing[self._get_segment_slices(box)].all()

    def find_missing_boxes(self, box: Box) -> list[Box]:
        """Return the boxes of the missing segments that intersect `box`."""
        if self._is_missing is None:
            return []
        rows, columns = self._get_segment_slices(box)
        missing = np.argwhere(self._is_missing[rows, columns])
        corners = np.add(missing, (rows.start, columns.start)) * self.segment
        level_box = Box.from_shape(self.geometry.shape)
        return [
            Box.from_shape(self.segment).translate(*corner) & level_box
            for corner in corners.tolist()
        ]

    def read(self, box: Box, shrink: int) -> Array:
        """Return `box` of the level decoded at 1 / `shrink`. Missing segments are not filled."""
        channels = [
            self._convert_samples(reader.read(box, shrink), palette)
            for reader, palette in zip(self._readers, self._palettes, strict=True)
        ]
        return channels[0] if len(channels) == 1 else np.dstack(channels)

    def prefetch_segments(self, boxes: list[Box]) -> Segments:
        """Return the stored bytes of the segments that intersect `boxes`, in every page."""
        return dict(ChainMap(*(reader.prefetch_segments(boxes) for reader in self._readers)))

    def _convert_samples(self, samples: Array, palette: Array | None) -> Array:
        if palette is not None:
            return palette.take(samples[..., 0], 0)
        if len(self._readers) > 1:
            return color.to_uint8(samples[..., :1], self._bits)
        color_samples = samples[..., : self._sample_count]
        return color.to_rgb(color_samples, self._bits, premultiplied=self._is_premultiplied)


def _count_color_samples(page: Any) -> tuple[int, bool]:
    """Return the number of color and alpha samples, and whether alpha is premultiplied."""
    extra_samples = tuple(page.extrasamples)
    alpha_types = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
    if page.photometric == PHOTOMETRIC.MINISBLACK:
        alpha = extra_samples[-1] if extra_samples and extra_samples[-1] in alpha_types else None
        color_count = len(color.find_rgb_channels(page.samplesperpixel - bool(alpha)))
    else:
        alpha = extra_samples[0] if extra_samples and extra_samples[0] in alpha_types else None
        color_count = 3
    return color_count + bool(alpha), alpha == EXTRASAMPLE.ASSOCALPHA


def _read_palette(page: Any, is_channel: bool) -> Array | None:
    """Return the uint8 (index, color) palette of `page`; only its intensity if `is_channel`."""
    if page.photometric != PHOTOMETRIC.PALETTE or (is_channel and page.bitspersample > 8):
        return None
    if page.colormap is None:
        raise SlideError("it has indexed colors but no palette; save it as RGB")
    # TIFF specifies 16-bit palette entries, but some writers store 8-bit values.
    extra_bits = 8 if page.colormap.max() > 255 else 0
    table: Array = (page.colormap.T >> extra_bits).astype(np.uint8)
    return table.max(1, keepdims=True) if is_channel else table


def get_palette_color(page: Any) -> str:
    """Return the hex color of the channel that the palette of `page` shows, or ""."""
    if (table := _read_palette(page, is_channel=False)) is None:
        return ""
    return "".join("ff" if max_value else "00" for max_value in table.max(0))
