"""Window classes and the scoring parameters."""

from typing import Any, Literal

from pydantic import BeforeValidator, Field

from wsi.parameters import Parameters

PATTERNS = ("benign", "3", "4", "5")
ANY_CANCER = len(PATTERNS)
"""Label of a cancer of unknown pattern, used instead of an index into `PATTERNS`."""


def _split_values(value: Any) -> Any:
    if value is None or isinstance(value, list | tuple):
        return value
    return str(value).replace(",", " ").split()


SPLIT_VALUES = BeforeValidator(_split_values)
"""Validator for tuple fields that also accepts a single value, or a string such as "8,16"."""


class ScoreParameters(Parameters):
    rule: Literal["auto", "resection", "biopsy"] = Field(
        "auto",
        description="The ISUP rule for the secondary pattern. auto detects needle biopsies by "
        "shape.",
    )
    sure_probability: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="A window is confident tumour above this probability of cancer. Defaults to "
        "the model's calibrated threshold.",
    )
    min_tumour_share: float = Field(
        0.15, gt=0, le=1, description="Fraction of confident tumour that makes a specimen cancer."
    )
    min_tumour_mm2: float = Field(
        0.5, gt=0, description="Area of one confident tumour focus that is also sufficient."
    )
    min_second_share: float = Field(
        0.05,
        gt=0,
        le=0.5,
        description="Below this fraction of the tumour, a lower pattern is ignored, and in a "
        "resection a third, higher pattern is minor.",
    )
