"""Watershed segmentation of a height image, with merging of basins across shallow saddles."""

from typing import NamedTuple

import numpy as np

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array


class Basins(NamedTuple):
    """Watershed basins, of which 0 is the background. Pixel positions are flat indices."""

    labels: Array
    peak_pixels: Array
    """The highest pixel of each basin."""
    first_pixels: Array
    """The first pixel of each basin in row-major order."""
    area: Array
    saddles: Array
    """Rows of (basin, basin, height) for adjacent pixels of two basins, by descending height."""


def find_basins(inside: Array, depth: Array, threshold: float) -> Basins:
    """Return a basin for each peak of uint16 `depth`, where uint8 `inside` > `threshold`."""
    labels = np.zeros(depth.shape, np.int32)
    peak, first, area, saddles = _label_basins(inside, depth, threshold, labels)
    order = np.argsort((65535 - saddles[:, 2]).astype(np.uint16), kind="stable")
    return Basins(labels, peak, first, area, saddles[order])


@compile_step
def _find_highest_neighbor(
    pixel: int, width: int, inside: Array, depth: Array, threshold: float
) -> int:
    """Return the highest of `pixel` and its four neighbors. The greatest index breaks ties."""
    best = pixel
    for neighbor in (pixel - width, pixel - 1, pixel + 1, pixel + width):
        is_higher = depth[neighbor] > depth[best] or (
            depth[neighbor] == depth[best] and neighbor > best
        )
        if is_higher and inside[neighbor] > threshold:
            best = neighbor
    return best


@compile_kernel(
    "Tuple((i4[::1], i4[::1], i4[::1], i4[:, ::1]))(u1[:, ::1], u2[:, ::1], f8, i4[:, ::1])"
)
def _label_basins(
    inside: Array, depth: Array, threshold: float, labels: Array
) -> tuple[Array, ...]:
    """Label each pixel with the peak of its steepest ascent. The border must be background."""
    width = labels.shape[1]
    inside, depth, labels = inside.ravel(), depth.ravel(), labels.ravel()
    # The buffers have their worst-case size; only pages that are written use memory.
    max_basins = len(labels) // 2 + 1
    peak, first = np.empty(max_basins, np.int32), np.empty(max_basins, np.int32)
    area, path = np.empty(max_basins, np.int32), np.empty(len(labels), np.int32)
    saddles = np.empty((2 * len(labels), 3), np.int32)
    peak[0] = first[0] = area[0] = 0
    count, saddle_count = 1, 0
    for pixel in range(width, len(labels) - width):
        if inside[pixel] <= threshold:
            continue
        current, length = pixel, 0
        while labels[current] == 0:
            path[length] = current
            length += 1
            higher = _find_highest_neighbor(current, width, inside, depth, threshold)
            if higher == current:
                labels[current], peak[count], first[count], area[count] = count, current, pixel, 0
                count += 1
            current = higher
        label = labels[current]
        area[label] += length
        for i in range(length):
            labels[path[i]] = label
        for neighbor in (pixel - width, pixel - 1):
            if labels[neighbor] and labels[neighbor] != labels[pixel]:
                saddles[saddle_count, 0], saddles[saddle_count, 1] = labels[neighbor], labels[pixel]
                saddles[saddle_count, 2] = min(depth[neighbor], depth[pixel])
                saddle_count += 1
    return (
        peak[:count].copy(),
        first[:count].copy(),
        area[:count].copy(),
        saddles[:saddle_count].copy(),
    )


@compile_step
def find_root(parent: Array, member: int) -> int:
    """Return the union-find root of `member`, and apply path halving to `parent`."""
    while parent[member] != member:
        parent[member] = parent[parent[member]]
        member = parent[member]
    return member


@compile_kernel("i4[::1](i4[:, ::1], u2[::1], f8[::1])")
def merge_basins(saddles: Array, height: Array, max_prominence: Array) -> Array:
    """Merge basins of low prominence, and return the root basin of each.

    A basin is merged if its `height` exceeds a saddle by at most the fraction `max_prominence` of
    that height. Both arrays have one value per basin.
    """
    parent = np.arange(len(height)).astype(np.int32)
    for i in range(len(saddles)):
        low, high = find_root(parent, saddles[i, 0]), find_root(parent, saddles[i, 1])
        if (height[low], high) > (height[high], low):
            low, high = high, low
        if low != high and height[low] - saddles[i, 2] <= max_prominence[low] * height[low]:
            parent[low] = high
    for basin in range(len(parent)):
        parent[basin] = find_root(parent, basin)
    return parent


@compile_kernel("i4[:, ::1](i4[:, ::1], i4[::1], i8)")
def remap_labels(labels: Array, new_label: Array, count: int) -> Array:
    """Map `labels` through `new_label` in place; return the boxes of the labels 0 to `count`."""
    boxes = np.zeros((count + 1, 4), np.int32)
    boxes[:, :2] = 2**30
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            if labels[row, column]:
                label = labels[row, column] = new_label[labels[row, column]]
                boxes[label, 0], boxes[label, 2] = min(boxes[label, 0], row), row + 1
                boxes[label, 1] = min(boxes[label, 1], column)
                boxes[label, 3] = max(boxes[label, 3], column + 1)
    return boxes


def compute_label_boxes(labels: Array, count: int) -> Array:
    """Return (top, left, bottom, right) for each of the labels 0 to `count`."""
    return remap_labels(labels, np.arange(count + 1, dtype=np.int32), count)
