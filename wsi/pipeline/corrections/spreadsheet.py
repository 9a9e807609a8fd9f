"""`wsi review`: import corrections from a spreadsheet and apply them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from wsi import storage
from wsi.errors import RunStopped, UsageError
from wsi.io import tables
from wsi.pipeline import cohort_files
from wsi.pipeline.corrections import submission
from wsi.pipeline.options import RunOptions
from wsi.results.reader import Results, open_results
from wsi.results.slide import SlideResults
from wsi.study import migration
from wsi.study.corrections.log import Correction, ReviewDecision, Undo
from wsi.study.slide_names import SlideLookup
from wsi.types import Location

_COLUMN_ALIASES = {
    "slide": ("slide", "image", "file"),
    "score": ("score", "gleason_score", "gleason", "verdict"),
    "reviewer": ("reviewer",),
    "note": ("note", "notes", "comment", "comments"),
    **{name: (name,) for name in ("core", "region", "analysis", "n_windows", "reviewed")},
}
_log = logging.getLogger("wsi")


def review(
    out: Location,
    table: Location | pd.DataFrame | None = None,
    *,
    reviewer: str | None = None,
    workers: int | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Results:
    """Save a table of corrections, and apply all saved corrections to the results.

    If any row is invalid, nothing is saved. Importing the same table again has no effect.

    Parameters
    ----------
    out : path or URL
        The output directory of the study.
    table : path, URL or DataFrame, optional
        With the columns slide, score and, for a TMA, core. The score is a Gleason score such as
        3+4, or benign, accept, reject or undo. The columns region, analysis, reviewer and note are
        optional, and so is slide in a study of one slide.
    reviewer : str, optional
        The reviewer name for rows that have none. By default, your login name.
    workers : int, optional
        Number of CPU cores for slides that must be analyzed again.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    Results
        Its `corrections` table lists the state of each correction.

    Examples
    --------
    >>> _ = wsi.segment_nuclei("slides", "results")
    >>> _ = open("review.csv", "w").write("slide,score\\na,reject\\n")
    >>> wsi.review("results", "review.csv").corrections["state"].tolist()
    ['applied']
    """
    options = RunOptions.parse({"workers": workers})
    with storage.use_storage_options(storage_options):
        results = open_results(out)
        store, inputs, new_corrections = results.store, [], []
        if table is not None:
            inputs = [] if isinstance(table, pd.DataFrame) else [storage.resolve_location(table)]
            if new_corrections := list(
                _parse_corrections(results, _read_review_rows(results, table), reviewer)
            ):
                submission.save_corrections(store, new_corrections)
            _log.info("corrections saved: %d", len(new_corrections))
        update_files = partial(cohort_files.update_cohort_files, store, report=False, inputs=inputs)
        try:
            migration.migrate_study(store, cohort_files.render_cohort_files)
            results = update_files(previous=results.study)
        except RunStopped as error:
            if new_corrections:
                raise
            _log.warning("the stored tables were not updated: %s", error)
            return results
        if results.review.stale_records:
            from wsi.pipeline.corrections.rerun import rerun_corrected_slides

            for problem in rerun_corrected_slides(results, options):
                _log.warning("%s", problem)
            results = update_files(previous=results.study)
    return results


def _read_review_rows(results: Results, table: Location | pd.DataFrame) -> list[tables.Row]:
    required_columns = ["score"] if len(results.slides) == 1 else ["slide", "score"]
    if not isinstance(table, pd.DataFrame):
        return tables.read_rows(storage.resolve_location(table), _COLUMN_ALIASES, required_columns)
    grid = tables.convert_to_grid(table)
    return tables.read_rows("the table", _COLUMN_ALIASES, required_columns, grid)


def _parse_corrections(
    results: Results, rows: list[tables.Row], default_reviewer: str | None
) -> Iterator[Correction]:
    """Yield the new corrections in `rows`. Raise an error if two rows for a specimen conflict."""
    decision_by_specimen: dict[object, str] = {}
    lookup = SlideLookup(results.study)
    for row in rows:
        if not row.get_text("score"):
            continue
        reviewer, note = row.get_text("reviewer") or default_reviewer, row.get_text("note")
        try:
            slide = _find_slide(results, lookup, row)
            changes = _parse_changes(results, slide, row)
        except UsageError as error:
            raise row.create_error(str(error).removeprefix(f"{row.location}: ")) from None
        core, decision = row.get_text("core"), _summarize_changes(changes)
        specimen = (
            slide.name,
            core and submission.normalize_core_name(core),
            row.get_text("region"),
            row.get_text("analysis"),
        )
        if specimen not in decision_by_specimen:
            decision_by_specimen[specimen] = decision
            for change in changes:
                correction = Correction.create(change, reviewer, slide.slide_record, note)
                if _is_new_correction(results, slide, correction, row):
                    yield correction
        elif (previous := decision_by_specimen[specimen]) != decision:
            raise row.create_error(
                f"{decision} conflicts with {previous} in an earlier row for the same specimen"
            )


def _parse_changes(
    results: Results, slide: SlideResults, row: tables.Row
) -> Sequence[ReviewDecision | Undo]:
    core, region, analysis = map(row.get_text, ("core", "region", "analysis"))
    if (score := row.require_text("score")).casefold() == "undo":
        return submission.build_undo_changes(results, slide, core, region)
    return submission.build_decisions(results, slide, score, core, region, analysis)


def _summarize_changes(changes: Sequence[ReviewDecision | Undo]) -> str:
    return (
        "/".join(change.word for change in changes if isinstance(change, ReviewDecision)) or "undo"
    )


def _is_new_correction(
    results: Results, slide: SlideResults, correction: Correction, row: tables.Row
) -> bool:
    if not isinstance(correction.change, ReviewDecision):
        return True
    # In a copy of grades.csv, which has n_windows, only the modified scores are corrections.
    if "n_windows" in row.values and _is_score_unchanged(slide, correction.change, row):
        return False
    return not _is_already_applied(results, slide, correction)


def _find_slide(results: Results, lookup: SlideLookup, row: tables.Row) -> SlideResults:
    if "slide" not in row.values:
        (slide,) = results.slides.values()
        return slide
    text = row.require_text("slide")
    # The cohort tables prefix an apostrophe to a name that a spreadsheet would read as a formula.
    name = text if text in results.slides else text.removeprefix("'")
    matches = [match for match in lookup.find_names(name) if match in results.slides]
    if len(matches) != 1:
        raise UsageError(
            f"{text!r} matches {len(matches)} slides of the study; use the name in summary.csv"
        )
    return results[matches[0]]


def _is_score_unchanged(
    slide: SlideResults, decision: ReviewDecision, table_row: tables.Row
) -> bool:
    """Return whether `decision` repeats a score that wsi wrote to grades.csv.

    A copy that predates a review contains the model's score, which must not revert that review.
    """
    was_reviewed = (table_row.get_text("reviewed") or "").casefold() == "true"
    score_columns = ["gleason_score"] + ["model_gleason_score"] * (not was_reviewed)
    return any(
        (row.get("core"), row.get("region")) == (decision.core, decision.region)
        and decision.word in map(row.get, score_columns)
        for record in slide.records
        for row in record.rows
    )


def _is_already_applied(results: Results, slide: SlideResults, correction: Correction) -> bool:
    """Return whether a correction with the same change, reviewer and note is currently applied."""
    return any(
        (saved.change, saved.who, saved.note)
        == (correction.change, correction.who, correction.note)
        and results.review.get_correction_state(saved)[0] == "applied"
        for saved in results.study.correction_log.get_active_corrections(slide.slide_record)
    )
