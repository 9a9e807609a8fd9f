"""The cohort report, and the summary table for notebooks."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple
from urllib.parse import quote

import numpy as np
import pandas as pd

from wsi.declarations import Analysis
from wsi.report import THUMBNAIL_FILE_NAME, charts, groups, html, methods, quality
from wsi.results.cohort import warnings
from wsi.study.corrections.overlay import CorrectionOverlay
from wsi.study.records import Record
from wsi.types import Json

MAX_LISTED_ROWS = 2000
"""The row limit of each table on the page. A browser stalls on many thousands of thumbnails."""
_RANKING_LENGTH = 10
_STATE_COLUMNS = (
    *("slide", "status", "error", "needs_review"),
    *("reviewed", "corrections", "duplicate_of"),
)
_PATIENT_COUNT_COLUMNS = (
    *("n_slides", "n_slides_failed", "n_cores", "n_cores_failed"),
    *("n_needs_review", "n_rejected"),
)
_CORRECTION_COLUMNS = ("slide", "core", "region", "correction", "state", "reason", "who", "when")


class SlideLinks(NamedTuple):
    """The URLs to which the table of slides refers, by slide name."""

    thumbnails: dict[str, str]
    pages: dict[str, dict[str, str]]
    """The inner keys are analysis names."""


def select_nonempty_columns(table: pd.DataFrame, names: Iterable[str]) -> list[str]:
    """Return the columns of `table` that are in `names` and have at least one value.

    ``tissue_mm2`` also selects the per-analysis columns that end in that name.
    """
    columns = [
        column
        for name in names
        for column in table
        if column == name or (name == "tissue_mm2" and column.endswith(name))
    ]
    return [column for column in dict.fromkeys(columns) if table[column].notna().any()]


def _select_patient_columns(
    patients: pd.DataFrame, headline: Sequence[str], analysis_names: Iterable[str]
) -> list[str]:
    """Return the columns of `patients` to display, omitting counts that are 0 in every row."""
    versions = [f"{analysis}_version" for analysis in analysis_names]
    names = select_nonempty_columns(
        patients, ("patient", "region", *versions, *_PATIENT_COUNT_COLUMNS, *headline)
    )
    return [name for name in names if name not in _PATIENT_COUNT_COLUMNS or patients[name].any()]


def _render_histograms(
    tables: Mapping[str, pd.DataFrame], analyses: Iterable[Analysis]
) -> Iterator[str]:
    """Yield an SVG histogram for each charted column that has more than two values."""
    charted_columns = [
        (name, analysis.cohort_table[0] if analysis.cohort_table else "summary", analysis.name)
        for analysis in analyses
        for name in analysis.charted
    ]
    select_rows = cache(partial(groups.select_reliable_rows, tables))
    slide_columns = [(name, "summary", None) for name in ("tissue_mm2", *quality.PLOTTED_COLUMNS)]
    for column, table_name, analysis_name in (*charted_columns, *slide_columns):
        if column not in tables[table_name]:
            continue
        values = select_rows(table_name, analysis_name)[column].dropna().to_numpy(np.float64)
        if len(values) > 2:
            count_label = "Slides" if table_name == "summary" else "Specimens"
            yield charts.render_histogram(html.format_label(column), count_label, values)


def _build_rankings(
    summary: pd.DataFrame, analyses: Iterable[Analysis]
) -> Iterator[tuple[str, str, list[Json]]]:
    """Yield the heading, column and top rows of each declared ranking that has positive values."""
    for column, heading in filter(None, (analysis.ranking for analysis in analyses)):
        if column in summary:
            rows = summary.loc[summary[column] > 0, ["slide", column]]
            if len(rows):
                yield heading, column, rows.nlargest(_RANKING_LENGTH, column).to_dict("records")


def rank_slides(summary: pd.DataFrame) -> list[str]:
    """Return the names of up to `MAX_LISTED_ROWS` slides, those that need attention first."""
    flags = [
        summary["status"] == "failed",
        summary["needs_review"].notna(),
        summary["slide"].isin(list(quality.find_outliers(summary))),
        summary["warnings"].notna(),
    ]
    priorities = np.select(flags, range(len(flags)), len(flags))
    return list(summary["slide"].iloc[np.argsort(priorities, kind="stable")[:MAX_LISTED_ROWS]])


def _build_relative_links(records: Iterable[Record], slide_names: Container[str]) -> SlideLinks:
    slide_links = SlideLinks({}, {})
    for record in records:
        for name, file in record.files.items() if record.slide in slide_names else ():
            url = quote(f"./{record.slide}/{file.path}")
            if name == THUMBNAIL_FILE_NAME:
                slide_links.thumbnails[record.slide] = url
            elif name.endswith(".html"):
                slide_links.pages.setdefault(record.slide, {})[name.removesuffix(".html")] = url
    return slide_links


def render_index_page(
    review: CorrectionOverlay,
    tables: Mapping[str, pd.DataFrame],
    links: Sequence[str],
    plots: Mapping[str, str],
    groupings: Sequence[str],
) -> str:
    """Return the HTML of the cohort report. `links` are the file names of the tables."""
    slide_links = _build_relative_links(review.records, set(rank_slides(tables["summary"])))
    return render_cohort_page(
        "index.html", review, tables, slide_links, groupings, plots=plots, links=sorted(links)
    )


def render_cohort_page(
    template: str,
    review: CorrectionOverlay,
    tables: Mapping[str, pd.DataFrame],
    slide_links: SlideLinks,
    groupings: Sequence[str],
    **values: object,
) -> str:
    """Render `template` with the cohort's results and `values`.

    `groupings` are the user's columns between whose groups the quality columns are compared.
    """
    summary, patients, analyses = tables["summary"], tables["patients"], review.analyses
    listed_rows = summary[summary["slide"].isin(rank_slides(summary))]
    group_columns = filter(None, (groups.find_group_column(summary, name) for name in groupings))
    headline = html.get_headline_columns(analyses.values())
    shared_warnings, slide_warnings = warnings.group_warnings(
        warnings.get_warnings_by_slide(review.records, analyses)
    )
    corrections = tables.get("corrections", pd.DataFrame())
    columns = select_nonempty_columns(
        summary, ("patient", "mpp", *headline, *quality.COMPARED_COLUMNS)
    )
    patient_columns = _select_patient_columns(patients, headline, analyses)
    return html.render_template(
        template,
        max_rows=MAX_LISTED_ROWS,
        row_counts={name: len(table) for name, table in tables.items()},
        rows=listed_rows[[*_STATE_COLUMNS, *columns]].to_dict("records"),
        columns=columns,
        slide_links=slide_links,
        rankings=list(_build_rankings(summary, analyses.values())),
        counts=summary["status"].value_counts().to_dict(),
        warning_count=int(summary["warnings"].notna().sum()),
        needs_review_count=review.needs_review_count,
        shared_warnings=shared_warnings,
        slide_warnings=slide_warnings,
        histograms=list(_render_histograms(tables, analyses.values())),
        outliers=quality.find_outliers(summary),
        batch_effects=list(quality.describe_batch_effects(summary, list(group_columns))),
        patients=patients[patient_columns].head(MAX_LISTED_ROWS).to_dict("records"),
        patient_columns=patient_columns,
        corrections=corrections.tail(MAX_LISTED_ROWS).to_dict("records"),
        correction_columns=select_nonempty_columns(corrections, (*_CORRECTION_COLUMNS, "note")),
        methods=methods.build_methods_paragraph(review),
        **values,
    )
