"""Polygon rasterization. A pixel belongs to a polygon if the polygon contains its center."""

import numpy as np
import shapely

from wsi.imaging.boxes import Box
from wsi.imaging.object_spans import ObjectSpans, expand_ranges
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array


def rasterize_geometry(
    geometry: shapely.Geometry, box: Box, pixel_size: tuple[float, float] = (1, 1)
) -> Array:
    """Return the mask of `geometry` over `box`, for pixels of `pixel_size` (height, width)."""
    edges, _ = extract_edges(np.array([geometry]))
    return rasterize_edges(edges / np.tile(pixel_size[::-1], 2), box)


def rasterize_edges(edges: Array, box: Box) -> Array:
    """Return the mask over `box` of the polygon with the (x0, y0, x1, y1) `edges`."""
    mask = np.zeros(box.shape, np.bool_)
    _fill_mask(edges, box.top, box.left, mask)
    return mask


def compute_bounding_box(
    geometry: shapely.Geometry, pixel_size: tuple[float, float] = (1, 1)
) -> Box:
    """Return the bounding box of `geometry`, in pixels of `pixel_size` (height, width)."""
    left, top, right, bottom = shapely.bounds(geometry) / np.tile(pixel_size[::-1], 2)
    return Box(int(np.floor(top)), int(np.floor(left)), int(bottom) + 1, int(right) + 1)


def rasterize_labels(polygons: Array, box: Box, ids: Array) -> Array:
    """Return a label image of `polygons` over `box`, with the labels `ids`.

    A pixel in several polygons is assigned to the one whose boundary is farthest from it.
    """
    edges, polygon_indices = extract_edges(polygons)
    starts = np.searchsorted(polygon_indices, np.arange(len(polygons) + 1))
    labels = np.zeros(box.shape, np.uint32)
    _draw_labels(edges, starts, ids.astype(np.uint32), box.top, box.left, labels)
    return labels


def rasterize_spans(polygons: Array, box: Box) -> ObjectSpans:
    """Return the pixels of each of `polygons` within `box`."""
    edges, polygon_indices = extract_edges(polygons)
    row_ranges = np.ceil(np.sort(edges[:, 1::2]) - 0.5).clip(box.top, box.bottom)
    rows, edge_indices = expand_ranges(*row_ranges.T.astype(np.int64))
    x0, y0, x1, y1 = edges[edge_indices].T
    x = x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0)
    columns = np.ceil(x - 0.5).clip(box.left, box.right).astype(np.int64)
    # By the even-odd rule, consecutive crossings of a row are the ends of a span.
    order = np.lexsort((columns, rows, polygon_indices[edge_indices]))
    starts, stops = order.reshape(-1, 2)[np.diff(columns[order])[::2] > 0].T
    return ObjectSpans.from_lengths(
        np.stack([rows[starts], columns[starts], columns[stops]], 1),
        np.bincount(polygon_indices[edge_indices[starts]], minlength=len(polygons)),
    )


def extract_edges(polygons: Array) -> tuple[Array, Array]:
    """Return the edges of `polygons` as (x0, y0, x1, y1) rows, and each edge's polygon index."""
    parts, polygon_indices = shapely.get_parts(polygons, return_index=True)
    rings, part_indices = shapely.get_rings(parts, return_index=True)
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    is_same_ring = ring_indices[:-1] == ring_indices[1:]
    edges = np.hstack([points[:-1], points[1:]])[is_same_ring]
    return edges, polygon_indices[part_indices][ring_indices[1:][is_same_ring]]


@compile_step
def _fill_edges(edges: Array, top: int, left: int, mask: Array) -> None:
    """Fill `mask` by the even-odd rule: toggle each edge crossing, then accumulate along rows."""
    height, width = mask.shape
    for i in range(len(edges)):
        x0, y0, x1, y1 = edges[i, 0], edges[i, 1], edges[i, 2], edges[i, 3]
        first = int(min(max(np.ceil(min(y0, y1) - 0.5) - top, 0), height))
        stop = int(min(max(np.ceil(max(y0, y1) - 0.5) - top, 0), height))
        for row in range(first, stop):
            x = x0 + (row + top + 0.5 - y0) * (x1 - x0) / (y1 - y0)
            column = max(np.ceil(x - 0.5) - left, 0)
            if column < width:
                mask[row, int(column)] ^= True
    for row in range(height):
        for i in range(1, width):
            mask[row, i] ^= mask[row, i - 1]


@compile_kernel("void(f8[:, ::1], i8, i8, b1[:, ::1])")
def _fill_mask(edges: Array, top: int, left: int, mask: Array) -> None:
    _fill_edges(edges, top, left, mask)


@compile_step
def _compute_squared_distance(edges: Array, x: float, y: float) -> float:
    """Return the squared distance from (`x`, `y`) to the nearest of `edges`."""
    minimum = np.inf
    for i in range(len(edges)):
        dx, dy = edges[i, 2] - edges[i, 0], edges[i, 3] - edges[i, 1]
        px, py = x - edges[i, 0], y - edges[i, 1]
        projection = min(max((px * dx + py * dy) / (dx * dx + dy * dy + 1e-30), 0.0), 1.0)
        minimum = min(minimum, (px - projection * dx) ** 2 + (py - projection * dy) ** 2)
    return minimum


@compile_step
def _compute_pixel_range(values: Array, start: int, length: int) -> tuple[int, int]:
    """Return the start and length of the pixel range of `values`, clipped to the given range."""
    low, high = start + length, start
    for i in range(len(values)):
        low, high = min(low, int(np.floor(values[i]))), max(high, int(np.ceil(values[i])))
    return max(low, start), max(min(high, start + length) - max(low, start), 0)


@compile_kernel("void(f8[:, ::1], i8[::1], u4[::1], i8, i8, u4[:, ::1])")
def _draw_labels(
    edges: Array, starts: Array, ids: Array, top: int, left: int, labels: Array
) -> None:
    """Draw the polygons into `labels`, and then replace their 1-based numbers with `ids`.

    The numbers index `starts`, which locates the edges of an overlapping polygon.
    """
    for polygon_number in range(1, len(starts)):
        polygon_edges = edges[starts[polygon_number - 1] : starts[polygon_number]]
        y0, height = _compute_pixel_range(polygon_edges[:, 1], top, labels.shape[0])
        x0, width = _compute_pixel_range(polygon_edges[:, 0], left, labels.shape[1])
        mask, window = np.zeros((height, width), np.bool_), labels[y0 - top :, x0 - left :]
        _fill_edges(polygon_edges, y0, x0, mask)
        for row in range(height):
            for column in range(width):
                if not mask[row, column]:
                    continue
                previous_number = np.int64(window[row, column])
                if previous_number:
                    x, y = x0 + column + 0.5, y0 + row + 0.5
                    previous_edges = edges[starts[previous_number - 1] : starts[previous_number]]
                    if _compute_squared_distance(previous_edges, x, y) >= _compute_squared_distance(
                        polygon_edges, x, y
                    ):
                        continue
                window[row, column] = polygon_number
    pixels = labels.ravel()
    for i in range(len(pixels)):
        if pixels[i]:
            pixels[i] = ids[pixels[i] - 1]
