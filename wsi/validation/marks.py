"""Queries of the correction log for validation samples and their marks."""

from collections import defaultdict

from wsi.study.corrections.log import CorrectionLog, ManualCount, ResultsView, ValidationSample

type MarksByFrame = dict[int, ManualCount]


def get_active_samples(log: CorrectionLog) -> dict[str, ValidationSample]:
    """Return the active validation samples in `log`, by id."""
    return {
        entry.id: entry.change
        for entry in log.get_active_corrections(None)
        if isinstance(entry.change, ValidationSample)
    }


def get_latest_marks(log: CorrectionLog, sample_id: str) -> dict[str, MarksByFrame]:
    """Return the latest marks for the sample `sample_id`, by reviewer and frame index."""
    frame_count = len(get_active_samples(log)[sample_id].frames)
    marks_by_reviewer: dict[str, MarksByFrame] = defaultdict(dict)
    for entry in log.get_active_corrections(None):
        if isinstance(marks := entry.change, ManualCount) and marks.sample == sample_id:
            saved_marks = marks_by_reviewer[entry.who]
            previous = saved_marks.get(marks.frame)
            if previous and previous.points == marks.points:
                continue
            if marks.is_blind is None:
                # Release 0.2.0 showed the results as soon as the last frame was saved.
                marks = marks.model_copy(update={"is_blind": len(saved_marks) < frame_count})
            saved_marks[marks.frame] = marks
    return dict(marks_by_reviewer)


def find_viewed_frames(log: CorrectionLog, sample_id: str, reviewer: str) -> set[int]:
    """Return the frames of the sample `sample_id` whose automatic result `reviewer` has seen."""
    changes = [entry.change for entry in log.entries.values() if entry.who == reviewer]
    unrecorded_frames = {
        change.frame
        for change in changes
        if isinstance(change, ManualCount) and change.sample == sample_id
        if change.is_blind is None
    }
    frame_count = len(get_active_samples(log)[sample_id].frames)
    views = [c.frame for c in changes if isinstance(c, ResultsView) and c.sample == sample_id]
    if None in views or len(unrecorded_frames) == frame_count:
        return set(range(frame_count))
    return {frame for frame in views if frame is not None}
