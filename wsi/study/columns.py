"""Declarations of the analysis-independent columns, and the schemas of the cohort tables."""

from collections.abc import Iterable

from wsi.declarations import Analysis, Column, Columns, total

CENTRE = {
    "x": Column("double", "Centre, in full-resolution pixels."),
    "y": Column("double", "Centre, in full-resolution pixels."),
}
OUTLINE = {
    "geometry": Column("binary", "Outline as a WKB polygon, in full-resolution pixels."),
    **CENTRE,
}
SLIDE_COLUMNS = {"slide": Column("string", "Name of the slide's directory.")}
PATIENT_COLUMNS = {"patient": Column("string", "From the manifest or the TMA map.")}
LOCATION_COLUMNS = {
    "region": Column("string", "Class of the region, with --roi."),
    "core": Column("string", "Name of the TMA core, such as B7."),
}
AREA = {
    "tissue_mm2": Column(
        "double",
        "Tissue analysed. Where analyses differ in it, it is empty and each has its own, "
        "such as mvd_tissue_mm2.",
        total,
    )
}
PIXEL_SIZE_COLUMNS = {
    "mpp": Column("double", "µm per full-resolution pixel.", label="µm per pixel"),
    "mpp_source": Column("string", "file, option (--mpp) or override (a manifest)."),
}
TMA_COLUMNS = {
    "n_cores": Column("int64", "TMA cores found."),
    "tma_orientation": Column("string", "Transform that aligns the TMA map with the scan."),
}
NEEDS_REVIEW_COLUMNS = {
    "needs_review": Column(
        "string",
        "Why the result needs review; until then it is not pooled. With several "
        "analyses, each reason follows its analysis's name. Each also has its own *_needs_review.",
    )
}
QUALITY_COLUMNS = {
    "focus_score": Column(
        "double",
        "Mean fraction of contrast that the scan retains at a period of 5 µm, from 0 to 1. "
        "Sharp scans have 0.75 or more.",
    ),
    "blur_um": Column(
        "double", "Median width of the strongest edges, as the standard deviation of a Gaussian."
    ),
    "out_of_focus_share": Column("double", "Fraction of the tissue whose blur exceeds 1 µm."),
    "hematoxylin_od": Column(
        "double",
        "Optical density of hematoxylin in nuclei (98th percentile).",
        label="Hematoxylin OD",
    ),
    "eosin_od": Column(
        "double", "Optical density of eosin (98th percentile); H&E only.", label="Eosin OD"
    ),
    "dab_od": Column(
        "double", "Optical density of DAB (98th percentile); immunostains only.", label="DAB OD"
    ),
}
REVIEWED_COLUMNS = {
    "reviewed": Column("bool", "Whether a reviewer has accepted, rejected or corrected the row."),
    "corrections": Column("string", "Summary of the row's entries in corrections.csv."),
    "reviewed_by": Column("string", "Names of the reviewers."),
    "reviewed_at": Column("string", "Time of the latest correction, in UTC."),
}
SHARED_COLUMN_NAMES = {*AREA, *PIXEL_SIZE_COLUMNS, *TMA_COLUMNS, "status", "patient"}
"""Columns whose values are expected to be equal in all analyses of a row."""

_STATUS_COLUMNS = {
    "status": Column(
        "string",
        "done; failed if any analysis failed; otherwise waiting or running. "
        "Each analysis has its own *_status.",
    ),
    "error": Column("string", "Why the slide failed."),
    "warnings": Column("string", "What to check before trusting the row."),
}
_SOURCE_COLUMNS = {
    "duplicate_of": Column("string", "The slide that this is a copy of. A copy is not pooled."),
    "source": Column("string", "The slide's path, without any credentials."),
}
_COUNT_COLUMNS = {
    "n_slides": Column("int64", "Slides that are pooled."),
    "n_slides_failed": Column("int64", "Slides that failed or are not finished."),
    "n_cores": Column("int64", "TMA cores that are pooled."),
    "n_cores_failed": Column("int64", "TMA cores that were missing or could not be measured."),
    "n_needs_review": Column(
        "int64", "Slides or cores that are excluded because they need review."
    ),
    "n_reviewed": Column("int64", "Slides or cores that a person has reviewed."),
    "n_rejected": Column("int64", "Slides or cores that are excluded because they were rejected."),
}
CORRECTION_COLUMNS = {
    **SLIDE_COLUMNS,
    **LOCATION_COLUMNS,
    "analysis": Column("string", "The analysis to which it applies; empty for all analyses."),
    "correction": Column("string", "Description of the decision or edit."),
    "state": Column("string", "applied, waiting, replaced, undone, inapplicable or damaged."),
    "reason": Column("string", "Why it is not applied."),
    "who": Column("string", "The reviewer's name, or else their login."),
    "when": Column("string", "Time of the correction, in UTC."),
    "note": Column("string", "The reviewer's comment."),
    **CENTRE,
    "id": Column("string", "Unique identifier of the correction."),
}


def get_cohort_columns(analyses: Iterable[Analysis]) -> dict[str, Columns]:
    """Return the columns that each cohort table always has for `analyses`, by table name."""
    status_column = Column("string", "done, missing, control, no_tissue or rejected.")
    summary = {
        **SLIDE_COLUMNS,
        **_STATUS_COLUMNS,
        **NEEDS_REVIEW_COLUMNS,
        **PATIENT_COLUMNS,
        **PIXEL_SIZE_COLUMNS,
        **TMA_COLUMNS,
        **AREA,
    }
    regions = {
        **SLIDE_COLUMNS,
        **LOCATION_COLUMNS,
        **PATIENT_COLUMNS,
        "status": status_column,
        **NEEDS_REVIEW_COLUMNS,
        **AREA,
    }
    patients = {
        **PATIENT_COLUMNS,
        "region": LOCATION_COLUMNS["region"],
        **_COUNT_COLUMNS,
        **AREA,
    }
    analysis_tables = {}
    for analysis in analyses:
        # If two analyses declare a column name, the first declaration takes precedence.
        summary |= {**analysis.measures, **analysis.slide_measures} | summary
        regions |= {**analysis.measures} | regions
        patients |= {**analysis.pooled_columns} | patients
        if analysis.cohort_table:
            name, columns = analysis.cohort_table
            analysis_tables[name] = {
                **SLIDE_COLUMNS,
                **LOCATION_COLUMNS,
                **PATIENT_COLUMNS,
                **columns,
                **REVIEWED_COLUMNS,
            }
    summary |= QUALITY_COLUMNS | REVIEWED_COLUMNS | _SOURCE_COLUMNS
    regions |= REVIEWED_COLUMNS
    return {"summary": summary, "regions": regions, **analysis_tables, "patients": patients}
