"""The parameters of vessel counting."""

from typing import Literal

from pydantic import Field

from wsi.parameters import Parameters


class VesselParameters(Parameters):
    stain: Literal["auto", "single", "double"] = Field(
        "auto", description="DAB alone, or DAB with a red pericyte stain."
    )
    accept_stain: bool = Field(
        False, description="Report and pool MVD even where the stain would need review."
    )
    min_wall_density: float = Field(
        0.25,
        gt=0,
        description=(
            "Lower bound of the slide's reference wall optical density, "
            "so that noise is never amplified."
        ),
    )
    wall_share: float = Field(
        0.2, gt=0, lt=1, description="Minimum wall stain, as a fraction of the reference density."
    )
    edge_share: float = Field(
        0.45,
        ge=0,
        lt=1,
        description="A wall ends where stain falls to this fraction of the peak within 2 µm.",
    )
    min_vessel_um2: float = Field(
        10.0, gt=0, description="Minimum vessel area, including the lumen."
    )
    max_calibre_um: float = Field(
        50.0, gt=0, description="A vessel with a wider lumen is large, not a microvessel."
    )
    exclude_glomeruli: bool = Field(
        False, description="For kidney: make each glomerulus one tuft, which is not counted."
    )
    tuft_stain_fraction: float = Field(
        0.22,
        gt=0,
        le=1,
        description="Minimum stained area fraction of a glomerulus, with exclude_glomeruli.",
    )
    mature_contact: float = Field(
        0.1,
        gt=0,
        le=1,
        description="Minimum fraction of a mature vessel's outline that is adjacent to red.",
    )
    hotspot_mm2: float = Field(0.74, ge=0.01, le=10, description="Tissue area of a Weidner field.")
    hotspot_growth: float = Field(
        2.5,
        ge=1,
        le=5,
        description="Maximum factor by which a field's radius grows to contain hotspot_mm2.",
    )
    hotspots: int = Field(3, ge=1, le=20, description="Number of hot-spot fields averaged.")
    chalkley_mm2: float = Field(
        0.196, ge=0.01, le=10, description="Area of the Chalkley graticule."
    )
    exclude_artefacts: bool = Field(
        True, description="Exclude folds and blur from both count and area."
    )
