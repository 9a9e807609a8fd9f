"""Reruns preserve existing results and user files, and repair corrupt files."""

import errno
import os
import shutil
import threading
from pathlib import Path

import pandas as pd
import pytest
import shapely
from PIL import Image

import wsi
from tests.helpers import read_all_files, write_regions, write_small_slide
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.pipeline import resume
from wsi.pipeline.workload import StudyWorkload
from wsi.storage import temporary_files
from wsi.study import commit
from wsi.study.shared_exports import SharedExportDirectory

pytestmark = pytest.mark.usefixtures("working_directory")


def get_finish_times(results):
    return [record.finished for record in results.records]


def test_wrong_roi_directory_preserves_results():
    write_small_slide("a.tif")
    for directory, name in ("right", "a"), ("wrong", "z"):
        os.mkdir(directory)
        write_regions(Path(directory, f"{name}.geojson"), ("Tumor", shapely.box(0, 0, 200, 300)))
    os.mkdir("empty")
    first = wsi.segment_nuclei("a.tif", "out", roi="right")
    before = read_all_files("out/a")
    with pytest.raises(wsi.UsageError, match=r"contains no file that ends in \.geojson"):
        wsi.segment_nuclei("a.tif", "out", roi="empty")
    failed = wsi.segment_nuclei("a.tif", "out", roi="wrong")
    assert "a.geojson: no such file" in failed.failed["a"]
    assert failed.summary["n_nuclei"].isna().all()
    assert read_all_files("out/a") == before
    assert get_finish_times(wsi.segment_nuclei("a.tif", "out", roi="right")) == get_finish_times(
        first
    )


def test_results_with_previous_parameters_persist_until_replaced():
    slides = [write_small_slide("a.tif"), write_small_slide("b.tif", 1)]
    wsi.segment_nuclei(slides, "out")
    before = read_all_files("out/b")
    shard_results = wsi.segment_nuclei(slides, "out", min_area_um2=30, overwrite=True, shard="0/2")
    assert shard_results.summary["status"].tolist() == ["done", "waiting"]
    assert shard_results.summary["n_nuclei"].isna().tolist() == [False, True]
    assert read_all_files("out/b") == before


def test_delayed_run_preserves_results_of_concurrent_run(monkeypatch):
    slides = [write_small_slide("a.tif"), write_small_slide("b.tif", 1)]
    wsi.segment_nuclei(slides, "out")
    options = {"min_area_um2": 30, "overwrite": True}
    original_method, concurrent_results = resume.ResumePlanner.queue_pending_slides, []

    def plan_after_concurrent_run(self, slides_to_plan):
        monkeypatch.setattr(resume.ResumePlanner, "queue_pending_slides", original_method)
        concurrent_results.append(wsi.segment_nuclei(slides, "out", **options))
        return original_method(self, slides_to_plan)

    monkeypatch.setattr(resume.ResumePlanner, "queue_pending_slides", plan_after_concurrent_run)
    results = wsi.segment_nuclei(slides, "out", **options, shard="1/2")
    assert results.summary["status"].tolist() == ["done", "done"]
    assert get_finish_times(results) == get_finish_times(concurrent_results[0])


def test_edited_cores_file_is_used_and_preserved():
    core = generate_prostate_phantom("4", (60, 60), 0, round_core=True)
    Image.fromarray(assemble_tma([[core] * 3] * 2, 75)).save("array.png")
    wsi.dearray("array.png", "out")
    path = Path("out/array/cores.csv")
    path.write_text(edited := "".join(path.read_text().splitlines(True)[:-1]))
    runs = [wsi.dearray("array.png", "out", cores=path) for _ in range(2)]
    assert runs[0].summary["n_cores"].tolist() == [5]
    assert get_finish_times(runs[0]) == get_finish_times(runs[1])
    assert path.read_text() == edited


def test_name_conflict_preserves_user_file_and_writes_new_file():
    write_small_slide("a.tif")
    os.makedirs("out/a")
    Path("out/a/thumbnail.jpg").write_text("user content")
    wsi.segment_nuclei("a.tif", "out")
    wsi.export("out", "csv")
    user_files = {"patients.csv": "image,patient\n../a.tif,P1\n", "a/export/nuclei.csv": "x\n1\n"}
    for name, text in user_files.items():
        Path("out", name).write_text(text)
    pd.read_parquet("out/a/nuclei.parquet").head(3).to_parquet("out/a/nuclei.parquet")
    results = wsi.segment_nuclei("out/patients.csv", "out", min_area_um2=9, overwrite=True)
    for name, text in (user_files | {"a/thumbnail.jpg": "user content"}).items():
        assert Path("out", name).read_text() == text
    assert len(pd.read_parquet("out/a/nuclei.parquet")) == 3
    assert len(results["a"].table("nuclei")) == results.summary["n_nuclei"][0] > 3
    assert pd.read_csv("out/patients.new.csv")["patient"].tolist() == ["P1"]
    assert "a/thumbnail.new.jpg" in Path("out/report.html").read_text()

    os.remove("out/patients.csv")
    wsi.status("out")
    assert "P1" in Path("out/patients.csv").read_text()
    assert not Path("out/patients.new.csv").exists()


@pytest.mark.parametrize(
    ("file", "retained_fraction"),
    [
        ("a/nuclei.parquet", None),
        ("a/nuclei.parquet", 0.5),
        ("a/nuclei.html", None),
        ("a/nuclei.html", 0.5),
        ("a/thumbnail.jpg", 0.5),
        ("summary.csv", 0.5),
        (".wsi/records/a.nuclei.json", 0),
        (".wsi/slides/a.json", 0),
        (".wsi/recipes/nuclei.json", 0.5),
    ],
)
def test_rerun_repairs_corrupt_file(file, retained_fraction):
    wsi.segment_nuclei(write_small_slide("a.tif"), "out")
    before = read_all_files("out/a") | {"": Path("out/summary.csv").read_bytes()}
    path = Path("out", file)
    content = path.read_bytes()
    if retained_fraction is None:
        path.unlink()
    else:
        path.write_bytes(content[: int(len(content) * retained_fraction)])
    wsi.segment_nuclei("a.tif", "out")
    assert read_all_files("out/a") | {"": Path("out/summary.csv").read_bytes()} == before


def test_corrupt_record_fails_only_its_slide():
    wsi.segment_nuclei([write_small_slide("a.tif"), write_small_slide("b.tif", 1)], "out")
    Path("out/.wsi/records/a.nuclei.json").write_text("")
    results = wsi.open_results("out")
    assert "a.nuclei.json is damaged" in results.failed["a"]
    assert results.summary["status"].tolist() == ["failed", "done"]


def test_run_deletes_temporary_files_of_terminated_processes_only():
    wsi.segment_nuclei(write_small_slide("a.tif"), "out")
    active_name = temporary_files.generate_temporary_name()
    stale_name = active_name.replace(f"-{os.getpid()}-", "-99999999-")
    for directory in "out", "out/a", "out/.wsi/records":
        for name in active_name, stale_name:
            Path(directory, name).touch()
    wsi.segment_nuclei("a.tif", "out")
    assert [path.name for path in Path("out").rglob("*.tmp")] == [active_name] * 3


def test_forget_removes_slide_and_preserves_user_files():
    wsi.segment_nuclei([write_small_slide(f"{name}.tif", i) for i, name in enumerate("abc")], "out")
    wsi.export("out", "csv")
    Path("out/a/notes.txt").write_text("user content")
    with pytest.raises(wsi.UsageError, match="no slide is named 'z'"):
        wsi.forget("out", ["c", "z"])
    assert wsi.forget("out", ["a", "b.tif"]) == ["a", "b"]
    assert pd.read_csv("out/summary.csv")["slide"].tolist() == ["c"]
    assert os.listdir("out/a") == ["notes.txt"]
    assert not os.path.exists("out/b")
    assert os.path.exists("b.tif")


def test_ome_zarr_is_recomputed_when_chunks_change():
    wsi.convert(write_small_slide("a.tif", side=1100), "whole.ome.zarr")
    shutil.copytree("whole.ome.zarr", "copy.ome.zarr")
    for chunk in Path("copy.ome.zarr/0").glob("*/1/*"):
        chunk.unlink()
    assert list(wsi.segment_nuclei("copy.ome.zarr", "out").failed) == ["copy"]
    shutil.copytree("whole.ome.zarr", "copy.ome.zarr", dirs_exist_ok=True)
    counts = wsi.segment_nuclei(["copy.ome.zarr", "whole.ome.zarr"], "out").summary["n_nuclei"]
    assert counts[0] == counts[1] > 0
    shutil.copy("copy.ome.zarr/0/0/0/0", "copy.ome.zarr/0/2/0/0")
    results = wsi.segment_nuclei("copy.ome.zarr", "out")
    changed, unchanged = (results[name].table("nuclei") for name in ("copy", "whole"))
    assert (
        abs(changed["haematoxylin_mean_od"].mean() - unchanged["haematoxylin_mean_od"].mean())
        > 0.01
    )


@pytest.mark.parametrize("stage", ["plan_item", "compute_part", "reduce_parts"])
def test_forget_during_a_run_leaves_no_file_of_the_slide(stage, monkeypatch):
    original, lock = getattr(StudyWorkload, stage), threading.Lock()

    def forget_then_continue(*arguments):
        if lock.acquire(blocking=False):
            wsi.forget("run", "forgotten")
        return original(*arguments)

    monkeypatch.setattr(StudyWorkload, stage, forget_then_continue)
    results = wsi.segment_nuclei(write_small_slide("forgotten.tif"), "run")
    assert results.summary.empty
    assert not list(Path("run").rglob("forgotten*"))


def test_review_of_a_read_only_study_returns_results_but_saves_no_correction(monkeypatch):
    def deny_write(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    wsi.segment_nuclei(write_small_slide("slide.tif"), "run")
    # Root ignores file modes.
    monkeypatch.setattr(Path, "mkdir", deny_write)
    assert wsi.review("run").summary["status"].tolist() == ["done"]
    with pytest.raises(wsi.RunStopped, match="Permission denied"):
        wsi.review("run", pd.DataFrame({"score": ["reject"]}))


def test_new_result_deletes_shared_export_after_its_directory_was_deleted():
    results = wsi.segment_nuclei(write_small_slide("a.tif"), "out", no_report=True)
    (record,), staging_directory = results.records, Path("staging").resolve()
    staging_directory.mkdir()
    (staging_directory / "a.h5").write_text("exported")
    exports = SharedExportDirectory.from_name(results.store, "nuclei.trident", "a")
    export_path = Path(exports.publish_file(staging_directory / "a.h5"))
    shutil.rmtree("out/a")
    (staging_directory / "nuclei.parquet").write_text("other rows")
    new_record = record.with_changes(files={}, replaces=record.finished)
    commit.commit_result(results.store, new_record, staging_directory, ())
    assert not export_path.exists()
