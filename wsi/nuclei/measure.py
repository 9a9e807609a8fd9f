"""Shape and intensity measurements of each nucleus."""

from typing import NamedTuple

import numpy as np

from wsi.imaging import stains
from wsi.imaging.contours import Outlines, compute_polygon_moments
from wsi.jit import compile_kernel, compile_step
from wsi.nuclei import pigment
from wsi.nuclei.staining import Staining
from wsi.types import Array

# The columns of `Staining.unmixing`.
_HEMATOXYLIN, _DAB = 0, 1
_MIN_VISIBLE_FRACTION = 0.4


class Spans(NamedTuple):
    """Pixel runs: nucleus i has the flat (start, stop) pairs ``bounds[ends[i] : ends[i + 1]]``."""

    bounds: Array
    ends: Array

    @classmethod
    def from_outlines(cls, outlines: Outlines, shape: tuple[int, ...]) -> Spans:
        return cls(*_compute_spans(*outlines, shape[0], shape[1]))


def measure_shapes(outlines: Outlines, mpp: float) -> dict[str, Array]:
    """Return the shape columns defined in docs/columns.md. `x` and `y` remain in pixels."""
    area, x, y, major, minor, angle, perimeter, mean_radius, radius, hull = _compute_geometry(
        *outlines
    ).T
    return {
        "x": x,
        "y": y,
        "area_um2": area * mpp**2,
        "perimeter_um": perimeter * mpp,
        "diameter_um": 2 * np.sqrt(area / np.pi) * mpp,
        "area_overlap_ratio": area / (np.pi * radius**2),
        "radial_ratio": mean_radius / radius,
        "compactness": 4 * np.pi * area / perimeter**2,
        "convexity": np.minimum(area / hull, 1),
        "major_axis_um": 2 * major * mpp,
        "minor_axis_um": 2 * minor * mpp,
        "orientation_deg": np.degrees(angle),
    }


def measure_pixels(
    outlines: Outlines, rgb: Array, glass: Array, staining: Staining
) -> dict[str, Array]:
    """Return the hematoxylin, overlap and, on DAB slides, `dab_mean` columns of `outlines`."""
    spans = Spans.from_outlines(outlines, rgb.shape)
    lookup_table = _build_stain_lookup(glass, staining, _HEMATOXYLIN)
    mean, deviation, low, high = _compute_statistics(*spans, rgb, lookup_table).T
    overlap_fractions = _compute_overlap_fractions(*spans, rgb.shape[0] * rgb.shape[1])
    columns = {
        "haematoxylin_mean_od": mean,
        "haematoxylin_std_od": deviation,
        "haematoxylin_min_od": low,
        "haematoxylin_max_od": high,
        "overlap_fraction": overlap_fractions,
        "overlaps": overlap_fractions > 0,
    }
    if staining.kind == "dab":
        columns["dab_mean"] = _measure_dab(spans, rgb, glass, staining)
    return columns


def _measure_dab(spans: Spans, rgb: Array, glass: Array, staining: Staining) -> Array:
    """Return the mean DAB of each nucleus outside pigment and ink; NaN if they cover most of it."""
    lookup_table = _build_stain_lookup(glass, staining, _DAB)
    is_pigment = pigment.detect_pigment(rgb, glass, staining.unmixing)
    means = _compute_statistics(*spans, rgb, lookup_table)[:, 0]
    if not is_pigment.any():
        return means
    # With a row of zeros, level 0 removes a pixel from the sum. Each other level counts as 1.
    masked_rgb = np.maximum(rgb, 1)
    masked_rgb[is_pigment], lookup_table[0] = 0, 0
    count_table = np.zeros_like(lookup_table)
    count_table[1:, 0] = 1
    sums, fractions = (
        _compute_statistics(*spans, masked_rgb, table)[:, 0]
        for table in (lookup_table, count_table)
    )
    visible_means = sums / np.where(fractions >= _MIN_VISIBLE_FRACTION, fractions, np.nan)
    return np.where(fractions == 1, means, visible_means)


def compute_cooccurrences(
    outlines: Outlines, rgb: Array, glass: Array, staining: Staining, levels: int
) -> Array:
    """Return the (nucleus, level, level) co-occurrence counts of hematoxylin in adjacent pixels.

    The `levels` span 0 to twice the mean of the nucleus, so the counts are independent of stain
    intensity.
    """
    spans = Spans.from_outlines(outlines, rgb.shape)
    lookup_table = _build_stain_lookup(glass, staining, _HEMATOXYLIN)
    means = np.nan_to_num(_compute_statistics(*spans, rgb, lookup_table)[:, 0])
    return _count_cooccurrences(*spans, rgb, lookup_table, levels / (2 * means.clip(0.01)), levels)


def _build_stain_lookup(glass: Array, staining: Staining, stain_index: int) -> Array:
    """Return the (256, 3) contribution of each channel value to the density of `stain_index`."""
    densities = stains.compute_density(np.arange(256)[:, None], glass)
    return (densities * staining.unmixing[:, stain_index]).astype(np.float32)


@compile_step
def _compute_cross_product(ring: Array, a: int, b: int, c: int) -> float:
    """Return the cross product of the vectors from point `a` of `ring` to points `b` and `c`."""
    ax, ay = ring[b, 0] - ring[a, 0], ring[b, 1] - ring[a, 1]
    return ax * (ring[c, 1] - ring[a, 1]) - ay * (ring[c, 0] - ring[a, 0])


@compile_step
def _compute_hull_area(ring: Array, order: Array, chain: Array) -> float:
    """Return the convex hull area by Andrew's monotone chain. `order` and `chain` are scratch."""
    count = len(ring)
    for i in range(count):
        position = i
        while position and (ring[order[position - 1], 0], ring[order[position - 1], 1]) > (
            ring[i, 0],
            ring[i, 1],
        ):
            order[position] = order[position - 1]
            position -= 1
        order[position] = i
    doubled_area = 0.0
    for side in range(2):
        length = 0
        for i in range(count):
            point = order[count - 1 - i if side else i]
            while (
                length > 1
                and _compute_cross_product(ring, chain[length - 2], chain[length - 1], point) <= 0
            ):
                length -= 1
            chain[length] = point
            length += 1
        for i in range(1, length - 1):
            doubled_area += _compute_cross_product(ring, chain[0], chain[i], chain[i + 1])
    return doubled_area / 2


@compile_step
def _compute_radii(ring: Array, x: float, y: float) -> tuple[float, float, float]:
    """Return the perimeter, and the length-weighted mean and maximum distance from (`x`, `y`)."""
    perimeter = weighted_sum = max_radius = 0.0
    x0, y0 = ring[-1, 0] - x, ring[-1, 1] - y
    previous_radius = np.sqrt(x0 * x0 + y0 * y0)
    for i in range(len(ring)):
        x1, y1 = ring[i, 0] - x, ring[i, 1] - y
        edge_length, radius = np.sqrt((x1 - x0) ** 2 + (y1 - y0) ** 2), np.sqrt(x1 * x1 + y1 * y1)
        perimeter = perimeter + edge_length
        weighted_sum = weighted_sum + edge_length * (previous_radius + radius) / 2
        max_radius, x0, y0, previous_radius = max(max_radius, radius), x1, y1, radius
    return perimeter, weighted_sum / perimeter, max_radius


@compile_kernel("f8[:, ::1](f8[:, ::1], i8[::1])")
def _compute_geometry(points: Array, offsets: Array) -> Array:
    """Return a row per outline: its moments of inertia, `_compute_radii` values and hull area."""
    geometry = np.empty((len(offsets) - 1, 10))
    order, chain = np.empty(len(points), np.int64), np.empty(len(points), np.int64)
    for i in range(len(geometry)):
        ring = points[offsets[i] : offsets[i + 1]]
        (
            geometry[i, 0],
            geometry[i, 1],
            geometry[i, 2],
            geometry[i, 3],
            geometry[i, 4],
            geometry[i, 5],
        ) = compute_polygon_moments(ring, len(ring))
        geometry[i, 6], geometry[i, 7], geometry[i, 8] = _compute_radii(
            ring, geometry[i, 1], geometry[i, 2]
        )
        geometry[i, 9] = _compute_hull_area(ring, order, chain)
    return geometry


@compile_step
def _find_crossings(ring: Array, height: int, width: int, crossings: Array) -> int:
    """Write the sorted flat indices where `ring` crosses pixel rows, and return their count."""
    count, x0, y0 = 0, ring[-1, 0], ring[-1, 1]
    for i in range(len(ring)):
        x1, y1 = ring[i, 0], ring[i, 1]
        first, stop = int(np.ceil(min(y0, y1) - 0.5)), int(np.ceil(max(y0, y1) - 0.5))
        for row in range(max(first, 0), min(stop, height)):
            x = x0 + (row + 0.5 - y0) * (x1 - x0) / (y1 - y0)
            pixel, position = row * width + min(max(int(np.ceil(x - 0.5)), 0), width), count
            while position and crossings[position - 1] > pixel:
                crossings[position] = crossings[position - 1]
                position -= 1
            crossings[position] = pixel
            count += 1
        x0, y0 = x1, y1
    return count


@compile_kernel("UniTuple(i8[::1], 2)(f8[:, ::1], i8[::1], i8, i8)")
def _compute_spans(points: Array, offsets: Array, height: int, width: int) -> tuple[Array, Array]:
    """Return the fields of `Spans` for an image of `height` and `width`."""
    # A traced outline crosses at most two rows between points.
    bounds, ends = np.empty(4 * len(points), np.int64), np.zeros(len(offsets), np.int64)
    for i in range(len(offsets) - 1):
        ring = points[offsets[i] : offsets[i + 1]]
        ends[i + 1] = ends[i] + _find_crossings(ring, height, width, bounds[ends[i] :])
    return bounds, ends


@compile_kernel("f8[::1](i8[::1], i8[::1], i8)")
def _compute_overlap_fractions(bounds: Array, ends: Array, size: int) -> Array:
    """Return the fraction of the pixels of each nucleus that also belong to another nucleus."""
    coverage, fractions = np.zeros(size, np.uint8), np.empty(len(ends) - 1)
    for span in range(0, ends[-1], 2):
        for pixel in range(np.uint64(bounds[span]), np.uint64(bounds[span + 1])):
            coverage[pixel] += 1
    for i in range(len(fractions)):
        count = overlap_count = 0
        for span in range(ends[i], ends[i + 1], 2):
            for pixel in range(np.uint64(bounds[span]), np.uint64(bounds[span + 1])):
                count, overlap_count = count + 1, overlap_count + (coverage[pixel] > 1)
        fractions[i] = overlap_count / count
    return fractions


@compile_step
def _get_stain_density(colors: Array, pixel: int, lookup_table: Array) -> float:
    return (
        lookup_table[colors[pixel, 0], 0]
        + lookup_table[colors[pixel, 1], 1]
        + lookup_table[colors[pixel, 2], 2]
    )


@compile_kernel("f8[:, ::1](i8[::1], i8[::1], u1[:, :, ::1], f4[:, ::1])")
def _compute_statistics(bounds: Array, ends: Array, rgb: Array, lookup_table: Array) -> Array:
    """Return the mean, standard deviation, minimum and maximum stain density of each nucleus."""
    statistics, colors = np.full((len(ends) - 1, 4), np.nan), rgb.reshape(-1, 3)
    for i in range(len(statistics)):
        count, total, squares, low, high = 0, 0.0, 0.0, np.inf, -np.inf
        for span in range(ends[i], ends[i + 1], 2):
            for pixel in range(np.uint64(bounds[span]), np.uint64(bounds[span + 1])):
                value = _get_stain_density(colors, pixel, lookup_table)
                count, total, squares = count + 1, total + value, squares + value * value
                low, high = min(low, value), max(high, value)
        if count:
            mean = total / count
            statistics[i, 0] = mean
            statistics[i, 1] = np.sqrt(max(squares / count - mean * mean, 0.0))
            statistics[i, 2], statistics[i, 3] = low, high
    return statistics


@compile_kernel("i4[:, :, ::1](i8[::1], i8[::1], u1[:, :, ::1], f4[:, ::1], f8[::1], i8)")
def _count_cooccurrences(
    bounds: Array, ends: Array, rgb: Array, lookup_table: Array, scales: Array, levels: int
) -> Array:
    matrices, colors = np.zeros((len(scales), levels, levels), np.int32), rgb.reshape(-1, 3)
    width = rgb.shape[1]
    # For each column: the flat index, nucleus index and level of the last visited pixel.
    previous_pixels = np.full((width, 3), -1, np.int64)
    for i in range(len(matrices)):
        for span in range(ends[i], ends[i + 1], 2):
            for pixel in range(bounds[span], bounds[span + 1]):
                level = min(
                    max(int(_get_stain_density(colors, pixel, lookup_table) * scales[i]), 0),
                    levels - 1,
                )
                column = pixel % width
                if pixel > bounds[span]:
                    matrices[i, previous_pixels[column - 1, 2], level] += 1
                if previous_pixels[column, 0] == pixel - width and previous_pixels[column, 1] == i:
                    matrices[i, previous_pixels[column, 2], level] += 1
                previous_pixels[column, 0] = pixel
                previous_pixels[column, 1] = i
                previous_pixels[column, 2] = level
    return matrices
