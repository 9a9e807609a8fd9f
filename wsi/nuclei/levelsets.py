"""The level sets of AdACM, one per nucleus, each within its bounding box.

Gradient descent minimizes ∫ g|∇φ| + ½ (φ - f)². The zero level of φ then minimizes the geodesic
contour length minus ∫ f over the interior. The force f combines the other three terms:

    f = (1 - O) (Θout - Θin) - ω O + β ψ

where O is the union of the other nuclei. Inside O the region term is zero, so the shape ψ and the
overlap penalty ω alone determine the extent of the overlap.
"""

from typing import NamedTuple

import numpy as np

from wsi.imaging import contours
from wsi.jit import compile_fastmath_step, compile_kernel, compile_step
from wsi.nuclei import prior
from wsi.nuclei.evidence import LOGIT_STEP
from wsi.types import Array

# In pixels: the margin of a level set's box around its basin, and the maximum basin side.
_UNCOUPLED_MARGIN, COUPLED_MARGIN = 2, 5
MAX_SIDE = 160
_MAX_AREA = (MAX_SIDE + 2 * COUPLED_MARGIN) ** 2
_MAX_POINTS = 2048
# The bound on the force, in logits.
_MAX_FORCE = np.float32(3)
# The ε in √(ε² + |∇φ|²), which keeps the curvature finite where φ is flat.
_EPSILON = np.float32(1)

type Bounds = tuple[int, int, int, int]
"""The top, left, height and width of a level set's box."""


class Weights(NamedTuple):
    """The values of `NucleiParameters` that the kernel uses, all as floats."""

    level: float
    adaptation: float
    boundary: float
    shape: float
    overlap: float
    contact: float
    stiffness: float
    iterations: float
    rounds: float


@compile_step
def _get_bounds(boxes: Array, label: int, margin: int, shape: tuple[int, int]) -> Bounds:
    """Return the box of `label`, expanded by `margin` and clipped to `shape`."""
    top, left = max(boxes[label, 0] - margin, 0), max(boxes[label, 1] - margin, 0)
    bottom, right = min(boxes[label, 2] + margin, shape[0]), min(boxes[label, 3] + margin, shape[1])
    return top, left, bottom - top, right - left


@compile_fastmath_step
def _compute_region_term(
    inside: Array,
    labels: Array,
    label: int,
    bounds: Bounds,
    weights: Weights,
    region: Array,
    others: Array,
) -> None:
    """Write the region term Θout - Θin to `region`, and the mask of other labels to `others`."""
    top, left, height, width = bounds
    sum_in = sum_out = count_in = count_out = np.float32(0)
    for y in range(height):
        for x in range(width):
            i, row, column = np.uint64(y * width + x), np.uint64(top + y), np.uint64(left + x)
            is_label = np.float32(labels[row, column] == label)
            is_background = np.float32(labels[row, column] == 0)
            above_level = np.float32(inside[row, column]) - np.float32(weights.level)
            region[i] = above_level * np.float32(LOGIT_STEP)
            others[i] = np.float32(1) - is_label - is_background
            sum_in, count_in = sum_in + is_label * region[i], count_in + is_label
            sum_out, count_out = sum_out + is_background * region[i], count_out + is_background
    mean_in, mean_out = sum_in / (count_in + 1e-6), sum_out / (count_out + 1e-6)
    level_shift = np.float32(weights.adaptation / 2 * (mean_in + mean_out))
    for k in range(height * width):
        region[k] = min(max(region[k] - level_shift, -_MAX_FORCE), _MAX_FORCE)


@compile_fastmath_step
def _compute_edge_stopping(region: Array, width: int, size: int, weight: float, g: Array) -> None:
    """Write weight / (1 + |∇I|² / 4) to `g`, which lowers the length penalty at edges."""
    row_stride, one = np.uint64(width), np.uint64(1)
    for i in range(np.uint64(size - width)):
        dx, dy = region[i + one] - region[i], region[i + row_stride] - region[i]
        g[i] = np.float32(weight) / (np.float32(1) + np.float32(0.25) * (dx * dx + dy * dy))


@compile_fastmath_step
def _run_gradient_descent(
    phi: Array,
    force: Array,
    g: Array,
    width: int,
    size: int,
    weights: Weights,
    flux_x: Array,
    flux_y: Array,
) -> None:
    """Update the flattened `phi` in place by explicit gradient descent steps.

    The border of the box is background, so adjacent rows do not interact.
    """
    row_stride, one, stop = np.uint64(width), np.uint64(1), np.uint64(size - width)
    time_step = np.float32(1 / (1 + 4 * weights.boundary / _EPSILON))
    for _ in range(int(weights.iterations)):
        for i in range(stop):
            dx, dy = phi[i + one] - phi[i], phi[i + row_stride] - phi[i]
            conductance = g[i] / np.sqrt(_EPSILON * _EPSILON + dx * dx + dy * dy)
            flux_x[i], flux_y[i] = conductance * dx, conductance * dy
        for i in range(stop - row_stride):
            index = i + row_stride
            curvature = flux_x[index] - flux_x[index - one] + flux_y[index] - flux_y[i]
            phi[index] += time_step * (force[index] - phi[index] + curvature)


@compile_step
def _clear_border(phi: Array, height: int, width: int) -> None:
    """Set the border pixels of `phi` to background."""
    for x in range(width):
        phi[x] = phi[(height - 1) * width + x] = -_MAX_FORCE
    for y in range(height):
        phi[y * width] = phi[y * width + width - 1] = -_MAX_FORCE


@compile_fastmath_step
def _compute_uncoupled_force(
    region: Array, others: Array, size: int, force: Array, phi: Array
) -> None:
    """Write the force without the shape term to `force` and `phi`; it is negative on `others`."""
    for i in range(size):
        phi[i] = force[i] = -abs(region[i]) if others[i] > 0 else region[i]


@compile_fastmath_step
def _compute_coupled_force(
    region: Array, others: Array, psi: Array, size: int, weights: Weights, force: Array, phi: Array
) -> None:
    """Write the sum of the region, overlap and shape terms to `force` and `phi`."""
    shape_weight, overlap_weight = np.float32(weights.shape), np.float32(weights.overlap)
    for i in range(size):
        data_term = region[i] - others[i] * (max(region[i], np.float32(0)) + overlap_weight)
        phi[i] = force[i] = min(max(data_term + shape_weight * psi[i], -_MAX_FORCE), _MAX_FORCE)


@compile_step
def _compute_point_weights(
    points: Array,
    count: int,
    others: Array,
    width: int,
    contact_weight: float,
    point_weights: Array,
) -> None:
    """Write each point's fit weight: `contact_weight` next to another nucleus, else 1."""
    for i in range(count):
        corner = int(points[i, 1] - 0.5) * width + int(points[i, 0] - 0.5)
        occlusion = max(others[corner], others[corner + 1], others[corner + width])
        point_weights[i] = contact_weight if occlusion > 0.5 else 1.0


@compile_fastmath_step
def _add_coverage(phi: Array, bounds: Bounds, label_coverage: Array, coverage: Array) -> None:
    """Write the Heaviside of `phi` to `label_coverage`, and add it to `coverage`.

    Values are integers in units of 1/32, so the sum is independent of order.
    """
    top, left, height, width = bounds
    for y in range(height):
        for x in range(width):
            i = np.uint64(y * width + x)
            ramp = np.float32(16) * (phi[i] + np.float32(1))
            label_coverage[i] = np.uint8(min(max(ramp, np.float32(0)), np.float32(32)))
            coverage[np.uint64(top + y), np.uint64(left + x)] += label_coverage[i]


@compile_fastmath_step
def _update_neighbor_coverage(
    coverage: Array,
    label_coverage: Array,
    labels: Array,
    coupled: Array,
    bounds: Bounds,
    others: Array,
) -> None:
    """Update `others` with the previous round's level sets of the coupled neighbors.

    Uncoupled neighbors keep their basins.
    """
    top, left, height, width = bounds
    for y in range(height):
        for x in range(width):
            i, row, column = np.uint64(y * width + x), np.uint64(top + y), np.uint64(left + x)
            neighbor_sum = np.float32(coverage[row, column]) - np.float32(label_coverage[i])
            neighbor_coverage = min(neighbor_sum / np.float32(32), np.float32(1))
            is_coupled = coupled[np.uint32(labels[row, column])]
            others[i] = neighbor_coverage if is_coupled else max(neighbor_coverage, others[i])


@compile_step
def _fit_shape(
    templates: Array,
    phi: Array,
    others: Array,
    bounds: Bounds,
    row: int,
    weights: Weights,
    fit: Array,
) -> None:
    """Fit the prior to the zero level of `phi`. If there is none, `fit` remains all 0."""
    _, _, height, width = bounds
    points, point_weights = np.empty((_MAX_POINTS, 2)), np.empty(_MAX_POINTS)
    _clear_border(phi, height, width)
    count = contours.trace_largest_contour(phi, width, row, points)
    if count:
        _compute_point_weights(points, count, others, width, weights.contact, point_weights)
        prior.fit_shape(templates, points, point_weights, count, weights.stiffness, fit)


@compile_step
def _compute_coverage_offsets(boxes: Array, coupled: Array, shape: tuple[int, int]) -> Array:
    """Return the offset of each label in the concatenated coverage arrays of the coupled labels."""
    offsets = np.zeros(len(boxes) + 1, np.int64)
    for label in range(len(boxes)):
        _, _, height, width = _get_bounds(boxes, label, COUPLED_MARGIN, shape)
        offsets[label + 1] = offsets[label] + (height * width if coupled[label] else 0)
    return offsets


@compile_step
def _allocate_buffer() -> Array:
    """Allocate a flat scratch array for the largest box."""
    return np.empty(_MAX_AREA, np.float32)


@compile_kernel(
    "i8[::1](u1[:, ::1], i4[:, ::1], i4[:, ::1], i4[::1], "
    "b1[::1], f4[:, :, ::1], UniTuple(f8, 9), f8[:, ::1])"
)
def evolve_level_sets(
    inside: Array,
    labels: Array,
    boxes: Array,
    seed_rows: Array,
    coupled: Array,
    templates: Array,
    weight_values: tuple[float, ...],
    outlines: Array,
) -> Array:
    """Write the contour of each label with a seed row to `outlines`, and return the end offsets.

    An uncoupled label evolves once, in the last round. A coupled label evolves in every round,
    against the coverage of the previous round.
    """
    weights = Weights(*weight_values)
    region = _allocate_buffer()
    others = _allocate_buffer()
    force = _allocate_buffer()
    phi = _allocate_buffer()
    psi = _allocate_buffer()
    g = _allocate_buffer()
    flux_x = _allocate_buffer()
    flux_y = _allocate_buffer()
    points = np.empty((_MAX_POINTS, 2))
    template_buffer = np.empty((1, prior.GRID, prior.GRID), np.float32)
    fits, ends = np.zeros((len(boxes), prior.FIT_SIZE)), np.zeros(len(boxes), np.int64)
    offsets = _compute_coverage_offsets(boxes, coupled, labels.shape)
    label_coverages, coverage = np.zeros(offsets[-1], np.uint8), np.zeros(labels.shape, np.uint8)
    for round_index in range(int(weights.rounds)):
        previous_coverage, is_last_round = coverage, round_index == int(weights.rounds) - 1
        if not is_last_round:
            coverage = np.zeros(labels.shape, np.uint8)
        for label in range(1, len(boxes)):
            ends[label] = ends[label - 1]
            if seed_rows[label] < 0 or not (coupled[label] or is_last_round):
                continue
            margin = COUPLED_MARGIN if coupled[label] else _UNCOUPLED_MARGIN
            top, _, height, width = bounds = _get_bounds(boxes, label, margin, labels.shape)
            size, row = height * width, seed_rows[label] - top
            _compute_region_term(inside, labels, label, bounds, weights, region, others)
            _compute_uncoupled_force(region, others, size, force, phi)
            if coupled[label]:
                fit, label_coverage = fits[label], label_coverages[offsets[label] :]
                if round_index == 0:
                    _fit_shape(templates, phi, others, bounds, row, weights, fit)
                else:
                    _update_neighbor_coverage(
                        previous_coverage, label_coverage, labels, coupled, bounds, others
                    )
                if fit[0] == 0:
                    # The label has no contour to fit.
                    continue
                prior.render_shape(templates, fit, height, width, template_buffer, psi)
                _compute_coupled_force(region, others, psi, size, weights, force, phi)
            _compute_edge_stopping(region, width, size, weights.boundary, g)
            _run_gradient_descent(phi, force, g, width, size, weights, flux_x, flux_y)
            _clear_border(phi, height, width)
            if is_last_round:
                ends[label] += contours.write_contour(
                    phi, bounds, row, points, outlines[ends[label] :]
                )
            else:
                _add_coverage(phi, bounds, label_coverages[offsets[label] :], coverage)
    return ends
