import io
import random
import subprocess
import sys
import time

import pandas as pd
import pytest

import wsi
from tests.cluster.conftest import SCHEDULER, kill_process_group, start_process
from tests.helpers import WSI_COMMAND, read_slide_table, run_cli, wait_until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="session")
def reference_output(scan_directory, tmp_path_factory):
    out = tmp_path_factory.mktemp("reference")
    assert not wsi.segment_nuclei(scan_directory, out, tile=1024, no_report=True).failed
    return out


@pytest.fixture
def result_checker(object_store, reference_output):
    def check_results(run, out):
        """Assert that `run` succeeds with the reference tables, and return its stderr."""
        stderr = run.communicate(timeout=240)[1]
        assert run.returncode == 0, stderr
        for slide in "34":
            stored = pd.read_parquet(
                io.BytesIO(object_store.file_system.cat_file(f"lab/{out}/{slide}/nuclei.parquet"))
            )
            pd.testing.assert_frame_equal(
                stored, read_slide_table(reference_output, slide, "nuclei"), check_exact=True
            )
        assert object_store.count_parts(out) == 0
        return stderr

    return check_results


def test_run_completes_when_workers_join_and_are_killed(cluster, object_store, result_checker):
    run = cluster.start_run("churn")
    object_store.wait_for_parts(run, "churn", 2)
    cluster.stop_processes("w1")
    cluster.start_worker("w2")
    assert run.poll() is None
    cluster.start_worker("w1")
    result_checker(run, "churn")


def test_run_resumes_after_client_and_scheduler_are_killed(cluster, object_store, result_checker):
    generator = random.Random(0)
    for killed_process in ("client", "scheduler", "client"):
        is_resumed, run = object_store.count_parts("kills") > 0, cluster.start_run("kills")
        # A task of the killed client may still store parts, so wait for `run` to connect.
        assert not is_resumed or any("resuming with" in line for line in run.stderr)
        object_store.wait_for_parts(run, "kills", 2)
        time.sleep(generator.uniform(0, 0.4))
        if killed_process == "client":
            kill_process_group(run)
            continue
        cluster.stop_processes("scheduler")
        stderr = run.communicate(timeout=120)[1]
        assert run.returncode == 1
        assert "run again to resume" in stderr.splitlines()[-1]
        assert "Traceback" not in stderr
        cluster.stop_processes()
        cluster.start_scheduler()
        cluster.start_worker("w2")
    assert "resuming with" in result_checker(cluster.start_run("kills"), "kills")


def test_run_retries_during_object_store_outage(cluster, object_store, result_checker):
    run = cluster.start_run("outage")
    object_store.wait_for_parts(run, "outage", 3)
    object_store.set_reachable(False)
    time.sleep(8)
    object_store.set_reachable(True)
    assert run.poll() is None
    result_checker(run, "outage")


def test_scheduler_rejects_client_with_wrong_certificate(cluster, object_store, tmp_path):
    subprocess.run(["deploy/make-certificates", tmp_path / "other"], check=True)
    run = cluster.start_run("stranger", DASK_CONFIG=str(tmp_path / "other/dask.yaml"))
    assert "cannot reach the scheduler" in run.communicate(timeout=120)[1]
    assert run.returncode == 2


def test_run_rejects_worker_with_different_version(cluster, object_store, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/wsi.py").write_text('__version__ = "0.0.1"')
    cluster.start_worker("w2", PYTHONPATH=str(tmp_path / "old"))
    run = cluster.start_run("versions")
    assert "has wsi version 0.0.1" in run.communicate(timeout=120)[1]
    assert (run.returncode, object_store.count_parts("versions")) == (2, 0)


def test_run_stops_on_full_disk_and_resumes(scan_directory, reference_output, tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", tmp_path], check=True)
    try:
        stopped = run_cli("nuclei", scan_directory, "-o", tmp_path, "--tile", 1024)
        assert stopped.returncode == 1
        assert "No space left on device" in stopped.stderr.splitlines()[-1]
        assert not list(tmp_path.glob("*/nuclei.parquet"))
        subprocess.run(["mount", "-o", "remount,size=500m", tmp_path], check=True)
        resumed = run_cli("nuclei", scan_directory, "-o", tmp_path, "--tile", 1024)
        assert "resuming with" in resumed.stderr
        pd.testing.assert_frame_equal(
            read_slide_table(tmp_path, "4", "nuclei"),
            read_slide_table(reference_output, "4", "nuclei"),
        )
    finally:
        subprocess.run(["umount", tmp_path], check=True)


def test_run_stops_when_worker_with_different_version_joins(cluster, object_store, tmp_path):
    cluster.stop_processes("w1")
    run = cluster.start_run("late")
    assert "has no workers" in next(line for line in run.stderr if "workers" in line)
    (tmp_path / "old").mkdir()
    (tmp_path / "old/wsi.py").write_text('__version__ = "0.0.1"')
    cluster.start_worker("w2", PYTHONPATH=str(tmp_path / "old"))
    assert "0.0.1" in run.communicate(timeout=60)[1]
    assert (run.returncode, object_store.count_parts("late")) == (1, 0)


def test_run_stops_when_worker_without_output_directory_joins(cluster, scan_directory, tmp_path):
    cluster.stop_processes("w1")
    out = tmp_path / "out"
    command = [*WSI_COMMAND, "nuclei", scan_directory, "-o", out, "--scheduler", SCHEDULER]
    run = start_process(command, env=cluster.env, stderr=subprocess.PIPE, text=True)
    wait_until(lambda: len(list(out.glob(".wsi/attempts/*.json"))) == 2)
    time.sleep(3)
    # `ip netns exec` creates a separate mount namespace.
    worker = f"{sys.executable} -m dask worker {SCHEDULER} --no-dashboard"
    worker = f"mount -t tmpfs tmpfs {out}; exec {worker}"
    cluster.processes["w2"] = start_process(["sh", "-c", worker], "w2", env=cluster.env)
    assert "does not exist on worker" in run.communicate(timeout=60)[1]
    assert run.returncode
