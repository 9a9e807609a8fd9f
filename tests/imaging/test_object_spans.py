"""Objects as spans, and their exact outlines, against shapely and scikit-image."""

import numpy as np
import pyarrow as pa
import shapely
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.object_spans import ObjectSpans
from wsi.imaging.pixel_outlines import trace_pixel_outlines

EDGES = np.arange(40.0)


def generate_labels(seed):
    """Return noise whose labels have holes, diagonal contacts and several components."""
    rng = np.random.default_rng(seed)
    return rng.choice(4, rng.integers(1, 16, 2), p=rng.dirichlet(np.ones(4)))


@given(st.integers(0, 10**6))
def test_outlines_are_valid_and_equal_the_union_of_the_pixels(seed):
    labels = generate_labels(seed)
    objects = ObjectSpans.from_labels(labels, 3, 5)
    outlines = shapely.from_wkb(trace_pixel_outlines(objects, EDGES, EDGES))
    regions = measure.regionprops(labels)
    assert shapely.is_valid(outlines).all()
    for outline, centroid, region in zip(
        outlines, objects.compute_centroids(), regions, strict=True
    ):
        y, x = (region.coords + np.array([3, 5])).T
        assert outline.equals(shapely.union_all(shapely.box(x, y, x + 1, y + 1)))
        np.testing.assert_allclose(centroid, (x.mean() + 0.5, y.mean() + 0.5))
    assert (objects.compute_boxes() - [3, 5, 3, 5]).tolist() == [list(r.bbox) for r in regions]
    rasterized = raster.rasterize_spans(outlines, Box(0, 0, 40, 40))
    np.testing.assert_array_equal(rasterized.spans, objects.spans)
    np.testing.assert_array_equal(rasterized.offsets, objects.offsets)


@given(st.integers(0, 10**6), st.integers(0, 15))
def test_merging_the_clipped_halves_restores_the_objects(seed, column):
    objects = ObjectSpans.from_labels(generate_labels(seed))
    halves = [
        objects.clip(np.tile(box, (len(objects), 1)))
        for box in ([0, column, 40, 40], [0, 0, 40, column])
    ]
    column = pa.chunked_array([half.to_arrow() for half in halves])
    merged = ObjectSpans.from_arrow(column).merge(np.tile(np.arange(len(objects)), 2))
    np.testing.assert_array_equal(merged.spans, objects.spans)
    np.testing.assert_array_equal(merged.offsets, objects.offsets)


def test_labels_beyond_32_bits_stay_distinct():
    labels = np.array([[2**32 + 1, 1, -7, 2**32]])
    assert ObjectSpans.from_labels(labels).spans.tolist() == [[0, 1, 2], [0, 3, 4], [0, 0, 1]]
