"""CSV output with protection against spreadsheet formula injection."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

_FORMULA_PREFIX = re.compile(r"^(\s*[=+\-@]|[\t\r])")


def _escape_formula(value: Any) -> Any:
    """Prefix `value` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + value if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Prefix each string in `column` that starts like a formula with an apostrophe."""
    if "string" not in str(column.type):
        return column
    return pc.replace_substring_regex(column.cast(pa.string()), _FORMULA_PREFIX.pattern, r"'\1")


def to_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with formulas escaped in its cells and headings."""
    columns = (_format_cells(column) for _, column in table.items())
    return format_header(table.columns) + _format_rows(zip(*columns, strict=True))


def format_header(names: Iterable[Any]) -> str:
    """Return the CSV line of the column `names`, with formulas escaped."""
    return _format_rows([map(_escape_formula, names)])


def _format_rows(rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def _format_cells(column: pd.Series) -> list[Any]:
    """Return the cells of `column` for `csv.writer`, several times faster than pandas does."""
    is_present = column.notna().to_numpy()
    if not is_present.any():
        return [""] * len(column)
    values = column[is_present].tolist()
    if column.dtype.kind == "f":
        values = [f"{value:.12g}" for value in values]
    elif column.dtype.kind == "O":
        values = list(map(_escape_formula, values))
    if len(values) == len(column):
        return list(values)
    cells = np.full(len(column), "", object)
    cells[is_present] = np.fromiter(values, object, len(values))
    return list(cells.tolist())
