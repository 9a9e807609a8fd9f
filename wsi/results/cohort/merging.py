"""Merging of the columns of several analyses into one table.

No analysis overwrites a value of another, and each ratio stays with its own denominator.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import chain
from typing import Any

from wsi.study.columns import NEEDS_REVIEW_COLUMNS, REVIEWED_COLUMNS, SHARED_COLUMN_NAMES
from wsi.types import Json

type ValuesByAnalysis = dict[str, Json]
type ColumnValues = dict[str, list[Any]]
"""The values of every row, by column name."""

# Areas are summed over cells of different sizes, in single precision.
_RELATIVE_TOLERANCE = 1e-5
_CONCATENATED_COLUMNS = {"corrections", "reviewed_by"}
_MERGED_COLUMNS = {*SHARED_COLUMN_NAMES, *NEEDS_REVIEW_COLUMNS, *REVIEWED_COLUMNS}


def transpose_rows(rows: Sequence[Mapping[str, Any]]) -> ColumnValues:
    """Return the columns of `rows` in order of first occurrence, with None for missing values."""
    names = dict.fromkeys(chain.from_iterable(rows))
    return {name: [row.get(name) for row in rows] for name in names}


def merge_analysis_columns(
    rows: Sequence[ValuesByAnalysis],
    owners: Mapping[str, str | None],
    declared_analyses: Collection[str],
) -> ColumnValues:
    """Return the columns of `rows`, with the analysis name as a prefix of conflicting ones.

    `owners` maps each declared column of the table to the analysis that may fill it. In shared
    columns, the values of `declared_analyses` take precedence over those of user functions.
    """
    analyses = set(chain.from_iterable(rows))
    ordered_analyses = [name for name in declared_analyses if name in analyses]
    declared_count = len(ordered_analyses)
    ordered_analyses += sorted(analyses - {*ordered_analyses})
    tables = {
        name: transpose_rows([row.get(name, {}) for row in rows]) for name in ordered_analyses
    }
    name_counts = Counter(chain.from_iterable(tables.values()))

    def get_columns(name: str, analysis_count: int | None = None) -> list[list[Any]]:
        return [table[name] for table in [*tables.values()][:analysis_count] if name in table]

    merged: ColumnValues = {}
    conflicting_names = set()
    for name in sorted(SHARED_COLUMN_NAMES & name_counts.keys()):
        merged[name], has_conflict = _merge_shared_column(
            get_columns(name), len(get_columns(name, declared_count))
        )
        conflicting_names |= {name} if has_conflict else set()
    for name in sorted(_CONCATENATED_COLUMNS & name_counts.keys()):
        merged[name] = _reduce_columns(get_columns(name), _concatenate_texts)
    if "needs_review" in owners:
        merged |= _merge_review_reasons(tables, len(rows))
    if "reviewed" in owners:
        reviewed = _reduce_columns(get_columns("reviewed"), any) or [False] * len(rows)
        merged["reviewed"] = list(map(bool, reviewed))
        merged["reviewed_at"] = _reduce_columns(get_columns("reviewed_at"), max)

    def get_column_name(analysis: str, name: str) -> str:
        is_sole_owner = owners[name] == analysis if name in owners else name_counts[name] == 1
        if is_sole_owner and name not in SHARED_COLUMN_NAMES:
            return name
        prefixed_name = f"{analysis}_{name}"
        while prefixed_name in owners or prefixed_name in name_counts:
            prefixed_name += "_"
        return prefixed_name

    analysis_columns = {
        get_column_name(analysis, name): values
        for analysis, table in tables.items()
        for name, values in table.items()
        if name not in _MERGED_COLUMNS or name in conflicting_names
    }
    return analysis_columns | {name: values for name, values in merged.items() if values}


def _merge_review_reasons(tables: Mapping[str, ColumnValues], row_count: int) -> ColumnValues:
    """Return `needs_review`, and ``ANALYSIS_needs_review`` for each analysis in `tables`."""
    reasons = {
        name: [text or None for text in table.get("needs_review", [None] * row_count)]
        for name, table in tables.items()
    }
    named_reasons = [
        [text and f"{name}: {text}" for text in texts] if len(tables) > 1 else texts
        for name, texts in reasons.items()
    ]
    merged = _reduce_columns(named_reasons, lambda texts: "; ".join(map(str, texts)))
    return {"needs_review": merged} | {
        f"{name}_needs_review": texts for name, texts in reasons.items()
    }


def _reduce_columns(columns: Sequence[list[Any]], reduce: Callable[[list[Any]], Any]) -> list[Any]:
    """Apply `reduce` to the non-null values of each row. A row without any gives None."""
    return [
        None if cells.count(None) == len(cells) else reduce([c for c in cells if c is not None])
        for cells in zip(*columns, strict=True)
    ]


def _concatenate_texts(values: list[Any]) -> str | None:
    parts = (part for value in values if value for part in str(value).split("; "))
    return "; ".join(dict.fromkeys(parts)) or None


def _merge_shared_column(
    columns: Sequence[list[Any]], declared_count: int
) -> tuple[list[Any], bool]:
    """Return the common value of each row, and whether any row has conflicting values.

    The first `declared_count` of `columns` take precedence over the others.
    """
    if all(column == columns[0] for column in columns[1:]):
        return columns[0], False
    merged, has_conflict = [], False
    for cells in zip(*columns, strict=True):
        values = [cell for cell in cells if cell is not None]
        if not _are_values_equal(values):
            has_conflict = True
        values = [cell for cell in cells[:declared_count] if cell is not None] or values
        merged.append(values[-1] if values and _are_values_equal(values) else None)
    return merged, has_conflict


def _are_values_equal(values: Sequence[Any]) -> bool:
    if len(values) < 2:
        return True
    if all(isinstance(value, float) for value in values):
        return all(math.isclose(value, values[0], rel_tol=_RELATIVE_TOLERANCE) for value in values)
    return all(value == values[0] for value in values)
