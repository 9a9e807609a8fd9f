"""The engine continues or raises a specific error after worker and display failures."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from distributed import Status, get_task_stream

import wsi
from tests.helpers import wait_until, write_small_slide
from tests.thread_cluster import start_thread_cluster
from wsi.engine import driver, local, monitor, progress


@pytest.fixture
def slide(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_small_slide(tmp_path / "a.tif")


@pytest.fixture
def isolated_client(monkeypatch):
    monkeypatch.setattr(monitor, "WORKER_TIMEOUT_S", 0.3)
    monkeypatch.setattr(monitor, "POLL_INTERVAL_S", 0.1)
    with start_thread_cluster(1) as client:
        yield client


def return_one(tile):
    return 1


def test_remaining_time_is_unknown_when_only_resumed_parts_are_done():
    for total in range(1, 80):
        for resumed in range(total):
            rounding_error = resumed / total - (1 - (total - resumed) / total)
            assert (
                progress.format_remaining_time(1.0, rounding_error, 1 - resumed / total)
                == "unknown"
            )
    assert progress.format_remaining_time(10, 0.25, 0.75) == "0:00:30"


def test_progress_display_error_does_not_stop_the_run(slide, client, monkeypatch):
    monkeypatch.setattr(progress, "format_remaining_time", lambda *_: 1 / 0)
    assert (
        len(
            wsi.map_tiles(return_one, slide, "out", size=150, client=client)["a"].table(
                "return_one"
            )
        )
        == 4
    )


def test_failed_slide_resumes_and_recomputes_a_corrupt_part(slide, client):
    def fail_conditionally(tile):
        if tile.origin == (150, 150) and os.path.exists("fail"):
            raise ValueError("once")
        return 1

    Path("fail").touch()
    with pytest.raises(wsi.FunctionError):
        wsi.map_tiles(fail_conditionally, slide, "out", size=150, client=client)
    os.remove("fail")
    wait_until(lambda: not client.cluster.scheduler.tasks)
    part = min(Path("out/.wsi/parts").rglob("0000*"))
    part.write_bytes(b"")
    part.with_name("Thumbs.db").touch()
    assert (
        len(
            wsi.map_tiles(fail_conditionally, slide, "out", size=150, client=client)["a"].table(
                "fail_conditionally"
            )
        )
        == 4
    )


def test_run_warns_without_workers_and_continues_when_one_joins(slide, isolated_client, caplog):
    isolated_client.cluster.scale(0)
    wait_until(lambda: not isolated_client.nthreads())

    def add_worker():
        wait_until(lambda: "has no workers" in caplog.text, 20)
        isolated_client.cluster.scale(1)

    threading.Thread(target=add_worker).start()
    assert not wsi.map_tiles(return_one, slide, "out", client=isolated_client).failed


def pause_worker(client, worker):
    client.loop.add_callback(setattr, worker, "status", Status.paused)


def test_run_stops_when_all_workers_stay_paused(slide, isolated_client):
    pause_worker(isolated_client, isolated_client.cluster.workers[0])
    wait_until(lambda: not isolated_client.cluster.scheduler.running)
    with pytest.raises(wsi.RunStopped, match="paused every worker for lack of memory"):
        wsi.map_tiles(return_one, slide, "out", client=isolated_client)


def test_tasks_of_a_paused_worker_are_rescheduled(slide, isolated_client, caplog):
    def pause_first_worker(tile):
        from distributed import get_worker

        if not os.path.exists("paused"):
            Path("paused").touch()
            get_worker().loop.add_callback(setattr, get_worker(), "status", Status.paused)
            threading.Event().wait(0.2)
        return 1

    isolated_client.cluster.scale(2)
    isolated_client.wait_for_workers(2)
    isolated_client.sync(isolated_client.cluster.scheduler.extensions["stealing"].stop)
    results = wsi.map_tiles(pause_first_worker, slide, "out", size=150, client=isolated_client)
    assert len(results["a"].table("pause_first_worker")) == 4
    assert "rescheduling its tasks" in caplog.text


def test_adaptive_cluster_scales_with_the_task_queue(tmp_path, isolated_client):
    def get_worker_name(tile):
        from distributed import get_worker

        threading.Event().wait(0.5)
        return str(get_worker().name)

    slides = [write_small_slide(tmp_path / f"{i}.tif", i, 64) for i in range(40)]
    isolated_client.cluster.adapt(minimum=1, maximum=8, interval="100ms")
    results = wsi.map_tiles(
        get_worker_name, slides, tmp_path / "out", client=isolated_client, no_report=True
    )
    assert results.table("get_worker_name")["value"].compute(scheduler="sync").nunique() >= 4


def test_thread_pool_sizes_are_restored_after_a_run(slide):
    script = (
        "import cv2, numpy, scipy.linalg, threadpoolctl, wsi\n"
        "threadpoolctl.threadpool_limits(2); cv2.setNumThreads(2)\n"
        "wsi.segment_nuclei('a.tif', 'out', compute=False).compute(scheduler='sync')\n"
        "assert {pool['num_threads'] for pool in threadpoolctl.threadpool_info()} == {2}\n"
        "assert cv2.getNumThreads() == 2\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_deferred_run_reports_a_worker_crash_as_a_slide_failure(slide, forked_workers):
    deferred_run = wsi.map_tiles(lambda tile: os._exit(1), slide, "out", workers=1, compute=False)
    assert "killed its worker" in deferred_run.compute(scheduler="sync").failed["a"]


def test_user_code_is_not_scheduled_on_the_driver_worker(slide, forked_workers):
    def crash_on_slide_a(tile):
        return os._exit(1) if tile.context == "a" else 1

    slides = [slide, write_small_slide("b.tif", 1)]
    deferred_run = wsi.map_tiles(
        crash_on_slide_a, slides, "out", prepare=lambda s: s.name, compute=False
    )
    with local.start_process_cluster(2, None, "wsi") as client:
        assert client.compute(deferred_run).result().summary["status"].tolist() == [
            "failed",
            "done",
        ]


def test_worker_count_is_halved_when_the_memory_limit_is_exceeded(
    slide, forked_workers, monkeypatch, caplog
):
    def hold_memory(tile):
        threading.Event().wait(1)
        return len(tile.state)

    monkeypatch.setattr(local, "MEMORY_LIMIT", 1500 * 2**20)
    results = wsi.map_tiles(hold_memory, slide, "out", workers=2, setup=lambda: b"x" * 700 * 2**20)
    assert not results.failed
    assert "insufficient memory for 2 workers; using 1" in caplog.text


def test_parts_per_task_grows_with_thread_count_and_is_limited_by_part_count():
    assert driver.compute_parts_per_task(64, 10**6) == 1
    assert driver.compute_parts_per_task(1000, 10**6) == 11
    assert driver.compute_parts_per_task(1000, 12_000) == 4
    assert driver.compute_parts_per_task(1000, 500) == 1


def test_multi_part_tasks_return_the_same_table_and_locate_the_failing_part(
    slide, client, monkeypatch
):
    def sum_origin(tile):
        if tile.origin == (100, 100) and os.path.exists("fail"):
            raise ValueError("once")
        return sum(tile.origin)

    expected = wsi.map_tiles(sum_origin, slide, "single", size=100, client=client)["a"].table(
        "sum_origin"
    )
    monkeypatch.setattr(driver, "_THREADS_PER_EXTRA_PART", 1)
    monkeypatch.setattr(driver, "_TASKS_PER_THREAD", 1)
    Path("fail").touch()
    with pytest.raises(wsi.FunctionError, match="x=100, y=100"):
        wsi.map_tiles(sum_origin, slide, "out", size=100, client=client)
    os.remove("fail")
    with get_task_stream(client) as task_stream:
        actual = wsi.map_tiles(sum_origin, slide, "grouped", size=100, client=client)["a"].table(
            "sum_origin"
        )
    assert actual.equals(expected)
    assert sum(task["key"][0].startswith("map_batches") for task in task_stream.data) == 3


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_sigint_during_a_finalizer_stops_the_run(slide, client, monkeypatch):
    class InterruptOnDelete:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(progress.Progress, "advance", lambda *_: bool(InterruptOnDelete()))
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            wsi.map_tiles(return_one, slide, "out", size=150, client=client)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
