"""Handlers for study-level data: status, cohort table, review queue and corrections."""

from functools import lru_cache
from typing import Any

import pandas as pd

from wsi.report import THUMBNAIL_FILE_NAME, html
from wsi.report.cohort import select_nonempty_columns
from wsi.results.reader import Results
from wsi.types import Json
from wsi.viewer.review_units import compute_version, iter_review_units
from wsi.viewer.slide_details import describe_corrections
from wsi.viewer.workspace import Workspace

_MISSING_VALUE_TEXTS = ("", "-", "?", "na", "n/a", "nan", "none", "null", "unknown")
# A leading zero, as in 007, indicates an identifier.
_NUMBER_PATTERN = r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?"


def get_server_state(workspace: Workspace) -> Json:
    """Return the server's status. The client polls it, and reloads if `version` changes."""
    tasks = workspace.background_tasks
    # Read the flags first: if a task ends during the reload, idle must not be paired with
    # outdated results.
    is_measuring, is_writing = tasks.remeasurement.is_busy, tasks.table_update.is_busy
    training = tasks.get_training_state()
    results = workspace.refresh_results()
    is_stale = bool(results.review.stale_records)
    return {
        "title": workspace.title,
        "reviewers": sorted({entry.who for entry in results.study.correction_log.entries.values()}),
        "standalone_slide": None if workspace.is_study else next(iter(results.slides)),
        "version": compute_version([workspace.version, training]),
        "review_count": len(_find_flagged_units(results)),
        "is_measuring": is_measuring,
        "is_writing": is_writing,
        "is_stale": is_stale,
        "training": training,
        "error": tasks.table_update.error or (tasks.remeasurement.error if is_stale else None),
    }


def get_cohort_table(workspace: Workspace) -> Json:
    """Return the summary table by column, with the number of items to review on each slide."""
    results = workspace.refresh_results()
    summary = results.summary
    names = select_nonempty_columns(summary, summary.columns)
    metadata_names = {name for record in results.study.slides.values() for name in record.metadata}
    metadata_columns = [name for name in names if name.removeprefix("meta_") in metadata_names]
    headline = select_nonempty_columns(
        summary, html.get_headline_columns(results.analyses.values())
    )
    review_counts = pd.Series(
        [unit["slide"] for unit in _find_flagged_units(results)], dtype=object
    ).value_counts()
    slides = results.slides.values()
    return {
        "columns": [
            {
                "name": name,
                "label": name if name in metadata_names else html.format_label(name),
                "description": html.describe_column(name),
                "values": summary[name].tolist(),
                "is_number": _is_numeric(summary[name], name in metadata_columns),
            }
            for name in names
        ],
        "default_columns": select_nonempty_columns(
            summary, ["patient", *metadata_columns[:4], *headline]
        ),
        "review_counts": [int(review_counts.get(slide.name, 0)) for slide in slides],
        "has_thumbnail": [
            THUMBNAIL_FILE_NAME in slide.files or not slide.records for slide in slides
        ],
    }


def _is_numeric(values: pd.Series[Any], is_metadata: bool) -> bool:
    """Return whether `values` are numbers. Those of a manifest column are stored as text."""
    if not is_metadata:
        return values.dtype.kind in "fiu"
    texts = values.dropna().astype(str).str.strip()
    texts = texts[~texts.str.casefold().isin(_MISSING_VALUE_TEXTS)]
    return bool(len(texts) and texts.str.fullmatch(_NUMBER_PATTERN).all())


def request_remeasurement(workspace: Workspace) -> None:
    """Start remeasuring in the background if any result is stale."""
    if workspace.refresh_results().review.stale_records:
        workspace.background_tasks.remeasurement.request_run()


def get_review_queue(workspace: Workspace, slide: str | None = None, every: bool = False) -> Json:
    """Return the items that need review, or all cores and specimens if `every` is true.

    An item identifies a core by its position, because its name can change while the queue is open.
    """
    results = workspace.refresh_results()
    slides = [workspace.get_slide_results(slide)] if slide else results.slides.values()
    if every:
        units = [
            unit
            for slide_results in slides
            for unit in iter_review_units(results, slide_results)
            if unit["is_reviewable"] and unit["is_leaf"]
        ]
    else:
        units = [unit for unit in _find_flagged_units(results) if slide in (None, unit["slide"])]
    unfinished_records = [
        *results.review.stale_records,
        *(record for record in results.records if record.status in ("waiting", "running")),
    ]
    return {
        "items": [
            {name: unit[name] for name in ("slide", "analysis", "core_at", "region")}
            for unit in units
        ],
        "unfinished_count": len({r.slide for r in unfinished_records if slide in (None, r.slide)}),
    }


@lru_cache(maxsize=1)
def _find_flagged_units(results: Results) -> list[Json]:
    """Return the units that need review.

    If an analysis flags a whole slide, that slide's cores and regions are omitted for the analysis.
    """
    flagged_units = []
    for slide in results.slides.values():
        if any(row.get("needs_review") for r in slide.records for row in (r.measures, *r.rows)):
            units = [
                unit
                for unit in iter_review_units(results, slide)
                if unit["review_reason"] and unit["is_reviewable"]
            ]
            slide_level = {unit["analysis"] for unit in units if not unit["is_leaf"]}
            flagged_units += [
                unit for unit in units if not (unit["is_leaf"] and unit["analysis"] in slide_level)
            ]
    return flagged_units


def list_corrections(workspace: Workspace) -> list[Json]:
    """Return all corrections of the study, oldest first."""
    return describe_corrections(workspace.refresh_results())
