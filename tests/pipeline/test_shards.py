"""Array jobs: a shard handles its own slides, and the last one writes the cohort's tables."""

import os
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest

import wsi
from tests.helpers import write_small_slide
from tests.study.synthetic import record_document_reads
from wsi.slides.readers import formats
from wsi.study import slide_registry

pytestmark = pytest.mark.usefixtures("working_directory")
NAMES = "abcd"


@pytest.fixture(autouse=True)
def manifest(working_directory):
    for seed, name in enumerate(NAMES):
        write_small_slide(f"{name}.tif", seed, side=128)
    write_manifest(NAMES)


def write_manifest(names, patient="P1"):
    Path("cohort.csv").write_text(
        "image,patient\n" + "".join(f"{n}.tif,{patient}\n" for n in names)
    )


def run_shard(index, count=4, **options):
    return wsi.segment_nuclei("cohort.csv", "out", shard=(index, count), no_report=True, **options)


def read_statuses():
    return pd.read_csv("out/summary.csv", index_col="slide")["status"].to_dict()


def test_last_shard_writes_the_tables_of_an_unsharded_run():
    for index in 2, 0, 3:
        run_shard(index)
    assert read_statuses() == {"a": "waiting", "b": "waiting", "c": "done", "d": "waiting"}
    run_shard(1)
    wsi.segment_nuclei("cohort.csv", "whole", no_report=True)
    for name in "summary.csv", "patients.csv":
        assert Path("out", name).read_text() == Path("whole", name).read_text()


def test_follower_reads_no_other_slide_and_at_most_one_other_attempt(monkeypatch):
    run_shard(0)
    run_shard(1)
    opened_files = []
    monkeypatch.setattr(formats, "list_scene_names", lambda url: opened_files.append(url) or [])
    with record_document_reads() as names:
        run_shard(2)
    assert [Path(url).name for url in opened_files] == ["c.tif"]
    other_names = [n for n in names if n.partition("/")[2].partition(".")[0] in ("a", "b", "d")]
    assert other_names == ["attempts/d.nuclei", "records/d.nuclei", "slides/d"]


def test_follower_returns_the_tables_of_the_whole_study(cli_runner):
    run_shard(0)
    results = run_shard(1)
    assert [record.slide for record in results.attempted] == ["b"]
    assert results.patients[["n_slides", "n_slides_failed"]].to_numpy().tolist() == [[2, 2]]
    process = cli_runner("nuclei", "cohort.csv", "-o", "out", "--shard", "2/4")
    assert "1 done, 0 failed" in process.stdout


def test_failed_slide_does_not_keep_the_last_shard_from_writing():
    Path("b.tif").write_text("not a slide")
    for index in range(4):
        run_shard(index)
    assert read_statuses() == {"a": "done", "b": "failed", "c": "done", "d": "done"}


def test_earlier_manifest_is_registered_again_by_any_shard():
    run_shard(0, 2)
    write_manifest("ab", "P2")
    run_shard(0, 2)
    write_manifest(NAMES)
    assert run_shard(1, 2).summary["patient"].tolist() == ["P1"] * 4


def test_follower_rejects_parameters_that_conflict_with_another_shard():
    run_shard(0)
    wsi.forget("out", ["b", "c", "d"])
    for index in 1, 2:
        with pytest.raises(wsi.UsageError, match="other parameters"):
            run_shard(index, min_area_um2=30)


def test_follower_finds_a_renamed_slide_whose_name_is_the_stem_of_another_file():
    write_manifest("a")
    finished = wsi.segment_nuclei("cohort.csv", "out", no_report=True).records[0].finished
    os.replace("a.tif", "e.tif")
    write_manifest("e")
    wsi.segment_nuclei("cohort.csv", "out", no_report=True)
    write_small_slide("a.tif", 9, side=128)
    write_manifest("ae")
    run_shard(0, 2)
    assert [(r.slide, r.finished) for r in run_shard(1, 2).attempted] == [("a", finished)]
    assert list(read_statuses().values()) == ["done", "done"]


def kill_leader_during_registration(index, count):
    with (
        mock.patch.object(slide_registry, "register_slides", side_effect=SystemExit),
        pytest.raises(SystemExit),
    ):
        run_shard(index, count)


def test_slides_of_a_leader_that_was_killed_during_registration_are_waiting():
    kill_leader_during_registration(0, 2)
    results = run_shard(1, 2)
    assert read_statuses() == {"a": "waiting", "b": "done", "c": "waiting", "d": "done"}
    assert results.patients["n_slides_failed"].tolist() == [2]


def test_follower_of_a_killed_leader_does_not_restore_rows_that_a_later_call_deleted():
    kill_leader_during_registration(0, 2)
    deferred_run = run_shard(1, 2, compute=False)
    write_manifest("bd", "P2")
    wsi.segment_nuclei("cohort.csv", "out", no_report=True)
    summary = deferred_run.compute(scheduler="synchronous").summary
    assert summary[["slide", "patient"]].to_numpy().tolist() == [["b", "P2"], ["d", "P2"]]


def test_waiting_slide_of_a_deleted_row_does_not_keep_the_last_shard_from_writing():
    write_small_slide("a-2.tif", 9, side=128)
    write_manifest(["a", "a-2", "b"])
    run_shard(0, 3)
    write_manifest("ab")
    run_shard(0, 2)
    run_shard(1, 2)
    assert read_statuses() == {"a": "done", "b": "done"}


def test_follower_returns_the_corrections_and_thumbnails_of_other_shards():
    run_shard(0)
    wsi.review("out", pd.DataFrame({"slide": ["a"], "score": ["reject"]}))
    results = run_shard(1)
    assert results.corrections["state"].tolist() == ["applied"]
    assert "4 of 4 slides" in results._repr_html_()


def test_interleaved_array_jobs_keep_their_leaders():
    Path("other.csv").write_text("image\nx.tif\ny.tif\n")
    run_shard(0)
    wsi.segment_nuclei("other.csv", "out", shard=(0, 2), no_report=True)
    assert list(run_shard(1)) == ["b", "x", "y"]


def test_leader_opens_no_unchanged_file(monkeypatch):
    wsi.segment_nuclei("cohort.csv", "out", no_report=True)
    monkeypatch.setattr(formats, "list_scene_names", pytest.fail)
    assert [record.status for record in run_shard(0).attempted] == ["done"]


def test_repeated_follower_reads_no_failure_of_another_shard():
    Path("d.tif").write_text("not a slide")
    for index in range(4):
        run_shard(index)
    with record_document_reads() as names:
        run_shard(1)
    assert "attempts/d.nuclei" not in names


def test_follower_matches_a_renamed_slide_whose_name_extends_the_stem_of_another_file():
    os.replace("b.tif", "a-2.tif")
    write_manifest(["a", "a-2"])
    finished = wsi.segment_nuclei("cohort.csv", "out", no_report=True).records[1].finished
    os.replace("a-2.tif", "e.tif")
    write_manifest("ae")
    kill_leader_during_registration(0, 2)
    assert [(r.slide, r.finished) for r in run_shard(1, 2).attempted] == [("a-2", finished)]
    assert read_statuses() == {"a": "done", "a-2": "done"}


def test_follower_omits_the_renamed_slides_of_other_shards():
    wsi.segment_nuclei("cohort.csv", "out", no_report=True)
    os.replace("a.tif", "e.tif")
    write_manifest("ebcd")
    run_shard(0, min_area_um2=30, overwrite=True)
    run_shard(2, min_area_um2=30, overwrite=True, compute=False)
    assert list(run_shard(1, min_area_um2=30, overwrite=True)) == ["b"]
