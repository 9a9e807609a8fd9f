"""Regularization of displacement fields, which are (row, column, 2) x, y in grid cells."""

from collections import defaultdict
from itertools import combinations_with_replacement

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import linalg, ndimage

from wsi.types import Array

# Relative to the resistance of tissue to bending. Strain is for a grid of 16 nodes a side.
_GLASS_STIFFNESS, _STRAIN_WEIGHT = 0.1, 0.02
_MIN_WEIGHT = 1e-6
_MIN_AREA_RATIO = 0.1

# Finite differences as (y, x, component) arrays. The penalty is the sum of their squares.
_X, _Y = np.eye(2)
_ALONG_X = np.array([[-0.5, 0.5], [-0.5, 0.5]])[..., None]
_ALONG_Y = _ALONG_X.transpose(1, 0, 2)
_BENDING_STENCILS = [
    np.multiply.outer(difference, component)
    for difference in ([[1, -2, 1]], [[1], [-2], [1]], np.sqrt(2) * np.array([[1, -1], [-1, 1]]))
    for component in (_X, _Y)
]
_STRAIN_STENCILS = [_ALONG_X * _X, _ALONG_Y * _Y, (_ALONG_Y * _X + _ALONG_X * _Y) / np.sqrt(2)]


def build_penalty(tissue: Array) -> Array:
    """Return the quadratic form of bending and strain, in the lower banded form of LAPACK.

    `tissue` is the tissue fraction at each node. Glass is less stiff, so that fragments can move
    separately.
    """
    rows, columns = tissue.shape
    stiffness = _GLASS_STIFFNESS + (1 - _GLASS_STIFFNESS) * tissue.astype(np.float64)
    strain_weight = _STRAIN_WEIGHT * 16**2 / tissue.size
    diagonals: dict[int, Array] = defaultdict(lambda: np.zeros((rows, columns, 2)))
    for stencils, weight in ((_BENDING_STENCILS, 1), (_STRAIN_STENCILS, strain_weight)):
        for stencil in stencils:
            magnitudes = abs(stencil).sum(2)
            windows = sliding_window_view(stiffness, magnitudes.shape)
            weights = weight * np.tensordot(windows, magnitudes / magnitudes.sum())
            height, width = weights.shape
            taps = np.argwhere(stencil).tolist()
            for (y, x, axis), other in combinations_with_replacement(taps, 2):
                offset = 2 * ((other[0] - y) * columns + other[1] - x) + other[2] - axis
                products = weights * stencil[y, x, axis] * stencil[*other]
                diagonals[offset][y : y + height, x : x + width, axis] += products
    bands = np.zeros((max(diagonals) + 1, 2 * tissue.size), order="F")
    for offset, values in diagonals.items():
        bands[offset] = values.ravel()
    return bands


def solve_field(targets: Array, precisions: Array, penalty: Array) -> Array:
    """Return the field that minimizes `penalty` plus its weighted squared error from `targets`."""
    bands = penalty.copy("F")
    bands[0] += precisions.diagonal(0, 2, 3).ravel()
    bands[1, ::2] += precisions[..., 0, 1].ravel()
    right_side = np.matvec(precisions, targets).ravel()
    solution = linalg.solveh_banded(bands, right_side, True, lower=True, check_finite=False)
    return solution.reshape(targets.shape)


def interpolate_field(targets: Array, weights: Array, tissue: Array) -> Array:
    """Return a smooth field that follows `targets` at the nodes with nonzero `weights`."""
    precisions = (weights + _MIN_WEIGHT)[..., None, None] * np.eye(2)
    return remove_folds(solve_field(targets, precisions, build_penalty(tissue)))


def compute_area_ratios(field: Array) -> Array:
    """Return the least Jacobian determinant in each cell. It is attained at one of the corners."""
    along_x = np.add(np.diff(field, axis=1), (1, 0))
    along_y = np.add(np.diff(field, axis=0), (0, 1))
    determinants = [
        x[..., 0] * y[..., 1] - x[..., 1] * y[..., 0]
        for x in (along_x[:-1], along_x[1:])
        for y in (along_y[:, :-1], along_y[:, 1:])
    ]
    return np.min(determinants, 0)


def remove_folds(field: Array) -> Array:
    """Smooth `field` around the cells that fold or collapse, until there are none."""
    radius = 1.0
    while (is_folded := compute_area_ratios(field) < _MIN_AREA_RATIO).any():
        side = 2 * int(radius) + 1
        is_near = ndimage.maximum_filter(np.pad(is_folded, (0, 1)), side)
        smoothed = ndimage.uniform_filter(field, side, mode="nearest", axes=(0, 1))
        field, radius = np.where(is_near[..., None], smoothed, field), radius + 0.2
    return field
