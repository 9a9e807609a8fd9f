"""The hematoxylin counterstain of an immunostain, without its DAB."""

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.types import Array

_UNMIXING = stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.DAB)[:, :2].T.copy()
# A counterstain of another hue unmixes to up to this much DAB per unit of hematoxylin.
_HEMATOXYLIN_CROSSTALK = 0.3
# A pixel is replaced in part above the first DAB density, and entirely above the second.
_DAB_RANGE = 0.08, 0.2
# The (row, column) offsets of the replacement pixels, in µm and in order: beyond a capillary,
# yet mostly within the same compartment.
_SOURCE_OFFSETS = ((7, 13), (-13, 7), (-7, -13), (13, -7), (25, 4), (-4, 25), (-25, -4), (4, -25))
_MAX_OFFSET = 25
# JPEG spreads the color and the edges of DAB this far.
_BLEED_UM = 2


def unmix_stains(rgb: Array, glass: Array) -> tuple[Array, Array]:
    """Return the hematoxylin and DAB densities of `rgb`. Hematoxylin adds nothing to the latter."""
    densities = cv2.LUT(rgb, stains.build_density_table(glass))
    hematoxylin, dab = cv2.split(cv2.transform(densities, _UNMIXING))
    hematoxylin = np.maximum(hematoxylin, 0)
    return hematoxylin, dab - _HEMATOXYLIN_CROSSTALK * hematoxylin


def fill_stained_pixels(hematoxylin: Array, dab: Array, pixels_per_um: int = 1) -> Array:
    """Replace `hematoxylin` under `dab` by that of unstained pixels nearby.

    Unmixing is inexact under DAB, so the hematoxylin density alone still shows every vessel. So
    would a smooth interpolation, by its lack of texture.
    """
    low, high = _DAB_RANGE
    dilated = cv2.dilate(dab, np.ones((3, 3)), iterations=_BLEED_UM * pixels_per_um)
    missing = ((dilated - low) / (high - low)).clip(0, 1)
    is_known = 1 - missing
    filled = hematoxylin * is_known
    padded_known, padded_values = (
        cv2.copyMakeBorder(plane, *[_MAX_OFFSET * pixels_per_um] * 4, cv2.BORDER_REFLECT)
        for plane in (is_known, filled)
    )
    height, width = filled.shape
    for top, left in (np.add(_SOURCE_OFFSETS, _MAX_OFFSET) * pixels_per_um).tolist():
        source = np.s_[top : top + height, left : left + width]
        cv2.accumulateProduct(missing, padded_values[source], filled)
        missing -= missing * padded_known[source]
    return filled


def render_hematoxylin(density: Array) -> Array:
    """Return the uint8 RGB image of hematoxylin of the given `density` on white glass."""
    levels = cv2.convertScaleAbs(density, alpha=128)
    table = stains.convert_density_to_rgb(np.arange(256)[:, None, None] / 128 * stains.HEMATOXYLIN)
    return cv2.LUT(cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB), table)


def extract_counterstain(rgb: Array, glass: Array) -> Array:
    """Return `rgb`, at 1 µm per pixel, as it would look without DAB."""
    return render_hematoxylin(fill_stained_pixels(*unmix_stains(rgb, glass)))
