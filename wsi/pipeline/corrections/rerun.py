"""Rerun stale results with their stored parameters, models and input files.

A result is stale if it predates its corrections, or if a result that it uses has changed.
"""

from collections import defaultdict
from collections.abc import Collection
from pkgutil import resolve_name

from wsi import storage
from wsi.errors import SlideError, UsageError, WsiError
from wsi.io.cohort import SlideInput
from wsi.pipeline import data_files
from wsi.pipeline.job import Job
from wsi.pipeline.options import RunOptions
from wsi.pipeline.resume import ResumePlanner
from wsi.pipeline.slide_execution import run_slides
from wsi.results.reader import Results
from wsi.study import dependencies, input_copies, migration, slide_registry
from wsi.study.records import Record

_INPUT_FILE_ROLES = ("roi", "tma_map", "cores")


def rerun_corrected_slides(results: Results, options: RunOptions) -> list[str]:
    """Recompute each stale result, and then the results that this makes stale.

    Return an error message for each slide or analysis that cannot be rerun.
    """
    error_messages: list[str] = []
    visited_keys: set[object] = set()
    while pending := [r for r in results.review.stale_records if _get_key(r) not in visited_keys]:
        records = _select_independent_records(pending) or pending
        visited_keys.update(map(_get_key, records))
        records_by_method = defaultdict(list)
        for record in records:
            records_by_method[record.analysis, record.method_key].append(record)
        for method_records in records_by_method.values():
            error_messages += _rerun_records(results, method_records, options)
        results = Results(migration.load_study(results.store, results.study.collections))
    return list(dict.fromkeys(error_messages))


def _get_key(record: Record) -> object:
    return record.slide, record.analysis, record.finished


def _select_independent_records(records: list[Record]) -> list[Record]:
    """Return those `records` that use no file of another one."""
    files = {(r.slide, name): r for r in records for name in r.files}
    return [
        record
        for record in records
        if all(
            files.get(dependencies.parse_key(record.slide, key), record) is record
            for key in record.uses
        )
    ]


def _rerun_records(results: Results, records: list[Record], options: RunOptions) -> list[str]:
    """Recompute `records`, which have the same recipe, and return the error messages."""
    try:
        job = _rebuild_job(results, records)
    except UsageError as error:
        return [f"{records[0].analysis}: {error}; rerun the analysis to apply the corrections"]
    entries, error_messages = [], []
    for record in records:
        try:
            if record.revision != job.analysis.revision:
                raise _create_version_error(record)
            entries.append(build_slide_input(results, record))
        except WsiError as error:
            error_messages.append(f"{record.slide} cannot be measured again: {error}")
    options = options.model_copy(update={"no_report": not any(r.has_page for r in records)})
    entries = job.attach_sources(results.study, entries)
    # These results stay stale, so that a later call measures them when their sources are usable.
    error_messages += [
        f"{e.name} cannot be measured again: {e.source_problem}"
        for e in entries
        if e.source_problem
    ]
    entries = [entry for entry in entries if not entry.source_problem]
    if pending_slides := ResumePlanner(results.study, job, options).queue_pending_slides(entries):
        run_slides(job, results.store, pending_slides, options)
    return error_messages


def _rebuild_job(results: Results, records: list[Record]) -> Job:
    """Return the job that produced `records`, which must have the same recipe."""
    analysis, recipe = results.analyses.get(records[0].analysis), records[0].recipe
    if analysis is None:
        raise UsageError("the analysis is user code that the study does not store")
    parameters = analysis.parameters.from_recipe(recipe)
    custom_models = input_copies.get_model_urls(results.store, records[0])
    options = analysis.options.parse({"model": custom_models} if custom_models else {})
    job: Job = resolve_name(analysis.job)(analysis, options, parameters)
    data_files.update_recipe(job, results.store, recipe, overwrite=False)
    if job.recipe != recipe:
        raise UsageError("the result was computed with user code or by another version of wsi")
    return job


def build_slide_input(results: Results, record: Record) -> SlideInput:
    """Return the entry that reproduces `record`, using the stored copies of its input files."""
    slide, inputs = results[record.slide], record.inputs
    slide_record, files = slide.slide_record, input_copies.get_input_urls(results.store, record)
    if not _has_input_copies(inputs.keys(), files):
        raise _create_version_error(record)
    url = slide.find_source_url()
    if slide_registry.has_changed(url, slide_record):
        raise SlideError(f"{url} has changed; run {record.analysis} again")
    return SlideInput(
        url,
        name=slide_record.name,
        mpp=slide_record.mpp,
        scene=slide_record.scene,
        tma_sheet=inputs.get("tma_sheet"),
        tma_orientation=inputs.get("tma_orientation"),
        roi=files.get("roi"),
        roi_source=inputs.get("roi_source"),
        tma_map=files.get("tma_map"),
        cores=files.get("cores"),
        default_mpp=inputs.get("mpp"),
    )


def _create_version_error(record: Record) -> SlideError:
    return SlideError(
        f"this version of wsi cannot reproduce the result; run {record.analysis} again"
    )


def _has_input_copies(input_names: Collection[str], copies: dict[str, str]) -> bool:
    return all(
        role in copies and storage.path_exists(copies[role])
        for role in _INPUT_FILE_ROLES
        if role in input_names
    )
