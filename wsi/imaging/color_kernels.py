"""Per-pixel color transforms of uint8 sRGB, and the CIELAB (D65) conversion that they use."""

from functools import cache

import numpy as np

from wsi.jit import compile_inline_step, compile_kernel
from wsi.types import Array

type _Vector = tuple[float, float, float]

# Linear sRGB to X, Y and Z relative to the white point. Each row sums to 1.
_RGB_TO_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_RGB_TO_XYZ /= _RGB_TO_XYZ.sum(1, keepdims=True)
# CIELAB is an affine function of the compressed X, Y and Z: their cube roots, linear near zero.
_COMPRESSED_TO_LAB = np.array([[0.0, 116, 0], [500, -500, 0], [0, 200, -200]])
_LAB_OFFSET = np.array([-16.0, 0, 0])
_LAB_TO_COMPRESSED = np.linalg.inv(_COMPRESSED_TO_LAB)
_KNEE, _SLOPE, _INTERCEPT = np.float32(6 / 29), np.float32((29 / 6) ** 2 / 3), np.float32(4 / 29)
# A cube root does not vectorize, but this polynomial in the fourth root does. Its error is 4e-5.
_FOURTH_ROOTS = np.linspace(_KNEE**0.75, 1, 64, dtype=np.float64)
_CUBE_ROOT = tuple(
    np.polyfit(_FOURTH_ROOTS, _FOURTH_ROOTS ** (4 / 3), 4).round(6).astype(np.float32)
)

_TABLE_SIZE = 2**13
# Optical densities, in natural-log units, that the table of levels covers.
_MIN_DENSITY, _DENSITY_RANGE = -1.0, 8.0
# Table lookups and vectorized arithmetic are separate passes over blocks that fit the L1 cache.
_BLOCK_PX = 512


def _decode_gamma(levels: Array) -> Array:
    values = levels / 255
    return np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)


_LEVEL_TO_LINEAR = np.tile(_decode_gamma(np.arange(256)).astype(np.float32), (3, 1))
_LINEAR_TO_LEVEL = np.searchsorted(
    _decode_gamma(np.arange(255) + 0.5), np.linspace(0, 1, _TABLE_SIZE)
).astype(np.uint8)
_TO_XYZ = tuple(map(tuple, _RGB_TO_XYZ.astype(np.float32)))
_TO_TABLE_INDEX = tuple(
    map(tuple, (np.linalg.inv(_RGB_TO_XYZ) * (_TABLE_SIZE - 1)).astype(np.float32))
)


def convert_rgb_to_lab(rgb: Array) -> Array:
    """Return the CIELAB values of the (n, 3) sRGB levels `rgb`, as float64."""
    xyz = _decode_gamma(rgb) @ _RGB_TO_XYZ.T
    compressed = np.where(xyz > _KNEE**3, np.cbrt(xyz), xyz * _SLOPE + _INTERCEPT)
    return compressed @ _COMPRESSED_TO_LAB.T + _LAB_OFFSET


def transform_densities(
    rgb: Array, densities: Array, matrix: Array, full_density: float, glass: int
) -> Array:
    """Return `rgb` with its optical densities multiplied by `matrix`, on the level `glass`.

    `densities` is the (level, channel) table of natural-log densities. The change is applied in
    full if the density of any channel reaches `full_density`, and proportionally below that.
    """
    scale = (_TABLE_SIZE - 1) / _DENSITY_RANGE
    coefficients = np.vstack(
        [matrix.T - np.eye(3), [1 / (full_density * scale), -_MIN_DENSITY * scale, 0]],
        dtype=np.float32,
    )
    table = np.ascontiguousarray(densities.T * scale, np.float32)
    output = np.empty(rgb.shape, np.uint8)
    _transform_densities(
        _flatten_pixels(rgb), table, coefficients, _build_level_table(glass), output.reshape(-1)
    )
    return output


@cache
def _build_level_table(glass: int) -> Array:
    densities = _MIN_DENSITY + np.linspace(0, _DENSITY_RANGE, _TABLE_SIZE)
    return np.rint(glass * np.exp(-densities)).clip(0, 255).astype(np.uint8)


def transform_lab(
    rgb: Array, gain: Array, offset: Array, correction: Array, ramp: tuple[float, float]
) -> Array:
    """Return `rgb` with its CIELAB values replaced by ``gain * lab + offset + w * correction``.

    The weight w increases linearly from 0 to 1 between the two lightness values of `ramp`.
    """
    start, stop = (np.array(ramp) - _LAB_OFFSET[0]) / _COMPRESSED_TO_LAB[0, 1]
    coefficients = np.vstack(
        [
            _LAB_TO_COMPRESSED * gain @ _COMPRESSED_TO_LAB,
            _LAB_TO_COMPRESSED @ (gain * _LAB_OFFSET + offset - _LAB_OFFSET),
            _LAB_TO_COMPRESSED @ correction,
            [start, 1 / (stop - start), 0],
        ],
        dtype=np.float32,
    )
    output = np.empty(rgb.shape, np.uint8)
    _transform_lab(_flatten_pixels(rgb), coefficients, output.reshape(-1))
    return output


def _flatten_pixels(rgb: Array) -> Array:
    if rgb.dtype != np.uint8 or rgb.shape[-1:] != (3,):
        raise ValueError(f"expected uint8 (..., 3) pixels, not {rgb.dtype} {rgb.shape}")
    return np.require(rgb, requirements=["C", "W"]).reshape(-1)


@compile_kernel("void(u1[::1], f4[:, ::1], f4[:, ::1], u1[::1], u1[::1])")
def _transform_densities(
    source: Array, densities: Array, coefficients: Array, levels: Array, output: Array
) -> None:
    """Apply `coefficients`: the rows of a matrix, then the weight's slope and the index offset."""
    matrix = _get_row(coefficients, 0), _get_row(coefficients, 1), _get_row(coefficients, 2)
    slope, offset, _ = _get_row(coefficients, 3)
    values, indices = np.zeros(3 * _BLOCK_PX, np.float32), np.empty(3 * _BLOCK_PX, np.int32)
    for start in range(0, len(source), len(values)):
        pixel_count = _load_block(source[start:], densities, values)
        for i in range(pixel_count):
            red, green, blue = _get_pixel(values, i)
            weight = _clip(_maximum(_maximum(red, green), blue) * slope, np.float32(1))
            change = _multiply(matrix, red, green, blue)
            red, green, blue = _add_scaled((red, green, blue), weight, change)
            _set_indices(indices, i, red + offset, green + offset, blue + offset)
        _store_block(indices, pixel_count, levels, output[start:])


@compile_kernel("void(u1[::1], f4[:, ::1], u1[::1])")
def _transform_lab(source: Array, coefficients: Array, output: Array) -> None:
    """Apply `coefficients`: the rows of a matrix, an offset, a correction and its ramp."""
    matrix = _get_row(coefficients, 0), _get_row(coefficients, 1), _get_row(coefficients, 2)
    offset, correction = _get_row(coefficients, 3), _get_row(coefficients, 4)
    ramp_start, ramp_slope, _ = _get_row(coefficients, 5)
    values, indices = np.zeros(3 * _BLOCK_PX, np.float32), np.empty(3 * _BLOCK_PX, np.int32)
    for start in range(0, len(source), len(values)):
        pixel_count = _load_block(source[start:], _LEVEL_TO_LINEAR, values)
        # Separate loops have shorter dependency chains, so more iterations overlap.
        for i in range(pixel_count):
            red, green, blue = _get_pixel(values, i)
            values[i], values[_BLOCK_PX + i], values[2 * _BLOCK_PX + i] = _multiply(
                _TO_XYZ, red, green, blue
            )
        for i in range(len(values)):
            values[i] = _compress(values[i])
        for i in range(pixel_count):
            x, y, z = _get_pixel(values, i)
            weight = _clip((y - ramp_start) * ramp_slope, np.float32(1))
            shift = _add_scaled(offset, weight, correction)
            x, y, z = _add_scaled(_multiply(matrix, x, y, z), np.float32(1), shift)
            red, green, blue = _multiply(_TO_TABLE_INDEX, _expand(x), _expand(y), _expand(z))
            _set_indices(indices, i, red, green, blue)
        _store_block(indices, pixel_count, _LINEAR_TO_LEVEL, output[start:])


@compile_inline_step
def _load_block(source: Array, table: Array, values: Array) -> int:
    """Look up the first pixels of `source` in `table`, into planar `values`. Return their count."""
    pixel_count = min(len(source) // 3, _BLOCK_PX)
    for i in range(pixel_count):
        for channel in range(3):
            values[channel * _BLOCK_PX + i] = table[channel, source[3 * i + channel]]
    return pixel_count


@compile_inline_step
def _store_block(indices: Array, pixel_count: int, levels: Array, output: Array) -> None:
    """Look up the planar `indices` in `levels`, into the interleaved `output`."""
    for i in range(pixel_count):
        for channel in range(3):
            output[3 * i + channel] = levels[np.uint32(indices[channel * _BLOCK_PX + i])]


@compile_inline_step
def _get_pixel(values: Array, i: int) -> _Vector:
    return values[i], values[_BLOCK_PX + i], values[2 * _BLOCK_PX + i]


@compile_inline_step
def _set_indices(indices: Array, i: int, red: float, green: float, blue: float) -> None:
    indices[i] = _round_to_index(red)
    indices[_BLOCK_PX + i] = _round_to_index(green)
    indices[2 * _BLOCK_PX + i] = _round_to_index(blue)


@compile_inline_step
def _add_scaled(vector: _Vector, weight: float, other: _Vector) -> _Vector:
    x, y, z = vector
    return x + weight * other[0], y + weight * other[1], z + weight * other[2]


@compile_inline_step
def _get_row(matrix: Array, row: int) -> _Vector:
    return matrix[row, 0], matrix[row, 1], matrix[row, 2]


@compile_inline_step
def _multiply(matrix: Array, x: float, y: float, z: float) -> _Vector:
    first, second, third = matrix
    return (
        first[0] * x + first[1] * y + first[2] * z,
        second[0] * x + second[1] * y + second[2] * z,
        third[0] * x + third[1] * y + third[2] * z,
    )


@compile_inline_step
def _compress(value: np.float32) -> np.float32:
    root = np.sqrt(np.sqrt(value))
    a, b, c, d, e = _CUBE_ROOT
    cube_root = (((a * root + b) * root + c) * root + d) * root + e
    return cube_root if value > _KNEE * _KNEE * _KNEE else value * _SLOPE + _INTERCEPT


@compile_inline_step
def _expand(value: np.float32) -> np.float32:
    return (
        value * value * value if value > _KNEE else (value - _INTERCEPT) * (np.float32(1) / _SLOPE)
    )


@compile_inline_step
def _clip(value: np.float32, limit: np.float32) -> np.float32:
    value = _maximum(value, np.float32(0))
    return value if value < limit else limit


@compile_inline_step
def _maximum(first: float, second: float) -> float:
    # Unlike `max`, this form compiles to one vector instruction.
    return first if first > second else second


@compile_inline_step
def _round_to_index(value: np.float32) -> np.int32:
    return np.int32(_clip(value + np.float32(0.5), np.float32(_TABLE_SIZE - 1)))
