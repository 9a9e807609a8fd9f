"""The report page of one slide and one analysis."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from wsi.declarations import Analysis
from wsi.models import Card
from wsi.report import PAGE_FILE_TEMPLATES, figures, html
from wsi.report.figures import Figure
from wsi.study.records import Record
from wsi.types import Array

_IDENTITY_COLUMNS = ("core", "region", "patient", "status", "needs_review")
# User text is escaped, so it cannot contain these marker comments.
_SECTION_PATTERN = re.compile(r"<!--(verdict|figures)-->.*?<!--/\1-->", re.S)


@dataclass(frozen=True)
class Page:
    """The content of a slide's report page, apart from its measures."""

    overviews: Sequence[Figure]
    methods: str
    """Plain text for quotation in a publication."""
    fields: Sequence[Figure] = ()
    card: Card | None = None
    """The card of a model whose limits the page must state."""
    cells: Array | None = None
    """The cells of the TMA map."""
    close_ups: Sequence[Figure] = ()
    """One figure per TMA core."""
    charts: Sequence[str] = ()
    """SVG text from `wsi.report.charts`."""


def render_page_files(analysis: Analysis, record: Record, page: Page) -> dict[str, bytes]:
    """Return the content of the HTML page and of the thumbnail, by file name."""
    layers = (layer for figure in (*page.overviews, *page.fields) for layer in figure.layers)
    text = html.render_template(
        "slide.html",
        record=record,
        page=page,
        sections=_render_sections(analysis, record),
        layers={layer.name: layer.color for layer in layers if layer.path},
        cells=None if page.cells is None else page.cells.tolist(),
    )
    names = (name.format(analysis.name) for name in PAGE_FILE_TEMPLATES)
    contents = text.encode(errors="replace"), figures.encode_thumbnail(page.overviews[0])
    return dict(zip(names, contents, strict=True))


def update_result_sections(page: str, analysis: Analysis | None, record: Record) -> str:
    """Return the HTML `page` with its result sections rendered from `record`; keep its images."""
    sections = _render_sections(analysis, record)
    if not _SECTION_PATTERN.search(page):
        # A format 1 page has no section markers, so the new sections are inserted at its top.
        title = "</h1>\n" + "".join(sections.values()) + "\n<h2>Before review</h2>"
        return page.replace("</h1>", title, 1)
    return _SECTION_PATTERN.sub(lambda match: sections[match[1]], page)


def _render_sections(analysis: Analysis | None, record: Record) -> dict[str, str]:
    """Return the HTML of each section that corrections change, by section name."""
    measures = {name: value for name, value in record.measures.items() if value is not None}
    rows, headline = record.rows, html.get_headline_columns([analysis] if analysis else [])
    measure_columns = (analysis.row_columns if analysis else ()) or headline
    model_columns = [f"model_{name}" for name in measure_columns]
    candidate_columns = [
        *_IDENTITY_COLUMNS,
        *measure_columns,
        *model_columns,
        "corrections",
        "reviewed_by",
    ]
    text = html.render_template(
        "findings.html",
        record=record,
        headline={name: measures[name] for name in (*headline, *model_columns) if name in measures},
        measures=measures | record.quality,
        rows=rows,
        row_columns=[
            name for name in candidate_columns if any(row.get(name) is not None for row in rows)
        ],
    )
    return {match[1]: match[0] for match in _SECTION_PATTERN.finditer(text)}
