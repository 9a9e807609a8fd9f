"""Quality checks that flag a vessel count for review."""

import numpy as np
import pandas as pd

from wsi.types import Array, Json
from wsi.vessels.defocus import Defocus, estimate_area_error
from wsi.vessels.parameters import VesselParameters

NO_STAIN_REASON = "there is next to no DAB, as in a negative control"
_REMEDY = "if the outlines look right, accept it in wsi view or wsi review"
_MAX_NONVASCULAR_FRACTION, _MAX_UNRESOLVED_FRACTION = 0.5, 1 / 3
# Stain fractions are checked only above this stained area and this fraction of the tissue.
_MIN_STAIN_UM2, _MIN_STAIN_FRACTION = 500, 0.0005
# Minimum number of profiles for a check to apply.
_MIN_PROFILES = 5
_MAX_NUCLEI_PER_MM2, _MAX_NUCLEAR_FRACTION = 150, 1 / 3
# Wall area of a ring that is too small to separate from adjacent rings.
_SMALL_WALL_UM2 = 30
_MAX_MERGED_FRACTION = 0.2
_MAX_FOCUS_ERROR = 0.1


def check_focus(row: Json, blurs_um: Array, defocus: Defocus) -> str | None:
    """Return the reason for review if blur invalidates the measures in `row`, or else None.

    `blurs_um` are estimates of patches of the measured tissue.
    """
    if row["blur_mm2"] > row["tissue_mm2"]:
        return "most of the tissue is out of focus; scan it again"
    if not (len(blurs_um) and row["tissue_mm2"]):
        return None
    error = estimate_area_error(blurs_um, defocus.excess_um)
    if error > _MAX_FOCUS_ERROR:
        return (
            f"the tissue is out of focus, with a mean blur of {blurs_um.mean():.1f} µm, which "
            "lowers the count and raises the area fraction; scan it again"
        )
    if error < -_MAX_FOCUS_ERROR:
        return "most of the slide is out of focus, so this sharper part was overcorrected"
    return None


def is_unstained(stain_um2: float, tissue_mm2: float) -> bool:
    """Return whether `stain_um2` is a negligible fraction of the tissue."""
    return stain_um2 <= _MIN_STAIN_FRACTION * tissue_mm2 * 1e6


def find_review_reason(
    row: Json,
    stain_um2: float,
    microvessels: pd.DataFrame,
    points: Array,
    parameters: VesselParameters,
) -> str | None:
    """Return the reason why a region needs review, or None.

    `row` holds the region's measures, and `points` the (x, y) of its microvessels in µm.
    """
    is_assessable = has_enough_stain(stain_um2, row["tissue_mm2"])
    if is_assessable and (fraction := row["other_stain_share"]) > _MAX_NONVASCULAR_FRACTION:
        reason = f"{fraction:.0%} of the stain looks like cells, nuclei or sheets, not vessels"
    elif (
        fraction := _compute_nuclear_fraction(microvessels, stain_um2, row["tissue_mm2"])
    ) > _MAX_NUCLEAR_FRACTION:
        reason = f"{fraction:.0%} of the stain is in round, solid profiles, like nuclei"
    elif is_assessable and (fraction := row["unresolved_stain_share"]) > _MAX_UNRESOLVED_FRACTION:
        reason = f"{fraction:.0%} of the stain could not be resolved into single vessels"
    elif _has_unresolved_hotspot(microvessels, points, parameters.hotspot_mm2):
        reason = "a knot of stain is too fine to be resolved into vessels, and may be a hot spot"
    else:
        return None
    return f"{reason}; {_REMEDY}"


def has_enough_stain(stain_um2: float, tissue_mm2: float) -> bool:
    """Return whether `stain_um2` is large enough for the stain fraction checks to apply."""
    return stain_um2 > _MIN_STAIN_UM2 and not is_unstained(stain_um2, tissue_mm2)


def _compute_nuclear_fraction(
    microvessels: pd.DataFrame, stain_um2: float, tissue_mm2: float
) -> float:
    """Return the fraction of `stain_um2` in nucleus-like profiles.

    It is weighted by area because small capillaries can be numerous but contain little stain.
    """
    nuclei = microvessels["stain_area_um2"][microvessels["nuclear"]]
    if not stain_um2 or len(nuclei) < max(_MIN_PROFILES, _MAX_NUCLEI_PER_MM2 * tissue_mm2):
        return 0.0
    return min(float(nuclei.sum()) / stain_um2, 1)


def _has_unresolved_hotspot(microvessels: pd.DataFrame, points: Array, field_mm2: float) -> bool:
    """Return whether possibly merged vessels in one field are significant for the densest field."""
    squares = (points // (1000 * np.sqrt(field_mm2))).astype(np.int64)
    square_index = np.unique(squares[:, 0] << 32 | squares[:, 1], return_inverse=True)[1]
    merged_counts = np.bincount(
        square_index, microvessels["coreless_um2"].to_numpy(float) / _SMALL_WALL_UM2
    )
    max_count = np.bincount(square_index).max(initial=0)
    return bool(
        merged_counts.max(initial=0) >= max(_MIN_PROFILES, _MAX_MERGED_FRACTION * max_count)
    )
