"""Validation of reduced pyramid levels against full resolution, using a sample of patches."""

from collections.abc import Iterator

import cv2
import numpy as np

from wsi import storage
from wsi.imaging.boxes import Box
from wsi.slides.readers.source import Source, rescale_box
from wsi.types import Array

# Patches are compared in blocks of at least 4 pixels, to tolerate resampling and rounding.
_BLOCKS_PER_SIDE, _MIN_BLOCK_PX = 8, 4
_FINE_PATCH_PX = 256
_MAX_DOWNSAMPLE_RATIO = 16.5
_SECTORS_PER_SIDE, _OUTLIER_COUNT = 3, 4
# The mean block difference may be this many gray levels plus this fraction of the contrast.
_NOISE_TOLERANCE, _CONTRAST_FRACTION = 6.0, 0.5
_GLASS_RANGE, _BLACK_THRESHOLD = 10, 15


def is_level_valid(source: Source, level: int, overview: Array | None = None) -> bool:
    """Return whether `level` matches the finer levels of `source` in a sample of patches.

    Without `overview`, the patches with the most stored bytes are compared. With `overview`, an RGB
    image of the whole level, patches whose brightness contradicts their byte count are compared.
    """
    if overview is not None:
        patches = _PatchGrid(source, level)
        return patches.are_valid(patches.select_outlier_patches(overview))
    if level not in source.level_validity:
        patches = _PatchGrid(source, level)
        source.level_validity[level] = patches.are_valid(patches.select_largest_patches())
    return source.level_validity[level]


class _PatchGrid:
    """A grid of square patches on a level, each covering about one tile of the reference level."""

    def __init__(self, source: Source, level: int) -> None:
        self._source, self._level, header = source, level, source.header
        ratios = [
            np.divide(header.get_downsample(level), header.get_downsample(i)) for i in range(level)
        ]
        candidate_levels = (
            i for i, ratio in enumerate(ratios) if ratio.max() <= _MAX_DOWNSAMPLE_RATIO
        )
        self._reference_level = next(
            (i for i in candidate_levels if not i or is_level_valid(source, i)), 0
        )
        self._ratio = ratios[self._reference_level]
        patch_px = max(round(_FINE_PATCH_PX / self._ratio.max()), _BLOCKS_PER_SIDE * _MIN_BLOCK_PX)
        # The last row and column may include padding.
        self._extent = np.maximum(np.subtract(header.shapes[level], 1), 1)
        self._patch_shape = np.minimum(patch_px, self._extent)
        self._grid_shape = self._extent // self._patch_shape
        rows, columns = (
            ((np.arange(count) + 0.5) * step).astype(int)
            for count, step in zip(
                self._grid_shape, self._patch_shape * header.get_downsample(level), strict=True
            )
        )
        self._byte_counts = source.get_tile_byte_counts(rows[:, None], columns)

    def select_largest_patches(self) -> Iterator[Array]:
        """Yield the index of each sector's patch with the most bytes, preferring the center."""
        rows, columns = (
            np.array_split(np.arange(n), min(n, _SECTORS_PER_SIDE)) for n in self._grid_shape
        )
        for sector_rows in rows:
            for sector_columns in columns:
                center_distance = abs(sector_rows - sector_rows.mean())[:, None] + abs(
                    sector_columns - sector_columns.mean()
                )
                score = self._byte_counts[np.ix_(sector_rows, sector_columns)] - center_distance / (
                    center_distance.max() + 1
                )
                y, x = np.unravel_index(score.argmax(), score.shape)
                yield np.array([sector_rows[y], sector_columns[x]])

    def select_outlier_patches(self, overview: Array) -> Iterator[Array]:
        """Yield the blank patches with the most bytes and the non-blank ones with the fewest."""
        overview_scale = np.divide(overview.shape[:2], self._source.header.shapes[self._level])
        height, width = np.ceil(self._grid_shape * self._patch_shape * overview_scale).astype(int)
        green = overview[:height, :width, 1]
        means = cv2.resize(green, self._grid_shape[::-1].tolist(), interpolation=cv2.INTER_AREA)
        is_blank = (means >= int(means.max()) - _GLASS_RANGE) | (means < _BLACK_THRESHOLD)
        # Seeded noise spreads ties evenly over the slide, and is deterministic.
        byte_counts = self._byte_counts + np.random.default_rng(0).random(self._byte_counts.shape)
        for is_candidate, order in ((is_blank, -byte_counts), (~is_blank, byte_counts)):
            yield from np.argwhere(is_candidate)[np.argsort(order[is_candidate])[:_OUTLIER_COUNT]]

    def are_valid(self, indices: Iterator[Array]) -> bool:
        """Return whether the patches at all `indices` match the reference level."""
        if self._source.is_remote:
            return all(storage.map_concurrently(self._is_patch_valid, indices))
        return all(map(self._is_patch_valid, indices))

    def _is_patch_valid(self, index: Array) -> bool:
        """Return whether the patch at the (row, column) `index` matches the reference level."""
        row, column = index.tolist()
        key, cache = (self._level, row, column), self._source.patch_validity
        if key not in cache:
            cache[key] = self._compare_patch(index)
        return cache[key]

    def _compare_patch(self, index: Array) -> bool:
        box = Box.from_shape(self._patch_shape.tolist()).translate(
            *(index * self._patch_shape).tolist()
        )
        shrink = 2 ** int(np.log2(np.clip(self._ratio.min(), 1, 8)))
        fine_extent = Box.from_shape(
            self._source.header.shapes[self._reference_level]
        ).to_grid_cells(shrink)
        fine_box = rescale_box(box, self._ratio / shrink) & fine_extent
        size = np.clip(self._patch_shape[::-1] // _MIN_BLOCK_PX, 1, _BLOCKS_PER_SIDE).tolist()
        coarse, fine = (
            cv2.resize(rgb.astype(np.float32), size, interpolation=cv2.INTER_AREA)
            for rgb in (
                self._source.read(self._level, box),
                self._source.read_downsampled(self._reference_level, fine_box, shrink),
            )
        )
        tolerance = _NOISE_TOLERANCE + _CONTRAST_FRACTION * fine.std((0, 1))
        return bool(np.all(abs(coarse - fine).mean((0, 1)) <= tolerance))
