"""The files of the kernel cache: ``ROOT/KERNEL-KEY/TARGET/code.nbc``.

Reading needs no lock and no write access, so a cache can be part of a container image.
"""

import hashlib
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from wsi.jit import targets
from wsi.startup import get_cache_directory

_FILE_NAME = "code.nbc"
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def read_entry(entry_name: str) -> bytes | None:
    """Return the content of `entry_name` for the fastest compatible target, or None."""
    for get_root in get_cache_directory, find_writable_root:
        for target in targets.list_compatible_targets():
            with suppress(OSError):
                data = (get_root() / entry_name / target / _FILE_NAME).read_bytes()
                checksum, content = data[:_CHECKSUM_SIZE], data[_CHECKSUM_SIZE:]
                # Corrupt or partly written machine code would crash the process.
                if checksum == hashlib.sha256(content).digest():
                    return content
    return None


def write_entry(entry_name: str, content: bytes) -> None:
    """Store `content` as `entry_name` for the current target. The caller holds the entry's lock."""
    path = get_lock_path(entry_name).with_name(_FILE_NAME)
    path.write_bytes(hashlib.sha256(content).digest() + content)


def get_lock_path(entry_name: str) -> Path:
    """Return the file that a process locks while it compiles `entry_name`."""
    return find_writable_root() / entry_name / targets.get_current_target() / "lock"


def find_writable_root() -> Path:
    """Return the configured cache directory if it is writable, or else a temporary one."""
    root = get_cache_directory()
    with suppress(OSError):
        root.mkdir(parents=True, exist_ok=True)
        if os.access(root, os.W_OK):
            return root
    return _create_fallback_root()


@cache
def _create_fallback_root() -> Path:
    """Return a temporary directory, never another user's: it holds executable code."""
    user_id = getattr(os, "getuid", int)()
    directory = Path(tempfile.gettempdir(), f"wsi-cache-{user_id}")
    directory.mkdir(0o700, exist_ok=True)
    return directory if directory.lstat().st_uid == user_id else Path(tempfile.mkdtemp())
