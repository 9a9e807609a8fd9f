"""Block matching: the correlation of two descriptor images in each grid cell, at each shift."""

import cv2
import numpy as np

from wsi.jit import compile_kernel
from wsi.registration.descriptors import get_pixel_positions
from wsi.registration.section import Section
from wsi.registration.transform import Transform
from wsi.types import Array


def sample_fixed(fixed: Section, transform: Transform, cell_px: int) -> Array:
    """Return the channels of `fixed` on the grid of `transform`, with `cell_px` pixels a cell."""
    positions = get_pixel_positions(transform.displacements.shape[:2], cell_px)
    return fixed.sample_channels(transform.grid_to_fixed, positions, 1 / cell_px)


def sample_moving(moving: Section, transform: Transform, cell_px: int) -> Array:
    """Return the channels of `moving`, warped to match the result of `sample_fixed`."""
    positions = get_pixel_positions(transform.displacements.shape[:2], cell_px)
    offsets = cv2.resize(transform.displacements.astype(np.float32), positions.shape[1::-1])
    return moving.sample_channels(transform.grid_to_moving, positions + offsets, 1 / cell_px)


def sample_pair(
    fixed: Section, moving: Section, transform: Transform, cell_px: int
) -> tuple[Array, Array]:
    """Return the results of `sample_fixed` and `sample_moving`."""
    return sample_fixed(fixed, transform, cell_px), sample_moving(moving, transform, cell_px)


def correlate_cells(fixed: Array, moving: Array, cell_px: int, radius: int) -> Array:
    """Return the mean inner product of `fixed` and the shifted `moving` in each cell.

    The inputs are (4, y, x). The result is (row, column, y shift, x shift), for shifts from
    -`radius` to `radius`.
    """
    rows, columns = fixed.shape[1] // cell_px, fixed.shape[2] // cell_px
    sums = np.zeros((rows, columns, 2 * radius + 1, 2 * radius + 1), np.float32)
    _sum_products(fixed, np.pad(moving, ((0, 0), (radius, radius), (radius, radius))), sums)
    return sums / cell_px**2


@compile_kernel("void(f4[:, :, ::1], f4[:, :, ::1], f4[:, :, :, ::1])")
def _sum_products(fixed: Array, padded_moving: Array, sums: Array) -> None:
    width = fixed.shape[2]
    cell_px, column_sums = width // sums.shape[1], np.empty(width, np.float32)
    for row, shift_y, shift_x in np.ndindex(sums.shape[0], sums.shape[2], sums.shape[3]):
        column_sums[:] = 0
        for channel in range(len(fixed)):
            for y in range(row * cell_px, (row + 1) * cell_px):
                first, second = fixed[channel, y], padded_moving[channel, y + shift_y, shift_x:]
                for x in range(width):
                    column_sums[x] += first[x] * second[x]
        for column in range(sums.shape[1]):
            total = np.float32(0)
            for x in range(column * cell_px, (column + 1) * cell_px):
                total += column_sums[x]
            sums[row, column, shift_y, shift_x] = total
