"""Core names, and alignment of a patient map with the cores. Ambiguous maps are rejected."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from wsi.types import Array

# The transforms from map orientation to scan orientation. Rotations are clockwise.
ORIENTATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": lambda cells: cells,
    "rotate90": lambda cells: np.rot90(cells, -1),
    "rotate180": lambda cells: np.rot90(cells, 2),
    "rotate270": np.rot90,
    "flip-horizontal": np.fliplr,
    "flip-vertical": np.flipud,
    "transpose": np.transpose,
    "anti-transpose": lambda cells: np.rot90(cells, 2).T,
}
_SYNONYMS = {
    **dict.fromkeys(["0", "none", "asis", "normal", "same"], "identity"),
    **{f"{verb}{turn}": f"rotate{turn}" for verb in ("", "rot") for turn in (90, 180, 270)},
    **{re.sub(r"\W", "", name): name for name in ORIENTATIONS},
    **dict.fromkeys(["mirror", "fliplr"], "flip-horizontal"),
    "flipud": "flip-vertical",
}
# A fragment at a blank position may be debris, so it costs less than an intact core.
_INTACT_COVERAGE, _FRAGMENT_COST = 0.5, 0.2
# The unit of cost is one intact core on a blank. A map is rejected at the greater of this cost and
# this fraction of its blanks.
_REJECTION_COST, _REJECTION_FRACTION = 2, 0.25
# Any alternative must cost about one core more than a fit below this cost, and otherwise two.
_CLEAN_COST, _CLEAN_MARGIN, _MARGIN = 0.5, 0.95, 1.95
# With enough cores, a color is an outlier beyond a multiple of the median distance plus a density.
_MIN_COLOR_SAMPLES, _OUTLIER_MULTIPLE, _OUTLIER_DENSITY = 8, 5, 0.05


def parse_orientation(text: str) -> str | None:
    """Return the key of `ORIENTATIONS` for which `text` is a synonym, or None."""
    # Normalization removes the sign, which would turn -90 into the opposite rotation.
    if text.startswith("-"):
        return None
    return _SYNONYMS.get(re.sub(r"[\W_]", "", text.casefold()))


def parse_column_letters(letters: str) -> int:
    """Convert spreadsheet column `letters` to a number: A is 1, and AA is 27."""
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number


def format_core_name(row: int, col: int) -> str:
    """Return a core's name: B7 for `row` 2 and `col` 7, or R0C-2 for an index below 1."""
    if row < 1 or col < 1:
        return f"R{row}C{col}"
    high, low = divmod(row - 1, 26)
    first = chr(ord("A") + high - 1) if high else ""
    return f"{first}{chr(ord('A') + low)}{col}"


def parse_core_name(name: str) -> tuple[int, int] | None:
    """Return the (row, column) of a `name` such as B7, R2C7, or QuPath's B-7, 7-B and 2-7."""
    if column_first := re.fullmatch(r"(\d+)-([A-Z]{1,2})", name, re.I):
        return parse_column_letters(column_first[2]), int(column_first[1])
    numbers = re.fullmatch(r"R(-?\d+)C(-?\d+)", name, re.I) or re.fullmatch(r"(\d+)-(\d+)", name)
    if numbers:
        return int(numbers[1]), int(numbers[2])
    mixed = re.fullmatch(r"([A-Z]{1,2})[-_ ]?(\d+)", name, re.I)
    return (parse_column_letters(mixed[1]), int(mixed[2])) if mixed else None


@dataclass(frozen=True)
class Assignment:
    """The map entry of each core, or None with the `problem` that prevents an assignment."""

    entries: list[str] | None
    orientation: str | None = None
    problem: str | None = None


class _Fit(NamedTuple):
    cost: float
    orientation: str
    entries: tuple[str, ...]


def parse_control_words(values: Iterable[str]) -> set[str]:
    """Return the case-folded words of `values`, each of which may list several with commas."""
    return {word.strip().casefold() for value in values for word in value.split(",")}


def is_control(entry: str, controls: Collection[str]) -> bool:
    """Return whether the map `entry`, such as ``Liver 2``, contains a word in `controls`."""
    words = re.findall(r"[^\W\d_]+", entry.casefold())
    return any(word in controls for word in words)


def assign_patients(
    cores: pd.DataFrame, cells: Array, orientation: str | None, controls: Collection[str]
) -> Assignment:
    """Align the map `cells` with `cores`, minimizing the tissue on blank map positions.

    `orientation` restricts the alignment to one key of `ORIENTATIONS`; None permits all.
    """
    fits = sorted(_generate_fits(cores, cells, controls))
    candidates = [fit for fit in fits if orientation in (None, fit.orientation)]
    if not candidates:
        return Assignment(None, problem=_describe_size_mismatch(cores, cells, orientation))
    best = candidates[0]
    blank_count = int((_trim_blanks(cells) == "").sum())
    has_better_fit = best.cost >= 1 and best.cost > fits[0].cost + _CLEAN_COST
    if has_better_fit or best.cost >= max(_REJECTION_COST, _REJECTION_FRACTION * blank_count):
        problem = f"in orientation {best.orientation}, the map has blanks where the slide has cores"
        return Assignment(None, problem=problem)
    if alternatives := _find_alternative_fits(best, candidates, ~cores["missing"].to_numpy()):
        orientations = ", ".join(dict.fromkeys(fit.orientation for fit in (best, *alternatives)))
        problem = (
            f"the map's orientation is ambiguous: several fit ({orientations}); "
            "select one with --tma-orientation"
        )
        return Assignment(None, problem=problem)
    return Assignment(list(best.entries), best.orientation)


def _describe_size_mismatch(cores: pd.DataFrame, cells: Array, orientation: str | None) -> str:
    main = cores[~cores["missing"] & ~cores["detached"]]
    rows, columns = np.ptp(main[["row", "col"]].to_numpy(), axis=0) + 1
    height, width = _trim_blanks(cells).shape
    suffix = f" in orientation {orientation}" if orientation else ""
    return (
        f"the map of {height} x {width}{suffix} does not match the slide's {rows} x {columns} cores"
    )


def _find_alternative_fits(best: _Fit, fits: list[_Fit], present: Array) -> list[_Fit]:
    """Return the `fits` that cost about as much as `best` and change a present core's entry."""
    limit = best.cost + (_CLEAN_MARGIN if best.cost < _CLEAN_COST else _MARGIN)
    similar_fits = [fit for fit in fits if fit.cost < limit]
    return [fit for fit in similar_fits if (np.array(fit.entries) != best.entries)[present].any()]


def _trim_blanks(cells: Array) -> Array:
    """Return `cells` without its outer blank rows and columns."""
    rows, columns = np.nonzero(cells != "")
    return cells[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]


def _list_line_numberings(lines: Array, used: Array) -> list[Array]:
    """Return `lines` renumbered from 0, with and without empty lines; -1 marks an excluded line."""
    occupied = np.unique(lines[used])
    spaced = np.where((lines >= occupied[0]) & (lines <= occupied[-1]), lines - occupied[0], -1)
    return [spaced, np.where(np.isin(lines, occupied), np.searchsorted(occupied, lines), -1)]


def _generate_fits(cores: pd.DataFrame, cells: Array, controls: Collection[str]) -> Iterator[_Fit]:
    """Yield each alignment of the map `cells` whose shape matches `cores`, with its cost."""
    present, detached = ~cores["missing"].to_numpy(), cores["detached"].to_numpy()
    weight = np.where(cores["coverage"] >= _INTACT_COVERAGE, 1, _FRAGMENT_COST) * present
    is_outlier = _find_color_outliers(cores)
    # The map may include or omit the detached cores.
    numberings = [
        (used, rows, columns)
        for used in (present, present & ~detached)
        if used.any()
        for rows in _list_line_numberings(cores["row"].to_numpy(), used)
        for columns in _list_line_numberings(cores["col"].to_numpy(), used)
    ]
    for name, transform in ORIENTATIONS.items():
        for variant, (used, rows, columns) in product(
            _list_map_variants(transform(cells)), numberings
        ):
            if variant.shape == (rows.max() + 1, columns.max() + 1):
                entries = np.where((rows >= 0) & (columns >= 0), variant[rows, columns], "")
                cost = weight[used & (entries == "")].sum()
                cost += _compute_marker_cost(entries, present, is_outlier, controls)
                yield _Fit(float(cost), name, tuple(entries))


def _list_map_variants(cells: Array) -> list[Array]:
    """Return the map `cells` unchanged, and without its blank rows, blank columns, or both."""
    cells = _trim_blanks(cells)
    rows, columns = (cells != "").any(1), (cells != "").any(0)
    return [cells, cells[rows], cells[:, columns], cells[np.ix_(rows, columns)]]


def _find_color_outliers(cores: pd.DataFrame) -> Array:
    """Return which `cores` are color outliers, as marker tissue often is."""
    is_outlier = np.zeros(len(cores), np.bool_)
    is_intact = (cores["coverage"] >= _INTACT_COVERAGE).to_numpy()
    if "colour" in cores and is_intact.sum() >= _MIN_COLOR_SAMPLES:
        colors = np.stack(list(cores["colour"][is_intact]))
        distance = np.linalg.norm(colors - np.median(colors, 0), axis=1)
        is_outlier[is_intact] = (
            distance > _OUTLIER_MULTIPLE * np.median(distance) + _OUTLIER_DENSITY
        )
    return is_outlier


def _compute_marker_cost(
    entries: Array, present: Array, is_outlier: Array, controls: Collection[str]
) -> float:
    """Return -1 if two or more controls, and at most one other core, are the color outliers."""
    markers = present & np.array([is_control(entry, controls) for entry in entries])
    are_all_outliers = markers.sum() >= 2 and is_outlier[markers].all()
    return -1.0 if are_all_outliers and is_outlier[~markers].sum() <= 1 else 0.0
