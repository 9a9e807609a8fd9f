from collections import defaultdict
from itertools import combinations

import cv2
import numpy as np
import pytest
import shapely
from scipy import ndimage, spatial
from scipy.sparse.csgraph import minimum_spanning_tree
from skimage.feature import graycomatrix, graycoprops
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import mutual_info_score
from sklearn.utils.estimator_checks import check_estimator

import wsi
from wsi import models
from wsi.analyses.grade.grader import migrate_model
from wsi.grading import features, glands, graphs, haralick, mrmr, texture
from wsi.grading.classifier import Classifier
from wsi.grading.decision import Thresholds
from wsi.grading.parameters import ANY_CANCER
from wsi.imaging import morphology
from wsi.models import novelty
from wsi.training.grade import fitting, validation

IMAGE = (
    ndimage.gaussian_filter(np.random.default_rng(0).normal(128, 200, (64, 72)), 1.5)
    .clip(0, 255)
    .astype("u1")
)


def test_feature_families_have_published_sizes():
    families = [features.get_family(name) for name in features.NAMES]
    assert [families.count(f) for f in ("shape", "graph", "texture", "gabor")] == [7, 24, 252, 12]
    assert len(set(features.NAMES)) == len(features.NAMES)


def test_graph_features_agree_with_scipy():
    points = np.random.default_rng(0).uniform(0, 170, (120, 2))
    tissue = shapely.Point(85, 85).buffer(80)
    diagram, triangles = spatial.Voronoi(points), spatial.Delaunay(points).simplices
    corners = [
        diagram.vertices[region] for region in diagram.regions if region and -1 not in region
    ]
    corners = [c for c in corners if shapely.contains_xy(tissue, *c.T).all()]
    cells = [shapely.MultiPoint(c).convex_hull for c in corners]
    distances = spatial.distance.cdist(points, points)
    quantities = [
        shapely.area(cells),
        shapely.length(cells),
        np.concatenate([spatial.distance.pdist(c) for c in corners]),
        np.array(
            [distances[edge] for edge in {e for t in triangles for e in combinations(sorted(t), 2)}]
        ),
        shapely.area(shapely.polygons(points[triangles])),
        minimum_spanning_tree(distances).data,
    ]
    expected = [
        (q.mean(), q.std(), q.min() / q.max(), 1 - 1 / (1 + q.std() / q.mean())) for q in quantities
    ]
    np.testing.assert_allclose(
        graphs.compute_graph_features(
            points, lambda points_xy: shapely.contains_xy(tissue, *points_xy.T)
        ),
        np.ravel(expected),
    )


@pytest.mark.parametrize("count", [0, 2, 5])
def test_graph_features_are_nan_for_degenerate_points(count):
    assert np.isnan(
        graphs.compute_graph_features(
            np.c_[np.arange(count), np.arange(count)] * 1.0, lambda points_xy: points_xy[:, 0] > -1
        )
    ).all()


def test_haralick_features_agree_with_scikit_image():
    actual = dict(
        zip(haralick.NAMES, haralick.compute_sliding_features(IMAGE)[:, 2, 3], strict=True)
    )
    counts = graycomatrix(IMAGE[16:32, 24:40] // 16, [1], [0, np.pi / 2], 16, symmetric=True).sum(
        3, keepdims=True
    )
    skimage_names = {
        "contrast_energy": "contrast",
        "contrast_inverse_moment": "homogeneity",
        "contrast_average": "dissimilarity",
        "energy": "ASM",
        "correlation": "correlation",
        "entropy": "entropy",
    }
    expected = {
        name: graycoprops(counts, skimage_name)[0, 0]
        for name, skimage_name in skimage_names.items()
    }
    joint, (i, j) = counts[..., 0, 0] / counts.sum(), np.mgrid[:16, :16]

    def compute_entropy(probabilities):
        return -(probabilities[probabilities > 0] * np.log(probabilities[probabilities > 0])).sum()

    for name, values in (("contrast", abs(i - j)), ("intensity", i + j)):
        expected[f"{name}_average"] = (joint * values).sum()
        expected[f"{name}_variance"] = (joint * (values - (joint * values).sum()) ** 2).sum()
        expected[f"{name}_entropy"] = compute_entropy(np.bincount(values.ravel(), joint.ravel()))
    information = mutual_info_score(None, None, contingency=counts[..., 0, 0])
    expected |= {
        "information_1": -information / compute_entropy(joint.sum(0)),
        "information_2": np.sqrt(1 - np.exp(-2 * information)),
    }
    assert actual == pytest.approx(expected, rel=1e-5)


def test_first_order_features_agree_with_scipy():
    tissue = np.pad(np.ones((56, 64), bool), 4)
    actual = dict(
        zip(
            texture.get_first_order_names("hue"),
            texture.compute_first_order(IMAGE, tissue),
            strict=True,
        )
    )
    image = IMAGE * 1.0
    expected = {
        "average": ndimage.uniform_filter(image, 5),
        "median": ndimage.median_filter(image, 5),
        "deviation": ndimage.generic_filter(image, np.std, 5),
        "range": ndimage.morphological_gradient(image, 5),
        "sobel_x": abs(ndimage.sobel(image, 1)),
        "gradient_y": abs(2 * np.gradient(image)[0]),
    }
    for name, values in expected.items():
        mean, deviation = values[tissue].mean(), values[tissue].std()
        counts, edges = np.histogram(
            values[tissue], 32, (mean - 3 * deviation, mean + 3 * deviation)
        )
        statistics = [
            actual[f"texture_hue_{name}_{statistic}"] for statistic in ("mean", "std", "mode")
        ]
        assert statistics == pytest.approx(
            [mean, deviation, edges[counts.argmax() :][:2].mean()], rel=1e-3
        )


@pytest.mark.parametrize("wavelength", [4, 8, 16])
def test_gabor_response_peaks_at_stimulus_wavelength(wavelength):
    stripes = np.tile(128 + 60 * np.cos(2 * np.pi * np.arange(172) / wavelength), (172, 1)).astype(
        "u1"
    )
    means = texture.compute_gabor(stripes, np.ones(stripes.shape, bool))[::3]
    assert texture.GABOR_NAMES[3 * means.argmax()] == f"gabor_{wavelength}um_mean"


def test_gabor_features_agree_with_two_dimensional_filters():
    tissue = ndimage.gaussian_filter(IMAGE, 3) > 120
    energies = []
    for angle in np.arange(4) * np.pi / 4:
        even, odd = (cv2.getGaborKernel((9, 9), 2, angle, 4, 1, phase) for phase in (0, np.pi / 2))
        response = ndimage.correlate(IMAGE + 0j, even - even.mean() + 1j * odd, mode="mirror")
        energies.append(abs(response)[tissue])
    mean = np.mean(energies, 0)
    expected = mean.mean(), mean.std(), np.std(energies, 0).mean() / mean.mean()
    np.testing.assert_allclose(texture.compute_gabor(IMAGE, tissue)[:3], expected, rtol=1e-5)


def test_gland_features_agree_with_direct_computation():
    rng, tissue = np.random.default_rng(0), np.pad(np.ones((150, 170), bool), ((20, 0), (0, 0)))
    points, angles, areas = rng.uniform(0, 170, (40, 2)), *rng.uniform(20, 90, (2, 40))
    nuclei = defaultdict(lambda: np.ones(40), x=points[:, 0], y=points[:, 1], area_um2=areas)
    nuclei |= {"orientation_deg": angles, "major_axis_um": np.full(40, 2.0)}
    rows, columns = np.indices(tissue.shape)
    lumen = ndimage.binary_opening(
        np.hypot(rows - 90, columns - 80) < 30, morphology.make_disk(2.3)
    )
    density = (~lumen).astype(np.float32)
    density[30:37, 5:12] = 0  # Below the minimum area once it is opened.
    values = glands.compute_gland_features(nuclei, density, tissue)
    actual = dict(zip(glands.NAMES, values, strict=True))
    offsets = (points[None] - points[:, None]) @ [1, 1j]
    np.fill_diagonal(offsets, 1000)
    is_near, axes = abs(offsets) <= 20, np.exp(2j * np.radians(angles)) / 2
    directions = offsets / abs(offsets) * is_near
    background = np.ones(tissue.shape, np.uint8)
    background[pixels := tuple(points[:, ::-1].astype(int).T)] = 0
    gaps = cv2.distanceTransform(background, cv2.DIST_L2, 5)
    distance = cv2.distanceTransform((~lumen).astype(np.uint8), cv2.DIST_L2, 5)
    outward = np.arctan2(*(cv2.Sobel(distance, -1, x, 1 - x)[pixels] for x in (0, 1)))
    radial = (axes * np.exp(-2j * outward)).real[distance[pixels] < 20]
    expected = {
        "area_p90": np.percentile(areas, 90),
        "all_neighbours_20um": is_near.sum(1).mean(),
        "all_chain_20um": abs((directions**2).sum(1)).sum() / is_near.sum(),
        "all_edge_20um": abs(directions.sum(1)).sum() / is_near.sum(),
        "all_aligned_20um": np.outer(axes, axes.conj()).real[is_near].mean(),
        "all_across_20um": -(axes[:, None] * directions.conj() ** 2).real[is_near].mean(),
        "all_nearest": abs(offsets).min(1).mean(),
        **{f"all_gap_over_{um}um": (gaps[tissue] > um).mean() for um in (6, 12, 20)},
        "clear_lumen_share": np.sqrt(lumen.sum() / tissue.sum()),
        "clear_lumen_lined": (gaps[lumen & ~ndimage.binary_erosion(lumen)] < 12).mean(),
        "clear_lumen_near_25um": (distance[pixels] < 25).mean(),
        "clear_lumen_radial_nuclei": radial.sum() / (len(radial) + 5),
    }
    assert {name: actual[f"gland_{name}"] for name in expected} == pytest.approx(expected, 1e-4)


def test_mutual_information_agrees_with_scikit_learn():
    codes = np.random.default_rng(0).integers(0, 4, (200, 5))
    target = codes[:, 0] // 2 + (codes[:, 1] > 2)
    np.testing.assert_allclose(
        mrmr.compute_mutual_information(codes, target),
        [mutual_info_score(c, target) for c in codes.T],
    )


@pytest.mark.parametrize("criterion", ["MID", "MIQ"])
def test_mrmr_skips_redundant_feature(criterion):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, 2000))
    values = np.c_[a, a + 0.01 * noise, rng.normal(size=2000), b]
    selector = wsi.MRMR(2, criterion).fit(values, 1.5 * a + b > 0)
    assert selector.order_[0] in (0, 1)
    assert selector.order_[1] == 3
    assert selector.transform(values).shape == (2000, 2)


def test_mrmr_passes_scikit_learn_estimator_checks():
    results = check_estimator(wsi.MRMR(2), on_skip=None, on_fail=None)
    assert [r["check_name"] for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("classes", [[1, 2], [0, 1, 2, 3]])
@pytest.mark.parametrize("kind", ["qda", "logistic"])
def test_stored_classifier_matches_scikit_learn(kind, classes):
    rng = np.random.default_rng(0)
    labels = np.repeat(classes, 8)
    z = rng.normal(size=(len(labels), 12)) * 0.5 + labels[:, None] / 3
    if kind == "qda":
        fitted = QuadraticDiscriminantAnalysis(solver="eigen", shrinkage=0.3).fit(z, labels)
        form = fitting.extract_quadratic_form(fitted)
    else:
        fitted = LogisticRegression().fit(z, labels)
        form = fitting.extract_linear_form(fitted, np.ones(12))
    stored = Classifier(np.arange(12), np.array(classes), np.zeros(12), np.ones(12), *form)
    np.testing.assert_allclose(
        stored.predict_probabilities(z * 0.9)[:, classes], fitted.predict_proba(z * 0.9), atol=1e-9
    )


@pytest.mark.parametrize("count", [30, 1000])
def test_novelty_score_detects_atypical_correlations(count):
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(5, 60)) / np.sqrt(5)
    training_features, inliers = (
        rng.normal(size=(n, 5)) @ mixing + rng.normal(0, 0.05, (n, 60)) for n in (count, 200)
    )
    shuffled = rng.permuted(inliers, axis=0)
    whitening = novelty.fit_whitening(training_features)
    threshold = novelty.fit_novelty_threshold(
        training_features, (np.arange(count) % 5 == k for k in range(5))
    )
    assert (novelty.compute_novelty_score(inliers, whitening) < threshold).mean() > 0.98
    assert (novelty.compute_novelty_score(shuffled, whitening) > threshold).all()


def test_migration_adds_defaults_only_to_old_models():
    current = models.load_bundled_model("grade")
    assert migrate_model(current).card == current.card
    assert novelty.get_whitening(migrate_model(current)) is novelty.get_whitening(current)
    arrays = models.prefix_arrays("classifier", current.get_array_group("classifier"))
    old = migrate_model(models.Model(current.card.model_copy(update={"settings": {}}), arrays))
    assert Thresholds.from_model(old) == (0.25, 0.7, 1.5, 1)
    assert old.card.settings["min_tissue"] == 0.6
    z = np.random.default_rng(0).normal(size=(5, len(Classifier.from_model(old).features)))
    np.testing.assert_array_equal(
        novelty.compute_novelty_score(z, novelty.get_whitening(old)), np.sqrt(np.mean(z**2, 1))
    )


def build_dataset(values, specimen, primary, **overrides):
    """Build a dataset that defaults to pure specimens of equal weight, one per patient."""
    defaults = {"group": specimen, "secondary": primary, "weight": np.ones(len(values))}
    names = np.array(features.NAMES[: values.shape[1]])
    return fitting.WindowDataset(
        names, values, specimen, primary=primary, is_original=specimen >= 0, **defaults | overrides
    )


def test_fit_infers_window_labels_of_mixed_specimens():
    rng, specimen = np.random.default_rng(0), np.repeat(np.arange(20), 12)
    primary, secondary = 1 + specimen % 2, 2 - specimen % 2
    truth = np.where(np.arange(240) % 3 > 0, primary, secondary)
    values = rng.normal(size=(240, 4)) + 3 * truth[:, None]
    windows = build_dataset(values, specimen, primary, secondary=secondary)
    probabilities = windows.predict(
        fitting.fit_classifier(windows, fitting.ClassifierParameters(), 0.1)
    )
    # Assigning the primary pattern to every window would give about two thirds.
    assert probabilities[np.arange(240), truth].mean() > 0.8


def test_fit_learns_cancer_from_labels_without_pattern():
    # The second feature indicates cancer only in specimens of unknown pattern.
    kinds = np.repeat([0, 1, 2, ANY_CANCER], 10)
    values = np.array([[0, 0, 0], [1, 0, -1], [1, 0, 1], [0, 1, 1.0]])[kinds.clip(max=3)]
    windows = build_dataset(values, np.arange(40), kinds)
    probabilities = windows.predict(
        fitting.fit_classifier(windows, fitting.ClassifierParameters(), 0.1)
    )
    assert probabilities[::10].argmax(1).tolist() == [0, 1, 2, 2]


def test_higher_weight_prevails_over_conflicting_labels():
    values, specimen = np.tile([[-1.0], [1.0]], (20, 1)), np.arange(40)
    first_table = specimen < 20
    labels = ((values[:, 0] > 0) == first_table).astype(int)
    for weight, expected in ((3, [0, 1]), (1 / 3, [1, 0])):
        windows = build_dataset(values, specimen, labels, weight=np.where(first_table, weight, 1))
        model = fitting.fit_classifier(windows, fitting.ClassifierParameters(), 0.1)
        assert windows.predict(model)[:2].argmax(1).tolist() == expected


def test_cross_validation_rejects_pattern_with_single_patient():
    specimen, labels = np.arange(4), np.array([1, 2, 2, 2])
    groups = np.array(["a", "b", "c", "d"])
    windows = build_dataset(np.c_[labels * 1.0], specimen, labels, group=groups)
    with pytest.raises(ValueError, match="without the patient a only one pattern"):
        validation.predict_out_of_fold(
            windows,
            4,
            lambda subset: fitting.fit_classifier(subset, fitting.ClassifierParameters(), 1),
        )
