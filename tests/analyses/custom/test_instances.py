"""Objects that tile borders cut are merged, for label images and for polygons."""

import itertools
from functools import partial

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure

import wsi
from tests.helpers import write_regions, write_small_slide

SIDE = 160


@pytest.fixture(scope="module")
def run_function(tmp_path_factory, client):
    """A function that maps a function over a slide that is all tissue, and returns its result."""
    directory, counter = tmp_path_factory.mktemp("instances"), itertools.count()
    slide = write_small_slide(directory / "a.tif", side=SIDE)

    def map_function(function, **options):
        out = directory / str(next(counter))
        results = wsi.map_tiles(
            function, slide, out, name="f", client=client, no_report=True, **options
        )
        assert not results.failed
        return results["a"]

    return map_function


def crop_image(image, tile):
    top, left, bottom, right = tile.box.translate(200, 200)
    return np.pad(image, 200)[top:bottom, left:right]


def generate_mask(seed):
    """Return a mask with small objects, holes, and branched objects that span the image."""
    rng = np.random.default_rng(seed)
    noise = ndimage.gaussian_filter(rng.random((SIDE, SIDE)), rng.uniform(0.7, 5))
    return noise > np.quantile(noise, rng.uniform(0.35, 0.8))


def generate_mosaic(spacing):
    """Return the labels of Voronoi cells of about `spacing` pixels, which all touch."""
    grid = np.mgrid[spacing // 2 : SIDE : spacing, spacing // 2 : SIDE : spacing].reshape(2, -1)
    seeds = grid + np.random.default_rng(0).integers(-spacing // 5, spacing // 5, grid.shape)
    distances = ((np.mgrid[:SIDE, :SIDE][..., None] - seeds[:, None, None]) ** 2).sum(0)
    return distances.argmin(2) + 1


def convert_to_polygons(labels):
    """Return the union of the pixels of each label, from its horizontal runs."""
    y, x = np.nonzero(np.diff(labels, prepend=0, append=0))
    # A run extends from one change of label to the next. Label 0 separates the rows.
    run_labels = np.pad(labels, ((0, 0), (0, 1)))[y, x]
    runs = shapely.box(x, y, np.roll(x, -1), y + 1)
    indices = np.unique(run_labels[run_labels > 0])
    return np.array([shapely.union_all(runs[run_labels == index]) for index in indices], object)


def renumber_by_centroid(labels):
    indices = np.unique(labels[labels > 0])
    y, x = np.transpose(ndimage.center_of_mass(labels > 0, labels, indices)).round(9)
    ids = np.zeros(labels.max() + 1, int)
    ids[indices[np.lexsort((np.bincount(labels.ravel())[indices], x, y))]] = range(1, len(x) + 1)
    return ids[labels]


def read_labels(result):
    """Return the label map, after checking that the table describes the same objects."""
    labels, table = result.map("f")["f"].to_numpy(), result.table("f").sort_values("id")
    regions = measure.regionprops(labels)
    assert table["id"].tolist() == [r.label for r in regions] == list(range(1, len(table) + 1))
    np.testing.assert_allclose(table["area_um2"], [r.area / 4 for r in regions])
    np.testing.assert_allclose(table[["y", "x"]] - 0.5, [r.centroid for r in regions])
    np.testing.assert_allclose(shapely.area(table["geometry"]), table["area_um2"] * 4)
    return labels


@settings(max_examples=12)
@given(st.integers(0, 999), st.integers(16, 170), st.integers(0, 24), st.integers(0, 3))
@example(seed=1, size=23, overlap=0, radius=0)
@example(seed=2, size=16, overlap=1, radius=0)
@example(seed=3, size=16, overlap=40, radius=3)
def test_labels_of_a_local_function_equal_those_of_the_whole_image(
    run_function, seed, size, overlap, radius
):
    mask, radius = generate_mask(seed), min(radius, overlap // 2)
    # Without overlap, a tile cannot show whether its function joins diagonal pixels.
    connectivity = 1 + (seed % 2 and overlap > 0)

    def segment_image(image):
        smoothed = ndimage.uniform_filter(image * 1.0, 2 * radius + 1, mode="constant") > 0.5
        return measure.label(smoothed, connectivity=connectivity)

    result = run_function(
        lambda tile: segment_image(crop_image(mask, tile)),
        size=size,
        overlap=overlap,
        instances=True,
    )
    np.testing.assert_array_equal(read_labels(result), renumber_by_centroid(segment_image(mask)))


@settings(max_examples=6)
@given(st.integers(0, 999), st.integers(30, 170), st.integers(0, 24))
@example(seed=1, size=37, overlap=0)
def test_polygons_of_a_local_function_equal_those_of_the_whole_image(
    run_function, seed, size, overlap
):
    mask = generate_mask(seed)

    def find_polygons(tile):
        labels = ndimage.label(crop_image(mask, tile))[0]
        return pd.DataFrame({"geometry": convert_to_polygons(labels)})

    actual = run_function(find_polygons, size=size, overlap=overlap).table("f")
    expected = convert_to_polygons(ndimage.label(mask)[0])
    assert len(actual) == len(expected)
    outlines = actual["geometry"].to_numpy()
    i, j = shapely.STRtree(outlines).query(expected)
    assert len(set(i[shapely.equals(expected[i], outlines[j])])) == len(expected)
    np.testing.assert_allclose(
        actual[["x", "y"]], shapely.get_coordinates(shapely.centroid(actual["geometry"]))
    )


@pytest.mark.parametrize("as_labels", [True, False])
@pytest.mark.parametrize(("spacing", "overlap"), [(16, 24), (20, 8), (54, 12)])
def test_touching_objects_stay_separate_when_tiles_disagree(
    run_function, as_labels, spacing, overlap
):
    mosaic = generate_mosaic(spacing)

    def segment_with_offset(tile):
        offset = np.random.default_rng(tile.core_box).integers(-1, 2, 2)
        labels = crop_image(ndimage.shift(mosaic, offset, order=0, mode="nearest"), tile)
        return labels if as_labels else pd.DataFrame({"geometry": convert_to_polygons(labels)})

    result = run_function(segment_with_offset, size=32, overlap=overlap, instances=as_labels)
    actual, expected = result.table("f")["geometry"].to_numpy(), convert_to_polygons(mosaic)
    assert len(actual) == len(expected)
    shared_areas = shapely.area(shapely.intersection(expected[:, None], actual))
    assert (shared_areas.max(1) > 0.75 * shapely.area(expected)).all()


def test_touching_objects_stay_separate_without_overlap(run_function):
    y, x = np.mgrid[:SIDE, :SIDE]
    stripes = np.where((x > 3) & (x < 150), (y + x // 4) // 12 + 1, 0) * (y + x // 4 >= 48)
    stripes *= y + x // 4 < 72
    result = run_function(partial(crop_image, stripes), size=80, overlap=0, instances=True)
    np.testing.assert_array_equal(read_labels(result), renumber_by_centroid(stripes))


@pytest.mark.parametrize(("left", "expected_areas"), [(68, [16 * 16]), (76, [])])
def test_object_that_one_tile_misses_is_whole_or_absent(run_function, left, expected_areas):
    image = np.zeros((SIDE, SIDE), int)
    image[20:36, left : left + 16] = 1
    result = run_function(
        lambda tile: crop_image(image, tile) * (tile.core_box.left == 0),
        size=80,
        overlap=32,
        instances=True,
    )
    assert (result.table("f")["area_um2"] * 4).tolist() == expected_areas
    np.testing.assert_array_equal(result.map("f")["f"], image * len(expected_areas))


def test_object_that_only_one_tile_splits_follows_the_tile_with_most_of_it(run_function):
    split = np.zeros((SIDE, SIDE), int)
    split[20:30, 66:86], split[30:42, 66:86] = 1, 2

    def segment_tile(tile, splitting_left):
        return crop_image(split if tile.core_box.left == splitting_left else split.clip(0, 1), tile)

    for splitting_left, expected in (0, split), (80, split.clip(0, 1)):
        function = partial(segment_tile, splitting_left=splitting_left)
        result = run_function(function, size=80, overlap=32, instances=True)
        np.testing.assert_array_equal(read_labels(result), expected)


def test_object_keeps_its_pixels_in_a_skipped_tile_and_needs_its_center_in_the_regions(
    run_function, tmp_path
):
    image = np.zeros((SIDE, SIDE), int)
    image[20:36, 40:82], image[70:100, 20:30] = 1, 2
    roi = write_regions(tmp_path / "roi.geojson", ("Tumor", shapely.box(0, 0, 70, 84)))
    result = run_function(partial(crop_image, image), size=80, overlap=8, instances=True, roi=roi)
    np.testing.assert_array_equal(read_labels(result), image == 1)
    assert result.table("f")["region"].tolist() == ["Tumor"]


def test_label_with_several_components_is_one_object(run_function):
    image = np.zeros((SIDE, SIDE), int)
    image[20:30, 70:77] = image[20:30, 83:90] = 1
    result = run_function(partial(crop_image, image), size=80, overlap=32, instances=True)
    np.testing.assert_array_equal(read_labels(result), image)


def test_batches_of_float_labels_with_leading_axes_are_accepted(run_function):
    labels = ndimage.label(generate_mask(5))[0]

    def segment_batch(batch):
        return np.array([crop_image(labels, tile)[None] for tile in batch], np.float32)

    result = run_function(segment_batch, size=64, batch_size=2, instances=True)
    np.testing.assert_array_equal(read_labels(result), renumber_by_centroid(labels))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tile: tile.tissue, "integer labels, not bool"),
        (lambda tile: tile.rgb[..., 0] / 255, "integer labels, not float64"),
        (lambda tile: tile.rgb, r"shape \(120, 120\)"),
        (lambda tile: (tile.rgb[..., 0], {}), r"result\[0\]"),
    ],
)
def test_result_that_is_not_a_label_image_raises_an_error(run_function, function, message):
    with pytest.raises(wsi.FunctionError, match=message):
        run_function(function, size=80, instances=True)


@pytest.mark.parametrize("overlap", [0, 1, 8])
@pytest.mark.parametrize("offset", [0, 0.5])
def test_opencv_contours_are_merged_with_the_columns_of_the_largest_piece(
    run_function, overlap, offset
):
    disc = cv2.circle(np.zeros((SIDE, SIDE), np.uint8), (90, 70), 40, 1, -1)

    def find_contours(tile):
        contours = cv2.findContours(crop_image(disc, tile), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
        polygons = [shapely.Polygon(contour[:, 0] + offset) for contour in contours[0]]
        return pd.DataFrame({"geometry": polygons, "tile": str(tile.core_box[:2])})

    (row,) = run_function(find_contours, size=80, overlap=overlap).table("f").itertuples()
    assert (row.geometry.geom_type, row.piece_count, row.tile) == ("Polygon", 4, "(0, 80)")
    assert row.geometry.area == pytest.approx(np.pi * 40**2, rel=0.03)
    assert len(run_function(find_contours, size=80, overlap=overlap, merge=False).table("f")) == 4


def test_nested_polygons_stay_separate(run_function):
    center = shapely.Point(78, 40)
    shapes = {"gland": center.buffer(38), "cell": center.buffer(7), "nucleus": center.buffer(6)}

    def find_shapes(tile):
        shifted = shapely.transform(list(shapes.values()), lambda xy: xy - tile.origin[::-1])
        clipped = shapely.intersection(shifted, shapely.box(0, 0, *tile.box.shape))
        return pd.DataFrame({"geometry": clipped, "kind": list(shapes)})[shapely.area(clipped) > 0]

    table = run_function(find_shapes, size=80, overlap=24).table("f").set_index("kind")
    assert table["piece_count"].to_dict() == {"gland": 2, "cell": 1, "nucleus": 1}
    for kind, shape in shapes.items():
        assert table["geometry"][kind].symmetric_difference(shape).area < 1e-6


@pytest.mark.parametrize("overlap", [0, 8])
def test_polygons_that_outline_their_tiles_are_not_merged(run_function, overlap):
    def outline_tile(tile):
        return pd.DataFrame({"geometry": [shapely.box(0, 0, *tile.box.shape)]})

    assert len(run_function(outline_tile, size=40, overlap=overlap).table("f")) == 16


@pytest.mark.parametrize(
    "options",
    [
        {"function": lambda tile: None},
        {"function": lambda tile: np.zeros(tile.box.shape, int), "size": 64},
        {"function": lambda tile: np.ones(tile.box.shape, int), "min_tissue": 1},
    ],
)
def test_slide_without_objects_has_an_empty_table_and_map(run_function, options):
    result = run_function(instances=True, **options)
    assert result.table("f").empty
    assert not result.map("f")["f"].any()


def test_square_that_is_aligned_with_the_cores_is_merged(run_function):
    image = np.pad(np.ones((80, 80), int), 40)

    def find_square(tile):
        return pd.DataFrame({"geometry": convert_to_polygons(crop_image(image, tile))})

    (square,) = run_function(find_square, size=40, overlap=4).table("f")["geometry"]
    assert square.equals(shapely.box(40, 40, 120, 120))


def test_invalid_and_missing_geometries_do_not_fail_the_slide(run_function):
    bow_tie = shapely.Polygon([(60, 10), (100, 60), (100, 10), (60, 30)])
    shapes = [bow_tie, shapely.LineString([(50, 5), (90, 5)]), shapely.Polygon(), None]

    def list_shapes(tile):
        return pd.DataFrame(
            {"geometry": shapely.transform(shapes, lambda p: p - tile.origin[::-1])}
        )

    table = run_function(list_shapes, size=80, overlap=8).table("f")
    assert set(table["geometry"]) == set(shapes[:2])
    assert len(table) == 2


def test_outline_that_ends_one_pixel_before_the_seam_is_not_extended(run_function):
    image = np.zeros((SIDE, SIDE), int)
    image[20:40, 60:79], image[20:40, 80:90], image[20, 60] = 1, 2, 0

    def find_polygons(tile):
        return pd.DataFrame({"geometry": convert_to_polygons(crop_image(image, tile))})

    table = run_function(find_polygons, size=80).table("f")
    assert sorted(shapely.area(table["geometry"])) == [200, 379]
