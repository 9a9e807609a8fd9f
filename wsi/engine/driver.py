"""The client loop, which submits the tasks of each slide and collects their results."""

import logging
import signal
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from wsi import storage
from wsi.engine import tasks
from wsi.engine.progress import Progress
from wsi.engine.serialization import SerializedWorkload
from wsi.engine.tasks import TaskResult
from wsi.engine.workload import WorkItem
from wsi.errors import RunStopped, SlideError

if TYPE_CHECKING:
    from distributed import Client, Future

    from wsi.engine.monitor import ClusterMonitor

type _ResultHandler = Callable[[TaskResult], None]

# With this queue depth, no worker thread waits for the client.
_TASKS_PER_THREAD = 3
# The scheduler spends 1-2 ms on a task, and the fastest part takes 0.1 s.
_THREADS_PER_EXTRA_PART = 100
_MAX_PREFETCHING_PARTS = 12
_MIN_THREADS_FOR_STEPS = 4
_MAX_CRASH_COUNT = 1
_log = logging.getLogger("wsi")


def compute_parts_per_task(thread_count: int, remaining_part_count: int) -> int:
    """Return the number of parts that one task computes.

    It grows with `thread_count` to reduce the scheduler's load, provided that every thread still
    gets `_TASKS_PER_THREAD` tasks.
    """
    upper_limit = remaining_part_count // (_TASKS_PER_THREAD * thread_count)
    return max(min(1 + thread_count // _THREADS_PER_EXTRA_PART, upper_limit), 1)


def group_for_prefetching(
    indices: Sequence[int], thread_count: int, later_part_count: int
) -> list[tuple[int, ...]]:
    """Divide `indices` into tasks of several parts, since a task waits for input only once.

    Tasks shrink as the run nears its end, `later_part_count` parts after these, so that all threads
    finish together.
    """
    groups, start = [], 0
    while start < len(indices):
        fair_size = (len(indices) - start + later_part_count) // (2 * thread_count)
        size = max(min(fair_size, _MAX_PREFETCHING_PARTS), 1)
        groups.append(tuple(indices[start : start + size]))
        start += size
    return groups


@dataclass(eq=False)
class _SlideState:
    """The scheduling state of one work item."""

    item: WorkItem
    priority: int
    is_isolated: bool = False
    """Its tasks run one at a time on an otherwise idle cluster, to attribute a crash."""
    needs_isolation: bool = False
    """A worker died while one of its tasks was assigned to it."""
    plan_future: Any = None
    queued_parts: deque[int] = field(default_factory=deque)
    has_parts: bool = True
    has_remote_input: bool = False
    step_dependencies: tuple[tuple[int, ...], ...] = ()
    step_futures: list[Any] = field(default_factory=list)
    """The futures of the steps of the reduce, except the last. Their values stay on the workers."""
    handler_by_future: dict[Any, _ResultHandler] = field(default_factory=dict)
    part_index: int | None = None
    """The first of the parts that were submitted last."""
    allowed_workers: set[str] = field(default_factory=set)
    """Empty if any worker may run its tasks."""
    crash_count: int = 0

    def list_futures(self) -> list[Any]:
        return [*self.handler_by_future, *self.step_futures, self.plan_future]


@dataclass
class Driver:
    """Runs work items on a cluster, and reschedules them when a worker dies or pauses."""

    client: Client
    """Or a `ThreadClient`, which is then the `monitor` too."""
    monitor: ClusterMonitor
    workload: SerializedWorkload
    progress: Progress
    on_item_end: Callable[[WorkItem, TaskResult], None]
    resources: dict[str, float] | None = None
    crash_errors: tuple[type[Exception], ...] = ()
    """The errors that a future raises if its worker died."""
    extra_task_count: int = 0
    """Additional tasks to keep queued, because an adaptive cluster scales by its queue length."""
    abort_event: threading.Event = field(default_factory=threading.Event)
    """When it is set, `run_items` returns without finishing the remaining items."""

    def __post_init__(self) -> None:
        self._active: set[_SlideState] = set()
        self._waiting: deque[_SlideState] = deque()
        self._isolation_queue: deque[_SlideState] = deque()
        self._finished: SimpleQueue[tuple[_SlideState, Future[Any]]] = SimpleQueue()
        self._workload_future: Any = None

    def run_items(self, items: Sequence[WorkItem]) -> None:
        """Run `items` in order of priority, and call `on_item_end` for each."""
        self._waiting.extend(_SlideState(item, priority=-i) for i, item in enumerate(items))
        try:
            with _record_sigint() as interrupted:
                while self._has_slides() and not self.abort_event.is_set():
                    self._start_waiting_slides()
                    self._collect_results()
                    self._reschedule_slides(self.monitor.list_stalled_workers())
                    self._recover_orphaned_slides()
                    if interrupted.is_set():
                        raise KeyboardInterrupt
        finally:
            for slide in list(self._active):
                self._release_slide(slide)
            if self._workload_future is not None:
                self._workload_future.release()

    def _has_slides(self) -> bool:
        return bool(self._waiting or self._active or self._isolation_queue)

    def _start_waiting_slides(self) -> None:
        if self.monitor.is_awaiting_restart:
            return
        if self._isolation_queue or any(slide.is_isolated for slide in self._active):
            if not self._active:
                # The crash may have failed the workload's future too.
                self._workload_future = None
                self._start_slide(self._isolation_queue.popleft())
            return
        if self._waiting:
            task_count = sum(len(slide.handler_by_future) for slide in self._active)
            capacity = _TASKS_PER_THREAD * self.monitor.thread_count + self.extra_task_count
            for _ in range(min(capacity - task_count, len(self._waiting))):
                self._start_slide(self._waiting.popleft())

    def _collect_results(self) -> None:
        """Wait up to 1 s for a task to finish, and handle the results of all finished tasks."""
        try:
            finished = [self._finished.get(timeout=1)]
        except Empty:
            if self.client.status != "running":
                raise CancelledError("the connection closed") from None
            self.progress.refresh_display()
            return
        finished += [self._finished.get() for _ in range(self._finished.qsize())]
        result_by_future = self._gather_results(
            [future for slide, future in finished if future in slide.handler_by_future]
        )
        for slide, future in finished:
            self._collect_result(slide, future, result_by_future.get(future))

    def _gather_results(self, futures: list[Future[Any]]) -> dict[Future[Any], TaskResult]:
        """Return results of `futures` from one request, not a round trip for each."""
        futures = [future for future in futures if future.status == "finished"]
        # If a worker was lost meanwhile, each future reports its own error.
        with suppress(*self.crash_errors, CancelledError):
            return dict(zip(futures, self.client.gather(futures), strict=True))
        return {}

    def _collect_result(
        self, slide: _SlideState, future: Future[Any], gathered_result: TaskResult | None
    ) -> None:
        if (handler := slide.handler_by_future.pop(future, None)) is None:
            return
        try:
            result: TaskResult = gathered_result or future.result()
        except self.crash_errors:
            self._handle_killed_worker(slide)
        except OSError, CancelledError:
            raise
        except Exception as error:
            raise RunStopped(
                f"a worker could not run a task ({storage.describe_error(error)})"
            ) from error
        else:
            self._handle_result(slide, result, handler)
        finally:
            future.release()

    def _handle_result(
        self, slide: _SlideState, result: TaskResult, handler: _ResultHandler
    ) -> None:
        if isinstance(result.error, RunStopped):
            raise result.error
        if result.error or result.is_done:
            self._finish_slide(slide, result)
        else:
            handler(result)

    def _reschedule_slides(self, stalled_workers: list[str]) -> None:
        """Restart the slides that have tasks on `stalled_workers`, which get no new tasks."""
        if not stalled_workers:
            return
        keys_by_worker = self.client.processing(stalled_workers)
        blocked_keys = {key for keys in keys_by_worker.values() for key in keys}
        blocked_slides = [
            slide
            for slide in (self._active if blocked_keys else ())
            if any(
                future.key in blocked_keys
                for future in (*slide.list_futures(), self._workload_future)
            )
        ]
        if blocked_slides:
            _log.warning(
                "%s is paused for lack of memory; rescheduling its tasks", stalled_workers[0]
            )
            self._workload_future = None
        for slide in blocked_slides:
            self._release_slide(slide)
            self._start_slide(_SlideState(slide.item, slide.priority, slide.is_isolated))

    def _recover_orphaned_slides(self) -> None:
        """Isolate or fail each slide whose allowed workers have all died; it would never run."""
        if self.monitor.is_awaiting_restart:
            return
        for slide in list(self._active):
            allowed_workers = slide.allowed_workers
            if not allowed_workers or not allowed_workers.isdisjoint(self.monitor.task_workers):
                continue
            self._release_slide(slide)
            self._workload_future = None
            if slide.crash_count < _MAX_CRASH_COUNT:
                self._isolate_slide(slide, slide.crash_count + slide.is_isolated)
            else:
                self._fail_crashing_slide(slide, "")

    def _isolate_slide(self, slide: _SlideState, crash_count: int = 0) -> None:
        self._isolation_queue.append(
            _SlideState(slide.item, slide.priority, is_isolated=True, crash_count=crash_count)
        )

    def _get_scheduling_options(self, slide: _SlideState) -> dict[str, Any]:
        return {"priority": slide.priority, "workers": slide.allowed_workers or None}

    def _submit_task(self, slide: _SlideState, function: Callable[..., Any], *args: Any) -> Any:
        key = f"{function.__name__}-{uuid.uuid4().hex}"
        return self.client.submit(function, *args, key=key, **self._get_scheduling_options(slide))

    def _register_handler(self, slide: _SlideState, future: Any, handler: _ResultHandler) -> None:
        slide.handler_by_future[future] = handler
        future.add_done_callback(lambda finished: self._finished.put((slide, finished)))

    def _start_slide(self, slide: _SlideState) -> None:
        self._active.add(slide)
        slide.allowed_workers = self.monitor.task_workers
        if self._workload_future is None:
            self._workload_future = self._submit_task(
                slide, tasks.broadcast_workload, self.workload
            )
        slide.plan_future = self._submit_task(
            slide, tasks.plan_item, self._workload_future, slide.item
        )
        future = self._submit_task(slide, tasks.get_plan_result, slide.plan_future)
        self._register_handler(slide, future, partial(self._handle_plan_result, slide))

    def _handle_plan_result(self, slide: _SlideState, result: TaskResult) -> None:
        self.progress.start_item(slide.item.name, result.part_count, len(result.pending_parts))
        slide.queued_parts = deque(result.pending_parts)
        slide.has_parts = result.part_count > 0
        slide.has_remote_input = result.has_remote_input
        slide.step_dependencies = result.step_dependencies
        self._submit_next_tasks(slide)

    def _handle_map_result(self, slide: _SlideState, part_count: int, _: TaskResult) -> None:
        self.progress.advance(slide.item.name, part_count)
        self._submit_next_tasks(slide)

    def _submit_next_tasks(self, slide: _SlideState) -> None:
        if slide.queued_parts:
            self._submit_map_tasks(slide, 1 if slide.is_isolated else len(slide.queued_parts))
        elif not slide.handler_by_future and slide.needs_isolation:
            self._release_slide(slide)
            self._isolate_slide(slide)
        elif not slide.handler_by_future:
            slide.part_index = None
            self._register_handler(slide, self._submit_reduce(slide), lambda _: None)

    def _submit_reduce(self, slide: _SlideState) -> Any:
        """Submit the reduce of `slide`, and return its future.

        Its steps are separate tasks only if threads would be idle, since their values are copied
        between workers.
        """
        slide_count = len(self._waiting) + len(self._active)
        # Without parts, the steps are the only work that threads can share.
        threads_per_slide = _MIN_THREADS_FOR_STEPS if slide.has_parts else 2
        has_idle_threads = self.monitor.thread_count >= threads_per_slide * slide_count
        if len(slide.step_dependencies) < 2 or slide.is_isolated or not has_idle_threads:
            return self._submit_task(slide, tasks.reduce_parts, slide.plan_future)
        for index, dependencies in enumerate(slide.step_dependencies):
            inputs = (slide.step_futures[dependency] for dependency in dependencies)
            slide.step_futures.append(
                self._submit_task(slide, tasks.reduce_step, index, slide.plan_future, *inputs)
            )
        return slide.step_futures.pop()

    def _submit_map_tasks(self, slide: _SlideState, part_count: int) -> None:
        indices = [slide.queued_parts.popleft() for _ in range(part_count)]
        slide.part_index, key_prefix = indices[0], f"map_batches-{uuid.uuid4().hex}"
        # The estimate assumes that every remaining slide has as many parts as this one.
        remaining_part_count = part_count * (len(self._waiting) + len(self._active))
        thread_count = self.monitor.thread_count
        if slide.has_remote_input:
            groups = group_for_prefetching(indices, thread_count, remaining_part_count - part_count)
        else:
            group_size = compute_parts_per_task(thread_count, remaining_part_count)
            groups = list(batched(indices, group_size, strict=False))
        futures = self.client.map(
            tasks.map_batches,
            groups,
            planned_item=slide.plan_future,
            key=[(key_prefix, group[0]) for group in groups],
            resources=self.resources,
            **self._get_scheduling_options(slide),
        )
        for future, group in zip(futures, groups, strict=True):
            handler = partial(self._handle_map_result, slide, len(group))
            self._register_handler(slide, future, handler)

    def _handle_killed_worker(self, slide: _SlideState) -> None:
        """Fail `slide` if it ran in isolation; otherwise schedule an isolated retry.

        Dask also raises `KilledWorker` for tasks that were only queued on the worker that died.
        """
        if not slide.is_isolated:
            slide.needs_isolation = True
            self._submit_next_tasks(slide)
            return
        location = ""
        if slide.part_index is not None and not slide.allowed_workers:
            arguments = slide.part_index, slide.plan_future
            location = self._submit_task(slide, tasks.locate_part, *arguments).result()
        self._fail_crashing_slide(slide, location)

    def _fail_crashing_slide(self, slide: _SlideState, location: str) -> None:
        cause = "a crash, or insufficient memory: try a smaller --tile"
        message = f"{slide.item.source}: the slide killed its worker repeatedly{location} ({cause})"
        self._finish_slide(slide, TaskResult(error=SlideError(message)))

    def _finish_slide(self, slide: _SlideState, result: TaskResult) -> None:
        self._release_slide(slide)
        self.on_item_end(slide.item, result)
        self.progress.finish_item(slide.item.name, failed=bool(result.error))

    def _release_slide(self, slide: _SlideState) -> None:
        self._active.discard(slide)
        for future in slide.list_futures():
            future.release()
        slide.handler_by_future.clear()


@contextmanager
def _record_sigint() -> Iterator[threading.Event]:
    """Yield an event that SIGINT sets in addition to raising `KeyboardInterrupt`.

    Python discards an exception raised in a finalizer, such as that of a future. A custom signal
    handler is not replaced.
    """
    interrupted = threading.Event()

    def handle_signal(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield interrupted
        return
    signal.signal(signal.SIGINT, handle_signal)
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
