"""The commands of docs/tumour-mvd.md, on synthetic slides with known tumors and vessels."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import save_corrections, write_regions
from tests.manual_pages import list_blocks, read_page, run_blocks
from wsi.io.edits import CompartmentDrawing
from wsi.phantoms import canvas
from wsi.phantoms.tumor import generate_tumor_phantom
from wsi.results.analyzed_area import read_regions_file

SAME_SLIDE_PART, SERIAL_PART = read_page("tumour-mvd.md").split("## Serial sections")
# The slides measure 0.8 x 0.6 mm, so the margin is narrower than the page's.
SHAPE, MARGIN_UM = (1200, 1600), 80
TUMOR_VESSELS_PER_MM2 = {"a": 200, "b": 300, "c": 150, "d": 400, "e": 200}


def run_page_part(text, manifest_name):
    """Write the manifest of `text`, and run its commands and its code in order."""
    Path(manifest_name).write_text(*list_blocks(text, "csv"))
    run_blocks(text.replace("-um 500", f"-um {MARGIN_UM}"))


@cache
def get_phantom(name, stain):
    densities = TUMOR_VESSELS_PER_MM2[name], 60
    return generate_tumor_phantom(ord(name), SHAPE, stain=stain, vessels_per_mm2=densities)


def write_cohort(names, stain_of_labels):
    """Write the slides `names`, with sparse labels, and return their phantoms."""
    phantoms = {}
    for directory in "slides", "he", "labels":
        Path(directory).mkdir()
    for name in names:
        phantoms[name] = get_phantom(name, "cd31")
        canvas.save_slide(f"slides/{name}.tif", phantoms[name].rgb)
        labels = {label: shape.buffer(-60) for label, shape in phantoms[name].compartments.items()}
        if stain_of_labels == "he":
            # The H&E section lies on its slide the other way round.
            rgb = get_phantom(name, "he").rgb[::-1, ::-1]
            canvas.save_slide(f"he/{name}-he.tif", np.ascontiguousarray(rgb))
            labels = {
                k: shapely.transform(s, lambda xy: SHAPE[::-1] - xy) for k, s in labels.items()
            }
        write_regions(Path(f"labels/{name}.geojson"), *labels.items())
    return phantoms


def compute_true_zones(phantom):
    tumor, stroma = phantom.compartments.values()
    radius_px = MARGIN_UM / canvas.MPP
    host = stroma.buffer(-radius_px / 4).buffer(radius_px / 4)
    margin = (tumor.buffer(2) & host).buffer(radius_px) & (tumor | stroma)
    return np.array([tumor - margin, margin])


def compute_true_mvd(out, phantoms):
    """Check the measured center and margin of `phantoms`, and return their true pooled MVD.

    A zone has as few as ten vessels, so they are counted in the measured zone, not the true one.
    """
    counts, areas_mm2 = np.zeros(2), np.zeros(2)
    for name, phantom in phantoms.items():
        areas = read_regions_file(f"{out}/{name}/mvd.regions.geojson")[:2]
        tissue = shapely.union_all(list(phantom.compartments.values()))
        zones = np.array([a.geometry for a in areas]) & tissue
        true_zones = compute_true_zones(phantom)
        iou = shapely.area(zones & true_zones) / shapely.area(zones | true_zones)
        assert iou.min() > 0.7, name
        counts += shapely.contains_xy(zones[:, None], *phantom.vessels.T).sum(1)
        areas_mm2 += shapely.area(zones) * canvas.MPP**2 / 1e6
    return pytest.approx(list(counts / areas_mm2), rel=0.1)


def test_tutorial_gives_each_patient_the_mvd_of_center_and_margin():
    phantoms = write_cohort("abcde", "cd31")
    run_page_part(SAME_SLIDE_PART, "cohort.csv")
    mvd = pd.read_csv("tumour-mvd.csv", index_col="patient")
    for patient, names in {"P1": "a", "P2": "b", "P3": "c", "P4": "de"}.items():
        expected = compute_true_mvd("results", {name: phantoms[name] for name in names})
        assert mvd.loc[patient].tolist() == expected

    corners = ((0, 0), (SHAPE[1], 0), (SHAPE[1], SHAPE[0] / 2), (0, SHAPE[0] / 2))
    save_corrections("results", "a", CompartmentDrawing(label="Stroma", points=corners))
    before, after = (
        results.patients.set_index(["patient", "region"]).loc[("P1", "Tumor")]
        for results in (wsi.open_results("results"), wsi.review("results"))
    )
    assert np.isnan(before["mvd_per_mm2"])
    assert after["n_vessels"] == pytest.approx(
        shapely.contains_xy(
            phantoms["a"].compartments["Tumor"] - shapely.Polygon(corners), *phantoms["a"].vessels.T
        ).sum(),
        abs=2,
    )


def test_tutorial_measures_sections_in_the_tumor_of_their_references():
    phantoms = write_cohort("abd", "he")
    run_page_part(SERIAL_PART, "sections.csv")
    mvd = wsi.open_results("serial").patients.set_index(["patient", "region"])["mvd_per_mm2"]
    for patient, name in {"P1": "a", "P2": "b", "P4": "d"}.items():
        values = [mvd[patient, "Tumor centre"], mvd[patient, "Tumor margin"]]
        assert values == compute_true_mvd("serial", {name: phantoms[name]})
