"""`wsi register` and `wsi.register`."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from PIL import Image

import wsi
from tests.helpers import save_corrections, write_regions
from tests.registration.sections import TISSUE_POINTS, create_section, move_section
from wsi.phantoms import canvas
from wsi.results import registration
from wsi.slides.slide import Slide
from wsi.study.corrections.log import ReviewDecision

MANIFEST = "image,reference,roi\nhe.tif,,he.geojson\ncd31.tif,he,\nother.tif,he,\nblank.tif,he,\n"
REGION = shapely.box(150, 150, 300, 250)
MAX_ERROR_PX = 0.003 * np.hypot(500, 500)


@pytest.fixture(scope="module")
def registered_study(tmp_path_factory, client):
    """A directory with registered sections, and the function that maps x, y to cd31.tif."""
    directory = tmp_path_factory.mktemp("sections")
    moving, move_points = move_section(create_section(0, stain="ihc"), 72, 1.25, flip=True)
    canvas.save_slide(directory / "he.tif", create_section(0), 1.0)
    canvas.save_slide(directory / "cd31.tif", moving, 0.8)
    canvas.save_slide(directory / "other.tif", create_section(1), 1.0)
    canvas.save_slide(directory / "blank.tif", np.full((300, 300, 3), 240, np.uint8))
    write_regions(directory / "he.geojson", ("Tumor", REGION))
    (directory / "sections.csv").write_text(MANIFEST)
    wsi.register(directory / "sections.csv", directory / "out", client=client)
    return directory, move_points


@pytest.fixture
def study_copy(registered_study, working_directory):
    shutil.copytree(registered_study[0], working_directory, dirs_exist_ok=True)


def find_problem(slide):
    (record,) = (r for r in wsi.open_results("out")[slide].records if r.analysis == "registration")
    return registration.find_registration_problem(record)


def test_summary_describes_each_alignment(registered_study):
    summary = wsi.open_results(registered_study[0] / "out").summary.set_index("slide")
    assert set(summary["status"]) == {"done"}
    assert summary["needs_review"].dropna().index.sort_values().tolist() == ["blank", "other"]
    row = summary.loc["cd31"]
    assert (row["reference_slide"], row["flipped"]) == ("he", True)
    assert row["rotation_degrees"] == pytest.approx(72, abs=0.3)
    assert row["registration_scale"] == pytest.approx(0.8, rel=0.005)
    assert pd.isna(summary.loc["he", "registration_score"])


def test_stored_transform_is_accurate_and_is_shown(registered_study):
    directory, move_points = registered_study
    transform = wsi.Transform.from_json((directory / "out/cd31/transform.json").read_bytes())
    assert (
        abs(transform.transform_points(move_points(TISSUE_POINTS)) - TISSUE_POINTS).max()
        < MAX_ERROR_PX
    )
    for name, has_overlay in {"cd31": True, "other": True, "he": False, "blank": False}.items():
        page = (directory / f"out/{name}/registration.html").read_text()
        assert ("<figcaption>Overlay" in page) == has_overlay


def test_region_passes_only_through_an_accepted_alignment(study_copy):
    results = wsi.map_tiles(
        lambda tile: {"count": 1}, "sections.csv", "out", name="count", roi="reference:"
    )
    assert results.failed.keys() == {"other", "blank"}
    assert "needs review" in results.failed["other"]
    areas = results.summary.set_index("slide").filter(like="tissue_mm2").max(axis=1)
    assert areas["cd31"] == pytest.approx(REGION.area / 1e6, rel=0.05)


def test_decisions_override_the_flag(study_copy):
    for slide, word in {"other": "accept", "blank": "accept", "cd31": "reject"}.items():
        save_corrections("out", slide, ReviewDecision(word=word, analysis="registration"))
    assert find_problem("other") is None
    assert "no transform" in find_problem("blank")
    assert "rejected" in find_problem("cd31")


def test_accept_does_not_carry_over_to_another_reference(study_copy):
    save_corrections("out", "other", ReviewDecision(word="accept"))
    Path("sections.csv").write_text(MANIFEST.replace("other.tif,he", "other.tif,cd31"))
    results = wsi.register("sections.csv", "out", no_report=True)
    assert "needs review" in find_problem("other")
    assert results.corrections["state"].tolist() == ["inapplicable"]


def test_pair_that_needs_review_maps_no_points(registered_study):
    slides = (wsi.open_slide(registered_study[0] / name) for name in ("he.tif", "blank.tif"))
    result = wsi.register(**dict(zip(("fixed", "moving"), slides, strict=True)))
    with pytest.raises(wsi.SlideError, match="needs review: the moving slide has too little"):
        result.transform_points(TISSUE_POINTS)


def test_wrong_pixel_size_is_overcome_and_reported(registered_study):
    directory, move_points = registered_study
    moving = wsi.open_slide(directory / "cd31.tif", source_mpp=1.6)
    result = wsi.register(wsi.open_slide(directory / "he.tif"), moving)
    assert (
        abs(result.transform_points(move_points(TISSUE_POINTS)) - TISSUE_POINTS).max()
        < MAX_ERROR_PX
    )
    assert "check the pixel sizes, 1.6 µm and 1 µm" in result.warnings[0]


def test_invalid_calls_name_the_cause(study_copy):
    slide = wsi.open_slide("he.tif")
    with pytest.raises(wsi.UsageError, match="not str and Slide"):
        wsi.register("he.tif", slide)
    with pytest.raises(wsi.UsageError, match="remove workers"):
        wsi.register(slide, slide, workers=1)
    with pytest.raises(wsi.UsageError, match="reference column"):
        wsi.register("he.tif", "new")
    manifest = pd.DataFrame({"image": ["he.tif"], "reference": ["absent.tif"]})
    assert "absent.tif" in wsi.register(manifest, "new", dry_run=True)["problems"][0]


def test_real_sections_match_their_landmarks(data_directory):
    names = "lesion3-10pc-CD31", "lesion3-5pc-proSPC"
    fixed, moving = (wsi.open_slide(data_directory / f"serial/images/{n}.jpg") for n in names)
    expected, points = (pd.read_csv(data_directory / f"serial/truth/{n}.points.csv") for n in names)
    errors = np.hypot(*(wsi.register(fixed, moving).transform_points(points) - expected.values).T)
    assert np.median(errors) < 0.0045 * np.hypot(fixed.height, fixed.width)


def test_pyramid_is_read_at_a_low_level(data_directory, tmp_path, monkeypatch):
    fixed = wsi.open_slide(data_directory / "slides/pancreas-he-20x.tif")
    Image.fromarray(fixed.downsample_plane(16).read()[::-1]).save(tmp_path / "flipped.png")
    moving = wsi.open_slide(tmp_path / "flipped.png", source_mpp=8)
    levels = []
    read_box = Slide._read_box

    def record_level(slide, level, *arguments):
        levels.extend([level] * (slide.url == fixed.url))
        return read_box(slide, level, *arguments)

    monkeypatch.setattr(Slide, "_read_box", record_level)
    point = wsi.register(fixed, moving).transform_points([[150, moving.height - 700]])
    np.testing.assert_allclose(point, [[150 * 16, 700 * 16]], atol=8)
    assert min(levels) > 0
