"""Moments, pixel counts and maximum depth of every label, in one pass over an atlas."""

import numpy as np

from wsi.imaging.spans import find_transitions
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array
from wsi.vessels.evidence import CONFIDENT_CORE, NEAR_RED, STRONG_STAIN, WALL

_MOMENTS = "area", "x", "y", "xx", "xy", "yy"
SUMS = *_MOMENTS, "wall", "rim", "near_red", "confident", "lumen"
# Step costs of the 5-7-11 chamfer distance.
_STRAIGHT, _DIAGONAL, _KNIGHT = 5, 7, 11


@compile_kernel("Tuple((i8[:, ::1], i4[:, ::1], f8[::1]))(i4[:, ::1], u1[:, ::1], i8)")
def measure_labels(labels: Array, image: Array, count: int) -> tuple[Array, Array, Array]:
    """Return each label's `SUMS`, bounding box, and maximum distance from its outline."""
    height, width = labels.shape
    sums, boxes = np.zeros((count, len(SUMS)), np.int64), np.zeros((count, 4), np.int32)
    boxes[:, :2] = 2**30
    depth, ends = np.zeros((height, width), np.uint16), np.empty(width, np.int32)
    interior, interior_count = np.empty(labels.size, np.int32), np.int64(0)
    for y in range(1, height - 1):
        _mark_rims(labels[y - 1], labels[y], labels[y + 1], depth[y])
        for end in range(find_transitions(labels[y], ends) - 1):
            start, stop = ends[end] + 1, ends[end + 1] + 1
            label = labels[y, start]
            if label:
                _add_moments(sums[label], y, start, stop)
                interior_count = _add_pixel_counts(
                    sums[label], image, depth, y, start, stop, interior, interior_count
                )
                boxes[label, 0], boxes[label, 2] = min(boxes[label, 0], y), y + 1
                boxes[label, 1], boxes[label, 3] = (
                    min(boxes[label, 1], start),
                    max(boxes[label, 3], stop),
                )
    return (
        sums,
        boxes,
        _compute_max_depths(labels.ravel(), depth.ravel(), width, interior[:interior_count], count),
    )


@compile_step
def _mark_rims(above: Array, line: Array, below: Array, depth: Array) -> None:
    up, center, right, down, out = above[1:], line[1:], line[2:], below[1:], depth[1:]
    for x in range(len(right)):
        label = center[x]
        out[x] = _STRAIGHT * (
            (up[x] != label) | (line[x] != label) | (right[x] != label) | (down[x] != label)
        )


@compile_step
def _add_moments(sums: Array, y: int, start: int, stop: int) -> None:
    """Add the `_MOMENTS` of one span to `sums`, in closed form."""
    length = stop - start
    sum_x = length * (start + stop - 1) // 2
    sums[0] += length
    sums[1] += sum_x
    sums[2] += length * y
    sums[3] += start * (2 * sum_x - length * start) + length * (length - 1) * (2 * length - 1) // 6
    sums[4] += sum_x * y
    sums[5] += length * y * y


@compile_step
def _add_pixel_counts(
    sums: Array,
    image: Array,
    rims: Array,
    y: int,
    start: int,
    stop: int,
    interior: Array,
    interior_count: int,
) -> int:
    """Add a span's pixel counts to `sums`, and append its non-rim pixels to `interior`.

    Return the updated `interior_count`.
    """
    wall = rim = near_red = confident = lumen = 0
    row = np.uint64(y)
    for x in range(np.uint64(start), np.uint64(stop)):
        bits, on_rim = image[row, x], rims[row, x] != 0
        wall += bits & WALL != 0
        rim += on_rim
        near_red += on_rim & (bits & NEAR_RED != 0)
        confident += bits & (CONFIDENT_CORE | STRONG_STAIN) != 0
        lumen += (not on_rim) & (bits & WALL == 0)
        interior[np.uint64(interior_count)] = y * image.shape[1] + np.int64(x)
        interior_count += not on_rim
    for index, count in enumerate((wall, rim, near_red, confident, lumen), len(_MOMENTS)):
        sums[index] += count
    return interior_count


@compile_step
def _compute_max_depths(
    labels: Array, depth: Array, width: int, interior: Array, count: int
) -> Array:
    """Return each label's maximum chamfer distance from the rim, accurate to 2%."""
    for i in interior:
        depth[np.uint64(i)] = _propagate_depth(depth, i, -width, -1)
    max_depths = np.full(count, _STRAIGHT)
    for i in interior[::-1]:
        index = np.uint64(i)
        depth[index] = min(depth[index], _propagate_depth(depth, i, width, 1))
        if depth[index] > max_depths[labels[index]]:
            max_depths[labels[index]] = depth[index]
    return max_depths / _STRAIGHT


@compile_step
def _propagate_depth(depth: Array, i: int, row: int, column: int) -> int:
    """Return the minimum depth of pixel `i` over the half of the chamfer mask on one side."""

    def read_depth(offset: int) -> int:
        return int(depth[np.uint64(i + offset)])

    diagonal = min(read_depth(row - 1), read_depth(row + 1)) + _DIAGONAL
    knight = (
        min(
            read_depth(row - 2),
            read_depth(row + 2),
            read_depth(2 * row - 1),
            read_depth(2 * row + 1),
        )
        + _KNIGHT
    )
    return min(min(diagonal, knight, read_depth(row) + _STRAIGHT), read_depth(column) + _STRAIGHT)
