"""Cubic resampling whose weights depend on a pixel's position in the slide, not in the tile."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

# Weights in units of 1/64 keep every sum within 16 bits, which doubles the SIMD width.
_WEIGHT_BITS = 6
# Up to this step, aliasing is too small to justify a kernel with twice the taps.
_MAX_NARROW_KERNEL_STEP = 1.1
# The horizontal pass computes a group of 4 pixels in one vector, with 4 lanes per pixel.
_GROUP_PX = 4
_LANE_COUNT = 4 * _GROUP_PX


class Taps(NamedTuple):
    """The source range `start` to `stop` and the weights of the output pixels along one axis."""

    start: int
    stop: int
    first_sources: Array
    """The index of each pixel's first tap, relative to `start`. Taps outside the range are
    replaced by its nearest pixel."""
    weights: Array
    """The int16 (pixel, tap) weights of consecutive source pixels, a multiple of 4 in number."""


# Tiles in the same row or column of a grid have the same taps.
@lru_cache(maxsize=256)
def compute_taps(first: int, stop: int, step: float, length: int) -> Taps:
    """Return the Catmull-Rom taps of output pixels `first` to `stop` along one axis.

    `step` is the number of source pixels per output pixel, and `length` the size of the source.
    """
    width = step if step > _MAX_NARROW_KERNEL_STEP else 1.0
    center = (np.arange(first, stop) + 0.5) * step - 0.5
    radius = 2 * int(np.ceil(width))
    index = np.floor(center)[:, None] + np.arange(1 - radius, radius + 1)
    curve = _evaluate_catmull_rom(np.abs(index - center[:, None]) / width)
    # Rounding the cumulative sum makes the weights sum exactly to 1, so flat areas stay flat.
    cumulative_weights = np.rint(
        np.cumsum(curve, 1) / curve.sum(1, keepdims=True) * 2**_WEIGHT_BITS
    )
    start, last = (min(max(int(i), 0), length - 1) for i in (index[0, 0], index[-1, -1]))
    weights = np.diff(cumulative_weights, prepend=0).astype(np.int16)
    return Taps(start, last + 1, (index[:, 0] - start).astype(np.int32), weights)


def _evaluate_catmull_rom(distance: Array) -> Array:
    near = (1.5 * distance - 2.5) * distance * distance + 1
    far = ((2.5 - 0.5 * distance) * distance - 4) * distance + 2
    return np.where(distance < 1, near, far) * (distance < 2)


def resample_image(rgb: Array, rows: Taps, columns: Taps) -> Array:
    """Resample `rgb`, the source ranges of `rows` and `columns`, horizontally and vertically."""
    output = np.empty((len(rows.weights), len(columns.weights), 3), np.uint8)
    _resample_image(
        np.require(rgb, requirements=["C", "W"]).reshape(len(rgb), -1),
        rows.first_sources,
        rows.weights,
        columns.first_sources,
        columns.weights,
        output.reshape(len(output), -1),
    )
    return output


@compile_kernel("void(u1[:, ::1], i4[::1], i2[:, ::1], i4[::1], i2[:, ::1], u1[:, ::1])")
def _resample_image(
    source: Array,
    first_rows: Array,
    row_weights: Array,
    first_columns: Array,
    column_weights: Array,
    output: Array,
) -> None:
    """Resample each row of `source` into a ring buffer that stays in cache, and blend its rows."""
    offsets, lane_weights = _arrange_column_taps(first_columns, column_weights)
    # Vector loads and stores extend up to one group beyond the pixels that they use.
    padded_row = np.zeros(offsets[-1] + 3 * column_weights.shape[1] + _LANE_COUNT, np.uint8)
    tap_count = row_weights.shape[1]
    ring = np.empty((tap_count, 3 * len(offsets) + _LANE_COUNT), np.uint8)
    totals = np.empty(output.shape[1], np.int16)
    next_row = first_rows[0]
    for row in range(len(output)):
        for index in range(max(next_row, first_rows[row]), first_rows[row] + tap_count):
            _pad_row(source[min(max(index, 0), len(source) - 1)], first_columns[0], padded_row)
            _blend_columns(padded_row, offsets, lane_weights, ring[index % tap_count])
        next_row = first_rows[row] + tap_count
        _blend_rows(ring, first_rows[row], row_weights[row], totals, output[row])


@compile_step
def _arrange_column_taps(first_columns: Array, weights: Array) -> tuple[Array, Array]:
    """Return each pixel's byte offset in a padded row, and the (group, tap, lane) weights."""
    group_count = -(-len(weights) // _GROUP_PX)
    offsets = np.empty(group_count * _GROUP_PX, np.int32)
    lane_weights = np.empty((group_count, weights.shape[1], _LANE_COUNT), np.int16)
    for pixel in range(len(offsets)):
        column = min(pixel, len(weights) - 1)
        offsets[pixel] = 3 * (first_columns[column] - first_columns[0])
        for tap in range(weights.shape[1]):
            for lane in range(4 * (pixel % _GROUP_PX), 4 * (pixel % _GROUP_PX + 1)):
                lane_weights[pixel // _GROUP_PX, tap, lane] = weights[column, tap]
    return offsets, lane_weights


@compile_step
def _pad_row(row: Array, first_column: int, padded_row: Array) -> None:
    """Fill `padded_row` with `row` from `first_column` on, replicating the pixels at its ends."""
    margin = max(-3 * first_column, 0)
    for i in range(margin):
        padded_row[i] = row[i % 3]
    interior = padded_row[margin : margin + len(row)]
    for i in range(len(interior)):
        interior[i] = row[i]
    for i in range(margin + len(row), len(padded_row)):
        padded_row[i] = padded_row[i - 3]


@compile_step
def _blend_columns(row: Array, offsets: Array, lane_weights: Array, output: Array) -> None:
    tap_count = lane_weights.shape[1]
    # A constant tap count lets the compiler unroll the most common case.
    if tap_count == 4:
        for group in range(len(lane_weights)):
            _blend_group(row, offsets, lane_weights, output, group, 4)
    else:
        for group in range(len(lane_weights)):
            _blend_group(row, offsets, lane_weights, output, group, tap_count)


@compile_step
def _blend_rows(ring: Array, first_row: int, weights: Array, totals: Array, output: Array) -> None:
    """Write to `output` the weighted sum of the rows of `ring` from `first_row` on."""
    for tap in range(0, len(weights), 4):
        index, count = first_row + tap, len(ring)
        a, b = ring[index % count], ring[(index + 1) % count]
        c, d = ring[(index + 2) % count], ring[(index + 3) % count]
        weight_a, weight_b = weights[tap], weights[tap + 1]
        weight_c, weight_d = weights[tap + 2], weights[tap + 3]
        for i in range(len(totals)):
            previous = totals[i] if tap else np.int16(1 << (_WEIGHT_BITS - 1))
            totals[i] = (
                previous + weight_a * a[i] + weight_b * b[i] + weight_c * c[i] + weight_d * d[i]
            )
    for i in range(len(totals)):
        output[i] = min(max(totals[i], np.int16(0)), np.int16(255 << _WEIGHT_BITS)) >> _WEIGHT_BITS


@extending.intrinsic  # type: ignore[untyped-decorator]
def _blend_group(
    _: Any, row: Any, offsets: Any, lane_weights: Any, output: Any, group: Any, tap_count: Any
) -> Any:
    """Write the pixels of `group` to `output`. Numba cannot vectorize these unaligned taps."""
    signature = types.void(row, offsets, lane_weights, output, types.intp, types.intp)
    return signature, _generate_group_code


def _generate_group_code(context: Any, builder: Any, signature: Any, values: Any) -> None:
    """Emit portable LLVM vector code for `_blend_group`."""
    row, offsets, weights, output = (
        context.make_array(array_type)(context, builder, value).data
        for array_type, value in zip(signature.args[:4], values, strict=False)
    )
    group, tap_count = values[4:]
    int8, int16, int32, int64 = map(ir.IntType, (8, 16, 32, 64))
    levels_type, totals_type = ir.VectorType(int8, _LANE_COUNT), ir.VectorType(int16, _LANE_COUNT)

    def get_pointer(data: Any, index: Any, stride: int, offset: int, pointee_type: Any) -> Any:
        position = builder.add(builder.mul(index, index.type(stride)), index.type(offset))
        return builder.bitcast(builder.gep(data, [position]), pointee_type.as_pointer())

    def shuffle_lanes(vector: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(vector, vector, ir.VectorType(int32, len(lanes))(lanes))

    def select_lanes(operator: str, vector: Any, limit: int) -> Any:
        limits = totals_type(limit)
        return builder.select(builder.icmp_signed(operator, vector, limits), vector, limits)

    windows = [
        builder.gep(row, [builder.load(get_pointer(offsets, group, _GROUP_PX, pixel, int32))])
        for pixel in range(_GROUP_PX)
    ]
    totals = cgutils.alloca_once(builder, totals_type)
    builder.store(totals_type(1 << (_WEIGHT_BITS - 1)), totals)
    with cgutils.for_range_slice(builder, group.type(0), tap_count, group.type(2)) as (tap, _):
        # One 8-byte load per output pixel contains the source pixels of two taps.
        pairs = ir.VectorType(int64, _GROUP_PX)(None)
        for pixel, window in enumerate(windows):
            pair = builder.load(get_pointer(window, tap, 3, 0, int64), align=1)
            pairs = builder.insert_element(pairs, pair, int32(pixel))
        pairs = builder.bitcast(pairs, ir.VectorType(int8, 8 * _GROUP_PX))
        weight_index = builder.add(builder.mul(group, tap_count), tap)
        for step in range(2):
            lanes = [8 * (lane // 4) + 3 * step + lane % 4 for lane in range(_LANE_COUNT)]
            pointer = get_pointer(
                weights, weight_index, _LANE_COUNT, step * _LANE_COUNT, totals_type
            )
            levels = builder.zext(shuffle_lanes(pairs, lanes), totals_type)
            product = builder.mul(levels, builder.load(pointer, align=2))
            builder.store(builder.add(builder.load(totals), product), totals)
    shifted = builder.ashr(builder.load(totals), totals_type(_WEIGHT_BITS))
    levels = builder.trunc(select_lanes("<", select_lanes(">", shifted, 0), 255), levels_type)
    # The unused fourth lanes go last, where the next group overwrites them.
    packed = shuffle_lanes(levels, sorted(range(_LANE_COUNT), key=lambda lane: lane % 4 == 3))
    builder.store(packed, get_pointer(output, group, 3 * _GROUP_PX, 0, levels_type), align=1)
