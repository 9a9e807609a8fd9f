"""Threads in the caller's process, with the part of Dask's client interface that `Driver` uses.

Importing and starting a Dask cluster would take longer than the work of a small run.
"""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from queue import PriorityQueue
from typing import Any, Self

_SHUTDOWN_TIMEOUT_S = 30


class Task(Future[Any]):
    """A call whose arguments may be other tasks, which stand for their values."""

    def __init__(self, call: partial[Any], priority: int) -> None:
        super().__init__()
        self.call, self.priority = call, priority
        self.dependents: list[Task] = []
        self.unfinished_dependency_count = 0

    @property
    def status(self) -> str:
        is_finished = self.done() and not self.cancelled() and not self.exception()
        return "finished" if is_finished else "pending"

    def release(self) -> None:
        """Cancel this task unless it has started."""
        self.cancel()

    def list_dependencies(self) -> set[Task]:
        arguments = (*self.call.args, *self.call.keywords.values())
        return {argument for argument in arguments if isinstance(argument, Task)}

    def run(self) -> None:
        call = self.call
        del self.call
        if not self.set_running_or_notify_cancel():
            return
        try:
            keywords = {name: _resolve_value(value) for name, value in call.keywords.items()}
            self.set_result(call.func(*map(_resolve_value, call.args), **keywords))
        except BaseException as error:
            self.set_exception(error)


def _resolve_value(argument: Any) -> Any:
    return argument.result() if isinstance(argument, Task) else argument


class ThreadClient:
    """Runs each task when its dependencies are done, in the order of priority and then submission.

    It is its own `ClusterMonitor`, since threads neither die nor pause. A crash ends the caller.
    """

    status, is_awaiting_restart = "running", False

    def __init__(self, thread_count: int) -> None:
        self.thread_count = thread_count
        self.task_workers: set[str] = set()
        self._queue: PriorityQueue[tuple[float, int, Task | None]] = PriorityQueue()
        self._lock, self._sequence = threading.Lock(), itertools.count()
        self._threads = [
            threading.Thread(target=self._run_tasks, daemon=True) for _ in range(thread_count)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        """Wait for the running tasks, unless one blocks, as in an outage of an object store."""
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_S
        for _thread in self._threads:
            self._queue.put((-math.inf, next(self._sequence), None))
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def submit(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        priority: int = 0,
        key: object = None,
        workers: object = None,
        resources: object = None,
        **keywords: Any,
    ) -> Task:
        task = Task(partial(function, *arguments, **keywords), priority)
        with self._lock:
            for dependency in task.list_dependencies():
                if not dependency.done():
                    dependency.dependents.append(task)
                    task.unfinished_dependency_count += 1
            self._queue_if_ready(task)
        return task

    def map(
        self, function: Callable[..., Any], values: Iterable[Any], **options: Any
    ) -> list[Task]:
        return [self.submit(function, value, **options) for value in values]

    def gather(self, tasks: Sequence[Task]) -> list[Any]:
        return [task.result() for task in tasks]

    def list_stalled_workers(self) -> list[str]:
        return []

    def _queue_if_ready(self, task: Task) -> None:
        if not task.unfinished_dependency_count:
            self._queue.put((-task.priority, next(self._sequence), task))

    def _run_tasks(self) -> None:
        while task := self._queue.get()[2]:
            task.run()
            with self._lock:
                for dependent in task.dependents:
                    dependent.unfinished_dependency_count -= 1
                    self._queue_if_ready(dependent)
                task.dependents.clear()
