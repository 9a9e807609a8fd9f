"""Subpixel contour tracing and polygon measurements."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

# The minimum distance of a vertex from a pixel center, which prevents self-intersection.
_MIN_CENTER_DISTANCE_PX = 0.1
# A vertex within this distance of the line between its neighbors is redundant.
_COLLINEAR_TOLERANCE_PX = 0.06
SUBPIXELS = 256
"""Coordinates are rounded to this many steps per pixel, so that adding a tile offset is exact."""
# A WKB point is two doubles. A polygon also has a header and repeats its first point.
_POINT_BYTES, _HEADER_BYTES = 16, 13
_EXTRA_BYTES = _HEADER_BYTES + _POINT_BYTES
WKB_POLYGON = 3


class Outlines(NamedTuple):
    """Concatenated polygons: polygon i is ``points[offsets[i] : offsets[i + 1]]``, as (x, y)."""

    points: Array
    offsets: Array

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def select_polygons(self, is_selected: Array) -> Outlines:
        """Return the polygons for which the boolean array `is_selected` is true."""
        points = self.points.compress(is_selected.repeat(self.lengths), 0)
        return Outlines(points, np.r_[0, self.lengths[is_selected].cumsum()])

    def compute_perimeters(self) -> Array:
        """Return the perimeter of each polygon, in pixels."""
        next_indices = np.arange(1, len(self.points) + 1)
        next_indices[self.offsets[1:] - 1] = self.offsets[:-1]
        dx, dy = (self.points.take(next_indices, 0) - self.points).T
        # `np.hypot` is not vectorized.
        return np.add.reduceat(np.sqrt(dx * dx + dy * dy), self.offsets[:-1])

    def to_wkb(self) -> pa.Array:
        """Return the polygons as an Arrow binary array of WKB, without per-polygon objects."""
        starts = _POINT_BYTES * self.offsets + _EXTRA_BYTES * np.arange(len(self.offsets))
        starts = starts.astype(np.int32)
        content = np.empty(starts[-1], np.uint8)
        _write_wkb(np.ascontiguousarray(self.points).view(np.uint8).ravel(), self.offsets, content)
        buffers = [None, pa.py_buffer(starts), pa.py_buffer(content)]
        return pa.Array.from_buffers(pa.binary(), len(starts) - 1, buffers)


@compile_kernel("void(u1[::1], i8[::1], u1[::1])")
def _write_wkb(coordinates: Array, offsets: Array, out: Array) -> None:
    offset = 0
    for polygon in range(len(offsets) - 1):
        ring = coordinates[_POINT_BYTES * offsets[polygon] : _POINT_BYTES * offsets[polygon + 1]]
        # The header is the byte order (little-endian), the type, the ring count and the point
        # count.
        out[offset] = 1
        write_uint32(WKB_POLYGON, out, offset + 1)
        write_uint32(1, out, offset + 5)
        write_uint32(len(ring) // _POINT_BYTES + 1, out, offset + 9)
        body = out[offset + _HEADER_BYTES :]
        for i in range(len(ring)):
            body[i] = ring[i]
        for i in range(_POINT_BYTES):
            body[len(ring) + i] = ring[i]
        offset += _EXTRA_BYTES + len(ring)


@compile_step
def write_uint32(value: int, out: Array, offset: int) -> None:
    for byte in range(4):
        out[offset + byte] = (value >> (8 * byte)) & 255


@compile_step
def trace_contour(values: Array, width: int, level: float, start: int, points: Array) -> int:
    """Trace the contour `values` = `level` clockwise from the left edge of the pixel `start`.

    `values` is a flattened image of `width` columns. Write (x, y) rows to `points`, with pixel
    centers at +0.5, until the contour closes or `points` is full. Return the row count.
    """
    pixel, x, y = start, start % width, start // width
    # The offset from the pixel to its neighbor outside the contour.
    dx, dy = -1, 0
    for count in range(len(points)):
        inside, outside = np.float32(values[pixel]), np.float32(values[pixel + dy * width + dx])
        fraction = min(
            max(float((inside - level) / (inside - outside)), _MIN_CENTER_DISTANCE_PX),
            1 - _MIN_CENTER_DISTANCE_PX,
        )
        points[count, 0], points[count, 1] = x + 0.5 + fraction * dx, y + 0.5 + fraction * dy
        next_pixel = pixel + dx * width - dy
        # The three cases are a convex corner, a concave corner and a straight edge.
        if values[next_pixel] <= level:
            dx, dy = -dy, dx
        elif values[next_pixel + dy * width + dx] > level:
            pixel, x, y = next_pixel + dy * width + dx, x - dy + dx, y + dx + dy
            dx, dy = dy, -dx
        else:
            pixel, x, y = next_pixel, x - dy, y + dx
        if pixel == start and dx == -1:
            return count + 1
    return len(points)


@compile_step
def compute_signed_area(points: Array, count: int) -> float:
    """Return the signed area of the polygon in the first `count` rows of `points`."""
    double_area, x, y = 0.0, points[count - 1, 0], points[count - 1, 1]
    for i in range(count):
        double_area += x * points[i, 1] - y * points[i, 0]
        x, y = points[i, 0], points[i, 1]
    return double_area / 2


@compile_step
def trace_largest_contour(phi: Array, width: int, row: int, points: Array) -> int:
    """Trace the largest outer contour of `phi` > 0 that crosses `row`; return its point count."""
    best_start, best_area, last_start, count = -1, 0.0, -1, 0
    for pixel in range(row * width + 1, (row + 1) * width - 1):
        if phi[pixel] > 0 >= phi[pixel - 1]:
            last_start, count = pixel, trace_contour(phi, width, 0.0, pixel, points)
            area = compute_signed_area(points, count)
            if area > best_area and count < len(points):
                best_start, best_area = pixel, area
    if best_start < 0:
        return 0
    return count if best_start == last_start else trace_contour(phi, width, 0.0, best_start, points)


@compile_step
def remove_collinear_points(points: Array, count: int) -> int:
    """Remove collinear `points` in place, never two consecutive ones; return the new count."""
    output_count, is_dropped = 1, False
    for i in range(1, count):
        next_index = i + 1 if i + 1 < count else 0
        x = points[i, 0] - points[output_count - 1, 0]
        y = points[i, 1] - points[output_count - 1, 1]
        dx = points[next_index, 0] - points[output_count - 1, 0]
        dy = points[next_index, 1] - points[output_count - 1, 1]
        is_dropped = not is_dropped and (x * dy - y * dx) ** 2 < _COLLINEAR_TOLERANCE_PX**2 * (
            dx * dx + dy * dy
        )
        if not is_dropped:
            points[output_count, 0], points[output_count, 1] = points[i, 0], points[i, 1]
            output_count += 1
    return output_count


@compile_step
def compute_polygon_moments(
    points: Array, count: int
) -> tuple[float, float, float, float, float, float]:
    """Return a polygon's area, centroid (x, y), semi-axes and angle, using Green's theorem."""
    area = sx = sy = sxx = sxy = syy = 0.0
    ox, oy = np.float64(points[0, 0]), np.float64(points[0, 1])
    x0, y0 = points[count - 1, 0] - ox, points[count - 1, 1] - oy
    for i in range(count):
        x1, y1 = points[i, 0] - ox, points[i, 1] - oy
        cross = x0 * y1 - x1 * y0
        area += cross / 2
        sx, sy = sx + (x0 + x1) * cross / 6, sy + (y0 + y1) * cross / 6
        sxx += (x0 * x0 + x0 * x1 + x1 * x1) * cross / 12
        syy += (y0 * y0 + y0 * y1 + y1 * y1) * cross / 12
        sxy += (2 * x0 * y0 + x0 * y1 + x1 * y0 + 2 * x1 * y1) * cross / 24
        x0, y0 = x1, y1
    x, y = sx / area, sy / area
    xx, xy, yy = sxx / area - x * x, sxy / area - x * y, syy / area - y * y
    half_eigenvalue_gap = np.sqrt(((xx - yy) / 2) ** 2 + xy * xy)
    major = 2 * np.sqrt((xx + yy) / 2 + half_eigenvalue_gap)
    minor = 2 * np.sqrt(max((xx + yy) / 2 - half_eigenvalue_gap, 1e-4))
    return area, x + ox, y + oy, major, minor, np.arctan2(2 * xy, xx - yy) / 2


@compile_step
def write_contour(
    phi: Array, frame: tuple[int, int, int, int], row: int, points: Array, out: Array
) -> int:
    """Write the zero contour of `phi` to `out`, rounded to `SUBPIXELS`; return its point count.

    `frame` is the (top, left, height, width) of `phi`, and `points` is a scratch buffer.
    """
    top, left, _, width = frame
    count = trace_largest_contour(phi, width, row, points)
    count = remove_collinear_points(points, count) if count else 0
    for i in range(count):
        out[i, 0] = left + np.rint(points[i, 0] * SUBPIXELS) / SUBPIXELS
        out[i, 1] = top + np.rint(points[i, 1] * SUBPIXELS) / SUBPIXELS
    return count


def trace_label_outlines(labels: Array, boxes: Array) -> Outlines:
    """Return the smoothed outer contour of each label from 1; an unused label has no points."""
    sides = np.maximum(boxes[1:, 2:] - boxes[1:, :2], 0).astype(np.int64) + 4
    areas = sides.prod(1)
    # The buffer size is an upper bound on the total contour length, from the boxes or the image.
    points = np.empty((2 * min(areas.sum(), 2 * labels.size + 16 * len(areas)), 2))
    ends = _trace_labels(labels, boxes, areas.max(initial=0), points)
    return Outlines(points[: ends[-1]], ends)


@compile_step
def _write_level_set(
    labels: Array, label: int, frame: tuple[int, int, int, int], phi: Array, mask: Array
) -> int:
    """Write a smoothed, sign-preserving level set of `label` to `phi`; return its widest row."""
    top, left, height, width = frame
    widest_row, max_count = 0, 0
    for i in range(height * width):
        mask[i], phi[i] = 0, -0.5
    for y in range(2, height - 2):
        line, mask_row, count = labels[top + y, left + 2 :], mask[y * width + 2 :], 0
        for x in range(width - 4):
            mask_row[x] = line[x] == label
            count += line[x] == label
        if count > max_count:
            widest_row, max_count = y, count
    center_rows, lower_rows, out = mask[width:], mask[2 * width :], phi[width + 1 :]
    for i in range((height - 2) * width - 2):
        weight = np.uint8(
            _apply_binomial_filter(mask, i)
            + 2 * _apply_binomial_filter(center_rows, i)
            + _apply_binomial_filter(lower_rows, i)
        )
        blurred = np.float32(weight) / np.float32(16) - np.float32(0.5)
        min_magnitude = np.float32(0.1)
        out[i] = max(blurred, min_magnitude) if center_rows[i + 1] else min(blurred, -min_magnitude)
    return widest_row


@compile_step
def _apply_binomial_filter(values: Array, i: int) -> int:
    return int(values[i] + 2 * values[i + 1] + values[i + 2])


@compile_kernel("i8[::1](i4[:, ::1], i4[:, ::1], i8, f8[:, ::1])")
def _trace_labels(labels: Array, boxes: Array, max_area: int, out: Array) -> Array:
    phi, mask = np.empty(max_area, np.float32), np.empty(max_area, np.uint8)
    points, ends = np.empty((2 * max_area, 2)), np.zeros(len(boxes), np.int64)
    for label in range(1, len(boxes)):
        ends[label] = ends[label - 1]
        top, left = boxes[label, 0] - 2, boxes[label, 1] - 2
        if boxes[label, 2] > 0:
            frame = top, left, boxes[label, 2] + 2 - top, boxes[label, 3] + 2 - left
            row = _write_level_set(labels, label, frame, phi, mask)
            ends[label] += write_contour(phi, frame, row, points, out[ends[label] :])
    return ends
