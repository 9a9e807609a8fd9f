"""Reader of CSV, TSV and xlsx tables. Cells are strings until a `Row` method parses them."""

import codecs
import csv
import io
import re
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from xml.etree.ElementTree import fromstring

import pandas as pd

from wsi import limits, storage
from wsi.errors import UsageError

SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".xlsm", ".qptma")
type Grid = list[list[str]]

_MISSING_VALUES = {"", "na", "n/a", "nan", "null", "none", "-", "\u2013", "\u2014"}
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
# Excel translates its error values in CSV (#REF!, #BEZUG!, #N/A, #NV); LibreOffice adds Err:502.
_ERROR_VALUE = re.compile(
    r"#[¡¿]?[^\W\d][\w/]*[!?]|#[^\W\d]/[^\W\d]|#NV|#GETTING_DATA|#{3,}|Err:\d{3}", re.IGNORECASE
)
# Replaces an xlsx formula that has no stored result. It matches `_ERROR_VALUE`.
_UNCALCULATED_FORMULA = "#NOT_CALCULATED!"
# Excel saves a long number to CSV as 1.23457E+11, which makes different ids equal.
_ROUNDED_ID = re.compile(r"\d([.,]\d+)?E\+\d\d")
# Rows are grouped by these columns. Paths are not normalized, since file systems compare bytes.
_IDENTIFIER_COLUMNS = ("patient", "group", "laboratory", "class")
_DELIMITER_DIRECTIVE = re.compile(r'"?sep=([^\r\n]?)', re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """A data row: requested columns in `values` by canonical name, the rest in `metadata`."""

    location: str
    values: dict[str, str]
    metadata: dict[str, str]
    decimal_separators: frozenset[str] = frozenset()
    """The separators that at least one number in the table uses unambiguously for decimals."""

    def get_text(self, column: str) -> str | None:
        """Return the cell in `column`, or None if it is absent or blank."""
        value = self.values.get(column, "")
        return None if is_blank(value) else value

    def require_text(self, column: str) -> str:
        """Return the cell in `column`. Raise `UsageError` if it is absent or blank."""
        if (value := self.get_text(column)) is None:
            raise self.create_error(f"{column} is empty")
        return value

    def parse_number(self, column: str) -> float | None:
        """Parse the cell in `column`, which has a decimal point or comma. Blank gives None."""
        if (value := self.get_text(column)) is None:
            return None
        if not _NUMBER.fullmatch(value):
            raise self.create_error(f"{column} is {value!r}; write a plain number such as 0.25")
        return float(value.replace(",", "."))

    def parse_pixels(self, column: str) -> float | None:
        """Parse a pixel count in `column`, rejecting an ambiguous value such as 1,200."""
        ambiguous_match = _AMBIGUOUS_NUMBER.fullmatch(value := self.get_text(column) or "")
        if ambiguous_match and ambiguous_match[1] not in self.decimal_separators:
            raise self.create_error(
                f"{column} is {value!r}, which is ambiguous; remove thousands separators, "
                "or use a number of decimals other than three"
            )
        return self.parse_number(column)

    def create_error(self, reason: str) -> UsageError:
        """Return a `UsageError` with `reason`, prefixed by the file and line of this row."""
        return UsageError(f"{self.location}: {reason}")


def is_blank(cell: str) -> bool:
    """Return whether `cell` is empty or a missing-value marker such as NA."""
    return cell.casefold() in _MISSING_VALUES


def check_error_value(cell: str, location: str) -> None:
    """Raise `UsageError` if `cell` is a spreadsheet error value. `location` starts the message."""
    if _ERROR_VALUE.fullmatch(cell):
        raise UsageError(
            f"{location} is the spreadsheet error {cell}; correct or recalculate the formula, "
            "or clear the cell"
        )


def normalize_identifier(cell: str, location: str) -> str:
    """Return `cell` with composed accents and single spaces. `location` starts an error message."""
    if _ROUNDED_ID.fullmatch(cell):
        raise UsageError(
            f"{location} is {cell}, an id that a spreadsheet has rounded; "
            "format the column as text and enter the ids again"
        )
    return " ".join(unicodedata.normalize("NFC", cell).split())


def read_grid(
    url: str, sheet: str | None = None, has_header: Callable[[Grid], bool] = bool
) -> Grid:
    """Read all cells of `url`, trimmed, in rows of equal length. Row i is spreadsheet row i + 1.

    In a workbook, read `sheet`, or else the only visible sheet that satisfies `has_header`.
    """
    try:
        content = storage.read_file(url, limits.TABLE_BYTES)
        is_workbook = content.startswith(b"PK\3\4")
        rows = (
            _parse_workbook(content, sheet, has_header)
            if is_workbook
            else _parse_delimited(content)
        )
        grid = [[cell.strip(" \t\r\n\xa0\u200b\ufeff") for cell in row] for row in rows]
        if grid and _DELIMITER_DIRECTIVE.fullmatch("".join(grid[0])):
            grid[0] = []
        width = max(map(len, grid), default=0)
        _check_cell_count(width * len(grid))
    except Exception as error:
        raise UsageError(f"{url}: {storage.describe_error(error)}") from None
    return [row + [""] * (width - len(row)) for row in grid]


def convert_to_grid(table: pd.DataFrame) -> Grid:
    """Return the headings and the cells of `table`, including a named index, as trimmed text."""
    # `convert_dtypes` restores the integer ids that a missing value has made floats.
    table = table.reset_index(drop=not any(table.index.names)).convert_dtypes().astype(object)
    cells = [
        ["" if pd.isna(value) else str(value).strip() for value in row] for row in table.to_numpy()
    ]
    return [list(map(str, table.columns)), *cells]


def _check_cell_count(cell_count: int) -> None:
    if cell_count > limits.TABLE_CELLS:
        raise ValueError(f"the table exceeds the limit of {limits.TABLE_CELLS:,} cells")


def _decode_text(content: bytes) -> str:
    """Decode `content` as UTF-16, UTF-8 or Windows-1252, the encodings that Excel writes."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("windows-1252", "replace")


class _Record(NamedTuple):
    """One CSV row, with the physical lines that it was parsed from."""

    line_number: int
    lines: list[str]
    cells: list[str]


def _parse_delimited(content: bytes) -> Grid:
    text = _decode_text(content)
    if "\0" in text:
        raise ValueError("the file is not a text table; save it as CSV (UTF-8) or xlsx")
    _check_cell_count(sum(map(content.count, b",;\t\n")))
    # With the extra line, a quote that is unclosed on the last line also spans several lines.
    lines = [*io.StringIO(text, newline=""), ""]
    directive = _DELIMITER_DIRECTIVE.match(text)
    candidates = (directive[1] if directive else "") + "\t;,"
    records_by_delimiter = {
        delimiter: list(_parse_records(lines, delimiter))
        for delimiter in dict.fromkeys(candidates)
        if delimiter in text or delimiter == ","
    }
    # The delimiter splits the most lines. A decimal comma never splits the header.
    delimiter, records = max(
        records_by_delimiter.items(), key=lambda item: _count_split_lines(item[1])
    )
    column_count = max(len(record.cells) for record in records)
    for record in records:
        if _has_unclosed_quote(record, delimiter, column_count):
            raise ValueError(
                f'line {record.line_number} has a quote (") that is not closed in its cell; '
                "close or remove it, or remove the line breaks within the cell"
            )
    return [record.cells for record in records[:-1]]


def _parse_records(lines: list[str], delimiter: str) -> Iterator[_Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != " ")
    start = 0
    try:
        for cells in reader:
            yield _Record(start + 1, lines[start : reader.line_num], cells)
            start = reader.line_num
    except csv.Error:
        # The cell exceeds csv.field_size_limit(), as an unclosed quote does in a long file.
        yield _Record(start + 1, lines[start:], ["", ""])


def _count_split_lines(records: list[_Record]) -> int:
    """Count the non-blank lines of the `records` that have more than one cell."""
    lines = (line for record in records if len(record.cells) > 1 for line in record.lines)
    return sum(bool(line.strip(" \r\n")) for line in lines)


def _has_unclosed_quote(record: _Record, delimiter: str, column_count: int) -> bool:
    """Return whether a quoted cell of `record` extends over later cells or rows."""
    first_line, *continuation_lines = record.lines
    if not continuation_lines and first_line.count('"') % 2 == 0:
        return False
    try:
        list(csv.reader(record.lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    # Two stray quotes, such as ditto marks, form a valid cell whose lines are complete rows.
    cell_counts = {line.count(delimiter) + 1 for line in continuation_lines if line.strip()}
    return cell_counts == {column_count} and first_line.count(delimiter) + 1 >= column_count


def _parse_workbook(content: bytes, sheet: str | None, has_header: Callable[[Grid], bool]) -> Grid:
    import openpyxl

    if sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(content)).infolist()) > 2**28:
        raise ValueError("the decompressed size exceeds the limit of 256 MB")
    workbook = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    worksheets = [
        worksheet
        for worksheet in workbook.worksheets
        if (
            worksheet.title.casefold() == sheet.casefold()
            if sheet
            else worksheet.sheet_state == "visible"
        )
    ]
    grid_by_title = {
        worksheet.title: grid
        for worksheet in worksheets
        if any(map(any, grid := _read_worksheet(worksheet)))
    }
    grid_by_title = {
        title: grid for title, grid in grid_by_title.items() if has_header(grid)
    } or grid_by_title
    if len(grid_by_title) != 1:
        names = ", ".join(workbook.sheetnames)
        problem = (
            f"the sheet {sheet!r} is absent or empty" if sheet else "expected one non-empty sheet"
        )
        raise ValueError(f"{problem} (sheets: {names}); for a TMA map, select one with tma_sheet")
    return grid_by_title.popitem()[1]


def _read_worksheet(worksheet: Any) -> Grid:
    worksheet.reset_dimensions()
    grid: Grid = []
    width = 1
    for row in worksheet.iter_rows():
        width = max(width, len(row))
        _check_cell_count(width * len(grid))
        grid.append([_format_cell(cell.value, cell.number_format or "") for cell in row])
    _resolve_valueless_cells(grid, worksheet)
    return grid


def _resolve_valueless_cells(grid: Grid, worksheet: Any) -> None:
    """Fill the merged cells and uncalculated formulas of `grid`, which openpyxl reads as empty."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    # A read-only worksheet exposes neither, and a writable one allocates every merged cell.
    with worksheet._get_source() as source:
        content = source.read()
    if not re.search(rb"[<:](f|mergeCell)[ >]", content):
        return
    root = fromstring(content)
    for cell in root.iterfind(".//{*}c[{*}f][@r]"):
        if not cell.findtext("{*}v") and cell.get("t", "n") == "n":
            row, column = coordinate_to_tuple(cell.attrib["r"])
            grid[row - 1][column - 1] = _UNCALCULATED_FORMULA
    width = max(map(len, grid), default=0)
    for cells in grid:
        cells += [""] * (width - len(cells))
    for merged_range in root.iterfind(".//{*}mergeCell"):
        left, top, right, bottom = range_boundaries(merged_range.attrib["ref"])
        if top > len(grid) or left > width:
            continue
        value, right = grid[top - 1][left - 1], min(right, width)
        # A title or a footnote must remain one cell.
        is_alone = right > left and sum(map(bool, grid[top - 1])) == 1
        if not (is_alone and (" " in value or not any(map(any, grid[: top - 1])))):
            for cells in grid[top - 1 : bottom]:
                cells[left - 1 : right] = [value] * (right - left + 1)


def _format_cell(value: object, number_format: str) -> str:
    """Convert `value` to text, with the leading zeros that `number_format` specifies."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value == int(value):
        return str(int(value)).zfill(len(number_format) if set(number_format) == {"0"} else 0)
    return "" if value is None else str(value).removesuffix(" 00:00:00")


def normalize_heading(heading: str) -> str:
    """Convert `heading` to snake case without its unit: ``Area (mm2)`` becomes ``area``."""
    return re.sub(r"[\W_]+", "_", re.sub(r"\(.*\)|\[.*\]", "", heading).casefold()).strip("_")


def find_header(grid: Grid, *alias_groups: Sequence[str]) -> int | None:
    """Return the index of the fullest row that has a name from each of `alias_groups`."""
    candidate_indices = [
        i
        for i, row in enumerate(grid[:50])
        if all(set(names) & set(map(normalize_heading, row)) for names in alias_groups)
    ]
    return max(candidate_indices, key=lambda i: sum(map(bool, grid[i])), default=None)


def _infer_decimal_separators(cells: Iterable[str]) -> frozenset[str]:
    unambiguous_numbers = (
        cell for cell in cells if _NUMBER.fullmatch(cell) and not _AMBIGUOUS_NUMBER.fullmatch(cell)
    )
    return frozenset("".join(unambiguous_numbers)) & {".", ","}


def _is_comment_or_total(cells: list[str]) -> bool:
    """Return whether `cells` are a comment line or a spreadsheet's totals row."""
    is_comment = cells[0].startswith("# ") and not any(cells[1:])
    return is_comment or normalize_heading(cells[0]) in ("total", "grand_total")


def read_rows(
    url: str,
    columns: Mapping[str, Sequence[str]],
    required_columns: Sequence[str],
    grid: Grid | None = None,
) -> list[Row]:
    """Read the data rows of `url`, or of `grid` if it is given.

    `columns` maps each canonical column name to its aliases, in order of preference.
    """
    alias_groups = [columns[name] for name in required_columns]
    grid = grid or read_grid(url, None, lambda sheet: find_header(sheet, *alias_groups) is not None)
    header_index = find_header(grid, *alias_groups)
    if header_index is None:
        absent_groups = [aliases for aliases in alias_groups if find_header(grid, aliases) is None]
        expected = ", and one named ".join(
            " or ".join(aliases[:3]) for aliases in absent_groups or alias_groups
        )
        raise UsageError(f"{url}: found no header row with a column named {expected}")
    header, body = grid[header_index], grid[header_index + 1 :]
    column_indices = _find_column_indices(header, columns, url)
    last_index = max(i for i, heading in enumerate(header) if heading)
    separators = _infer_decimal_separators(
        cells[i] for cells in body for i in column_indices.values()
    )
    rows = []
    for line_number, cells in enumerate(body, header_index + 2):
        if not any(cells) or cells == header or _is_comment_or_total(cells):
            continue
        row_location = f"{url}, line {line_number}"
        values = {name: cells[i] for name, i in column_indices.items()}
        for name, i in column_indices.items():
            cell_location = f"{row_location}: {header[i]}"
            check_error_value(cells[i], cell_location)
            if name in _IDENTIFIER_COLUMNS:
                values[name] = normalize_identifier(cells[i], cell_location)
        metadata = {
            heading: "" if _ERROR_VALUE.fullmatch(cells[i]) else cells[i]
            for i, heading in enumerate(header)
            if heading and i not in column_indices.values()
        }
        rows.append(Row(row_location, values, metadata, separators))
        if any(cells[last_index + 1 :]):
            raise rows[-1].create_error(
                "more cells than headings; quote values that contain the delimiter"
            )
    if not rows:
        raise UsageError(f"{url}: there are no rows under the header")
    return rows


def _find_column_indices(
    header: list[str], columns: Mapping[str, Sequence[str]], url: str
) -> dict[str, int]:
    """Return the index in `header` of each of `columns` that is present. Reject duplicates."""
    keys = [normalize_heading(heading) or heading for heading in header]
    duplicates = {heading for heading in header if heading and header.count(heading) > 1}
    duplicates |= {key for aliases in columns.values() for key in aliases if keys.count(key) > 1}
    if duplicates:
        raise UsageError(f"{url}: the column {min(duplicates)!r} appears twice; rename one")
    return {
        name: keys.index(present_aliases[0])
        for name, aliases in columns.items()
        if (present_aliases := [alias for alias in aliases if alias in keys])
    }
