"""Idempotent storage of corrections, with detection of concurrent writes by other servers."""

import uuid
from collections.abc import Callable, Hashable, Sequence
from itertools import count, takewhile
from typing import Annotated, Any

from pydantic import Field

from wsi.errors import CorrectionConflictError, UsageError
from wsi.io.edits import CoreEdit, Edit
from wsi.pipeline.corrections import submission
from wsi.study.corrections.log import Correction, CorrectionLog, ManualCount, ReviewDecision, Undo
from wsi.viewer.workspace import Workspace

RequestId = Annotated[str, Field(pattern="^[0-9a-f]{12}$")]


def submit_corrections(
    build_corrections: Callable[..., list[Correction]],
    workspace: Workspace,
    /,
    request_id: RequestId | None = None,
    **arguments: Any,
) -> list[str]:
    """Store the result of ``build_corrections(workspace, **arguments)``, and return its ids.

    The ids derive from `request_id`, so a repeated request stores nothing, on any server.
    """
    if not workspace.is_study:
        raise UsageError("corrections need a study; run wsi view RESULTS --slides SLIDE")
    request_id = request_id or uuid.uuid4().hex[:12]
    with workspace.write_lock:
        previous_log = workspace.reload_results().study.correction_log
        if request_id in previous_log.entries:
            return _get_stored_ids(previous_log, request_id)
        corrections = [
            correction.model_copy(update={"id": _format_id(request_id, index)})
            for index, correction in enumerate(build_corrections(workspace, **arguments))
        ]
        if corrections:
            _store_corrections(workspace, corrections)
            _revert_on_conflict(workspace, corrections, previous_log)
    return [correction.id for correction in corrections]


def _format_id(request_id: str, index: int) -> str:
    return f"{request_id}-{index}" if index else request_id


def _get_stored_ids(log: CorrectionLog, request_id: str) -> list[str]:
    if request_id in log.undo_entries:
        raise CorrectionConflictError("this correction was saved earlier, and has been undone")
    candidates = (_format_id(request_id, index) for index in count())
    return list(takewhile(log.entries.__contains__, candidates))


def _store_corrections(workspace: Workspace, corrections: Sequence[Correction]) -> None:
    """Append `corrections` to the log, and request the background tasks that they need."""
    submission.save_corrections(workspace.store, corrections)
    results = workspace.reload_results()
    workspace.background_tasks.table_update.request_run()
    stale_slides = {record.slide for record in results.review.stale_records}
    for entry in corrections:
        while isinstance(entry.change, Undo):
            entry = results.study.correction_log.entries[entry.change.of]
        if isinstance(entry.change, Edit) and entry.slide in stale_slides:
            workspace.background_tasks.remeasurement.request_run()


def _revert_on_conflict(
    workspace: Workspace, corrections: Sequence[Correction], previous_log: CorrectionLog
) -> None:
    """Undo `corrections` and raise, if another server changed their target after `previous_log`.

    Each server writes before it reads, so at least one of two concurrent writers sees the other.
    """
    log = workspace.results.study.correction_log
    own_ids = {correction.id for correction in corrections}
    targets = set(map(_get_target, corrections)) - {None}
    concurrent_ids = log.entries.keys() - previous_log.entries.keys() - own_ids
    for other in map(log.entries.__getitem__, concurrent_ids - log.undo_entries.keys()):
        if _get_target(other) in targets:
            undo_entries = [Correction.create(Undo(of=c.id), c.who) for c in corrections]
            _store_corrections(workspace, undo_entries)
            raise CorrectionConflictError(
                f"{other.who} changed this at the same time; check it and decide again"
            )


def _get_target(correction: Correction) -> Hashable | None:
    """Return a key that is equal for corrections that replace each other, or None."""
    match correction.change:
        case ReviewDecision(analysis=analysis, core=core, region=region):
            return correction.slide, analysis, core, region
        case CoreEdit():
            return correction.slide
        case ManualCount(sample=sample, frame=frame):
            return correction.who, sample, frame
    return None
