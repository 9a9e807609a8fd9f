from itertools import combinations
from types import SimpleNamespace

import numpy as np
import pytest
import shapely

from wsi.analyses.mvd.reduce import _collect_warnings
from wsi.vessels import hotspots, packing

CELL_UM = 16


def create_search(tissue):
    return hotspots.HotspotSearch(tissue * float(CELL_UM**2), CELL_UM, 0.74, 2.5)


@pytest.mark.parametrize("width_um", [4000, 496])
def test_hotspot_density_equals_uniform_density(width_um):
    points = np.mgrid[15:12000:31, 15:width_um:31].reshape(2, -1).T.astype(float)
    fields = create_search(np.ones((width_um // CELL_UM, 750))).find_densest_fields(points, 3)
    assert [field.density for field in fields] == pytest.approx([1e6 / 31**2] * 3, rel=0.03)
    for a, b in ((0, 1), (0, 2), (1, 2)):
        distance = np.hypot(fields[a].x - fields[b].x, fields[a].y - fields[b].y)
        assert distance >= fields[a].radius + fields[b].radius


def test_hotspot_is_centered_on_vessel_cluster():
    rng = np.random.default_rng(0)
    points = np.vstack([rng.uniform(0, 4000, (500, 2)), rng.normal((1200, 2900), 150, (200, 2))])
    (densest,) = create_search(np.ones((250, 250))).find_densest_fields(points, 1)
    assert (densest.x, densest.y, densest.radius) == pytest.approx((1200, 2900, 485), abs=100)
    assert densest.count == (np.hypot(*(points - (densest.x, densest.y)).T) <= densest.radius).sum()


def test_hotspots_have_no_edge_bias():
    rng, square_search = np.random.default_rng(0), create_search(np.pad(np.ones((250, 250)), 25))
    fields = [
        field
        for _ in range(20)
        for field in square_search.find_densest_fields(rng.uniform(400, 4400, (1600, 2)), 3)
    ]
    from_edge = np.array([2000 - max(abs(field.x - 2400), abs(field.y - 2400)) for field in fields])
    # The outer 500 µm is 44% of the tissue.
    assert (from_edge < 500).mean() < 0.44
    assert from_edge.min() > 300


def test_field_is_confined_to_one_fragment():
    tissue = np.zeros((100, 200))
    tissue[:, :90] = tissue[:, 100:] = 1
    rng = np.random.default_rng(0)
    edge_points = (
        rng.uniform((1340, 700), (1440, 900), (50, 2)),
        rng.uniform((1600, 700), (1700, 900), (70, 2)),
    )
    assert [
        field.count
        for field in create_search(tissue).find_densest_fields(np.vstack(edge_points), 2)
    ] == [
        70,
        50,
    ]


@pytest.mark.parametrize("shape", [(150, 150), (105, 105), (70, 140), (31, 330)])
def test_hotspot_total_is_monotonic_in_vessel_count(shape):
    rng = np.random.default_rng(0)
    tissue = create_search(np.ones(shape))
    size = np.multiply(shape, CELL_UM)
    points = np.vstack([rng.uniform(0, size, (200, 2)), rng.normal(size / 2, 150, (100, 2))])
    field_sets = [tissue.find_densest_fields(points[:n, ::-1], 3) for n in range(0, 300, 3)]
    assert len({len(fields) for fields in field_sets}) == 1
    totals = [sum(field.count for field in fields) for fields in field_sets]
    assert (np.diff(totals) >= 0).all()
    assert totals[-1] > 0


@pytest.mark.parametrize("seed", range(12))
def test_select_circles_matches_brute_force(seed):
    rng = np.random.default_rng(seed)
    centers, radii = rng.uniform(0, 2 + seed / 3, (16, 2)), rng.uniform(1, 1.3, 16)
    circles, weights = np.c_[centers, radii, np.ones(16)], rng.integers(0, 9, 16).astype(float)

    def are_disjoint(rows):
        pairs = combinations(rows, 2)
        return all(np.hypot(*centers[a] - centers[b]) >= radii[a] + radii[b] for a, b in pairs)

    choices = [
        list(rows) for n in (1, 2, 3) for rows in combinations(range(16), n) if are_disjoint(rows)
    ]
    selected = packing.select_circles(circles, weights, 3)
    assert are_disjoint(selected)
    assert (len(selected), weights[selected].sum()) == max(
        (len(c), weights[c].sum()) for c in choices
    )


def test_more_than_three_hotspots_do_not_overlap():
    points = np.random.default_rng(0).uniform(0, 4000, (900, 2))
    fields = create_search(np.ones((250, 250))).find_densest_fields(points, 6)
    assert [field.count for field in fields] == sorted(
        (field.count for field in fields), reverse=True
    )
    assert len(fields) == 6
    for a, b in combinations(fields, 2):
        assert np.hypot(a.x - b.x, a.y - b.y) >= a.radius + b.radius - 1e-6


def test_chalkley_counts_points_on_vessels():
    points = hotspots.create_graticule(250)
    for radius, hits in ((260, 25), (250 * np.sqrt(0.4), 10)):
        vessel = shapely.STRtree([shapely.Point(0, 0).buffer(radius)])
        assert hotspots.count_max_hits(points, vessel) == hits


def test_warning_reports_number_of_fields_that_fit():
    def collect_warnings(field_count):
        slide_row = {"tissue_mm2": 1, "fold_mm2": 0, "blur_mm2": 0, "n_hotspots": field_count}
        return _collect_warnings(
            slide_row, SimpleNamespace(negative=False), SimpleNamespace(hotspots=3)
        )

    assert collect_warnings(0) == ["the tissue has no room for a hot-spot field"]
    assert collect_warnings(1) == ["the tissue has room for only 1 of the 3 hot-spot fields"]
    assert collect_warnings(3) == []
