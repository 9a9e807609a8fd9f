"""Results, maps, tables and dicts as regions."""

from pathlib import Path

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.analyses.embeddings.mean_encoder import write_encoder
from tests.helpers import list_corners, save_corrections, write_regions
from tests.pipeline.sources.analyses import (
    LEFT_MM2,
    TUMOR,
    get_areas,
    is_left,
    run_analysis,
    write_slide,
)
from wsi.errors import SlideError, UsageError
from wsi.io.edits import CompartmentDrawing, Drawing
from wsi.results.analyzed_area import compute_analyzed_area
from wsi.study.corrections.log import ReviewDecision


def get_record(results, analysis="areas"):
    return next(record for record in results.records if record.analysis == analysis)


def test_result_is_reused_until_its_source_is_redone():
    run_analysis("zones")
    results = run_analysis("areas", **TUMOR)
    assert get_areas(results) == {"Tumor": LEFT_MM2}
    assert get_record(run_analysis("areas", **TUMOR)).finished == get_record(results).finished
    results = run_analysis("zones", border_x=500, overwrite=True)
    assert results.summary.loc[0, "areas_status"] == "waiting"
    assert "zones.parquet changed" in results.summary.loc[0, "warnings"]
    assert results.regions.empty
    assert get_areas(run_analysis("areas", **TUMOR)) == {"Tumor": pytest.approx(0.24, rel=0.03)}


def test_review_measures_a_corrected_source_and_then_its_dependents():
    run_analysis("zones")
    run_analysis("areas", **TUMOR)
    drawing = CompartmentDrawing(label="Tumor", points=list_corners(800, 200, 1100, 1000))
    save_corrections("out", "a", drawing)
    stale_results = wsi.open_results("out")
    assert "zones of a, which waits" in stale_results.regions.loc[0, "needs_review"]
    results = wsi.review("out")
    assert get_areas(results) == {"Tumor": pytest.approx(0.72, rel=0.02)}
    assert not results.review.stale_records
    assert results.regions["needs_review"].isna().all()


def test_flag_of_a_source_is_inherited_until_it_is_accepted():
    Path("cohort.csv").write_text("image,patient\na.tif,P1\n")
    run_analysis("zones", "cohort.csv", flag="unlike the training slides")
    results = run_analysis("areas", "cohort.csv", no_report=False, **TUMOR)
    reason = "it uses the result zones of a, which needs review"
    assert reason in results.regions.loc[0, "needs_review"]
    assert reason in Path("out/a/areas.html").read_text("utf-8")
    assert results.patients[["n_slides", "n_needs_review"]].to_numpy().tolist() == [[0, 1]]
    with pytest.raises(SlideError, match=reason):
        wsi.TileDataset("a.tif", results="out", **TUMOR)

    save_corrections("out", "a", ReviewDecision(word="accept", analysis="zones"))
    accepted_results = wsi.review("out")
    assert accepted_results.patients.loc[0, "tissue_mm2"] == LEFT_MM2
    assert get_record(accepted_results).finished == get_record(results).finished
    assert reason not in Path("out/a/areas.html").read_text("utf-8")

    save_corrections("out", "a", ReviewDecision(word="reject", analysis="zones"))
    assert "which was rejected" in wsi.open_results("out").regions.loc[0, "needs_review"]


def test_partly_rejected_source_flags_a_dependent_until_that_is_accepted():
    run_analysis("zones")
    wsi.map_tiles(is_left, "a.tif", "out", mpp=4, roi="result:zones", no_report=True)
    run_analysis("areas", roi="result:is_left")
    save_corrections("out", "a", ReviewDecision(word="reject", analysis="is_left", region="Stroma"))
    assert "rejected in part" in get_record(wsi.open_results("out")).rows[0]["needs_review"]
    save_corrections("out", "a", ReviewDecision(word="accept", analysis="areas"))
    assert not get_record(wsi.open_results("out")).rows[0]["needs_review"]


def test_drawn_region_overrides_the_source():
    run_analysis("zones")
    run_analysis("areas", **TUMOR)
    save_corrections("out", "a", Drawing(label="Stroma", points=list_corners(500, 0, 900, 1200)))
    results = wsi.review("out")
    assert get_areas(results) == {"Tumor": pytest.approx(0.24, rel=0.03)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"roi": "result:zone"}, "has a result named 'zone'"),
        ({"roi": "result:zones", "roi_class": "Tumour"}, "no class 'Tumour', but it has 'Tumor'"),
        ({"roi": "reference:zones"}, "no registered reference"),
        ({"roi": {"other": "result:zones"}}, "no item for 'a'"),
    ],
)
def test_unusable_source_fails_the_dry_run_and_the_run(options, message):
    run_analysis("zones")
    assert message in run_analysis("areas", dry_run=True, **options).loc[0, "problems"]
    assert message in run_analysis("areas", **options).failed["a"]


@pytest.mark.parametrize("name", ["segment_nuclei", "measure_mvd", "grade", "measure_features"])
def test_slide_without_the_class_is_done_with_no_tissue(name, ihc_slide):
    manifest = pd.DataFrame({"image": [ihc_slide], "patient": ["P1"]})
    run_analysis("zones", manifest, border_x=0)
    results = getattr(wsi, name)(manifest, "out", margin_um=500, **TUMOR)
    assert not results.failed
    assert "it has no Tumor" in results.summary.loc[0, "warnings"]
    assert results.patients[["region", "n_slides", "n_slides_failed"]].to_numpy().tolist() == [
        ["Tumor", 0, 0]
    ]


def test_failed_source_fails_its_dependents():
    run_analysis("zones")
    run_analysis("areas", **TUMOR)
    run_analysis("zones", roi="missing.geojson")
    assert "zones of a has failed" in run_analysis("areas", **TUMOR).failed["a"]


def test_cycle_is_an_error():
    run_analysis("zones")
    wsi.map_tiles(is_left, "a.tif", "out", mpp=4, roi="result:zones")
    assert "it depends on it" in run_analysis("zones", roi="result:is_left").failed["a"]


@pytest.mark.parametrize(
    ("function", "class_name"),
    [
        (is_left, "source"),
        (lambda tile: is_left(tile) * 0.8 + 0.1, "source"),
        (lambda tile: np.where(is_left(tile), 7, 3), "7"),
        (lambda tile: np.dstack([~is_left(tile), is_left(tile)]).astype(np.float32), "1"),
        (lambda tile: {"class": "Left" if is_left(tile).all() else "Right"}, "Left"),
        (
            lambda tile: pd.DataFrame(
                {"geometry": [shapely.box(0, 0, 50, 50)], "class": [str(is_left(tile).all())]}
            ),
            "True",
        ),
    ],
    ids=["mask", "probability", "integers", "channels", "tile classes", "polygons"],
)
def test_result_of_a_user_function_is_a_region(function, class_name):
    wsi.map_tiles(function, "a.tif", "out", mpp=4, size=50, name="source", no_report=True)
    results = run_analysis("areas", roi="result:source", roi_class=class_name)
    assert get_areas(results) == {class_name: LEFT_MM2}


def test_pattern_regions_of_a_grade_serve_each_core_with_its_own_flag(tma_output_directory):
    options = {"tma_map": "map.csv", "tma_orientation": "identity", "no_report": True}
    patterns = wsi.open_results("out")["tma"].table("pattern_regions")
    results = wsi.map_tiles(
        lambda tile: 1, "tma.tif", "out", name="ones", mpp=8, roi="result:grade"
    )
    assert {f"Gleason {p}" for p in patterns["pattern"] if p} <= set(results.regions["region"])
    assert results.regions["needs_review"].str.contains("grade of tma").all()
    roi_class = f"Gleason {patterns.query('core == "A1"')['pattern'].max()}"
    results = wsi.segment_nuclei(
        "tma.tif", "out", roi="result:grade", roi_class=roi_class, **options
    )
    rows = results.regions.dropna(subset="core").set_index("core")
    flagged_cores = results.grades.dropna(subset="needs_review")["core"]
    assert rows["needs_review"].notna().tolist() == rows.index.isin(flagged_cores).tolist()
    assert rows.loc["A1", "n_nuclei"] > 0

    results = wsi.measure_distances(
        "out", "nuclei", "nuclei", to_class="inflammatory", no_report=True
    )
    nuclei = results["tma"].table("distances_nuclei_to_nuclei_inflammatory").set_index("id")
    matches = nuclei.dropna(subset="nearest_id")
    assert matches["core"].tolist() == nuclei["core"][matches["nearest_id"]].tolist()
    patient = results.patients.query("patient == 'P1' and region == @roi_class").iloc[0]
    expected = nuclei.query("core == 'A1'")["distance_um"].median()
    assert patient["nuclei_to_nuclei_inflammatory_median_distance_um"] == expected


def test_map_of_other_values_is_an_error():
    wsi.map_tiles(lambda tile: tile.rgb.mean(2), "a.tif", "out", mpp=4, name="gray")
    assert "values outside 0 to 1" in run_analysis("areas", roi="result:gray").failed["a"]


def test_dict_takes_each_kind_of_region():
    left = shapely.box(0, 0, 800, 1200)
    for index, name in enumerate("bcd", 1):
        write_slide(f"{name}.tif", index)
    geopandas.GeoDataFrame({"class": ["Tumor"]}, geometry=[left]).to_parquet("c.parquet")
    run_analysis("zones")
    roi = {
        "a": "result:zones",
        "b.tif": geopandas.GeoDataFrame({"class_name": ["Tumor"]}, geometry=[left]),
        "./c.tif": "c.parquet",
        "D": write_regions(Path("d.geojson"), ("Tumor", left)),
    }
    results = run_analysis("areas", "*.tif", roi=roi, roi_class="Tumor")
    assert results.regions["tissue_mm2"].tolist() == [LEFT_MM2] * 4


def test_map_tiles_and_dataset_select_the_same_tiles():
    results = run_analysis("zones")
    options = {"size": 50, "mpp": 4, "min_tissue": 0.5, "margin_um": 200, **TUMOR}
    tiles = wsi.TileDataset("a.tif", results=results, label="region", **options).table()
    results = wsi.map_tiles(lambda tile: 1, "a.tif", "out", name="ones", **options)
    columns = ["tile_x", "tile_y", "region"]
    assert (
        tiles[columns].to_numpy().tolist()
        == results["a"].table("ones")[columns].to_numpy().tolist()
    )
    assert tiles["region"].value_counts().to_dict() == {"Tumor centre": 8, "Tumor margin": 8}
    area = compute_analyzed_area(results, results["a"], "ones")
    assert area.bounds[2] == pytest.approx(1000, abs=4)
    with pytest.raises(UsageError, match="results=OUT"):
        wsi.TileDataset("a.tif", **TUMOR)


def test_embed_takes_a_result_that_may_lack_the_class():
    write_encoder("mean.onnx")
    options = {"encoder": "mean.onnx", "tile_size": 100, "tile_mpp": 2, "min_tissue": 0.5, **TUMOR}
    for border_x, tile_count in (800, 12), (0, 0):
        run_analysis("zones", border_x=border_x, overwrite=True)
        tiles = wsi.embed("a.tif", "out", **options)["a"].table("embeddings")
        assert tiles["region"].tolist() == ["Tumor"] * tile_count


def test_job_file_and_manifest_name_a_result():
    run_analysis("zones")
    Path("cohort.csv").write_text("image,roi\na.tif,result:zones\n")
    assert get_areas(run_analysis("areas", "cohort.csv")).keys() == {"Stroma", "Tumor"}
    for roi in '"result:zones"', '{a = "result:zones"}':
        job = f'command = "areas"\ninputs = "a.tif"\nout = "out"\nroi = {roi}'
        Path("job.toml").write_text(job)
        assert get_areas(wsi.run("job.toml"))["Tumor"] == LEFT_MM2
