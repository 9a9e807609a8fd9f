"""Reader of TMA maps, which assign a patient to each core position as a grid or a list."""

import re
from collections.abc import Collection
from itertools import groupby
from typing import NamedTuple

import numpy as np

from wsi.errors import UsageError
from wsi.io import tables
from wsi.tma.layout import parse_column_letters, parse_core_name
from wsi.types import Array

POSITION_COLUMNS = {
    "row": ("row",),
    "col": ("col", "column"),
    "core": ("core", "position", "core_id", "spot", "core_name", "tma_core"),
}
_COLUMNS = {
    **POSITION_COLUMNS,
    "patient": (
        "patient",
        "patient_id",
        "patientid",
        "case",
        "case_id",
        "unique_id",
        "sample",
        "sample_id",
        "id",
    ),
    "type": ("type", "core_type", "control"),
}
# QuPath's measurement export has the core in "Name". If row and col exist, "Name" is metadata.
_CORE_NAME_COLUMNS = {**_COLUMNS, "core": (*POSITION_COLUMNS["core"], "name")}
# Columns that identify a QuPath export, and its columns that are not patient metadata.
_QUPATH_INDICATOR_COLUMNS = ("missing", "missing_core", "present", "object_id", "roi", "x")
_QUPATH_COLUMN = re.compile(
    r"x|y|width|height|missing(_core)?|present|image|name|class(ification)?|parent|roi|tma_core"
    r"|object_(id|type)|(centroid|num)_.*|(area|perimeter)_(.m|px).*"
)
_EMPTY_POSITION_VALUES = ("blank", "empty", "x", "gap", "missing")
_MAX_GRID_SIZE = 200


class TmaMap(NamedTuple):
    """The patient at each grid position, and the patients' metadata."""

    cells: Array
    """A (row, column) array of patient ids, with "" at positions without a core."""
    patient_metadata: dict[str, list[dict[str, str]]]
    """For a map in list form, the metadata columns of each row, by patient."""


def read_tma_map(url: str, sheet: str | None, controls: Collection[str]) -> TmaMap:
    """Read a grid of patient ids, or a list of cores. `controls` are the control core types."""
    grid = tables.read_grid(url, sheet)
    rows = _read_list_rows(url, grid)
    if not rows:
        for (row_index, column_index), cell in np.ndenumerate(np.array(grid, object, ndmin=2)):
            location = f"{url}, line {row_index + 1}: column {column_index + 1}"
            tables.check_error_value(cell, location)
            grid[row_index][column_index] = tables.normalize_identifier(cell, location)
    cells = _build_cells_from_list(rows, controls) if rows else _strip_grid_headings(grid)
    is_empty_position = np.vectorize(
        lambda cell: tables.is_blank(cell) or cell.casefold() in _EMPTY_POSITION_VALUES, [np.bool_]
    )
    cells[is_empty_position(cells)] = ""
    if not (cells != "").any() or max(cells.shape) > _MAX_GRID_SIZE:
        raise UsageError(f"{url}: a TMA map needs 1 to {_MAX_GRID_SIZE} rows and columns")
    details: dict[str, list[dict[str, str]]] = {}
    for row in rows:
        if patient := row.get_text("patient"):
            details.setdefault(patient, []).append(_drop_qupath_columns(row.metadata))
    return TmaMap(cells, details)


def _read_list_rows(url: str, grid: tables.Grid) -> list[tables.Row]:
    """Return the rows of `grid` if the map is in list form, or [] if it is in grid form."""
    if tables.find_header(grid, _COLUMNS["row"], _COLUMNS["col"]) is not None:
        return tables.read_rows(url, _COLUMNS, ["row", "col", "patient"], grid)
    # A list from QuPath that lacks patients must be rejected, not read as a grid.
    indicators = [*_COLUMNS["patient"], *_QUPATH_INDICATOR_COLUMNS, "image"]
    indicators = [name for name in indicators if name not in _EMPTY_POSITION_VALUES]
    if tables.find_header(grid, _CORE_NAME_COLUMNS["core"], indicators) is not None:
        return tables.read_rows(url, _CORE_NAME_COLUMNS, ["core", "patient"], grid)
    return []


def _drop_qupath_columns(metadata: dict[str, str]) -> dict[str, str]:
    """Drop QuPath's own columns from `metadata`. In other lists, Height is patient metadata."""
    if set(map(tables.normalize_heading, metadata)).isdisjoint(_QUPATH_INDICATOR_COLUMNS):
        return metadata
    return {
        name: value
        for name, value in metadata.items()
        if not _QUPATH_COLUMN.fullmatch(tables.normalize_heading(name))
    }


def parse_core_position(row: tables.Row) -> tuple[int, int]:
    """Return (row, column) from the row and col cells, or from a core name such as B7."""
    if row.get_text("row") and row.get_text("col"):
        row_index, column_index = (_parse_index(row.require_text(axis)) for axis in ("row", "col"))
        position = None if row_index is None or column_index is None else (row_index, column_index)
    else:
        position = parse_core_name(row.get_text("core") or "")
    if position is None or max(map(abs, position)) > _MAX_GRID_SIZE:
        raise row.create_error(
            "the core position is invalid; expected row and col, or a core name such as B7"
        )
    return position


def _parse_index(text: str) -> int | None:
    if number := re.fullmatch(r"(?:row|col|column|r|c)? ?(-?\d+)(?:[.,]0*)?", text, re.I):
        return int(number[1])
    return parse_column_letters(text) if re.fullmatch("[A-Za-z]{1,2}", text) else None


def _build_cells_from_list(rows: list[tables.Row], controls: Collection[str]) -> Array:
    patient_by_position: dict[tuple[int, int], str] = {}
    for row in rows:
        core_type = (row.get_text("type") or "").casefold()
        is_control = core_type in (*controls, "yes", "true")
        patient = "control" if is_control else row.values["patient"]
        if patient_by_position.setdefault(parse_core_position(row), patient) != patient:
            raise row.create_error(
                f"this position is already assigned to "
                f"{patient_by_position[parse_core_position(row)]!r}; "
                "a map must list the cores of one array only"
            )
    positions = np.array(list(patient_by_position))
    cells = np.full(np.ptp(positions, axis=0) + 1, "", object)
    cells[*(positions - positions.min(0)).T] = list(patient_by_position.values())
    return cells


def _are_headings(cells: Array) -> bool:
    """Return whether `cells` are consecutive headings (1, 2, 3 or A, B, C), in either order."""
    indices = [_parse_index(cell) for cell in cells if cell]
    if not indices or None in indices or any(re.match(r"0\d", cell) for cell in cells):
        return False
    steps = set(np.diff(np.array(indices)).tolist())
    return min(np.array(indices)) in (0, 1) and (steps <= {1} or steps <= {-1})


def _are_axis_headings(*axes: Array) -> bool:
    """Return whether the cells of both `axes` are headings."""
    # A merged heading repeats. So do patient ids, but not as letters on exactly one axis.
    if sum("".join(axis).isalpha() for axis in axes) == 1:
        axes = tuple(np.array([cell for cell, _ in groupby(axis)], object) for axis in axes)
    return all(map(_are_headings, axes))


def _strip_grid_headings(grid: tables.Grid) -> Array:
    """Return the cells of `grid` without title rows, column headings and row headings."""
    cells = np.array(grid, object).reshape(len(grid), -1 if grid and grid[0] else 0)
    is_filled = cells != ""
    for top in range(min(len(cells) - 1, 20)):
        for left in range(min(cells.shape[1] - 1, 5)):
            if is_filled[top, left + 1] and _are_axis_headings(
                cells[top, left + 1 :], cells[top + 1 :, left]
            ):
                return cells[top + 1 :, left + 1 :]
    while len(cells) > 1 and _is_title(cells[0], cells[1:]):
        cells = cells[1:]
    if len(cells) > 1 and _are_letter_headings(cells[0]):
        return cells[1:]
    if cells.shape[1] > 1 and _are_letter_headings(cells[:, 0]):
        return cells[:, 1:]
    return cells


def _are_letter_headings(cells: Array) -> bool:
    """Return whether `cells` are letter headings. Numbers on only one axis may be patient ids."""
    return _are_headings(cells) and not any(map(str.isdecimal, cells))


def _is_title(row: Array, rows_below: Array) -> bool:
    """Return whether `row` is empty, or is one multi-word cell longer than the ids below it."""
    texts = [cell for cell in row if cell]
    max_id_length = max(map(len, rows_below[1:].ravel()), default=0)
    return not texts or (len(texts) == 1 and " " in texts[0] and len(texts[0]) > max_id_length)
