"""`wsi status`: report the progress of a study."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from wsi import storage
from wsi.engine.parts import get_part_url, list_finished_parts
from wsi.engine.progress import format_remaining_time
from wsi.errors import RunStopped
from wsi.pipeline import cohort_files
from wsi.results.reader import open_results
from wsi.study import migration
from wsi.study.records import Record
from wsi.study.state import Study
from wsi.study.store import Store
from wsi.types import Location

# A killed process records nothing, so a run that writes no part for this long counts as stalled.
_STALL_TIMEOUT_S = 120


@dataclass(frozen=True)
class Status:
    """The progress of each slide of a study, and the estimated remaining time."""

    slides: pd.DataFrame
    """One row per slide and analysis: `status`, `progress` (0 to 1), `error`, and `stopped`.

    `stopped` is true if the run was interrupted, or has written no part within the stall timeout.
    """
    time_left: str | None

    @property
    def counts(self) -> dict[str, int]:
        return {
            state: int((self.slides["status"] == state).sum())
            for state in ("done", "running", "waiting", "failed")
        }


def status(out: Location, *, storage_options: Mapping[str, Any] | None = None) -> Status:
    """Return the progress of a study, and update its cohort tables.

    Parameters
    ----------
    out : path or URL
        The output directory of the study.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    Status
        With `slides`, `counts` and `time_left`.

    Examples
    --------
    >>> _ = wsi.segment_nuclei("slides", "results")
    >>> wsi.status("results").counts["done"]
    1
    """
    with storage.use_storage_options(storage_options):
        study = _load_and_update(Store(storage.resolve_location(out)))
        started_records = [r for r in study.records if r.status == "running" or r.interrupted]
        part_progress = storage.map_concurrently(
            partial(_read_progress, study.store), started_records
        )
    progress_by_id = {id(item.record): item for item in part_progress}
    progress = [progress_by_id.get(id(r)) or _create_progress(r) for r in study.records]
    rows = [
        (r.slide, r.analysis, r.status, item.fraction, r.error, item.has_stopped)
        for r, item in zip(study.records, progress, strict=True)
    ]
    slides_without_records = sorted(
        study.slides.keys() - {record.slide for record in study.records}
    )
    rows += [(name, "", "waiting", 0.0, None, False) for name in slides_without_records]
    columns = ["slide", "analysis", "status", "progress", "error", "stopped"]
    return Status(pd.DataFrame(rows, columns=columns), _estimate_time_left(progress))


def _load_and_update(store: Store) -> Study:
    """Load the study in `store`, and update its cohort files if it is writable and current."""
    # Without a recipe, the directory may be no study, in which case nothing must be written.
    study = None if store.get_document_versions("recipes") else open_results(store.url).study
    # The status needs no write permission, and does not migrate a study of format 1.
    with suppress(RunStopped):
        if not migration.needs_migration(store):
            return cohort_files.update_cohort_files(store, report=False, previous=study).study
    return study or open_results(store.url).study


class _RecordProgress(NamedTuple):
    record: Record
    fraction: float
    idle_s: float
    """Seconds since the record was queued, started or finished, or since its latest part."""

    @property
    def has_stopped(self) -> bool:
        is_stalled = self.record.status == "running" and self.idle_s > _STALL_TIMEOUT_S
        return is_stalled or self.record.interrupted


def _create_progress(record: Record) -> _RecordProgress:
    activity_time = record.finished or record.started or record.queued
    return _RecordProgress(record, float(record.status == "done"), time.time() - activity_time)


def _read_progress(store: Store, record: Record) -> _RecordProgress:
    """Return the progress of the started `record`, according to its stored parts."""
    progress = _create_progress(record)
    if not (part_indices := list_finished_parts(store.get_parts_url(record))):
        return progress
    last_part_url = get_part_url(store.get_parts_url(record), max(part_indices))
    idle_s = min(progress.idle_s, time.time() - _get_modification_time(last_part_url))
    return _RecordProgress(record, len(part_indices) / max(record.n_parts, 1), idle_s)


def _get_modification_time(url: str) -> float:
    """Return the modification time of `url` as a Unix timestamp, or 0 if it is unavailable."""
    with suppress(OSError, NotImplementedError):
        return storage.call_with_retries(
            url, lambda system, path: float(system.modified(path).timestamp())
        )
    return 0


def _estimate_time_left(progress: Sequence[_RecordProgress]) -> str | None:
    """Return the remaining time or the reason that it is unknown; None if no work is pending."""
    unfinished = [item.record for item in progress if item.record.status in ("running", "waiting")]
    if not unfinished:
        return None
    is_running = any(item.record.status == "running" and not item.has_stopped for item in progress)
    if not is_running and any(record.interrupted for record in unfinished):
        return "unknown: the run was interrupted; run the command again to resume"
    if min(item.idle_s for item in progress) > _STALL_TIMEOUT_S:
        return (
            f"unknown: no task has finished for {_STALL_TIMEOUT_S} s; "
            "if the run has ended, run the command again to resume"
        )
    # Measure throughput from the start of the run that queued the unfinished slides.
    start_time = max(record.queued for record in unfinished)
    completed = sum(item.fraction for item in progress if (item.record.started or 0) >= start_time)
    remaining = sum(1 - item.fraction for item in progress if item.record.status != "failed")
    return format_remaining_time(time.time() - start_time, completed, remaining)
