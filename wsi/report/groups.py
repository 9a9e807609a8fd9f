"""Plots of the main measures, grouped by a column of the manifest or the TMA map."""

import logging
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import pandas as pd

from wsi import storage
from wsi.declarations import Analysis
from wsi.io.annotations import class_names
from wsi.report import charts, html, quality

# A numeric column with more distinct values than this is plotted on a continuous axis.
_MAX_NUMERIC_GROUPS = 8
_MAX_GROUPS = 40
_log = logging.getLogger("wsi")


def render_group_plots(
    tables: Mapping[str, pd.DataFrame], analyses: Iterable[Analysis], groupings: Sequence[str]
) -> dict[str, str]:
    """Return SVG text by file name, for each charted measure and each column in `groupings`."""
    svg_by_file_name: dict[str, str] = {}
    outliers = quality.find_outliers(tables["summary"]) if groupings else {}
    for grouping in groupings:
        plot_by_measure = {
            measure: _render_measure_plot(tables, analysis, measure, grouping)
            for analysis in analyses
            for measure in analysis.charted
        } | {
            measure: _render_quality_plot(tables["summary"], measure, grouping, outliers)
            for measure in quality.PLOTTED_COLUMNS
        }
        grouping_plots = {
            f"{measure}-by-{_make_file_slug(grouping, groupings)}.svg": plot
            for measure, plot in plot_by_measure.items()
            if plot
        }
        if not grouping_plots:
            _log.warning(
                "nothing is plotted by %r: no result table has that column with at most %d groups",
                grouping,
                _MAX_GROUPS,
            )
        svg_by_file_name |= grouping_plots
    return svg_by_file_name


def _make_file_slug(grouping: str, groupings: Sequence[str]) -> str:
    """Return `grouping` as part of a file name, with a hash if it collides within `groupings`."""
    slugs = {name: re.sub(r"\W+", "_", name)[:60] for name in groupings}
    slug = slugs.pop(grouping)
    has_collision = slug.casefold() in map(str.casefold, slugs.values())
    return f"{slug}_{storage.compute_digest(grouping)[:4]}" if has_collision else slug


def _iterate_candidate_tables(
    tables: Mapping[str, pd.DataFrame], analysis: Analysis, measure: str, grouping: str
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the unit and rows of each table that has `measure` and `grouping`, best first.

    Patients come first, because the slides and cores of one patient are not independent.
    """
    specimen_table = analysis.cohort_table[0] if analysis.cohort_table else "regions"
    units = ("patients", "patient"), (specimen_table, "core or region"), ("summary", "slide")
    for table_name, unit in units:
        table = tables[table_name]
        column = find_group_column(table, grouping)
        if column is None or measure not in table:
            continue
        if table_name == "patients" and _varies_within_patients(
            tables["summary"], tables[specimen_table], column=column
        ):
            continue
        is_pooled = table_name == "patients"
        rows = table if is_pooled else select_reliable_rows(tables, table_name, analysis.name)
        if len(rows := rows.dropna(subset=[measure, column])):
            yield unit, rows.assign(group=rows[column].astype(str))


def find_group_column(table: pd.DataFrame, grouping: str) -> str | None:
    """Return the column of `table` that holds the user's column `grouping`, ignoring case."""
    keys = (f"meta_{grouping}".casefold(), grouping.casefold())
    return next((name for key in keys for name in table if name.casefold() == key), None)


def select_reliable_rows(
    tables: Mapping[str, pd.DataFrame], name: str, analysis: str | None
) -> pd.DataFrame:
    """Return the table `name` without duplicates, controls and rows that `analysis` flagged."""
    rows, duplicates = tables[name], tables["summary"].dropna(subset="duplicate_of")["slide"]
    is_reliable = ~rows["slide"].isin(duplicates) & (rows["status"] != "control")
    if analysis and (reasons := rows.get(f"{analysis}_needs_review")) is not None:
        is_reliable &= reasons.isna()
    return rows[is_reliable]


def _varies_within_patients(*tables: pd.DataFrame, column: str) -> bool:
    """Return whether any patient has several values in `column`, as for a time point."""
    return any(
        (table.groupby("patient")[column].nunique() > 1).any()
        for table in tables
        if column in table
    )


def _render_measure_plot(
    tables: Mapping[str, pd.DataFrame], analysis: Analysis, measure: str, grouping: str
) -> str | None:
    unit, rows = next(_iterate_candidate_tables(tables, analysis, measure, grouping), ("", None))
    return None if rows is None else _render_plot(rows, unit, measure, grouping)


def _render_quality_plot(
    summary: pd.DataFrame, measure: str, grouping: str, outliers: Mapping[str, Container[str]]
) -> str | None:
    """Plot the quality column `measure` of all slides, including those that need review."""
    if (column := find_group_column(summary, grouping)) is None:
        return None
    rows = summary[["slide", measure]].assign(group=summary[column]).dropna()
    marked = {slide for slide, columns in outliers.items() if measure in columns}
    rows = rows.astype({"group": str})
    return _render_plot(rows, "slide", measure, grouping, marked) if len(rows) else None


def _render_plot(
    rows: pd.DataFrame, unit: str, measure: str, grouping: str, outliers: Container[str] = ()
) -> str | None:
    """Return an SVG plot of `measure` by the column "group"; None with too many groups."""
    keys = [key for key in ("slide", "core", "region", "patient") if key in rows]
    names = [" ".join(filter(None, row)) for row in rows[keys].fillna("").to_numpy().tolist()]
    values, y_label = rows[measure].astype(float), html.format_label(measure)
    x_label = f"{grouping} (a dot is a {unit})"
    numbers = pd.to_numeric(rows["group"].str.replace(",", "."), errors="coerce")
    regions = list(rows["region"].fillna("whole")) if "region" in rows else []
    spellings = class_names.find_common_spellings(regions)
    has_several_classes = len(set(spellings.values())) > 1
    is_continuous = numbers.abs().lt(1e15).all() and numbers.nunique() > _MAX_NUMERIC_GROUPS
    if is_continuous and not has_several_classes:
        dots = list(zip(numbers, values, names, strict=True))
        return charts.render_scatter_plot(x_label, y_label, dots, outliers=outliers)
    labels = list(rows["group"])
    if has_several_classes:
        pairs = zip(labels, regions, strict=True)
        labels = [f"{group}, {spellings[region]}" for group, region in pairs]
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for _, group, name, value in sorted(zip(numbers.fillna(0), labels, names, values, strict=True)):
        groups[group][name] = value
    if len(groups) > _MAX_GROUPS:
        return None
    return charts.render_group_plot(y_label, x_label, groups, outliers)
