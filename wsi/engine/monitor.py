"""Poll the workers of a cluster for availability, memory pauses and version mismatches."""

import logging
import math
import os
import time
from collections.abc import Callable, Collection
from typing import Any

from distributed import Client, WorkerPlugin

import wsi
from wsi import storage
from wsi.engine import tls
from wsi.engine.workload import AnyWorkload
from wsi.errors import RunStopped, UsageError, WsiError

POLL_INTERVAL_S = 2.0
WORKER_TIMEOUT_S = 15.0
_WARNING_INTERVAL_S = 300.0
_VERSION_TOPIC = "wsi-version"
_log = logging.getLogger("wsi")


class ClusterMonitor:
    """Tracks the workers that have the resources of a workload.

    `is_local` means that this process started the workers, so they share its version and file
    system. `driver_worker` is the address of a worker that runs the client loop; user code, which
    may crash, is scheduled on the other workers.
    """

    def __init__(
        self,
        client: Client,
        workload: AnyWorkload,
        *,
        is_local: bool,
        driver_worker: str | None = None,
    ) -> None:
        self._client, self._workload, self._is_local = client, workload, is_local
        self._driver_worker = driver_worker
        self._validated_workers: set[str] = set()
        self._pause_times: dict[str, float] = {}
        self._last_poll_time = self._last_worker_time = time.monotonic()
        self._last_task_worker_time = -math.inf
        self._next_warning_time = self._last_poll_time + WORKER_TIMEOUT_S
        self.workers: list[str] = []
        self.thread_count = 1
        tls.isolate_connection_errors()
        if not is_local:
            scheduler_version = client.run_on_scheduler(_create_version_getter())
            _check_version("the scheduler", scheduler_version, UsageError)
            client.run_on_scheduler(tls.isolate_connection_errors)
            self._previous_mismatches = self._get_version_mismatches()
            client.register_plugin(_create_worker_plugin(wsi.__version__), name=_VERSION_TOPIC)
        self._poll_workers(UsageError)

    @property
    def task_workers(self) -> set[str]:
        """The workers other than `driver_worker`, or an empty set if tasks may run anywhere."""
        return set(self.workers) - {self._driver_worker} if self._driver_worker else set()

    @property
    def is_awaiting_restart(self) -> bool:
        """Whether all `task_workers` died less than `WORKER_TIMEOUT_S` ago."""
        elapsed_s = self._last_poll_time - self._last_task_worker_time
        return not self.task_workers and elapsed_s < WORKER_TIMEOUT_S

    def list_stalled_workers(self) -> list[str]:
        """Return the workers that have been paused for more than `WORKER_TIMEOUT_S`.

        Calls within `POLL_INTERVAL_S` of the last poll return an empty list without a request.
        """
        if time.monotonic() - self._last_poll_time < POLL_INTERVAL_S:
            return []
        self._poll_workers(RunStopped)
        stalled_workers = [
            address
            for address, pause_time in self._pause_times.items()
            if self._last_poll_time - pause_time > WORKER_TIMEOUT_S
        ]
        if stalled_workers and len(stalled_workers) == len(self.workers):
            raise RunStopped(
                "Dask has paused every worker for lack of memory; raise their memory limit or "
                "reduce the tile size, and run again to resume"
            )
        return stalled_workers

    def _poll_workers(self, error_type: type[WsiError]) -> None:
        resources = dict(self._workload.resources or {})
        eligible_workers = {
            address: worker
            for address, worker in self._client.scheduler_info(n_workers=-1)["workers"].items()
            if all(worker["resources"].get(name, 0) >= amount for name, amount in resources.items())
        }
        now = self._last_poll_time = time.monotonic()
        self.workers = list(eligible_workers)
        if self.task_workers:
            self._last_task_worker_time = now
        self.thread_count = max(sum(worker["nthreads"] for worker in eligible_workers.values()), 1)
        self._pause_times = {
            address: self._pause_times.get(address, now)
            for address, worker in eligible_workers.items()
            if worker["status"] == "paused"
        }
        if eligible_workers:
            self._last_worker_time, self._next_warning_time = now, now + WORKER_TIMEOUT_S
        elif self._is_local and now - self._last_worker_time > _WARNING_INTERVAL_S:
            raise RunStopped("the local workers did not restart; run again to resume")
        elif now > self._next_warning_time:
            # A batch system may take hours to allocate workers, so the run continues.
            self._next_warning_time = now + _WARNING_INTERVAL_S
            requirement = f" with the resources {resources}" if resources else ""
            _log.warning("the cluster has no workers%s; waiting for one to join", requirement)
        if not self._is_local:
            self._check_new_workers(list(self._client.nthreads()), error_type)

    def _get_version_mismatches(self) -> set[tuple[float, str, str]]:
        """Return the time, worker address and version of each mismatch that a worker reported."""
        events = self._client.get_events(_VERSION_TOPIC)
        return {(timestamp, *message) for timestamp, message in events}

    def _check_new_workers(self, workers: Collection[str], error_type: type[WsiError]) -> None:
        """Raise `error_type` if a worker has another version or lacks the shared file."""
        for _, address, version in self._get_version_mismatches() - self._previous_mismatches:
            _check_version(address, version, error_type)
        new_workers = [address for address in workers if address not in self._validated_workers]
        self._validated_workers.update(new_workers)
        if not new_workers or not storage.is_local(path := self._workload.shared_file):
            return
        responses = self._client.run(os.path.exists, path, workers=new_workers, on_error="ignore")
        for address, exists in responses.items():
            if not exists:
                raise error_type(
                    f"{path} does not exist on worker {address}; "
                    "set out to a shared directory or an object store URL"
                )


def _check_version(host: str, version: str, error_type: type[WsiError]) -> None:
    if version != wsi.__version__:
        raise error_type(
            f"{host} has wsi version {version}, but the client has {wsi.__version__}; "
            "install the same version on every host"
        )


def _create_worker_plugin(expected_version: str) -> WorkerPlugin:
    """Create a plugin that sets up a worker when it joins, or reports its version mismatch.

    Polling would be too late: a worker that cannot unpickle its first task exits immediately.
    """
    get_version, topic = _create_version_getter(), _VERSION_TOPIC

    class SetupPlugin(WorkerPlugin):
        async def setup(self, worker: Any) -> None:
            if (version := get_version()) != expected_version:
                await worker.scheduler.log_event(topic=topic, msg=[worker.address, version])
                return
            # A global reference would make the plugin fail to unpickle with another version.
            from wsi.engine.tls import isolate_connection_errors

            isolate_connection_errors()

    return SetupPlugin()


def _create_version_getter() -> Callable[[], str]:
    """Return a nested function, which is pickled by value and so runs on hosts without wsi."""

    def get_version() -> str:
        try:
            return str(__import__("wsi").__version__)
        except ImportError, AttributeError:
            return "none"

    return get_version
