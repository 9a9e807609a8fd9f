"""`wsi distances`, against GEOS applied to every pair."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely
from distributed import get_task_stream

import wsi
from tests.helpers import list_corners, request_all_layers, save_corrections, write_regions
from tests.imaging.test_nearest_shapes import compute_signed_distances
from tests.pipeline.sources.analyses import SHIFT_PX, TISSUE, run_analysis, write_slide
from tests.viewer.browser_session import run_viewer_in_thread
from wsi.analyses.distances import job, targets
from wsi.errors import UsageError
from wsi.io import parquet
from wsi.io.edits import CompartmentDrawing, VesselEdit
from wsi.study.corrections.log import ReviewDecision

TO_TUMOR = "distances_cells_to_zones_tumor"


def cells(tile):
    rng = np.random.default_rng([*tile.origin, int(tile.rgb.sum())])
    x, y = rng.uniform(0, 100, (2, 40))
    return pd.DataFrame({"x": x, "y": y, "class": rng.choice(["T", "B"], 40)})


def disks(tile):
    """Return a label image with one disk, for every other tile."""
    rows, columns = np.indices(tile.rgb.shape[:2])
    radius = 20 * (sum(tile.origin) // 100 % 2)
    return (np.hypot(rows - 50, columns - 40) < radius).astype(np.int32)


def detect_objects(function, inputs="a.tif", **options):
    options |= {"instances": True, "overlap": 0} if function is disks else {}
    return wsi.map_tiles(function, inputs, "out", mpp=4, size=100, no_report=True, **options)


def compute_expected(objects, shapes):
    return compute_signed_distances(objects[["x", "y"]].to_numpy(), np.asarray(shapes, object))


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(parquet, "_GROUP_BYTES", 1)
    monkeypatch.setattr(job, "_BLOCK_ROWS", 100)
    monkeypatch.setattr(targets, "_BLOCK_ROWS", 30)


def test_distances_to_objects_are_exact_and_have_histograms(small_blocks):
    detect_objects(cells)
    detect_objects(disks)
    results = wsi.measure_distances("out", "cells", "disks", bin_um=25)
    rows, shapes = results["a"].table("distances_cells_to_disks"), results["a"].table("disks")
    expected = compute_expected(results["a"].table("cells"), shapes["geometry"])
    np.testing.assert_allclose(rows["distance_um"], expected.min(1), atol=1e-9)
    assert rows["nearest_id"].tolist() == shapes["id"][expected.argmin(1)].tolist()
    summary, t_distances = results.summary.iloc[0], rows.query("class_name == 'T'")["distance_um"]
    assert summary["cells_to_disks_fraction_inside"] == (expected.min(1) < 0).mean() > 0
    assert summary["cells_to_disks_T_median_distance_um"] == t_distances.median()
    histogram = results["a"].table("cells_to_disks_histogram").query("class_name == 'T'")
    assert histogram.set_index("lower_um")["count"].to_dict() == (
        (t_distances // 25 * 25).value_counts().to_dict()
    )
    assert "Distance to disks" in Path("out/a/distances_cells_to_disks.html").read_text("utf-8")
    assert "sketch" not in Path("out/summary.csv").read_text("utf-8")


def test_blocks_are_measured_by_separate_tasks(small_blocks, client):
    detect_objects(cells)
    with get_task_stream(client) as stream:
        wsi.measure_distances("out", "cells", "cells", client=client, no_report=True)
    assert sum(task["key"].startswith("reduce_step") for task in stream.data) > 10
    assert not list(Path("out/.wsi/parts").rglob("rows-*"))


def test_object_is_not_its_own_target(small_blocks):
    objects = detect_objects(cells)["a"].table("cells")
    results = wsi.measure_distances("out", "cells", "cells", to_class="b", no_report=True)
    expected = compute_expected(objects, shapely.points(objects[["x", "y"]]))
    np.fill_diagonal(expected, np.inf)
    expected[:, objects["class"] != "B"] = np.inf
    rows = results["a"].table("distances_cells_to_cells_b")
    np.testing.assert_allclose(rows["distance_um"], expected.min(1), atol=1e-9)
    assert (rows["nearest_id"] == expected.argmin(1) + 1).all()


def test_pairs_coexist_and_follow_a_corrected_region():
    detect_objects(cells)
    run_analysis("zones")
    assert (
        "to_class must name" in wsi.measure_distances("out", "cells", "zones", name="x").failed["a"]
    )
    wsi.measure_distances(
        "out", "cells", "zones", to_class=["Tumor", "Stroma"], name="x", overwrite=True
    )
    wsi.measure_distances("out", "cells", "zones", to_class="Tumor")
    drawing = CompartmentDrawing(label="Tumor", points=list_corners(800, 200, 1100, 1000))
    save_corrections("out", "a", drawing)
    assert "zones of a, which waits" in wsi.open_results("out").summary.loc[0, "needs_review"]
    results = wsi.review("out")
    for name, shape in ("distances_x", TISSUE), (TO_TUMOR, shapely.box(200, 200, 1100, 1000)):
        rows = results["a"].table(name)
        np.testing.assert_allclose(rows["distance_um"], compute_expected(rows, [shape])[:, 0])
    assert results.summary["needs_review"].isna().all()


def test_patient_median_is_that_of_all_objects_by_region():
    write_slide("b.tif", 1, [shapely.box(900, 100, 1500, 500)])
    write_slide("c.tif", 2)
    Path("cohort.csv").write_text("image,patient\na.tif,P1\nb.tif,P1\nc.tif,P1\n")
    halves = [("Upper", shapely.box(0, 0, 1600, 600)), ("All", shapely.box(0, 0, 1600, 1200))]
    roi = dict.fromkeys("abc", write_regions(Path("halves.geojson"), *halves))
    detect_objects(cells, "cohort.csv", roi=roi)
    run_analysis("zones", "cohort.csv")
    for shard in "0/2", "1/2":
        wsi.measure_distances(
            "out", "cells", "zones", to_class="Tumor", shard=shard, no_report=True
        )
    save_corrections("out", "c", ReviewDecision(word="reject"))
    results = wsi.open_results("out")
    rows = pd.concat([results[slide].table(TO_TUMOR) for slide in "ab"])
    patients = results.patients.set_index("region")
    for region, query, prefix in (
        ("All", "x == x", "cells_to_zones_tumor"),
        ("Upper", "y <= 600 and class_name == 'B'", "cells_to_zones_tumor_B"),
    ):
        distances = rows.query(query)["distance_um"]
        assert patients.loc[region, f"{prefix}_count"] == len(distances)
        assert patients.loc[region, f"{prefix}_median_distance_um"] == pytest.approx(
            distances.median(), abs=0.001 * np.hypot(distances.median(), 20)
        )


@pytest.mark.parametrize(
    ("target_slide", "slide", "shift"), [("a", "b", 1), ("b", "a", -1), ("c", "b", 0)]
)
def test_targets_come_from_a_registered_section(sections, target_slide, slide, shift):
    write_slide("c.tif", 2)
    Path(sections).write_text("image,reference\na.tif,\nb.tif,a\nc.tif,a\n")
    run_analysis("registration", sections)
    detect_objects(cells, f"{slide}.tif")
    shapes = detect_objects(disks, f"{target_slide}.tif")[target_slide].table("disks")["geometry"]
    rows = wsi.measure_distances("out", "cells", "disks")[slide].table("distances_cells_to_disks")
    shapes = shapely.transform(shapes.to_numpy(), lambda xy: np.add(xy, (shift * SHIFT_PX, 0)))
    np.testing.assert_allclose(
        rows["distance_um"], compute_expected(rows, shapes).min(1), atol=1e-9
    )
    run_analysis("registration", sections, flag="the sections differ", overwrite=True)
    assert "the sections differ" in wsi.measure_distances("out", "cells", "disks").failed[slide]


def test_object_outside_the_regions_of_the_targets_has_no_distance():
    detect_objects(cells)
    detect_objects(disks, roi=shapely.box(0, 0, 800, 1200))
    results = wsi.measure_distances("out", "cells", "disks", no_report=True)
    rows = results["a"].table("distances_cells_to_disks")
    assert (rows["distance_um"].isna() == (rows["x"] > 800)).all()
    assert "have no distance" in results.summary.loc[0, "warnings"]


def test_absent_inputs_are_reported():
    detect_objects(cells)
    with pytest.raises(UsageError, match="has nuclei; its results are cells"):
        wsi.measure_distances("out")
    with pytest.raises(UsageError, match="on a registered section, vessels"):
        wsi.measure_distances("out", **{"from": "cells"})
    problems = wsi.measure_distances("out", "cells", slides="a", dry_run=True)["problems"]
    assert "nor a registered section has vessels" in problems[0]
    results = wsi.measure_distances("out", "cells", "cells", from_class="X", to_class="Y")
    assert "no class 'X'" in results.summary.loc[0, "warnings"]
    assert results.summary.loc[0, "cells_x_to_cells_y_count"] == 0


def test_nuclei_to_vessels_from_the_command_line(cli_runner, ihc_slide):
    roi = shapely.box(0, 0, 1200, 1200)
    wsi.segment_nuclei(ihc_slide, "out", roi=roi, no_report=True)
    vessels = wsi.measure_mvd(ihc_slide, "out", roi=roi, no_report=True)["ihc"].table("vessels")
    process = cli_runner("distances", "out", "--from", "nuclei", "--to", "vessels")
    assert "nuclei_to_vessels_median_distance_um" in process.stdout, process.stderr
    point = vessels["geometry"][0].point_on_surface()
    save_corrections("out", "ihc", VesselEdit(add=False, at=(point.x, point.y)))
    wsi.review("out")
    Path("job.toml").write_text('command = "distances"\nout = "out"\nfrom = "nuclei"\nto = "mvd"')
    for name in "vessels", "mvd":
        rows = wsi.run("job.toml")["ihc"].table(f"distances_nuclei_to_{name}")
        expected = compute_expected(rows, vessels["geometry"][1:]).min(1) / 2
        np.testing.assert_allclose(rows["distance_um"], expected, atol=1e-9)
    assert wsi.export("out", format="geojson")
    with run_viewer_in_thread("out") as url:
        layers = request_all_layers(url)["ihc"]["layers"]
    assert "distances_nuclei_to_vessels" in [layer["id"] for layer in layers]
