import json
import pickle

import numpy as np
import pytest
import shapely
from scipy import ndimage

from wsi import UsageError
from wsi.registration.transform import Transform

GRID_TO_FIXED = np.array([[50.0, 0, -20], [0, 50, 10], [0, 0, 1]])
GRID_TO_MOVING = np.array([[60.0, 80, 300], [80, -60, 2000], [0, 0, 1]])


def create_transform(seed=0):
    """Return a flipped, rotated and scaled transform with local strain of up to 70%."""
    noise = np.random.default_rng(seed).normal(size=(30, 40, 2))
    field = ndimage.gaussian_filter(noise, (3, 3, 0))
    field *= 0.7 / np.linalg.norm(np.gradient(field, axis=(0, 1)), axis=(0, 3)).max()
    return Transform(GRID_TO_FIXED, GRID_TO_MOVING, field)


def test_inverse_matches_scipy_interpolation():
    transform = create_transform()
    grid_points = np.random.default_rng(0).uniform(-10, 50, (1000, 2))
    offsets = [
        ndimage.map_coordinates(component, grid_points.T[::-1], order=1, mode="nearest")
        for component in transform.displacements.transpose(2, 0, 1)
    ]
    expected = np.c_[grid_points + np.transpose(offsets), np.ones(1000)] @ GRID_TO_MOVING[:2].T
    actual = transform.inverse.transform_points(grid_points * 50 + (-20, 10))
    np.testing.assert_allclose(actual, expected, atol=1e-8)


@pytest.mark.parametrize("seed", range(5))
def test_round_trip_is_exact_inside_and_outside_the_grid(seed):
    transform = create_transform(seed)
    points = np.random.default_rng(seed).uniform(-500, 2500, (20_000, 2))
    round_trip = transform.transform_points(transform.inverse.transform_points(points))
    np.testing.assert_allclose(round_trip, points, atol=1e-4)


def test_empty_missing_and_malformed_points():
    transform = create_transform()
    assert transform.transform_points(np.empty((0, 2))).shape == (0, 2)
    assert np.isnan(transform.transform_points([[np.nan, 1]])).all()
    with pytest.raises(UsageError, match=r"\(n, 2\), not \(2, 3\)"):
        transform.transform_points(np.zeros((2, 3)))


def test_geometry_edges_follow_the_deformation():
    transform = create_transform().inverse
    polygon = shapely.box(100, 100, 1800, 1300) - shapely.box(500, 500, 900, 900)
    mapped_polygon = transform.transform_geometries(polygon)
    edge_points = shapely.get_coordinates(polygon.segmentize(7))
    mapped_points = shapely.points(transform.transform_points(edge_points))
    assert shapely.distance(mapped_polygon.boundary, mapped_points).max() < 2
    assert len(mapped_polygon.interiors) == 1
    shapes = transform.transform_geometries([polygon, None, shapely.Point(1, 2)])
    assert shapes[0] == mapped_polygon
    assert shapes[1] is None


def test_file_and_pickle_preserve_the_transform():
    transform, points = create_transform().inverse, [[3.0, 700.0]]
    for copy in (Transform.from_json(transform.to_json()), pickle.loads(pickle.dumps(transform))):
        assert (copy.transform_points(points) == transform.transform_points(points)).all()


@pytest.mark.parametrize(
    "changes",
    [
        {"format_version": 2},
        {"displacements": [[[0, 0]]]},
        {"displacements": [[[0, None]] * 2] * 2},
        {"grid_to_fixed": [[0] * 3] * 3},
    ],
)
def test_invalid_file_is_rejected(changes):
    document = json.loads(create_transform().to_json()) | changes
    with pytest.raises(UsageError, match=next(iter(changes))):
        Transform.from_json(json.dumps(document))
