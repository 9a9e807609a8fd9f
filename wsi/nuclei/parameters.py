"""The parameters of nucleus segmentation."""

import math
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from wsi.parameters import Parameters

# Defaults for evidence="stain", which is noisier and whose intensity varies between nuclei.
STAIN_DEFAULTS = {
    "min_peak": 0.3,
    "valley": 0.05,
    "region_adaptation": 1.0,
    "boundary_weight": 4.3,
    "iterations": 14,
}


class NucleiParameters(Parameters):
    """Parameters of the evidence and of the AdACM contour model."""

    evidence: Literal["net", "stain"] = Field(
        "net", description="Input of the contour model: network or haematoxylin channel."
    )
    prior: Literal["adaptive", "never", "always"] = Field(
        "adaptive", description="Which nuclei get the shape prior and coupled level sets."
    )
    threshold: float = Field(
        0.5, gt=0.05, lt=0.95, description="Evidence above which a pixel is nuclear."
    )
    min_peak: float = Field(0.45, ge=0, le=1, description="Minimum normalized depth of a seed.")
    valley: float = Field(
        0.2,
        ge=0,
        le=1,
        description="Minimum depth drop between two seeds of a clump, relative to the lower peak.",
    )
    plain_valley: float = Field(
        0.4, ge=0, le=1, description="Replaces valley in a blob with at most one concavity."
    )
    concavity_angle: float = Field(
        8 * math.pi / 9,
        gt=0,
        lt=math.pi,
        description="An inward corner sharper than this, in radians, is a concavity.",
    )
    concavity_step_um: float = Field(
        2.0, gt=0, le=10, description="Length of the chords that define concavity_angle."
    )
    split_angle: float = Field(
        0.8 * math.pi,
        gt=0,
        lt=math.pi,
        description="Two concavities sharper than this, in radians, define a candidate split.",
    )
    split_gain: float = Field(
        3.0,
        ge=1,
        description="Minimum ratio of the one-shape to the two-shape fit error for a split.",
    )
    clump_area_um2: float = Field(25.0, ge=0, description="Minimum area of a clump.")
    min_area_um2: float = Field(5.0, gt=0, description="Minimum area of a nucleus.")
    max_length_um: float = Field(
        60.0, gt=0, le=75, description="Maximum width or height of a nucleus."
    )
    region_adaptation: float = Field(
        0.35,
        ge=0,
        le=1,
        description=(
            "Interpolates a contour's level from threshold to its mean inside-outside midpoint."
        ),
    )
    boundary_weight: float = Field(0.5, ge=0, le=10, description="Weight of the geodesic length.")
    shape_weight: float = Field(1.0, gt=0, le=10, description="Weight of the shape prior.")
    overlap_weight: float = Field(0.3, ge=0, le=10, description="Penalty on overlap, ω.")
    contact_trust: float = Field(
        0.2,
        gt=0,
        le=1,
        description="Weight in the shape fit of outline points that touch a neighbour.",
    )
    shape_stiffness: float = Field(
        0.002, gt=0, description="Penalty on the weights of the shape's modes."
    )
    iterations: int = Field(6, ge=0, le=200, description="Level-set steps in a round.")
    rounds: int = Field(
        2,
        ge=1,
        le=5,
        description="Rounds of iterations; coupled level sets synchronize between them.",
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_evidence_defaults(cls, values: dict[str, Any]) -> dict[str, Any]:
        return STAIN_DEFAULTS | values if values.get("evidence") == "stain" else values


class StainParameters(Parameters):
    """Parameters of stain recognition and DAB scoring, which only `wsi nuclei` accepts."""

    stain: Literal["auto", "he", "dab", "other"] = Field(
        "auto", description="H&E, haematoxylin with DAB, or another stain, which auto refuses."
    )
    dab_location: Literal["auto", "nuclei", "elsewhere"] = Field(
        "auto", description="Location of DAB. With elsewhere, dark brown detections are discarded."
    )
    dab_weak_od: float = Field(
        0.2, gt=0, description="A nucleus with at least this mean DAB is positive: 1+."
    )
    dab_moderate_od: float = Field(0.4, gt=0, description="Minimum mean DAB of level 2+.")
    dab_strong_od: float = Field(0.6, gt=0, description="Minimum mean DAB of level 3+.")

    @property
    def dab_thresholds(self) -> tuple[float, float, float]:
        return self.dab_weak_od, self.dab_moderate_od, self.dab_strong_od

    @model_validator(mode="after")
    def _validate_threshold_order(self) -> Self:
        if list(self.dab_thresholds) != sorted(self.dab_thresholds):
            raise ValueError(
                "dab_weak_od, dab_moderate_od and dab_strong_od must not decrease, "
                f"but are {self.dab_thresholds}"
            )
        return self
