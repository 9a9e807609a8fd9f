"""Repeated point queries and rasterization of one polygon, which may have millions of vertices."""

import threading
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import shapely

from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.object_spans import expand_ranges
from wsi.types import Array

_OUTSIDE, _INSIDE, _BOUNDARY = range(3)
_CELLS_PER_EDGE, _MAX_GRID_SIDE = 64, 4096


class _Grid(NamedTuple):
    """Square cells, each `_OUTSIDE` the polygon, `_INSIDE` it, or crossed by its `_BOUNDARY`."""

    states: Array
    origin: Array
    cell_size: float

    def locate_points(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Return the row and column of each point, which must be within the polygon's bounds."""
        rows, columns = (y - self.origin[1]) / self.cell_size, (x - self.origin[0]) / self.cell_size
        return rows.astype(np.intp), columns.astype(np.intp)


class PolygonIndex:
    """A polygon or multipolygon with caches that are built on first use. It is thread-safe."""

    def __init__(self, geometry: shapely.Geometry) -> None:
        self.geometry = geometry
        self._lock = threading.Lock()
        self._row_edges: dict[tuple[float, float], dict[tuple[int, int], Array]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PolygonIndex, (self.geometry,)

    def contains_points(self, x: Array, y: Array) -> Array:
        """Return whether each point (`x`, `y`) is in the polygon or on its boundary."""
        left, top, right, bottom = self.geometry.bounds
        is_inside: Array = (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
        if is_inside.any():
            x, y = x[is_inside].astype(np.float64), y[is_inside].astype(np.float64)
            # GEOS builds the index of a prepared geometry lazily, which is not thread-safe.
            with self._lock:
                states = self._grid.states[self._grid.locate_points(x, y)]
                if (is_near := states == _BOUNDARY).any():
                    states[is_near] = shapely.intersects_xy(self._prepared, x[is_near], y[is_near])
            is_inside[is_inside] = states
        return is_inside

    def rasterize(self, box: Box, pixel_size: tuple[float, float]) -> Array:
        """Return the result of `raster.rasterize_geometry`."""
        # The tiles of a row share their edges, so that a tile does not cost all of the polygon's.
        edges_by_rows = self._row_edges.get(pixel_size, {})
        self._row_edges = {pixel_size: edges_by_rows}
        if (edges := edges_by_rows.get(rows := (box.top, box.bottom))) is None:
            edges = edges_by_rows[rows] = self._select_edges(*rows, pixel_size)
        return raster.rasterize_edges(edges, box)

    def _select_edges(self, top: int, bottom: int, pixel_size: tuple[float, float]) -> Array:
        """Return the edges that reach the rows from `top` to `bottom`, in pixels."""
        start_y, end_y = self._edges[:, 1] / pixel_size[0], self._edges[:, 3] / pixel_size[0]
        is_selected = (np.maximum(start_y, end_y) >= top) & (np.minimum(start_y, end_y) <= bottom)
        return self._edges[is_selected] / np.tile(pixel_size[::-1], 2)

    @cached_property
    def _edges(self) -> Array:
        return raster.extract_edges(np.array([self.geometry]))[0]

    @cached_property
    def _prepared(self) -> shapely.Geometry:
        geometry = shapely.from_wkb(self.geometry.wkb)
        shapely.prepare(geometry)
        return geometry

    @cached_property
    def _grid(self) -> _Grid:
        """The grid that answers most queries: GEOS visits every edge in the row of a point."""
        origin, corner = np.reshape(self.geometry.bounds, (2, 2))
        side = min(np.sqrt(_CELLS_PER_EDGE * len(self._edges)) + 1, _MAX_GRID_SIDE)
        cell_size = float((corner - origin).max() / side) or 1.0
        width, height = ((corner - origin) / cell_size).astype(np.intp) + 2
        edges = (self._edges - np.tile(origin, 2)) / cell_size
        states = raster.rasterize_edges(edges, Box.from_shape((height, width))).view(np.uint8)
        x0, y0, x1, y1 = _split_edges(edges).T.astype(np.intp)
        for rows, columns in (y0, x0), (y0, x1), (y1, x0), (y1, x1):
            states[rows, columns] = _BOUNDARY
        return _Grid(states, origin, cell_size)


def _split_edges(edges: Array) -> Array:
    """Split `edges` into pieces shorter than a cell, and return the bounds of each piece."""
    starts, vectors = edges[:, :2], edges[:, 2:] - edges[:, :2]
    counts = (1.01 * abs(vectors).max(1, initial=0)).astype(np.int64) + 1
    steps, indices = expand_ranges(np.zeros_like(counts), counts)
    piece_vectors = (vectors / counts[:, None])[indices]
    piece_starts = starts[indices] + steps[:, None] * piece_vectors
    piece_stops = piece_starts + piece_vectors
    # The padding covers rounding errors where an edge runs along the border of a cell.
    lows, highs = np.minimum(piece_starts, piece_stops), np.maximum(piece_starts, piece_stops)
    return np.hstack([lows - 1e-9, highs + 1e-9])
