"""Kernels of an 8-bit network, for (y, x, channel) images with a `MARGIN` of zeros.

A 3 x 3 convolution uses Winograd's F(4 x 4, 3 x 3) (Lavin and Gray, CVPR 2016): 36 products for
16 pixels, not 144. The transforms are scaled to integers. Sums may overflow, because their low
32 bits determine the direct convolution exactly.
"""

from typing import Any

import numpy as np

from wsi.jit import compile_inline_step, compile_kernel, compile_step
from wsi.models.winograd import simd
from wsi.models.winograd.simd import (
    WIDTH,
    accumulate_quads,
    add_halves,
    load_vector,
    multiply_add_pairs,
    store_vector,
)
from wsi.types import Array

MARGIN = 4
TILE_SIDE = 4
"""Kernels compute whole tiles, so one at the border overwrites part of the margin."""
MAX_SUM = 2**25
"""The bound on a Winograd layer's sums: 32 bits, less the factor 24 x 24 = 9 x 2**6."""
# Winograd's G times 24. To fit 16 bits, the last row's factor of 4 is in the output transform.
FILTER_TRANSFORM = np.array(
    [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 6]]
)

_INVERSE_OF_9 = pow(9, -1, 2**32)
_POINTS = 36
# Six rows of sums fill the registers. A batch of them fits in the L1 and L2 caches.
_ROWS = 6
_BATCH = 3 * _ROWS
_LAYER_SIGNATURE = "u1[:, :, ::1], u1[:, :, ::1], i8[::1], i4[::1], f4[::1], i4"


@compile_kernel(f"void({_LAYER_SIGNATURE}, i2[:, :, :, ::1])", cpu_features=simd.CPU_FEATURES)
def convolve_3x3(
    source: Array,
    target: Array,
    tiles: Array,
    bias: Array,
    scales: Array,
    zero: int,
    weights: Array,
) -> None:
    """Write the Winograd convolution of `source` to the `tiles` of `target`.

    `weights` has the shape (point, outputs / WIDTH, inputs / 2, 2 * WIDTH).
    """
    # One extra row prevents the points from mapping to the same cache sets.
    points = np.zeros((_POINTS, _BATCH + 1, source.shape[2]), np.int16)
    sums = np.empty((_POINTS, _BATCH + 1, target.shape[2]), np.int32)
    input_buffer = np.empty((6, 6, WIDTH), np.int16)
    output_buffer = np.empty((4, 6, WIDTH), np.int32)
    for first in range(0, len(tiles), _BATCH):
        batch_size = min(_BATCH, len(tiles) - first)
        for tile in range(batch_size):
            y, x = _locate_tile(target, tiles[first + tile])
            _transform_input_tile(source, y, x, input_buffer, points, tile)
        for point in range(_POINTS):
            _multiply_matrices(points, weights, sums, point, batch_size)
        for tile in range(batch_size):
            position = _locate_tile(target, tiles[first + tile])
            _transform_output_tile(sums, tile, output_buffer, target, position, bias, scales, zero)


@compile_kernel(
    f"void({_LAYER_SIGNATURE}, i1[:, :, :, ::1], i8[::1], i4[:, :, ::1], i8[:, ::1], i8, i8)",
    cpu_features=simd.CPU_FEATURES,
)
def convolve_direct(
    source: Array,
    target: Array,
    tiles: Array,
    bias: Array,
    scales: Array,
    zero: int,
    weights: Array,
    quad_offsets: Array,
    initial_sums: Array,
    run_stops: Array,
    row_stride: int,
    column_stride: int,
) -> None:
    """Write the direct convolution of `source` to the `tiles` of `target`.

    A window is a sequence of quads of inputs, at `quad_offsets` from its position in `source`.
    `packing.pack_direct_weights` describes `weights`, `initial_sums` and `run_stops`.
    """
    height, outputs = target.shape[0] - 2 * MARGIN, target.shape[2]
    step, quad_count = column_stride * source.shape[2], len(quad_offsets)
    for tile in tiles:
        top, x = _locate_tile(target, tile)
        for group in range(np.uint64(len(weights))):
            k = np.int64(group) * WIDTH
            for y in range(top, min(top + TILE_SIDE, height)):
                window = _compute_offset(source, y * row_stride, x * column_stride)
                a = b = c = d = load_vector(bias, k)
                run = quad = np.uint64(0)
                while quad < np.uint64(quad_count):
                    e = f = g = h = load_vector(
                        initial_sums, (group * initial_sums.shape[1] + run) * WIDTH
                    )
                    stop = np.uint64(run_stops[group, run])
                    while True:
                        start = 4 * (k * quad_count + np.int64(quad) * WIDTH)
                        offset = window + quad_offsets[quad]
                        e = accumulate_quads(e, weights, start, source, offset)
                        f = accumulate_quads(f, weights, start, source, offset + step)
                        g = accumulate_quads(g, weights, start, source, offset + 2 * step)
                        h = accumulate_quads(h, weights, start, source, offset + 3 * step)
                        quad += np.uint64(1)
                        if quad == stop:
                            break
                    a, b = a + add_halves(e), b + add_halves(f)
                    c, d = c + add_halves(g), d + add_halves(h)
                    run += np.uint64(1)
                offset, scale = _compute_offset(target, y, x) + k, load_vector(scales, k)
                store_vector(target, offset, _requantize(a, scale, zero))
                store_vector(target, offset + outputs, _requantize(b, scale, zero))
                store_vector(target, offset + 2 * outputs, _requantize(c, scale, zero))
                store_vector(target, offset + 3 * outputs, _requantize(d, scale, zero))


@compile_kernel(
    "void(u1[:, :, ::1], f4, u1[:, :, ::1], f4, u1[:, :, ::1], i8[::1])",
    cpu_features=simd.CPU_FEATURES,
)
def add_upsampled(
    fine: Array,
    fine_weight: float,
    coarse: Array,
    coarse_weight: float,
    target: Array,
    tiles: Array,
) -> None:
    """Write the weighted sum of `fine` and `coarse`, upsampled by 2, to the `tiles` of `target`."""
    channels = fine.shape[2]
    for tile in tiles:
        top, left = _locate_tile(target, tile)
        for y in range(top, top + TILE_SIDE):
            for x in range(left, left + TILE_SIDE, 2):
                offset = _compute_offset(fine, y, x)
                coarse_offset = _compute_offset(coarse, y // 2, x // 2)
                for k in range(0, channels, WIDTH):
                    term = simd.to_float(load_vector(coarse, coarse_offset + k)) * coarse_weight
                    for fine_offset in (offset + k, offset + channels + k):
                        total = simd.multiply_add(
                            simd.to_float(load_vector(fine, fine_offset)), fine_weight, term
                        )
                        store_vector(target, fine_offset, simd.to_uint8(simd.round_to_int(total)))


@compile_inline_step
def _locate_tile(image: Array, tile: int) -> tuple[int, int]:
    """Return the top left pixel of the tile of `image` that has the row-major index `tile`."""
    row, column = divmod(tile, -(-(image.shape[1] - 2 * MARGIN) // TILE_SIDE))
    return row * TILE_SIDE, column * TILE_SIDE


@compile_inline_step
def _compute_offset(image: Array, y: int, x: int) -> int:
    return ((y + MARGIN) * image.shape[1] + x + MARGIN) * image.shape[2]


@compile_inline_step
def _requantize(total: Any, scales: Any, zero: int) -> Any:
    return simd.to_uint8(simd.round_to_int(simd.to_float(total) * scales) + zero)


@compile_step
def _multiply_matrices(inputs: Array, weights: Array, sums: Array, point: int, rows: int) -> None:
    """Write the matrix product of `point` to `sums`, with `rows` rounded up to a multiple of 6."""
    depth, outputs = inputs.shape[2], sums.shape[2]
    for k in range(0, outputs, WIDTH):
        start = (point * outputs + k) * depth
        for row in range(0, rows, _ROWS):
            input_offset = (point * inputs.shape[1] + row) * depth
            a = b = c = d = e = f = simd.create_zeros()
            for pair in range(0, depth, 2):
                offset = start + pair * WIDTH
                a = a + multiply_add_pairs(weights, offset, inputs, input_offset + pair)
                b = b + multiply_add_pairs(weights, offset, inputs, input_offset + pair + depth)
                c = c + multiply_add_pairs(weights, offset, inputs, input_offset + pair + 2 * depth)
                d = d + multiply_add_pairs(weights, offset, inputs, input_offset + pair + 3 * depth)
                e = e + multiply_add_pairs(weights, offset, inputs, input_offset + pair + 4 * depth)
                f = f + multiply_add_pairs(weights, offset, inputs, input_offset + pair + 5 * depth)
            _store_six_vectors(
                sums, (point * sums.shape[1] + row) * outputs + k, outputs, (a, b, c, d, e, f)
            )


@compile_inline_step
def _transform_input_tile(
    source: Array, y: int, x: int, intermediate: Array, points: Array, tile: int
) -> None:
    """Apply the input transform to the 6 x 6 pixels at (`y`, `x`), by columns and then by rows."""
    channels, corner = source.shape[2], _compute_offset(source, y - 1, x - 1)
    point_step = points.shape[1] * channels
    for k in range(0, channels, WIDTH):
        for column in range(6):
            pixels = _load_six_vectors(
                source, corner + column * channels + k, source.shape[1] * channels
            )
            _store_six_vectors(
                intermediate, column * WIDTH, 6 * WIDTH, _apply_input_transform(pixels)
            )
        for row in range(6):
            transformed = _apply_input_transform(
                _load_six_vectors(intermediate, row * 6 * WIDTH, WIDTH)
            )
            _store_six_vectors(
                points, row * 6 * point_step + tile * channels + k, point_step, transformed
            )


@compile_inline_step
def _transform_output_tile(
    sums: Array,
    tile: int,
    intermediate: Array,
    target: Array,
    position: tuple[int, int],
    bias: Array,
    scales: Array,
    zero: int,
) -> None:
    """Apply the output transform to `tile`, and write its 4 x 4 pixels to `target`."""
    channels = target.shape[2]
    point_step = sums.shape[1] * channels
    for k in range(0, channels, WIDTH):
        for column in range(6):
            offset = column * point_step + tile * channels + k
            a, b, c, d = _apply_output_transform(_load_six_vectors(sums, offset, 6 * point_step))
            store_vector(intermediate, column * WIDTH, a)
            store_vector(intermediate, (column + 6) * WIDTH, b)
            store_vector(intermediate, (column + 12) * WIDTH, c)
            store_vector(intermediate, (column + 18) * WIDTH, d)
        quantization = load_vector(bias, k), load_vector(scales, k), zero
        for row in range(TILE_SIDE):
            offset = _compute_offset(target, position[0] + row, position[1]) + k
            a, b, c, d = _apply_output_transform(
                _load_six_vectors(intermediate, row * 6 * WIDTH, WIDTH)
            )
            store_vector(target, offset, _requantize_winograd(a, quantization))
            store_vector(target, offset + channels, _requantize_winograd(b, quantization))
            store_vector(target, offset + 2 * channels, _requantize_winograd(c, quantization))
            store_vector(target, offset + 3 * channels, _requantize_winograd(d, quantization))


@compile_inline_step
def _requantize_winograd(scaled_sums: Any, quantization: Any) -> Any:
    """Divide `scaled_sums` by 576, add the bias, and requantize to uint8."""
    bias, scales, zero = quantization
    return _requantize(((scaled_sums * _INVERSE_OF_9) >> 6) + bias, scales, zero)


@compile_inline_step
def _apply_input_transform(pixels: Any) -> Any:
    """Multiply six `pixels` by the transpose of Winograd's matrix B."""
    a, b, c, d, e, f = pixels
    even, odd = e - c * 4, d - b * 4
    near_even, near_odd = e - c, (d - b) * 2
    first, last = (a - c) * 4 + near_even, f - d - near_odd * 2
    return first, even + odd, even - odd, near_even + near_odd, near_even - near_odd, last


@compile_inline_step
def _apply_output_transform(sums: Any) -> Any:
    """Multiply six `sums` by the transpose of Winograd's matrix A."""
    a, b, c, d, e, f = sums
    inner_sum, inner_difference, outer_sum, outer_difference = b + c, b - c, d + e, (d - e) * 2
    return (
        a + inner_sum + outer_sum,
        inner_difference + outer_difference,
        inner_sum + outer_sum * 4,
        inner_difference + (outer_difference + f) * 4,
    )


@compile_inline_step
def _load_six_vectors(array: Array, offset: int, stride: int) -> Any:
    return (
        load_vector(array, offset),
        load_vector(array, offset + stride),
        load_vector(array, offset + 2 * stride),
        load_vector(array, offset + 3 * stride),
        load_vector(array, offset + 4 * stride),
        load_vector(array, offset + 5 * stride),
    )


@compile_inline_step
def _store_six_vectors(array: Array, offset: int, stride: int, values: Any) -> None:
    store_vector(array, offset, values[0])
    store_vector(array, offset + stride, values[1])
    store_vector(array, offset + 2 * stride, values[2])
    store_vector(array, offset + 3 * stride, values[3])
    store_vector(array, offset + 4 * stride, values[4])
    store_vector(array, offset + 5 * stride, values[5])
