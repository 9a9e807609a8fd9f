"""Propagation of review flags from results to the results that use them.

Flags are derived on reading, so accepting a source clears them without measuring anything again.
"""

from collections.abc import Iterable, Mapping

from wsi.declarations import Analysis, Columns
from wsi.study.corrections.overlay import UNMEASURED_STATUSES, CorrectionOverlay
from wsi.study.dependencies import DependencyGraph
from wsi.study.records import Record
from wsi.study.state import Study
from wsi.study.store import RecordKey
from wsi.types import Json

_REASON_PREFIX = "it uses the result "


class DependencyOverlay(CorrectionOverlay):
    """The corrected results, in which a row needs review if it uses an untrusted result.

    `stale_records` also has the results whose sources have changed.
    """

    def __init__(self, study: Study, analyses: Mapping[str, Analysis]) -> None:
        super().__init__(study, analyses)
        self._graph = DependencyGraph(self.records)
        self._flagged_records: dict[RecordKey, Record] = {}
        self._stale_keys = {(record.slide, record.analysis) for record in self.stale_records}
        if self._graph.dependents:
            self.records = list(map(self._flag_record, self.records))
        self.stale_records += study.outdated_records

    def _flag_record(self, record: Record) -> Record:
        """Return `record` with the flags of its direct and indirect sources."""
        if not record.uses or record.status != "done":
            return record
        if (key := (record.slide, record.analysis)) in self._flagged_records:
            return self._flagged_records[key]
        # Concurrent runs could store a cycle, which must not recurse forever.
        self._flagged_records[key] = record
        sources = list(map(self._flag_record, self._graph.find_sources(record)))
        analysis = self.analyses.get(record.analysis)
        columns = analysis.measures if analysis else {}

        def flag_row(row: Json) -> Json:
            reasons = (self.describe_source(source, record.slide, row) for source in sources)
            return _add_review_reasons(row, [reason for reason in reasons if reason], columns)

        self._flagged_records[key] = record.with_changes(
            measures=flag_row(record.measures),
            tables={name: list(map(flag_row, rows)) for name, rows in record.tables.items()},
        )
        return self._flagged_records[key]

    def describe_source(self, source: Record, slide: str, row: Json) -> str | None:
        """Return why `row` of a result of `slide` cannot rely on `source`, or None."""
        rows = _select_source_rows(source, row if source.slide == slide else {})
        analysis = self.analyses.get(source.analysis)
        is_scored = bool(analysis and analysis.scoring)
        if (source.slide, source.analysis) in self._stale_keys:
            state = "waits to be measured again"
        elif source.measures.get("status") == "rejected" or all(map(_is_rejected, rows)):
            state = "was rejected"
        elif any(source_row.get("needs_review") for source_row in rows):
            state = "needs review"
        elif _has_unaccepted_change(row, filter(_is_rejected, rows)):
            state = "was rejected in part"
        elif is_scored and _has_unaccepted_change(row, filter(_has_changed_score, rows)):
            state = "a reviewer scored differently"
        else:
            return None
        return f"{_REASON_PREFIX}{source.analysis} of {source.slide}, which {state}"


def has_inherited_flag(record: Record) -> bool:
    """Return whether `record` needs review because of a source. Any row's flag is the slide's."""
    return _REASON_PREFIX in (record.measures.get("needs_review") or "")


def _select_source_rows(source: Record, row: Json) -> list[Json]:
    """Return the rows of `source` with the core and region of `row`, where it has these."""
    rows = all_rows = source.rows
    for column in "core", "region":
        if value := row.get(column):
            rows = [candidate for candidate in rows if candidate.get(column) == value] or rows
    return rows if rows is not all_rows else [source.measures, *rows]


def _has_unaccepted_change(row: Json, changed_rows: Iterable[Json]) -> bool:
    """Return whether any of a source's `changed_rows` was reviewed after `row` was accepted.

    No review of the source can resolve such a change, so the dependent itself must be accepted.
    """
    accepted_at = row["reviewed_at"] if "accepted" in (row.get("corrections") or "") else ""
    return any((changed.get("reviewed_at") or "unknown") > accepted_at for changed in changed_rows)


def _is_rejected(row: Json) -> bool:
    return row.get("status") == "rejected"


def _has_changed_score(row: Json) -> bool:
    return any(
        value not in (None, row.get(name.removeprefix("model_")))
        for name, value in row.items()
        if name.startswith("model_")
    )


def _add_review_reasons(row: Json, reasons: list[str], columns: Columns) -> Json:
    """Return `row` with `reasons`, and with its values in the ``suggested_`` ones of `columns`."""
    if not reasons or row.get("status") in UNMEASURED_STATUSES:
        return row
    changes: Json = {"needs_review": "; ".join(filter(None, [row.get("needs_review"), *reasons]))}
    for name, value in row.items():
        if value is not None and f"suggested_{name}" in columns:
            changes |= {name: None, f"suggested_{name}": value}
    return row | changes
