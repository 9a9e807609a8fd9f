import json
import re
from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray
from PIL import Image

import wsi
from tests.helpers import read_slide_table
from wsi.grading.parameters import PATTERNS
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom

PROBABILITY_COLUMNS = ["p_benign", "p_3", "p_4", "p_5"]


def normalize_statuses(grades):
    return grades["status"].replace("needs_review", "graded").tolist()


@pytest.fixture(scope="module")
def cores(data_directory):
    return [
        wsi.open_slide(path, source_mpp=0.23).plane(0.5).read()
        for path in sorted((data_directory / "gleason/zurich-cores/images").iterdir())
    ]


def test_real_cores_get_cancer_score_or_suggestion(data_directory, tmp_path, client):
    results = wsi.grade(
        data_directory / "gleason/zurich-cores/images", tmp_path, mpp=0.23, client=client
    )
    grades = results.grades
    predicted_scores = grades["gleason_score"].fillna(grades["suggested_score"])
    # The reference scores of two pathologists range from 3+3 to 4+3.
    assert predicted_scores.str.fullmatch(r"[34]\+[34]").all()
    assert grades["core"].isna().all()
    assert grades["rule"].tolist() == ["resection"] * 2
    np.testing.assert_allclose(grades[PROBABILITY_COLUMNS].sum(axis=1), 1)
    assert not grades["seen_in_training"].any()
    patterns = xarray.open_zarr(tmp_path / "ZT80_38_A_1_1/patterns.zarr")["pattern"]
    assert np.isnan(patterns[0, 0])
    assert float(patterns[3, 3]) in (0, 3, 4, 5)
    page = (tmp_path / "ZT80_38_A_1_1/grade.html").read_text()
    assert re.search(r'class="card".*?<b>(.*?)</b>', page)[1] == predicted_scores[0]


def test_external_crops_are_correct_or_need_review(data_directory, tmp_path, client):
    truth = pd.read_csv(data_directory / "gleason/tma-crops/labels.csv")[::5]
    images = [data_directory / "gleason/tma-crops" / name for name in truth["image"]]
    grades = wsi.grade(images, tmp_path, mpp=0.5, no_report=True, client=client).grades
    truth["slide"] = [image.stem for image in images]
    grades = grades.merge(truth, on="slide")
    graded = grades[grades["status"] == "graded"]
    assert len(graded) >= len(grades) / 2
    assert grades["needs_review"].str.contains("unlike").sum() <= 1
    assert grades["needs_review"].str.contains("prostate").sum() <= 3
    assert ((graded["grade_group"] > 0) != (graded["label"] == "cancer")).sum() <= 1


def test_biopsy_uses_biopsy_rule_and_exports_pattern_regions(data_directory, tmp_path, client):
    biopsy = data_directory / "gleason/panda-biopsy/biopsy.tiff"
    row = wsi.grade(biopsy, tmp_path, mpp=0.486, no_report=True, client=client).grades.iloc[0]
    assert row["rule"] == "biopsy"
    assert row["share_4"] > row["share_3"] > 0
    regions, scores = (
        json.loads(Path(file).read_text())["features"] for file in wsi.export(tmp_path, gzip=False)
    )
    assert row.dropna().filter(like="_score").item() in scores[0]["properties"]["metadata"].values()
    areas = Counter()
    for feature in regions:
        name = feature["properties"]["classification"]["name"]
        areas[name] += shapely.geometry.shape(feature["geometry"]).area
    assert areas["Gleason 4"] / areas.total() == pytest.approx(row["share_4"], abs=0.1)


def crop_core_center(core, background):
    """Crop the center of `core` to a disc of half its diameter."""
    center = core[350:1050, 350:1050].copy()
    center[np.hypot(*np.indices((700, 700)) - 350) > 330] = background
    return center


@pytest.mark.parametrize("background", [(232, 228, 233), (255, 255, 255)])
def test_tma_returns_one_row_per_core(cores, tmp_path, client, background):
    # Each core keeps its scan's background color, which may differ from `background`.
    a, b = (crop_core_center(core, core[0, 0]) for core in cores)
    canvas.save_slide(
        tmp_path / "tma.tif", assemble_tma([[a, b, np.rot90(a)], [b, a, None]], 850, background)
    )
    (tmp_path / "map.csv").write_text("007,008,007\ncontrol,008,\n")
    results = wsi.grade(
        tmp_path / "tma.tif", tmp_path / "out", tma_map=tmp_path / "map.csv", client=client
    )
    assert results.grades["core"].tolist() == ["A1", "A2", "A3", "B1", "B2", "B3"]
    assert normalize_statuses(results.grades) == ["graded"] * 3 + ["control", "graded", "missing"]
    patients = results.patients
    assert patients["patient"].tolist() == ["007", "008"]
    assert (patients["n_cores"] + patients["n_needs_review"]).tolist() == [2, 2]
    auto_layout = wsi.grade(
        tmp_path / "tma.tif", tmp_path / "auto", client=client, no_report=True, tile=512
    )
    assert normalize_statuses(auto_layout.grades).count("graded") == 5
    pd.testing.assert_frame_equal(
        auto_layout.grades[PROBABILITY_COLUMNS][:3],
        results.grades[PROBABILITY_COLUMNS][:3],
        atol=1e-9,
    )


def test_ungradable_images_report_status(data_directory, cores, tmp_path, client):
    kidney = (
        wsi.open_slide(data_directory / "slides/kidney-cd34-20x.tif")
        .plane(0.5)
        .read(Box(2700, 4400, 3600, 5300))
    )
    crop = cores[0][:750, :750]
    cases = {
        "a-150um": (cores[0][500:800, 500:800], "graded"),
        "b-pale": (stains.scale_stain_density(crop, 0.7, (232, 228, 233)), "graded"),
        "c-blurred": (cv2.GaussianBlur(crop, (0, 0), 5), "out_of_focus"),
        "d-cd34": (kidney, "unlike_training_data"),
        "e-fragment": (
            np.pad(
                cores[0][600:720, 600:720], ((300, 300), (300, 300), (0, 0)), constant_values=240
            ),
            "too_little_tissue",
        ),
    }
    for name, (rgb, _) in cases.items():
        Image.fromarray(rgb).save(tmp_path / f"{name}.png")
    grades = wsi.grade(tmp_path, tmp_path / "out", mpp=0.5, client=client).grades
    assert normalize_statuses(grades) == [status for _, status in cases.values()]
    assert grades["grade_group"][2:].isna().all()
    assert grades["p_3"].isna().tolist() == [False] * 4 + [True]


def test_phantoms_need_review_as_out_of_distribution(tmp_path, client):
    phantoms = {pattern: generate_prostate_phantom(pattern, (400, 400), 7) for pattern in PATTERNS}
    grades = wsi.grade(phantoms, tmp_path, mpp=0.5, client=client, no_report=True).grades
    assert grades["status"].tolist() == ["needs_review"] * 4
    assert grades["needs_review"].str.contains("unlike the tissue that the model was trained").all()
    assert grades["gleason_score"].isna().all()


def test_training_images_are_flagged(data_directory, tmp_path, client):
    results = wsi.grade(
        data_directory / "gleason/zurich-patches/images/im1.jpg",
        tmp_path,
        mpp=0.23,
        client=client,
        no_report=True,
    )
    assert results.grades["seen_in_training"].tolist() == [True]
    assert len(read_slide_table(tmp_path, "im1", "features")) == 1


def test_pending_review_withholds_core_and_patient_grades(data_directory, cores, tmp_path, client):
    Image.fromarray(cores[0]).save(tmp_path / "core.png")
    benign = data_directory / "gleason/tma-crops/images/b1.jpg"
    (tmp_path / "cohort.csv").write_text(f"image,patient,mpp\ncore.png,P1,0.5\n{benign},P1,0.5\n")
    results = wsi.grade(
        tmp_path / "cohort.csv", tmp_path / "out", sure_probability=0.9999, client=client
    )
    grades = results.grades.set_index("slide")
    assert sorted(grades["status"]) == ["graded", "needs_review"]
    row = grades.loc["core"]
    assert row[["gleason_score", "grade_group", "primary"]].isna().all()
    assert row["needs_review"] == results.summary.set_index("slide")["needs_review"]["core"]
    assert row[["suggested_score", *PROBABILITY_COLUMNS]].notna().all()
    patient = results.patients.iloc[0]
    assert (patient["n_slides"], patient["n_needs_review"]) == (1, 1)
    assert patient[["gleason_score", "highest_grade_group"]].isna().all()


def test_partially_blurred_core_needs_review(cores, tmp_path, client):
    rgb = cores[0].copy()
    rgb[:, :560] = cv2.GaussianBlur(rgb, (0, 0), 3)[:, :560]
    grades = wsi.grade(rgb, tmp_path, mpp=0.5, client=client, no_report=True).grades
    assert "out of focus" in grades["needs_review"][0]


def test_other_organs_get_no_grade(data_directory, tmp_path, client):
    images = [
        *sorted((data_directory / "nuclei/brca-train/images").iterdir())[::20],
        *sorted((data_directory / "nuclei/puma-validation/images").iterdir())[::4],
    ]
    manifest = pd.DataFrame({"image": images, "mpp": [0.5] * 5 + [0.23] * 5})
    grades = wsi.grade(manifest, tmp_path, client=client, no_report=True).grades
    assert grades["gleason_score"].isna().all()
    assert (grades["needs_review"] == "it does not look like prostate").sum() >= 5
