"""The slide registry and the cohort tables after slides, manifests and analyses change."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import shapely
import tifffile

import wsi
from tests.helpers import write_regions, write_small_slide
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.slides import fingerprint

pytestmark = pytest.mark.usefixtures("working_directory")


def write_manifest(text, path="study/cohort.csv"):
    Path(path).write_text(text)
    return path


def skip_tile(tile):
    return None


@pytest.fixture
def initial_results(working_directory):
    for seed, name in enumerate("ab"):
        write_small_slide(f"study/{name}.tif", seed)
    return wsi.segment_nuclei(
        write_manifest("image,patient,arm\na.tif,P1,x\nb.tif,P1,x"), "study/out"
    )


@pytest.mark.parametrize("relocate", [os.rename, shutil.copytree])
@pytest.mark.parametrize("is_output_external", [False, True])
def test_moved_or_copied_study_is_not_duplicated_or_recomputed(
    initial_results, relocate, is_output_external
):
    if is_output_external:
        os.rename("study/out", "out")
    relocate("study", "moved")
    rerun = wsi.segment_nuclei("moved/cohort.csv", "out" if is_output_external else "moved/out")
    pd.testing.assert_frame_equal(rerun.patients, initial_results.patients)
    assert [r.finished for r in rerun.records] == [r.finished for r in initial_results.records]
    assert rerun["a"].slide.url.endswith("moved/a.tif")


def test_rescanned_slide_in_copied_study_keeps_its_name(initial_results):
    shutil.copytree("study", "copy")
    write_small_slide("copy/a.tif", 5)
    rerun = wsi.segment_nuclei("copy/cohort.csv", "copy/out").summary
    assert rerun["slide"].tolist() == ["a", "b"]
    assert (rerun["n_nuclei"] == initial_results.summary["n_nuclei"]).tolist() == [False, True]


def test_renamed_file_keeps_its_results(initial_results):
    os.rename("study/a.tif", "study/new.tif")
    rerun = wsi.segment_nuclei("study", "study/out")
    assert rerun["new"].records == initial_results["a"].records
    assert len(rerun.summary) == 2


def test_slide_without_modification_time_is_not_matched_by_samples(monkeypatch):
    monkeypatch.setattr(fingerprint, "has_validator", lambda _: False)
    monkeypatch.setattr(fingerprint, "_compute_samples_digest", lambda _: "equal")
    monkeypatch.setattr(fingerprint, "_SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 16)
    wsi.segment_nuclei(write_small_slide("a.tif"), "out", no_report=True)
    os.remove("a.tif")
    results = wsi.segment_nuclei(write_small_slide("b.tif", 1), "out", no_report=True)
    assert results.summary["slide"].tolist() == ["a", "b"]


def test_duplicate_slide_is_listed_but_not_pooled(initial_results):
    shutil.copy("study/a.tif", "study/c.tif")
    rerun = wsi.segment_nuclei(
        write_manifest("image,patient,arm\na.tif,P1,x\nb.tif,P1,x\nc.tif,P1,x"), "study/out"
    )
    assert rerun.summary["duplicate_of"].tolist() == [None, None, "a"]
    pd.testing.assert_frame_equal(rerun.patients, initial_results.patients)


def test_large_file_edited_between_samples_is_recomputed(initial_results, monkeypatch):
    monkeypatch.setattr(fingerprint, "_SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 16)
    Path("study/a.tif").write_bytes((content := Path("study/a.tif").read_bytes()) + bytes(400))
    before = wsi.segment_nuclei("study/a.tif", "study/out")["a"].records[0].finished
    Path("study/a.tif").write_bytes(content + b"edit" + bytes(396))
    assert wsi.segment_nuclei("study/a.tif", "study/out")["a"].records[0].finished > before


def test_manifest_replaces_its_previous_rows_for_all_analyses(initial_results):
    wsi.segment_nuclei(write_manifest("image,site\na.tif,north", "study/sites.csv"), "study/out")
    write_manifest("image,patient,sex\na.tif,P2,f\ntypo.tif,,")
    results = wsi.map_tiles(skip_tile, "study/cohort.csv", "study/out")
    assert results.summary["slide"].tolist() == ["a", "typo"]
    assert "arm" not in results.summary
    patient = results.patients[["patient", "sex", "site", "n_nuclei"]].to_numpy().tolist()
    assert patient == [["P2", "f", "north", initial_results.summary["n_nuclei"][0]]]

    rerun = wsi.segment_nuclei(write_manifest("image,patient\na.tif,\nb.tif,P1"), "study/out")
    assert rerun.summary["patient"].tolist() == [None, "P1"]
    assert rerun["b"].records == initial_results["b"].records


def test_manifest_mpp_applies_to_all_analyses(initial_results):
    write_manifest("image,mpp\na.tif,0.4\nb.tif,")
    summary = wsi.map_tiles(skip_tile, "study/cohort.csv", "study/out").summary
    assert summary["nuclei_status"].tolist() == ["waiting", "done"]
    summary = wsi.segment_nuclei("study/a.tif", "study/out").summary
    assert summary[["status", "mpp"]].to_numpy().tolist() == [["done", 0.4], ["done", 0.5]]


def test_next_run_unregisters_mistyped_path(initial_results):
    assert list(wsi.segment_nuclei("study/typo.tif", "study/out").failed) == ["typo"]
    rerun = wsi.segment_nuclei("study/a.tif", "study/out")
    pd.testing.assert_frame_equal(rerun.summary, initial_results.summary)


def test_unstarted_slide_is_reported_as_waiting(initial_results):
    results = wsi.segment_nuclei("study/cohort.csv", "sharded", shard="0/2")
    assert results.patients[["n_slides", "n_slides_failed"]].to_numpy().tolist() == [[1, 1]]
    assert wsi.status("sharded").slides["status"].tolist() == ["done", "waiting"]


def test_shard_fingerprints_slide_of_other_shard_before_updating_it(initial_results):
    write_small_slide("study/b.tif", 7)
    write_manifest("image,patient\na.tif,P1\nb.tif,P2")
    results = wsi.segment_nuclei("study/cohort.csv", "study/out", shard="0/2")
    assert results.summary["status"].tolist() == ["done", "waiting"]


def test_patient_row_contains_only_constant_metadata(initial_results):
    write_manifest("image,patient,group,os_months,block\na.tif,P1,A,14,1\nb.tif,P1,A,,2")
    patients = wsi.segment_nuclei("study/cohort.csv", "study/out").patients
    assert patients[["group", "os_months"]].to_numpy().tolist() == [["A", "14"]]
    assert "block" not in patients


def test_region_classes_are_pooled_and_plotted_case_insensitively():
    for seed, (name, label) in enumerate({"a": "Tumor", "b": "tumor", "c": "Tumor"}.items()):
        write_small_slide(f"{name}.tif", seed)
        write_regions(Path(f"{name}.geojson"), (label, shapely.box(0, 0, 200, 300)))
    cohort = write_manifest(
        "image,patient,arm,day\na.tif,P1,x,1\nb.tif,P1,x,2\nc.tif,P2,x,2", "all.csv"
    )
    results = wsi.segment_nuclei(cohort, "out", roi=".", roi_class="Tumor", group="day")
    assert results.patients[["patient", "region", "n_slides"]].to_numpy().tolist() == [
        ["P1", "Tumor", 2],
        ["P2", "Tumor", 1],
    ]
    assert "n = 2" in Path("out/nuclei_per_mm2-by-day.svg").read_text()


def test_tma_map_metadata_and_failures_propagate_to_patients():
    core = generate_prostate_phantom("4", (500, 500), 0, round_core=True)
    canvas.save_slide("array.tif", assemble_tma([[core] * 2] * 2, 620))
    Path("map.csv").write_text(
        "core,patient,stage,zone\nA1,P1,T2,x\nA2,P1,T2,y\nB1,P2,T3,x\nB2,P2,T3,x"
    )
    options = {"tma_map": "map.csv", "tma_orientation": "identity", "no_report": True}
    results = wsi.grade("array.tif", "out", **options)
    assert results.patients[["stage", "zone"]].fillna("").to_numpy().tolist() == [
        ["T2", ""],
        ["T3", "x"],
    ]
    assert results.grades["stage"].tolist() == ["T2", "T2", "T3", "T3"]
    failed = wsi.grade("gone.tif", "other", **options).patients
    assert failed[["patient", "n_slides_failed"]].to_numpy().tolist() == [["P1", 1], ["P2", 1]]


def test_each_density_has_tissue_area_of_its_analysis():
    wsi.segment_nuclei(write_small_slide("a.tif"), "out", roi=shapely.box(0, 0, 150, 300))
    row = wsi.map_tiles(skip_tile, "a.tif", "out").summary.iloc[0]
    assert row["n_nuclei"] / row["tissue_mm2"] == pytest.approx(row["nuclei_per_mm2"])
    assert row["skip_tile_tissue_mm2"] == pytest.approx(2 * row["tissue_mm2"], rel=0.05)
    row = wsi.grade("a.tif", "out").summary.iloc[0]
    assert pd.isna(row["tissue_mm2"])
    assert row["n_nuclei"] / row["nuclei_tissue_mm2"] == pytest.approx(row["nuclei_per_mm2"])


def test_conflicting_columns_are_prefixed_with_function_name():
    write_small_slide("a.tif")
    for name, value in ("f", 1), ("g", 2):
        measures = {"area": value, "n_nuclei": value, "status": value, f"only_{name}": value}
        results = wsi.map_tiles(
            skip_tile, "a.tif", "out", name=name, reduce=lambda _, m=measures: m
        )
    row = results.summary.iloc[0]
    expected = {"f_area": 1, "g_area": 2, "f_n_nuclei": 1, "g_g_status": 2, "only_g": 2}
    assert row[list(expected)].to_dict() == expected
    assert row[["status", "f_status"]].tolist() == ["done", "done"]
    assert "area" not in row


def test_scenes_replace_their_file_in_slide_registry():
    def write_scenes(names):
        with tifffile.TiffWriter("scan.ome.tif", ome=True) as tiff:
            for seed, name in enumerate(names):
                sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
                tiff.write(
                    generate_prostate_phantom("3", (300, 300), seed),
                    metadata={"Name": name, **sizes},
                )

    write_scenes(["left"])
    single_scene_count = wsi.segment_nuclei("scan.ome.tif", "out").summary["n_nuclei"][0]
    write_scenes(["left", "right"])
    results = wsi.segment_nuclei(
        write_manifest("image,patient\nscan.ome.tif,P1", "cohort.csv"), "out"
    )
    assert results.summary["slide"].tolist() == ["scan-left", "scan-right"]
    assert results.summary["n_nuclei"][0] == single_scene_count
    assert results.patients["n_slides"].tolist() == [2]
    assert results["scan-right"].slide.scene == "right"
