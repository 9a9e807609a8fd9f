"""Replacement and removal of a slide's results.

Existing results are deleted only after their replacements are complete.
"""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from wsi import storage
from wsi.study import recipes
from wsi.study.output_directory import OutputDirectory, list_staged_paths
from wsi.study.records import Record
from wsi.study.shared_exports import remove_shared_exports
from wsi.study.state import Study
from wsi.study.store import Store, get_document_name

_log = logging.getLogger("wsi")


def commit_result(
    store: Store, record: Record, staging_directory: Path, inputs: Collection[str]
) -> None:
    """Publish the files in `staging_directory`, add them to `record.files`, and store `record`.

    The files at the URLs in `inputs` are never replaced.
    """
    recipes.check_recipe_unchanged(store, record)
    with storage.convert_storage_errors(store.url):
        existing_names = storage.list_names(f"{store.url}/{record.slide}") - {
            staging_directory.name
        }
    may_have_results = bool(existing_names or record.replaces)
    previous_records = store.load_finished_records(record.slide) if may_have_results else []
    recorded_files = [file for previous in previous_records for file in previous.files.values()]
    directory = OutputDirectory.from_slide(
        store, record.slide, recorded_files=recorded_files, inputs=inputs
    )
    published_files = directory.publish_files(list_staged_paths(staging_directory), existing_names)
    # Exports of replaced results are deleted, because they would appear to be current.
    previous_files = {
        name: file for previous in previous_records for name, file in previous.files.items()
    }
    other_analysis_names = {
        n
        for previous in previous_records
        if previous.analysis != record.analysis
        for n in previous.files
    }
    files = record.files | published_files
    obsolete_names = previous_files.keys() - files.keys() - other_analysis_names
    changed_names = {
        name
        for name in published_files
        if name not in previous_files or previous_files[name].digest != published_files[name].digest
    }
    remove_exports(store, record.slide, obsolete_names | changed_names if previous_records else ())
    directory.remove_files(previous_files[name].path for name in obsolete_names)
    store.save_record(record.with_changes(files=files, replaces=None))
    store.remove_document("attempts", get_document_name(record))
    if record.n_parts > 1 or previous_records:
        store.remove_parts(record)


def remove_exports(store: Store, slide: str, result_names: Iterable[str]) -> None:
    """Delete the unedited exports of `slide` that were derived from the files `result_names`."""
    stems = {
        name.partition(".")[0] for name in result_names if name.endswith((".parquet", ".zarr"))
    }
    if stems:
        # The SpatialData export contains all tables of the slide.
        stems.add("spatialdata")
        exports = OutputDirectory.from_exports(store, slide)
        for path in exports.remove_files(
            n for n in exports.list_entries() if n.partition(".")[0] in stems
        ):
            _log.warning(
                "%s: export/%s is outdated, but was not deleted because it was edited", slide, path
            )
        for url in remove_shared_exports(store, slide, stems):
            _log.warning("%s is outdated, but was not deleted because it was edited", url)


def remove_slide(study: Study, slide: str) -> list[str]:
    """Unregister `slide` and delete its generated files, except for its corrections.

    Return the URLs of the files that remain because the user created or edited them.
    """
    store = study.store
    if slide in study.registry:
        store.save_slide_record(study.registry[slide].with_changes(listings=[]))
    keys = [(slide, analysis) for analysis in study.recipes]
    records = [study.finished_records[key] for key in keys if key in study.finished_records]
    recorded_files = [file for record in records for file in record.files.values()]
    remaining_urls = remove_shared_exports(store, slide)
    for directory in (
        OutputDirectory.from_exports(store, slide),
        OutputDirectory.from_slide(store, slide, recorded_files=recorded_files),
    ):
        storage.remove_stale_files(directory.url)
        remaining_paths = directory.remove_files(
            name for name in directory.list_entries() if name != "export"
        )
        remaining_urls += [f"{directory.url}/{path}" for path in remaining_paths]
        if not directory.list_entries():
            storage.remove_path(directory.url)
        storage.remove_path(directory.marker_directory)
    for collection in ("parts", "given"):
        storage.remove_path(store.get_state_url(collection, slide))
    _remove_stored_image(study, slide)
    for key in keys:
        store.remove_document("attempts", ".".join(key))
        store.remove_document("records", ".".join(key))
    store.remove_document("slides", slide.casefold())
    return remaining_urls


def _remove_stored_image(study: Study, slide: str) -> None:
    """Delete the stored copy of `slide` if it was passed as an in-memory image."""
    slide_record = study.registry.get(slide)
    _, separator, relative_path = (slide_record.place.source if slide_record else "").rpartition(
        "/.wsi/inputs/"
    )
    if separator:
        storage.remove_path(study.store.get_state_url("inputs", relative_path))
