"""Update the page of a corrected or flagged result, and delete its stale exports."""

import json
from contextlib import suppress
from functools import partial

from wsi import storage
from wsi.results.dependency_overlay import has_inherited_flag
from wsi.results.reader import Results
from wsi.study import commit
from wsi.study.output_directory import OutputDirectory
from wsi.study.records import Document, Record
from wsi.study.store import get_document_name


class _RenderedResults(Document):
    digests: dict[str, str]
    """The digest of each corrected result when its files were last updated, by record name."""


def update_corrected_files(results: Results, written_digests: dict[str, str]) -> dict[str, str]:
    """Update the files of each corrected result that has changed, and return the new digests.

    On a retry, pass the returned value as `written_digests`. It overrides the stored digests,
    because the previous call may have overwritten a newer page of a concurrent process.
    """
    slide_names = {row.get("slide") for row in results.review.correction_rows}
    candidates = [
        r for r in results.records if r.status == "done" and (r.uses or r.slide in slide_names)
    ]
    if not candidates:
        return {}
    document = results.store.load_document(_RenderedResults, "written", "corrected")
    previous_digests = (document.digests if document else {}) | written_digests
    records = [
        r
        for r in candidates
        if r.slide in slide_names
        or has_inherited_flag(r)
        or get_document_name(r) in previous_digests
    ]
    current_digests = {
        get_document_name(record): _compute_result_digest(record) for record in records
    }
    stale_records = [
        r
        for r in records
        if previous_digests.get(get_document_name(r)) != current_digests[get_document_name(r)]
    ]
    if stale_records:
        storage.map_concurrently(partial(_update_result_files, results), stale_records)
        results.store.write_document(
            "written", "corrected", _RenderedResults(digests=current_digests)
        )
    return current_digests


def _compute_result_digest(record: Record) -> str:
    page = record.files.get(f"{record.analysis}.html")
    fields = record.finished, page and page.stamp, record.measures, record.tables
    return storage.compute_digest(json.dumps(fields))


def _update_result_files(results: Results, record: Record) -> None:
    from wsi.report.slide import update_result_sections

    store, analysis = results.store, results.analyses.get(record.analysis)
    tables = analysis.tables if analysis else {}
    stale_tables = [f"{name}.parquet" for name, table in tables.items() if table.repeats_rows]
    commit.remove_exports(store, record.slide, stale_tables)
    if (file := record.files.get(f"{record.analysis}.html")) is None:
        return
    directory = OutputDirectory.from_slide(store, record.slide, recorded_files=[file])
    with (
        storage.create_staging_directory(store.url) as staging_directory,
        suppress(FileNotFoundError),
    ):
        old_page = storage.read_file(store.get_file_url(record.slide, file.path))
        new_page = update_result_sections(old_page.decode(errors="replace"), analysis, record)
        if new_page.encode() != old_page:
            storage.write_file(f"{staging_directory}/{record.analysis}.html", new_page)
            directory.publish_files(staging_directory.iterdir())
