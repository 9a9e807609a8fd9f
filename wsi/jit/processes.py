"""Subprocesses that compile kernels, since Numba compiles one function at a time per process."""

import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

# Each process repeats the imports and the compilation of shared subroutines.
_MAX_PROCESSES = 8


@dataclass(eq=False)
class _BackgroundPool:
    unstarted_count: int
    stack: ExitStack


_background_pools: list[_BackgroundPool] = []


@contextmanager
def start_compilers(
    module_names: Collection[str],
    process_count: int,
    environment: Mapping[str, str],
    stderr: int | None = None,
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """Yield processes that share the compilation of the kernels in `module_names`.

    They get the additional variables `environment`, and are killed when the context exits.
    """
    command = [sys.executable, "-P", "-m", "wsi.jit", *sorted(module_names)]
    variables = {**os.environ, **environment, "PYTHONPATH": os.pathsep.join(sys.path)}
    with ExitStack() as stack:
        processes = []
        for _ in range(min(process_count, _MAX_PROCESSES)):
            process = subprocess.Popen(command, stderr=stderr, env=variables)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        yield processes


@contextmanager
def enable_parallel_compilation(core_count: int) -> Iterator[None]:
    """Let the first cache miss in this context compile all imported kernels on `core_count` cores.

    In nested contexts, the outermost applies.
    """
    with ExitStack() as stack:
        _background_pools.append(pool := _BackgroundPool(core_count - 1, stack))
        stack.callback(_background_pools.remove, pool)
        yield


def start_background_compilers(module_names: Collection[str]) -> None:
    """Start the processes that `enable_parallel_compilation` permits, unless they were started."""
    for pool in _background_pools[:1]:
        process_count, pool.unstarted_count = pool.unstarted_count, 0
        # Importing a user's script would run it.
        package_modules = [name for name in module_names if name.startswith("wsi.")]
        # A kernel that fails to compile there raises its error here, if it is called.
        pool.stack.enter_context(
            start_compilers(package_modules, process_count, {}, subprocess.DEVNULL)
        )
