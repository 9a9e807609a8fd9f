"""Tests of nucleus segmentation and measurement."""

import cv2
import numpy as np
import pytest
import shapely
from PIL import Image
from scipy import ndimage
from skimage import color, measure

import wsi
from tests.helpers import match_by_iou
from wsi import models
from wsi.imaging import raster, stains
from wsi.imaging.boxes import Box
from wsi.nuclei import adacm, concavities, network, prior
from wsi.nuclei.evidence import Evidence
from wsi.nuclei.parameters import NucleiParameters
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.training.nuclei.scores import compute_matched_ious


def create_ellipses(*shapes):
    return np.array(
        [
            shapely.Polygon(canvas.create_ellipse(np.array(center), axes, angle))
            for center, axes, angle in shapes
        ]
    )


def render_he_image(polygons, side_px=140):
    inside = raster.rasterize_geometry(
        shapely.union_all(polygons), Box(0, 0, 4 * side_px, 4 * side_px), (0.25, 0.25)
    )
    coverage = cv2.resize(inside.astype("f4"), (side_px, side_px), interpolation=cv2.INTER_AREA)
    layers = [(0.05 + 0.8 * coverage, stains.HEMATOXYLIN), (0.25 - 0.1 * coverage, stains.EOSIN)]
    return canvas.render_rgb(layers, np.random.default_rng(0))


CLUMPS = {
    "two": create_ellipses(((58, 70), (14, 10), 0.2), ((80, 72), (14, 10), -0.3)),
    "chain": create_ellipses(
        ((47, 70), (14, 10), 0), ((70, 72), (14, 10), 0.2), ((93, 69), (14, 10), -0.2)
    ),
    "triangle": create_ellipses(
        ((59, 62), (13, 11), 0.5), ((80, 62), (13, 11), -0.5), ((69.5, 81), (13, 11), 1.57)
    ),
}


@pytest.mark.parametrize("evidence", ["stain", "net"])
@pytest.mark.parametrize("name", CLUMPS)
def test_segment_recovers_overlapping_ellipses(name, evidence):
    truth = CLUMPS[name]
    nuclei = wsi.nuclei.segment(render_he_image(truth), source_mpp=0.5, evidence=evidence)
    assert len(nuclei) == len(truth)
    assert nuclei["used_prior"].all()
    assert nuclei["overlaps"].all()
    prior_ious = match_by_iou(truth, nuclei["geometry"].to_numpy())[0]
    assert prior_ious.min() > 0.7
    nuclei_without_prior = wsi.nuclei.segment(
        render_he_image(truth), source_mpp=0.5, evidence=evidence, prior="never"
    )
    assert not nuclei_without_prior["overlaps"].any()
    assert (
        prior_ious.mean()
        > match_by_iou(truth, nuclei_without_prior["geometry"].to_numpy())[0].mean()
    )


@pytest.mark.parametrize("evidence", ["stain", "net"])
@pytest.mark.parametrize("diameter_um", [3.2, 8, 16, 30])
def test_isolated_nucleus_is_detected_without_prior(diameter_um, evidence):
    truth = create_ellipses(((70.3, 69.6), (diameter_um * 1.1, diameter_um / 1.1), 0.7))
    nuclei = wsi.nuclei.segment(render_he_image(truth), source_mpp=0.5, evidence=evidence)
    assert nuclei["used_prior"].tolist() == [False]
    assert nuclei.loc[0, ["x", "y"]].tolist() == pytest.approx([70.3, 69.6], abs=0.7)
    assert nuclei.loc[0, "diameter_um"] == pytest.approx(diameter_um, abs=1.3)


@pytest.mark.parametrize(
    ("name", "expected"), [("one", 0), ("two", 2), ("chain", 4), ("triangle", 3)]
)
def test_count_concavities_matches_known_shapes(name, expected):
    shape = shapely.union_all(CLUMPS.get(name, CLUMPS["two"][:1]))
    mask = raster.rasterize_geometry(shape, Box(0, 0, 140, 140))
    inside = ndimage.gaussian_filter(mask * 255.0, 0.8).astype(np.uint8)
    start = np.flatnonzero(inside > 127)[:1].astype(np.int32)
    (count,) = concavities.count_concavities(inside, 127.5, start, 5, 8 * np.pi / 9)
    assert count == expected


@pytest.mark.parametrize(("name", "count"), [("two", 2), ("bean", 1)])
def test_shared_seed_is_split_at_neck_but_not_at_single_concavity(name, count):
    bean = CLUMPS["two"][0].buffer(5).difference(shapely.Point(58, 84).buffer(9))
    mask = raster.rasterize_geometry(shapely.union_all(CLUMPS.get(name, bean)), Box(0, 0, 140, 140))
    inside = ndimage.gaussian_filter(mask * 255.0, 0.8).astype(np.uint8)
    # The depth is almost constant, so no valley separates two seeds.
    depth = (50000 + 500 * ndimage.distance_transform_edt(mask)) * (inside > 127)
    evidence = Evidence(inside, depth.astype(np.uint16))
    templates = models.load_bundled_model("nuclei").arrays

    def segment_to_wkb(**overrides):
        parameters = NucleiParameters(**overrides)
        return adacm.segment_evidence(evidence, templates["prior"], 0.5, parameters)[0].to_wkb()

    assert len(segment_to_wkb(prior="never")) == 1
    polygons = shapely.from_wkb(segment_to_wkb().to_pylist())
    assert len(polygons) == count
    assert match_by_iou(CLUMPS.get(name, np.array([bean])), polygons)[0].min() > 0.8


def test_nucleus_of_30_um_is_not_split_at_any_orientation():
    rng = np.random.default_rng(0)
    for _ in range(10):
        truth = create_ellipses((rng.uniform(66, 74, 2), (33, 27.3), rng.uniform(0, np.pi)))
        assert len(wsi.nuclei.segment(render_he_image(truth), source_mpp=0.5)) == 1


@pytest.mark.parametrize(("gap_px", "count"), [(0, 1), (27, 2)])
def test_depth_valley_splits_giant_pair_but_not_giant_ellipse(gap_px, count):
    y, x = np.mgrid[-70:70, -70:70]
    ripple = 0.6 * np.sin(24 * np.arctan2(y, x))
    edge = 30 + ripple - np.hypot(abs(x) - gap_px, 1.2 * y)
    inside = np.clip(127.5 + 40 * edge, 0, 255).astype(np.uint8)
    two_peaks = 50000 * np.exp(-((abs(x) - 20) ** 2 + y**2) / 300)
    evidence = Evidence(inside, two_peaks.astype(np.uint16))
    templates = models.load_bundled_model("nuclei").arrays["prior"]
    outlines, _ = adacm.segment_evidence(evidence, templates, 0.5, NucleiParameters())
    assert len(outlines.lengths) == count


def test_learn_prior_recovers_mode_of_variation():
    angles, rng = np.linspace(0, 2 * np.pi, 80, endpoint=False), np.random.default_rng(0)
    outlines = [
        (1 + amplitude * np.cos(3 * angles))[:, None]
        * np.c_[30 * np.cos(angles), 15 * np.sin(angles)]
        for amplitude in rng.normal(0, 0.08, 60)
    ]
    templates = prior.learn_prior(outlines)
    y, x = np.meshgrid(*[np.linspace(-prior.SPAN, prior.SPAN, prior.GRID)] * 2, indexing="ij")
    boundary_band = abs(np.hypot(x, y) - 1) < 0.4
    np.testing.assert_allclose(
        templates[0][boundary_band], 1 - np.hypot(x, y)[boundary_band], atol=0.05
    )
    assert (
        abs(
            np.corrcoef(templates[1][boundary_band], np.cos(3 * np.arctan2(y, x))[boundary_band])[
                0, 1
            ]
        )
        > 0.95
    )


def test_measurements_match_shapely_and_scikit_image():
    rgb = generate_prostate_phantom("benign", (300, 300), 2)
    nuclei = wsi.nuclei.segment(rgb, source_mpp=0.5).query("~overlaps")
    shapes = nuclei["geometry"].to_numpy()
    assert len(nuclei) > 50
    assert shapely.is_valid(shapes).all()
    np.testing.assert_allclose(nuclei["area_um2"], shapely.area(shapes) / 4, rtol=1e-5)
    np.testing.assert_allclose(nuclei["perimeter_um"], shapely.length(shapes) / 2, rtol=1e-5)
    np.testing.assert_allclose(
        nuclei["convexity"],
        shapely.area(shapes) / shapely.area(shapely.convex_hull(shapes)),
        rtol=1e-5,
    )
    np.testing.assert_allclose(
        nuclei[["x", "y"]], shapely.get_coordinates(shapely.centroid(shapes)), atol=0.01
    )
    unmixing = np.linalg.inv(stains.build_stain_basis(stains.HEMATOXYLIN, stains.EOSIN))
    # scikit-image measures density in units of log(1e-6).
    densities = 6 * color.separate_stains(rgb, unmixing)[..., 0]
    for row in nuclei.iloc[::6].itertuples():
        box = raster.compute_bounding_box(row.geometry).scale(16)
        (expected,) = measure.regionprops(
            raster.rasterize_geometry(row.geometry, box, (1 / 16,) * 2).view("u1")
        )
        assert (row.major_axis_um, row.minor_axis_um) == pytest.approx(
            (expected.axis_major_length / 32, expected.axis_minor_length / 32), rel=0.01
        )
        assert (
            abs(np.cos(np.radians(row.orientation_deg) - (np.pi / 2 - expected.orientation))) > 0.99
        )
        boundary_points = shapely.get_coordinates(
            row.geometry.exterior.interpolate(np.linspace(0, 1, 400), normalized=True)
        )
        radii = np.hypot(*(boundary_points - (row.x, row.y)).T) / 2
        assert row.radial_ratio == pytest.approx(radii.mean() / radii.max(), rel=0.01)
        assert row.area_overlap_ratio == pytest.approx(
            row.area_um2 / np.pi / radii.max() ** 2, rel=0.01
        )
        pixel_densities = densities[
            raster.rasterize_geometry(row.geometry, Box.from_shape(rgb.shape))
        ]
        assert (row.haematoxylin_mean_od, row.haematoxylin_std_od) == pytest.approx(
            (pixel_densities.mean(), pixel_densities.std()), abs=0.04
        )


def test_network_evidence_is_independent_of_block():
    rgb, model = generate_prostate_phantom("4", (400, 400), 0), models.load_bundled_model("nuclei")
    full_evidence = network.compute_network_evidence(rgb, np.ones((400, 400), bool), model)
    cropped_evidence = network.compute_network_evidence(
        rgb[64:304, 120:].copy(), np.ones((240, 280), bool), model
    )
    np.testing.assert_array_equal(
        cropped_evidence.inside[32:-32, 32:-32], full_evidence.inside[96:272, 152:-32]
    )


def test_quantized_network_matches_float_network():
    torch = pytest.importorskip("torch", reason='needs the "train" extra')
    from wsi.training.nuclei.unet import UNet

    rgb = generate_prostate_phantom("3", (256, 256), 0)
    model = models.load_bundled_model("nuclei")
    net = UNet(3).eval()
    net.load_state_dict(
        {name: torch.tensor(values) for name, values in model.get_array_group("weights").items()}
    )
    logits = net(torch.tensor(255.0 - rgb[None]).float())[0].permute(0, 3, 1, 2)[:, :4]
    expected = torch.pixel_shuffle(logits, 2)[0, 0].detach().numpy() > 0
    actual = network.compute_network_evidence(rgb, np.ones((256, 256), bool), model).inside > 127
    assert (actual == expected)[32:-32, 32:-32].mean() > 0.99


@pytest.mark.parametrize(("evidence", "min_quality"), [("net", 0.55), ("stain", 0.45)])
def test_panoptic_quality_on_real_image_exceeds_minimum(data_directory, evidence, min_quality):
    """Check for regressions on a training image; this does not measure accuracy."""
    directory, name = data_directory / "nuclei/monuseg-train", "TCGA-B0-5711-01Z-00-DX1"
    truth = np.asarray(Image.open(directory / f"truth/{name}.labels.png"))
    shapes = wsi.nuclei.segment(
        np.asarray(Image.open(directory / f"images/{name}.jpg")),
        source_mpp=0.252,
        evidence=evidence,
    )["geometry"].to_numpy()
    matches = compute_matched_ious(
        truth,
        raster.rasterize_labels(shapes, Box.from_shape(truth.shape), np.arange(len(shapes)) + 1),
    )
    assert 2 * matches.sum() / (len(shapes) + len(np.unique(truth)) - 1) > min_quality


def test_counts_agree_between_magnifications(data_directory):
    field = Box(0, 0, 2048, 2560)
    matching_boxes = {"20x": field.translate(9216, 5120), "40x-part": field.scale(2)}
    counts = []
    for name, box in matching_boxes.items():
        slide = wsi.open_slide(data_directory / f"slides/pancreas-he-{name}.tif")
        counts.append(len(wsi.nuclei.segment(slide.plane().read(box), source_mpp=slide.mpp)))
    assert min(counts) > 1500
    assert counts[0] == pytest.approx(counts[1], rel=0.055)
