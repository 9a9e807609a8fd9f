"""Find the GPUs of this host, and run the code that uses one on a single thread per process."""

import os
import subprocess
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import takewhile

RESOURCE = "GPU"
"""The Dask resource of tasks that use a GPU. A worker has one unit per task that may feed it."""

_QUERY_COMMAND = ("nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader")
_QUERY_TIMEOUT_S = 60
_GPU_THREAD = ThreadPoolExecutor(1, "wsi-gpu")


def list_gpus() -> list[str]:
    """Return the value of CUDA_VISIBLE_DEVICES that selects each NVIDIA GPU of this process.

    It does not initialize CUDA, which would allocate GPU memory in the caller's process.
    """
    try:
        uuids = subprocess.check_output(
            _QUERY_COMMAND, text=True, timeout=_QUERY_TIMEOUT_S, stderr=subprocess.DEVNULL
        ).split()
    except OSError, subprocess.SubprocessError:
        return []
    if (selection := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return uuids

    def is_valid(name: str) -> bool:
        return int(name) < len(uuids) if name.isdecimal() else name.startswith(("GPU-", "MIG-"))

    # CUDA ignores the first invalid entry and all that follow it.
    return list(takewhile(is_valid, map(str.strip, selection.split(","))))


def is_requested(resources: Mapping[str, float] | None) -> bool:
    """Return whether tasks with the Dask `resources` use a GPU."""
    return bool(resources and resources.get(RESOURCE))


def call_on_gpu_thread[T](function: Callable[..., T], *arguments: object) -> T:
    """Call `function` on this process's GPU thread, after the calls that are already queued.

    The tasks of a worker decode concurrently, and share one model. A lock would serialize their
    calls too, but PyTorch's gradient mode and the CUDA libraries' workspaces are per thread.
    """
    return _GPU_THREAD.submit(copy_context().run, function, *arguments).result()
