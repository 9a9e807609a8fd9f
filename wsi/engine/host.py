"""The cores and memory that this process may use.

Dask has the same two values, but importing it takes a fifth of the time of a small run.
"""

import math
import os
import sys
from pathlib import Path

import psutil

BYTES_PER_WORKER = 1.5 * 2**30
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# The files of cgroup version 2, then 1. A CPU limit is a quota and then a period.
_MEMORY_FILES = "memory.max", "memory.high", "memory/memory.limit_in_bytes"
_CPU_FILES = ("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")


def _read_limits(*paths: Path) -> list[int]:
    """Return the numbers in `paths`, or an empty list if a file is missing or sets no limit."""
    try:
        words = [word for path in paths for word in path.read_text().split()]
    except OSError:
        return []
    return list(map(int, words)) if all(map(str.isdecimal, words)) else []


def _list_cgroups(root: Path, membership_file: Path) -> list[Path]:
    """Return the directory of this process's version 2 cgroup and its ancestors up to `root`."""
    lines = membership_file.read_text().splitlines() if membership_file.exists() else []
    group = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    return [root / path for path in (group, *group.parents)]


def read_host_limits(
    root: Path = _CGROUP_ROOT, membership_file: Path = Path("/proc/self/cgroup")
) -> tuple[int, int]:
    """Return the core count and the memory in bytes that CPU affinity and cgroups allow."""
    core_counts, byte_counts = [os.process_cpu_count() or 1], [psutil.virtual_memory().total]
    for directory in _list_cgroups(root, membership_file):
        for names in _CPU_FILES:
            if quota_and_period := _read_limits(*(directory / name for name in names)):
                core_counts.append(math.ceil(quota_and_period[0] / quota_and_period[1]))
        for name in _MEMORY_FILES:
            byte_counts += _read_limits(directory / name)
    if sys.platform != "win32":
        import resource

        # Slurm passes on its memory allocation in this limit.
        byte_counts.append(resource.getrlimit(resource.RLIMIT_RSS)[1])
    return min(core_counts), min(count for count in byte_counts if count > 0)


CPU_COUNT, MEMORY_LIMIT = read_host_limits()


def count_usable_cores() -> int:
    """Return the worker count that CPU affinity, cgroup limits and memory allow."""
    return int(max(min(CPU_COUNT, MEMORY_LIMIT // BYTES_PER_WORKER), 1))
