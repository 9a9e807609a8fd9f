"""A slide at one scale, on a fixed pixel grid: a pixel's value does not depend on the read box."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from wsi.imaging.boxes import Box
from wsi.imaging.normalization import Normalizer
from wsi.slides.readers.source import GLASS, Header
from wsi.types import Array

ANALYSIS_MPP = 0.5
"""The pixel size, in µm, at which the built-in analyses read a slide."""

# A level too coarse by up to this factor is upsampled: the next has four times the pixels.
_MAX_UPSAMPLING = 1.1
# Oversampling needs this many source pixels per output pixel, from a level of at most this area.
_OVERSAMPLED_STEP, _MAX_OVERSAMPLED_PX = 3.5, 200_000_000
# This bounds the memory of a read. It holds a default tile of a 40x scan, since blocks that
# share a stored tile each decode it.
_SOURCE_BLOCK_PX = 6144


def accept_level(level: int, overview: Array | None) -> bool:
    return True


@dataclass(frozen=True)
class Plane:
    """A resampled view of a slide. `scale` is its (y, x) downsample from full resolution."""

    header: Header
    read_source: Callable[[int, Box, int], Array]
    scale: tuple[float, float]
    oversampled: bool = False
    """Read a finer level than needed, if it is small, to average away JPEG ringing."""
    is_level_valid: Callable[[int, Array | None], bool] = accept_level
    """Validates a reduced level, optionally using an image of the whole level."""
    level_count: int | None = None
    """Read only from this many of the finest levels."""
    stored_shape: tuple[int, int] | None = None
    """The shape of the stored level, if the plane is one; writers round it up or down."""
    normalizer: Normalizer | None = None
    """The stain normalization that is applied to every read, after resampling and padding."""

    @cached_property
    def shape(self) -> tuple[int, int]:
        if self.stored_shape:
            return self.stored_shape
        height, width = self.header.shapes[0]
        return max(round(height / self.scale[0]), 1), max(round(width / self.scale[1]), 1)

    @property
    def box(self) -> Box:
        return Box.from_shape(self.shape)

    @property
    def level(self) -> int:
        """The pyramid level that is read."""
        return self._read_plan[0]

    @cached_property
    def _read_plan(self) -> tuple[int, int, tuple[float, float]]:
        """The level to read, the power of two to reduce it by, and the remaining (y, x) step."""
        steps = [
            np.divide(self.scale, self.header.get_downsample(level))
            for level in range(self.level_count or len(self.header.shapes))
        ]
        usable_levels = [
            level for level, step in enumerate(steps) if step.min() * _MAX_UPSAMPLING >= 1
        ]
        level = max(usable_levels, default=0)
        while self.oversampled and level and steps[level].min() < _OVERSAMPLED_STEP:
            if np.prod(self.header.shapes[level - 1]) > _MAX_OVERSAMPLED_PX:
                break
            level -= 1
        while level and not self.is_level_valid(level, None):
            level -= 1
        shrink = 2 ** max(int(np.log2(steps[level].min() * _MAX_UPSAMPLING)), 0)
        y, x = np.round(steps[level] / shrink, 9).tolist()
        return level, shrink, (y, x)

    def read(self, box: Box | None = None) -> Array:
        """Return `box`, by default the whole plane, as uint8 RGB; white outside the slide."""
        rgb = self._read_whole_plane() if box is None else self._read_padded_box(box)
        return self.normalizer.apply(rgb) if self.normalizer else rgb

    def _read_whole_plane(self) -> Array:
        rgb, level = self._read_padded_box(self.box), self.level
        # The tissue mask is computed from this image, so it is also used to validate the level.
        if level and not self.is_level_valid(level, rgb):
            return replace(self, level_count=level)._read_whole_plane()
        return rgb

    def _read_padded_box(self, box: Box) -> Array:
        clipped_box = box & self.box
        block_px = max(_SOURCE_BLOCK_PX // self._read_plan[1], 16)
        is_one_block = math.prod(clipped_box.shape) <= block_px**2
        if is_one_block and clipped_box == box:
            return self._read_clipped_box(box)
        rgb = np.full((*box.shape, 3), GLASS, np.uint8)
        if not clipped_box.is_empty:
            for block in [clipped_box] if is_one_block else clipped_box.iterate_blocks(block_px):
                rgb[block.get_relative_slices(box)] = self._read_clipped_box(block)
        return rgb

    def _read_clipped_box(self, box: Box) -> Array:
        level, shrink, step = self._read_plan
        height, width = Box.from_shape(self.header.shapes[level]).to_grid_cells(shrink).shape
        if step == (1, 1) and box.bottom <= height and box.right <= width:
            return np.ascontiguousarray(self.read_source(level, box, shrink))
        from wsi.slides import resample

        rows = resample.compute_taps(box.top, box.bottom, step[0], height)
        columns = resample.compute_taps(box.left, box.right, step[1], width)
        source_box = Box(rows.start, columns.start, rows.stop, columns.stop)
        return resample.resample_image(self.read_source(level, source_box, shrink), rows, columns)
