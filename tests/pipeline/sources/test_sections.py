"""Regions of a reference slide on its registered sections."""

from pathlib import Path

import pytest
import shapely

import wsi
from tests.helpers import list_corners, save_corrections, write_regions
from tests.pipeline.sources.analyses import (
    LEFT_MM2,
    TUMOR,
    get_areas,
    is_left,
    run_analysis,
    write_slide,
)
from wsi.io.edits import CompartmentDrawing, Drawing
from wsi.study.corrections.log import ReviewDecision
from wsi.study.store import Store

LEFT = shapely.box(100, 100, 800, 1100)


def test_predicted_region_serves_a_section_and_follows_corrections(sections):
    run_analysis("zones")
    run_analysis("registration", sections)
    assert get_areas(run_analysis("areas", "b.tif", **TUMOR), "b") == {"Tumor": LEFT_MM2}
    drawing = CompartmentDrawing(label="Tumor", points=list_corners(800, 200, 1100, 1000))
    save_corrections("out", "a", drawing)
    assert "zones of a, which waits" in wsi.open_results("out").regions.loc[0, "needs_review"]
    assert get_areas(wsi.review("out"), "b") == {"Tumor": pytest.approx(0.72, rel=0.02)}
    assert (
        len(wsi.TileDataset("b.tif", size=100, mpp=1, min_tissue=0.5, results="out", **TUMOR)) == 72
    )
    wsi.forget("out", ["a"])
    assert wsi.open_results("out").summary.loc[0, "areas_status"] == "waiting"


def test_own_result_precedes_that_of_the_reference(sections):
    run_analysis("zones", sections)
    run_analysis("registration", sections)
    own_areas = get_areas(run_analysis("areas", "b.tif", **TUMOR), "b")
    assert own_areas == {"Tumor": pytest.approx(0.4, rel=0.02)}
    results = run_analysis("areas", "b.tif", roi="reference:zones", roi_class="Tumor")
    assert get_areas(results, "b") == {"Tumor": LEFT_MM2}


@pytest.mark.parametrize("kind", ["manifest", "directory", "dict", "stored"])
def test_region_file_of_the_reference_serves_a_section(sections, kind):
    Path("regions").mkdir()
    write_regions(Path("regions/a.geojson"), ("Tumor", LEFT))
    if kind in ("manifest", "stored"):
        Path(sections).write_text("image,reference,roi\na.tif,,regions/a.geojson\nb.tif,a,\n")
    inputs, roi = {
        "manifest": (sections, None),
        "directory": ("b.tif", "regions"),
        "dict": ("b.tif", {"a": "regions/a.geojson"}),
        "stored": ("b.tif", "reference:"),
    }[kind]
    run_analysis("registration", sections)
    assert run_analysis("areas", inputs, roi=roi, dry_run=True)["problems"].isna().all()
    assert get_areas(run_analysis("areas", inputs, roi=roi), "b") == {"Tumor": LEFT_MM2}
    save_corrections("out", "a", Drawing(label="Tumor", points=list_corners(800, 0, 1100, 1200)))
    assert "a's drawings changed" in wsi.open_results("out").summary.loc[1, "warnings"]
    assert get_areas(wsi.review("out"), "b") == {"Tumor": pytest.approx(0.72, rel=0.02)}


def test_flagged_registration_passes_on_no_region(sections):
    write_regions(Path("a.geojson"), ("Tumor", LEFT))
    Path("drawn.csv").write_text("image,reference,roi\na.tif,,a.geojson\nb.tif,a,\n")
    run_analysis("zones")
    run_analysis("registration", sections, flag="the sections differ")
    assert "the sections differ" in run_analysis("areas", "drawn.csv").failed["b"]
    assert "the sections differ" in run_analysis("areas", "b.tif", roi="result:zones").failed["b"]
    save_corrections("out", "b", ReviewDecision(word="accept", analysis="registration"))
    assert not run_analysis("areas", "b.tif", roi="result:zones").failed
    save_corrections("out", "b", ReviewDecision(word="reject", analysis="registration"))
    regions = wsi.open_results("out").regions.query("slide == 'b'")
    assert regions["needs_review"].str.contains("registration of b, which was rejected").all()
    assert "rejected" in run_analysis("areas", "b.tif", roi="result:zones").failed["b"]


def test_replaced_reference_needs_a_new_registration(sections):
    run_analysis("registration", sections)
    write_slide("a.tif", seed=5)
    run_analysis("zones")
    assert "has changed since" in run_analysis("areas", "b.tif", **TUMOR).failed["b"]


def test_study_in_an_object_store(sections, bucket):
    for name in "a.tif", "b.tif", sections:
        bucket.put_file(name, f"lab/{name}")
    out = "s3://lab/out"
    run_analysis("registration", f"s3://lab/{sections}", out)
    wsi.map_tiles(is_left, "s3://lab/a.tif", out, mpp=4, no_report=True)
    options = {"mpp": 4, "size": 40, "name": "tiles", "no_report": True, "margin_um": 200}
    wsi.map_tiles(lambda tile: 1, "s3://lab/b.tif", out, roi="result:is_left", **options)
    results = wsi.measure_distances(out, "tiles", "is_left", no_report=True)
    assert get_areas(results, "b")["is_left"] == LEFT_MM2
    rows = results["b"].table("distances_tiles_to_is_left").query("x > 900")
    assert rows["distance_um"].tolist() == (rows["x"] - 900).tolist() != []
    assert not bucket.find("lab/out/.wsi/parts")


def test_shard_reads_only_its_slides_and_their_references(sections, monkeypatch):
    write_slide("c.tif", 2)
    Path(sections).write_text("image,reference\na.tif,\nb.tif,a\nc.tif,\n")
    run_analysis("registration", sections)
    run_analysis("zones", ["a.tif", "c.tif"])
    run_analysis("areas", sections, shard="0/3", **TUMOR)
    read_names, read_content = [], Store.read_content
    monkeypatch.setattr(
        Store,
        "read_content",
        lambda *arguments: read_names.append(arguments[1:]) or read_content(*arguments),
    )
    assert not run_analysis("areas", sections, shard="1/3", **TUMOR).failed
    assert not [name for collection, name in read_names if name == "c.zones"]
    results = run_analysis("areas", sections, shard="2/3", **TUMOR)
    assert results.regions["tissue_mm2"].tolist() == [LEFT_MM2] * 3
