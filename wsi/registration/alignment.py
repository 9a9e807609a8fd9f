"""Align two sections: search for poses, refine and verify them, and refine the best one."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from wsi.registration import deformation, evidence, flow, fragments, search
from wsi.registration.deformation import Level
from wsi.registration.section import Section
from wsi.registration.transform import Transform
from wsi.types import Array

MIN_SCORE = 8.0
MIN_TISSUE_OVERLAP = 0.7
# A lattice or a symmetric shape matches its mirror image about as well; tissue does not.
# The mirror image may score as much as the best of a few chance matches, plus this fraction.
_CHANCE_SCORE, _MAX_MIRROR_FRACTION = 3.0, 1 / 3
# For the first range of scales, and for the second.
_POSES_PER_SIDE = 4, 2
_SCALE_STEP = 2 ** (1 / 8)
# The number of steps on each side of the scale that the pixel sizes, or else the areas, suggest.
_KNOWN_SCALE_STEPS, _UNKNOWN_SCALE_STEPS = 1, 8
_MIN_TISSUE_PX = 40**2

_POSE_LEVELS = Level(12, 8, 2, 3), Level(12, 16, 1, 2)
_MEDIUM_LEVEL, _FINE_LEVEL = Level(48, 8, 10, 2), Level(48, 16, 5, 2)
_FRAGMENT_LEVELS = Level(fragments.NODE_COUNT, fragments.CELL_PX, 5, 3), _MEDIUM_LEVEL
_FLOW_NODE_COUNT, _FLOW_CELL_SIZES_PX = 192, (1, 2)
# Rounding shortens the stored file.
_DISPLACEMENT_DECIMALS = 2


class Alignment(NamedTuple):
    """The best transform of two sections, and the evidence for it."""

    transform: Transform | None
    """None if a section has no tissue."""
    score: float
    """The correlation of internal structure, in standard deviations above chance."""
    tissue_overlap: float
    review_reason: str | None


class _Candidate(NamedTuple):
    pose: Array
    transform: Transform
    scores: tuple[float, ...] = ()
    """After each level of the fit, the structure score at twice its resolution."""

    @property
    def score(self) -> float:
        """The best combined score of two adjacent resolutions. Distant sections match coarsely."""
        return max(first + second for first, second in pairwise(self.scores)) / 2**0.5

    @property
    def is_flipped(self) -> bool:
        return bool(np.linalg.det(self.pose) < 0)


_get_score = attrgetter("score")


class _Match(NamedTuple):
    candidate: _Candidate
    score: float
    mirror_score: float
    """The best score of the opposite handedness, which is a negative control."""

    @property
    def is_significant(self) -> bool:
        max_mirror_score = _CHANCE_SCORE + _MAX_MIRROR_FRACTION * self.score
        return self.score >= MIN_SCORE and self.mirror_score <= max_mirror_score


def align_sections(fixed: Section, moving: Section) -> Alignment:
    """Return the alignment of `moving` to `fixed`."""
    for role, section in (("fixed", fixed), ("moving", moving)):
        if section.tissue_area < _MIN_TISSUE_PX * section.pixel_size**2:
            return Alignment(None, 0.0, 0.0, f"the {role} slide has too little tissue to align")
    matches = []
    for scales, pose_count in zip(_list_scale_ranges(fixed, moving), _POSES_PER_SIDE, strict=False):
        matches.append(_find_match(fixed, moving, scales, pose_count))
        if matches[-1].is_significant:
            break
    match = matches[-1] if matches[-1].is_significant else matches[0]
    transform = _refine_candidate(fixed, moving, match.candidate)
    overlap = evidence.compute_tissue_overlap(fixed, moving, transform)
    return Alignment(transform, match.score, overlap, _get_review_reason(match, overlap))


def _list_scale_ranges(fixed: Section, moving: Section) -> list[Array]:
    """Return the scales to search first, and then those to search if a pixel size is wrong."""

    def build_range(center: float, step_count: int) -> Array:
        return center * _SCALE_STEP ** np.arange(-step_count, step_count + 1)

    wide_range = build_range(np.sqrt(fixed.tissue_area / moving.tissue_area), _UNKNOWN_SCALE_STEPS)
    if fixed.mpp and moving.mpp:
        return [build_range(moving.mpp / fixed.mpp, _KNOWN_SCALE_STEPS), wide_range]
    # Equal pixel sizes are likely even if one image shows only a small part of the other.
    return [wide_range if wide_range[0] < 1 < wide_range[-1] else np.append(wide_range, 1)]


def _find_match(fixed: Section, moving: Section, scales: Array, pose_count: int) -> _Match:
    """Return the best candidate among the poses of `scales`."""
    candidates = [
        _fit_pose(fixed, moving, pose)
        for pose in search.find_poses(fixed, moving, scales, pose_count)
    ]
    best = max(candidates, key=_get_score)
    finalists = [_fit_levels(fixed, moving, best, [_MEDIUM_LEVEL])]
    # If fragments have drifted apart, the best pose of the search may have no evidence yet.
    initial = best if best.score >= MIN_SCORE else candidates[0]
    if transform := fragments.align_fragments(fixed, moving, initial.transform):
        candidate = _Candidate(initial.pose, transform)
        finalists.append(_fit_levels(fixed, moving, candidate, _FRAGMENT_LEVELS))
    best = max(finalists, key=_get_score)
    winner = max(
        (candidate for candidate in finalists if candidate.pose is best.pose),
        key=lambda candidate: evidence.compute_similarity(
            fixed, moving, candidate.transform, _MEDIUM_LEVEL.cell_px
        ),
    )
    mirror = max((c for c in candidates if c.is_flipped != best.is_flipped), key=_get_score)
    if mirror.score > MIN_SCORE:
        mirror = _fit_levels(fixed, moving, mirror, [_MEDIUM_LEVEL])
    return _Match(winner, best.score, mirror.score)


def _fit_pose(fixed: Section, moving: Section, pose: Array) -> _Candidate:
    grid = deformation.create_grid(fixed, moving, pose, _POSE_LEVELS[0].node_count)
    return _fit_levels(fixed, moving, _Candidate(pose, grid), _POSE_LEVELS)


def _fit_levels(
    fixed: Section, moving: Section, candidate: _Candidate, levels: Sequence[Level]
) -> _Candidate:
    transform, scores = candidate.transform, list(candidate.scores)
    for level in levels:
        transform = deformation.refine_transform(fixed, moving, transform, level)
        scores.append(evidence.compute_structure_score(fixed, moving, transform, 2 * level.cell_px))
    return _Candidate(candidate.pose, transform, tuple(scores))


def _refine_candidate(fixed: Section, moving: Section, candidate: _Candidate) -> Transform:
    """Return the final transform. The finest level is fitted only if the sections match there."""
    transform = candidate.transform
    if candidate.scores[-1] >= MIN_SCORE:
        transform = deformation.refine_transform(fixed, moving, transform, _FINE_LEVEL)
    transform = deformation.extract_affine(transform, fixed)
    transform = deformation.subdivide_grid(transform, _FLOW_NODE_COUNT)
    transform = flow.refine_with_flow(fixed, moving, transform, _FLOW_CELL_SIZES_PX)
    return replace(transform, displacements=transform.displacements.round(_DISPLACEMENT_DECIMALS))


def _get_review_reason(match: _Match, tissue_overlap: float) -> str | None:
    if match.score < MIN_SCORE:
        return (
            f"no internal structure matches the reference (score {match.score:.1f}, minimum "
            f"{MIN_SCORE:g}): the alignment failed, or the sections are far apart or from "
            "different blocks"
        )
    if not match.is_significant:
        return (
            "the mirror image also matches the reference "
            f"(score {match.mirror_score:.1f}, against {match.score:.1f}): the alignment is "
            "ambiguous, or the sections are from different blocks"
        )
    if tissue_overlap < MIN_TISSUE_OVERLAP:
        return (
            f"only {tissue_overlap:.0%} of the tissue overlaps that of the reference (minimum "
            f"{MIN_TISSUE_OVERLAP:.0%}): some fragments are not aligned"
        )
    return None
