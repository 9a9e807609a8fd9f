"""The 24 features of the Voronoi diagram, Delaunay triangulation and spanning tree of nuclei."""

from collections.abc import Callable

import numpy as np
from scipy.spatial import Delaunay, QhullError

from wsi.imaging.watershed import find_root
from wsi.jit import compile_kernel
from wsi.types import Array

_QUANTITIES = (
    "voronoi_area",
    "voronoi_perimeter",
    "voronoi_chord",
    "delaunay_side",
    "delaunay_area",
    "mst_edge",
)
_STATISTICS = ("mean", "std", "min_max", "disorder")
NAMES = tuple(
    f"graph_{quantity}_{statistic}" for quantity in _QUANTITIES for statistic in _STATISTICS
)


def compute_graph_features(points: Array, is_on_tissue: Callable[[Array], Array]) -> Array:
    """Compute the features in `NAMES` for (x, y) `points` in µm.

    Voronoi cells with a vertex for which `is_on_tissue` is false are excluded.
    """
    try:
        mesh = Delaunay(points)
    except QhullError, ValueError:
        return np.full(len(NAMES), np.nan)
    triangles, vertices = mesh.simplices, points[:, 0] + 1j * points[:, 1]
    a, b, c = vertices[triangles].T
    doubled_areas = ((b - a).conjugate() * (c - a)).imag
    with np.errstate(divide="ignore", invalid="ignore"):
        circumcenters = a + (abs(b - a) ** 2 * (c - a) - abs(c - a) ** 2 * (b - a)) / (
            2j * doubled_areas
        )
    is_valid = np.isfinite(circumcenters)
    is_valid[is_valid] = is_on_tissue(np.c_[circumcenters.real, circumcenters.imag][is_valid])
    is_closed = np.ones(len(points), np.bool_)
    is_closed[mesh.convex_hull] = is_closed[triangles[~is_valid]] = False
    cells = _measure_voronoi_cells(
        *_list_cell_corners(vertices, triangles, circumcenters, is_closed)
    )
    edges, sides = _list_edges(vertices, triangles, mesh.neighbors)
    quantities = *cells, sides, abs(doubled_areas) / 2, sides[_select_tree(edges, len(points))]
    return np.ravel([_compute_statistics(values) for values in quantities])


def _list_edges(points: Array, triangles: Array, neighbors: Array) -> tuple[Array, Array]:
    """Return the (edge, 2) point indices and the lengths of the edges, by increasing length."""
    # Neighbor k shares the edge opposite corner k, and is -1 on the convex hull.
    rows, corners = np.nonzero(neighbors < np.arange(len(triangles))[:, None])
    edges = triangles[rows[:, None], (corners[:, None] + (1, 2)) % 3]
    lengths = abs(points[edges[:, 0]] - points[edges[:, 1]])
    order = lengths.argsort()
    return edges[order], lengths[order]


@compile_kernel("b1[::1](i4[:, ::1], i8)")
def _select_tree(sorted_edges: Array, point_count: int) -> Array:
    """Return the mask of the minimum spanning tree's edges, by Kruskal's algorithm.

    On graphs of this size, SciPy's input validation takes far longer than the algorithm.
    """
    parent, is_selected = np.arange(point_count), np.empty(len(sorted_edges), np.bool_)
    for i in range(len(sorted_edges)):
        first, second = find_root(parent, sorted_edges[i, 0]), find_root(parent, sorted_edges[i, 1])
        is_selected[i], parent[first] = first != second, second
    return is_selected


def _list_cell_corners(
    points: Array, triangles: Array, circumcenters: Array, is_closed: Array
) -> tuple[Array, Array]:
    """Return the corners of the closed Voronoi cells in angular order, and each cell's count.

    The corners of a cell are the circumcenters of the triangles that contain its point.
    """
    is_corner = is_closed[triangles]
    point_indices = triangles[is_corner]
    corners = circumcenters[is_corner.nonzero()[0]] - points[point_indices]
    counts = np.bincount(point_indices)
    return corners[np.lexsort((np.angle(corners), point_indices))], counts[counts > 0]


@compile_kernel("UniTuple(f8[::1], 3)(c16[::1], i8[::1])")
def _measure_voronoi_cells(corners: Array, counts: Array) -> tuple[Array, Array, Array]:
    """Return the areas, perimeters and chord lengths of cells with `counts` of the `corners`."""
    areas, perimeters, chords, start = np.zeros(len(counts)), np.zeros(len(counts)), [0.0], 0
    for cell, count in enumerate(counts):
        for i in range(count):
            corner, next_corner = corners[start + i], corners[start + (i + 1) % count]
            areas[cell] += (corner.conjugate() * next_corner).imag / 2
            perimeters[cell] += abs(next_corner - corner)
            for j in range(i):
                chords.append(abs(corner - corners[start + j]))
        start += count
    return areas, perimeters, np.array(chords)[1:]


@compile_kernel("UniTuple(f8, 4)(f8[::1])")
def _compute_statistics(values: Array) -> tuple[float, float, float, float]:
    if len(values) < 2:
        return np.nan, np.nan, np.nan, np.nan
    mean, deviation = values.mean(), values.std()
    return mean, deviation, values.min() / values.max(), 1 - 1 / (1 + deviation / mean)
