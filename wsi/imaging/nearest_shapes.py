"""Exact signed distances from points to the nearest of many shapes, through a tree of boxes.

Shapely's `STRtree.query_nearest` gives the same distances, but needs an object for every point and
shape, and has no sign.
"""

from typing import NamedTuple, Self

import numpy as np

from wsi.imaging.hilbert import compute_hilbert_order
from wsi.imaging.shape_paths import ShapePaths
from wsi.jit import compile_inline_step, compile_kernel, compile_step
from wsi.types import Array

NO_ID = np.iinfo(np.int64).max
_MAX_TREE_DEPTH = 64


class NearestShapes(NamedTuple):
    """For each query point, the best match so far."""

    distances: Array
    """Negative inside a polygon, and infinite without a match."""
    ids: Array
    points: Array
    """The nearest (x, y) on the outline."""

    @classmethod
    def create_empty(cls, count: int) -> Self:
        return cls(np.full(count, np.inf), np.full(count, NO_ID), np.full((count, 2), np.nan))


class ShapeTree(NamedTuple):
    """A complete binary tree of bounding boxes, whose leaves are shapes in Hilbert order."""

    shapes: ShapePaths
    ids: Array
    """The int64 id of each shape. Of several equally near shapes, the lowest id is the match."""
    leaf_shapes: Array
    boxes: Array
    """Node 1 is the root, and node i has the children 2i and 2i + 1."""

    @classmethod
    def from_shapes(cls, shapes: ShapePaths, ids: Array) -> Self:
        bounds = shapes.compute_bounds()
        indices = np.flatnonzero(np.isfinite(bounds).all(1))
        centers = bounds[indices, :2] + bounds[indices, 2:]
        leaf_shapes = indices[compute_hilbert_order(centers)]
        count = 1 << max(len(leaf_shapes) - 1, 0).bit_length()
        boxes = np.tile([np.inf, np.inf, -np.inf, -np.inf], (2 * count, 1))
        boxes[count:][: len(leaf_shapes)] = bounds[leaf_shapes]
        while count := count // 2:
            left, right = boxes[2 * count : 4 * count : 2], boxes[2 * count + 1 : 4 * count : 2]
            boxes[count : 2 * count, :2] = np.minimum(left[:, :2], right[:, :2])
            boxes[count : 2 * count, 2:] = np.maximum(left[:, 2:], right[:, 2:])
        return cls(shapes, ids, leaf_shapes, boxes)

    def update_nearest(self, points: Array, excluded_ids: Array, nearest: NearestShapes) -> None:
        """Improve `nearest` for each of `points`, ignoring the shape in `excluded_ids` for it."""
        # Numba rejects the read-only arrays that a worker unpickles.
        arrays = (*self.shapes, self.ids, self.leaf_shapes, self.boxes, points, excluded_ids)
        arguments = [*(np.require(array, requirements=["C", "W"]) for array in arrays), *nearest]
        _search_tree(*arguments)


def could_improve(box: Array, points: Array, distances: Array) -> bool:
    """Return whether a shape in `box` could match any of `points` at its `distances` or better."""
    return _is_any_within(np.array([box]), points, distances)


@compile_inline_step
def _measure_box(boxes: Array, index: int, x: float, y: float) -> float:
    """Return the squared distance from (`x`, `y`) to a box, which is infinite if it is empty."""
    dx = max(boxes[index, 0] - x, x - boxes[index, 2], 0.0)
    dy = max(boxes[index, 1] - y, y - boxes[index, 3], 0.0)
    return float(dx * dx + dy * dy)


@compile_inline_step
def _is_within(squared_distance: float, best_distance: float) -> bool:
    """Return whether a box at `squared_distance` can contain a match at `best_distance`."""
    # The tolerance keeps ties, whose squares differ by rounding.
    limit = max(best_distance, 0.0) ** 2 * (1 + 1e-12)
    return bool(squared_distance <= limit and squared_distance < np.inf)


@compile_kernel("b1(f8[:, ::1], f8[:, ::1], f8[::1])")
def _is_any_within(boxes: Array, points: Array, distances: Array) -> bool:
    for index in range(len(points)):
        if _is_within(_measure_box(boxes, 0, points[index, 0], points[index, 1]), distances[index]):
            return True
    return False


@compile_step
def _measure_shape(
    vertices: Array, path_starts: Array, is_ring: Array, first: int, stop: int, x: float, y: float
) -> tuple[float, float, float]:
    """Return the signed distance to the paths [`first`, `stop`), and the nearest point on them."""
    minimum, offset_x, offset_y, is_inside = np.inf, 0.0, 0.0, False
    for path in range(first, stop):
        start = path_starts[path]
        x0, y0 = vertices[start, 0] - x, vertices[start, 1] - y
        for index in range(start, path_starts[path + 1]):
            x1, y1 = vertices[index, 0] - x, vertices[index, 1] - y
            dx, dy = x1 - x0, y1 - y0
            fraction = min(max(-(x0 * dx + y0 * dy) / (dx * dx + dy * dy + 1e-300), 0.0), 1.0)
            near_x, near_y = x0 + fraction * dx, y0 + fraction * dy
            if near_x * near_x + near_y * near_y < minimum:
                minimum, offset_x, offset_y = near_x * near_x + near_y * near_y, near_x, near_y
            if (y0 > 0) != (y1 > 0) and is_ring[path] and (x0 * y1 > x1 * y0) == (dy > 0):
                is_inside = not is_inside
            x0, y0 = x1, y1
    distance = np.sqrt(minimum)
    return 0.0 - distance if is_inside else distance, x + offset_x, y + offset_y


@compile_kernel(
    "void(f8[:, ::1], i8[::1], b1[::1], i8[::1], i8[::1], i8[::1], f8[:, ::1], f8[:, ::1], "
    "i8[::1], f8[::1], i8[::1], f8[:, ::1])"
)
def _search_tree(
    vertices: Array,
    path_starts: Array,
    is_ring: Array,
    shape_starts: Array,
    ids: Array,
    leaf_shapes: Array,
    boxes: Array,
    points: Array,
    excluded_ids: Array,
    distances: Array,
    nearest_ids: Array,
    nearest_points: Array,
) -> None:
    """Search the tree depth first for each of `points`, visiting the nearer child first."""
    first_leaf, stack = len(boxes) // 2, np.empty(_MAX_TREE_DEPTH, np.int64)
    for index in range(len(points)):
        x, y = points[index, 0], points[index, 1]
        stack[0] = 1
        size = 1
        while size > 0:
            node = stack[size - 1]
            size -= 1
            if not _is_within(_measure_box(boxes, node, x, y), distances[index]):
                continue
            if node < first_leaf:
                near, far = 2 * node, 2 * node + 1
                if _measure_box(boxes, far, x, y) < _measure_box(boxes, near, x, y):
                    near, far = far, near
                stack[size], stack[size + 1] = far, near
                size += 2
                continue
            shape = leaf_shapes[node - first_leaf]
            if ids[shape] == excluded_ids[index]:
                continue
            distance, nearest_x, nearest_y = _measure_shape(
                vertices, path_starts, is_ring, shape_starts[shape], shape_starts[shape + 1], x, y
            )
            is_tie = distance == distances[index]
            if distance < distances[index] or (is_tie and ids[shape] < nearest_ids[index]):
                distances[index], nearest_ids[index] = distance, ids[shape]
                nearest_points[index, 0], nearest_points[index, 1] = nearest_x, nearest_y
