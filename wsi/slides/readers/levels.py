"""Downsample and extent of reduced pyramid levels, whose stored shapes may include padding."""

from typing import NamedTuple

import numpy as np

type Shape = tuple[int, int]
type Pair = tuple[float, float]

_MIN_DOWNSAMPLE = 1.2
# Spacings are written with as few as three digits.
_SPACING_TOLERANCE = 0.01
_MAX_PADDING_TILES = 3


class Geometry(NamedTuple):
    """The shape of a level without padding, and its (y, x) downsample from full resolution."""

    shape: Shape
    downsample: Pair

    @classmethod
    def from_downsample(cls, full_shape: Shape, downsample: float) -> Geometry:
        """Return the geometry of an image of `full_shape` reduced by `downsample`."""
        height, width = (max(int(side / downsample), 1) for side in full_shape)
        return cls((height, width), (float(downsample), float(downsample)))


def compute_downsample(full_shape: Shape, shape: Shape) -> Pair:
    """Return the (y, x) downsample of an unpadded level; an integer if within rounding error."""
    ratio = np.divide(full_shape, shape)
    for factor in (2 ** round(np.log2(ratio.mean())), max(round(ratio.mean()), 1)):
        if np.all(abs(np.divide(full_shape, factor) - shape) <= 1):
            return float(factor), float(factor)
    return float(ratio[0]), float(ratio[1])


def is_proportional(full_shape: Shape, shape: Shape) -> bool:
    """Return whether `shape` is a reduction of `full_shape` with the same aspect ratio."""
    aspect_ratio = full_shape[0] / full_shape[1]
    is_smaller = max(full_shape) >= _MIN_DOWNSAMPLE * max(shape)
    return is_smaller and abs(shape[1] * aspect_ratio - shape[0]) <= 1.5 * (1 + aspect_ratio)


def find_padded_downsamples(full_shape: Shape, shape: Shape, tile_shape: Shape) -> list[int]:
    """Return the powers of two that reduce `full_shape` to `shape` after padding to whole tiles."""
    return [
        2**power
        for power in range(1, 12)
        if shape
        == tuple(
            -(-(length // 2**power) // step) * step
            for length, step in zip(full_shape, tile_shape, strict=True)
        )
    ]


def infer_geometry(
    full_shape: Shape, shape: Shape, tile_shape: Shape, spacing: float | None
) -> Geometry | None:
    """Return the geometry of a level with the stored `shape`, or None if it is ambiguous.

    `spacing` is the ratio of the level's pixel size to that of full resolution, if the file has
    both.
    """
    ratio = compute_downsample(full_shape, shape)
    unpadded = Geometry(shape, ratio) if is_proportional(full_shape, shape) else None
    # Many writers repeat the full-resolution spacing on every level.
    if spacing and spacing >= _MIN_DOWNSAMPLE:
        if abs(spacing / round(spacing) - 1) < _SPACING_TOLERANCE:
            spacing = round(spacing)
        elif unpadded and abs(spacing / ratio[1] - 1) < _SPACING_TOLERANCE:
            return unpadded
        padding = np.subtract(shape, np.divide(full_shape, spacing))
        if unpadded and padding.max() <= 1:
            return unpadded
        if padding.min() >= -1 and np.all(padding <= np.multiply(tile_shape, _MAX_PADDING_TILES)):
            return Geometry.from_downsample(full_shape, spacing)
    downsamples = find_padded_downsamples(full_shape, shape, tile_shape)
    if not downsamples or ratio[0] == ratio[1] == downsamples[0]:
        return unpadded
    return Geometry.from_downsample(full_shape, downsamples[0]) if len(downsamples) == 1 else None
