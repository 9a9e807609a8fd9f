"""Exhaustive search over rotation, flip, scale and translation, by FFT correlation."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import fft

from wsi.registration.descriptors import compute_descriptors, get_pixel_positions
from wsi.registration.section import Section, compute_scale
from wsi.types import Array

_ANGLE_STEP_DEGREES = 5
# The mean diameter of the two sections, and the limit of the sum of their diameters.
_DIAMETER_PX, _MAX_CANVAS_PX = 96, 288
_MARGIN_PX = 8
# Poses are duplicates if they differ by less than this fraction of the section's diameter.
_DUPLICATE_DISTANCE = 0.12


class Pose(NamedTuple):
    """A similarity transform from the moving slide to the fixed slide."""

    score: float
    """The height of its correlation peak, in standard deviations of all poses of its scale."""
    matrix: Array


def find_poses(fixed: Section, moving: Section, scales: Iterable[float], count: int) -> list[Array]:
    """Return the matrices of the `count` best distinct poses of each handedness, best first.

    `scales` are in fixed pixels per moving pixel.
    """
    poses = [pose for scale in scales for pose in _search_at_scale(fixed, moving, scale)]
    matrices = np.array([pose.matrix for pose in sorted(poses, key=lambda pose: -pose.score)])
    points = moving.tissue_points[:: len(moving.tissue_points) // 50 + 1]
    positions = points @ matrices[:, :2, :2].mT + matrices[:, None, :2, 2]
    is_flipped, indices = np.linalg.det(matrices) < 0, []
    for is_available in (is_flipped, ~is_flipped):
        for _ in range(count):
            indices.append(index := is_available.argmax())
            moving_diameter = moving.enclosing_circle[1] * compute_scale(matrices[index])
            distances = np.linalg.norm(positions - positions[index], axis=2).mean(1)
            is_available &= distances > _DUPLICATE_DISTANCE * moving_diameter
    return list(matrices[np.unique(indices)])


def _search_at_scale(fixed: Section, moving: Section, scale: float) -> Iterator[Pose]:
    """Yield the best translation for each rotation and flip.

    The moving section turns through a quadrant, and the fixed one takes the 8 symmetries of a
    square, so that most poses need only one inverse FFT.
    """
    diameters = np.array([fixed.enclosing_circle[1], moving.enclosing_circle[1] * scale])
    pixel_size = max(np.sqrt(diameters.prod()) / _DIAMETER_PX, diameters.sum() / _MAX_CANVAS_PX)
    # Wrapping around confuses only poses in which most of the smaller section is outside the other.
    side = fft.next_fast_len(int((diameters.max() + diameters.min() / 2) / pixel_size) + _MARGIN_PX)
    fixed_views = [
        _compute_spectrum(fixed, pixel_size, angle, flip, side)
        for angle, flip in product(range(0, 360, 90), (1, -1))
    ]
    fixed_spectra = np.stack([spectrum for _, spectrum in fixed_views])
    peaks, matrices, variances = [], [], []
    for angle in range(0, 90, _ANGLE_STEP_DEGREES):
        to_moving, spectrum = _compute_spectrum(moving, pixel_size / scale, angle, 1, side)
        correlations = fft.irfft2((fixed_spectra * spectrum.conj()).sum(1), (side, side))
        variances.append(correlations.var())
        for (to_fixed, _), correlation in zip(fixed_views, correlations, strict=True):
            position = np.unravel_index(correlation.argmax(), correlation.shape)
            shift = np.eye(3)
            shift[:2, 2] = (np.array(position[::-1]) + side // 2) % side - side // 2
            peaks.append(correlation[position])
            matrices.append(to_fixed @ shift @ np.linalg.inv(to_moving))
    yield from map(
        Pose, np.divide(peaks, np.sqrt(np.mean(variances)) + 1e-9), matrices, strict=True
    )


def _compute_spectrum(
    section: Section, pixel_size: float, angle: float, flip: int, side: int
) -> tuple[Array, Array]:
    """Return the matrix from a rotated view to the slide, and the FFT of the view's descriptors."""
    center, diameter = section.enclosing_circle
    view_px = min(int(diameter / pixel_size) + _MARGIN_PX, side)
    cosine, sine = np.cos(np.radians(angle)), np.sin(np.radians(angle))
    matrix = np.eye(3)
    matrix[:2, :2] = pixel_size * np.array([[cosine * flip, -sine], [sine * flip, cosine]])
    matrix[:2, 2] = center - matrix[:2, :2] @ np.full(2, side // 2)
    start = side // 2 - view_px // 2
    positions = get_pixel_positions((view_px, view_px), 1) + np.float32(start)
    canvas = np.zeros((4, side, side), np.float32)
    canvas[:, start : start + view_px, start : start + view_px] = compute_descriptors(
        section.sample_channels(matrix, positions, 1)
    )
    return matrix, fft.rfft2(canvas)
