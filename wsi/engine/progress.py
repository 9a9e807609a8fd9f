"""Report progress as a bar on a terminal, and as log lines elsewhere."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import wraps
from typing import Self

from rich import progress
from rich.console import Console

_LOG_INTERVAL_S = 15
_MAX_ESTIMATE_S = 365 * 86400
_log = logging.getLogger("wsi")


def format_remaining_time(elapsed_s: float, completed: float, remaining: float) -> str:
    """Format the time that the `remaining` work takes at the rate `completed / elapsed_s`.

    Return "unknown" for a year or more, which results when `completed` is a rounding error.
    """
    seconds = elapsed_s * max(remaining, 0) / completed if completed > 0 else _MAX_ESTIMATE_S
    return str(timedelta(seconds=round(seconds))) if 0 <= seconds < _MAX_ESTIMATE_S else "unknown"


def _suppress_exceptions[**P](method: Callable[P, None]) -> Callable[P, None]:
    @wraps(method)
    def call_method(*args: P.args, **kwargs: P.kwargs) -> None:
        with suppress(Exception):
            method(*args, **kwargs)

    return call_method


class Progress:
    """Counts finished items; an item in progress counts as the fraction of its finished parts.

    Its methods suppress exceptions, so that a display error cannot stop a run.
    """

    def __init__(self, title: str, total: int, unit: str = "slides") -> None:
        self._title, self._total, self._unit = title, total, unit
        self._part_counts: dict[str, list[int]] = {}
        self._finished_count, self._resumed_amount = 0, 0.0
        self._start_time = self._last_log_time = time.monotonic()
        console = Console(stderr=True)
        self._bar = progress.Progress(
            title,
            progress.BarColumn(),
            "{task.description}",
            console=console,
            transient=True,
            disable=not (console.is_terminal or console.is_jupyter),
        )
        self._task_id = self._bar.add_task("starting", total=total)

    def __enter__(self) -> Self:
        with suppress(Exception):
            if not self._bar.disable:
                self._bar.start()
        return self

    @_suppress_exceptions
    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    @_suppress_exceptions
    def start_item(self, name: str, part_count: int, pending_count: int) -> None:
        """Register item `name`, of whose `part_count` parts `pending_count` are not yet stored."""
        stored_count = part_count - pending_count
        if name not in self._part_counts and stored_count > 0:
            _log.info("%s: resuming with %d of %d parts done", name, stored_count, part_count)
            self._resumed_amount += 1 - pending_count / part_count
        self._part_counts[name] = [stored_count, part_count]
        self.refresh_display()

    @_suppress_exceptions
    def advance(self, name: str, part_count: int = 1) -> None:
        """Count `part_count` more finished parts of item `name`."""
        self._part_counts[name][0] += part_count
        self.refresh_display()

    @_suppress_exceptions
    def finish_item(self, name: str | None = None, *, failed: bool = False) -> None:
        """Count one more finished item."""
        self._part_counts.pop(name or "", None)
        self._finished_count += 1
        if name and not failed and self._bar.disable:
            _log.info(
                "%s: %s done (%d of %d)", name, self._title, self._finished_count, self._total
            )
        self.refresh_display()

    @_suppress_exceptions
    def refresh_display(self) -> None:
        """Update the bar, or log a line if `_LOG_INTERVAL_S` has passed since the last one."""
        now = time.monotonic()
        fractions = (finished / (total or 1) for finished, total in self._part_counts.values())
        completed = self._finished_count + sum(fractions)
        estimate = format_remaining_time(
            now - self._start_time, completed - self._resumed_amount, self._total - completed
        )
        text = (
            f"{completed / self._total:.0%}, {self._finished_count} of "
            f"{self._total} {self._unit}, time left {estimate}"
        )
        self._bar.update(self._task_id, completed=completed, description=text)
        if self._bar.disable and now - self._last_log_time > _LOG_INTERVAL_S:
            self._last_log_time = now
            _log.info("%s: %s", self._title, text)
