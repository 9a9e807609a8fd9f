"""Run a workload on the caller's cluster, on local processes or on threads."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from wsi.engine import host, process_settings
from wsi.engine.driver import Driver
from wsi.engine.progress import Progress
from wsi.engine.serialization import SerializedWorkload
from wsi.engine.tasks import TaskResult
from wsi.engine.threads import ThreadClient
from wsi.engine.workload import AnyWorkload, WorkItem
from wsi.errors import WsiError
from wsi.jit.processes import enable_parallel_compilation

if TYPE_CHECKING:
    from distributed import Client


class ClusterOptions(NamedTuple):
    """Selects the cluster. Without `client` and `scheduler`, a local one is started."""

    client: Client | None = None
    scheduler: str | None = None
    workers: int | None = None
    use_threads: bool = False
    """Whether the workload is too small to repay the startup time of worker processes."""
    has_remote_inputs: bool = False
    """Whether tasks block on network reads."""


def run_workload(
    workload: AnyWorkload,
    items: Sequence[WorkItem],
    cluster: ClusterOptions,
    on_failure: Callable[[Any, WsiError], None],
) -> dict[str, Any]:
    """Run `workload` on `items`, and return the value of each reduce step by item name.

    An item that fails is passed to `on_failure`, and the other items continue.
    """
    serialized = SerializedWorkload.from_workload(workload)
    remaining_items = {item.name: item for item in items}
    values = {}

    def record_result(item: WorkItem, result: TaskResult) -> None:
        del remaining_items[item.name]
        values[item.name] = result.value
        if result.error:
            on_failure(item, result.error)

    def run_driver(client: Any, monitor: Any, **options: Any) -> None:
        resources = dict(workload.resources or {}) or None
        driver = Driver(client, monitor, serialized, progress, record_result, resources, **options)
        driver.run_items(list(remaining_items.values()))

    existing_cluster = cluster.client or cluster.scheduler
    core_count = cluster.workers or host.count_usable_cores()
    needs_cluster = existing_cluster or workload.runs_user_code or workload.resources
    with Progress(workload.title, len(items)) as progress, process_settings.restore_thread_pools():
        if cluster.use_threads and not needs_cluster:
            # One extra thread keeps the cores busy while another thread blocks on a read.
            thread_count = cluster.workers or core_count + cluster.has_remote_inputs
            with enable_parallel_compilation(core_count), ThreadClient(thread_count) as threads:
                run_driver(threads, threads)
            process_settings.release_free_memory()
            return values
        # Only these runs import Dask.
        from wsi.engine import clusters

        if existing_cluster:
            clusters.run_on_existing_cluster(workload, existing_cluster, run_driver)
        else:
            clusters.run_on_processes(workload, core_count, run_driver, remaining_items)
    return values
