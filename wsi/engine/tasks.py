"""The Dask tasks. Each reads its own pixels, writes its own files and returns a small result."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, closing, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

from wsi import storage
from wsi.engine import parts, process_settings, steps
from wsi.engine.serialization import SerializedWorkload
from wsi.engine.workload import AnyWorkload, TaskPlan, WorkItem
from wsi.errors import FunctionError, RunStopped, SlideError, UsageError, WsiError

_LOCAL_PREFETCH_COUNT, _REMOTE_PREFETCH_COUNT = 3, 8
# Consecutive parts are adjacent in the slide, so they share requests.
_PARTS_PER_PREFETCH = 4


@dataclass(frozen=True)
class TaskResult:
    """The value that a task returns to the client."""

    pending_parts: tuple[int, ...] = ()
    part_count: int = 0
    is_done: bool = False
    error: WsiError | None = None
    value: Any = None
    """The value of a step of the reduce. Only that of the last step is sent to the client."""
    has_remote_input: bool = False
    step_dependencies: tuple[tuple[int, ...], ...] = ()
    """The indices of the steps that each step of the reduce depends on."""

    def __sizeof__(self) -> int:
        """Let the scheduler place a step on the worker that has most of its inputs."""
        from dask.sizeof import sizeof

        return int(sizeof(self.value))


@dataclass(frozen=True)
class PlannedItem:
    """The output of `plan_item`, which stays on the workers."""

    workload: SerializedWorkload
    item: WorkItem
    result: TaskResult
    plan: TaskPlan | None = None
    """None if `plan_item` has finished the item or failed."""


def broadcast_workload(workload: SerializedWorkload) -> SerializedWorkload:
    """Return `workload`, so that it is uploaded once and all items depend on one future."""
    return workload


def plan_item(serialized: SerializedWorkload, item: WorkItem) -> PlannedItem:
    """Plan `item`. If it has at most one part, also finish it, which saves two round trips."""
    try:
        with storage.use_storage_options(serialized.storage_options):
            workload = serialized.load_workload()
            plan = workload.plan_item(item)
            if not plan:
                return PlannedItem(serialized, item, TaskResult(is_done=True))
            # This task may be on a worker that lacks the resources of the parts.
            max_part_count = 0 if workload.resources else 1
            if plan.part_count <= max_part_count and not workload.has_heavy_reduce:
                computed_parts = [
                    workload.compute_part(plan, index) for index in range(plan.part_count)
                ]
                root = workload.build_reduce(plan, parts.Parts.from_list(computed_parts))
                value = steps.run_steps(root)
                return PlannedItem(serialized, item, TaskResult(is_done=True, value=value))
            process_settings.release_free_memory()
            workload.prepare_storage(plan)
            pending_parts = (
                set(range(plan.part_count)) - parts.list_finished_parts(plan.parts_directory).keys()
            )
            result = TaskResult(
                tuple(sorted(pending_parts)),
                plan.part_count,
                has_remote_input=workload.has_remote_input(plan),
                step_dependencies=steps.index_dependencies(_build_reduce(workload, plan)),
            )
            return PlannedItem(serialized, item, result, plan)
    except Exception as error:
        return PlannedItem(serialized, item, _convert_error(error, item))


def get_plan_result(planned_item: PlannedItem) -> TaskResult:
    """Return the part of `planned_item` that the client needs."""
    return planned_item.result


def map_batches(indices: Sequence[int], planned_item: PlannedItem) -> TaskResult:
    """Compute and store the parts with `indices`, skipping those that are already stored."""
    if planned_item.plan is None:
        return planned_item.result
    batches = list(batched(indices, _PARTS_PER_PREFETCH, strict=False))
    with (
        storage.use_storage_options(planned_item.workload.storage_options),
        closing(_prefetch_inputs(planned_item, batches)) as input_contexts,
    ):
        for batch, input_context in zip(batches, input_contexts, strict=True):
            with input_context:
                for index in batch:
                    try:
                        _store_part(planned_item.workload.load_workload(), planned_item.plan, index)
                    except Exception as error:
                        return _handle_task_error(error, planned_item, index)
    return TaskResult()


def _prefetch_inputs(
    planned_item: PlannedItem, batches: Sequence[Sequence[int]]
) -> Generator[AbstractContextManager[None]]:
    """Yield the context of each of `batches`. The next is fetched while one is in use."""
    if not planned_item.result.has_remote_input or len(batches[0]) == 1:
        yield from (nullcontext() for _ in batches)
        return

    def prefetch_input(batch: Sequence[int]) -> AbstractContextManager[None]:
        try:
            return planned_item.workload.load_workload().prefetch_input(planned_item.plan, batch)
        except Exception:
            # A part's own read reports the error, with its location.
            return nullcontext()

    input_context = prefetch_input(batches[0])
    with ThreadPoolExecutor(1) as pool:
        for next_batch in batches[1:]:
            future = pool.submit(copy_context().run, prefetch_input, next_batch)
            yield input_context
            input_context = future.result()
        yield input_context


def _store_part(workload: AnyWorkload, plan: TaskPlan, index: int) -> None:
    url = parts.get_part_url(plan.parts_directory, index)
    # A concurrent run may have stored it since the plan. In an object store, the check would cost
    # two requests for every part.
    with storage.convert_storage_errors(url):
        is_stored = storage.is_local(url) and storage.path_exists(url)
    if not is_stored:
        parts.write_part(url, workload.compute_part(plan, index))


def reduce_parts(planned_item: PlannedItem) -> TaskResult:
    """Run all steps of the reduce of `planned_item`."""
    process_settings.release_free_memory()
    return _run_reduce(
        planned_item, lambda root: TaskResult(is_done=True, value=steps.run_steps(root))
    )


def reduce_step(index: int, planned_item: PlannedItem, *inputs: TaskResult) -> TaskResult:
    """Run step `index` of the reduce on the results of its dependencies, `inputs`."""
    if final_result := next((result for result in inputs if result.error or result.is_done), None):
        return final_result

    def run_step(root: steps.Step) -> TaskResult:
        step = steps.sort_steps(root)[index]
        values = (result.value for result in inputs)
        value = step.run(dict(zip(step.dependencies, values, strict=True)))
        return TaskResult(is_done=step is root, value=value)

    return _run_reduce(planned_item, run_step)


def _run_reduce(planned_item: PlannedItem, run: Callable[[steps.Step], TaskResult]) -> TaskResult:
    if (plan := planned_item.plan) is None:
        return planned_item.result
    with storage.use_storage_options(planned_item.workload.storage_options):
        try:
            return run(_build_reduce(planned_item.workload.load_workload(), plan))
        except Exception as error:
            return _handle_task_error(error, planned_item)


def _build_reduce(workload: AnyWorkload, plan: TaskPlan) -> steps.Step:
    is_local = storage.is_local(plan.parts_directory)
    stored_parts = parts.Parts(
        range(plan.part_count),
        partial(_load_valid_part, workload, plan),
        _LOCAL_PREFETCH_COUNT if is_local else _REMOTE_PREFETCH_COUNT,
        plan.parts_directory,
    )
    return workload.build_reduce(plan, stored_parts)


def _load_valid_part(
    workload: AnyWorkload, plan: TaskPlan, index: int, names: parts.TableNames
) -> parts.Part:
    """Read the tables `names` of part `index`. Recompute it if it is missing, corrupt or stale."""
    url = parts.get_part_url(plan.parts_directory, index)
    part = parts.read_part(url, names)
    if part is None or not workload.is_current(plan, part):
        if workload.is_finished(plan):
            raise RunStopped("another run has finished this slide")
        parts.write_part(url, part := workload.compute_part(plan, index))
    return part


def locate_part(index: int, planned_item: PlannedItem) -> str:
    """Return the location of part `index` as text for an error message."""
    if planned_item.plan is None:
        return ""
    return planned_item.workload.load_workload().describe_part(planned_item.plan, index)


def _handle_task_error(
    error: Exception, planned_item: PlannedItem, index: int | None = None
) -> TaskResult:
    """Convert `error` to a result, which is a success if a concurrent run finished the item.

    That run deletes the parts directory, which makes the tasks of this run fail.
    """
    plan, item = planned_item.plan, planned_item.item
    assert plan is not None
    try:
        # During an outage, another request to the store would only repeat the timeout.
        is_outage = error.__cause__ and not storage.is_local(plan.parts_directory)
        if not is_outage and planned_item.workload.load_workload().is_finished(plan):
            return TaskResult(is_done=True)
        location = "" if index is None else locate_part(index, planned_item)
        return _convert_error(error, item, location)
    except WsiError:
        return _convert_error(error, item)


def _convert_error(error: Exception, item: WorkItem, location: str = "") -> TaskResult:
    """Return a result whose picklable error names the source of `item` and `location`."""
    source, message = item.source, str(error)
    if isinstance(error, RunStopped):
        return TaskResult(error=RunStopped(message))
    if isinstance(error, FunctionError):
        return TaskResult(
            error=FunctionError(f"{source}{location}: {storage.redact_urls(message)}")
        )
    if isinstance(error, SlideError | UsageError):
        error_type = type(error) if isinstance(error, SlideError) else SlideError
        return TaskResult(error=error_type(message if source in message else f"{source}: {error}"))
    reason = f"{type(error).__name__}: {storage.describe_error(error)}"
    return TaskResult(error=SlideError(f"{source}: failed{location} ({reason})"))
