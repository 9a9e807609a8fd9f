"""Dense, symmetric optical flow, which follows the changes of anatomy between distant sections."""

from dataclasses import replace

import cv2
import numpy as np

from wsi.imaging.morphology import apply_gaussian_filter
from wsi.registration import matching, smoothing
from wsi.registration.descriptors import get_pixel_positions
from wsi.registration.section import DENSITY, HEMATOXYLIN, Section
from wsi.registration.transform import Transform
from wsi.types import Array

_ITERATIONS = 20
_BACKGROUND_SIGMA_PX, _WINDOW_SIGMA_PX, _FIELD_SIGMA_PX = 6.0, 2.5, 0.8
_CONTRAST_FLOOR, _RESIDUAL_FLOOR = 0.05, 0.15
_CHANNEL_SUM = np.ones((1, 2), np.float32)
# Steps are damped by a constant, and more where the images disagree.
_DAMPING, _RESIDUAL_DAMPING = 0.01, 0.3
_INVERSION_ITERATIONS = 12


def refine_with_flow(
    fixed: Section, moving: Section, transform: Transform, cell_sizes_px: tuple[int, ...]
) -> Transform:
    """Return `transform` composed with the flow at each of `cell_sizes_px` pixels per cell."""
    rows, columns = transform.displacements.shape[:2]
    half_flow: Array = np.zeros((rows, columns, 2), np.float32)
    for cell_px in cell_sizes_px:
        samples = matching.sample_pair(fixed, moving, transform, 2 * cell_px)
        first, second = map(_normalize_contrast, samples)
        half_flow = cv2.resize(half_flow, first.shape[1::-1]) * cell_px
        half_flow = _estimate_half_flow(first, second, half_flow) / cell_px
    half_flow = cv2.resize(half_flow, (columns, rows), interpolation=cv2.INTER_AREA)
    # The offset v from a fixed position p to the midpoint solves v = half_flow(p + v).
    to_midpoint = half_flow
    for _ in range(_INVERSION_ITERATIONS):
        to_midpoint = (to_midpoint + _warp_image(half_flow, to_midpoint)) / 2
    flow = 2 * to_midpoint
    field = flow + _warp_image(transform.displacements.astype(np.float32), flow)
    return replace(transform, displacements=smoothing.remove_folds(field.astype(np.float64)))


def _normalize_contrast(samples: Array) -> Array:
    """Return the high-passed stain channels and the validity of `samples`, at half their size."""
    samples = cv2.resize(samples, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    image = np.ascontiguousarray(samples[..., [DENSITY, HEMATOXYLIN]])
    image -= apply_gaussian_filter(image, _BACKGROUND_SIGMA_PX)
    variance = apply_gaussian_filter(image * image, _BACKGROUND_SIGMA_PX)
    return cv2.merge([image / np.sqrt(variance + _CONTRAST_FLOOR**2), samples[..., -1]])


def _warp_image(image: Array, flow: Array) -> Array:
    positions = flow + get_pixel_positions(flow.shape[:2], 1)
    return cv2.remap(image, positions, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)


def _weigh_channels(residual: Array, validity: Array) -> Array:
    """Return weights that favor the channel that agrees locally, such as hematoxylin under DAB."""
    weights = 1 / (apply_gaussian_filter(residual**2, _WINDOW_SIGMA_PX) + _RESIDUAL_FLOOR) ** 2
    return weights * (2 * validity / cv2.transform(weights, _CHANNEL_SUM))[..., None]


def _estimate_half_flow(first: Array, second: Array, half_flow: Array) -> Array:
    """Improve `half_flow` h, so that first(p - h) = second(p + h), by Lucas-Kanade steps."""
    for _ in range(_ITERATIONS):
        a, b = _warp_image(first, -half_flow), _warp_image(second, half_flow)
        mean, residual = (a + b)[..., :2] / 2, (a - b)[..., :2]
        weights = _weigh_channels(residual, a[..., 2] * b[..., 2])
        x, y = (cv2.Sobel(mean, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
        xx, xy, yy, xr, yr, rr = (
            apply_gaussian_filter(cv2.transform(weights * p, _CHANNEL_SUM), _WINDOW_SIGMA_PX)
            for p in (x * x, x * y, y * y, x * residual, y * residual, residual * residual)
        )
        damping = _DAMPING + _RESIDUAL_DAMPING * rr
        xx, yy = xx + damping, yy + damping
        scale = 0.5 / (xx * yy - xy * xy)
        step = cv2.merge([(yy * xr - xy * yr) * scale, (xx * yr - xy * xr) * scale])
        half_flow = apply_gaussian_filter(
            half_flow + apply_gaussian_filter(step, 1), _FIELD_SIGMA_PX
        )
    return half_flow
