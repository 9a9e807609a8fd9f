"""Estimation of optical blur from the width of an image's strongest edges.

Smoothing lowers the gradient of a sharp edge more than that of a blurred edge. The ratio of the
gradients at two smoothing scales therefore gives the edge's width, whatever its contrast.
"""

import cv2
import numpy as np

from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

MPP = 0.5
"""The pixel size of the images, in µm."""
MAX_BLUR_UM = 5.0
"""The upper limit of the estimates. Wider edges are below the quantization noise."""

_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 0.8, 1.6
_CENTRAL_DIFFERENCE_VARIANCE_PX2 = 1 / 3
# The gradient decreases as width ** -1 for a step and as width ** -2 for a line. With this
# exponent, the estimates on real slides increase by the Gaussian blur that is added to them.
_GRADIENT_EXPONENT = 1.35
_STRONG_EDGE_FRACTION, _MIN_EDGE_PX = 0.1, 100
# Gradients are scaled to integers. The minimum is 0.7 gray levels per 2 pixels.
_GRADIENT_SCALE, _MIN_SCALED_GRADIENT = 30, 21
_TAN_22_5 = round(np.tan(np.pi / 8) * 2**15)
_BORDER_PX = 6
_SCORE_PERIOD_UM = 5.0


def estimate_blur_um(rgb: Array) -> float:
    """Return the standard deviation of the Gaussian that describes the edges of `rgb`, in µm.

    `rgb` has the pixel size `MPP`. The result is NaN if it has too few edges.
    """
    if min(rgb.shape[:2]) <= 2 * _BORDER_PX:
        return np.nan
    gray = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY).astype(np.float32)
    fine, coarse = (cv2.GaussianBlur(gray, (0, 0), s) for s in (_FINE_SIGMA_PX, _COARSE_SIGMA_PX))
    pixels, coarse_slopes = find_edges(coarse)
    if len(pixels) < _MIN_EDGE_PX:
        return np.nan
    count = round(_STRONG_EDGE_FRACTION * len(pixels))
    strongest = coarse_slopes.argpartition(-count)[-count:]
    ratios = np.sort(_compute_slopes(fine, pixels[strongest]) / coarse_slopes[strongest])
    return _convert_ratio_to_blur_um((ratios[(count - 1) // 2] + ratios[count // 2]) / 2)


def estimate_patch_blurs_um(rgb: Array, side_px: int) -> Array:
    """Return the blur of each square of `side_px` in `rgb` that has enough edges."""
    boxes = list(Box.from_shape(rgb.shape).iterate_blocks(side_px))
    # A sliver at the border may have no edge but those of a smooth texture.
    patches = (rgb[box.slices] for box in boxes if box.shape == boxes[0].shape)
    blurs_um = np.array([estimate_blur_um(patch) for patch in patches])
    return blurs_um[~np.isnan(blurs_um)]


def compute_focus_score(blur_um: float) -> float:
    """Return the fraction of contrast that `blur_um` retains at the period `_SCORE_PERIOD_UM`."""
    return float(np.exp(-2 * (np.pi * blur_um / _SCORE_PERIOD_UM) ** 2))


def find_edges(image: Array) -> tuple[Array, Array]:
    """Return the flat indices and slopes of the edges of the float32 `image`, within its border.

    They are the edges of `cv2.Canny` with equal thresholds, which takes several times as long.
    """
    pixels = np.flatnonzero(_mark_edges(image))
    return pixels, _compute_slopes(image, pixels)


@compile_kernel("b1[::1](f4[:, ::1])")
def _mark_edges(image: Array) -> Array:
    """Return the flat mask of the pixels whose gradient is the strongest along its direction."""
    dx, dy, squares = _compute_gradients(image)
    width, is_edge = image.shape[1], np.zeros(image.size, np.bool_)
    above, center, below, out = squares, squares[width:], squares[2 * width :], is_edge[width + 1 :]
    dx, dy = dx[width + 1 :], dy[width + 1 :]
    for i in range(image.size - 2 * width - 2):
        square, x, y = center[i + 1], np.int32(abs(dx[i])), np.int32(abs(dy[i]))
        is_horizontal = np.int32(y << 15) < np.int32(x * _TAN_22_5)
        is_vertical = np.int32((y - 2 * x) << 15) > np.int32(x * _TAN_22_5)
        horizontal_peak = (square > center[i]) & (square >= center[i + 2])
        vertical_peak = (square > above[i + 1]) & (square >= below[i + 1])
        falling_peak = (square > above[i]) & (square > below[i + 2])
        rising_peak = (square > above[i + 2]) & (square > below[i])
        diagonal_peak = rising_peak if np.int32(dx[i] ^ dy[i]) < 0 else falling_peak
        peak = horizontal_peak if is_horizontal else vertical_peak if is_vertical else diagonal_peak
        out[i] = peak & (square > np.int32(_MIN_SCALED_GRADIENT**2))
    return is_edge


@compile_step
def _compute_gradients(image: Array) -> tuple[Array, Array, Array]:
    """Return the flat integer x and y differences, and their squared norm; 0 in the border."""
    height, width = image.shape
    dx = np.zeros(image.size, np.int32)
    dy = np.zeros(image.size, np.int32)
    squares = np.zeros(image.size, np.int32)
    flat = image.ravel()
    scale = np.float32(_GRADIENT_SCALE)
    one = np.uint64(1)
    step = np.uint64(width)
    for row in range(_BORDER_PX, height - _BORDER_PX):
        for i in range(
            np.uint64(row * width + _BORDER_PX), np.uint64((row + 1) * width - _BORDER_PX)
        ):
            x = np.int32((flat[i + one] - flat[i - one]) * scale)
            y = np.int32((flat[i + step] - flat[i - step]) * scale)
            dx[i], dy[i], squares[i] = x, y, x * x + y * y
    return dx, dy, squares


@compile_kernel("f4[::1](f4[:, ::1], i8[::1])")
def _compute_slopes(image: Array, pixels: Array) -> Array:
    """Return the norm of the central differences of `image` at the flat indices `pixels`."""
    flat, width, slopes = image.ravel(), image.shape[1], np.empty(len(pixels), np.float32)
    for k, i in enumerate(pixels):
        dx = np.float64(flat[i + 1] - flat[i - 1])
        dy = np.float64(flat[i + width] - flat[i - width])
        slopes[k] = np.sqrt(dx * dx + dy * dy)
    return slopes


def _convert_ratio_to_blur_um(gradient_ratio: float) -> float:
    """Solve ratio = ((variance + coarse²) / (variance + fine²)) ** (exponent / 2)."""
    variance_ratio = gradient_ratio ** (2 / _GRADIENT_EXPONENT)
    fine_variance = (_COARSE_SIGMA_PX**2 - _FINE_SIGMA_PX**2) / max(variance_ratio - 1, 1e-6)
    variance = fine_variance - _FINE_SIGMA_PX**2 - _CENTRAL_DIFFERENCE_VARIANCE_PX2
    return min(MPP * float(np.sqrt(max(variance, 0))), MAX_BLUR_UM)
