"""Fit a displacement field to the block matches of two sections."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from wsi.registration import matching, smoothing
from wsi.registration.descriptors import compute_descriptors, get_pixel_positions
from wsi.registration.section import TISSUE, Section
from wsi.registration.transform import Transform, apply_affine
from wsi.types import Array

_SEARCH_RADIUS_PX = 4
_WINDOW_SIGMA_CELLS = 0.8
# The loss of correlation that is equivalent to a squared pixel from the fit, in each round.
_PROXIMITY_WEIGHTS = (0.003, 0.02, 0.08)
_OUTLIER_DISTANCE_PX = 1.5
_DAMPING = 1e-4


class Level(NamedTuple):
    """One resolution of the coarse-to-fine fit."""

    node_count: int
    """The geometric mean of the numbers of rows and columns of the grid."""
    cell_px: int
    stiffness: float
    """The weight of smoothness against the matches."""
    iterations: int


def create_grid(fixed: Section, moving: Section, matrix: Array, node_count: int) -> Transform:
    """Return `matrix` as a transform whose grid covers the tissue that both sections may share."""
    moving_points = apply_affine(matrix, moving.tissue_points).astype(np.float32)
    center, size, angle = cv2.minAreaRect(moving_points)
    margin = 0.1 * max(size)
    rotation = cv2.getRotationMatrix2D(center, angle, 1)
    offsets = abs(apply_affine(rotation, fixed.tissue_points) - center)
    points = fixed.tissue_points[(offsets < np.divide(size, 2) + margin).all(1)]
    points = points if len(points) > 0.02 * len(fixed.tissue_points) + 2 else fixed.tissue_points
    center, size, angle = cv2.minAreaRect(points.astype(np.float32))
    # Short rows give the linear system a narrow band.
    if size[0] > size[1]:
        size, angle = size[::-1], angle + 90
    extent = np.add(size, 0.06 * max(size))
    cell_size = np.sqrt(extent.prod()) / node_count
    columns, rows = np.maximum(np.round(extent / cell_size).astype(int), 3)
    grid_to_fixed = np.eye(3)
    grid_to_fixed[:2, :2] = cv2.getRotationMatrix2D((0, 0), -angle, cell_size)[:, :2]
    grid_to_fixed[:2, 2] = center - grid_to_fixed[:2, :2] @ [(columns - 1) / 2, (rows - 1) / 2]
    grid_to_moving = np.linalg.inv(matrix) @ grid_to_fixed
    return Transform(grid_to_fixed, grid_to_moving, np.zeros((rows, columns, 2)))


def subdivide_grid(transform: Transform, node_count: int) -> Transform:
    """Return `transform` with its cells halved until it has about `node_count` nodes a side."""
    to_coarse = np.array([[0.5, 0, -0.25], [0, 0.5, -0.25], [0, 0, 1]])
    while (field := transform.displacements)[..., 0].size < node_count**2 / 2:
        # Odd reflection continues the slope past the outer nodes.
        padded = np.pad(field, ((1, 1), (1, 1), (0, 0)), "reflect", reflect_type="odd")
        transform = Transform(
            transform.grid_to_fixed @ to_coarse,
            transform.grid_to_moving @ to_coarse,
            smoothing.remove_folds(2 * cv2.resize(padded, None, fx=2, fy=2)[2:-2, 2:-2]),
        )
    return transform


def extract_affine(transform: Transform, fixed: Section) -> Transform:
    """Return `transform` with the affine part of its displacements on tissue in its matrix."""
    field = transform.displacements
    nodes = np.dstack([get_pixel_positions(field.shape[:2], 1), np.ones(field.shape[:2])])
    samples = matching.sample_fixed(fixed, transform, 1)
    # Glass has a small weight, which determines the fit if the tissue is a thin line.
    weights = (samples[..., TISSUE] * samples[..., -1] + 0.01).reshape(-1, 1)
    solution = np.linalg.lstsq(weights * nodes.reshape(-1, 3), weights * field.reshape(-1, 2))[0]
    matrix = np.eye(3) + np.vstack([solution.T, np.zeros(3)])
    field = apply_affine(np.linalg.inv(matrix), nodes[..., :2] + field) - nodes[..., :2]
    return Transform(
        transform.grid_to_fixed, transform.grid_to_moving @ matrix, smoothing.remove_folds(field)
    )


def refine_transform(
    fixed: Section, moving: Section, transform: Transform, level: Level
) -> Transform:
    """Return `transform` with its displacements fitted to the sections at `level`."""
    transform = subdivide_grid(transform, level.node_count)
    samples = matching.sample_fixed(fixed, transform, level.cell_px)
    fixed_descriptors = compute_descriptors(samples)
    shape = transform.displacements.shape[:2]
    tissue = cv2.resize(samples[..., TISSUE], shape[::-1], interpolation=cv2.INTER_AREA)
    penalty = level.stiffness * smoothing.build_penalty(tissue)
    initial_field = transform.displacements
    for _ in range(level.iterations):
        descriptors = compute_descriptors(matching.sample_moving(moving, transform, level.cell_px))
        correlations = matching.correlate_cells(
            fixed_descriptors, descriptors, level.cell_px, _SEARCH_RADIUS_PX
        )
        correlations = ndimage.gaussian_filter(correlations, _WINDOW_SIGMA_CELLS, axes=(0, 1))
        field = _fit_field(
            transform.displacements, initial_field, correlations, penalty, level.cell_px
        )
        transform = replace(transform, displacements=smoothing.remove_folds(field))
    return transform


def _fit_field(
    field: Array, initial_field: Array, correlations: Array, penalty: Array, cell_px: int
) -> Array:
    """Alternate between choosing each node's best shift near the fit, and fitting the shifts.

    `correlations` were measured at `field`, and `penalty` applies to the change of `initial_field`.
    """
    gradients = np.stack([np.gradient(field, axis=axis) for axis in (1, 0)], -1)
    jacobians, shifts_px, fitted_field = np.eye(2) + gradients, np.zeros_like(field), field
    for index, proximity_weight in enumerate(_PROXIMITY_WEIGHTS):
        peaks_px, precisions = _find_peaks(correlations, shifts_px, proximity_weight)
        if index:
            distances = np.linalg.norm(peaks_px - shifts_px, axis=2) / _OUTLIER_DISTANCE_PX
            precisions /= (1 + distances**2)[..., None, None]
        targets = field - initial_field + np.matvec(jacobians, peaks_px / cell_px)
        fitted_field = initial_field + smoothing.solve_field(
            targets, precisions + _DAMPING * np.eye(2), penalty
        )
        shifts_px = np.matvec(np.linalg.inv(jacobians), fitted_field - field) * cell_px
    return fitted_field


def _find_peaks(correlations: Array, expected_px: Array, weight: float) -> tuple[Array, Array]:
    """Return each node's best x, y shift near `expected_px`, and the 2 x 2 curvature there.

    The curvature is low along an edge and on glass, where the shift is undetermined.
    """
    offsets = np.arange(1 - _SEARCH_RADIUS_PX, _SEARCH_RADIUS_PX)
    cost_x, cost_y = (weight * (offsets - expected_px[..., [axis]]) ** 2 for axis in range(2))
    scores = correlations[..., 1:-1, 1:-1] - cost_y[..., None] - cost_x[..., None, :]
    y, x = np.divmod(scores.reshape(*scores.shape[:2], -1).argmax(2), len(offsets))
    rows, columns = np.indices(y.shape)
    patch = np.array(
        [[correlations[rows, columns, y + i, x + j] for j in range(3)] for i in range(3)], float
    )
    slope = np.stack([patch[1, 2] - patch[1, 0], patch[2, 1] - patch[0, 1]], -1) / 2
    xx, yy = (2 * patch[1, 1] - line[0] - line[2] for line in (patch[1], patch[:, 1]))
    xy = (patch[0, 2] + patch[2, 0] - patch[0, 0] - patch[2, 2]) / 4
    values, vectors = np.linalg.eigh(np.stack([xx, xy, xy, yy], -1).reshape(*y.shape, 2, 2))
    slope = np.vecmat(slope, vectors)
    # Where the slope is steep for the curvature, the peak is at least a pixel away.
    values = np.maximum(values, abs(slope)) + 1e-9
    peaks = np.stack([offsets[x], offsets[y]], -1) + np.matvec(vectors, slope / values)
    confidence = patch[1, 1].clip(0)[..., None]
    return peaks, (vectors * (values * confidence)[..., None, :]) @ vectors.mT
