import gc
import logging
import os
import shutil
import sys
from contextlib import nullcontext
from multiprocessing import forkserver
from pathlib import Path
from subprocess import CompletedProcess

import cv2
import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from hypothesis import settings
from threadpoolctl import threadpool_limits

import wsi
from tests.helpers import ROOT, launch_chromium
from tests.thread_cluster import start_thread_cluster
from wsi import cli, startup
from wsi.engine import local
from wsi.jit.processes import enable_parallel_compilation
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom

# OpenMP threads would compete with the other test processes for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
startup.tune_own_process()
settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("quick")

# No test may look for real credentials, or for a cloud's metadata service.
os.environ |= {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_ETAG_TIMEOUT": "120",
}
os.environ["MPLBACKEND"] = "agg"


def pytest_configure(config):
    # Hypothesis finds no reference to its generator, because `gc.freeze` hides the referrer.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random`")


def pytest_collection_finish():
    """Exclude the objects created by imports from garbage collection, to save time."""
    gc.freeze()


def pytest_unconfigure():
    """Make frozen objects collectable, or PyTorch's triton prints leak warnings at exit."""
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("WSI_FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def process_settings():
    """Settings that save time in this process. Subprocesses keep the defaults."""
    # An idle cluster otherwise wakes up 100 times per second to monitor itself.
    intervals = {f"distributed.admin.{name}.interval": "2s" for name in ("tick", "system-monitor")}
    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set(intervals),
        # Without xdist, NumPy is imported before the variables that limit its threads are set.
        threadpool_limits(1),
        # The other test processes occupy the cores, and share their kernels through the cache.
        enable_parallel_compilation(1),
    ):
        # No test simulates a power failure.
        patch.setattr(os, "fsync", lambda _: None)
        # Idle OpenCV threads spin.
        cv2.setNumThreads(1)
        yield


@pytest.fixture(scope="session")
def data_directory():
    directory = Path(os.environ.get("WSI_TEST_DATA", ROOT / "../shared/data")).resolve()
    if not directory.is_dir():
        pytest.skip(f"no real slides in {directory}; set WSI_TEST_DATA")
    return directory


@pytest.fixture(scope="session")
def client():
    """A client of a shared threaded cluster. Tests of worker processes start their own."""
    with start_thread_cluster(2) as cluster_client:
        yield cluster_client


@pytest.fixture(scope="session")
def he_slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "he.tif"
    canvas.save_slide(path, generate_prostate_phantom("3", (1300, 1500), 0, round_core=True))
    return path


@pytest.fixture(scope="session")
def ihc_phantom():
    return generate_vessel_phantom(500, (3000, 3600))


@pytest.fixture(scope="session")
def ihc_slide(tmp_path_factory, ihc_phantom):
    path = tmp_path_factory.mktemp("slides") / "ihc.tif"
    canvas.save_slide(path, ihc_phantom.rgb, quality=75)
    return path


@pytest.fixture(scope="session")
def study_directory(tmp_path_factory, he_slide, ihc_slide, client):
    """A read-only output directory with finished nuclei and MVD results."""
    out = tmp_path_factory.mktemp("study")
    wsi.segment_nuclei(he_slide, out, client=client)
    wsi.measure_mvd(ihc_slide, out, client=client)
    return out


@pytest.fixture
def output_directory(study_directory, working_directory):
    """A writable copy of `study_directory`."""
    return shutil.copytree(study_directory, working_directory / "out")


def write_graded_tma(directory, data_directory, client):
    def read_image(path):
        return wsi.open_slide(data_directory / "gleason" / path, source_mpp=0.23).plane(0.5).read()

    # Core a repeats a training patch of pattern 4, so that any model grades it.
    core_b = read_image("zurich-cores/images/ZT80_38_A_1_13.jpg")
    labels = pd.read_csv(data_directory / "gleason/zurich-patches/labels.csv")
    patch = read_image("zurich-patches/" + labels.query("pattern == '4'")["image"].iloc[0])
    core_a = np.pad(patch, [(0, len(core_b) - len(patch))] * 2 + [(0, 0)], "reflect")
    core_a[np.hypot(*np.indices(core_a.shape[:2]) - len(core_a) // 2) > 620] = core_b[0, 0]
    rows = [
        [core_a, core_b, core_a[::-1]],
        [core_b[::-1], None, core_b[:, ::-1]],
        [core_a[:, ::-1], core_b[::-1, ::-1], core_a],
    ]
    canvas.save_slide(directory / "tma.tif", assemble_tma(rows, 1700))
    (directory / "map.csv").write_text("P1,P2,P3\nP2,,P4\nP5,P6,P7\n")
    options = {"tma_map": directory / "map.csv", "tma_orientation": "identity", "client": client}
    grades = wsi.grade(directory / "tma.tif", directory / "out", **options).grades.set_index("core")
    assert grades["status"][["A1", "A2", "B1", "B2", "B3"]].tolist() == [
        *("graded", "needs_review", "needs_review", "missing", "needs_review")
    ]


@pytest.fixture(scope="session")
def graded_tma_directory(tmp_path_factory, data_directory, client):
    """A directory with a TMA of real cores, its map, and grades in ``out``. Some need review."""
    # The first xdist worker that needs it writes it for all, next to their own directories.
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "graded"
    with FileLock(directory.with_suffix(".lock")):
        if not (marker := directory.with_suffix(".done")).exists():
            directory.mkdir()
            write_graded_tma(directory, data_directory, client)
            marker.touch()
    return directory


@pytest.fixture
def tma_output_directory(graded_tma_directory, working_directory):
    """The output directory of a writable copy of `graded_tma_directory`."""
    shutil.copytree(graded_tma_directory, working_directory, dirs_exist_ok=True)
    return working_directory / "out"


@pytest.fixture(scope="module")
def browser():
    """A Chromium instance. Module-scoped, because Playwright runs an event loop in this thread."""
    with launch_chromium() as instance:
        yield instance


@pytest.fixture(scope="session")
def s3_endpoint():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_endpoint})
    store = fsspec.filesystem("s3")
    store.mkdir("lab")
    yield store
    store.rm("lab", recursive=True)


@pytest.fixture
def short_calibration(monkeypatch):
    """A patch that quantizes trained networks with an eighth of the crops. It needs PyTorch."""
    pytest.importorskip("torch", reason='needs the "train" extra')
    monkeypatch.setattr("wsi.training.nuclei.loop._CALIBRATION_CROP_COUNT", 32)
    monkeypatch.setattr("wsi.training.vessels.fit._CALIBRATION_BATCHES", 3)


@pytest.fixture
def mock_gpus(tmp_path, monkeypatch):
    """The UUIDs of two GPUs that a mock `nvidia-smi` lists. Code still runs on the CPU."""
    uuids = ["GPU-aaaa", "GPU-bbbb"]
    (directory := tmp_path / "bin").mkdir()
    (directory / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '%s\\n' {' '.join(uuids)}\n")
    (directory / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(directory), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return uuids


@pytest.fixture(scope="session")
def fork_server():
    """A process that has imported what a worker needs. Later changes of `os.environ` miss it."""
    forkserver.set_forkserver_preload(["distributed", "wsi.analyses.custom.job"])
    forkserver.ensure_running()


@pytest.fixture
def forked_workers(fork_server, monkeypatch):
    """A patch that forks worker processes from `fork_server`, which saves their imports."""
    monkeypatch.setitem(
        local._DASK_CONFIG, "distributed.worker.multiprocessing-method", "forkserver"
    )


@pytest.fixture
def shared_cluster(client, monkeypatch):
    """A patch that makes runs use the shared cluster instead of starting worker processes."""
    monkeypatch.setattr(local, "start_process_cluster", lambda *_: nullcontext(client))


@pytest.fixture
def working_directory(tmp_path, monkeypatch, shared_cluster):
    """An empty working directory. Runs in it use the shared cluster."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def cli_runner(working_directory, monkeypatch, capsys):
    """A function like `run_cli` that runs in this process, to avoid process and worker startup."""
    monkeypatch.setattr(startup, "tune_own_process", lambda: None)
    wsi_logger, tiff_logger = logging.getLogger("wsi"), logging.getLogger("tifffile")
    monkeypatch.setattr(wsi_logger, "handlers", [])
    monkeypatch.setattr(wsi_logger, "propagate", True)
    levels = {logger: logger.level for logger in (wsi_logger, tiff_logger)}

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["wsi", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return CompletedProcess(arguments, exit_info.value.code, *capsys.readouterr())

    yield run_command
    for logger, level in levels.items():
        logger.setLevel(level)
