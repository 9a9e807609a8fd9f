"""Joining of ImageScope pen strokes into outlines, for regions larger than the viewport."""

from collections.abc import Sequence

import numpy as np
import shapely

from wsi.types import Array

# The maximum gap between two strokes, as a fraction of the distance between either one's own ends.
_MAX_GAP_FRACTION = 0.25


def join_strokes(strokes: Sequence[Array]) -> dict[int, Array]:
    """Return the (n, 2) x, y vertices of each outline, keyed by the index of its first stroke.

    Strokes that connect end to end into a ring form one outline. Other strokes are unchanged.
    """
    end_pairs, outline_by_index = _pair_stroke_ends(strokes), dict(enumerate(strokes))
    for first_index in range(len(strokes)):
        if first_index in outline_by_index and (ring := _trace_ring(first_index, end_pairs)):
            points = np.concatenate(
                [strokes[i][::-1] if is_reversed else strokes[i] for i, is_reversed in ring]
            )
            # A stroke and its duplicate form a ring of zero area.
            if shapely.Polygon(points).buffer(0).area > 0:
                for index, _ in ring[1:]:
                    del outline_by_index[index]
                outline_by_index[first_index] = points
    return outline_by_index


def _pair_stroke_ends(strokes: Sequence[Array]) -> dict[int, int]:
    """Map each end to its mutual nearest neighbor. Stroke i has the ends 2i and 2i + 1."""
    from scipy.spatial import KDTree

    if len(strokes) < 2:
        return {}
    ends = np.concatenate([stroke[[0, -1]] for stroke in strokes])
    chord_lengths = np.hypot(*(ends[::2] - ends[1::2]).T)
    gaps, neighbors = KDTree(ends).query(ends, 2)
    # If two ends coincide, the query may return them in either order.
    nearest = [
        int(second if first == end else first) for end, (first, second) in enumerate(neighbors)
    ]
    return {
        end: neighbor
        for end, neighbor in enumerate(nearest)
        if nearest[neighbor] == end
        and gaps[end, 1] < _MAX_GAP_FRACTION * min(chord_lengths[[end // 2, neighbor // 2]])
    }


def _trace_ring(first_index: int, end_pairs: dict[int, int]) -> list[tuple[int, bool]]:
    """Return (stroke index, is reversed) along the ring from `first_index`, or [] if it is open."""
    ring = [(first_index, False)]
    exit_end = 2 * first_index + 1
    while (entry_end := end_pairs.get(exit_end)) is not None:
        if entry_end == 2 * first_index:
            return ring
        index, is_reversed = divmod(entry_end, 2)
        ring.append((index, bool(is_reversed)))
        exit_end = 2 * index + 1 - is_reversed
    return []
