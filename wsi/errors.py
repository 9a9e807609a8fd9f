"""User-facing exceptions. Each message is one line that names the cause and the remedy."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar, Literal


class WsiError(Exception):
    """Base class of all exceptions that this package raises deliberately."""


class UsageError(WsiError, ValueError):
    """An argument or input is invalid. Nothing was run."""


class CorrectionConflictError(UsageError):
    """A correction is already in the state that the request would put it in."""


class SlideError(WsiError):
    """One slide cannot be analysed. The run continues with the other slides."""

    code: ClassVar[Literal["not_found", "unavailable"] | None] = None
    """The stored `error_code` of the slide's attempt."""


class SlideNotFoundError(SlideError):
    """The store is reachable and reports that a file of the slide does not exist."""

    code = "not_found"


class SlideUnavailableError(SlideError):
    """The store of a slide did not respond until the retries ended. A later run may succeed."""

    code = "unavailable"


class RunStopped(WsiError):
    """The result store or the cluster is unavailable. Repeating the command resumes the run."""


class FunctionError(WsiError):
    """A user-supplied function raised an exception. The message includes its traceback."""


def check_worker_count(workers: int | None) -> None:
    """Raise `UsageError` unless `workers` is None or at least 1."""
    if workers is not None and workers < 1:
        raise UsageError(f"workers must be at least 1, not {workers}")


def format_missing_extra_message(feature: str, extra: str) -> str:
    """Return an error message with the pip command that installs `extra`, which `feature` needs.

    The command lists the extra's requirements, because "wsi" on PyPI is an unrelated package.
    """
    import re
    from importlib import metadata

    def iter_requirements(extra: str) -> Iterator[str]:
        for line in metadata.requires("wsi") or ():
            requirement, _, marker = line.partition(";")
            if re.search(rf"extra == ['\"]{extra}['\"]", marker):
                if self_reference := re.fullmatch(r"wsi\[(.*)\]", requirement.strip()):
                    for nested_extra in self_reference[1].split(","):
                        yield from iter_requirements(nested_extra.strip())
                else:
                    yield requirement.strip()

    try:
        requirements = sorted(set(iter_requirements(extra)))
    except metadata.PackageNotFoundError:
        requirements = []
    # A checkout that was never installed has no package metadata.
    pip_arguments = " ".join(f'"{name}"' for name in requirements or [f".[{extra}]"])
    return f'{feature} needs the "{extra}" extra: run pip install {pip_arguments}'


@contextmanager
def wrap_user_exceptions() -> Iterator[None]:
    """Convert exceptions from user code to `FunctionError`, with the traceback as text."""
    try:
        yield
    except WsiError:
        raise
    except Exception as error:
        summary = " ".join(f"{type(error).__name__}: {error}".split())
        raise FunctionError(f"{summary}\n{traceback.format_exc()}") from error
