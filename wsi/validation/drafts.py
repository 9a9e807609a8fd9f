"""Unsaved marks. They are stored in the study, so that they outlive the browser and the server."""

from wsi import storage
from wsi.study.corrections.log import ManualCount
from wsi.study.records import Document
from wsi.study.store import Store


class Draft(Document, kw_only=True):
    """A reviewer's unsaved marks in one frame."""

    frame: int
    points: list[tuple[float, float]]
    base_version: str
    """The `compute_marks_version` of the saved marks that the reviewer started from."""
    tab_id: str = ""
    """The browser tab that stored the draft."""


def compute_marks_version(marks: ManualCount | Draft | None) -> str:
    """Return a digest of the `marks` of a frame, which are None if it has none."""
    return storage.compute_digest(repr(marks and marks.points))


def _get_collection(sample_id: str, reviewer: str) -> str:
    return f"drafts/{storage.compute_digest(repr([sample_id, reviewer]))}"


def save_draft(store: Store, sample_id: str, reviewer: str, draft: Draft) -> None:
    """Store `draft`, replacing the previous draft of its frame."""
    store.write_document(_get_collection(sample_id, reviewer), str(draft.frame), draft)


def load_drafts(
    store: Store,
    sample_id: str,
    reviewer: str,
    saved_marks: dict[int, ManualCount],
    frame: int | None = None,
) -> dict[int, Draft]:
    """Return the drafts of `reviewer` by frame index, except those that `saved_marks` supersede.

    If `frame` is given, only its draft is read.
    """
    collection = _get_collection(sample_id, reviewer)
    names = store.get_document_versions(collection) if frame is None else [str(frame)]
    documents = store.load_documents(Draft, collection, names)
    return {
        draft.frame: draft
        for _, draft in documents
        if draft and draft.base_version == compute_marks_version(saved_marks.get(draft.frame))
    }
