import numpy as np
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from wsi.compartments import partition
from wsi.imaging.pixel_outlines import trace_mask


@given(st.integers(0, 1000), st.integers(2, 5))
def test_parts_tile_the_area_and_follow_the_highest_logit(seed, class_count):
    rng = np.random.default_rng(seed)
    logits = ndimage.gaussian_filter(rng.normal(size=(class_count, 12, 15)), (0, 1, 1))
    mask = rng.random((12, 15)) < 0.8
    area = trace_mask(mask, (32, 20))
    parts = partition.partition_area(area, logits, (32, 20))
    assert shapely.is_valid(parts).all()
    assert area.area == mask.sum() * 32 * 20
    np.testing.assert_allclose([sum(shapely.area(parts)), shapely.union_all(parts).area], area.area)
    second, first = np.sort(logits, 0)[-2:]
    rows, columns = np.nonzero(mask & (first - second > 0.15))
    for index, part in enumerate(parts):
        is_inside = shapely.contains_xy(part, (columns + 0.5) * 20, (rows + 0.5) * 32)
        assert (is_inside == (logits.argmax(0)[rows, columns] == index)).all()


def test_border_is_interpolated_between_cells():
    logits = np.array([[[3.0, -1]], [[0, 0]]])
    first, _ = partition.partition_area(shapely.box(0, 0, 20, 10), logits, (10, 10))
    assert first.bounds == (0, 0, 12.5, 10)


def test_ties_give_valid_parts():
    logits = np.random.default_rng(0).integers(-1, 2, (3, 9, 9)).astype(np.float32)
    parts = partition.partition_area(shapely.box(0, 0, 90, 90), logits, (10, 10))
    assert shapely.is_valid(parts).all()
    np.testing.assert_allclose(shapely.area(parts).sum(), 90 * 90)


def test_later_drawing_overrides_earlier_one_within_the_area():
    parts = [shapely.box(0, 0, 10, 10), shapely.box(10, 0, 20, 10), shapely.MultiPolygon()]
    drawings = [(2, shapely.box(5, -50, 15, 50)), (0, shapely.box(8, 0, 12, 5))]
    parts = partition.override_parts(shapely.box(0, 0, 20, 10), parts, drawings)
    assert shapely.area(parts).tolist() == [70, 50, 80]


def test_smoothing_ignores_cells_without_weight():
    planes, weights = np.float32([[[2, 2, 99, 99]]]), np.float32([[1, 0.2, 0, 0]])
    np.testing.assert_allclose(partition.smooth_planes(planes, weights, 0.75), 2, rtol=1e-5)
