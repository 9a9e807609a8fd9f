import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure
from sklearn.cluster import DBSCAN

import wsi
from tests.helpers import read_slide_table
from wsi import models
from wsi.imaging.boxes import Box
from wsi.phantoms.stain_mixtures import generate_stain_mixtures
from wsi.training.vessels import classifiers
from wsi.vessels import colors, noise, subimages
from wsi.vessels.colors import BLUE, BROWN, RED, WHITE

SIZES = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)


def compute_reference_features(classes, top, left):
    window = np.s_[top : top + 300, left : left + 300]
    red, brown, white, blue = (classes == color for color in (RED, BROWN, WHITE, BLUE))

    def compute_gamma(first, second):
        return (ndimage.binary_dilation(first, np.ones((5, 5))) & second)[window].sum()

    def compute_dimension(mask):
        counts = [measure.block_reduce(mask[window], size, np.any).sum() for size in SIZES]
        return -np.polyfit(np.log(SIZES), np.log(counts), 1)[0] if counts[0] else 0

    regions = measure.regionprops(measure.label(red[window]))
    roundness = [min(4 * np.pi * r.area / r.perimeter_crofton**2, 1) for r in regions]
    areas = [mask[window].sum() for mask in (red, brown, white, blue)]
    pe = compute_gamma(red, brown)
    circularity = np.average(roundness, weights=[r.area for r in regions]) if regions else 0
    ratios = [pe / area if area else 0 for area in areas[:2]]
    return [
        *areas,
        circularity,
        pe,
        compute_gamma(brown, red),
        compute_gamma(brown, white),
        *ratios,
        compute_dimension(red),
        compute_dimension(brown),
    ]


@given(st.integers(0, 999), st.integers(1, 40), st.integers(1, 70))
def test_noise_removal_matches_dbscan(seed, height, width):
    classes = np.random.default_rng(seed).choice(
        np.array([WHITE, BLUE, BROWN, RED], "u1"), (height, width), p=[0.6, 0.2, 0.13, 0.07]
    )
    expected = classes.copy()
    for color in np.unique(classes):
        points = np.argwhere(classes == color)
        expected[*points[DBSCAN(eps=2, min_samples=3).fit_predict(points) < 0].T] = 0
    np.testing.assert_array_equal(noise.remove_noise(classes), expected)


def test_lookup_table_matches_decision_tree():
    rgb, names = generate_stain_mixtures(20_000, 1)
    glass = np.array([240.0, 244, 250])
    tree = classifiers.fit_color_tree(
        colors.quantize_colors(rgb, glass), np.vectorize(colors.CLASSES.get)(names)
    )
    pixels = np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8)
    actual = colors.classify_pixels(
        pixels, colors.create_palette(classifiers.compile_tree(tree), glass)
    )
    expected = tree.predict(
        classifiers.compute_color_features(colors.quantize_colors(pixels.reshape(-1, 3), glass))
    )
    np.testing.assert_array_equal(actual.ravel(), expected)


def test_stored_features_match_reference_implementation(study_directory, ihc_slide):
    slide = wsi.open_slide(ihc_slide)
    palette = colors.create_palette(
        models.load_bundled_model("colors").arrays["classes"], slide.tissue.glass
    )
    classes = noise.remove_noise(colors.classify_pixels(slide.plane().read(), palette))
    stored = read_slide_table(study_directory, "ihc", "subimages")
    assert len(stored) == 19 * 23
    for row in stored.iloc[[0, 22, 150, 151, 312, 436]].to_dict("records"):
        top, left = int(row["y"]) - 150, int(row["x"]) - 150
        context_box = Box(top, left, top + 300, left + 300).expand(8) & Box.from_shape(
            classes.shape
        )
        expected = compute_reference_features(
            classes[context_box.slices], top - context_box.top, left - context_box.left
        )
        np.testing.assert_allclose([row[name] for name in subimages.FEATURES], expected, atol=1e-9)


@pytest.mark.parametrize(
    ("is_foreground", "dimension"),
    [
        (lambda y, x: (y < 256) & (x < 256), 2),
        (lambda y, x: (y == 7) & (x < 256), 1),
        (lambda y, x: (y & x == 0) & (y < 256) & (x < 256), np.log2(3)),
    ],
)
def test_fractal_dimension_matches_known_sets(is_foreground, dimension):
    classes = np.where(is_foreground(*np.mgrid[:300, :300]), RED, WHITE).astype("u1")
    (row,) = subimages.compute_subimage_features(classes, np.zeros((1, 2), int))
    features = dict(zip(subimages.FEATURES, row, strict=True))
    assert features["fractal_p"] == pytest.approx(dimension, abs=0.06)
    assert features["fractal_e"] == 0


def test_circularity_matches_disk_and_bar_formulas():
    y, x = np.mgrid[:300, :300]
    disk = np.hypot(y - 150, x - 150) < 80
    assert subimages.compute_mean_circularity(disk.view("u1")) == pytest.approx(1, abs=0.02)
    bar = (abs(y - 150) < 5) & (abs(x - 150) < 100)
    assert subimages.compute_mean_circularity(bar.view("u1")) == pytest.approx(
        4 * np.pi * 9 * 199 / 416**2, rel=0.12
    )


def test_exported_svm_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(80, 12)) * rng.uniform(1, 500, 12)
    labels = (features[:, 0] * features[:, 1] > 0).astype(int)
    fitted = classifiers.fit_svm(features, labels, np.arange(80) % 5)
    np.testing.assert_allclose(
        subimages.predict_angiogenesis(classifiers.export_svm_arrays(fitted), features * 1.1),
        fitted.predict_proba(features * 1.1)[:, 1],
        atol=1e-9,
    )


def test_bundled_svm_detects_angiogenesis_on_held_out_phantom(study_directory, ihc_phantom):
    stored = read_slide_table(study_directory, "ihc", "subimages")
    truth = ihc_phantom.label_subimages(stored[["y", "x"]].to_numpy(int) - 150, 300)
    predicted, truth = (stored["p_angiogenesis"] > 0.5)[truth >= 0], truth[truth >= 0] == 1
    assert 2 * (predicted & truth).sum() / (predicted.sum() + truth.sum()) >= 0.95


@pytest.mark.parametrize(
    ("name", "x", "y", "color"),
    [
        ("pancreas-red-brown-20x.tif", 1905, 5437, BROWN),
        ("pancreas-red-brown-20x.tif", 1750, 5620, RED),
        ("tumour-cd31-field.png", 490, 222, BROWN),
        ("tumour-cd31-field.png", 530, 100, BLUE),
        ("tumour-cd31-field.png", 478, 86, WHITE),
    ],
)
def test_ambiguous_real_pixels_get_expected_class(data_directory, name, x, y, color):
    slide = wsi.open_slide(data_directory / "slides" / name, default_mpp=0.5)
    palette = colors.create_palette(
        models.load_bundled_model("colors").arrays["classes"], slide.tissue.glass
    )
    classes = colors.classify_pixels(slide.plane().read(Box(y, x, y + 1, x + 1).expand(3)), palette)
    assert np.bincount(classes.ravel()).argmax() == color
