"""Run-length encoding of connected vessel bodies (clusters), which may span any number of tiles.

The map step analyzes the clusters entirely inside a tile and outputs the runs of the others. The
reduce step merges those runs and analyzes them with the same code, so results are independent of
tiling.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from wsi.imaging.boxes import Box
from wsi.imaging.spans import (
    compute_row_major_keys,
    compute_span_lengths,
    connect_spans,
    find_spans,
)
from wsi.jit import compile_kernel
from wsi.types import Array
from wsi.vessels.evidence import BODY

# A cluster with a larger bounding box (5 x 5 mm) is split along a lattice, to bound memory.
_MAX_BOX_PX = 25_000_000
_LATTICE = 4000
_ATLAS_PX, _ATLAS_WIDTH, _GUTTER = 2_000_000, 1024, 2


class Runs(NamedTuple):
    """Spans as (row, start column, end column), and their concatenated pixel values."""

    spans: Array
    values: Array

    def select(self, mask: Array) -> Runs:
        return Runs(
            self.spans.compress(mask, 0), self.values[mask.repeat(compute_span_lengths(self.spans))]
        )


class ClusterAtlas(NamedTuple):
    """Clusters packed into one image, so that one image operation processes each independently."""

    image: Array
    frames: Array
    """The (top, left) of each cluster in the atlas, in row-major shelf order."""
    shifts: Array
    """The (row, column) offset of each cluster from atlas to slide coordinates."""

    def find_clusters(self, rows: Array, columns: Array) -> Array:
        """Return the index of the cluster at each atlas position (`rows`, `columns`)."""
        tops = np.unique(self.frames[:, 0])
        shelf = tops[np.searchsorted(tops, rows, "right") - 1]
        width = self.image.shape[1]
        starts = self.frames[:, 0] * width + self.frames[:, 1]
        return np.searchsorted(starts, shelf * width + columns, "right") - 1


def encode_runs(image: Array, top: int, left: int) -> Runs:
    """Encode the body pixels of the evidence image `image`, whose origin is (`top`, `left`)."""
    image = np.ascontiguousarray(image)
    spans = find_spans(image, BODY)
    return Runs(spans + np.array([top, left, left], np.int32), _gather_values(spans, image))


def concatenate_runs(run_sets: Sequence[Runs]) -> Runs:
    spans = np.concatenate([np.empty((0, 3), np.int32), *(runs.spans for runs in run_sets)])
    return Runs(spans, np.concatenate([np.empty(0, np.uint8), *(runs.values for runs in run_sets)]))


def _label_clusters(spans: Array) -> tuple[Array, Array]:
    """Return each span's 8-connected cluster, and each cluster's (top, left, bottom, right)."""
    order = np.argsort(compute_row_major_keys(spans[:, 0], spans[:, 1]), kind="stable")
    cluster = np.empty(len(spans), np.int32)
    cluster[order], boxes = connect_spans(spans.take(order, 0), True)
    return cluster, boxes


def split_at_edges(runs: Runs, box: Box) -> tuple[Runs, Runs]:
    """Split `runs` into the clusters that do not touch the edges of `box`, and those that do."""
    cluster, boxes = _label_clusters(runs.spans)
    crossing = (boxes == box).any(1)[cluster]
    return runs.select(~crossing), runs.select(crossing)


def split_at_rows(runs: Runs, top: float, bottom: float) -> tuple[Runs, Runs]:
    """Split `runs` into the clusters that cannot continue beyond these rows, and the rest."""
    cluster, boxes = _label_clusters(runs.spans)
    is_closed = ((boxes[:, 0] > top) & (boxes[:, 2] < bottom))[cluster]
    return runs.select(is_closed), runs.select(~is_closed)


def pack_atlases(runs: Runs) -> Iterator[ClusterAtlas]:
    """Yield all clusters of `runs`, packed into atlases of about `_ATLAS_PX` pixels."""
    cluster, boxes = _label_clusters(runs.spans)
    sizes = (boxes[:, 2:] - boxes[:, :2]).astype(np.int64)
    if (oversized := sizes.prod(1) > _MAX_BOX_PX).any():
        yield from pack_atlases(runs.select(~oversized[cluster]))
        for cluster_index in np.flatnonzero(oversized):
            yield from _split_large_cluster(
                runs.select(cluster == cluster_index), Box(*boxes[cluster_index].tolist())
            )
        return
    if not len(boxes):
        return
    order = np.argsort(-sizes[:, 0], kind="stable")
    group = (sizes[order] + _GUTTER).prod(1).cumsum() // _ATLAS_PX
    for cluster_indices in np.split(order, np.flatnonzero(np.diff(group)) + 1):
        origins, shape = _pack_on_shelves(sizes[cluster_indices])
        atlas_index = np.full(len(boxes), -1, np.int32)
        atlas_index[cluster_indices] = np.arange(len(cluster_indices))
        atlas = ClusterAtlas(
            np.zeros(shape, np.uint8), origins, boxes[cluster_indices, :2] - origins
        )
        _paint_runs(*runs, atlas_index[cluster], atlas.shifts, atlas.image)
        yield atlas


def _split_large_cluster(runs: Runs, box: Box) -> Iterator[ClusterAtlas]:
    """Split one oversized cluster into lattice blocks, and yield the atlases of each block."""
    atlas_index = np.zeros(len(runs.spans), np.int32)
    for block in box.iterate_blocks(_LATTICE):
        image = np.zeros(block.shape, np.uint8)
        _paint_runs(*runs, atlas_index, np.array([[block.top, block.left]], np.int64), image)
        yield from pack_atlases(encode_runs(image, block.top, block.left))


def _pack_on_shelves(sizes: Array) -> tuple[Array, tuple[int, int]]:
    """Pack boxes of `sizes`, sorted by descending height; return their origins and the shape."""
    widths = sizes[:, 1] + _GUTTER
    width = max(min(_ATLAS_WIDTH, int(widths.sum())), int(widths.max()))
    origins, top, left, bottom = [], _GUTTER, _GUTTER, 0
    for height, length in (sizes + _GUTTER).tolist():
        if left + length > width + _GUTTER:
            top, left = bottom, _GUTTER
        origins.append((top, left))
        left, bottom = left + length, max(bottom, top + height)
    return np.array(origins, np.int64), (bottom, width + _GUTTER)


@compile_kernel("u1[::1](i4[:, ::1], u1[:, ::1])")
def _gather_values(spans: Array, image: Array) -> Array:
    values, offset = np.empty((spans[:, 2] - spans[:, 1]).sum(), np.uint8), np.uint64(0)
    for run in range(len(spans)):
        row = np.uint64(spans[run, 0])
        for column in range(np.uint64(spans[run, 1]), np.uint64(spans[run, 2])):
            values[offset], offset = image[row, column], offset + np.uint64(1)
    return values


@compile_kernel("void(i4[:, ::1], u1[::1], i4[::1], i8[:, ::1], u1[:, ::1])")
def _paint_runs(
    spans: Array, values: Array, atlas_index: Array, shifts: Array, image: Array
) -> None:
    """Draw the runs whose `atlas_index` is not negative, clipped to `image`."""
    offset = 0
    for run in range(len(spans)):
        length = spans[run, 2] - spans[run, 1]
        if atlas_index[run] >= 0:
            row = spans[run, 0] - shifts[atlas_index[run], 0]
            left = spans[run, 1] - shifts[atlas_index[run], 1]
            if 0 <= row < image.shape[0]:
                for i in range(max(-left, 0), min(length, image.shape[1] - left)):
                    image[np.uint64(row), np.uint64(left + i)] = values[np.uint64(offset + i)]
        offset += length
