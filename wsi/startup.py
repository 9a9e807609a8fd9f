"""Settings that shorten the startup of a process, and the directory of its compiled code."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def get_cache_directory() -> Path:
    """Return the directory of compiled kernels and templates, which may be read-only."""
    import platformdirs

    return Path(os.environ.get("WSI_CACHE_DIR") or platformdirs.user_cache_dir("wsi"))


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Suspend the cycle collector for imports, whose objects it would scan repeatedly."""
    if not gc.isenabled():
        yield
        return
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count and not gc.get_freeze_count():
            # This moves all objects to the oldest generation without scanning them.
            gc.freeze()
            gc.unfreeze()
        gc.enable()


def tune_own_process() -> None:
    """Reduce startup and exit time with global settings. Never call it in a caller's process."""
    # Dask runs one task per core, so a BLAS thread pool would only add startup time.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if sys.platform == "linux":
        # glibc reuses the memory that arrays freed, where Arrow's own pool would map new pages.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    # Imports create many long-lived objects. Scanning them in every garbage collection and at
    # exit would take a quarter of a short run.
    gc.set_threshold(50_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    # Triton, which PyTorch's GPU builds import, reports each of its uncollected objects as a leak.
    if "triton" not in sys.modules:
        gc.freeze()
