"""Kernels that filter an image, and summarize the responses by mean, deviation and mode.

Filters run over a padded image as one flat array, so that the inner loops are long enough to
vectorize. A response has rows as long as the padded image's, and a uint8 `mask` in that layout
selects its valid pixels.
"""

from typing import Any

import numpy as np

from wsi.jit import compile_fastmath_step, compile_inline_step, compile_kernel, compile_step
from wsi.types import Array

_MODE_BINS = 32
_BOX_TAPS = np.ones(9, np.float32)


@compile_kernel("f8[:, ::1](f4[:, ::1], u1[::1])")
def summarize_rows(images: Array, mask: Array) -> Array:
    """Return the mean, standard deviation and mode of each row of `images` within `mask`."""
    out = np.empty((len(images), 3))
    for row in range(len(images)):
        _summarize_values(images[row], mask, out[row])
    return out


@compile_kernel("f8[:, ::1](u1[:, ::1], u1[::1], i2[:, ::1], u1[::1])")
def summarize_neighborhoods(padded: Array, median: Array, filters: Array, mask: Array) -> Array:
    """Summarize the 5 x 5 average, `median`, deviation and range, then the 3 x 3 `filters`.

    Signed responses average to zero on any tissue, so their magnitude is used.
    """
    image, width, out = padded.ravel(), padded.shape[1], np.empty((4 + len(filters), 3))
    sums, deviations, ranges = _measure_windows(image, width, len(mask))
    _summarize_levels(sums, mask, 25, out[0])
    _summarize_levels(median.astype(np.int16), mask, 1, out[1])
    _summarize_values(deviations, mask, out[2])
    _summarize_levels(ranges, mask, 1, out[3])
    responses = np.empty(len(mask), np.int16)
    for i in range(len(filters)):
        _correlate_taps(image[width + 1 :], width, 1, filters[i], responses)
        _summarize_levels(responses, mask, 1, out[4 + i])
    return out


@compile_kernel("UniTuple(f8, 3)(f4[:, ::1], f4[:, ::1], u1[::1])")
def summarize_gabor(padded: Array, taps: Array, mask: Array) -> tuple[float, float, float]:
    """Return statistics within `mask` of the energies of 9 x 9 filters in four orientations.

    They are the mean and the deviation of the mean over the orientations, and the mean of the
    deviation over the orientations. The filters are separable. The rows of `taps` are their
    Gaussian, and its products with the axial cosine and sine and the diagonal cosine and sine.
    """
    image, width = padded.ravel(), padded.shape[1]
    rows = np.empty((len(taps) + 1, len(image) - 8), np.float32)
    for i in range(len(taps)):
        _correlate_taps(image, 3, 1, taps[i], rows[i])
    _correlate_taps(image, 3, 1, _BOX_TAPS, rows[-1])
    products, energies = np.zeros((5, len(mask)), np.float32), np.empty((4, len(mask)), np.float32)
    _correlate_taps(rows[-1], 3 * width, width, _BOX_TAPS, products[4])
    # Subtracting its mean makes the even filter insensitive to brightness.
    axial_mean, diagonal_mean = taps[0].mean() * taps[1].mean(), taps[3].mean() ** 2
    for axis in range(2):
        for part in range(2):
            x, y = (0, 1 + part) if axis else (1 + part, 0)
            _correlate_taps(rows[x], 3 * width, width, taps[y], products[part])
        _compute_energy(products, 0, np.float32(axial_mean), energies[axis])
    for i, (x, y) in enumerate(((3, 3), (4, 3), (4, 4), (3, 4))):
        _correlate_taps(rows[x], 3 * width, width, taps[y], products[i])
    for i, sign in enumerate((1, -1)):
        _compute_energy(products, sign, np.float32(diagonal_mean), energies[2 + i])
    return _pool_energies(energies, mask)


@compile_step
def _measure_windows(image: Array, width: int, count: int) -> tuple[Array, Array, Array]:
    """Return the sum, deviation and range of the first `count` 5 x 5 windows of `image`."""
    length, step = count + 4, np.uint64(width)
    column_sums, column_squares = np.empty(length, np.int16), np.empty(length, np.int32)
    lows, highs = np.empty(length, np.uint8), np.empty(length, np.uint8)
    for i in range(np.uint64(length)):
        a, b, c, d, e = _load_five(image, i, step)
        column_sums[i], column_squares[i] = a + b + c + d + e, a * a + b * b + c * c + d * d + e * e
        lows[i], highs[i] = min(a, b, c, d, e), max(a, b, c, d, e)
    sums, ranges, one = np.empty(count, np.int16), np.empty(count, np.int16), np.uint64(1)
    deviations = np.empty(count, np.float32)
    for i in range(np.uint64(count)):
        ranges[i] = max(*_load_five(highs, i, one)) - min(*_load_five(lows, i, one))
    for i in range(np.uint64(count)):
        sums[i] = sum(_load_five(column_sums, i, one))
        average = np.float32(sums[i]) / np.float32(25)
        mean_square = np.float32(np.int32(sum(_load_five(column_squares, i, one)))) / np.float32(25)
        deviations[i] = np.sqrt(max(mean_square - average * average, np.float32(0)))
    return sums, deviations, ranges


@compile_inline_step
def _load_five(values: Array, start: int, step: int) -> Any:
    third = start + step + step
    return (
        values[start],
        values[start + step],
        values[third],
        values[third + step],
        values[third + step + step],
    )


@compile_fastmath_step
def _correlate_taps(source: Array, outer_step: int, step: int, weights: Array, out: Array) -> None:
    """Correlate `source` with three groups, `outer_step` apart, of three taps `step` apart."""
    a, b, c, d, e = weights[0], weights[1], weights[2], weights[3], weights[4]
    f, g, h, k = weights[5], weights[6], weights[7], weights[8]
    first, second, third = source, source[outer_step:], source[2 * outer_step :]
    for i in range(np.uint64(len(out))):
        left = np.uint64(i)
        center, right = left + np.uint64(step), left + np.uint64(2 * step)
        out[left] = (
            (a * first[left] + b * first[center] + c * first[right])
            + (d * second[left] + e * second[center] + f * second[right])
            + (g * third[left] + h * third[center] + k * third[right])
        )


@compile_fastmath_step
def _compute_energy(products: Array, sign: int, mean: float, out: Array) -> None:
    """Write the magnitude of a complex response, whose real part lacks `mean` times the box sum.

    `products` has two rows for its terms in the cosine of y, two for those in the sine of y, which
    count with `sign`, and the box sums.
    """
    weight = np.float32(sign)
    for i in range(len(out)):
        real = products[0, i] - weight * products[2, i] - mean * products[4, i]
        imaginary = products[1, i] + weight * products[3, i]
        out[i] = np.sqrt(real * real + imaginary * imaginary)


@compile_fastmath_step
def _pool_energies(energies: Array, mask: Array) -> tuple[float, float, float]:
    count, total, squares, spread, quarter = 0.0, 0.0, 0.0, 0.0, np.float32(0.25)
    for i in range(len(mask)):
        a, b, c, d = energies[0, i], energies[1, i], energies[2, i], energies[3, i]
        mean, weight = quarter * (a + b + c + d), np.float64(mask[i])
        a, b, c, d = a - mean, b - mean, c - mean, d - mean
        count, total = count + weight, total + weight * mean
        squares += weight * mean * mean
        spread += weight * np.sqrt(quarter * (a * a + b * b + c * c + d * d))
    return total / count, np.sqrt(max(squares / count - (total / count) ** 2, 0.0)), spread / count


@compile_step
def _summarize_levels(levels: Array, mask: Array, divisor: int, out: Array) -> None:
    """Summarize ``abs(levels) / divisor`` from its histogram. `levels` is overwritten."""
    highest = np.int16(0)
    for i in range(len(levels)):
        # Level 0 collects the pixels outside `mask`.
        level = np.int16(np.int16(abs(levels[i]) + 1) * mask[i])
        levels[i], highest = level, max(highest, level)
    counts = np.zeros(highest + 1, np.int32)
    for i in range(len(levels)):
        counts[np.uint16(levels[i])] += 1
    values = np.empty(highest, np.float32)
    for i in range(len(values)):
        values[i] = np.float32(np.int32(i)) / np.float32(divisor)
    _summarize_values(values, counts[1:], out)


@compile_fastmath_step
def _sum_moments(values: Array, counts: Array) -> tuple[float, float, float]:
    count = total = squares = 0.0
    for i in range(len(values)):
        value, weight = np.float64(values[i]), np.float64(counts[i])
        count, total, squares = count + weight, total + weight * value, squares + weight * value**2
    return count, total, squares


@compile_step
def _summarize_values(values: Array, counts: Array, out: Array) -> None:
    """Summarize `values` that occur `counts` times. The mode's bins span mean ± 3 deviations."""
    count, total, squares = _sum_moments(values, counts)
    if not count:
        out[:] = np.nan
        return
    mean = total / count
    deviation = np.sqrt(max(squares / count - mean * mean, 0.0))
    width, histogram = max(6 * deviation / _MODE_BINS, 1e-9), np.zeros(_MODE_BINS + 2, np.int32)
    inverse_width, bins = 1 / width, np.empty(len(values), np.int32)
    for i in range(len(values)):
        position = (values[i] - mean) * inverse_width + _MODE_BINS / 2 + 1
        bins[i] = min(max(position, 0.0), _MODE_BINS + 1.0)
    for i in range(len(values)):
        histogram[np.uint32(bins[i])] += counts[i]
    out[0], out[1] = mean, deviation
    out[2] = mean + (histogram[1:-1].argmax() + 0.5 - _MODE_BINS / 2) * width
