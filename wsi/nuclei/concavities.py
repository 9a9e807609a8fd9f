"""Concavity detection, and splitting of nuclei by cuts between concavities."""

from typing import NamedTuple

import numpy as np

from wsi.imaging import contours
from wsi.imaging.contours import compute_polygon_moments, trace_contour
from wsi.jit import compile_kernel, compile_step
from wsi.nuclei import prior
from wsi.nuclei.evidence import MAX_DEPTH
from wsi.nuclei.levelsets import MAX_SIDE
from wsi.types import Array

_MAX_BLOB_POINTS = 2048


@compile_step
def compute_inward_turn(points: Array, count: int, i: int, chord_steps: int) -> float:
    """Return π - θ, where θ is the angle at point `i`, or -1 if the corner is convex.

    θ lies between the chords to the points `chord_steps` before and after `i`.
    """
    before, after = (i - chord_steps) % count, (i + chord_steps) % count
    ax, ay = points[i, 0] - points[before, 0], points[i, 1] - points[before, 1]
    bx, by = points[after, 0] - points[i, 0], points[after, 1] - points[i, 1]
    cross_product = ay * bx - ax * by
    return float(np.arctan2(cross_product, ax * bx + ay * by)) if cross_product > 0 else -1.0


@compile_kernel("i4[::1](u1[:, ::1], f8, i4[::1], i8, f8)")
def count_concavities(
    inside: Array, level: float, starts: Array, chord_steps: int, angle: float
) -> Array:
    """Count the outline segments with a concave corner below `angle` radians, for each blob.

    `starts` holds the flat index of the first pixel of each blob.
    """
    counts = np.zeros(len(starts), np.int32)
    points = np.empty((_MAX_BLOB_POINTS, 2), np.float64)
    for blob in range(len(starts)):
        count = trace_contour(inside.ravel(), inside.shape[1], level, starts[blob], points)
        is_concave = compute_inward_turn(points, count, count - 1, chord_steps) > np.pi - angle
        for i in range(count):
            was_concave = is_concave
            is_concave = compute_inward_turn(points, count, i, chord_steps) > np.pi - angle
            counts[blob] += is_concave and not was_concave
    return counts


@compile_kernel("f8[:, ::1](u1[:, ::1], f8, i4[::1])")
def compute_roundness(inside: Array, level: float, starts: Array) -> Array:
    """Return (area / ellipse area, minor / major axis) for the blob at each of `starts`."""
    ratios, points = np.zeros((len(starts), 2)), np.empty((_MAX_BLOB_POINTS, 2), np.float64)
    for blob in range(len(starts)):
        count = trace_contour(inside.ravel(), inside.shape[1], level, starts[blob], points)
        if count < _MAX_BLOB_POINTS:
            area, _, _, major, minor, _ = compute_polygon_moments(points, count)
            ratios[blob, 0], ratios[blob, 1] = area / (np.pi * major * minor), minor / major
    return ratios


_MAX_POINTS = 1024
# The range of the fraction of the outline on one side of a cut.
_SHORTEST_ARC, _LONGEST_ARC = 0.25, 0.75
# Higher than `shape_stiffness`, so that the modes cannot fit the neck between two nuclei.
_STIFFNESS = 0.02
# The noise floor of the fit error per point, in pixels².
_NOISE = 0.05
# The maximum distance of a pixel on a chord, and the minimum distance of a pixel beside it.
_ON_CHORD_PX, _OFF_CHORD_PX = 0.7, 2


class Cuts(NamedTuple):
    """The cut across the narrowest neck of each candidate label; all 0 if it has no neck."""

    chords: Array
    """Endpoints as rows of (x0, y0, x1, y1)."""
    gain: Array
    """The fit error of one shape divided by that of two shapes."""
    depth_on_chord: Array
    lower_peak: Array
    """The lower of the maximum depths of the two parts."""

    @classmethod
    def from_rows(cls, rows: Array) -> Cuts:
        return cls(rows[:, :4], *rows[:, 4:].T)


@compile_step
def _extract_label(
    inside: Array, labels: Array, label: int, box: Array, level: float, phi: Array
) -> int:
    """Write the evidence of `label` with a background border to `phi`, and return its width."""
    height, width = box[2] - box[0] + 2, box[3] - box[1] + 2
    for y in range(height):
        for x in range(width):
            row, column = box[0] - 1 + y, box[1] - 1 + x
            value = inside[row, column] - level
            phi[y * width + x] = value if labels[row, column] == label else -abs(value)
    return width


@compile_step
def _find_neck(points: Array, count: int, turns: Array, min_turn: float) -> tuple[int, int]:
    """Return the indices of the two concave `points` with the lowest ratio of chord to arc."""
    best_cost, ends = np.inf, (-1, -1)
    for i in range(count):
        if turns[i] < min_turn:
            continue
        for j in range(i + int(_SHORTEST_ARC * count), min(i + int(_LONGEST_ARC * count), count)):
            if turns[j] >= min_turn:
                chord = np.hypot(points[i, 0] - points[j, 0], points[i, 1] - points[j, 1])
                cost = chord / min(j - i, count - j + i) / (2 + turns[i] + turns[j])
                if cost < best_cost:
                    best_cost, ends = cost, (i, j)
    return ends


@compile_step
def _compute_arc_error(
    templates: Array, points: Array, count: int, start: int, length: int
) -> float:
    """Return the shape term of the best fit to the `length` points from index `start`."""
    arc = np.empty((length, 2))
    for i in range(length):
        arc[i, 0], arc[i, 1] = points[(start + i) % count, 0], points[(start + i) % count, 1]
    if contours.compute_signed_area(arc, length) < 1:
        return np.inf
    fit = np.empty(prior.FIT_SIZE)
    prior.fit_shape(templates, arc, np.ones(length), length, _STIFFNESS, fit)
    return prior.compute_fit_error(templates, arc, length, fit) + _NOISE * length


@compile_step
def _compute_chord_distance(chord: Array, y: int, x: int) -> float:
    """Return the signed distance of pixel (`y`, `x`) from the line through `chord`."""
    dx, dy = chord[2] - chord[0], chord[3] - chord[1]
    return (dx * (y + 0.5 - chord[1]) - dy * (x + 0.5 - chord[0])) / np.hypot(dx, dy)


@compile_step
def _find_peak_depths(
    depth: Array, labels: Array, label: int, box: Array, chord: Array
) -> tuple[float, float]:
    """Return the maximum `depth` on `chord`, and the lower of the maxima on its two sides."""
    chord_peak = negative_peak = positive_peak = 0.0
    for y in range(box[0], box[2]):
        for x in range(box[1], box[3]):
            if labels[y, x] == label:
                distance, value = _compute_chord_distance(chord, y, x), depth[y, x] / MAX_DEPTH
                if distance > _OFF_CHORD_PX:
                    positive_peak = max(positive_peak, value)
                elif distance < -_OFF_CHORD_PX:
                    negative_peak = max(negative_peak, value)
                elif abs(distance) < _ON_CHORD_PX:
                    chord_peak = max(chord_peak, value)
    return chord_peak, min(negative_peak, positive_peak)


@compile_kernel(
    "f8[:, ::1](u1[:, ::1], u2[:, ::1], i4[:, ::1], i4[:, ::1], i4[::1], i8[::1], "
    "f4[:, :, ::1], f8, i8, f8)"
)
def propose_cuts(
    inside: Array,
    depth: Array,
    labels: Array,
    boxes: Array,
    seed_rows: Array,
    candidates: Array,
    templates: Array,
    level: float,
    chord_steps: int,
    angle: float,
) -> Array:
    """Return a row of `Cuts` for each of `candidates`, between corners sharper than `angle`."""
    cuts, phi = np.zeros((len(candidates), 7)), np.empty((MAX_SIDE + 2) ** 2, np.float32)
    points, turns = np.empty((_MAX_POINTS, 2)), np.empty(_MAX_POINTS)
    for k in range(len(candidates)):
        label, box, cut = candidates[k], boxes[candidates[k]], cuts[k]
        width = _extract_label(inside, labels, label, box, level, phi)
        count = contours.trace_largest_contour(phi, width, seed_rows[label] - box[0] + 1, points)
        for i in range(count):
            turns[i] = compute_inward_turn(points, count, i, chord_steps)
        i, j = _find_neck(points, count, turns, np.pi - angle)
        if i < 0 or count < 4 * chord_steps:
            continue
        cut[0], cut[1] = points[i, 0] + box[1] - 1, points[i, 1] + box[0] - 1
        cut[2], cut[3] = points[j, 0] + box[1] - 1, points[j, 1] + box[0] - 1
        split_error = _compute_arc_error(templates, points, count, i, j - i)
        split_error += _compute_arc_error(templates, points, count, j, count - j + i)
        cut[4] = _compute_arc_error(templates, points, count, 0, count) / split_error
        cut[5], cut[6] = _find_peak_depths(depth, labels, label, box, cut)
    return cuts


@compile_kernel("void(u2[:, ::1], i4[:, ::1], i4[:, ::1], i4[::1], i8[:, ::1], f8[:, ::1])")
def apply_cuts(
    depth: Array, labels: Array, boxes: Array, seed_rows: Array, pairs: Array, chords: Array
) -> None:
    """Move the pixels on the positive side of each chord from the first label to the second."""
    for k in range(len(pairs)):
        top, left, bottom, right = boxes[pairs[k, 0]]
        peaks = np.full(2, -1)
        for label in pairs[k]:
            boxes[label, 0] = boxes[label, 1] = 2**30
            boxes[label, 2] = boxes[label, 3] = 0
        for y in range(top, bottom):
            for x in range(left, right):
                if labels[y, x] == pairs[k, 0]:
                    side = int(_compute_chord_distance(chords[k], y, x) > 0)
                    label = labels[y, x] = pairs[k, side]
                    boxes[label, 0], boxes[label, 2] = min(boxes[label, 0], y), y + 1
                    boxes[label, 1] = min(boxes[label, 1], x)
                    boxes[label, 3] = max(boxes[label, 3], x + 1)
                    if depth[y, x] > peaks[side]:
                        peaks[side], seed_rows[label] = depth[y, x], y
