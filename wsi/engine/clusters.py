"""Run a driver on a Dask cluster: the caller's, or one of local processes."""

import logging
import threading
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress

from distributed import Client, KilledWorker, get_worker

from wsi import storage
from wsi.engine import local
from wsi.engine.monitor import ClusterMonitor
from wsi.engine.workload import AnyWorkload
from wsi.errors import RunStopped, UsageError

type DriverRunner = Callable[..., None]
"""Runs the remaining items, given a client, its monitor and further fields of `Driver`."""

_EXTRA_REMOTE_TASKS = 512
_log = logging.getLogger("wsi")


def run_on_existing_cluster(
    workload: AnyWorkload, client_or_address: Client | str, run_driver: DriverRunner
) -> None:
    """Run on the cluster of a client, or on the scheduler at an address."""
    with _connect_client(client_or_address) as client, _convert_connection_errors():
        driver_worker = _get_worker_address() if workload.runs_user_code else None
        monitor = ClusterMonitor(client, workload, is_local=False, driver_worker=driver_worker)
        run_driver(
            client, monitor, crash_errors=(KilledWorker,), extra_task_count=_EXTRA_REMOTE_TASKS
        )


@contextmanager
def _convert_connection_errors() -> Iterator[None]:
    try:
        yield
    except (OSError, CancelledError) as error:
        reason = storage.describe_error(error)
        raise RunStopped(
            f"lost the connection to the scheduler ({reason}); run again to resume"
        ) from None


def run_on_processes(
    workload: AnyWorkload,
    worker_count: int,
    run_driver: DriverRunner,
    remaining_items: Sized,
) -> None:
    """Run on local processes, and halve `worker_count` whenever one exceeds its memory limit."""
    while True:
        with (
            _silence_dask_logs(),
            local.start_process_cluster(
                worker_count, workload.resources, workload.preload, workload.state_bytes
            ) as client,
        ):
            abort_event = threading.Event()
            if worker_count > 1:
                abort_event = local.subscribe_to_memory_restarts(client)
            with _convert_connection_errors():
                monitor = ClusterMonitor(client, workload, is_local=True)
                run_driver(client, monitor, crash_errors=(KilledWorker,), abort_event=abort_event)
        if not remaining_items:
            return
        _log.warning(
            "insufficient memory for %d workers; using %d", worker_count, worker_count // 2
        )
        worker_count //= 2


def _get_worker_address() -> str | None:
    """Return the address of the Dask worker that runs this code, or None outside a worker."""
    with suppress(ValueError):
        return str(get_worker().address)
    return None


@contextmanager
def _connect_client(client_or_address: Client | str) -> Iterator[Client]:
    if not isinstance(client_or_address, str):
        yield client_or_address
        return
    with _silence_dask_logs():
        try:
            client = Client(client_or_address, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"cannot reach the scheduler {client_or_address} "
                f"({storage.describe_error(error)}); check the address and the TLS settings"
            ) from None
        with client:
            yield client


@contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Suppress Dask's log output, which would obscure the one-line report of each failure."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("distributed", "distributed.client")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield
