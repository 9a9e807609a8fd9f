"""Names of temporary files. A name identifies the writing process, so stale files can be found."""

import os
import platform
import re
import time
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

from wsi.storage.urls import compute_digest

_NAME_PATTERN = re.compile(r"\.wsi-(?:(\w+)-(\d+)-)?\w+\.tmp")
# Processes on other hosts cannot be queried, so their files expire by age.
_STALE_AFTER_S = 6 * 3600


@cache
def _get_host_id() -> str:
    with suppress(OSError):
        # Containers may share a host name while they have separate PID namespaces.
        return compute_digest(platform.node() + os.readlink("/proc/self/ns/pid"))
    return compute_digest(platform.node())


def generate_temporary_name() -> str:
    """Return a unique file name that contains the host ID and the process ID."""
    return f".wsi-{_get_host_id()}-{os.getpid()}-{uuid.uuid4().hex[:12]}.tmp"


def is_temporary(path: Path) -> bool:
    """Return whether `path` has the name of a temporary file or staging directory."""
    return bool(_NAME_PATTERN.fullmatch(path.name))


def is_stale(path: Path) -> bool:
    """Return whether `path` is a temporary file whose process has terminated."""
    match = _NAME_PATTERN.fullmatch(path.name)
    if not match:
        return False
    host_id, process_id = match.groups()
    if not host_id:
        return True
    if host_id == _get_host_id():
        import psutil

        return not psutil.pid_exists(int(process_id))
    return time.time() - path.stat().st_mtime > _STALE_AFTER_S
