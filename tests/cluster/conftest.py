"""A real scheduler with TLS, workers on separate hosts, and a real S3 server."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import fsspec
import numpy as np
import pytest

from tests.helpers import ROOT, WSI_COMMAND, wait_until
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom

S3_HOST = "10.213.0.2"
ENDPOINT = f"http://{S3_HOST}:8333"
SCHEDULER = "tls://10.213.0.1:8786"


def start_process(command, host=None, **options):
    prefix = ["ip", "netns", "exec", f"{os.environ['WSI_NETWORK']}-{host}"] if host else []
    default_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    return subprocess.Popen(
        [*prefix, *map(str, command)], start_new_session=True, **default_streams | options
    )


def kill_process_group(process):
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class ObjectStore:
    def __init__(self, directory):
        self.directory = directory
        (directory / "s3.json").write_text(
            '{"identities": [{"name": "test", "actions": ["Admin", "Read", "Write", "List"],'
            ' "credentials": [{"accessKey": "testing", "secretKey": "testing"}]}]}'
        )
        flags = (
            f"-dir={directory} -s3 -s3.config={directory}/s3.json -ip={S3_HOST} "
            f"-ip.bind={S3_HOST} -master.telemetry=false "
            "-s3.port.iceberg=0 -volume.max=100 -master.volumeSizeLimitMB=64"
        )
        self.process = start_process(["weed", "server", *flags.split()], "s3", cwd=directory)
        self.file_system = fsspec.filesystem("s3", endpoint_url=ENDPOINT, use_listings_cache=False)
        # SeaweedFS blocks writes for about 15 s after its port opens.
        time.sleep(16)
        self.file_system.mkdir("lab")

    def set_reachable(self, is_reachable):
        """Attach or detach the bridge port, since the server's components need its own address."""
        port = ["master", "bridge0"] if is_reachable else ["nomaster"]
        subprocess.run(["ip", "link", "set", "to-s3", *port], check=True)

    def list_parts(self, out):
        paths = self.file_system.find(f"lab/{out}/.wsi/parts")
        return {path for path in paths if path[-6:].isdecimal()}

    def count_parts(self, out):
        return len(self.list_parts(out))

    def wait_for_parts(self, run, out, count):
        """Wait until `count` more parts are stored. Those of a finished slide are deleted."""
        earlier_parts = self.list_parts(out)
        wait_until(
            lambda: run.poll() is not None or len(self.list_parts(out) - earlier_parts) >= count
        )
        assert run.poll() is None, run.stderr.read()


class Cluster:
    def __init__(self, directory):
        subprocess.run([ROOT / "deploy/make-certificates", directory / "tls"], check=True)
        self.directory, self.processes = directory, {}
        self.env = os.environ | {
            "DASK_CONFIG": str(directory / "tls/dask.yaml"),
            "AWS_ENDPOINT_URL": ENDPOINT,
            "DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "8s",
        }

    def start_scheduler(self):
        scheduler_file = self.directory / "scheduler.json"
        scheduler_file.unlink(missing_ok=True)
        options = [
            "--host",
            SCHEDULER,
            "--no-dashboard",
            "--dashboard-address",
            "127.0.0.1:0",
            "--scheduler-file",
            scheduler_file,
        ]
        # pytest shows the inherited stderr if the test fails.
        self.processes["scheduler"] = start_process(
            [sys.executable, "-m", "dask", "scheduler", *options], env=self.env, stderr=None
        )
        wait_until(scheduler_file.exists)

    def start_worker(self, host, **env):
        (worker_directory := self.directory / host).mkdir(exist_ok=True)
        command = [
            sys.executable,
            "-m",
            "dask",
            "worker",
            SCHEDULER,
            "--nthreads",
            1,
            "--no-dashboard",
        ]
        with open(worker_directory / "log", "w") as log:
            self.processes[host] = start_process(
                command, host, env=self.env | env, cwd=worker_directory, stderr=log
            )
        wait_until(lambda: "Registered to" in (worker_directory / "log").read_text())

    def stop_processes(self, *names):
        for name in names or list(self.processes):
            kill_process_group(self.processes.pop(name))

    def start_run(self, out, **env):
        command = [
            *WSI_COMMAND,
            "nuclei",
            "s3://lab/scans",
            "-o",
            f"s3://lab/{out}",
            "--tile",
            1024,
            "--scheduler",
            SCHEDULER,
        ]
        return start_process(command, env=self.env | env, stderr=subprocess.PIPE, text=True)


@pytest.fixture(scope="session")
def scan_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scans")
    for pattern in "34":
        canvas.save_slide(
            directory / f"{pattern}.tif",
            np.tile(generate_prostate_phantom(pattern, (1024, 1024), 0), (7, 7, 1)),
        )
    return directory


@pytest.fixture(scope="session")
def object_store(tmp_path_factory, scan_directory):
    server = ObjectStore(tmp_path_factory.mktemp("s3"))
    for path in scan_directory.iterdir():
        server.file_system.put_file(str(path), f"lab/scans/{path.name}")
    yield server
    kill_process_group(server.process)


@pytest.fixture
def cluster(tmp_path, object_store):
    dask_cluster = Cluster(tmp_path)
    dask_cluster.start_scheduler()
    dask_cluster.start_worker("w1")
    yield dask_cluster
    dask_cluster.stop_processes()
