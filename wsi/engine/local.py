"""Start a local Dask cluster that fits the cores and the memory of the host."""

import logging
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from multiprocessing import resource_tracker
from typing import Any

import dask
from distributed import Client, LocalCluster

from wsi.engine.host import MEMORY_LIMIT
from wsi.engine.layout import plan_workers

_LOOPBACK = "127.0.0.1"
_MEMORY_RESTART_TOPIC = "worker-restart-memory"
_DASK_CONFIG = {
    "distributed.worker.multiprocessing-method": "spawn",
    "distributed.worker.profile.enabled": False,
    # Workers hold no data that they could spill, so a paused worker would never resume.
    **{f"distributed.worker.memory.{step}": False for step in ("target", "spill", "pause")},
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.scheduler.work-stealing-interval": "100ms",
    "distributed.scheduler.allowed-failures": 1,
    # By default, a worker that takes over 15 s to restart on a busy host is closed permanently.
    "distributed.deploy.lost-worker-timeout": "1h",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.admin.large-graph-warning-threshold": "2GB",
}


@contextmanager
def start_process_cluster(
    worker_count: int, resources: Mapping[str, float] | None, preload: str, state_bytes: int = 0
) -> Iterator[Client]:
    """Yield a client of processes that use `worker_count` cores and import `preload` at startup."""
    layout = plan_workers(worker_count, resources, state_bytes)
    with ExitStack() as stack:
        stack.enter_context(_prevent_main_import())
        with _block_sigint():
            client = start_cluster(
                stack,
                n_workers=layout.process_count,
                threads_per_worker=layout.thread_count,
                memory_limit=MEMORY_LIMIT // layout.process_count,
                host=_LOOPBACK,
                # Use a temporary certificate: other users of the host can reach loopback.
                security=True,
                preload=[
                    "from wsi import startup\nstartup.tune_own_process()\n"
                    f"with startup.pause_garbage_collection(): import {preload}",
                    "wsi.engine.tls",
                    layout.preload_script,
                ],
                resources=layout.resources,
                silence_logs=logging.CRITICAL,
            )
        yield client


def start_cluster(stack: ExitStack, **cluster_options: Any) -> Client:
    """Return a client of a new `LocalCluster`. Both are closed with `stack`."""
    stack.enter_context(dask.config.set(_DASK_CONFIG))
    scratch_directory = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    cluster = LocalCluster(
        **cluster_options,
        dashboard_address=None,
        worker_dashboard_address=f"{_LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False, "dashboard_address": f"{_LOOPBACK}:0"},
        local_directory=scratch_directory,
    )
    return stack.enter_context(Client(stack.enter_context(cluster), set_as_default=False))


@contextmanager
def _prevent_main_import() -> Iterator[None]:
    """Stop spawned workers from running the caller's script, by naming its spec `__main__`."""
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec


@contextmanager
def _block_sigint() -> Iterator[None]:
    """Block SIGINT, so that processes started in the block leave Ctrl-C to the client."""
    if sys.platform == "win32":
        yield
        return
    # Starting the resource tracker later would unblock SIGINT.
    resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def subscribe_to_memory_restarts(client: Client) -> threading.Event:
    """Return an event that is set when Dask restarts a worker for exceeding its memory limit."""
    limit_exceeded = threading.Event()
    client.subscribe_topic(_MEMORY_RESTART_TOPIC, lambda _: limit_exceeded.set())
    return limit_exceeded
