"""Handlers for validation: sampling fields, saving a reviewer's marks and reporting agreement."""

from typing import Annotated

import numpy as np
import pandas as pd
import shapely
from pydantic import Field

from wsi.errors import CorrectionConflictError, UsageError
from wsi.io import spreadsheets
from wsi.io.edits import Name, Point
from wsi.study.corrections.log import (
    Correction,
    CorrectionLog,
    ManualCount,
    ResultsView,
    ValidationSample,
)
from wsi.types import Array, Json
from wsi.validation import agreement, counting, drafts, marks, sampling, sampling_area
from wsi.viewer.images import BinaryResponse
from wsi.viewer.workspace import Workspace

Marks = Annotated[tuple[Point, ...], Field(max_length=20_000)]
_MARK_ROUNDING_PX = 0.1


def list_samples(workspace: Workspace) -> Json:
    """Return the tables that can be validated, and the existing samples with their progress."""
    results = workspace.refresh_results()
    log = results.study.correction_log
    countable_tables = {}
    for table, objects in sampling_area.get_countable_tables().items():
        names = [
            name for name, slide in results.slides.items() if f"{table}.parquet" in slide.files
        ]
        if names:
            countable_tables[table] = {"side_um": objects.frame_um, "slides": names}
    samples = [_describe_sample(log, *item) for item in marks.get_active_samples(log).items()]
    return {"countable": countable_tables, "samples": samples}


def _describe_sample(log: CorrectionLog, sample_id: str, sample: ValidationSample) -> Json:
    marks_by_reviewer = marks.get_latest_marks(log, sample_id)
    return log.entries[sample_id].model_dump(include={"id", "who", "when"}) | {
        "table": sample.table,
        "side_um": sample.side_um,
        "field_count": len(sample.frames),
        "marked_counts": {who: len(saved_marks) for who, saved_marks in marks_by_reviewer.items()},
    }


def build_sample(
    workspace: Workspace,
    who: Name,
    table: str,
    count: int,
    side_um: float,
    slide: str | None = None,
) -> list[Correction]:
    """Return a sample of `count` counting frames of width `side_um`, on `slide` or all slides."""
    results = workspace.results
    slides = [workspace.get_slide_results(slide).name] if slide else list(results.slides)
    sample = sampling.draw_sample(results, table, count, side_um, slides, np.random.default_rng())
    return [Correction.create(sample, who)]


def _load_sample(
    workspace: Workspace, sample_id: str, who: str, frame: int = 0
) -> tuple[ValidationSample, marks.MarksByFrame]:
    """Return the sample `sample_id`, which must have `frame`, and the saved marks of `who`."""
    log = workspace.refresh_results().study.correction_log
    if (sample := marks.get_active_samples(log).get(sample_id)) is None:
        raise UsageError(f"there is no validation sample with id {sample_id!r}")
    if not 0 <= frame < len(sample.frames):
        raise UsageError(f"frame must be between 0 and {len(sample.frames) - 1}; got {frame}")
    return sample, marks.get_latest_marks(log, sample_id).get(who, {})


def get_sample(workspace: Workspace, id: str, who: Name) -> Json:
    """Return the frames of the sample `id` with the marks of `who`, and no automatic result."""
    sample, saved_marks = _load_sample(workspace, id, who)
    draft_by_frame = drafts.load_drafts(workspace.store, id, who, saved_marks)
    viewed_frames = marks.find_viewed_frames(workspace.results.study.correction_log, id, who)
    fields = [
        {
            "slide": frame.slide,
            "box": frame.box,
            "is_blind": index not in viewed_frames,
            "markable_rings": _get_rings(sampling_area.get_markable_area(sample, frame)),
            "unanalyzed_rings": _get_rings(sampling_area.get_unanalyzed_area(frame)),
            "saved_points": saved_marks[index].points if index in saved_marks else None,
            "draft_points": draft_by_frame[index].points if index in draft_by_frame else None,
            "version": drafts.compute_marks_version(saved_marks.get(index)),
            "draft_version": drafts.compute_marks_version(draft_by_frame.get(index)),
        }
        for index, frame in enumerate(sample.frames)
    ]
    return {
        "rule": sampling_area.get_countable_tables()[sample.table].counting_rule,
        "fields": fields,
    }


def _get_rings(area: shapely.Geometry) -> list[Array]:
    return list(map(shapely.get_coordinates, shapely.get_rings(shapely.get_parts(area))))


def save_draft(
    workspace: Workspace,
    who: Name,
    id: str,
    frame: int,
    version: str,
    points: Marks,
    draft_version: str,
    tab_id: str,
) -> None:
    """Store the unsaved `points` of `who` in one frame, whose saved marks have `version`.

    A draft of another tab than `tab_id` is replaced only if it has `draft_version`.
    """
    saved_marks = _load_sample(workspace, id, who, frame)[1]
    _check_marks_version(saved_marks.get(frame), version)
    previous = drafts.load_drafts(workspace.store, id, who, saved_marks, frame).get(frame)
    is_foreign = previous is not None and previous.tab_id != tab_id
    if is_foreign and drafts.compute_marks_version(previous) != draft_version:
        raise CorrectionConflictError(
            "Another tab has newer marks for this field; reload the page to see them."
        )
    draft = drafts.Draft(frame=frame, points=list(points), base_version=version, tab_id=tab_id)
    drafts.save_draft(workspace.store, id, who, draft)


def _check_marks_version(saved_marks: ManualCount | None, version: str) -> None:
    if version != drafts.compute_marks_version(saved_marks):
        raise CorrectionConflictError(
            "other marks were saved for this field under your name; reload the page to see them"
        )


def build_marks(
    workspace: Workspace, who: Name, id: str, frame: int, version: str, points: Marks
) -> list[Correction]:
    """Return `points` as the marks of `who` in one frame, whose saved marks have `version`."""
    sample, saved_marks = _load_sample(workspace, id, who, frame)
    _check_marks_version(previous := saved_marks.get(frame), version)
    area = sampling_area.get_markable_area(sample, sample.frames[frame])
    for x, y in set(points) - set(previous.points if previous else ()):
        if not area.dwithin(shapely.Point(x, y), _MARK_ROUNDING_PX):
            raise UsageError(f"the mark at ({x:.0f}, {y:.0f}) is outside the counting frame")
    viewed_frames = marks.find_viewed_frames(workspace.results.study.correction_log, id, who)
    count = ManualCount(sample=id, frame=frame, points=points, is_blind=frame not in viewed_frames)
    return [Correction.create(count, who)]


def build_results_view(
    workspace: Workspace, who: Name, id: str, frame: int | None = None
) -> list[Correction]:
    """Return the entry that records that `who` sees the results of `frame`, or of all frames."""
    sample, _ = _load_sample(workspace, id, who, frame or 0)
    frames = set(range(len(sample.frames))) if frame is None else {frame}
    if frames <= marks.find_viewed_frames(workspace.results.study.correction_log, id, who):
        return []
    return [Correction.create(ResultsView(sample=id, frame=frame), who)]


def get_agreement(workspace: Workspace, id: str, who: Name) -> Json:
    """Return the counts and statistics of the sample `id` for the marks of `who`."""
    sample, saved_marks = _load_sample(workspace, id, who)
    rows, omitted_fields = counting.count_fields(workspace.results, sample, saved_marks)
    response = {"table": sample.table, "counts": rows, "omitted": list(omitted_fields.items())}
    if not rows:
        return response | {"metrics": [], "paragraph": None}
    table = pd.DataFrame(rows)
    metrics = [
        (name, *estimate.format_parts(), "95% CI")
        for name, estimate in agreement.compute_estimates(table).items()
    ]
    difference = agreement.compute_agreement_limits(table).format_parts(1)
    return response | {
        "metrics": [*metrics, ("difference per field", *difference, "limits")],
        "paragraph": agreement.format_methods_paragraph(table, sample),
    }


def _build_count_table(
    workspace: Workspace, sample_id: str, who: str
) -> tuple[pd.DataFrame, ValidationSample]:
    sample, saved_marks = _load_sample(workspace, sample_id, who)
    if not (rows := counting.count_fields(workspace.results, sample, saved_marks).rows):
        raise UsageError(f"{who} has no marked field that the current {sample.table} cover")
    return pd.DataFrame(rows), sample


def render_plot(workspace: Workspace, id: str, who: str) -> BinaryResponse:
    """Render the Bland-Altman plot of the sample `id` for the reviewer `who` as SVG."""
    svg = agreement.render_bland_altman_plot(*_build_count_table(workspace, id, who))
    return BinaryResponse(svg.encode(), "image/svg+xml")


def export_counts(workspace: Workspace, id: str, who: str) -> BinaryResponse:
    """Return the per-field counts of the sample `id` for the reviewer `who` as CSV."""
    return BinaryResponse(
        spreadsheets.to_csv(_build_count_table(workspace, id, who)[0]).encode(), "text/csv"
    )
