import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure, segmentation

from wsi.imaging import morphology, raster, spans, watershed
from wsi.imaging.boxes import Box
from wsi.imaging.contours import trace_label_outlines


@given(st.integers(0, 999))
def test_rasterize_matches_shapely(seed):
    corners = np.random.default_rng(seed).uniform(-20, 80, (7, 2))
    shape = shapely.make_valid(shapely.Polygon(corners), method="structure").difference(
        shapely.Point(30, 30).buffer(9)
    )
    box = Box(-3, 5, 40, 61)
    y, x = np.mgrid[box.slices] + 0.5
    np.testing.assert_array_equal(
        raster.rasterize_geometry(shape, box, (1.5, 0.8)),
        shapely.contains_xy(shape, x * 0.8, y * 1.5),
    )


@given(st.integers(0, 999), st.integers(2, 60), st.integers(2, 60))
def test_distance_transform_equals_scipy(seed, height, width):
    mask = np.random.default_rng(seed).random((height, width)) < 0.97
    mask[0, 0] = False
    expected = ndimage.distance_transform_edt(mask).astype(np.float32)
    np.testing.assert_array_equal(morphology.compute_distance_transform(mask), expected)


def test_find_basins_matches_scikit_image():
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(200, 200)), 5)
    depth = ((field - field.min()) / np.ptp(field) * 65535).astype(np.uint16)
    inside = np.pad(depth[1:-1, 1:-1] > 30000, 1)
    basins = watershed.find_basins(inside.view(np.uint8), depth, 0.5)
    height = depth.ravel()[basins.peak_pixels]
    blobs = watershed.merge_basins(basins.saddles, height, np.ones(len(height)))
    assert len(set(blobs)) - 1 == ndimage.label(inside)[1]
    roots = watershed.merge_basins(basins.saddles, height, np.full(len(height), 0.01))
    markers = np.zeros(depth.size, int)
    markers[basins.peak_pixels[roots[1:]]] = roots[1:]
    expected = segmentation.watershed(-field, markers.reshape(depth.shape), mask=inside)
    assert (roots[basins.labels] == expected)[inside].mean() > 0.96


def test_label_outlines_are_valid_and_contain_their_pixels():
    noise = ndimage.gaussian_filter(np.random.default_rng(1).normal(size=(150, 150)), 1.5)
    labels = measure.label(ndimage.binary_fill_holes(noise > 0.12), connectivity=1).astype(np.int32)
    count = labels.max()
    outlines = trace_label_outlines(labels, watershed.compute_label_boxes(labels, count))
    polygons = shapely.from_wkb(outlines.to_wkb().to_pylist())
    assert shapely.is_valid(polygons).all()
    np.testing.assert_allclose(outlines.compute_perimeters(), shapely.length(polygons))
    label_image = raster.rasterize_labels(
        polygons, Box.from_shape(labels.shape), np.arange(count) + 1
    )
    assert (label_image == labels).mean() == pytest.approx(1, abs=0.002)


def test_overlap_pixel_is_assigned_to_polygon_with_farthest_boundary():
    rng = np.random.default_rng(0)
    disks = shapely.buffer(shapely.points(rng.uniform(-10, 70, (40, 2))), rng.uniform(2, 12, 40))
    disks[0] = shapely.Point(30, 30).buffer(25).difference(shapely.Point(31, 29).buffer(9))
    box = Box(5, 12, 50, 60)
    centers = shapely.points(np.dstack(np.mgrid[box.slices][::-1]) + 0.5)[..., None]
    depth = shapely.distance(shapely.boundary(disks), centers) * shapely.contains(disks, centers)
    expected = np.where(depth.any(-1), depth.argmax(-1) + 100, 0)
    np.testing.assert_array_equal(
        raster.rasterize_labels(disks, box, np.arange(40) + 100), expected
    )


@pytest.mark.parametrize("width", [1, 63, 64, 65, 200])
def test_span_components_match_opencv(width):
    image = np.random.default_rng(width).integers(0, 4, (50, width), np.uint8)
    components, labels = spans.find_components(image, 1), np.zeros(image.shape, np.int32)
    spans.fill_spans(components.spans, components.component_indices + 1, labels)
    expected = cv2.connectedComponents(image & 1, connectivity=4)[1]
    np.testing.assert_array_equal(labels, expected)
    assert components.count_matching_pixels(image, 2).tolist() == (
        np.bincount(expected.ravel(), image.ravel() == 3)[1:].tolist()
    )
