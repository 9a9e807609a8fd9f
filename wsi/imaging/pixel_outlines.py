"""Exact outlines of objects along their pixel edges, as valid polygons with holes.

The outlines are traced from spans, so an object needs no raster of its bounding box. Span i has
the left edge 2i, which a ring follows upward, and the right edge 2i + 1, which it follows downward.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import shapely

from wsi.imaging.contours import WKB_POLYGON, write_uint32
from wsi.imaging.object_spans import ObjectSpans
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

_WKB_MULTIPOLYGON = 6
_HEADER_BYTES = 9
# A span adds at most four corners, and one polygon header, ring header and closing point.
_MAX_SPAN_BYTES = 5 * 16 + _HEADER_BYTES + 4


def trace_pixel_outlines(objects: ObjectSpans, x_edges: Array, y_edges: Array) -> pa.Array:
    """Return the WKB of each of `objects`: a MultiPolygon if it is not 4-connected.

    `x_edges` and `y_edges` are the output coordinates of the edges of the columns and rows.
    """
    components, object_indices = objects.split_components(diagonal=False)
    first_components = np.searchsorted(object_indices, np.arange(len(objects) + 1))
    content = np.empty(_MAX_SPAN_BYTES * len(objects.spans) + _HEADER_BYTES * len(objects), "u1")
    offsets = _write_objects(
        components.spans, components.offsets, first_components, x_edges, y_edges, content
    )
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(content[: offsets[-1]])]
    return pa.Array.from_buffers(pa.large_binary(), len(objects), buffers).cast(pa.binary())


def trace_mask(mask: Array, cell_px: Sequence[float]) -> shapely.Geometry:
    """Return the exact outline of the cells of `mask`, whose (height, width) is `cell_px`."""
    y_edges, x_edges = (
        np.arange(n + 1.0) * size for n, size in zip(mask.shape, cell_px, strict=True)
    )
    outlines = trace_pixel_outlines(ObjectSpans.from_labels(mask.view(np.uint8)), x_edges, y_edges)
    return shapely.from_wkb(outlines[0].as_py()) if len(outlines) else shapely.MultiPolygon()


@compile_step
def _get_column(spans: Array, edge: int) -> int:
    return spans[edge >> 1, 1 + (edge & 1)]


@compile_step
def _link_rows(spans: Array, start: int, middle: int, stop: int, successors: Array) -> None:
    """Link the edges [`start`, `middle`) of one row and [`middle`, `stop`) of the next row.

    In order of column, consecutive pairs of edges are the ends of a horizontal segment. Left edges
    sort first, which joins diagonal pixels and so keeps each ring from touching itself.
    """
    upper, lower, previous_edge = start, middle, -1
    while upper < middle or lower < stop:
        is_upper = lower == stop or (
            upper < middle
            and 2 * _get_column(spans, upper) + (upper & 1)
            <= 2 * _get_column(spans, lower) + (lower & 1)
        )
        edge = upper if is_upper else lower
        upper, lower = upper + is_upper, lower + (not is_upper)
        if previous_edge < 0:
            previous_edge = edge
        elif is_upper == (edge & 1):
            successors[edge], previous_edge = previous_edge, -1
        else:
            successors[previous_edge], previous_edge = edge, -1


@compile_step
def _link_edges(spans: Array, first_span: int, stop_span: int, successors: Array) -> None:
    """Write the next edge of each edge of one connected component to `successors`."""
    start = middle = first_span
    while start < stop_span:
        stop = middle
        while stop < stop_span and spans[stop, 0] == spans[middle, 0]:
            stop += 1
        _link_rows(spans, 2 * start, 2 * middle, 2 * stop, successors)
        start, middle = middle, stop


@compile_step
def _trace_ring(
    spans: Array, edge: int, successors: Array, x_edges: Array, y_edges: Array, coordinates: Array
) -> int:
    """Write the closed ring of `edge` to `coordinates`, and unlink it. Return the value count."""
    count = 0
    while successors[edge] >= 0:
        successor, successors[edge] = successors[edge], -1
        column, next_column = _get_column(spans, edge), _get_column(spans, successor)
        if column != next_column:
            coordinates[count], coordinates[count + 2] = x_edges[column], x_edges[next_column]
            coordinates[count + 1] = y_edges[spans[edge >> 1, 0] + (edge & 1)]
            coordinates[count + 3] = coordinates[count + 1]
            count += 4
        edge = successor
    coordinates[count], coordinates[count + 1] = coordinates[0], coordinates[1]
    return count + 2


@compile_step
def _write_header(geometry_type: int, element_count: int, out: Array, offset: int) -> None:
    out[offset] = 1
    write_uint32(geometry_type, out, offset + 1)
    write_uint32(element_count, out, offset + 5)


@compile_step
def _write_ring(coordinate_bytes: Array, value_count: int, out: Array, offset: int) -> int:
    write_uint32(value_count // 2, out, offset)
    body = out[offset + 4 :]
    for i in range(8 * value_count):
        body[i] = coordinate_bytes[i]
    return offset + 4 + 8 * value_count


@compile_kernel("i8[::1](i4[:, ::1], i8[::1], i8[::1], f8[::1], f8[::1], u1[::1])")
def _write_objects(
    spans: Array,
    first_spans: Array,
    first_components: Array,
    x_edges: Array,
    y_edges: Array,
    out: Array,
) -> Array:
    """Write the WKB of each object to `out`, and return the offsets."""
    successors, coordinates = np.empty(2 * len(spans), np.int64), np.empty(8 * len(spans) + 2)
    coordinate_bytes = coordinates.view(np.uint8)
    offsets, offset = np.zeros(len(first_components), np.int64), 0
    for index in range(len(first_components) - 1):
        component_count = first_components[index + 1] - first_components[index]
        if component_count != 1:
            _write_header(_WKB_MULTIPOLYGON, component_count, out, offset)
            offset += _HEADER_BYTES
        for component in range(first_components[index], first_components[index + 1]):
            _link_edges(spans, first_spans[component], first_spans[component + 1], successors)
            header_offset, offset, ring_count = offset, offset + _HEADER_BYTES, 0
            # The first left edge is on the shell, and any that remain are on holes.
            for span in range(first_spans[component], first_spans[component + 1]):
                if successors[2 * span] >= 0:
                    count = _trace_ring(spans, 2 * span, successors, x_edges, y_edges, coordinates)
                    offset = _write_ring(coordinate_bytes, count, out, offset)
                    ring_count += 1
            _write_header(WKB_POLYGON, ring_count, out, header_offset)
        offsets[index + 1] = offset
    return offsets
