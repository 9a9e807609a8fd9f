"""Loading of studies in any format, and the migration of format 1 on disk.

A study in format 1 is converted in memory when it is read, and on disk before the first write.
"""

import csv
import io
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress

from wsi import storage
from wsi.errors import WsiError
from wsi.io import parquet
from wsi.io import tables as table_reader
from wsi.io.cohort import SlideInput
from wsi.study.document_migration import migrate_document
from wsi.study.output_directory import OutputDirectory
from wsi.study.records import FileLocation, ManifestRow, Record, SlideRecord
from wsi.study.state import Collections, Study
from wsi.study.store import Store, get_document_name
from wsi.types import Json

_KEY_COLUMNS = ("slide", "patient", "region", "core")


def load_study(
    store: Store,
    previous: Collections | None = None,
    is_excluded: Callable[[str], bool] | None = None,
) -> Study:
    """Load a study as `Study.load` does, and convert format 1 in memory."""
    study = Study.load(store, previous, is_excluded)
    if names := list(store.get_document_versions("names")):
        _load_format1_state(study, names)
    for key, record in study.finished_records.items():
        if not record.cores and "cores.parquet" in record.files:
            study.finished_records[key] = record.with_changes(cores=_read_cores(store, record))
    return study


def _read_cores(store: Store, record: Record) -> dict[str, Json]:
    """Return the field `cores`, which format 1 stored only in cores.parquet."""
    with suppress(OSError, ValueError):
        table = parquet.read_table(
            store.get_file_url(record.slide, record.files["cores.parquet"].path)
        )
        cores = table.set_index("core")[["x", "y", "diameter_px", "missing"]]
        return dict(cores.assign(needs_review=None).to_dict("index"))
    return {}


def _load_format1_state(study: Study, names: list[str]) -> None:
    store = study.store
    for claim in filter(
        None, storage.map_concurrently(lambda name: store.read_document("names", name), names)
    ):
        location = FileLocation(source=claim["source"], address=claim["address"])
        study.registry.setdefault(claim["name"], SlideRecord(name=claim["name"], place=location))
    documents = storage.map_concurrently(
        lambda name: store.read_document("records", name), store.get_document_versions("records")
    )
    legacy_documents = [
        document for document in documents if document and document["format_version"] == 1
    ]
    for document in sorted(legacy_documents, key=lambda document: document["queued"]):
        _add_format1_record(study, document)


def _add_format1_record(study: Study, document: Json) -> None:
    """Add the format 1 record `document` and its slide to `study`."""
    is_done = document["status"] == "done"
    files = {name: {"path": name} for name in document["files"] if is_done}
    record = Record.from_json(migrate_document(document, document["analysis"]) | {"files": files})
    key = record.slide, record.analysis
    study.finished_records.pop(key, None)
    study.attempts.pop(key, None)
    (study.finished_records if is_done else study.attempts)[key] = record
    fallback_slide = SlideRecord(
        name=record.slide, place=FileLocation(source=document["source"], address="")
    )
    slide = study.registry.get(record.slide, fallback_slide)
    # Format 1 stored the patient and metadata per analysis; the latest values take precedence.
    manifest_row = ManifestRow(
        patient=document["patient"] or slide.patient,
        metadata=slide.metadata | document["metadata"],
    )
    study.registry[record.slide] = slide.with_changes(listings=[manifest_row])


def find_removed_rows(
    study: Study, rows: Mapping[str, SlideInput], absent: Collection[SlideRecord]
) -> set[str]:
    """Return the names of those `absent` slides of format 1 whose manifest row was deleted.

    Format 1 did not store which manifest listed a slide. A slide is attributed to the manifest
    of `rows` if one call queued it together with one of them, with a patient or other columns,
    and no other table in the manifest's directory lists it.
    """
    records = [
        r for r in (*study.finished_records.values(), *study.attempts.values()) if not r.revision
    ]
    row_records = [record for record in records if record.slide in rows]
    candidates = {
        slide.name: storage.get_file_name(slide.place.source)
        for slide in absent
        if (slide.patient or slide.metadata) and not any(row.manifest for row in slide.listings)
    }
    names = {
        record.slide
        for record in records
        if record.slide in candidates and any(_is_same_call(record, r) for r in row_records)
    }
    if not names:
        return names
    manifests = {url for entry in rows.values() for url in entry.manifests}
    listed_files = set(_list_files_in_sibling_tables(manifests))
    return {name for name in names if candidates[name] not in listed_files}


def _is_same_call(first: Record, second: Record) -> bool:
    """Return whether one call queued both records, which it does before it starts either."""
    start_time = min(first.started or math.inf, second.started or math.inf)
    return first.analysis == second.analysis and max(first.queued, second.queued) < start_time


def _list_files_in_sibling_tables(manifests: Collection[str]) -> Iterator[str]:
    """Yield the file name in each cell of the other tables in the directories of `manifests`."""
    for directory in {url.rpartition("/")[0] for url in manifests if not storage.is_http(url)}:
        urls = {f"{directory}/{name}" for name in storage.list_directory(directory)}
        for url in urls.difference(manifests):
            with suppress(WsiError):
                is_table = url.lower().endswith(table_reader.SUFFIXES)
                for cells in table_reader.read_grid(url) if is_table else ():
                    yield from map(storage.get_file_name, cells)


def needs_migration(store: Store) -> bool:
    """Return whether `store` contains format 1 state that `migrate_study` must rewrite."""
    return bool(store.get_document_versions("names"))


def migrate_study(store: Store, render_cohort_files: Callable[[Study], Mapping[str, str]]) -> None:
    """Rewrite format 1 state in the current format. An interrupted migration can be repeated.

    `render_cohort_files` returns the text of a study's cohort files by file name.
    """
    if not needs_migration(store):
        return
    study = load_study(store)
    _mark_cohort_files(study, render_cohort_files(study))
    for analysis, recipe_record in study.recipes.items():
        store.write_document("recipes", analysis, recipe_record)
    # Do not overwrite slides that another shard has already migrated and then updated.
    storage.map_concurrently(
        lambda slide: store.save_slide_record(slide, overwrite=False), study.registry.values()
    )

    def rewrite_record(record: Record) -> None:
        document = store.read_document("records", get_document_name(record)) or {}
        if document.get("format_version") == 1:
            _mark_result_files(store, record, document["files"])
            store.save_record(record)
            if record.status != "done":
                store.remove_document("records", get_document_name(record))

    storage.map_concurrently(
        rewrite_record, [*study.finished_records.values(), *study.attempts.values()]
    )
    storage.remove_path(store.get_state_url("names"))


def _mark_result_files(store: Store, record: Record, names: list[str]) -> None:
    """Mark the files `names` of `record` as generated, except for types that users edit.

    Format 1 stored no digests with which edits could be detected.
    """
    directory = OutputDirectory.from_slide(store, record.slide)
    exports = OutputDirectory.from_exports(store, record.slide)
    # An unfinished record lists files that it may not have written, such as a user's JPEG.
    ambiguous_suffixes = (".csv", ".geojson", *(() if record.status == "done" else (".jpg",)))
    for name in names:
        with suppress(KeyError, TypeError, ValueError, FileNotFoundError):
            if name.endswith(".parquet"):
                # Raises if another program rewrote the table, which drops the provenance.
                parquet.read_provenance(store.get_file_url(record.slide, name))
            if not name.endswith(ambiguous_suffixes):
                directory.mark_file(name)
    for name in exports.list_entries():
        if name.endswith((".gz", ".zarr")):
            exports.mark_file(name)


def _mark_cohort_files(study: Study, tables: Mapping[str, str]) -> None:
    """Back up the cohort files, and mark those that match the expected `tables` as generated."""
    directory = OutputDirectory.from_cohort(study.store)
    entries = directory.list_entries()
    for name in tables.keys() & entries.keys():
        content = storage.read_file(f"{directory.url}/{name}")
        storage.write_file(study.store.get_state_url("set-aside", f"format-1-{name}"), content)
        stored_text = content.decode(errors="replace")
        if name.endswith(".html") or _matches_expected_table(
            stored_text, tables[name], bool(study.attempts)
        ):
            directory.mark_file(name)


def _matches_expected_table(stored_text: str, expected_text: str, is_interrupted: bool) -> bool:
    """Return whether each cell of the CSV `stored_text` matches `expected_text`.

    If `is_interrupted`, the stored table is older than the records, so only slide rows with an
    unchanged status are compared.
    """
    expected_rows = {
        tuple(map(row.get, _KEY_COLUMNS)): row for row in _parse_csv_rows(expected_text)
    }
    stored_rows = {tuple(map(row.get, _KEY_COLUMNS)): row for row in _parse_csv_rows(stored_text)}
    if (
        not stored_text.endswith("\r\n")
        or stored_text.partition(",")[0] != expected_text.partition(",")[0]
    ):
        return False
    if not is_interrupted and len(stored_rows) != len(expected_rows):
        return False
    for key, row in stored_rows.items():
        if is_interrupted and (
            "slide" not in row or row["status"] != expected_rows.get(key, {}).get("status")
        ):
            continue
        for name, cell in row.items():
            # A column whose values differ between analyses now has the analysis name as prefix.
            cells = [
                v
                for n, v in expected_rows.get(key, {}).items()
                if n == name or n.endswith(f"_{name}")
            ]
            # The columns of analyses that were not run are now omitted.
            if name != "warnings" and cell not in (cells or [""]):
                return False
    return True


def _parse_csv_rows(text: str) -> Iterator[dict[str, str]]:
    return csv.DictReader(io.StringIO(text, newline=""))
