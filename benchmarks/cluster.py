"""A scheduler and workers in separate processes on loopback."""

import subprocess
import sys
from contextlib import ExitStack, contextmanager

import psutil
from distributed import Client

from benchmarks.common import reset_scratch_directory

DASK_COMMAND = [sys.executable, "-P", "-m", "dask"]
_NETWORK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@contextmanager
def start_process(*command):
    """Yield the process of `command`, and kill it on exit."""
    with psutil.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


@contextmanager
def start_scheduler(prefix=()):
    """Yield the address and the process of a scheduler, whose command starts with `prefix`."""
    scheduler_file = reset_scratch_directory("scheduler") / "address.json"
    scheduler_file.parent.mkdir()
    arguments = ["scheduler", "--port", "0", "--scheduler-file", scheduler_file]
    with start_process(*prefix, *DASK_COMMAND, *arguments, *_NETWORK_OPTIONS) as process:
        with Client(scheduler_file=scheduler_file) as client:
            address = client.scheduler.address
        yield address, process


@contextmanager
def start_cluster(cpu_lists, threads=1, prefix=()):
    """Start a worker on each of `cpu_lists`. Yield the scheduler's address and process."""
    with ExitStack() as stack:
        address, scheduler = stack.enter_context(
            start_scheduler([*prefix, "taskset", "-c", ",".join(cpu_lists)])
        )
        arguments = ["worker", address, "--nthreads", threads, "--no-nanny", *_NETWORK_OPTIONS]
        for cpus in cpu_lists:
            stack.enter_context(
                start_process(*prefix, "taskset", "-c", cpus, *DASK_COMMAND, *arguments)
            )
        with Client(address) as client:
            client.wait_for_workers(len(cpu_lists))
        yield address, scheduler
