"""Resuming interrupted runs, isolating slide failures, and reusing stored results."""

import os
import runpy
import shutil
import signal
import subprocess
import sys
from functools import partial

import pandas as pd
import psutil
import pytest
import tifffile

import wsi
from tests.helpers import WSI_COMMAND, read_slide_table, wait_until, write_small_slide

SCRIPT = """
import os, pathlib, sys, time
import wsi

directory = pathlib.Path(sys.argv[1])
with open(directory / "script runs", "a") as log:
    log.write("x")

def compute_mean(tile):
    with open(directory / "tiles", "a") as log:
        log.write(f"{tile.origin.y},{tile.origin.x}\\n")
    if tile.context == "trigger" and tile.origin == (600, 300):
        os._exit(1)
    time.sleep(0.15 * (directory / "slow").exists())
    return {"mean": tile.rgb.mean()}

options = {"name": "mean", "size": 300, "workers": 2, "no_report": True}
out = directory / "out"
results = wsi.map_tiles(compute_mean, sys.argv[2:], out, prepare=lambda s: s.name, **options)
sys.exit(bool(results.failed))
"""


def start_script(directory, *slides):
    (directory / "script.py").write_text(SCRIPT)
    return subprocess.Popen(
        [sys.executable, directory / "script.py", directory, *slides],
        start_new_session=True,
        stderr=(directory / "errors").open("w"),
    )


def run_script_in_process(directory, *slides):
    (script := directory / "script.py").write_text(SCRIPT)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(sys, "argv", list(map(str, [script, directory, *slides])))
        runpy.run_path(str(script), run_name="__main__")
    return exit_info.value.code


def list_live_processes(group_id):
    def is_live_member(process):
        try:
            return os.getpgid(process.pid) == group_id and process.status() != psutil.STATUS_ZOMBIE
        except OSError, psutil.Error:
            return False

    return list(filter(is_live_member, psutil.process_iter()))


@pytest.mark.parametrize("interruption", [signal.SIGKILL, signal.SIGINT])
def test_interrupted_script_resumes_without_recomputing_tiles(
    he_slide, tmp_path, shared_cluster, interruption
):
    (tmp_path / "slow").touch()
    process = start_script(tmp_path, he_slide)
    wait_until(lambda: len(list(tmp_path.glob("out/.wsi/parts/*/*/*/0*"))) >= 6)
    # A terminal sends SIGINT to the process group; SIGKILL goes to the client only.
    (os.killpg if interruption == signal.SIGINT else os.kill)(process.pid, interruption)
    process.wait(60)
    wait_until(lambda: not list_live_processes(process.pid), 20)
    # Only the client prints a traceback on SIGINT; the workers print none.
    assert (tmp_path / "errors").read_text().count("Traceback") == (interruption == signal.SIGINT)
    state = wsi.status(tmp_path / "out").slides.iloc[0]
    assert state["status"] == ("waiting" if interruption == signal.SIGINT else "running")
    assert 0 < state["progress"] < 1
    assert not (tmp_path / "out/he/mean.parquet").exists()
    # The script has no __main__ guard, so a worker that imported it would append to this file.
    assert (tmp_path / "script runs").read_text() == "x"
    (tmp_path / "slow").unlink()
    assert run_script_in_process(tmp_path, he_slide) == 0
    calls = (tmp_path / "tiles").read_text().split()
    assert len(calls) - len(set(calls)) <= 2
    wsi.map_tiles(
        lambda tile: {"mean": tile.rgb.mean()},
        he_slide,
        tmp_path / "clean",
        size=300,
        name="mean",
        no_report=True,
    )
    pd.testing.assert_frame_equal(
        read_slide_table(tmp_path / "out", "he", "mean"),
        read_slide_table(tmp_path / "clean", "he", "mean"),
    )


def test_worker_crash_fails_only_its_slide(he_slide, tmp_path, forked_workers):
    trigger = shutil.copy(he_slide, tmp_path / "trigger.tif")
    assert run_script_in_process(tmp_path, trigger, he_slide) == 1
    results = wsi.open_results(tmp_path / "out")
    assert results.summary["status"].tolist() == ["done", "failed"]
    assert "killed its worker" in results.failed["trigger"]
    assert "x=300, y=600" in results.failed["trigger"]


def test_corrupt_tile_error_includes_coordinates(he_slide, tmp_path, client):
    broken = shutil.copy(he_slide, tmp_path / "broken.tif")
    with tifffile.TiffFile(broken) as tiff:
        offset, length = tiff.pages[0].dataoffsets[14], tiff.pages[0].databytecounts[14]
    with open(broken, "r+b") as file:
        file.seek(offset + length // 2)
        file.write(bytes(length - length // 2))
    segment = partial(wsi.segment_nuclei, out=tmp_path / "out", client=client, no_report=True)
    results = segment([broken, he_slide], tile=512)
    assert list(results.failed) == ["broken"]
    assert "x=512, y=512" in results.failed["broken"]
    assert not (tmp_path / "out/broken/nuclei.parquet").exists()
    shutil.copy(he_slide, broken)
    repaired_count, intact_count = segment(broken).summary["n_nuclei"]
    assert repaired_count == intact_count


def test_changed_parameters_require_overwrite_which_preserves_user_files(
    study_directory, he_slide, tmp_path, client
):
    out = shutil.copytree(study_directory, tmp_path / "out")
    (out / "he/notes.txt").write_text("user data")
    wsi.export(out, "csv")
    with pytest.raises(wsi.UsageError, match=r"min_area_um2 was 5.0, now 30.0"):
        wsi.segment_nuclei(he_slide, out, min_area_um2=30, client=client)
    results = wsi.segment_nuclei(he_slide, out, min_area_um2=30, overwrite=True, client=client)
    assert read_slide_table(out, "he", "nuclei")["area_um2"].min() >= 30
    assert (out / "he/notes.txt").read_text() == "user data"
    assert not (out / "he/export/nuclei.csv").exists()
    assert results.summary["status"].tolist() == ["done", "done"]


def test_output_directory_with_user_tables_is_rejected(he_slide, tmp_path):
    (tmp_path / "patients.csv").write_text("user data")
    with pytest.raises(wsi.UsageError, match="wsi did not write"):
        wsi.segment_nuclei(he_slide, tmp_path, overwrite=True)
    assert (tmp_path / "patients.csv").read_text() == "user data"


def test_rerun_processes_only_changed_and_new_slides(tmp_path, client, caplog):
    a, b = write_small_slide(tmp_path / "a.tif"), write_small_slide(tmp_path / "b.tif")
    out = tmp_path / "out"
    wsi.segment_nuclei([a, b], out, client=client, no_report=True)
    original_mtime = (out / "a/nuclei.parquet").stat().st_mtime_ns
    write_small_slide(b, side=400)
    same_stem_slide = write_small_slide(tmp_path / "more/a.tif")
    results = wsi.segment_nuclei([same_stem_slide, a, b], out, tile=1024, client=client)
    assert "b: its file changed" in caplog.text
    assert (out / "a/nuclei.parquet").stat().st_mtime_ns == original_mtime
    assert (out / "a/nuclei.html").exists()
    summary = results.summary
    assert summary["source"].tolist() == [str(a), str(same_stem_slide), str(b)]
    assert summary["n_nuclei"][0] == summary["n_nuclei"][1] != summary["n_nuclei"][2]
    os.remove(a)
    assert not wsi.segment_nuclei(a, out, client=client).failed


def test_shards_and_concurrent_run_share_output_directory(tmp_path, client):
    out, slide = tmp_path / "out", write_small_slide(tmp_path / "a.tif", side=600)
    for name in "bc":
        shutil.copy(slide, tmp_path / f"{name}.tif")
    expected = wsi.segment_nuclei(slide, tmp_path / "reference", client=client, no_report=True)
    command = [
        *WSI_COMMAND,
        "nuclei",
        tmp_path / "*.tif",
        "-o",
        out,
        "--tile",
        "256",
        "--workers",
        "1",
    ]
    runs = [
        subprocess.Popen([*command, "--shard", shard], stdout=subprocess.DEVNULL)
        for shard in ("0/2", "1/2", "0/2")
    ]
    assert [run.wait(200) for run in runs] == [0, 0, 0]
    assert (
        pd.read_csv(out / "summary.csv")["n_nuclei"].tolist() == [*expected.summary["n_nuclei"]] * 3
    )
    assert read_slide_table(out, "a", "nuclei").equals(read_slide_table(out, "b", "nuclei"))
    assert wsi.status(out).counts == {"done": 3, "running": 0, "waiting": 0, "failed": 0}


def test_processes_and_threads_give_identical_results(
    he_slide, ihc_slide, study_directory, tmp_path, forked_workers, monkeypatch
):
    monkeypatch.setattr("wsi.pipeline.slide_execution._MAX_THREADED_BYTES", 0)
    wsi.segment_nuclei(he_slide, tmp_path, workers=1, no_report=True)
    wsi.measure_mvd(ihc_slide, tmp_path, workers=2, no_report=True)
    for slide, name in (("he", "nuclei"), ("ihc", "vessels"), ("ihc", "subimages")):
        pd.testing.assert_frame_equal(
            read_slide_table(tmp_path, slide, name),
            read_slide_table(study_directory, slide, name),
            check_exact=True,
        )
