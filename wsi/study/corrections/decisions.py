"""Application of review decisions to result rows. Stored results are never modified."""

import math
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any, NamedTuple

from wsi.declarations import Analysis
from wsi.study.columns import LOCATION_COLUMNS, NEEDS_REVIEW_COLUMNS, SHARED_COLUMN_NAMES
from wsi.study.corrections.log import ReviewDecision
from wsi.study.records import Record
from wsi.types import Json

_UNMEASURED_STATUSES = ("missing", "control")
_RETAINED_COLUMNS = {*LOCATION_COLUMNS, *SHARED_COLUMN_NAMES, *NEEDS_REVIEW_COLUMNS}
_MODEL_COLUMN_PREFIXES = ("model_", "suggested_", "p_")


class InapplicableDecisionError(Exception):
    """The result has no row to which the decision applies. The message gives the reason."""


class DecisionTarget(NamedTuple):
    """The rows of a record to which a decision applies."""

    row_indices: list[int]
    """Indices into the record's `rows`."""
    is_whole_slide: bool


def load_scoring_module(analysis: Analysis | None) -> Any:
    """Return the scoring module that `analysis` declares, or None."""
    return resolve_name(analysis.scoring) if analysis and analysis.scoring else None


def find_core_at(cores: Mapping[str, Json], point: tuple[float, float]) -> str | None:
    """Return the name of the core that contains `point`, an (x, y) in full-resolution pixels.

    If several cores contain it, prefer cores with tissue, then the nearest center.
    """
    distances = {name: math.dist((c["x"], c["y"]), point) for name, c in cores.items()}
    candidates = [
        name for name, distance in distances.items() if distance <= cores[name]["diameter_px"] / 2
    ]
    return min(candidates, key=lambda name: (cores[name]["missing"], distances[name]), default=None)


def resolve_target(decision: ReviewDecision, record: Record) -> DecisionTarget:
    """Return the rows of `record` that `decision` addresses, or raise if it is inapplicable."""
    rows, core = record.rows, decision.core
    if decision.core_at and record.cores:
        core = find_core_at(record.cores, decision.core_at)
        if core is None:
            raise InapplicableDecisionError(f"no core lies where {decision.core} was")
    matching_indices = [
        index
        for index, row in enumerate(rows)
        if core in (None, row.get("core")) and decision.region in (None, row.get("region"))
    ]
    measured_indices = [
        index for index in matching_indices if rows[index].get("status") not in _UNMEASURED_STATUSES
    ]
    has_row_selector = bool(core or decision.region)
    if has_row_selector and not measured_indices:
        target_name = " of ".join(filter(None, (decision.region, core)))
        raise InapplicableDecisionError(
            f"{target_name} is marked {rows[matching_indices[0]]['status']}"
            if matching_indices
            else f"there is no {target_name}"
        )
    if decision.is_score and not core and any(row.get("core") for row in rows):
        raise InapplicableDecisionError("the slide is a TMA, so a score must name its core")
    if decision.is_score and len(measured_indices) != 1:
        raise InapplicableDecisionError(
            "there are several regions, so a score must name its region"
        )
    return DecisionTarget(measured_indices, not has_row_selector or len(rows) == 1)


def apply_decision(
    row: Json, decision: ReviewDecision, analysis: Analysis | None, core_review_reason: str | None
) -> Json:
    """Return `row` with `decision` applied.

    `core_review_reason` describes an uncertain core identity, which no decision resolves.
    """
    row = row | _get_model_values(row, analysis)
    if decision.word == "reject":
        retained_values = {
            n: v
            for n, v in row.items()
            if n in _RETAINED_COLUMNS or n.startswith(_MODEL_COLUMN_PREFIXES)
        }
        return dict.fromkeys(row) | retained_values | {"needs_review": None, "status": "rejected"}
    if decision.is_score:
        row = load_scoring_module(analysis).apply_score(row, decision.word)
    elif row.get("needs_review"):
        row |= {name: row[f"suggested_{name}"] for name in row if f"suggested_{name}" in row}
    return row | {"needs_review": core_review_reason}


def _get_model_values(row: Json, analysis: Analysis | None) -> Json:
    """Return the original predictions of `row` for its empty ``model_`` columns."""
    if analysis is None:
        return {}
    declared_columns = analysis.cohort_table[1] if analysis.cohort_table else analysis.measures
    model_columns = (
        name for name in declared_columns if name.startswith("model_") and row.get(name) is None
    )
    return {name: row.get(name.removeprefix("model_")) for name in model_columns}
