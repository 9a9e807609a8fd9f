"""Restaining of nuclear DAB for the network, and detection of DAB outside nuclei."""

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.imaging.contours import Outlines
from wsi.models import Model
from wsi.nuclei import measure, network
from wsi.nuclei.evidence import LOGIT_STEP, ZERO_LOGIT
from wsi.nuclei.staining import Staining
from wsi.types import Array

_BROWN_OD, _DARK_OD = 0.2, 0.4
# About the area of 12 nuclei; less dark DAB is insufficient to locate the marker.
_MIN_DARK_PX = 2000
# To save time, only a subset of the row bands of a large sample is evaluated.
_MAX_SAMPLE_PX, _BAND_ROWS = 600_000, 160
_CONFIDENT_LEVEL = ZERO_LOGIT + 2 / LOGIT_STEP
# A nucleus is compared with its outline scaled by this factor.
_SURROUND_SCALE = 1.5
# Counterstains are paler than the hematoxylin of H&E, and DAB is darker.
_RESTAINING_GAINS = np.array([2.5, 0.8, 0])
_BACKGROUND_EOSIN_OD, _LEVELS_PER_OD = 0.15, 80


def restain_as_he(rgb: Array, glass: Array, staining: Staining) -> Array:
    """Return `rgb` with both its stains rendered as hematoxylin, on a background of eosin.

    The network has seen no real nuclear DAB, and takes much of it for melanin or blood.
    """
    weights = staining.unmixing @ _RESTAINING_GAINS * _LEVELS_PER_OD
    amounts = cv2.transform(cv2.LUT(rgb, stains.build_density_table(glass)), weights[None])
    levels = cv2.convertScaleAbs(np.maximum(amounts, 0))
    # The saturation keeps dense DAB as dark as a lymphocyte, and no darker.
    hematoxylin = np.tanh(np.arange(256) / _LEVELS_PER_OD)[:, None, None] * stains.HEMATOXYLIN
    table = stains.convert_density_to_rgb(hematoxylin + _BACKGROUND_EOSIN_OD * stains.EOSIN)
    return cv2.LUT(cv2.cvtColor(levels, cv2.COLOR_GRAY2RGB), table)


def compute_nuclear_fraction(
    sample: Array, glass: Array, staining: Staining, model: Model
) -> float:
    """Return the fraction of dark DAB pixels that the network confidently assigns to nuclei.

    The result is 1 if `sample` has fewer than `_MIN_DARK_PX` such pixels.
    """
    skipped_bands = sample[..., 0].size // _MAX_SAMPLE_PX
    sample = sample[np.arange(len(sample)) // _BAND_ROWS % (skipped_bands + 1) == 0]
    dark_mask = stains.compute_density(sample, glass) @ staining.unmixing[:, 1] > _DARK_OD
    if dark_mask.sum() < _MIN_DARK_PX:
        return 1.0
    margins = [
        (network.RECEPTIVE_RADIUS, network.RECEPTIVE_RADIUS + -side % network.STRIDE)
        for side in dark_mask.shape
    ]
    rgb, dark_mask = np.pad(sample, [*margins, (0, 0)], "reflect"), np.pad(dark_mask, margins)
    inside = network.compute_network_evidence(rgb, dark_mask, model).inside
    return float(np.mean(inside[dark_mask] > _CONFIDENT_LEVEL))


def find_stain_artifacts(
    outlines: Outlines, columns: dict[str, Array], rgb: Array, glass: Array, staining: Staining
) -> Array:
    """Return a mask of the `outlines` that are brown and darker than their surroundings.

    True nuclei are paler than the non-nuclear DAB around them.
    """
    centers = np.c_[columns["x"], columns["y"]].repeat(outlines.lengths, 0)
    enlarged = Outlines(centers + _SURROUND_SCALE * (outlines.points - centers), outlines.offsets)
    enlarged_columns = measure.measure_pixels(enlarged, rgb, glass, staining)
    # The darkest DAB is nearly black, so it unmixes partly as hematoxylin.
    inner_od, enlarged_od = (
        measurements["dab_mean"] + measurements["haematoxylin_mean_od"]
        for measurements in (columns, enlarged_columns)
    )
    return np.logical_and(columns["dab_mean"] > _BROWN_OD, inner_od > enlarged_od)
