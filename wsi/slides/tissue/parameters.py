"""User parameters of the tissue mask."""

from pydantic import Field

from wsi.parameters import Parameters

DEFAULT_SPECK_MM2 = 0.005


class TissueParameters(Parameters):
    tissue_density: float = Field(
        0.012, gt=0, description="Optical density above which textured foreground is tissue."
    )
    tissue_gap_um: float = Field(
        48.0, ge=0, le=500, description="Gaps narrower than this are closed and count as tissue."
    )
    tissue_hole_mm2: float = Field(
        0.05, ge=0, description="Enclosed holes smaller than this (lumina, fat) count as tissue."
    )
    tissue_speck_mm2: float = Field(
        DEFAULT_SPECK_MM2,
        ge=0,
        description="Separate objects smaller than this are dust unless they contain a nucleus. "
        "A value above the default also excludes those that do.",
    )
