"""Thread pool and memory allocator settings of a process that runs tasks."""

import ctypes
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import cv2
import pyarrow as pa
import threadpoolctl

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_thread_limits: list[Any] = []


def prepare_process() -> None:
    """Limit library thread pools to one thread, and make glibc retain freed memory."""
    # Dask already runs one task per core.
    cv2.setNumThreads(1)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    _thread_limits.append(_find_thread_pools(len(sys.modules)).limit(limits=1))
    # Dask configures glibc to release freed memory immediately. The page faults for the arrays
    # of each tile would then take a quarter of the run time.
    if _GLIBC:
        _GLIBC.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 128 * 2**20)
        # Without this, glibc releases each empty 64 MB thread heap regardless of the thresholds.
        _GLIBC.mallopt(_TOP_PAD, 64 * 2**20)


@lru_cache(maxsize=1)
def _find_thread_pools(_module_count: int) -> threadpoolctl.ThreadpoolController:
    """Scan the loaded libraries, again only after an import, which may have loaded another."""
    return threadpoolctl.ThreadpoolController()


def release_free_memory() -> None:
    """Release retained memory to the OS, between phases that allocate arrays of different sizes."""
    pa.default_memory_pool().release_unused()
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def restore_thread_pools() -> Iterator[None]:
    """Restore the thread pool sizes on exit, because tasks may run in the caller's process."""
    previous_thread_count = cv2.getNumThreads()
    torch = sys.modules.get("torch")
    torch_thread_count = torch and torch.get_num_threads()
    try:
        yield
    finally:
        cv2.setNumThreads(previous_thread_count)
        while _thread_limits:
            _thread_limits.pop().restore_original_limits()
        if torch:
            torch.set_num_threads(torch_thread_count)
