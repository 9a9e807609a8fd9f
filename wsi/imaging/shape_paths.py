"""The vertices of many shapes as flat arrays, read from WKB without an object per shape."""

from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import shapely

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

_POINT, _POLYGON, _GEOMETRY_COLLECTION = 1, 3, 7
_LITTLE_ENDIAN = 1
_VERTEX_BYTES = 16


class ShapePaths(NamedTuple):
    """Shapes that consist of paths. A path is a point, a line, or a closed ring of a polygon."""

    points: Array
    """The (n, 2) float64 x, y of all paths."""
    path_starts: Array
    """The index in `points` of the start of each path, followed by the number of points."""
    is_ring: Array
    shape_starts: Array
    """The index of the first path of each shape, followed by the number of paths."""

    @classmethod
    def from_points(cls, points: Array, points_per_shape: int = 1) -> Self:
        """Return shapes of one open path each, from consecutive `points`."""
        indices = np.arange(len(points) // points_per_shape + 1)
        return cls(
            points, indices * points_per_shape, np.zeros(len(indices) - 1, np.bool_), indices
        )

    @classmethod
    def from_wkb(cls, column: pa.ChunkedArray) -> Self:
        """Parse the valid WKB `column`. A null value gives a shape without paths."""
        values = column.cast(pa.large_binary()).fill_null(b"").combine_chunks()
        _, offset_buffer, content_buffer = values.buffers()
        offsets = np.frombuffer(offset_buffer, np.int64)[values.offset :][: len(values) + 1].copy()
        content = np.require(np.frombuffer(content_buffer or b"", np.uint8), requirements="W")
        vertex_bytes, path_starts, is_ring, shape_starts = _parse_shapes(content, offsets)
        if shape_starts[-1] < 0:
            geometries = shapely.from_wkb(column.to_numpy())
            wkb = shapely.to_wkb(geometries, output_dimension=2, byte_order=_LITTLE_ENDIAN)
            return cls.from_wkb(pa.chunked_array([wkb], pa.large_binary()))
        return cls(vertex_bytes.view("<f8").reshape(-1, 2), path_starts, is_ring, shape_starts)

    def compute_bounds(self) -> Array:
        """Return (min x, min y, max x, max y) of each shape. Without points, min exceeds max."""
        return _compute_bounds(self.points, self.path_starts[self.shape_starts])


@compile_step
def _read_uint32(content: Array, offset: int) -> int:
    value = 0
    for index in range(4):
        value |= int(np.int64(content[offset + index])) << (8 * index)
    return value


@compile_kernel("Tuple((u1[::1], i8[::1], b1[::1], i8[::1]))(u1[::1], i8[::1])")
def _parse_shapes(content: Array, offsets: Array) -> tuple[Array, Array, Array, Array]:
    """Return the fields of `ShapePaths`, with the points as bytes.

    The last shape start is -1 if any WKB is not little-endian and two-dimensional.
    """
    byte_count = offsets[-1] - offsets[0]
    vertex_bytes = np.empty(byte_count, np.uint8)
    path_starts = np.zeros(byte_count // _VERTEX_BYTES + 1, np.int64)
    is_ring = np.empty(len(path_starts), np.bool_)
    shape_starts = np.full(len(offsets), -1, np.int64)
    path_count = 0
    for shape in range(len(offsets) - 1):
        shape_starts[shape], offset = path_count, offsets[shape]
        # The members of a collection follow its header, each with a header of its own.
        while offset < offsets[shape + 1]:
            kind = _read_uint32(content, offset + 1)
            if content[offset] != _LITTLE_ENDIAN or kind > _GEOMETRY_COLLECTION:
                return vertex_bytes, path_starts, is_ring, shape_starts
            offset, ring_count = offset + 5, 1
            if kind >= _POLYGON:
                ring_count = _read_uint32(content, offset) if kind == _POLYGON else 0
                offset += 4
            for _ in range(ring_count):
                point_count = 1 if kind == _POINT else _read_uint32(content, offset)
                offset += 0 if kind == _POINT else 4
                size, start = point_count * _VERTEX_BYTES, path_starts[path_count] * _VERTEX_BYTES
                source, destination = content[offset : offset + size], vertex_bytes[start:]
                for index in range(size):
                    destination[index] = source[index]
                offset += size
                if point_count:
                    is_ring[path_count] = kind == _POLYGON
                    path_starts[path_count + 1] = path_starts[path_count] + point_count
                    path_count += 1
    shape_starts[-1] = path_count
    return (
        vertex_bytes[: path_starts[path_count] * _VERTEX_BYTES],
        path_starts[: path_count + 1].copy(),
        is_ring[:path_count].copy(),
        shape_starts,
    )


@compile_kernel("f8[:, ::1](f8[:, ::1], i8[::1])")
def _compute_bounds(points: Array, starts: Array) -> Array:
    bounds = np.empty((len(starts) - 1, 4))
    for shape in range(len(bounds)):
        for axis in range(2):
            low, high = np.inf, -np.inf
            for index in range(starts[shape], starts[shape + 1]):
                # An empty point has NaN coordinates, which fail both comparisons.
                value = points[index, axis]
                low, high = value if value < low else low, value if value > high else high
            bounds[shape, axis], bounds[shape, axis + 2] = low, high
    return bounds
