"""Counts, medians and histograms of distances, and their pooling by patient.

The cohort's tables are built from records alone, so a record carries a fine histogram of its
distances, the sketch, from which the median of several slides is computed.
"""

import base64
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from compression import zstd

import numpy as np

from wsi.analyses.distances.declaration import COUNT_SUFFIX, INSIDE_SUFFIX, MEDIAN_SUFFIX
from wsi.declarations import Row, ratio_over
from wsi.types import Array, Json

_SKETCHES_KEY = "distance_sketches"
# The bin at distance d has a width of _RELATIVE_BIN_WIDTH * hypot(d, _LINEAR_RANGE_UM).
_RELATIVE_BIN_WIDTH, _LINEAR_RANGE_UM = 0.002, 20.0


def summarize_distances(
    label: str, distances_by_class: Mapping[str, Array], *, by_class: bool
) -> tuple[Json, Json]:
    """Return the columns of a row, and its `pooling_values`."""
    distances_by_prefix = {label: np.concatenate([np.zeros(0), *distances_by_class.values()])}
    if by_class:
        distances_by_prefix |= {f"{label}_{name}": d for name, d in distances_by_class.items()}
    row: Json = {}
    for prefix, distances in distances_by_prefix.items():
        row[prefix + COUNT_SUFFIX] = count = len(distances)
        row[prefix + MEDIAN_SUFFIX] = float(np.median(distances)) if count else None
        row[prefix + INSIDE_SUFFIX] = float((distances < 0).mean()) if count else None
    sketches = {prefix: _encode_sketch(values) for prefix, values in distances_by_prefix.items()}
    return row, {_SKETCHES_KEY: sketches}


def iterate_histogram_rows(
    distances_by_class: Mapping[str, Array], bin_um: float
) -> Iterator[Json]:
    """Yield the columns of the histogram of each class."""
    for name, distances in distances_by_class.items():
        bins, counts = np.unique(np.floor(distances / bin_um), return_counts=True)
        edges = {"lower_um": bins * bin_um, "upper_um": (bins + 1) * bin_um}
        yield {"class_name": name, **edges, "count": counts}


def pool_statistics(rows: Sequence[Row], recipe: Row, rows_to_review: Sequence[Row]) -> Row:
    """Return the statistics of all the objects of `rows` together."""
    rows_by_prefix = defaultdict(list)
    for row in rows:
        for prefix in row[_SKETCHES_KEY]:
            rows_by_prefix[prefix].append(row)
    pooled: Row = {}
    for prefix, class_rows in rows_by_prefix.items():
        count_name, inside_name = prefix + COUNT_SUFFIX, prefix + INSIDE_SUFFIX
        pooled[count_name] = sum(row[count_name] for row in class_rows)
        pooled[prefix + MEDIAN_SUFFIX] = _pool_medians(
            prefix, [r for r in class_rows if r[count_name]]
        )
        pooled[inside_name] = ratio_over(count_name)(class_rows, inside_name)
    return pooled


def _pool_medians(prefix: str, rows: Sequence[Row]) -> float | None:
    """Return the median of the distances of `rows`, within half the width of a sketch's bin."""
    if len(rows) < 2:
        return rows[0][prefix + MEDIAN_SUFFIX] if rows else None
    bins, counts = np.hstack([_decode_sketch(row[_SKETCHES_KEY][prefix]) for row in rows])
    order = bins.argsort()
    cumulative_counts = counts[order].cumsum()
    middle_ranks = (cumulative_counts[-1] - 1) // 2, cumulative_counts[-1] // 2
    middle_bins = bins[order[cumulative_counts.searchsorted(middle_ranks, "right")]]
    return float(np.mean(_LINEAR_RANGE_UM * np.sinh(middle_bins * _RELATIVE_BIN_WIDTH)))


def _encode_sketch(distances: Array) -> str:
    indices = np.rint(np.arcsinh(distances / _LINEAR_RANGE_UM) / _RELATIVE_BIN_WIDTH)
    bins, counts = np.unique(indices.astype(np.int32), return_counts=True)
    values = np.concatenate([np.diff(bins, prepend=0), counts]).astype("<i4")
    # The high bytes are mostly zero, and compress best if they are consecutive.
    return base64.b64encode(zstd.compress(values.view("u1").reshape(-1, 4).T.tobytes())).decode()


def _decode_sketch(sketch: str) -> Array:
    """Return the (2, n) bin indices and counts of `sketch`."""
    planes = np.frombuffer(zstd.decompress(base64.b64decode(sketch)), "u1").reshape(4, -1)
    steps, counts = np.frombuffer(planes.T.tobytes(), "<i4").reshape(2, -1).astype(np.int64)
    return np.stack([steps.cumsum(), counts])
