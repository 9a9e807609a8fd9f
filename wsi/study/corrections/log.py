"""The append-only log of a study's manual corrections.

Each batch of corrections is a separate, immutable file, so concurrent writers need no lock. An undo
is appended like any other correction.
"""

import getpass
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Final, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from wsi.io.edits import Edit, Name, Point
from wsi.parameters import Parameters
from wsi.study.records import FORMAT_VERSION, Document, SlideRecord
from wsi.study.store import Store

COLLECTION_NAME: Final = "corrections"


class ReviewDecision(Parameters):
    """A reviewer's decision on a slide, a core or a region."""

    kind: Literal["verdict"] = "verdict"
    word: Name
    """The decision: ``accept``, ``reject`` or a score."""
    analysis: str | None = None
    """None applies the decision to every analysis."""
    core: str | None = None
    core_at: Point | None = None
    """The (x, y) center of the core, which identifies it if its name changes."""
    region: str | None = None

    @property
    def is_score(self) -> bool:
        return self.word not in ("accept", "reject")

    @property
    def description(self) -> str:
        return f"scored {self.word}" if self.is_score else f"{self.word}ed"


class Undo(Parameters):
    """The cancellation of the correction whose id is `of`."""

    kind: Literal["undo"] = "undo"
    of: str


class CountingFrame(Parameters):
    """A counting frame, in full-resolution pixels."""

    slide: str
    content: str | None
    box: tuple[float, float, float, float]
    """Left, top, right and bottom."""
    unanalyzed_wkt: str | None = None
    """The part of the frame and its surroundings that was outside the analyzed area, as WKT."""


class ValidationSample(Parameters):
    """The counting frames that were sampled for a manual validation."""

    kind: Literal["sample"] = "sample"
    table: str
    side_um: float
    frames: tuple[CountingFrame, ...]


class ManualCount(Parameters):
    """The object positions that a reviewer marked in one counting frame of a sample."""

    kind: Literal["marks"] = "marks"
    sample: str
    frame: int = Field(ge=0)
    points: tuple[Point, ...]
    is_blind: bool | None = None
    """Whether the reviewer had no `ResultsView` of the frame. None in marks of release 0.2.0."""


class ResultsView(Parameters):
    """The display of a sample's automatic results to a reviewer, who is then no longer blinded."""

    kind: Literal["view"] = "view"
    sample: str
    frame: int | None = None
    """The frame whose outlines were displayed on its slide, or None for the counts of all."""


# Not a `type` statement, which would add a definition to the published JSON schema.
Change = Annotated[
    ReviewDecision | Edit | Undo | ValidationSample | ManualCount | ResultsView,
    Field(discriminator="kind"),
]


class Correction(BaseModel):
    """One change, with its author, its time and the slide to which it applies."""

    model_config = ConfigDict(defer_build=True)

    id: str
    who: str
    when: str
    """The creation time, in ISO 8601."""
    slide: str | None = None
    content: str | None = None
    """The content digest of the slide when the correction was made."""
    note: str | None = None
    change: Change

    @classmethod
    def create(
        cls,
        change: Change,
        reviewer: str | None,
        slide: SlideRecord | None = None,
        note: str | None = None,
    ) -> Self:
        """Create a correction with a new id. `reviewer` defaults to the login name."""
        return cls(
            id=uuid.uuid4().hex[:12],
            who=reviewer or get_login_name(),
            when=datetime.now(UTC).isoformat(timespec="seconds"),
            slide=slide.name if slide else None,
            content=slide.content if slide else None,
            note=note,
            change=change,
        )


class CorrectionBatch(Document, kw_only=True):
    """Corrections that were saved atomically, in one file."""

    format_version: int = FORMAT_VERSION
    corrections: list[Correction]


def get_login_name() -> str:
    """Return the name of the operating system user, or ``unknown``."""
    try:
        return getpass.getuser()
    except KeyError, OSError:
        # A container can run with a user id that has no passwd entry.
        return "unknown"


@dataclass(frozen=True)
class CorrectionLog:
    """All correction batches of a study, in the order in which they were saved."""

    batches: Mapping[str, CorrectionBatch | None]
    """The batches by file stem. The value is None for a corrupt file."""

    @cached_property
    def entries(self) -> dict[str, Correction]:
        """All corrections by id, oldest first."""
        return {
            entry.id: entry
            for batch in self.batches.values()
            if batch
            for entry in batch.corrections
        }

    @cached_property
    def undo_entries(self) -> dict[str, Correction]:
        """The undo entry of each undone correction, by id. An undo can itself be undone."""
        undo_by_id: dict[str, Correction] = {}
        for entry in reversed(self.entries.values()):
            if isinstance(entry.change, Undo) and entry.id not in undo_by_id:
                undo_by_id[entry.change.of] = entry
        return undo_by_id

    @cached_property
    def _active_by_slide(self) -> dict[str | None, list[Correction]]:
        entries_by_slide = defaultdict(list)
        for entry in self.entries.values():
            if entry.id not in self.undo_entries and not isinstance(entry.change, Undo):
                entries_by_slide[entry.slide].append(entry)
        return dict(entries_by_slide)

    def get_active_corrections(self, slide: SlideRecord | None) -> list[Correction]:
        """Return the corrections that are not undone and match the current pixels of `slide`.

        If `slide` is None, return the corrections that belong to no slide.
        """
        entries = self._active_by_slide.get(slide.name if slide else None, [])
        return [entry for entry in entries if not slide or slide.has_content(entry.content)]

    def get_active_edits(self, slide: SlideRecord, edit_types: Collection[str]) -> dict[str, Edit]:
        """Return the active edits of `slide` whose `kind` is in `edit_types`, by correction id."""
        changes = ((entry.id, entry.change) for entry in self.get_active_corrections(slide))
        return {
            key: edit for key, edit in changes if isinstance(edit, Edit) and edit.kind in edit_types
        }


def save_corrections(store: Store, corrections: Sequence[Correction]) -> None:
    """Append `corrections` atomically. A sequence number orders batches independently of clocks."""
    numbers = (name.partition("-")[0] for name in store.get_document_versions(COLLECTION_NAME))
    last_number = max((int(number) for number in numbers if number.isdecimal()), default=0)
    store.write_document(
        COLLECTION_NAME,
        f"{last_number + 1:07}-{corrections[0].id}",
        CorrectionBatch(corrections=list(corrections)),
    )
