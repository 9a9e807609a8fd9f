"""Haralick's 13 features of symmetric co-occurrence matrices in a sliding window."""

import numpy as np

from wsi.jit import compile_inline_step, compile_kernel, compile_step
from wsi.types import Array

LEVELS, STRIDE = 16, 8
WINDOW = 2 * STRIDE
NAMES = (
    *("contrast_energy", "contrast_inverse_moment", "contrast_average", "contrast_variance"),
    *("contrast_entropy", "intensity_average", "intensity_variance", "intensity_entropy"),
    *("energy", "correlation", "entropy", "information_1", "information_2"),
)
# Horizontal and vertical pairs of adjacent pixels, counted in both orders.
_PAIR_COUNT = 4 * WINDOW * (WINDOW - 1)
# The shape of the histograms of a pair's difference, its sum and its first level.
_MARGINALS = 3, 2 * LEVELS


def compute_sliding_features(channel: Array) -> Array:
    """Compute features of shape (feature, row, column) for windows of the uint8 `channel`."""
    return _compute_sliding_features(channel // np.uint8(256 // LEVELS))


@compile_step
def _tabulate_entropies(out: Array) -> None:
    """Fill `out[count]` with -p log p, where p is `count / (len(out) - 1)`."""
    pair_count, out[0] = len(out) - 1, 0
    for count in range(1, pair_count + 1):
        out[count] = -count / pair_count * np.log(count / pair_count)


@compile_inline_step
def _compute_moments(
    counts: Array, row: int, start: int, stop: int, entropy_table: Array
) -> tuple[float, float, float]:
    """Return the mean, variance and entropy of all pixel pairs in ``counts[row, start:stop]``."""
    total, squares, entropy, pair_count = 0, 0, 0.0, len(entropy_table) - 1
    for value in range(start, stop):
        count = counts[row, np.uint64(value)]
        total, squares = total + value * count, squares + value * value * count
        entropy += entropy_table[count]
    return total / pair_count, squares / pair_count - (total / pair_count) ** 2, entropy


@compile_inline_step
def _compute_matrix_features(
    pair_counts: Array, low: int, high: int, entropy_table: Array, marginals: Array, out: Array
) -> None:
    """Write to `out` the features of `pair_counts`, whose levels are from `low` to below `high`."""
    for i in range(2 * LEVELS):
        marginals[0, i] = marginals[1, i] = marginals[2, i] = 0
    energy, entropy, pair_count = 0, 0.0, len(entropy_table) - 1
    # The matrix is symmetric, so each element below the diagonal counts twice.
    for i in range(np.uint64(low), np.uint64(high)):
        row_total = 0
        for j in range(np.uint64(low), i + np.uint64(1)):
            count, copies = pair_counts[i, j] + pair_counts[j, i], 1 + (i != j)
            marginals[0, i - j] += copies * count
            marginals[1, i + j] += copies * count
            marginals[2, j] += (copies - 1) * count
            row_total += count
            energy += copies * count * count
            entropy += copies * entropy_table[np.uint64(count)]
        marginals[2, i] += row_total
    out[2], out[3], out[4] = _compute_moments(marginals, 0, 0, high - low, entropy_table)
    out[5], out[6], out[7] = _compute_moments(marginals, 1, 2 * low, 2 * high, entropy_table)
    _, variance, marginal_entropy = _compute_moments(marginals, 2, low, high, entropy_table)
    out[0], out[1], out[8], out[10] = out[3] + out[2] ** 2, 0, energy / pair_count**2, entropy
    for difference in range(high - low):
        out[1] += marginals[0, difference] / (pair_count * (1 + difference**2))
    out[9] = 1 - out[0] / (2 * variance) if variance > 1e-12 else 1.0
    out[11] = (entropy - 2 * marginal_entropy) / marginal_entropy if marginal_entropy > 0 else 0.0
    out[12] = np.sqrt(max(1 - np.exp(-2 * (2 * marginal_entropy - entropy)), 0.0))


@compile_kernel("f8[:, ::1](i4[:, :, ::1])")
def compute_matrix_features(matrices: Array) -> Array:
    """Compute (matrix, feature) values from asymmetric count `matrices`; NaN for empty ones."""
    out = np.full((len(matrices), len(NAMES)), np.nan)
    marginals = np.empty(_MARGINALS, np.uint32)
    for i in range(len(matrices)):
        pair_count = 2 * matrices[i].sum()
        if pair_count:
            entropy_table = np.empty(pair_count + 1)
            _tabulate_entropies(entropy_table)
            _compute_matrix_features(matrices[i], 0, LEVELS, entropy_table, marginals, out[i])
    return out


@compile_step
def _count_block_pairs(levels: Array, block_row: int, counts: Array, ranges: Array) -> None:
    """Count the pairs within each block of `STRIDE` pixels in a row, and find its level range."""
    counts[:] = 0
    for block in range(len(counts)):
        top, left = np.uint64(block_row * STRIDE), np.uint64(block * STRIDE)
        low, high, one = np.uint8(LEVELS), np.uint8(0), np.uint64(1)
        for a in range(np.uint64(STRIDE)):
            for b in range(np.uint64(STRIDE)):
                low = min(low, levels[top + a, left + b])
                high = max(high, levels[top + a, left + b])
            for b in range(np.uint64(STRIDE - 1)):
                counts[block, levels[top + a, left + b], levels[top + a, left + b + one]] += 1
                counts[block, levels[top + b, left + a], levels[top + b + one, left + a]] += 1
        ranges[block, 0], ranges[block, 1] = low, high + 1


@compile_inline_step
def _count_window_pairs(levels: Array, row: int, column: int, blocks: Array, out: Array) -> None:
    """Sum the counts of the 2 x 2 `blocks` of a window, and add the pairs between them."""
    left, right = np.uint64(column), np.uint64(column + 1)
    for i in range(LEVELS):
        for j in range(LEVELS):
            out[i, j] = (
                blocks[0, left, i, j]
                + blocks[0, right, i, j]
                + blocks[1, left, i, j]
                + blocks[1, right, i, j]
            )
    y, x, one = np.uint64((row + 1) * STRIDE), np.uint64((column + 1) * STRIDE), np.uint64(1)
    for offset in range(-STRIDE, STRIDE):
        a, b = np.uint64(np.int64(y) + offset), np.uint64(np.int64(x) + offset)
        out[levels[a, x - one], levels[a, x]] += 1
        out[levels[y - one, b], levels[y, b]] += 1


@compile_kernel("f4[:, :, ::1](u1[:, ::1])")
def _compute_sliding_features(levels: Array) -> Array:
    entropy_table = np.empty(_PAIR_COUNT + 1)
    _tabulate_entropies(entropy_table)
    rows, columns = max(levels.shape[0] // STRIDE - 1, 0), max(levels.shape[1] // STRIDE - 1, 0)
    out, features = np.empty((len(NAMES), rows, columns), np.float32), np.empty(len(NAMES))
    pair_counts, marginals = np.empty((LEVELS, LEVELS), np.int16), np.empty(_MARGINALS, np.uint32)
    # Overlapping windows share blocks, of which the last two rows are kept.
    blocks = np.empty((2, levels.shape[1] // STRIDE, LEVELS, LEVELS), np.int16)
    ranges = np.empty((2, blocks.shape[1], 2), np.int64)
    for row in range(-1, levels.shape[0] // STRIDE - 1):
        _count_block_pairs(levels, row + 1, blocks[row % 2], ranges[row % 2])
        for column in range(columns if row >= 0 else 0):
            _count_window_pairs(levels, row, column, blocks, pair_counts)
            low, high = LEVELS, 0
            for corner in range(4):
                low = min(low, ranges[corner // 2, column + corner % 2, 0])
                high = max(high, ranges[corner // 2, column + corner % 2, 1])
            _compute_matrix_features(pair_counts, low, high, entropy_table, marginals, features)
            for k in range(len(NAMES)):
                out[k, row, column] = features[k]
    return out
