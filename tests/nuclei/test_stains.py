"""Tests of stain identification, cell types on H&E, and DAB positivity."""

from functools import cache

import cv2
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial import KDTree

import wsi
from tests.helpers import ROOT, read_slide_table
from wsi.imaging import stain_recognition, stains
from wsi.imaging.boxes import Box
from wsi.nuclei import positivity
from wsi.nuclei.staining import StainSample
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom

TYPES = ["epithelial", "inflammatory", "stromal"]
DAB_OD_BY_LEVEL = np.array([0, 0.32, 0.55, 1.0])
OLD_MODEL = ROOT / "tests/fixtures/nuclei-0.1.0.model"


def render_dab_core(fractions, seed, side_px=400):
    """Return a core image, its nucleus centers, and DAB levels with probabilities `fractions`."""
    rng = np.random.default_rng(seed)
    grid = np.mgrid[12:side_px:24, 12:side_px:24].reshape(2, -1).T
    centers = grid[np.hypot(*(grid - side_px / 2).T) < 0.42 * side_px].astype(float)
    centers += rng.uniform(-3, 3, centers.shape)
    levels = rng.choice(4, len(centers), p=fractions)
    hematoxylin, dab = np.zeros((2, side_px, side_px), np.float32)
    canvas.fill_polygon(
        hematoxylin, canvas.create_ellipse(np.full(2, side_px / 2), (0.46 * side_px,) * 2, 0), 0.12
    )
    for center, level in zip(centers, levels, strict=True):
        outline = canvas.create_ellipse(center, (8, 6.5), rng.uniform(0, np.pi))
        canvas.fill_polygon(hematoxylin, outline, 0.3 if level else 0.55)
        canvas.fill_polygon(dab, outline, DAB_OD_BY_LEVEL[level])
    return (
        canvas.render_rgb([(hematoxylin, stains.HEMATOXYLIN), (dab, stains.DAB)], rng),
        centers,
        levels,
    )


@pytest.mark.parametrize("evidence", ["net", "stain"])
def test_dab_nuclei_are_detected_and_scored(evidence):
    rgb, centers, levels = render_dab_core([0.4, 0.2, 0.2, 0.2], 0)
    nuclei = wsi.nuclei.segment(rgb, source_mpp=0.5, evidence=evidence)
    distances, nearest = KDTree(nuclei[["x", "y"]]).query(centers)
    assert len(nuclei) == len(centers)
    assert distances.max() < 2
    assert (nuclei["dab_level"].to_numpy()[nearest] == levels).mean() > 0.95
    assert (nuclei["dab_positive"].to_numpy()[nearest] == (levels > 0)).all()
    assert "cell_type" not in nuclei
    high_threshold_nuclei = wsi.nuclei.segment(
        rgb, source_mpp=0.5, evidence=evidence, dab_weak_od=0.4
    )
    assert high_threshold_nuclei["dab_positive"].sum() == pytest.approx((levels > 1).sum(), abs=2)


def test_real_ki67_nuclei_are_detected_and_classified(data_directory, caplog):
    directory, is_detected, is_correct = data_directory / "nuclei/ki67", {True: [], False: []}, []
    for name in ("22_2", "34_3", "6_2", "799_2"):
        labels = np.asarray(Image.open(directory / f"truth/{name}.labels.png"))
        rgb = np.asarray(Image.open(directory / f"images/{name}.jpg"))
        nuclei = wsi.nuclei.segment(rgb, source_mpp=0.25)
        centroid_labels = labels[
            *nuclei[["y", "x"]].to_numpy().T.astype(int).clip(0, len(labels) - 1)
        ]
        for label, class_name in pd.read_csv(directory / f"truth/{name}.classes.csv").to_numpy():
            is_detected[class_name == "positive"].append(label in centroid_labels)
            is_correct += (
                nuclei["dab_positive"][centroid_labels == label] == (class_name == "positive")
            ).tolist()
    assert min(np.mean(hits) for hits in is_detected.values()) > 0.85
    assert np.mean(is_correct) > 0.92
    assert "outside nuclei" not in caplog.text


def test_dab_scores_match_truth_per_core_and_patient(tmp_path, client):
    fractions = [[1, 0, 0, 0], [0.5, 0.5, 0, 0], [0.2, 0, 0, 0.8]]
    cores = [render_dab_core(fractions[i % 3], i, 500) for i in range(6)]
    images = [rgb for rgb, _, _ in cores]
    canvas.save_slide(tmp_path / "a.tif", assemble_tma([images[:3], images[3:]], 600), 0.5, 95)
    (tmp_path / "map.csv").write_text("P1,P1,P2\nP3,P4,P2\n")
    options = {"tma_map": tmp_path / "map.csv", "tma_orientation": "as-is", "hotspot_cells": 100}
    results = wsi.segment_nuclei(tmp_path / "a.tif", tmp_path / "out", client=client, **options)
    rows, levels = results.regions, [levels for _, _, levels in cores]
    assert rows["n_nuclei"].tolist() == pytest.approx(list(map(len, levels)), abs=2)
    assert rows["positive_share"].tolist() == pytest.approx(
        [np.mean(core_levels > 0) for core_levels in levels], abs=0.01
    )
    assert rows["h_score"].tolist() == pytest.approx(
        [100 * core_levels.mean() for core_levels in levels], abs=4
    )
    assert (rows["hotspot_positive_share"] >= rows["positive_share"]).all()
    first_patient = results.patients.iloc[0]
    assert first_patient["h_score"] == pytest.approx(
        100 * np.r_[levels[0], levels[1]].mean(), abs=3
    )
    assert results.summary["hotspot_positive_share"].isna().all()
    nuclei = read_slide_table(tmp_path / "out", "a", "nuclei")
    assert nuclei["core"].value_counts().to_dict() == rows.set_index("core")["n_nuclei"].to_dict()
    assert (
        read_slide_table(tmp_path / "out", "a", "dab_hotspots")["core"].tolist()
        == rows["core"].tolist()
    )


def test_hot_spot_approximates_exhaustive_search():
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1000, (5000, 2))
    positive = rng.random(5000) < 0.1 + 0.6 * np.exp(-((points - (700, 250)) ** 2).sum(1) / 3e4)
    max_fraction = positive[KDTree(points).query(points, 500)[1]].mean(1).max()
    hot_spot = positivity.find_hot_spot(points, positive, 500)
    assert max_fraction - 0.005 <= hot_spot.positive_fraction <= max_fraction
    assert (np.hypot(*(points - hot_spot[:2]).T) <= hot_spot.radius + 1e-9).sum() == 500
    assert positivity.find_hot_spot(points[:499], positive[:499], 500) is None


@cache
def compute_phantom_concentrations():
    rgb = generate_prostate_phantom("3", (256, 256), 0)
    unmixing = stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.EOSIN)[:, :2]
    return stains.compute_density(rgb, canvas.GLASS) @ unmixing


def recolor_phantom(nuclear_od, stromal_od):
    """Return a phantom with `nuclear_od` and `stromal_od` instead of hematoxylin and eosin."""
    return stains.convert_density_to_rgb(
        compute_phantom_concentrations() @ np.array([nuclear_od, stromal_od]), canvas.GLASS
    )


def render_trichrome(collagen_fraction):
    red, blue = (
        recolor_phantom([0.6] * 3, stromal_od) for stromal_od in ([0.3, 1.5, 1], [1.5, 0.95, 0.35])
    )
    column_count = round(256 * collagen_fraction)
    return np.hstack([blue[:, :column_count], red[:, column_count:]])


def render_pas():
    """Return an image of magenta membranes on a pale counterstain."""
    densities = stains.compute_density(recolor_phantom(0.6 * stains.HEMATOXYLIN, [0.05, 0.3, 0.05]))
    membranes = abs(canvas.generate_smooth_noise((256, 256), 40, np.random.default_rng(0))) < 0.15
    return stains.convert_density_to_rgb(
        densities + membranes[..., None] * np.array([0.13, 0.7, 0.11])
    )


@pytest.mark.parametrize(
    ("rgb", "reason"),
    [
        (render_trichrome(0.5), "trichrome"),
        (render_trichrome(0.15), "trichrome"),
        (render_trichrome(0.9), "trichrome"),
        (render_trichrome(0.05), "trichrome"),
        (recolor_phantom([1.25, 0.77, 0.3], [0.05, 0.5, 0.15]), "Giemsa"),
        (render_pas(), "PAS"),
        (recolor_phantom(stains.HEMATOXYLIN, [1.5, 0.4, 1]), "green"),
        (recolor_phantom([0.9] * 3, [0.5] * 3), "silver"),
    ],
    ids=["trichrome", "low collagen", "high collagen", "scant", "Giemsa", "PAS", "green", "silver"],
)
def test_unsupported_stain_is_rejected_unless_specified(rgb, reason):
    with pytest.raises(wsi.SlideError, match=f"{reason}.*--stain other"):
        wsi.nuclei.segment(rgb, source_mpp=0.5)
    nuclei = wsi.nuclei.segment(rgb, source_mpp=0.5, stain="other")
    assert not {"cell_type", "dab_mean"} & set(nuclei)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nuclei/tnbc/images/01_1.jpg", "he"),
        ("nuclei/brca-train/images/TCGA-A8-A07G-01Z-00-DX1_13501_19501.jpg", "he"),
        ("nuclei/ki67/images/22_2.jpg", "dab"),
        ("slides/tumour-cd31-field.png", "dab"),
    ],
    ids=["pale", "weak eosin", "sky-blue counterstain", "weak DAB on strong haematoxylin"],
)
def test_atypical_real_stains_are_identified(data_directory, name, kind):
    rgb = np.asarray(Image.open(data_directory / name).convert("RGB"))
    staining = StainSample(rgb, np.full(3, 245)).identify_staining()
    assert (staining.kind, staining.review_reason) == (kind, None)


def add_ink(rgb, ink_od):
    """Return `rgb` with opaque ink of the density `ink_od` on its right quarter."""
    noise = canvas.generate_smooth_noise(rgb.shape[:2], 8, np.random.default_rng(0))
    coverage = (0.4 * noise + np.linspace(-2.2, 1.4, rgb.shape[1])).clip(0, 1)[..., None]
    return (rgb * (1 - coverage) + 240 * 10 ** -np.array(ink_od) * coverage).astype(np.uint8)


@pytest.mark.parametrize("ink_od", [(0.85, 1, 1.15), (1.2, 0.55, 0.2), (1, 0.3, 0.7)])
@pytest.mark.parametrize(
    ("name", "kind"), [("consep-train/images/train_1.jpg", "he"), ("ki67/images/22_2.jpg", "dab")]
)
def test_ink_does_not_change_the_identified_stain(data_directory, name, kind, ink_od):
    rgb = add_ink(np.asarray(Image.open(data_directory / "nuclei" / name).reduce(2)), ink_od)
    staining = StainSample(rgb, np.full(3, 245)).identify_staining()
    assert (staining.kind, staining.review_reason) == (kind, None)


def test_real_margin_ink_is_identified_as_he(data_directory):
    rgb = np.asarray(Image.open(data_directory / "nuclei/consep-train/images/train_15.jpg"))
    staining = StainSample(rgb, np.full(3, 245)).identify_staining()
    assert (staining.kind, staining.review_reason) == ("he", None)


@pytest.mark.parametrize("granule_od", [(1.1, 1.1, 1.1), (1.1, 0.3, 0.9)], ids=["black", "green"])
def test_pigment_and_ink_are_not_scored_as_dab(granule_od):
    rgb, _, levels = render_dab_core([0.8, 0, 0.1, 0.1], 0)
    rng, granules = np.random.default_rng(0), np.zeros(rgb.shape[:2], np.float32)
    for center in rng.uniform(80, 320, (30, 1, 2)) + rng.normal(0, 3, (30, 14, 2)):
        for x, y in center.astype(int).tolist():
            cv2.circle(granules, (x, y), 2, 1, cv2.FILLED)
    densities = cv2.GaussianBlur(granules, (0, 0), 0.8)[..., None] * granule_od
    nuclei = wsi.nuclei.segment((rgb * 10**-densities).astype(np.uint8), source_mpp=0.5)
    assert nuclei["dab_positive"].mean() == pytest.approx(np.mean(levels > 0), abs=0.03)


def test_stain_classifier_is_trainable(tmp_path, he_slide):
    model = wsi.train("stains", he_slide, tmp_path / "stains.model", examples=500)
    glass = np.array(canvas.GLASS)
    for rgb, expected in (
        (render_dab_core([0.25] * 4, 0)[0], "dab"),
        (generate_prostate_phantom("4", (256, 256), 1), "he"),
    ):
        densities = stain_recognition.sample_densities(rgb, glass)
        assert stain_recognition.predict_stain(densities, model.arrays)[expected] > 0.5


def test_dark_cytoplasm_is_not_detected_as_positive_nuclei(data_directory, caplog):
    slide = wsi.open_slide(data_directory / "slides/gut-synaptophysin-20x.tif")
    rgb = slide.plane().read(Box(0, 0, 400, 400).translate(2490, 4460))

    def is_dark(nuclei):
        return rgb[*nuclei[["y", "x"]].to_numpy(int).T].max(1) < 70

    nuclei = wsi.nuclei.segment(rgb, source_mpp=0.5)
    assert "outside nuclei" in caplog.text
    assert len(nuclei) > 50
    assert is_dark(nuclei).sum() < 3
    caplog.clear()
    assert len(wsi.nuclei.segment(rgb, source_mpp=0.5, dab_location="elsewhere")) == len(nuclei)
    as_nuclear = wsi.nuclei.segment(rgb, source_mpp=0.5, dab_location="nuclei")
    assert (as_nuclear["dab_level"] >= 2).sum() > (nuclei["dab_level"] >= 2).sum() + 5
    assert not caplog.text


def test_hematoxylin_only_stain_needs_review():
    rgb = render_dab_core([1, 0, 0, 0], 0)[0]
    staining = StainSample(rgb, np.array(canvas.GLASS)).identify_staining()
    assert staining.kind == "dab"
    assert "pale H&E or a negative" in staining.review_reason


def test_legacy_model_runs_and_needs_review_on_dab(tmp_path, client):
    images = {
        "he": generate_prostate_phantom("3", (300, 300), 0),
        "dab": render_dab_core([0.25] * 4, 0)[0],
    }
    options = {"model": OLD_MODEL, "mpp": 0.5, "client": client, "no_report": True}
    summary = wsi.segment_nuclei(images, tmp_path, **options).summary.set_index("slide")
    assert summary.loc["he", "n_nuclei"] > 50
    assert pd.isna(summary.loc["he", ["n_epithelial", "needs_review"]]).all()
    assert "brown nuclei" in summary.loc["dab", "needs_review"]


def test_cell_types_match_labels_on_real_image(data_directory):
    """Check for regressions on a training image; this does not measure accuracy."""
    directory = data_directory / "nuclei/brca-train"
    manifest_row = pd.read_csv(directory / "manifest.csv").iloc[2]
    truth = pd.read_csv(directory / manifest_row["points"])
    nuclei = wsi.nuclei.segment(
        np.asarray(Image.open(directory / manifest_row["image"])), source_mpp=0.5
    )
    distances, nearest = KDTree(nuclei[["x", "y"]]).query(truth[["x", "y"]])
    expected = truth["class"].map(dict(zip(["tumour", "lymphocyte", "stroma"], TYPES, strict=True)))
    assert expected.nunique() == 3
    assert (nuclei["cell_type"].to_numpy()[nearest] == expected)[distances < 6].mean() > 0.7
    np.testing.assert_allclose(nuclei[[f"p_{name}" for name in TYPES]].sum(axis=1), 1, atol=1e-5)
