"""The H-score and the hot spot of a nuclear stain."""

from typing import NamedTuple

import numpy as np
import scipy

from wsi.types import Array

_QUERY_BATCH_SIZE = 2000
_REFINED_FIELDS, _TRIALS_PER_FIELD = 4, 60


class HotSpot(NamedTuple):
    """A circle and its fraction of positive nuclei, in the units of the searched points."""

    x: float
    y: float
    radius: float
    positive_fraction: float


def compute_h_score(levels: Array) -> float:
    """Return the H-score (0 to 300) of the DAB `levels` (0 to 3)."""
    return 100 * float(levels.mean())


def find_hot_spot(points: Array, positive: Array, nucleus_count: int) -> HotSpot | None:
    """Return the circle of `nucleus_count` points with the most `positive` ones.

    Circles are centered on points. The search evaluates a coarse sample and then refines the best
    candidates. Returns None if there are fewer than `nucleus_count` points.
    """
    if len(points) < nucleus_count:
        return None
    tree = scipy.spatial.KDTree(points, balanced_tree=False)

    def select_best_centers(centers: Array, count: int) -> Array:
        batches = np.array_split(centers, len(centers) // _QUERY_BATCH_SIZE + 1)
        positive_counts = np.concatenate(
            [positive[tree.query(points[batch], nucleus_count)[1]].sum(1) for batch in batches]
        )
        return centers[np.argsort(-positive_counts, kind="stable")[:count]]

    # `tree.indices` is in spatial order, so a strided slice is a uniform sample.
    centers = select_best_centers(tree.indices[:: max(nucleus_count // 5, 1)], _REFINED_FIELDS)
    for neighbor_count, best_count in (
        (nucleus_count, 2),
        (min(_TRIALS_PER_FIELD, nucleus_count), 1),
    ):
        candidates = tree.query(points[centers], neighbor_count)[1][
            :, :: max(neighbor_count // _TRIALS_PER_FIELD, 1)
        ]
        centers = select_best_centers(np.unique(candidates), best_count)
    distances, indices = tree.query(points[centers[0]], nucleus_count)
    x, y = points[centers[0]].tolist()
    return HotSpot(x, y, float(distances[-1]), float(positive[indices].mean()))
