"""Execution of the pending slides of a run on a cluster, and recording of their failures."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from wsi import storage
from wsi.errors import FunctionError, RunStopped, SlideError, WsiError
from wsi.pipeline import fingerprint
from wsi.pipeline.job import Job
from wsi.pipeline.options import RunOptions
from wsi.pipeline.workload import PendingSlide, StudyWorkload
from wsi.study import commit
from wsi.study.state import Study
from wsi.study.store import Store, get_document_name

# Below these limits, threads are faster than processes because of the process startup time.
_MAX_THREADED_BYTES = 32 * 2**20
_MAX_THREADED_PIXELS = 3e9
_MAX_THREADED_SLIDES = 64
# These apply if only the pages of finished results are missing.
_MAX_THREADED_PAGES, _MAX_THREADED_PAGE_MM2 = 1000, 200
# A lossless image is no more work than a JPEG of it.
_JPEG_BYTES_PER_PIXEL = 0.3
_log = logging.getLogger("wsi")


def is_store_reachable(store: Store, error: BaseException) -> bool:
    """Return False if `error` may be an outage of a remote `store`; a retry would time out."""
    return storage.is_local(store.url) or not isinstance(error, RunStopped)


def run_slides(
    job: Job, store: Store, pending_slides: list[PendingSlide], options: RunOptions
) -> None:
    """Run `job` on `pending_slides`, and record failures and interruptions in `store`."""
    from wsi.engine import execution

    function_errors: list[WsiError] = []

    def record_failure(item: PendingSlide, error: WsiError) -> None:
        if isinstance(error, FunctionError):
            error = FunctionError(
                fingerprint.restore_source_lines(str(error), job.user_code.values())
            )
            function_errors.append(error)
        if not store.has_slide(item.name):
            return
        if item.record.status == "done":
            _log.warning("%s; its finished results are kept", error)
            return
        error_code = error.code if isinstance(error, SlideError) else None
        store.save_record(
            item.record.with_changes(status="failed", error=str(error), error_code=error_code)
        )
        suffix = "; its earlier results stay on disk" if item.record.replaces else ""
        _log.error("%s%s", str(error).partition("\n")[0], suffix)

    is_local = not (options.client or options.scheduler)
    cluster = execution.ClusterOptions(
        options.client,
        options.scheduler,
        options.workers,
        use_threads=is_local and not job.user_code and _is_small_input(pending_slides),
        has_remote_inputs=not all(storage.is_local(item.entry.url) for item in pending_slides),
    )
    try:
        execution.run_workload(
            StudyWorkload(job, store, report=not options.no_report),
            pending_slides,
            cluster,
            record_failure,
        )
    except BaseException as error:
        if is_store_reachable(store, error):
            with suppress(WsiError):
                storage.map_concurrently(partial(_record_interruption, store), pending_slides)
                _erase_forgotten_slides(store, pending_slides)
        raise
    _erase_forgotten_slides(store, pending_slides)
    if function_errors:
        raise function_errors[0]


def _erase_forgotten_slides(store: Store, pending_slides: Sequence[PendingSlide]) -> None:
    """Remove what tasks wrote for slides that `wsi forget` removed during the run."""
    registered = store.get_document_versions("slides")
    if names := [item.name for item in pending_slides if item.name.casefold() not in registered]:
        study = Study.load(store)
        for name in names:
            _log.warning("%s was removed by wsi forget during the run", name)
            commit.remove_slide(study, name)


def _record_interruption(store: Store, item: PendingSlide) -> None:
    """Mark the running attempt of `item` as interrupted, unless another run has requeued it."""
    attempt = store.load_record(get_document_name(item.record), "attempts")
    if attempt and attempt.status == "running" and attempt.queued == item.record.queued:
        store.save_record(attempt.with_changes(status="waiting", interrupted=True))


def _is_small_input(pending_slides: Sequence[PendingSlide]) -> bool:
    """Return whether `pending_slides` are small enough to process with threads."""
    records = [item.record for item in pending_slides]
    if len(records) <= _MAX_THREADED_PAGES and all(record.status == "done" for record in records):
        tissue_mm2 = sum(record.measures.get("tissue_mm2") or 0 for record in records)
        if tissue_mm2 < _MAX_THREADED_PAGE_MM2:
            return True
    if len(pending_slides) > _MAX_THREADED_SLIDES:
        return False
    byte_count = pixel_count = 0.0
    for item_bytes, item_pixels in map(_measure_input, pending_slides):
        byte_count, pixel_count = byte_count + item_bytes, pixel_count + item_pixels
        if byte_count >= _MAX_THREADED_BYTES or pixel_count >= _MAX_THREADED_PIXELS:
            return False
    return True


def _measure_input(item: PendingSlide) -> tuple[float, float]:
    """Return the compressed bytes and the pixels of `item`, or infinity for a large slide."""
    from wsi.slides.readers import formats

    url = item.entry.url
    # A slide that cannot be opened is reported when its task runs.
    with suppress(Exception):
        file_info = storage.get_file_info(url)
        if (
            file_info["size"] >= _MAX_THREADED_BYTES
            or file_info["type"] != "file"
            or formats.list_companions(url)
        ):
            return math.inf, math.inf
        slide = item.entry.open_slide()
        pixel_count = slide.width * slide.height
        return min(file_info["size"], pixel_count * _JPEG_BYTES_PER_PIXEL), pixel_count
    return 0, 0
