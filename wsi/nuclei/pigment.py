"""Detection of black pigment and colored ink on an immunostain, which would unmix as DAB."""

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel
from wsi.types import Array

# Pigment is opaque in every channel, and has no hue of its own.
_MIN_OPAQUE_OD, _MAX_NEUTRAL_CHROMA_FRACTION = 0.65, 0.22
# Saturated DAB is black too, but its surroundings absorb more blue than red. A neutral pigment
# leaves that difference unchanged.
_MAX_BLUE_EXCESS_OD, _SURROUND_SIDE_PX = 0.06, 9
# Ink has a component that no mixture of hematoxylin and DAB explains.
_MIN_RESIDUAL_OD, _MIN_RESIDUAL_FRACTION = 0.2, 0.35
_HALO_RADIUS_PX = 2.3


def detect_pigment(rgb: Array, glass: Array, unmixing: Array) -> Array:
    """Return the mask of the pigment and ink in `rgb`, with their blurred edges.

    `unmixing` is the matrix of the slide's hematoxylin, DAB and residual.
    """
    table = stains.build_density_table(glass)
    is_black, is_ink = np.empty((2, *rgb.shape[:2]), np.bool_)
    pixels = np.require(rgb, requirements=["C", "W"]).reshape(-1, 3)
    residual_weights = unmixing[:, 2].astype(np.float32)
    _classify_pixels(pixels, table[:, 0].copy(), residual_weights, is_black.ravel(), is_ink.ravel())
    if not (box := Box.from_mask(is_black)).is_empty:
        window = (box.expand(_SURROUND_SIDE_PX // 2) & Box.from_shape(rgb.shape)).slices
        blue_excess = cv2.transform(cv2.LUT(rgb[window], table), np.array([[-1.0, 0, 1]]))
        is_black[window] &= cv2.blur(blue_excess, (_SURROUND_SIDE_PX,) * 2) < _MAX_BLUE_EXCESS_OD
    return morphology.dilate_mask(is_black | is_ink, _HALO_RADIUS_PX)


@compile_kernel("void(u1[:, ::1], f4[:, ::1], f4[::1], b1[::1], b1[::1])")
def _classify_pixels(
    pixels: Array, densities: Array, residual_weights: Array, is_black: Array, is_ink: Array
) -> None:
    """Fill `is_black` and `is_ink`. `densities` has a row for each 8-bit level of the `pixels`."""
    red_weight, green_weight, blue_weight = residual_weights
    for i in range(len(pixels)):
        red, green = densities[pixels[i, 0], 0], densities[pixels[i, 1], 1]
        blue = densities[pixels[i, 2], 2]
        lowest, highest = min(red, green, blue), max(red, green, blue)
        residual = abs(red * red_weight + green * green_weight + blue * blue_weight)
        is_black[i] = lowest > max(_MIN_OPAQUE_OD, (1 - _MAX_NEUTRAL_CHROMA_FRACTION) * highest)
        is_ink[i] = residual > max(_MIN_RESIDUAL_OD, _MIN_RESIDUAL_FRACTION * highest)
