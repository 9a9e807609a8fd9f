"""The cohort report with its thumbnails and slide pages as one file, without any file paths."""

import base64
import re
from collections.abc import Iterator, Sequence
from itertools import batched
from typing import NamedTuple

from wsi import storage
from wsi.report import THUMBNAIL_FILE_NAME, cohort, groups, slide
from wsi.results.reader import Results
from wsi.study.records import Record

MAX_EMBEDDED_BYTES = 15_000_000
"""The size limit of the thumbnails and pages together, which keeps the file fit for email."""
_MAX_THUMBNAIL_FRACTION = 1 / 3
_READ_BATCH_SIZE = 16

_PAGE_BODY = re.compile(r"<h1>.*(?=<footer>)", re.S)
_TEXT_NODE = re.compile(r"(?<=>)[^<>]*[/\\][^<>]*(?=<)")
# The start of a URL or an absolute path, then its directories. A directory name may contain spaces,
# but not at its end or after a file extension.
_DIRECTORY = re.compile(
    r"(?:\b[a-z][\w+.:-]*://+|\b[a-z]:[/\\]|(?<![\w/\\.)%²-])[/\\]+(?=\S))"
    r"(?:(?:(?!\.\w+[:,;]? )[^/\\\n])*(?<! )[/\\]+)*",
    re.IGNORECASE,
)
_URL_QUERY = re.compile(r"(://\S*?)\?\S+")


class _StoredFile(NamedTuple):
    record: Record
    name: str


def render_standalone_report(results: Results, groupings: Sequence[str]) -> str:
    """Return the HTML of a report that refers to no other file.

    Thumbnails and pages are embedded in the order of the slides' priority, up to the size limit.
    """
    slide_names = cohort.rank_slides(results.tables["summary"])
    records = [record for name in slide_names for record in results.slides[name].records]
    thumbnail_files = {
        record.slide: _StoredFile(record, THUMBNAIL_FILE_NAME)
        for record in records
        if THUMBNAIL_FILE_NAME in record.files
    }
    thumbnail_limit = int(_MAX_THUMBNAIL_FRACTION * MAX_EMBEDDED_BYTES)
    thumbnails = {
        record.slide: f"data:image/jpeg;base64,{base64.b64encode(content).decode()}"
        for record, content in _read_files(results, [*thumbnail_files.values()], thumbnail_limit)
    }
    page_files = [
        _StoredFile(record, name)
        for record in records
        if (name := f"{record.analysis}.html") in record.files
    ]
    page_limit = MAX_EMBEDDED_BYTES - sum(map(len, thumbnails.values()))
    pages: dict[str, str] = {}
    page_links: dict[str, dict[str, str]] = {}
    for record, content in _read_files(results, page_files, page_limit):
        if body := _extract_body(content, results, record):
            pages[page_id := f"page-{len(pages)}"] = body
            page_links.setdefault(record.slide, {})[record.analysis] = f"#{page_id}"
    plots = groups.render_group_plots(results.tables, results.analyses.values(), groupings)
    page = cohort.render_cohort_page(
        "standalone.html",
        results.review,
        results.tables,
        cohort.SlideLinks(thumbnails, page_links),
        groupings,
        plots=plots,
        pages=pages,
        page_count=len(page_files),
    )
    return _remove_paths_from_body(page)


def _read_files(
    results: Results, files: Sequence[_StoredFile], max_bytes: int
) -> Iterator[tuple[Record, bytes]]:
    """Yield the record and content of the leading `files` that total at most `max_bytes`.

    Files that no longer exist are skipped, as are those that exceed `max_bytes` on their own.
    """

    def read_content(file: _StoredFile) -> bytes | None:
        url = results.store.get_file_url(file.record.slide, file.record.files[file.name].path)
        try:
            return storage.read_file(url)
        except FileNotFoundError:
            return None

    total_bytes = 0
    for batch in batched(files, _READ_BATCH_SIZE, strict=False):
        for file, content in zip(batch, storage.map_concurrently(read_content, batch), strict=True):
            if content and len(content) <= max_bytes:
                total_bytes += len(content)
                if total_bytes > max_bytes:
                    return
                yield file.record, content


def _extract_body(content: bytes, results: Results, record: Record) -> str | None:
    """Return the stored page `content` from its title to its footer, with the current results."""
    analysis = results.analyses.get(record.analysis)
    page = slide.update_result_sections(content.decode(errors="replace"), analysis, record)
    match = _PAGE_BODY.search(page)
    return match[0] if match else None


def _remove_paths_from_body(page: str) -> str:
    start, end = page.index("<body>"), page.rindex("<footer>")
    body = _TEXT_NODE.sub(lambda text: remove_directories(text[0]), page[start:end])
    return page[:start] + body + page[end:]


def remove_directories(text: str) -> str:
    """Return `text` with each URL and absolute path reduced to its file name."""
    return _DIRECTORY.sub("", _URL_QUERY.sub(r"\1", text))
