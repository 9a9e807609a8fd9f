"""Positions of the grading windows on a slide."""

import numpy as np

from wsi.imaging.boxes import Box
from wsi.types import Array

WINDOW_PX = 344
# Minimum tissue fraction of a window, for engineered features and for network features.
MIN_TISSUE, MIN_TISSUE_FOR_NETWORKS = 0.6, 0.35
# Features of windows smaller than this (128 µm square) are not comparable.
MIN_SIDE_PX = 256


def compute_starts(length: int) -> Array:
    """Return the even start offsets of half-overlapping windows that span `length` pixels."""
    max_start = max(length - WINDOW_PX, 0)
    count = round(max_start / (WINDOW_PX // 2)) + 1
    positions = np.linspace(0, max_start, count) if count > 1 else np.array([max_start / 2])
    return (positions // 2 * 2).astype(np.int64)


def compute_side(length: int) -> int:
    return min(WINDOW_PX, length // 2 * 2)


def compute_centers(length: int) -> Array:
    return compute_starts(length) + compute_side(length) // 2


def list_windows(core: Box, shape: tuple[int, int]) -> list[tuple[int, int, Box]]:
    """Return the row, column and box of each window whose center is in `core`."""
    if min(shape) < MIN_SIDE_PX:
        return []
    rows, columns = (
        np.flatnonzero(
            (compute_centers(length) >= axis_slice.start)
            & (compute_centers(length) < axis_slice.stop)
        ).tolist()
        for length, axis_slice in zip(shape, core.slices, strict=True)
    )
    origin_box = Box.from_shape(tuple(map(compute_side, shape)))
    tops, lefts = (compute_starts(length).tolist() for length in shape)
    return [
        (row, column, origin_box.translate(tops[row], lefts[column]))
        for row in rows
        for column in columns
    ]
