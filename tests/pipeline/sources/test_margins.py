"""Tumor center and invasive margin, against areas that follow from the geometry."""

from pathlib import Path

import numpy as np
import pytest
import shapely

import wsi
from tests.helpers import write_regions
from tests.pipeline.sources.analyses import TISSUE, get_areas, is_left, run_analysis, write_slide


def measure_zones(*regions, margin_um=200, **options):
    roi = write_regions(Path("a.geojson"), *regions)
    return run_analysis("areas", roi=roi, margin_um=margin_um, **options)


def test_patient_has_a_row_for_the_center_and_for_the_margin():
    Path("cohort.csv").write_text("image,patient\na.tif,P1\n")
    run_analysis("zones", "cohort.csv")
    options = {"roi": "result:zones", "roi_class": "Tumor", "margin_um": 200, "no_report": False}
    results = run_analysis("areas", "cohort.csv", **options)
    expected = pytest.approx({"Tumor centre": 0.32, "Tumor margin": 0.32, "Tumor": 0.48}, rel=0.03)
    assert get_areas(results) == expected
    assert results.patients.set_index("region")["tissue_mm2"].to_dict() == expected
    assert results.summary.loc[0, "tissue_mm2"] == get_areas(results)["Tumor"]


@pytest.mark.parametrize("inset_um", [-100, 0, 60])
def test_outline_along_glass_has_no_margin(inset_um):
    tumor = shapely.box(200 + inset_um, 200 + inset_um, 800, 1000 - inset_um)
    areas = get_areas(measure_zones(("Tumor", tumor)))
    assert areas["Tumor margin"] == pytest.approx(0.32, rel=0.04)


def test_margin_of_a_disk_is_a_ring_and_ignores_an_enclosed_hole():
    center = shapely.Point(800, 600)
    areas = get_areas(
        measure_zones(("Tumor", center.buffer(250) - center.buffer(80)), margin_um=100)
    )
    assert areas["Tumor margin"] == pytest.approx(np.pi * (0.35**2 - 0.15**2), rel=0.03)
    assert areas["Tumor centre"] == pytest.approx(np.pi * (0.15**2 - 0.08**2), rel=0.04)


def test_margin_does_not_cross_glass_to_another_fragment():
    write_slide(
        "a.tif", tissue=[shapely.box(200, 200, 1400, 600), shapely.box(200, 700, 1400, 1000)]
    )
    areas = get_areas(measure_zones(("Tumor", shapely.box(100, 100, 800, 650))))
    assert areas["Tumor margin"] == pytest.approx(0.16, rel=0.04)


def test_several_classes_share_one_margin_without_the_exclusions():
    results = measure_zones(
        ("G4", shapely.box(0, 0, 500, 1200)),
        ("G3", shapely.box(500, 0, 800, 1200)),
        ("Fold", shapely.box(900, 0, 1600, 1200)),
        roi_class=["G4", "G3"],
        exclude_class="Fold",
        margin_min_width_um=50,
    )
    expected = {
        "G3 + G4 centre": 0.32,
        "G3 + G4 margin": 0.24,
        "G3": 0.24,
        "G4": 0.24,
        "G3 + G4": 0.48,
    }
    assert get_areas(results) == pytest.approx(expected, rel=0.03)


def test_small_island_is_neither_center_nor_the_origin_of_a_margin():
    island = shapely.box(1200, 500, 1260, 560)
    areas = get_areas(measure_zones(("Tumor", shapely.box(0, 0, 800, 1200) | island)))
    expected = get_areas(measure_zones(("Tumor", shapely.box(0, 0, 800, 1200))))
    assert areas == pytest.approx(expected | {"Tumor": expected["Tumor"] + 0.0036}, abs=2e-4)


def test_edge_of_the_regions_of_the_source_is_no_border():
    wsi.map_tiles(is_left, "a.tif", "out", mpp=4, size=25, roi=shapely.box(0, 0, 1600, 600))
    areas = get_areas(run_analysis("areas", roi="result:is_left", margin_um=200))
    assert areas["is_left margin"] == pytest.approx(0.16, rel=0.04)


def test_tumor_without_host_tissue_has_only_a_center():
    results = measure_zones(("Tumor", TISSUE))
    assert get_areas(results).keys() == {"Tumor centre", "Tumor"}
    assert "no margin" in results.summary.loc[0, "warnings"]


def test_margin_needs_one_tumor():
    assert "pass --roi" in run_analysis("areas", margin_um=200).failed["a"]
    results = measure_zones(
        ("A", shapely.box(0, 0, 500, 900)), ("B", shapely.box(500, 0, 900, 900))
    )
    assert "needs roi_class" in results.failed["a"]
