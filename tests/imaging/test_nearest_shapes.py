"""The distance kernels, against GEOS applied to every pair."""

import numpy as np
import pyarrow as pa
import pytest
import shapely

from wsi.imaging.nearest_shapes import NO_ID, NearestShapes, ShapeTree
from wsi.imaging.shape_paths import ShapePaths


def compute_signed_distances(points, shapes):
    """Return the (point, shape) matrix of distances, negative inside a polygon."""
    points, is_polygon = shapely.points(points)[:, None], shapely.area(shapes) > 0
    distances = shapely.distance(points, np.where(is_polygon, shapely.boundary(shapes), shapes))
    return np.where(is_polygon & shapely.contains(shapes, points), -distances, distances)


def generate_shapes(rng, count):
    centers = shapely.points(rng.uniform(0, 300, (count, 2)))
    disks = shapely.buffer(centers, rng.uniform(5, 30, count), quad_segs=3)
    others = shapely.buffer(np.roll(centers, 1), 4)
    lines = shapely.linestrings(rng.uniform(0, 300, (count, 3, 2)))
    kinds = [
        disks,
        shapely.difference(disks, shapely.buffer(centers, 3)),
        shapely.union(disks, others),
        centers,
        lines,
    ]
    return np.choose(rng.choice(5, count, p=[0.4, 0.2, 0.2, 0.18, 0.02]), kinds)


@pytest.mark.parametrize("count", [1, 2, 7, 64, 130])
@pytest.mark.parametrize("wkb_options", [{}, {"byte_order": 0}, {"flavor": "iso"}])
def test_distances_equal_the_minimum_over_all_shapes(count, wkb_options):
    rng = np.random.default_rng(count)
    shapes, points = generate_shapes(rng, count), rng.uniform(-100, 400, (300, 2))
    stored_shapes = shapely.force_3d(shapes) if "flavor" in wkb_options else shapes
    empty_shapes = [None, shapely.Polygon(), shapely.Point()]
    column = pa.chunked_array([shapely.to_wkb([*stored_shapes, *empty_shapes], **wkb_options)])
    tree = ShapeTree.from_shapes(ShapePaths.from_wkb(column), np.arange(count + 3))
    nearest = NearestShapes.create_empty(len(points))
    tree.update_nearest(points, np.full(len(points), NO_ID), nearest)
    expected = compute_signed_distances(points, shapes)
    np.testing.assert_allclose(nearest.distances, expected.min(1), atol=1e-9)
    np.testing.assert_allclose(expected[range(300), nearest.ids], expected.min(1), atol=1e-9)
    np.testing.assert_allclose(
        np.hypot(*(nearest.points - points).T), abs(nearest.distances), atol=1e-9
    )
