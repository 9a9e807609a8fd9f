"""Column definitions of the `wsi grade` tables."""

from wsi.declarations import Column
from wsi.grading.parameters import PATTERNS
from wsi.study.columns import (
    CENTRE,
    LOCATION_COLUMNS,
    NEEDS_REVIEW_COLUMNS,
    OUTLINE,
    PATIENT_COLUMNS,
    REVIEWED_COLUMNS,
)

PATTERN_CLASSES = {0: "Benign", 3: "Gleason 3", 4: "Gleason 4", 5: "Gleason 5"}
PATTERN_COLORS = {
    0: ("benign", "#4daf6a"),
    3: ("pattern 3", "#f2d43d"),
    4: ("pattern 4", "#f08a24"),
    5: ("pattern 5", "#c8202c"),
}
PATTERN_NUMBERS = tuple(PATTERN_COLORS)

PROBABILITIES = {
    f"p_{name}": Column(
        "double", f"Mean probability of {name if name == 'benign' else f'pattern {name}'}."
    )
    for name in PATTERNS
}
WINDOW_METADATA = {
    **CENTRE,
    **LOCATION_COLUMNS,
    "row": Column("int64", "Row index of the window in patterns.zarr."),
    "col": Column("int64", "Column index of the window in patterns.zarr."),
    "tissue_fraction": Column("double", "Fraction of the window that is tissue."),
    "n_nuclei": Column("int64", "Nuclei in the window, if a feature needs them."),
    "pink_share": Column("double", "Fraction of stained pixels with the hue of H&E."),
    "sharpness": Column("double", "Detail at 1 µm over detail at 3 µm."),
}
WINDOWS = {**WINDOW_METADATA, **PROBABILITIES}

_SCORE = {
    "primary": Column("int64", "Commonest pattern; empty if benign."),
    "secondary": Column("int64", "Second pattern; empty if benign."),
    "gleason_score": Column("string", "Such as 3+4, or benign."),
    "grade_group": Column("int64", "ISUP grade group; 0 if benign."),
    "percent_pattern_4": Column(
        "double", "Percentage of the tumour that is pattern 4.", label="Pattern 4, %"
    ),
    "minor_pattern": Column("int64", "A third, higher pattern too small for a resection's score."),
    **PROBABILITIES,
    **{
        f"share_{name}": Column("double", f"Fraction of the graded area that is {name}.")
        for name in PATTERNS
    },
    "graded_mm2": Column("double", "Tissue area used for the grade."),
}
GRADES = {
    "status": Column(
        "string",
        "graded, or why not: needs_review, rejected, missing, control, too_little_tissue, "
        "out_of_focus, unlike_training_data.",
    ),
    **NEEDS_REVIEW_COLUMNS,
    "suggested_score": Column("string", "The predicted score, if it needs review. Not a grade."),
    **_SCORE,
    "model_gleason_score": Column(
        "string",
        "For a reviewed specimen, the model's score or suggested score.",
        label="Model's score",
    ),
    "scored_tumour_mm2": Column(
        "double", "The area that a changed score counts for in the patient's grade."
    ),
    "share_sure_tumour": Column(
        "double", "Fraction of the graded area that is tumour beyond `sure_probability`."
    ),
    "highest_plausible_group": Column("int64", "Highest group that a review could assign."),
    "n_windows": Column("int64", "Number of windows in the specimen."),
    "rule": Column("string", "The ISUP rule used for the secondary pattern."),
    "seen_in_training": Column("bool", "The model was trained on this core or image."),
}
SINGLE_SPECIMEN_COLUMNS = {
    name: GRADES[name]._replace(meaning="The value for a slide graded as one specimen.")
    for name in (
        *("gleason_score", "suggested_score", "model_gleason_score"),
        *("grade_group", "percent_pattern_4"),
    )
}
SLIDE_MEASURES = {
    "n_graded": Column("int64", "Cores or specimens that got a grade."),
    **SINGLE_SPECIMEN_COLUMNS,
}
SCORES = {**OUTLINE, **LOCATION_COLUMNS, **PATIENT_COLUMNS, **GRADES, **REVIEWED_COLUMNS}
PATTERN_REGIONS = {
    **OUTLINE,
    **LOCATION_COLUMNS,
    "pattern": Column("int64", "3, 4 or 5; 0 if benign."),
    "status": Column("string", "The model's status for the specimen: graded, or needs_review."),
}
PATIENT_MEASURES = {
    "highest_grade_group": Column(
        "int64", "Maximum over specimens; empty if one that needs review could be higher."
    ),
    **_SCORE,
}
