"""Validate review decisions against the results of a slide, and save corrections."""

import difflib
from collections.abc import Sequence
from typing import Any

from wsi.errors import UsageError
from wsi.pipeline import cohort_files
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study import migration
from wsi.study.corrections import decisions, log
from wsi.study.corrections.log import Correction, ReviewDecision, Undo
from wsi.study.records import Record
from wsi.study.store import Store
from wsi.tma import layout
from wsi.types import Json


def save_corrections(store: Store, new_corrections: Sequence[Correction]) -> None:
    """Save `new_corrections` as one batch, after migrating `store` to the current format."""
    migration.migrate_study(store, cohort_files.render_cohort_files)
    log.save_corrections(store, new_corrections)


def normalize_core_name(text: str) -> str:
    """Return the canonical form of the core name `text`, such as "A2" for "a02"."""
    if (position := layout.parse_core_name(text)) is None:
        raise UsageError(f"invalid core name {text!r}; expected a name such as B7")
    return layout.format_core_name(*position)


def get_cores(*records: Record) -> dict[str, Json]:
    """Return the cores of the first of `records` that has any."""
    return next((record.cores for record in records if record.cores), {})


def build_decisions(
    results: Results,
    slide: SlideResults,
    word: str,
    core: str | None = None,
    region: str | None = None,
    analysis: str | None = None,
) -> list[ReviewDecision]:
    """Convert `word` (accept, reject or a score) to decisions on the current results of `slide`.

    Accepting a grade stores its current score, so that a later model cannot change it.
    """
    records = [r for r in slide.records if r.status == "done" and analysis in (None, r.analysis)]
    if not records:
        raise UsageError(f"{slide.name} has no finished {analysis or 'result'}")
    core = core and normalize_core_name(core)
    region = region and _resolve_region_name(records, region)
    action = word.casefold().strip().removesuffix("ed")
    is_score = action not in ("accept", "reject")
    candidates, errors = [], []
    for record in records:
        scoring_scheme = decisions.load_scoring_module(results.analyses.get(record.analysis))
        core_row = get_cores(record).get(core or "")
        try:
            decision = ReviewDecision(
                word=_parse_score(scoring_scheme, word) if is_score else action,
                analysis=record.analysis,
                core=core,
                core_at=(core_row["x"], core_row["y"]) if core_row else None,
                region=region,
            )
            candidates.append(_resolve_decision(decision, record, scoring_scheme))
        except decisions.InapplicableDecisionError as error:
            if scoring_scheme and action == "accept" and not core:
                raise UsageError(f"{slide.name}: {error}") from None
            errors.append((scoring_scheme is None, str(error)))
    if not candidates:
        raise UsageError(f"{slide.name}: {min(errors)[1]}")
    if action == "reject":
        return [candidates[0][0].model_copy(update={"analysis": analysis})]
    flagged_decisions = [decision for decision, needs_review in candidates if needs_review]
    return flagged_decisions or [decision for decision, _ in candidates]


def build_undo_changes(
    results: Results, slide: SlideResults, core: str | None, region: str | None
) -> list[Undo]:
    """Return an `Undo` for each active decision on `core` and `region` of `slide`.

    If both are None, the decisions on the whole slide are selected.
    """
    cores = get_cores(*slide.records)
    core = core and normalize_core_name(core)
    region = region and _resolve_region_name(slide.records, region)
    if core and core not in cores:
        raise UsageError(f"{slide.name}: there is no {core}")

    def get_current_core(decision: ReviewDecision) -> str | None:
        return (
            decisions.find_core_at(cores, decision.core_at) if decision.core_at else decision.core
        )

    return [
        Undo(of=correction.id)
        for correction in results.study.correction_log.get_active_corrections(slide.slide_record)
        if isinstance(correction.change, ReviewDecision)
        and (get_current_core(correction.change), correction.change.region) == (core, region)
    ]


def _resolve_region_name(records: Sequence[Record], text: str) -> str:
    """Return the region of `records` named `text`, ignoring case if that is unambiguous."""
    names = {row.get("region") or "" for record in records for row in record.rows}
    if text in names:
        return text
    if len(matches := [name for name in names if name.casefold() == text.casefold()]) == 1:
        return matches[0]
    suggestions = ", ".join(difflib.get_close_matches(text, names - {""}, 5, 0)) or "none"
    raise UsageError(f"{records[0].slide} has no region {text!r}; it has {suggestions}")


def _parse_score(scoring_scheme: Any, text: str) -> str:
    if scoring_scheme is None:
        raise decisions.InapplicableDecisionError(
            f"{text!r} is not accept or reject, and it has no grades"
        )
    if score := scoring_scheme.parse_score(text):
        return str(score)
    raise decisions.InapplicableDecisionError(
        f"{text!r} is not accept, reject, benign or a score such as 3+4"
    )


def _resolve_decision(
    decision: ReviewDecision, record: Record, scoring_scheme: Any
) -> tuple[ReviewDecision, bool]:
    """Return `decision` and whether its target rows in `record` need review.

    For a grade, "accept" is replaced by the proposed score.
    """
    all_rows, indices = record.rows, decisions.resolve_target(decision, record).row_indices
    rows = [all_rows[index] for index in indices] or [record.measures]
    if scoring_scheme and decision.word == "accept":
        score = scoring_scheme.get_proposed_score(rows[0])
        decision = decision.model_copy(update={"word": score or "a score"})
        decisions.resolve_target(decision, record)
        if not score:
            raise decisions.InapplicableDecisionError("there is no score to accept; specify one")
    return decision, any(row.get("needs_review") for row in rows)
