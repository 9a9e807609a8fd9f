"""Application of corrections to a study's records, and the resulting state of each correction."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

import shapely

from wsi.declarations import REGION_EDIT_KINDS, Analysis
from wsi.io import edits
from wsi.io.annotations import regions
from wsi.io.edits import CompartmentDrawing, CoreEdit, Drawing, Edit
from wsi.study.corrections import decisions
from wsi.study.corrections.log import COLLECTION_NAME, Correction, ReviewDecision
from wsi.study.records import Record
from wsi.study.store import RecordKey
from wsi.types import Json

if TYPE_CHECKING:
    from wsi.study.state import Study

WAITING_REASON = "corrections wait to be measured"
UNMEASURED_STATUSES = ("rejected", "missing", "control")
"""Rows with these statuses have no measurements that a change could make stale."""
# If a correction has different states in several analyses, the first in this order is reported.
_STATE_PRECEDENCE = ("waiting", "applied", "replaced", "inapplicable")


class CorrectionOverlay:
    """The results of a study with its corrections applied.

    `records` contains the corrected records, `stale_records` those that must be recomputed, and
    `correction_rows` the rows of corrections.csv. In a stale record, `needs_review` only says that
    it is stale; `unmasked_records` has the same record with its own reasons.
    """

    def __init__(self, study: Study, analyses: Mapping[str, Analysis]) -> None:
        self.study, self.analyses = study, analyses
        self.stale_records: list[Record] = []
        self.unmasked_records: dict[RecordKey, Record] = {}
        self._correction_states: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self.records = [self._correct_record(record) for record in study.records]
        self.correction_rows = list(self._generate_correction_rows())

    @property
    def needs_review_count(self) -> int:
        specimens = {
            (record.slide, row.get("core"))
            for record in self.records
            for row in record.rows or [record.measures]
            if row.get("needs_review")
        }
        return len(specimens)

    def _correct_record(self, record: Record) -> Record:
        """Return `record` with its active corrections applied, and register their states."""
        slide, analysis = self.study.slides[record.slide], self.analyses.get(record.analysis)
        active_corrections = self.study.correction_log.get_active_corrections(slide)
        if not active_corrections and not record.edit_ids:
            return record
        expected_edits = self.study.correction_log.get_active_edits(
            slide, analysis.edits if analysis else REGION_EDIT_KINDS
        )
        entries = [
            (entry, entry.change)
            for entry in active_corrections
            if isinstance(entry.change, ReviewDecision)
            and entry.change.analysis in (None, record.analysis)
        ]
        if record.status != "done":
            for correction_id in [*expected_edits, *(entry.id for entry, _ in entries)]:
                self._correction_states[correction_id].append(
                    ("waiting", f"{record.analysis} is not finished")
                )
            return record
        waiting_reason = None
        if list(expected_edits) != record.edit_ids:
            self.stale_records.append(record)
            waiting_reason = self._get_waiting_reason(record)
        applied_edits = [
            entry
            for entry in active_corrections
            if entry.id in expected_edits
            and self._register_edit_state(entry, record, waiting_reason)
        ]
        record = self._correct_rows(
            record, self._get_latest_decisions(record, entries), applied_edits
        )
        if waiting_reason is None:
            return record
        self.unmasked_records[record.slide, record.analysis] = record
        return _mask_rows(record, waiting_reason)

    def _get_waiting_reason(self, record: Record) -> str:
        attempt = self.study.attempts.get((record.slide, record.analysis))
        if attempt and attempt.error:
            return f"{WAITING_REASON}, which failed: {attempt.error.splitlines()[0]}"
        return f"{WAITING_REASON}: run wsi review OUT, or {record.analysis} again"

    def _register_edit_state(
        self, entry: Correction, record: Record, waiting_reason: str | None
    ) -> bool:
        """Register the state of the edit `entry`, and return whether `record` incorporates it."""
        change, reason = entry.change, record.unapplied.get(entry.id)
        if isinstance(change, CoreEdit) and not record.cores:
            reason = "the slide was not analysed as a TMA"
        # A drawing of any class overrides the regions that come from another result.
        if isinstance(change, Drawing) and "roi_source" not in record.inputs:
            (annotation,) = edits.to_annotations({entry.id: change})
            if regions.is_unselected(annotation, record.recipe.get("roi_class", ())):
                reason = f"{record.analysis} measures only the classes that roi_class names"
        is_included = entry.id in record.edit_ids
        state = (
            ("inapplicable" if reason else "applied", reason)
            if is_included
            else ("waiting", waiting_reason)
        )
        self._correction_states[entry.id].append(state)
        return is_included and not reason

    def _get_latest_decisions(
        self, record: Record, entries: Sequence[tuple[Correction, ReviewDecision]]
    ) -> dict[int | None, Correction]:
        """Return the latest of `entries` by row index. The key None denotes the slide."""
        latest_decisions: dict[int | None, Correction] = {}
        targets_by_id: dict[str, list[int | None]] = {}
        for entry, decision in entries:
            try:
                if self._is_expired(entry, decision, record):
                    raise decisions.InapplicableDecisionError(
                        f"{record.analysis} was computed after it"
                    )
                rows, is_whole_slide = decisions.resolve_target(decision, record)
            except decisions.InapplicableDecisionError as error:
                self._correction_states[entry.id].append(("inapplicable", str(error)))
                continue
            targets_by_id[entry.id] = [*rows, *[None] * is_whole_slide]
            latest_decisions |= dict.fromkeys(targets_by_id[entry.id], entry)
        for correction_id, row_indices in targets_by_id.items():
            successor = latest_decisions[row_indices[0]]
            is_effective = any(latest_decisions[index].id == correction_id for index in row_indices)
            reason = f"{_describe_correction(successor)} by {successor.who} since"
            self._correction_states[correction_id].append(
                ("applied", None) if is_effective else ("replaced", reason)
            )
        return latest_decisions

    def _is_expired(self, entry: Correction, decision: ReviewDecision, record: Record) -> bool:
        analysis = self.analyses.get(record.analysis)
        if not (analysis and analysis.acceptance_expires and decision.word == "accept"):
            return False
        # `when` is truncated to seconds.
        return datetime.fromisoformat(entry.when).timestamp() < int(record.finished or 0)

    def _correct_rows(
        self,
        record: Record,
        latest_decisions: Mapping[int | None, Correction],
        applied_edits: Sequence[Correction],
    ) -> Record:
        """Return `record` with `latest_decisions` applied and the review columns filled."""
        analysis = self.analyses.get(record.analysis)

        def correct_row(row: Json, index: int | None) -> Json:
            core = record.cores.get(row.get("core") or "")
            row_corrections = [entry for entry in applied_edits if _intersects_core(entry, core)]
            if (entry := latest_decisions.get(index)) and isinstance(entry.change, ReviewDecision):
                row_corrections.append(entry)
                # A score does not apply to the slide row, which is aggregated from the others.
                if index is not None or not entry.change.is_score:
                    core_review_reason = core["needs_review"] if core else None
                    row = decisions.apply_decision(row, entry.change, analysis, core_review_reason)
            elif index is None and latest_decisions:
                return row | _build_review_columns(row_corrections, list(latest_decisions.values()))
            return row | _build_review_columns(row_corrections)

        rows = [correct_row(row, index) for index, row in enumerate(record.rows)]
        row_iterator = iter(rows)
        tables = {
            name: [next(row_iterator) for _ in table] for name, table in record.tables.items()
        }
        record = record.with_changes(measures=correct_row(record.measures, None), tables=tables)
        if latest_decisions and (scoring := decisions.load_scoring_module(analysis)):
            record = scoring.update_slide_summary(record)
        return record

    def _generate_correction_rows(self) -> Iterator[Json]:
        """Yield one row of corrections.csv per decision, edit and corrupt batch file."""
        log = self.study.correction_log
        tma_records = sorted((r for r in self.records if r.cores), key=lambda r: r.finished or 0)
        cores_by_slide = {record.slide: record.cores for record in tma_records}
        for entry in log.entries.values():
            change = entry.change
            if not isinstance(change, ReviewDecision | Edit):
                continue
            state, reason = self.get_correction_state(entry)
            row = entry.model_dump(include={"id", "slide", "who", "when", "note"})
            if isinstance(change, ReviewDecision):
                row |= change.model_dump(include={"analysis", "core", "region"})
                position, cores = change.core_at, cores_by_slide.get(entry.slide or "")
                # The core may have been renamed since the decision.
                if position and cores:
                    row["core"] = decisions.find_core_at(cores, position) or change.core
            else:
                position = change.shape.centroid.coords[0]
            row |= dict(zip("xy", position or (), strict=False))
            yield row | {"correction": change.description, "state": state, "reason": reason}
        for name in (name for name, batch in log.batches.items() if batch is None):
            file = f".wsi/{COLLECTION_NAME}/{name}.json"
            yield {"state": "damaged", "reason": f"{file} cannot be read; restore it from a copy"}

    def get_correction_state(self, entry: Correction) -> tuple[str, str | None]:
        """Return the state of the correction `entry`, and the reason if it is not applied."""
        slide = self.study.slides.get(entry.slide or "")
        if undo := self.study.correction_log.undo_entries.get(entry.id):
            return "undone", f"by {undo.who} at {undo.when}"
        if slide is None:
            return "inapplicable", "the slide has left the study"
        if not slide.has_content(entry.content):
            return "inapplicable", "the slide's file has changed"
        if states := self._correction_states.get(entry.id):
            return min(states, key=lambda state: _STATE_PRECEDENCE.index(state[0]))
        if isinstance(entry.change, CompartmentDrawing):
            return "waiting", "no compartment model has been applied to the slide yet"
        return "inapplicable", "no analysis of the slide uses it"


def _mask_rows(record: Record, waiting_reason: str) -> Record:
    """Return `record` with `waiting_reason` as the `needs_review` of each measured row."""

    def mask_row(row: Json) -> Json:
        is_measured = row.get("status") not in UNMEASURED_STATUSES
        return row | {"needs_review": waiting_reason} if is_measured else row

    tables = {name: list(map(mask_row, rows)) for name, rows in record.tables.items()}
    return record.with_changes(measures=mask_row(record.measures), tables=tables)


def _describe_correction(entry: Correction) -> str:
    assert isinstance(entry.change, ReviewDecision | Edit)
    return entry.change.description


def _intersects_core(entry: Correction, core: Json | None) -> bool:
    """Return whether the shape of the edit `entry` intersects `core`, or True without a core."""
    assert isinstance(entry.change, Edit)
    return core is None or bool(
        shapely.dwithin(
            entry.change.shape, shapely.Point(core["x"], core["y"]), core["diameter_px"] / 2
        )
    )


def _build_review_columns(
    row_corrections: Sequence[Correction], child_corrections: Sequence[Correction] = ()
) -> Json:
    """Return the review columns for `row_corrections`.

    For a slide row, `child_corrections` contains the decisions on its cores and regions.
    """
    if not (entries := [*row_corrections, *child_corrections]):
        return {}
    counts = Counter(map(_describe_correction, row_corrections))
    texts = [f"{text} ({count})" if count > 1 else text for text, count in counts.items()]
    if child_corrections:
        texts.append(f"cores or regions reviewed ({len(child_corrections)})")
    return {
        "reviewed": True,
        "corrections": "; ".join(texts),
        "reviewed_by": "; ".join(dict.fromkeys(entry.who for entry in entries)),
        "reviewed_at": max(entry.when for entry in entries),
    }
