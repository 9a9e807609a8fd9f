"""Aggregation by patient of the columns that a user's `reduce` returns."""

from collections.abc import Sequence
from typing import Any, Literal

from wsi.declarations import Pool, Row, highest, ratio_over, total
from wsi.study.columns import (
    LOCATION_COLUMNS,
    NEEDS_REVIEW_COLUMNS,
    REVIEWED_COLUMNS,
    SHARED_COLUMN_NAMES,
)

type PoolName = Literal["sum", "mean", "min", "max"]

RESERVED_COLUMNS = {*SHARED_COLUMN_NAMES, *REVIEWED_COLUMNS, *LOCATION_COLUMNS}
"""The columns of a result row that are never the user's."""
POOL_FUNCTIONS: dict[str, Pool] = {
    "sum": total,
    "mean": ratio_over("tissue_mm2"),
    "min": lambda rows, name: min(row[name] for row in rows),
    "max": highest,
}


def get_user_columns(row: Row) -> list[str]:
    """Return the names of the user's columns in `row`, a result row of `map_tiles`."""
    return [
        name for name in row if name not in RESERVED_COLUMNS and name not in NEEDS_REVIEW_COLUMNS
    ]


def aggregate_user_rows(rows: Sequence[Row], recipe: Row) -> Row:
    """Aggregate one patient's `rows`, with the functions that `recipe` names under "pool"."""
    names = dict.fromkeys(name for row in rows for name in get_user_columns(row))
    pool_names = recipe.get("pool", {})
    values = {name: _aggregate_column(rows, name, pool_names.get(name)) for name in names}
    return {"tissue_mm2": total(rows, "tissue_mm2")} | values if values else {}


def _aggregate_column(rows: Sequence[Row], name: str, pool_name: str | None) -> Any:
    """Aggregate the numbers in column `name`. Any other value is kept if all `rows` agree on it."""
    # NaN is the only value that differs from itself.
    rows = [row for row in rows if row.get(name) is not None and row[name] == row[name]]
    values = [row[name] for row in rows]
    value_types = set(map(type, values))
    if len(values) > 1 and value_types <= ({int, float, bool} if pool_name else {int, float}):
        return POOL_FUNCTIONS[pool_name or ("mean" if float in value_types else "sum")](rows, name)
    return values[0] if values and all(value == values[0] for value in values) else None
