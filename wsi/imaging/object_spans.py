"""The pixels of many objects as spans, (row, start column, end column). Objects may overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from wsi.imaging.spans import compute_span_lengths, connect_spans
from wsi.jit import compile_kernel
from wsi.types import Array


@dataclass(frozen=True)
class ObjectSpans:
    """Object i has the int32 ``spans[offsets[i] : offsets[i + 1]]``, in row-major order."""

    spans: Array
    offsets: Array

    @classmethod
    def from_lengths(cls, spans: Array, span_counts: Array) -> Self:
        """Return the objects that have `span_counts` consecutive `spans` each."""
        offsets = np.zeros(len(span_counts) + 1, np.int64)
        np.cumsum(span_counts, out=offsets[1:])
        return cls(np.ascontiguousarray(spans, np.int32), offsets)

    @classmethod
    def from_keys(cls, spans: Array, keys: Array) -> tuple[Self, Array]:
        """Group `spans` into one object per distinct key, in ascending order of `keys`.

        Also return the index in `spans` of the first span of each object.
        """
        order = np.argsort(keys, kind="stable")
        starts = find_run_starts(keys[order])
        return cls(spans.take(order, 0), np.append(starts, len(order))), order[starts]

    @classmethod
    def from_labels(cls, labels: Array, top: int = 0, left: int = 0) -> Self:
        """Return one object per positive value of `labels`, whose origin is (`top`, `left`)."""
        if not np.can_cast(labels.dtype, np.int32) and labels.max(initial=0) >= 2**31:
            ranks = np.unique(labels, return_inverse=True)[1]
            labels = np.where(labels > 0, ranks + 1, 0)
        spans, values = _find_label_spans(np.require(labels, np.int32, ["C", "W"]), top, left)
        return cls.from_keys(spans, values)[0]

    @classmethod
    def from_arrow(cls, column: pa.ChunkedArray) -> Self:
        """Return the objects of a column that `to_arrow` created."""
        lists = column.combine_chunks()
        spans = np.array(lists.flatten()).reshape(-1, 3)
        return cls.from_lengths(spans, lists.value_lengths().to_numpy() // 3)

    @classmethod
    def concatenate(cls, collections: Sequence[Self]) -> Self:
        return cls.from_lengths(
            np.concatenate([objects.spans for objects in collections]),
            np.concatenate([objects.span_counts for objects in collections]),
        )

    def to_arrow(self) -> pa.Array:
        return pa.LargeListArray.from_arrays(3 * self.offsets, self.spans.ravel())

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def span_counts(self) -> Array:
        return np.diff(self.offsets)

    @cached_property
    def object_indices(self) -> Array:
        """The index of the object of each span."""
        return np.arange(len(self)).repeat(self.span_counts)

    def select(self, is_selected: Array) -> Self:
        """Return the objects for which the boolean array `is_selected` is true."""
        spans = self.spans.compress(is_selected.repeat(self.span_counts), 0)
        return self.from_lengths(spans, self.span_counts[is_selected])

    def clip(self, boxes: Array) -> Self:
        """Clip each object to its (top, left, bottom, right) in `boxes`. It may become empty."""
        return type(self)(
            *_clip_spans(self.spans, self.offsets, np.require(boxes, np.int64, ["C", "W"]))
        )

    def compute_areas(self) -> Array:
        """Return the pixel count of each object."""
        return self._sum_by_object(compute_span_lengths(self.spans))

    def compute_centroids(self) -> Array:
        """Return the (x, y) of each object. Its sums are integers, so tiling cannot change it."""
        rows, starts, stops = self.spans.T.astype(np.int64)
        doubled_centers = starts + stops, 2 * rows + 1
        sums = [self._sum_by_object(center * (stops - starts)) for center in doubled_centers]
        return np.transpose(sums / (2 * self.compute_areas()))

    def compute_boxes(self) -> Array:
        """Return the (top, left, bottom, right) of each object. None may be empty."""
        (rows, starts, stops), first = self.spans.T, self.offsets[:-1]
        lefts, rights = np.minimum.reduceat(starts, first), np.maximum.reduceat(stops, first)
        return np.stack([rows[first], lefts, rows[self.offsets[1:] - 1] + 1, rights], 1)

    def label_components(self, diagonal: bool) -> Array:
        """Return for each span the index of its connected component within its object."""
        # Objects are stacked with an empty row between them, so that one pass labels them all.
        row_steps = np.minimum(np.diff(self.spans[:, 0], prepend=np.int32(0)), 2)
        row_steps[self.offsets[:-1][self.span_counts > 0]] = 2
        stacked_spans = self.spans.copy()
        stacked_spans[:, 0] = row_steps.cumsum()
        return connect_spans(stacked_spans, diagonal)[0]

    def split_components(self, diagonal: bool) -> tuple[Self, Array]:
        """Return the connected components of all objects, and the object index of each."""
        components, first_spans = self.from_keys(self.spans, self.label_components(diagonal))
        return components, self.object_indices[first_spans]

    def merge(self, keys: Array) -> Self:
        """Unite the disjoint objects that have the same of `keys`, in ascending order of `keys`."""
        span_keys = keys[self.object_indices]
        order = np.lexsort((self.spans[:, 1], self.spans[:, 0], span_keys))
        span_keys, (rows, starts, stops) = span_keys[order], self.spans.take(order, 0).T
        is_first = np.ones(len(order), np.bool_)
        is_first[1:] = (np.diff(span_keys) != 0) | (np.diff(rows) != 0) | (starts[1:] != stops[:-1])
        spans = np.stack([rows[is_first], starts[is_first], stops[np.roll(is_first, -1)]], 1)
        return self.from_keys(spans, span_keys[is_first])[0]

    def _sum_by_object(self, values: Array) -> Array:
        sums = np.zeros(len(values) + 1, np.int64)
        np.cumsum(values, out=sums[1:])
        return np.diff(sums[self.offsets])


def find_run_starts(values: Array) -> Array:
    """Return the index of the first element of each run of equal `values`."""
    is_first = np.ones(len(values), np.bool_)
    is_first[1:] = values[1:] != values[:-1]
    return np.flatnonzero(is_first)


def expand_ranges(starts: Array, stops: Array) -> tuple[Array, Array]:
    """Return the integers of all ranges [`starts`, `stops`), and the range index of each."""
    lengths = stops - starts
    range_indices = np.arange(len(lengths)).repeat(lengths)
    return np.arange(len(range_indices)) + (stops - lengths.cumsum())[range_indices], range_indices


@compile_kernel("Tuple((i4[:, ::1], i4[::1]))(i4[:, ::1], i8, i8)")
def _find_label_spans(labels: Array, top: int, left: int) -> tuple[Array, Array]:
    height, width = labels.shape
    spans, values = np.empty((labels.size, 3), np.int32), np.empty(labels.size, np.int32)
    count, edges = 0, np.zeros(width + 1, np.int32)
    for row in range(height):
        # Edges are collected without branches, because their positions are unpredictable.
        line, edge_count = labels[row], np.uint64(1)
        for column in range(np.uint64(1), np.uint64(width)):
            edges[edge_count] = column
            edge_count += np.uint64(line[column] != line[column - np.uint64(1)])
        edges[edge_count] = width
        for i in range(np.int64(edge_count)):
            if line[edges[i]] > 0:
                spans[count, 0], values[count] = top + row, line[edges[i]]
                spans[count, 1], spans[count, 2] = left + edges[i], left + edges[i + 1]
                count += 1
    return spans[:count].copy(), values[:count].copy()


@compile_kernel("Tuple((i4[:, ::1], i8[::1]))(i4[:, ::1], i8[::1], i8[:, ::1])")
def _clip_spans(spans: Array, offsets: Array, boxes: Array) -> tuple[Array, Array]:
    clipped_spans, clipped_offsets, count = np.empty_like(spans), np.zeros_like(offsets), 0
    for index in range(len(boxes)):
        for span in range(offsets[index], offsets[index + 1]):
            row = spans[span, 0]
            start, stop = max(spans[span, 1], boxes[index, 1]), min(spans[span, 2], boxes[index, 3])
            if boxes[index, 0] <= row < boxes[index, 2] and start < stop:
                clipped_spans[count, 0] = row
                clipped_spans[count, 1], clipped_spans[count, 2] = start, stop
                count += 1
        clipped_offsets[index + 1] = count
    return clipped_spans[:count], clipped_offsets
