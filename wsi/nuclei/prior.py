"""The shape prior: a PCA of aligned signed distance functions, fitted in pose and mode weights.

A shape is aligned by the affine map that takes its ellipse of inertia to the unit circle, so size
and elongation belong to the pose, and the modes describe the deviation from an ellipse.
"""

from collections.abc import Sequence

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.imaging.contours import compute_polygon_moments
from wsi.jit import compile_fastmath_step, compile_step
from wsi.types import Array

GRID = 32
MODES = 4
# The templates span this many radii on each side of the center.
SPAN = 2.0
# A fit is the center (x, y), the 2 x 2 map to template coordinates, and the mode weights.
_POSE_SIZE = 6
FIT_SIZE = _POSE_SIZE + MODES
# A step of the fit has two shifts, two stretches and a shear, and then the mode weights.
_POSE_UNKNOWNS = 5
_UNKNOWNS = _POSE_UNKNOWNS + MODES
_POSE_DAMPING, _MAX_POSE_STEP = 0.01, 0.25
_CELLS_PER_RADIUS = (GRID - 1) / (2 * SPAN)
_FIT_ROUNDS = 3
_OVERSAMPLING = 5


def learn_prior(outlines: Sequence[Array]) -> Array:
    """Return (1 + MODES, GRID, GRID) templates: the mean, and each mode at 1 standard deviation."""
    aligned = np.array([_compute_aligned_distance(outline) for outline in outlines])
    # The sign of each axis is arbitrary, so include all four reflections of each shape.
    aligned = np.concatenate([aligned, aligned[:, ::-1]])
    aligned = np.concatenate([aligned, aligned[:, :, ::-1]]).reshape(-1, GRID * GRID)
    mean = aligned.mean(0)
    variances, modes = np.linalg.eigh(np.cov(aligned, rowvar=False))
    scaled = (modes * np.sqrt(variances.clip(0))).T[::-1][:MODES]
    return np.vstack([mean, scaled]).reshape(-1, GRID, GRID).astype(np.float32, "C")


def _align_outline(outline: Array) -> Array:
    """Return `outline` in radii of its ellipse of inertia, with the major axis along x."""
    moments = cv2.moments(outline.astype(np.float32))
    center = moments["m10"] / moments["m00"], moments["m01"] / moments["m00"]
    covariance = (
        np.array([[moments["mu20"], moments["mu11"]], [moments["mu11"], moments["mu02"]]])
        / moments["m00"]
    )
    variances, axes = np.linalg.eigh(covariance)
    return (outline - center) @ axes[:, ::-1] / (2 * np.sqrt(variances[::-1]))


def _compute_aligned_distance(outline: Array) -> Array:
    """Return the (GRID, GRID) signed distance to `outline` in radii, positive inside."""
    mask = np.zeros(((GRID - 1) * _OVERSAMPLING + 1,) * 2, np.uint8)
    corners = (_align_outline(outline) + SPAN) * _CELLS_PER_RADIUS * _OVERSAMPLING
    cv2.fillPoly(mask, [np.rint(corners * 16).astype(np.int32)], 1, shift=4)
    inner = morphology.compute_distance_transform(mask > 0)
    outer = morphology.compute_distance_transform(mask == 0)
    signed = (inner - outer - mask)[::_OVERSAMPLING, ::_OVERSAMPLING]
    return signed / (_CELLS_PER_RADIUS * _OVERSAMPLING)


@compile_step
def fit_shape(
    templates: Array, points: Array, weights: Array, count: int, stiffness: float, fit: Array
) -> None:
    """Fit the shape to the first `count` weighted `points`, and write it to `fit`."""
    system = np.empty((_UNKNOWNS + 1, _UNKNOWNS + 1))
    _initialize_fit(points, count, fit)
    _refine_fit(templates, points, weights, count, stiffness, fit, system)


@compile_step
def _initialize_fit(points: Array, count: int, fit: Array) -> None:
    """Write the pose of the ellipse of inertia of `points`, and zero mode weights, to `fit`."""
    _, fit[0], fit[1], major, minor, angle = compute_polygon_moments(points, count)
    cos, sin = np.cos(angle), np.sin(angle)
    fit[2], fit[3], fit[4], fit[5] = cos / major, sin / major, -sin / minor, cos / minor
    for mode in range(MODES):
        fit[_POSE_SIZE + mode] = 0


@compile_fastmath_step
def _sample_template(templates: Array, index: int, u: float, v: float) -> float:
    """Interpolate `templates[index]` bilinearly at (`u`, `v`), in radii."""
    scale, last = np.float32(_CELLS_PER_RADIUS), np.float32(GRID - 1.001)
    x = min(max((np.float32(u) + np.float32(SPAN)) * scale, np.float32(0)), last)
    y = min(max((np.float32(v) + np.float32(SPAN)) * scale, np.float32(0)), last)
    column, row, one = np.uint32(x), np.uint32(y), np.uint32(1)
    x, y = x - np.float32(column), y - np.float32(row)
    top_left, top_right = templates[index, row, column], templates[index, row, column + one]
    bottom_left = templates[index, row + one, column]
    bottom_right = templates[index, row + one, column + one]
    upper = top_left + x * (top_right - top_left)
    lower = bottom_left + x * (bottom_right - bottom_left)
    return upper + y * (lower - upper)


@compile_fastmath_step
def _refine_fit(
    templates: Array,
    points: Array,
    weights: Array,
    count: int,
    stiffness: float,
    fit: Array,
    system: Array,
) -> None:
    """Refine `fit` by Gauss-Newton on ∮ ψ² ds, with a Gaussian prior on the mode weights.

    `system` is scratch space for the normal equations, followed by one row of the Jacobian.
    """
    row = _UNKNOWNS
    for _ in range(_FIT_ROUNDS):
        system[:] = 0
        weight_sum = 0.0
        for i in range(0, count, 2):
            dx, dy = points[i, 0] - fit[0], points[i, 1] - fit[1]
            u, v = fit[2] * dx + fit[3] * dy, fit[4] * dx + fit[5] * dy
            psi = _sample_template(templates, 0, u, v)
            for mode in range(MODES):
                system[row, _POSE_UNKNOWNS + mode] = _sample_template(templates, 1 + mode, u, v)
                psi += fit[_POSE_SIZE + mode] * system[row, _POSE_UNKNOWNS + mode]
            # The template approximates a circle's distance function, whose gradient points inward.
            radius = np.sqrt(u * u + v * v) + 1e-6
            system[row, 0], system[row, 1] = -u / radius, -v / radius
            system[row, 2], system[row, 3] = -u * u / radius, -v * v / radius
            system[row, 4], system[row, row] = -2 * u * v / radius, -psi
            weight_sum += weights[i]
            for a in range(row):
                scaled = weights[i] * system[row, a]
                for b in range(row + 1):
                    system[a, b] += scaled * system[row, b]
        for a in range(row):
            system[a, a] += weight_sum * (_POSE_DAMPING if a < _POSE_UNKNOWNS else stiffness) + 1e-6
        for mode in range(MODES):
            system[_POSE_UNKNOWNS + mode, row] -= weight_sum * stiffness * fit[_POSE_SIZE + mode]
        _solve_system(system)
        _apply_step(system, fit)


@compile_fastmath_step
def compute_fit_error(templates: Array, points: Array, count: int, fit: Array) -> float:
    """Return the shape term of `fit`: the sum of ψ² over `points`, in pixels²."""
    total = 0.0
    for i in range(count):
        dx, dy = points[i, 0] - fit[0], points[i, 1] - fit[1]
        u, v = fit[2] * dx + fit[3] * dy, fit[4] * dx + fit[5] * dy
        psi = _sample_template(templates, 0, u, v)
        for mode in range(MODES):
            psi += fit[_POSE_SIZE + mode] * _sample_template(templates, 1 + mode, u, v)
        total += psi * psi
    return total / (fit[2] * fit[5] - fit[3] * fit[4])


@compile_fastmath_step
def _solve_system(system: Array) -> None:
    """Solve the positive definite `system` in place by Gauss-Jordan, without pivoting."""
    for pivot in range(_UNKNOWNS):
        scale = 1 / system[pivot, pivot]
        for b in range(_UNKNOWNS + 1):
            system[pivot, b] *= scale
        for a in range(_UNKNOWNS):
            if a != pivot:
                factor = system[a, pivot]
                for b in range(_UNKNOWNS + 1):
                    system[a, b] -= factor * system[pivot, b]


@compile_step
def _apply_step(system: Array, fit: Array) -> None:
    """Update the pose in `fit` by the clipped solution of `system`, and update the mode weights."""
    for a in range(_POSE_UNKNOWNS):
        system[a, _UNKNOWNS] = min(max(system[a, _UNKNOWNS], -_MAX_POSE_STEP), _MAX_POSE_STEP)
    du, dv = system[0, _UNKNOWNS], system[1, _UNKNOWNS]
    uu, vv, uv = 1 + system[2, _UNKNOWNS], 1 + system[3, _UNKNOWNS], system[4, _UNKNOWNS]
    a, b = uu * fit[2] + uv * fit[4], uu * fit[3] + uv * fit[5]
    c, d = uv * fit[2] + vv * fit[4], uv * fit[3] + vv * fit[5]
    fit[0] -= (d * du - b * dv) / (a * d - b * c)
    fit[1] -= (a * dv - c * du) / (a * d - b * c)
    fit[2], fit[3], fit[4], fit[5] = a, b, c, d
    for mode in range(MODES):
        fit[_POSE_SIZE + mode] += system[_POSE_UNKNOWNS + mode, _UNKNOWNS]


@compile_fastmath_step
def render_shape(
    templates: Array, fit: Array, height: int, width: int, template_buffer: Array, psi: Array
) -> None:
    """Write ψ of `fit` to the flat `height` x `width` array `psi`, in pixels, positive inside."""
    radius = np.float32(1 / np.sqrt(fit[2] * fit[5] - fit[3] * fit[4]))
    for y in range(GRID):
        for x in range(GRID):
            value = templates[0, y, x]
            for mode in range(MODES):
                value += np.float32(fit[_POSE_SIZE + mode]) * templates[1 + mode, y, x]
            template_buffer[0, y, x] = radius * value
    for y in range(height):
        dx, dy = 0.5 - fit[0], y + 0.5 - fit[1]
        u, v = fit[2] * dx + fit[3] * dy, fit[4] * dx + fit[5] * dy
        for x in range(width):
            psi[np.uint64(y * width + x)] = _sample_template(
                template_buffer, 0, u + fit[2] * x, v + fit[4] * x
            )
