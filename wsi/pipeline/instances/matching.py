"""Link the views that adjacent tiles have of one object, by their pixels near the seam."""

import numpy as np
import pyarrow as pa
import scipy

from wsi.imaging.object_spans import ObjectSpans, expand_ranges
from wsi.imaging.spans import compute_row_major_keys
from wsi.types import Array


class SeamMatcher:
    """Matches each seam as soon as both its tiles were added, so that few windows are in memory."""

    def __init__(self, has_overlap: bool) -> None:
        self._has_overlap = has_overlap
        self._pending: list[pa.Table] = []
        self._links = [np.zeros((0, 2), np.int32)]

    def add_windows(self, windows: pa.Table, first_view: int) -> None:
        """Add the `windows` of a part whose views are numbered from `first_view`."""
        view_indices = pa.array(windows["view"].to_numpy() + first_view)
        windows = windows.drop_columns("view").append_column("view", view_indices)
        windows = pa.concat_tables([*self._pending, windows])
        seams, is_second = windows["seam"].to_numpy(), windows["is_second"].to_numpy()
        is_ready = np.isin(seams, np.intersect1d(seams[is_second], seams[~is_second]))
        self._pending = [windows.filter(~is_ready).combine_chunks()]
        if is_ready.any():
            self._links.append(_match_components(windows.filter(is_ready), self._has_overlap))

    def get_links(self) -> Array:
        """Return the (n, 2) indices of the views that belong to the same object."""
        return np.concatenate(self._links)


def _match_components(windows: pa.Table, has_overlap: bool) -> Array:
    """Return the pairs of views whose components in `windows` match.

    Two components match if they share most of the smaller one and are each other's best match by
    intersection over union. Objects that touch share only a sliver, so they stay separate.
    """
    components = ObjectSpans.from_arrow(windows["spans"])
    pairs, shared_areas = _intersect_components(
        components, windows["seam"].to_numpy(), windows["is_second"].to_numpy()
    )
    areas = components.compute_areas()[pairs]
    iou = shared_areas / (areas.sum(1) - shared_areas)
    best_iou = np.zeros(len(components))
    np.maximum.at(best_iou, pairs.ravel(), iou.repeat(2))
    is_contained = 2 * shared_areas > areas.min(1)
    is_match = is_contained & (best_iou[pairs] == iou[:, None]).all(1)
    is_partial_match = windows["allows_partial_match"].to_numpy()[pairs].all(1)
    if has_overlap:
        # One tile can split what the other sees as one component.
        smaller_components = pairs[np.arange(len(pairs)), areas.argmin(1)]
        is_partial_match &= is_contained & ~np.isin(smaller_components, pairs[is_match])
    links: Array = windows["view"].to_numpy()[pairs[is_match | is_partial_match]]
    return links.astype(np.int32)


def _intersect_components(
    components: ObjectSpans, seams: Array, is_second: Array
) -> tuple[Array, Array]:
    """Return the (n, 2) components of opposite tiles that intersect, and their shared areas."""
    rows, starts, stops = components.spans.T
    seam_indices = np.unique(seams, return_inverse=True)[1][components.object_indices]
    lines = np.unique(compute_row_major_keys(seam_indices, rows), return_inverse=True)[1]
    start_keys, stop_keys = (compute_row_major_keys(lines, ends) for ends in (starts, stops))
    order = np.argsort(start_keys)
    start_keys, stop_keys = start_keys[order], stop_keys[order]
    # A span intersects the later spans that start before it ends.
    later, earlier = expand_ranges(
        np.arange(1, len(order) + 1), np.searchsorted(start_keys, stop_keys)
    )
    lengths = np.minimum(stop_keys[earlier], stop_keys[later]) - start_keys[later]
    pairs = np.sort(components.object_indices[order][np.stack([earlier, later], 1)])
    is_opposite = is_second[pairs[:, 0]] != is_second[pairs[:, 1]]
    shared_areas = scipy.sparse.coo_array(
        (lengths[is_opposite], tuple(pairs[is_opposite].T)), (len(components),) * 2
    )
    shared_areas.sum_duplicates()
    return np.stack(shared_areas.coords, 1), shared_areas.data
