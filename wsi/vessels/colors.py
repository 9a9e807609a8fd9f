"""The color decision tree as a lookup table from RGB to white, blue, brown or red."""

from typing import NamedTuple

import numpy as np

from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

# One bit per class, so that one pass over an image processes all four. Noise is 0.
WHITE, BLUE, BROWN, RED = 1, 2, 4, 8
CLASSES = {"white": WHITE, "blue": BLUE, "brown": BROWN, "red": RED}
LEVELS = 64
_STANDARD_GLASS = 250.0
# Gains are fixed-point numbers with this many fractional bits, so that lookups vectorize.
_GAIN_BITS = 22


class Palette(NamedTuple):
    """The gains that quantize a slide's channels, and the class of each quantized color."""

    gains: Array
    table: Array


def _compute_gains(glass: Array) -> Array:
    scale = _STANDARD_GLASS * LEVELS / 256 * 2**_GAIN_BITS
    return np.ceil(scale / np.asarray(glass, np.float64)).astype(np.uint32)


def quantize_colors(values: Array, glass: Array) -> Array:
    """Return the table level of each of the channel `values`, white-balanced to `glass`."""
    levels = (values * _compute_gains(glass).astype(np.float64)) // 2**_GAIN_BITS
    return np.minimum(levels, LEVELS - 1).astype(np.int32)


def compute_level_densities(levels: Array) -> Array:
    return stains.compute_density((levels + 0.5) * (256 / LEVELS), (_STANDARD_GLASS,) * 3)


def enumerate_levels() -> Array:
    return np.indices((LEVELS,) * 3).reshape(3, -1).T


def create_palette(classes: Array, glass: Array) -> Palette:
    """Return the palette for the model's (LEVELS, LEVELS, LEVELS) table `classes` and `glass`."""
    return Palette(_compute_gains(glass), classes.ravel())


def classify_pixels(rgb: Array, color_palette: Palette) -> Array:
    """Return the color class of each pixel of `rgb`."""
    classes = np.empty(rgb.shape[:2], np.uint8)
    write_classes(rgb, color_palette, classes, Box.from_shape(rgb.shape))
    return classes


def write_classes(rgb: Array, color_palette: Palette, classes: Array, box: Box) -> None:
    """Write the color classes of the top left pixels of `rgb` to `box` of `classes`."""
    _look_up_bytes(_to_byte_rows(rgb), *color_palette, classes, tuple(box))


def look_up_pairs(rgb: Array, gains: Array, table: Array) -> Array:
    """Return the two-byte entry of `table` for each pixel of `rgb`, with shape (y, x, 2)."""
    pairs = np.empty(rgb.shape[:2], np.uint16)
    _look_up_pairs(_to_byte_rows(rgb), gains, table.view(np.uint16).ravel(), pairs)
    return pairs[..., None].view(np.uint8)


def _to_byte_rows(rgb: Array) -> Array:
    return np.ascontiguousarray(rgb).reshape(len(rgb), 3 * rgb.shape[1])


@compile_step
def _quantize_value(value: int, gain: int) -> np.uint32:
    return min(np.uint32(np.uint32(value * gain) >> _GAIN_BITS), np.uint32(LEVELS - 1))


@compile_step
def _look_up_colors(
    rgb: Array, gains: Array, table: Array, out: Array, box: tuple[int, ...]
) -> None:
    top, left, bottom, right = box
    table_indices, (red_gain, green_gain, blue_gain) = np.empty(right - left, np.uint32), gains
    for y in range(bottom - top):
        rgb_row, output_row = rgb[y], out[top + y, left:right]
        for i in range(len(output_row)):
            red = _quantize_value(rgb_row[3 * i], red_gain)
            green = _quantize_value(rgb_row[3 * i + 1], green_gain)
            blue = _quantize_value(rgb_row[3 * i + 2], blue_gain)
            table_indices[i] = (red * LEVELS + green) * LEVELS + blue
        for i in range(len(output_row)):
            output_row[i] = table[table_indices[i]]


@compile_kernel("void(u1[:, ::1], u4[::1], u1[::1], u1[:, ::1], UniTuple(i8, 4))")
def _look_up_bytes(
    rgb: Array, gains: Array, table: Array, out: Array, box: tuple[int, ...]
) -> None:
    _look_up_colors(rgb, gains, table, out, box)


@compile_kernel("void(u1[:, ::1], u4[::1], u2[::1], u2[:, ::1])")
def _look_up_pairs(rgb: Array, gains: Array, table: Array, out: Array) -> None:
    _look_up_colors(rgb, gains, table, out, (np.int64(0), np.int64(0), len(out), out.shape[1]))
