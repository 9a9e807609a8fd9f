"""The cache key of a kernel: a digest of everything that determines its machine code.

Numba's own key omits called functions and global constants, and includes the installation path.
"""

import hashlib
import inspect
import linecache
import platform
import sys
from collections.abc import Callable, Iterator
from enum import Enum
from functools import cache
from types import CodeType
from typing import Any

import llvmlite
import numba
import numpy as np

_CACHE_FORMAT = 1


def compute_cache_key(function: Callable[..., Any], signature: str, options: dict[str, Any]) -> str:
    """Return the key of `function`, compiled for `signature` with `options`, for any CPU target."""
    components = [
        _CACHE_FORMAT,
        (sys.platform, platform.machine(), platform.python_version(), sys.implementation.cache_tag),
        (numba.__version__, llvmlite.__version__, np.__version__),
        (int(numba.config.OPT), numba.config.BOUNDSCHECK, numba.config.USING_SVML),
        (function.__module__, function.__qualname__, signature, _list_options(options)),
        *_list_dependencies(function, set()),
    ]
    return hashlib.sha256(repr(components).encode()).hexdigest()[:16]


def _list_dependencies(value: Any, visited: set[Any]) -> Iterator[object]:
    """Yield the code and constants that Numba compiles in for `value`, following references."""
    if numba.extending.is_jitted(value):
        yield _list_options(value.targetoptions)
    value = getattr(value, "__wrapped__", value)
    if inspect.isfunction(value) and value not in visited:
        visited.add(value)
        # The source covers the overloads and types that a module registers with Numba.
        yield _compute_source_digest(value.__code__.co_filename)
        closure = tuple(cell.cell_contents for cell in value.__closure__ or ())
        yield from _list_dependencies((value.__code__, value.__defaults__, closure), visited)
        for referenced_value in _resolve_names(value.__globals__, _collect_names(value.__code__)):
            yield from _list_dependencies(referenced_value, visited)
    elif inspect.iscode(value):
        yield value.co_code, value.co_names
        yield from _list_dependencies(value.co_consts, visited)
    elif isinstance(value, tuple):
        yield len(value)
        for item in value:
            yield from _list_dependencies(item, visited)
    elif isinstance(value, np.ndarray | np.generic):
        yield value.dtype.str, value.shape, value.tobytes()
    elif isinstance(value, int | float | complex | str | bytes | slice | np.dtype | Enum | None):
        yield value
    elif inspect.isclass(value):
        yield value.__name__, getattr(value, "_fields", ())


@cache
def _compute_source_digest(path: str) -> str:
    return hashlib.sha256("".join(linecache.getlines(path)).encode()).hexdigest()


def _list_options(options: dict[str, Any]) -> list[tuple[str, Any]]:
    """Return Numba's `options` in an order that does not depend on the hash seed."""
    return [
        (name, sorted(value) if isinstance(value, set) else value)
        for name, value in sorted(options.items())
    ]


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    return set(code.co_names).union(*map(_collect_names, filter(inspect.iscode, code.co_consts)))


def _resolve_names(namespace: dict[str, Any], names: set[str]) -> Iterator[object]:
    """Yield the values of `names` in `namespace` and in its modules, as in ``colors.RED``."""
    for name in sorted(names & namespace.keys()):
        value = namespace[name]
        if not inspect.ismodule(value):
            yield value
        elif value is not np and value is not numba:
            yield from _resolve_names(vars(value), names - {name})
