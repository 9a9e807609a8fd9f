"""Record the local files that a user's code reads and writes.

An audit hook reports the files that Python opens. Native loaders, such as onnxruntime, bypass it,
so `sys.monitoring` also reports calls into extension modules, and the file paths that the calling
frame holds count as read. For speed, a call site is disabled once it shows no new path.
"""

import atexit
import mmap
import os
import re
import stat
import sys
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodDescriptorType
from typing import Any

from wsi.engine import modules
from wsi.storage.digests import compute_content_digest

type _FileVersion = tuple[int, ...]

_TOOL_IDS = (4, 3)  # `sys.monitoring` assigns the others to debuggers, coverage and profilers.
_HEAP_TYPE_FLAG = 1 << 9
_MAX_PATH_LENGTH = 4096
# Code, compiler caches, system files and credentials, which libraries read for their own use.
_IGNORED_PATH = re.compile(
    r"\.(py[cd]?|so[.\d]*|dylib|dll|nb[ic]|lock|pem|crt)$"
    r"|^/(proc|sys|dev|etc|usr/(lib|share)|(var/)?run/secrets)/"
    r"|/(\.(aws|azure|config|kube|ssh)/|(\.netrc|\.env|token|stored_tokens)$)"
)
# The protobuf encoding of an `external_data` entry with the key "location", up to its length byte.
_ONNX_LOCATION = re.compile(rb"\x0a\x08location\x12([\x01-\x7f])")
_HOOK_LOCK = threading.Lock()


@dataclass
class FileAccesses:
    """The files that one block of code accessed, by the path that the code used."""

    entry_points: Collection[CodeType] = ()
    """Code that counts as the user's although it is installed."""
    read_versions: dict[str, _FileVersion] = field(default_factory=dict)
    native_paths: set[str] = field(default_factory=set)
    """The read paths that native code may have written instead."""
    written_paths: set[str] = field(default_factory=set)
    scanned_library_codes: set[CodeType] = field(default_factory=set)

    def add_read(self, value: Any, *, is_native: bool) -> bool:
        """Record a read if `value` is the path of a data file, and return whether it is."""
        path = _parse_path(value)
        if not path or not (version := _get_file_version(path)) or _is_ignored(path):
            return False
        if path not in self.read_versions:
            self.read_versions[path] = version
            if is_native:
                self.native_paths.add(path)
                for data_path in list_external_data(path):
                    self.add_read(data_path, is_native=True)
        return True

    def compute_digests(self) -> dict[str, str | None]:
        """Return the content digest of each accessed file, or None if the file is an output."""
        written_paths = set(map(os.path.abspath, self.written_paths))
        digests: dict[str, str | None] = dict.fromkeys(self.written_paths)
        for path, version in self.read_versions.items():
            if (current_version := _get_file_version(path)) is None:
                continue  # It was a temporary file.
            is_modified = current_version != version
            if os.path.abspath(path) in written_paths or (
                is_modified and path in self.native_paths
            ):
                digests[path] = None
            else:
                # The content that was read from a file that has since been replaced is unknown.
                digests[path] = "unknown" if is_modified else compute_file_digest(path)
        return digests


_current_accesses: ContextVar[FileAccesses | None] = ContextVar("accesses", default=None)


@contextmanager
def record_accesses(
    entry_points: Collection[CodeType] = (), *, rescan: bool = True
) -> Iterator[FileAccesses]:
    """Record the file accesses of the user's code on this thread.

    `rescan` enables the call sites that were disabled in earlier blocks.
    """
    with _HOOK_LOCK:
        _install_hooks()
    if rescan:
        sys.monitoring.restart_events()
    accesses = FileAccesses(entry_points)
    with _current_accesses.set(accesses):
        yield accesses


@cache
def _install_hooks() -> None:
    # Interpreter shutdown clears this module's globals while hooks can still be called.
    sys.addaudithook(partial(_handle_audit_event, _current_accesses))
    monitoring = sys.monitoring
    tool_id = next(i for i in _TOOL_IDS if monitoring.get_tool(i) is None)
    monitoring.use_tool_id(tool_id, "wsi")
    monitoring.register_callback(tool_id, monitoring.events.CALL, _handle_call)
    monitoring.set_events(tool_id, monitoring.events.CALL)
    atexit.register(monitoring.free_tool_id, tool_id)


def _handle_audit_event(
    context: ContextVar[FileAccesses | None], event: str, arguments: tuple[Any, ...]
) -> None:
    if event not in ("open", "os.rename", "sqlite3.connect"):
        return
    accesses = context.get()
    if accesses is None or not _is_called_by_user(sys._getframe(1), accesses):
        return
    if event == "os.rename" or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)):
        if path := _parse_path(arguments[event == "os.rename"]):
            accesses.written_paths.add(path)
    else:
        accesses.add_read(arguments[0], is_native=event != "open")


def _handle_call(code: CodeType, _offset: int, function: Any, first_argument: Any) -> Any:
    accesses = _current_accesses.get()
    if accesses is None or not _may_bypass_audit(function, code):
        return sys.monitoring.DISABLE
    frame = sys._getframe(1)
    if not _is_called_by_user(frame, accesses):
        return sys.monitoring.DISABLE
    previous_count = len(accesses.read_versions)
    is_loader = accesses.add_read(first_argument, is_native=True)
    for value in (*_list_unscanned_constants(code, accesses), *_list_frame_values(frame)):
        accesses.add_read(value, is_native=True)
    has_new_paths = len(accesses.read_versions) > previous_count
    return None if is_loader or has_new_paths else sys.monitoring.DISABLE


def _may_bypass_audit(function: Any, caller: CodeType) -> bool:
    """Return whether calling `function` from `caller` may open a file without an audit event."""
    if caller.co_filename.startswith((modules.WSI_DIRECTORY, "<frozen ")):
        return False
    cls = type(function)
    if cls is FunctionType:
        # Calls within a Python library are followed, but those within wsi are not.
        return bool(function.__code__.co_filename.startswith(modules.WSI_DIRECTORY))
    owner: Any = cls
    if cls is BuiltinFunctionType:
        is_method = function.__module__ is None and function.__self__ is not None
        owner = type(function.__self__) if is_method else function
    elif cls is MethodDescriptorType:
        owner = function.__objclass__
    elif issubclass(cls, type):
        owner = function
    package = str(getattr(owner, "__module__", None)).partition(".")[0]
    if package == "builtins":
        # Rust extension types have this module name too, but they are heap types.
        return bool(getattr(owner, "__flags__", 0) & _HEAP_TYPE_FLAG)
    return package == "ctypes" or package not in sys.stdlib_module_names


def _is_called_by_user(frame: FrameType | None, accesses: FileAccesses) -> bool:
    """Return whether `frame` runs for the user's code, and not for wsi or a library's import."""
    while frame:
        code = frame.f_code
        if code.co_filename.startswith(modules.WSI_DIRECTORY):
            return False
        if modules.is_user_code(code):
            return True
        if code in accesses.entry_points:
            return True
        if code.co_name == "<module>":
            return False
        frame = frame.f_back
    return False


def _list_unscanned_constants(code: CodeType, accesses: FileAccesses) -> tuple[Any, ...]:
    """Return the constants of `code`; those of a library only at its first call site.

    One function of transformers has so many of both that a scan per call site takes 15 s.
    """
    if code in accesses.scanned_library_codes:
        return ()
    if not modules.is_user_code(code):
        accesses.scanned_library_codes.add(code)
    return code.co_consts


def _list_frame_values(frame: FrameType) -> list[Any]:
    """Return the variables, attributes and dict values that `frame` may pass on."""
    names = frame.f_code.co_names
    values = list(map(frame.f_globals.get, names))
    if frame.f_code.co_name != "<module>":
        values += frame.f_locals.values()
    constants = [value for value in frame.f_code.co_consts if type(value) is str]
    for value in values.copy():
        # Other attribute access could run the code of a proxy object.
        with suppress(AttributeError, TypeError):
            is_dict = type(value) is dict
            members: Any = value if is_dict else object.__getattribute__(value, "__dict__")
            values += map(members.get, constants if is_dict else names)
    return values


def _parse_path(value: Any) -> str | None:
    if not issubclass(type(value), (str, bytes, os.PathLike)):
        return None
    with suppress(Exception):
        if len(path := os.fspath(value)) < _MAX_PATH_LENGTH:
            return os.fsdecode(path)
    return None


def _is_ignored(path: str) -> bool:
    absolute_path = os.path.abspath(path)
    is_system_file = _IGNORED_PATH.search(absolute_path.replace(os.sep, "/"))
    return bool(is_system_file) or modules.is_installed(absolute_path)


def _get_file_version(path: str) -> _FileVersion | None:
    """Return metadata that changes when `path` is written, or None if it is no regular file."""
    try:
        status = os.stat(path)
    except OSError, ValueError:
        return None
    version = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return version if stat.S_ISREG(status.st_mode) else None


def compute_file_digest(path: str) -> str | None:
    """Return a digest of the content of the local file `path`, or None if it cannot be read."""
    with suppress(OSError):
        if version := _get_file_version(path):
            return _hash_file(path, version)
    return None


@lru_cache(maxsize=1024)
def _hash_file(path: str, _version: _FileVersion) -> str:
    return compute_content_digest(path)


def list_external_data(path: str) -> list[str]:
    """Return the paths of the external weight files of `path`, if it is an ONNX model."""
    if not path.lower().endswith(".onnx"):
        return []
    with (
        suppress(OSError, ValueError),
        open(path, "rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
    ):
        names = {content[m.end() : m.end() + m[1][0]] for m in _ONNX_LOCATION.finditer(content)}
        return [os.path.join(os.path.dirname(path), os.fsdecode(name)) for name in sorted(names)]
    return []
