"""Selection of non-overlapping circles with the maximum total weight.

Greedy selection is not monotonic: one more vessel can move the first circle onto the second and
lower the total. The optimal total never decreases.
"""

import numpy as np

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

# The search is exhaustive, so its cost is exponential in this count.
_MAX_EXACT_COUNT = 3


def select_circles(circles: Array, weights: Array, count: int) -> list[int]:
    """Return the indices of up to `count` disjoint circles with the maximum sum of `weights`.

    `circles` has rows of (x, y, radius, fragment); circles on different fragments never overlap.
    Circles after the third are selected greedily. The result is sorted by descending weight.
    """
    selected: list[int] = []
    for exact_count in range(min(count, _MAX_EXACT_COUNT), 1, -1):
        if selected := _select_optimal(circles, weights, exact_count):
            break
    # Reselect each circle to apply the tie-breaking rule of `_select_next`.
    for index in range(len(selected)):
        selected[index : index + 1] = _select_next(
            circles, weights, selected[:index] + selected[index + 1 :]
        )
    return sorted(
        _extend_greedily(circles, weights, selected, count), key=lambda row: -weights[row]
    )


def _select_optimal(circles: Array, weights: Array, count: int) -> list[int]:
    """Return the optimal `count` (2 or 3) disjoint circles, or [] if that many do not fit."""
    rows, greedy_rows = np.arange(len(weights)), _extend_greedily(circles, weights, [], count)
    if len(greedy_rows) == count:
        # Prune circles that cannot reach the greedy total even with the maximum weight for the
        # others.
        rows = rows[weights >= weights[greedy_rows].sum() - (count - 1) * weights.max() - 1e-6]
    rows = rows[np.argsort(-weights[rows], kind="stable")]
    best_indices = _search_optimum(circles[rows], weights[rows], count == 3)[:count]
    return [] if best_indices[0] < 0 else [int(rows[i]) for i in best_indices]


def _extend_greedily(circles: Array, weights: Array, selected: list[int], count: int) -> list[int]:
    while len(selected) < count and (next_rows := _select_next(circles, weights, selected)):
        selected = selected + next_rows
    return selected


def _select_next(circles: Array, weights: Array, selected: list[int]) -> list[int]:
    """Return the index of the maximum-weight circle disjoint from `selected`, as a list, or []."""
    candidates = np.flatnonzero(_find_disjoint(circles, circles[selected]))
    if not len(candidates):
        return []
    ties = candidates[weights[candidates] == weights[candidates].max()]
    # Break ties by distance to the tied circles' centroid, which centers the circle on its vessels.
    centers = circles[ties, :2]
    return [int(ties[np.square(centers - centers.mean(0)).sum(1).argmin()])]


@compile_step
def _are_disjoint(first_circles: Array, i: int, second_circles: Array, j: int) -> bool:
    squared = (first_circles[i, 0] - second_circles[j, 0]) ** 2 + (
        first_circles[i, 1] - second_circles[j, 1]
    ) ** 2
    return bool(
        first_circles[i, 3] != second_circles[j, 3]
        or squared >= (first_circles[i, 2] + second_circles[j, 2]) ** 2
    )


@compile_kernel("b1[::1](f8[:, ::1], f8[:, ::1])")
def _find_disjoint(circles: Array, others: Array) -> Array:
    is_disjoint = np.ones(len(circles), np.bool_)
    for j in range(len(others)):
        for i in range(len(circles)):
            is_disjoint[i] &= _are_disjoint(circles, i, others, j)
    return is_disjoint


@compile_kernel("UniTuple(i8, 3)(f8[:, ::1], f8[::1], b1)")
def _search_optimum(circles: Array, weights: Array, select_three: bool) -> tuple[int, int, int]:
    """Run branch and bound on `circles`, sorted by descending weight; return -1s if none fit."""
    best_total, best_indices = -1.0, (-1, -1, -1)
    for i in range(len(weights)):
        if (2 + select_three) * weights[i] <= best_total:
            break
        for j in range(i + 1, len(weights)):
            if weights[i] + (1 + select_three) * weights[j] <= best_total:
                break
            if not _are_disjoint(circles, i, circles, j):
                continue
            if not select_three:
                best_total, best_indices = weights[i] + weights[j], (i, j, -1)
                break
            for k in range(j + 1, len(weights)):
                if weights[i] + weights[j] + weights[k] <= best_total:
                    break
                if _are_disjoint(circles, j, circles, k) and _are_disjoint(circles, i, circles, k):
                    best_total, best_indices = weights[i] + weights[j] + weights[k], (i, j, k)
    return best_indices
