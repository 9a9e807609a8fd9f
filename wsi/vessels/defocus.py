"""Compensation of mild defocus, and the estimate of the error that remains.

Blur widens and lightens vessel walls, which raises the area fraction and merges or hides vessels.
A slide's pixels are therefore deconvolved to the blur of an ordinary sharp scan.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging.boxes import Box
from wsi.types import Array

REFERENCE_BLUR_UM = 0.55
"""The edge width of a sharp scan, as `focus.estimate_blur_um` measures it."""
FILTER_RADIUS_PX = 8
"""The context that `restore_focus` needs, in pixels of 1 µm."""
PATCH_PITCH_PX = 512
"""The side of a grid whose cells each contain one focus patch, in pixels of 0.5 µm."""

# A smaller excess is negligible, and a larger one has erased the detail that separates vessels.
_MIN_EXCESS_UM, _MAX_EXCESS_UM = 0.2, 1.05
# The sharpest tenth of a slide limits the restoration, which would add ringing to it.
_SHARP_PERCENTILE, _MAX_RATIO_TO_SHARP = 10, 1.2
_REGULARIZATION = 0.005
_MIN_INTENSITY_RATIO = 0.2
# With coefficients in these steps, float32 sums are exact, so results do not depend on tiling.
_COEFFICIENT_STEP = 2**-10
_PATCH_SIDE_PX = 128
# This limits the influence of a few patches of smooth tissue, such as colloid.
_MAX_PATCH_BLUR_UM = 1.5
# The relative change of the area fraction, per relative change of the blur.
_AREA_ERROR_SLOPE = 0.4


class Defocus(NamedTuple):
    """The blur of a slide."""

    sample_blurs_um: Array
    """The estimate of each sampled patch that has edges."""
    excess_um: float
    """The blur that `restore_focus` removes."""


def estimate_defocus(blurs_um: Array) -> Defocus:
    """Return the defocus of a slide whose sampled patches have `blurs_um`."""
    if not len(blurs_um):
        return Defocus(blurs_um, 0)
    sharp_um, median_um = np.percentile(blurs_um, [_SHARP_PERCENTILE, 50])
    blur_um = min(median_um, _MAX_RATIO_TO_SHARP * sharp_um)
    excess_um = round(float(np.sqrt(max(blur_um**2 - REFERENCE_BLUR_UM**2, 0))), 2)
    return Defocus(blurs_um, min(excess_um, _MAX_EXCESS_UM) if excess_um >= _MIN_EXCESS_UM else 0)


def restore_focus(rgb: Array, excess_um: float) -> Array:
    """Return `rgb`, at 1 µm per pixel, with a Gaussian blur of `excess_um` removed."""
    if not (excess_um and rgb.size):
        return rgb
    kernel = _build_wiener_kernel(excess_um)
    rows = cv2.filter2D(rgb, cv2.CV_16S, kernel[None])
    restored = cv2.filter2D(rows, cv2.CV_16S, kernel[:, None]).clip(0, 255).astype(np.uint8)
    # An overshoot toward black would be an unbounded optical density.
    return np.maximum(restored, cv2.convertScaleAbs(rgb, alpha=_MIN_INTENSITY_RATIO))


@cache
def _build_wiener_kernel(excess_um: float) -> Array:
    """Return the one-dimensional inverse of the blur, with a penalty on the gradient."""
    frequencies = np.fft.rfftfreq(128)
    transfer = np.exp(-2 * (np.pi * excess_um * frequencies) ** 2)
    penalty = _REGULARIZATION * (2 * np.sin(np.pi * frequencies)) ** 2
    response = np.fft.irfft(transfer / (transfer**2 + penalty))
    kernel = response[np.arange(-FILTER_RADIUS_PX, FILTER_RADIUS_PX + 1)]
    kernel = np.rint(kernel / _COEFFICIENT_STEP) * _COEFFICIENT_STEP
    kernel[FILTER_RADIUS_PX] += 1 - kernel.sum()
    return kernel.astype(np.float32)


def list_focus_patches(core: Box, bounds: Box) -> list[Box]:
    """Return the patches of a lattice fixed to the slide whose centers are in `core`.

    The patches are within `bounds`. All boxes are in pixels of 0.5 µm.
    """
    offset, pitch = PATCH_PITCH_PX // 2, PATCH_PITCH_PX
    rows, columns = (
        range(s.start + (offset - s.start) % pitch, s.stop, pitch) for s in core.slices
    )
    patches = (Box(y, x, y, x).expand(_PATCH_SIDE_PX // 2) for y in rows for x in columns)
    return [patch for patch in patches if patch & bounds == patch]


def estimate_area_error(blurs_um: Array, excess_um: float) -> float:
    """Return the expected relative error of the area fraction, for patches with `blurs_um`.

    `excess_um` is the blur that was removed. The count has a smaller error than the area.
    """
    residual_um = np.sqrt(
        (blurs_um.clip(REFERENCE_BLUR_UM, _MAX_PATCH_BLUR_UM) ** 2 - excess_um**2).clip(0)
    )
    return _AREA_ERROR_SLOPE * float(residual_um.mean() / REFERENCE_BLUR_UM - 1)
