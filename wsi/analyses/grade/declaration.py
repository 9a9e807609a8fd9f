"""Options, parameters and tables of `wsi grade`."""

from typing import Annotated, Any

from pydantic import Field, WithJsonSchema

from wsi.analyses.grade import columns
from wsi.analyses.nuclei.declaration import NucleiOptions
from wsi.declarations import Analysis, Classes, Table
from wsi.grading.parameters import ScoreParameters
from wsi.nuclei.parameters import NucleiParameters
from wsi.parameters import Parameters, TypeHint
from wsi.pipeline import core_table
from wsi.pipeline.options import TmaOptions, TmaParameters


class UserEncoderOptions(Parameters):
    encoder: Annotated[
        Any,
        WithJsonSchema({"type": "string"}),
        TypeHint("Location | Callable[[Array], Any] | None", "FILE"),
    ] = Field(
        None,
        description="Your own image encoder: an ONNX file, or in Python a callable.",
    )


class EncoderOptions(UserEncoderOptions, NucleiOptions):
    pass


class GradeOptions(EncoderOptions, TmaOptions):
    pass


class WindowParameters(NucleiParameters, TmaParameters):
    pass


class GradeParameters(WindowParameters, ScoreParameters):
    all_features: bool = Field(False, description="Compute every feature, not only the model's.")
    min_tissue_mm2: float = Field(
        0.015, ge=0, description="A specimen with less tissue gets no grade."
    )
    min_sharpness: float = Field(
        0.055, ge=0, description="A window with less fine detail is out of focus."
    )


ANALYSIS = Analysis(
    name="grade",
    summary="Give TMA cores or single specimens a Gleason score.",
    job=f"{__package__}.job:GradeJob",
    parameters=GradeParameters,
    options=GradeOptions,
    flags=("evidence",),
    revision=3,
    slide_measures=columns.SLIDE_MEASURES,
    cohort_table=("grades", columns.GRADES),
    counted_status="graded",
    patient_measures=columns.PATIENT_MEASURES,
    pool=f"{__package__}.pooling:compute_patient_grade",
    scoring=f"{__package__}.scoring",
    tables={
        "features": Table(columns.WINDOWS),
        "scores": Table(columns.SCORES, f"{__package__}.outlines:export_scores", repeats_rows=True),
        "pattern_regions": Table(
            columns.PATTERN_REGIONS,
            f"{__package__}.outlines:export_pattern_regions",
            classes=Classes(("pattern",), columns.PATTERN_CLASSES),
        ),
        "cores": core_table.TABLE,
    },
    maps=("patterns",),
    headline=(
        "gleason_score",
        "suggested_score",
        "grade_group",
        "highest_grade_group",
        "percent_pattern_4",
        "n_graded",
    ),
    row_columns=(
        *("gleason_score", "suggested_score", "grade_group", "percent_pattern_4", "minor_pattern"),
        *(*columns.PROBABILITIES, "seen_in_training"),
    ),
    charted=("grade_group",),
    order=3,
)
