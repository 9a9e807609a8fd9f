"""Divide the cores of this host into worker processes and threads."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from wsi.engine import gpus
from wsi.engine.host import BYTES_PER_WORKER, MEMORY_LIMIT

# Decoding holds the GIL for about a fifth of its time, so further threads would mostly wait.
_MAX_THREADS_PER_PROCESS = 8
# A small model can be faster than one process decodes, and its copies need little GPU memory.
_SMALL_MODEL_BYTES, _MAX_PROCESSES_PER_GPU, _MIN_THREADS_PER_PROCESS = 2**29, 3, 4


class WorkerLayout(NamedTuple):
    """The processes of a local cluster."""

    process_count: int
    thread_count: int
    """The number of tasks that each process runs concurrently."""
    resources: dict[str, float]
    """The Dask resources of each process."""
    gpu_names: tuple[str, ...] = ()
    """The CUDA_VISIBLE_DEVICES of each process, or empty to leave that variable unchanged."""

    @property
    def preload_script(self) -> str:
        """A Dask preload script that restricts each worker, also after a restart, to its GPU."""
        return (
            "import os\ndef dask_setup(worker):\n"
            f"    if names := {self.gpu_names!r}:\n"
            "        os.environ['CUDA_VISIBLE_DEVICES'] = names[int(worker.name)]\n"
        )


def plan_workers(
    core_count: int, resources: Mapping[str, float] | None, state_bytes: int = 0
) -> WorkerLayout:
    """Return the layout that uses `core_count` cores for tasks that need `resources`.

    It is one process per core, with two exceptions in which threads share a process: there is one
    process per GPU, or a few for a small model, and there are no more processes than can each hold
    a model of `state_bytes`, which is 0 if its size is unknown.
    """
    gpu_names = tuple(gpus.list_gpus()[:core_count]) if gpus.is_requested(resources) else ()
    process_count, thread_count = core_count, 1
    if gpu_names:
        if 0 < state_bytes <= _SMALL_MODEL_BYTES:
            copy_count = core_count // len(gpu_names) // _MIN_THREADS_PER_PROCESS
            gpu_names *= min(max(copy_count, 1), _MAX_PROCESSES_PER_GPU)
        process_count = len(gpu_names)
        thread_count = min(math.ceil(core_count / process_count), _MAX_THREADS_PER_PROCESS)
    elif state_bytes:
        # Loading holds two copies of the weights, and each thread needs its usual memory.
        spare_bytes = MEMORY_LIMIT - core_count * BYTES_PER_WORKER / 2
        max_process_count = max(spare_bytes // (2 * state_bytes + BYTES_PER_WORKER / 2), 1)
        thread_count = math.ceil(core_count / max_process_count)
        process_count = core_count // thread_count
    worker_resources = {name: amount * thread_count for name, amount in (resources or {}).items()}
    return WorkerLayout(process_count, thread_count, worker_resources, gpu_names)
