"""The quality columns, and their comparison in the cohort report."""

import pickle
import re
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import pandas as pd
import pytest
import scipy
import shapely

import wsi
from tests.helpers import write_regions, write_small_slide
from wsi.imaging import focus, stains
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.pipeline.quality import TissueSample
from wsi.report import charts, quality
from wsi.study.columns import QUALITY_COLUMNS


def count_tiles(tile):
    return {"count": 1}


@pytest.mark.parametrize(
    ("name", "top", "left"),
    [
        ("slides/kidney-cd34-20x.tif", 2600, 4200),
        ("formats/CMU-1-Small-Region.svs", 800, 900),
    ],
)
def test_columns_separate_blur_from_stain_strength(
    data_directory, working_directory, name, top, left
):
    slide = wsi.open_slide(data_directory / name)
    rgb = slide.array()[top : top + 600, left : left + 600].to_numpy()
    rgb = np.pad(rgb, ((0, 0), (0, 300), (0, 0)))
    rgb[:, 600:] = slide.tissue.glass
    variants = {
        "sharp": rgb,
        "pale": stains.scale_stain_density(rgb, 0.6, slide.tissue.glass),
        "blurred": cv2.GaussianBlur(rgb, (0, 0), 1.0 / focus.MPP),
    }
    for variant, pixels in variants.items():
        canvas.save_slide(f"{variant}.tif", pixels, quality=90)
    summary = wsi.map_tiles(count_tiles, "*.tif", "out").summary.set_index("slide")
    sharp, pale, blurred = (summary.loc[variant] for variant in variants)
    assert np.sqrt(blurred["blur_um"] ** 2 - sharp["blur_um"] ** 2) == pytest.approx(1, abs=0.1)
    assert sharp["focus_score"] > 0.75 and blurred["focus_score"] < 0.5
    assert sharp["out_of_focus_share"] == 0 and blurred["out_of_focus_share"] > 0.8
    assert pale["focus_score"] == pytest.approx(sharp["focus_score"], abs=0.03)
    assert pale["hematoxylin_od"] / sharp["hematoxylin_od"] == pytest.approx(0.6, abs=0.06)
    assert pd.isna(sharp["eosin_od"]) != pd.isna(sharp["dab_od"])
    assert pd.notna(sharp["dab_od"]) == ("cd34" in name)


def test_blur_of_a_step_edge_is_independent_of_its_contrast():
    profile = scipy.special.ndtr((np.arange(200) - 100) * focus.MPP / 0.8)
    edges = [np.tile((240 - contrast * profile)[:, None], (200, 1, 3)) for contrast in (60, 200)]
    faint, strong = (focus.estimate_blur_um(edge.round().astype(np.uint8)) for edge in edges)
    assert faint == pytest.approx(strong, rel=0.05)
    assert np.isnan(focus.estimate_blur_um(np.full((200, 200, 3), 240, np.uint8)))


def test_columns_depend_on_the_slide_alone(working_directory):
    path = write_small_slide("a.tif", side=700)
    roi = write_regions(working_directory / "a.geojson", ("Tumor", shapely.box(0, 0, 200, 200)))
    summaries = [
        wsi.segment_nuclei(path, "first", no_report=True).summary,
        wsi.segment_nuclei(path, "second", tile=256, roi=roi, tissue_density=0.2).summary,
        wsi.map_tiles(count_tiles, path, "third", size=100, mpp=2).summary,
        wsi.map_tiles(count_tiles, path, "second").summary,
    ]
    values = pd.concat(summaries)[list(QUALITY_COLUMNS)].drop(columns="dab_od")
    assert values.notna().all(axis=None) and (values.nunique() == 1).all()


def test_pickled_sample_has_the_columns_without_the_pixels(working_directory):
    slide = wsi.open_slide(write_small_slide("a.tif", side=700))
    sample = TissueSample(slide, slide.tissue)
    unread_size, pixels = len(pickle.dumps(sample)), sample.pixels
    content = pickle.dumps(sample)
    assert len(content) - unread_size < pixels.rgb.nbytes / 100
    restored = pickle.loads(content)
    assert vars(restored)["quality"] == sample.quality != {}


def test_report_marks_outliers_and_plots_quality_by_group(working_directory):
    for index in range(9):
        rgb = generate_prostate_phantom("3", (300, 300), index)
        rgb = stains.scale_stain_density(rgb, 0.5 if index < 4 else 1, canvas.GLASS)
        canvas.save_slide(f"s{index}.tif", cv2.blur(rgb, (7, 7)) if index == 8 else rgb)
    manifest = pd.DataFrame(
        {"slide": [f"s{index}.tif" for index in range(9)], "Batch": ["old"] * 4 + ["new"] * 5}
    )
    wsi.segment_nuclei(manifest, "out", group="batch")
    page = Path("out/report.html").read_text()
    assert re.search(r"hematoxylin_od differs by Batch: .* in old to .* in new", page)
    assert "focus_score differs" not in page
    assert re.findall(r'"name">(\w+)<.*\n.*Outlier:</b> focus_score', page) == ["s8"]
    dots = ElementTree.parse("out/focus_score-by-batch.svg").findall(".//{*}circle")
    assert len(dots) == 9
    assert [dot[0].text for dot in dots if dot.get("class") == "outlier"] == ["s8"]


def test_plot_of_a_large_cohort_is_thinned_but_retains_outliers():
    values = {f"s{index}": float(index) for index in range(20_001)}
    plot = ElementTree.fromstring(charts.render_group_plot("y", "x", {"a": values}, {"s7"}))
    names = [dot[0].text for dot in plot.findall(".//{*}circle")]
    assert len(names) == 2001 and "s7" in names
    assert "n = 20001" in plot.itertext()


def test_hematoxylin_is_compared_within_each_kind_of_stain():
    summary = pd.DataFrame(
        {
            "slide": list("abcdefghijk"),
            "focus_score": [0.8] * 10 + [0.79],
            "hematoxylin_od": [0.8, 0.82, 0.78, 0.8, 0.81, 0.8, 0.3, 0.3, 0.31, 0.29, 0.3],
            "eosin_od": [0.3] * 7 + [np.nan] * 4,
            "dab_od": [np.nan] * 7 + [0, 0.1, 0.5, 1],
        }
    )
    expected = {"g": {"hematoxylin_od": "hematoxylin_od is 0.300, against a median of 0.800"}}
    assert quality.find_outliers(summary) == expected


def test_review_flag_names_its_analysis(ihc_slide, working_directory):
    manifest = pd.DataFrame({"slide": [ihc_slide], "arm": "a"})
    roi = write_regions(
        working_directory / "a.geojson", ("Tumor", shapely.box(800, 800, 1600, 1600))
    )
    wsi.segment_nuclei(manifest, "out", roi=roi)
    results = wsi.measure_mvd(manifest, "out", roi=roi, group="arm")
    for table in (results.summary, results.regions):
        row = table.iloc[0]
        assert row["needs_review"] == f"nuclei: {row['nuclei_needs_review']}"
        assert row["nuclei_needs_review"] and row["mvd_needs_review"] is None
    assert Path("out/mvd_per_mm2-by-arm.svg").exists()
    assert not Path("out/nuclei_per_mm2-by-arm.svg").exists()
