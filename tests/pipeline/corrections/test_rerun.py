"""Manual edits of regions, cores and vessels, and the reruns that apply them."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import save_corrections, write_regions
from tests.tma.small_tma import grade_small_tma
from wsi.analyses.mvd.edits import VesselEditor
from wsi.io.edits import CompartmentDrawing, CoreEdit, Drawing, VesselEdit
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.pipeline.microarray import apply_core_edits
from wsi.study.corrections.log import Undo

LEFT, STRIP = shapely.box(0, 0, 900, 1500), shapely.box(300, 0, 500, 1500)


def create_drawing(shape, label=None):
    return Drawing(label=label, points=shapely.get_coordinates(shape).tolist())


@pytest.fixture(scope="module")
def ihc_slide(tmp_path_factory):
    """An IHC slide with a quarter of the default area, because each test reruns it."""
    path = tmp_path_factory.mktemp("edits") / "ihc.tif"
    canvas.save_slide(path, generate_vessel_phantom(500, (1500, 1800)).rgb, quality=75)
    return path


@pytest.fixture(scope="module")
def measured_directory(ihc_slide, client):
    manifest = pd.DataFrame({"slide": [ihc_slide], "patient": "P1"})
    wsi.measure_mvd(manifest, ihc_slide.with_name("out"), client=client)
    return ihc_slide.parent


@pytest.fixture
def output_directory(measured_directory, working_directory):
    """The results in a writable copy of `measured_directory`."""
    shutil.copytree(measured_directory, working_directory, dirs_exist_ok=True)
    # This registers the copy of the slide, and reuses its result.
    wsi.measure_mvd(pd.DataFrame({"slide": ["ihc.tif"], "patient": "P1"}), "out")
    return working_directory / "out"


def get_summary_row(results):
    return results.summary.iloc[0]


def test_drawn_regions_match_equivalent_region_file(output_directory):
    before = get_summary_row(wsi.open_results(output_directory))
    region, exclusion = save_corrections(
        output_directory, "ihc", create_drawing(LEFT, "Tumor"), create_drawing(STRIP)
    )
    stale_results = wsi.open_results(output_directory)
    assert "wait to be measured" in get_summary_row(stale_results)["needs_review"]
    assert stale_results.patients["mvd_per_mm2"].isna().all()
    assert len(stale_results["ihc"].table("vessels"))

    results = wsi.review(output_directory)
    roi = write_regions(Path("roi.geojson"), ("Tumor", LEFT), ("Ignore*", STRIP))
    expected = wsi.measure_mvd("ihc.tif", "oracle", roi=roi, no_report=True)
    measures = ["tissue_mm2", "n_vessels", "mvd_per_mm2", "area_fraction"]
    pd.testing.assert_frame_equal(results.regions[measures], expected.regions[measures])
    assert results.patients["mvd_per_mm2"][0] == pytest.approx(
        get_summary_row(expected)["mvd_per_mm2"]
    )
    assert get_summary_row(results)["corrections"] == "region Tumor drawn; exclusion drawn"
    methods = (output_directory / "report.html").read_text()
    assert "regions of the class Tumor (1 slide)" in methods
    assert "drew 1 region and drew 1 exclusion" in methods

    save_corrections(output_directory, None, Undo(of=region))
    results = wsi.measure_mvd("ihc.tif", output_directory)
    vessels = results["ihc"].table("vessels")
    assert results.regions.empty and not vessels["x"].between(300, 500).any()
    assert (
        vessels["x"].max() > 900 and get_summary_row(results)["tissue_mm2"] < before["tissue_mm2"]
    )
    save_corrections(output_directory, None, Undo(of=exclusion))
    pd.testing.assert_series_equal(get_summary_row(wsi.review(output_directory)), before)


def test_region_of_unselected_class_is_inapplicable(ihc_slide, working_directory):
    roi = write_regions(working_directory / "roi.geojson", ("Tumor", STRIP))
    before = get_summary_row(
        wsi.measure_mvd(ihc_slide, "out", roi=roi, roi_class="Tumor", no_report=True)
    )
    save_corrections(
        "out",
        "ihc",
        create_drawing(LEFT, "Stroma"),
        create_drawing(shapely.box(1000, 0, 1200, 1500), "tumor"),
    )
    results = wsi.review("out")
    assert results.corrections["state"].tolist() == ["inapplicable", "applied"]
    assert get_summary_row(results)["tissue_mm2"] == pytest.approx(
        2 * before["tissue_mm2"], rel=0.1
    )


def test_vessel_edits_update_measures_and_preserve_model_count(output_directory, request):
    before = wsi.open_results(output_directory)
    vessels = before["ihc"].table("vessels").query("kind == 'microvessel'")
    map_sum = float(before["ihc"].map("mvd")["mvd_per_mm2"].sum())
    interior_points = shapely.get_coordinates(
        shapely.point_on_surface(vessels["geometry"])
    ).tolist()
    background_point = next(
        (x, 750)
        for x in range(750, 1250, 10)
        if not shapely.dwithin(vessels["geometry"], shapely.Point(x, 750), 20).any()
    )
    save_corrections(
        output_directory,
        "ihc",
        *(VesselEdit(add=False, at=point) for point in interior_points[::5][:12]),
        VesselEdit(add=True, at=background_point),
        VesselEdit(add=True, at=interior_points[21]),
        VesselEdit(add=False, at=(1, 1)),
    )
    expected_error = "wait to be measured" if find_spec("torch") else 'the "train" extra'
    with pytest.raises(wsi.UsageError, match=expected_error):
        wsi.train("vessels", output_directory, "custom.model")
    results = wsi.review(output_directory)
    new_row, old_row = get_summary_row(results), get_summary_row(before)
    assert (new_row["n_vessels"], new_row["model_n_vessels"]) == (
        old_row["n_vessels"] - 11,
        old_row["n_vessels"],
    )
    assert new_row["model_mvd_per_mm2"] == old_row["mvd_per_mm2"] > new_row["mvd_per_mm2"]
    assert results.patients["n_vessels"][0] == new_row["n_vessels"]
    assert new_row["corrections"] == "vessel removed (12); vessel added"
    assert results.corrections["reason"].dropna().tolist() == [
        *("the model finds this vessel itself", "no microvessel is found there")
    ]
    edited_vessels = results["ihc"].table("vessels").query("reviewed")
    assert edited_vessels["kind"].value_counts().to_dict() == {"removed": 12, "microvessel": 1}
    assert float(results["ihc"].map("mvd")["mvd_per_mm2"].sum()) < map_sum
    tiled = wsi.measure_mvd(
        "ihc.tif", output_directory, tile=600, overwrite=True, min_vessel_um2=10.5
    )
    assert get_summary_row(tiled)["corrections"] == new_row["corrections"]

    request.getfixturevalue("short_calibration")
    card = wsi.train("vessels", output_directory, "custom.model", steps=2).card
    assert "marked vessels" in card.training_data and card.scores["held_out"]["fields"]


def test_vessel_added_inside_another_is_counted_once():
    edits = {"a": VesselEdit(add=True, at=(15, 5), besides=(5, 5))}
    for outlines, count in ([(0, 0, 20, 10)], 2), ([(0, 0, 9, 10), (11, 0, 20, 10)], 2):
        shapes = [shapely.box(*box).wkb for box in outlines]
        band = pd.DataFrame({"geometry": shapes, "kind": "microvessel"})
        editor = VesselEditor(edits, 0.5)
        tables = [editor.mark_removed(band), editor.create_added_rows()]
        assert len(pd.concat(tables)) == count


def test_failed_rerun_reports_cause_and_preserves_result(cli_runner, output_directory):
    (full_exclusion,) = save_corrections(
        output_directory, "ihc", create_drawing(shapely.box(-9, -9, 4000, 4000))
    )
    results = wsi.review(output_directory)
    assert "which failed" in get_summary_row(results)["needs_review"]
    assert "exclusions cover all its tissue" in get_summary_row(results)["needs_review"]
    assert get_summary_row(results)["status"] == "done"
    save_corrections(output_directory, None, Undo(of=full_exclusion))
    assert pd.isna(get_summary_row(wsi.review(output_directory))["needs_review"])

    save_corrections(output_directory, "ihc", create_drawing(STRIP))
    Path("ihc.tif").rename("moved.tif")
    run = cli_runner("review", output_directory)
    assert run.returncode == 1 and "ihc cannot be measured again" in run.stderr
    assert wsi.open_results(output_directory).corrections["state"].tolist() == ["undone", "waiting"]


def test_correction_of_user_function_requires_explicit_rerun(he_slide, working_directory):
    def compute_mean(tile):
        return tile.rgb.mean()

    before = get_summary_row(wsi.map_tiles(compute_mean, he_slide, "out", size=256))
    save_corrections("out", "he", create_drawing(shapely.box(0, 0, 700, 1300)))
    assert wsi.review("out").corrections["state"].tolist() == ["waiting"]
    after = get_summary_row(wsi.map_tiles(compute_mean, he_slide, "out", size=256))
    assert after["tissue_mm2"] < 0.7 * before["tissue_mm2"] and after["reviewed"]


def test_duplicate_slide_is_detected_after_correction(output_directory):
    shutil.copy("ihc.tif", "copy.tif")
    wsi.measure_mvd(
        pd.DataFrame({"slide": ["ihc.tif", "copy.tif"], "patient": "P1"}), output_directory
    )
    save_corrections(output_directory, "ihc", create_drawing(STRIP))
    results = wsi.review(output_directory)
    assert results.summary.set_index("slide")["duplicate_of"]["copy"] == "ihc"
    assert results.patients["n_vessels"][0] == results.summary["n_vessels"][1]


def test_core_edits_move_rename_and_add_cores():
    grid = pd.DataFrame({"core": ["A1", "A2", "A3"], "row": 1, "col": [1, 2, 3], "y": 100.0})
    grid = grid.assign(x=[100.0, 300, 500], diameter_px=100.0, missing=[False, True, False])
    grid = grid.assign(detached=False, coverage=1.0, needs_review=[None, None, "between two"])

    def create_edit(old_center, name, center):
        return CoreEdit(was_at=old_center, name=name, at=center, diameter_px=90)

    cores, unapplied = apply_core_edits(
        grid,
        {
            "swapped": create_edit((500, 100), "A1", (510, 100)),
            "restored": create_edit(None, "A2", (300, 220)),
            "added": create_edit(None, "B1", (100, 400)),
            "unmatched": create_edit((900, 900), "C1", (900, 900)),
            "duplicate": create_edit(None, "A1", (900, 500)),
        },
    )
    assert cores[["core", "row", "col", "x", "y"]].to_numpy().tolist() == [
        *(["A1", 1, 1, 510, 100], ["A2", 1, 2, 300, 220], ["A3", 1, 3, 100, 100]),
        ["B1", 2, 1, 100, 400],
    ]
    assert not cores["missing"].any() and cores["needs_review"].isna().all()
    assert list(unapplied) == ["unmatched", "duplicate"]


def test_exclusion_removes_windows_only_from_overlapping_core(working_directory):
    tma = grade_small_tma()
    before = wsi.open_results(tma)
    core = before.records[0].cores["A1"]
    save_corrections(tma, "tma", create_drawing(shapely.box(0, 0, core["x"], core["y"] + 300)))
    after = wsi.review(tma).grades
    assert after["reviewed"].tolist() == [True, *[False] * 5]
    assert after["n_windows"][0] < 0.7 * before.grades["n_windows"][0]
    assert after["n_windows"][1:].equals(before.grades["n_windows"][1:])


def test_compartment_drawing_is_stored_without_restricting_other_analyses(output_directory):
    drawing = CompartmentDrawing(label="Stroma", points=shapely.get_coordinates(LEFT).tolist())
    (correction_id,) = save_corrections(output_directory, "ihc", drawing)
    results = wsi.open_results(output_directory)
    log, slide_record = results.study.correction_log, results["ihc"].slide_record
    assert log.get_active_edits(slide_record, ["compartment"]) == {correction_id: drawing}
    assert not results.review.stale_records
    assert results.review.correction_rows[0]["correction"] == "compartment Stroma drawn"
