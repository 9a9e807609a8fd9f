"""Output of `wsi status` for interrupted and killed runs."""

import os
import time
from pathlib import Path

import numpy as np
import pytest

import wsi
from tests.helpers import write_small_slide
from wsi.cli import printing
from wsi.engine.progress import Progress
from wsi.study.store import Store

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def interrupted_run(monkeypatch):
    """A function that runs until a part is stored, calls `callback`, and simulates Ctrl-C."""

    def run_and_interrupt(callback=lambda store: None):
        write_small_slide("a.tif", side=400)
        store = Store(os.path.abspath("out"))

        def raise_interrupt(*_):
            callback(store)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Progress, "advance", raise_interrupt)
            patch.setattr("wsi.pipeline.tiling.group_tiles", plan_single_tile_tasks)
            wsi.segment_nuclei("a.tif", "out", tile=128, no_report=True)

    return run_and_interrupt


def plan_single_tile_tasks(*_):
    return [np.array([[y, x]]) for y in range(0, 400, 128) for x in range(0, 400, 128)], 128


def test_interrupted_slide_is_waiting_with_partial_progress(interrupted_run, capsys):
    interrupted_run()
    status = wsi.status("out")
    assert status.counts == {"done": 0, "running": 0, "waiting": 1, "failed": 0}
    assert status.slides["progress"][0] > 0
    assert "waiting" in Path("out/summary.csv").read_text()
    printing.print_result(status)
    stdout = capsys.readouterr().out
    assert "interrupted: a (nuclei)" in stdout
    assert "time left: unknown: the run was interrupted" in stdout


def test_interruption_does_not_modify_attempt_of_concurrent_run(interrupted_run):
    def requeue_slide(store):
        store.save_record(
            store.load_record("a.nuclei", "attempts").with_changes(queued=time.time())
        )

    interrupted_run(requeue_slide)
    assert wsi.status("out").slides["status"].tolist() == ["running"]


def test_time_left_is_unknown_after_stall_timeout(interrupted_run, monkeypatch, capsys):
    monkeypatch.setattr("wsi.pipeline.slide_execution._record_interruption", lambda *_: None)
    interrupted_run()
    assert wsi.status("out").time_left.startswith("0:")
    monkeypatch.setattr("wsi.pipeline.progress._STALL_TIMEOUT_S", 0)
    printing.print_result(wsi.status("out"))
    stdout = capsys.readouterr().out
    assert "the process may have been killed" in stdout
    assert "time left: unknown: no task has finished" in stdout
