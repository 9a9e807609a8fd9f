"""Kernels that apply and invert a bilinear displacement field. All lengths are in grid cells."""

import numpy as np

from wsi.jit import compile_inline_step, compile_kernel
from wsi.types import Array

_TOLERANCE = 1e-9
_MAX_ITERATIONS = 200


@compile_inline_step
def _locate_cell(coordinate: float, node_count: int) -> tuple[int, float, float]:
    """Return the cell index, the fraction within it, and the derivative of that fraction."""
    clamped = min(max(coordinate, 0.0), node_count - 1.0)
    index = min(int(clamped), node_count - 2)
    return index, clamped - index, 1.0 if clamped == coordinate else 0.0


@compile_inline_step
def _sample_field(field: Array, x: float, y: float, axis: int) -> tuple[float, float, float]:
    """Return component `axis` of `field` and its x and y derivatives. Edge values extend out."""
    column, fraction_x, slope_x = _locate_cell(x, field.shape[1])
    row, fraction_y, slope_y = _locate_cell(y, field.shape[0])
    top_step = field[row, column + 1, axis] - field[row, column, axis]
    bottom_step = field[row + 1, column + 1, axis] - field[row + 1, column, axis]
    top = field[row, column, axis] + fraction_x * top_step
    bottom = field[row + 1, column, axis] + fraction_x * bottom_step
    return (
        top + fraction_y * (bottom - top),
        slope_x * (top_step + fraction_y * (bottom_step - top_step)),
        slope_y * (bottom - top),
    )


@compile_kernel("void(f8[:, :, ::1], f8[:, ::1])")
def add_displacements(field: Array, points: Array) -> None:
    """Replace each finite p of `points` by p + field(p)."""
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        if np.isfinite(x + y):
            points[index, 0] += _sample_field(field, x, y, 0)[0]
            points[index, 1] += _sample_field(field, x, y, 1)[0]


@compile_inline_step
def _find_preimage(field: Array, target_x: float, target_y: float) -> tuple[float, float]:
    """Solve p + field(p) = target by Newton's method with backtracking."""
    x, y, step_x, step_y, best_error = target_x, target_y, 0.0, 0.0, np.inf
    for _ in range(_MAX_ITERATIONS):
        u, u_x, u_y = _sample_field(field, x - step_x, y - step_y, 0)
        v, v_x, v_y = _sample_field(field, x - step_x, y - step_y, 1)
        error_x, error_y = x - step_x + u - target_x, y - step_y + v - target_y
        error = error_x**2 + error_y**2
        # A short step is accepted even if the error grows, to cross the kink at a cell's edge.
        if error >= best_error and step_x**2 + step_y**2 > best_error * 1e-4:
            step_x, step_y = step_x / 2, step_y / 2
            continue
        x, y, best_error = x - step_x, y - step_y, error
        if error < _TOLERANCE**2:
            break
        determinant = max((1 + u_x) * (1 + v_y) - u_y * v_x, 1e-6)
        step_x = ((1 + v_y) * error_x - u_y * error_y) / determinant
        step_y = ((1 + u_x) * error_y - v_x * error_x) / determinant
    return x, y


@compile_kernel("void(f8[:, :, ::1], f8[:, ::1])")
def remove_displacements(field: Array, points: Array) -> None:
    """Invert `add_displacements`. `field` must not fold."""
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        if np.isfinite(x + y):
            points[index, 0], points[index, 1] = _find_preimage(field, x, y)
