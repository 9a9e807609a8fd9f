"""Run-length encoded masks. A span is (row, start column, end column), in row-major order.

The cost of an operation is proportional to the area of the mask, not that of the image.
"""

from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from wsi.imaging.watershed import find_root
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

_WORD_BITS = 64


class SpanComponents(NamedTuple):
    """The connected components of a mask, numbered from 0 in row-major order."""

    spans: Array
    component_indices: Array
    """The component index of each span."""
    boxes: Array
    """The (top, left, bottom, right) of each component."""

    def get_component_indices(self, rows: Array, columns: Array) -> Array:
        """Return the component index of each foreground pixel (`rows`, `columns`)."""
        starts = compute_row_major_keys(self.spans[:, 0], self.spans[:, 1])
        return self.component_indices[
            np.searchsorted(starts, compute_row_major_keys(rows, columns), "right") - 1
        ]

    def sum_by_component(self, per_span: Array) -> Array:
        """Return the sum of the values `per_span` for each component."""
        return np.bincount(self.component_indices, per_span, len(self.boxes))

    def compute_areas(self) -> Array:
        """Return the pixel count of each component."""
        return self.sum_by_component(compute_span_lengths(self.spans))

    def count_matching_pixels(self, image: Array, bits: int) -> Array:
        """Count the pixels of each component that have any of `bits` set in the uint8 `image`."""
        return self.sum_by_component(_count_matching_pixels(self.spans, image, bits))


def compute_span_lengths(spans: Array) -> Array:
    """Return the pixel count of each of `spans`."""
    return spans[:, 2] - spans[:, 1]


def compute_row_major_keys(rows: Array, columns: Array) -> Array:
    """Return int64 keys that sort the pixels (`rows`, `columns`) in row-major order."""
    return (rows.astype(np.int64) << 32) + columns


def find_components(image: Array, bits: int) -> SpanComponents:
    """Return the 4-connected components of the pixels of `image` that have any of `bits` set."""
    spans = find_spans(image, bits)
    return SpanComponents(spans, *connect_spans(spans, False))


@compile_kernel("i4[:, ::1](u1[:, ::1], u1)")
def find_spans(image: Array, bits: int) -> Array:
    """Return the spans of the pixels of `image` that have any of `bits` set."""
    height, width = image.shape
    spans, count = np.empty((height * (width // 2 + 1), 3), np.int32), 0
    line, ends = np.zeros(width + 2, np.bool_), np.empty(width + 2, np.int32)
    for row in range(height):
        values, inner = image[row], line[1:]
        for column in range(width):
            inner[column] = values[column] & bits != 0
        for end in range(0, find_transitions(line, ends), 2):
            spans[count, 0], spans[count, 1], spans[count, 2] = row, ends[end], ends[end + 1]
            count += 1
    return spans[:count].copy()


@compile_step
def find_transitions(line: Array, indices: Array) -> int:
    """Write to `indices` each position where `line` changes value; return their count."""
    count, shifted = 0, line[1:]
    for start in range(0, len(shifted), _WORD_BITS):
        current_values, next_values, difference_bits = line[start:], shifted[start:], np.uint64(0)
        for i in range(min(_WORD_BITS, len(next_values))):
            difference_bits |= np.uint64(current_values[i] != next_values[i]) << np.uint64(i)
        while difference_bits:
            indices[count], count = start + trailing_zeros(difference_bits), count + 1
            difference_bits &= difference_bits - np.uint64(1)
    return count


@compile_kernel("Tuple((i4[::1], i4[:, ::1]))(i4[:, ::1], b1)")
def connect_spans(spans: Array, diagonal: bool) -> tuple[Array, Array]:
    """Return the component index of each of `spans`, and the bounding box of each component.

    `diagonal` selects 8-connectivity. Adjacent spans in one row are also connected.
    """
    parent = np.arange(len(spans)).astype(np.int32)
    # The first span that can touch the current one, and the column overlap that connects two.
    first_candidate, overlap = 0, 0 if diagonal else 1
    for span in range(len(spans)):
        row, start, stop = spans[span, 0], spans[span, 1] + overlap, spans[span, 2] - overlap
        while spans[first_candidate, 0] < row - 1 or (
            spans[first_candidate, 0] < row and spans[first_candidate, 2] < start
        ):
            first_candidate += 1
        for other in range(first_candidate, span):
            if spans[other, 0] == row or spans[other, 1] > stop:
                break
            parent[find_root(parent, span)] = find_root(parent, other)
        if span and spans[span - 1, 0] == row and spans[span - 1, 2] == spans[span, 1]:
            parent[find_root(parent, span)] = find_root(parent, span - 1)
    return _number_components(spans, parent)


@compile_step
def _number_components(spans: Array, parent: Array) -> tuple[Array, Array]:
    """Return consecutive component indices and bounding boxes from the union-find `parent`."""
    index_by_root = np.full(len(spans), -1, np.int32)
    component_indices = np.empty(len(spans), np.int32)
    boxes, count = np.empty((len(spans), 4), np.int32), 0
    for span in range(len(spans)):
        row, start, stop = spans[span, 0], spans[span, 1], spans[span, 2]
        root_span = find_root(parent, span)
        if index_by_root[root_span] < 0:
            boxes[count, 0], boxes[count, 1], boxes[count, 3] = row, start, stop
            index_by_root[root_span], count = count, count + 1
        index = component_indices[span] = index_by_root[root_span]
        boxes[index, 1], boxes[index, 2] = min(boxes[index, 1], start), row + 1
        boxes[index, 3] = max(boxes[index, 3], stop)
    return component_indices, boxes[:count].copy()


@compile_kernel("i4[::1](i4[:, ::1], u1[:, ::1], u1)")
def _count_matching_pixels(spans: Array, image: Array, bits: int) -> Array:
    counts = np.empty(len(spans), np.int32)
    for span in range(len(spans)):
        row, count = np.uint64(spans[span, 0]), 0
        for column in range(np.uint64(spans[span, 1]), np.uint64(spans[span, 2])):
            count += image[row, column] & bits != 0
        counts[span] = count
    return counts


@compile_kernel("void(i4[:, ::1], i4[::1], i4[:, ::1])")
def fill_spans(spans: Array, values: Array, image: Array) -> None:
    """Write the nonzero `values`, one per span, into `image`."""
    for span in range(len(spans)):
        row, value = np.uint64(spans[span, 0]), values[span]
        if value:
            for column in range(np.uint64(spans[span, 1]), np.uint64(spans[span, 2])):
                image[row, column] = value
