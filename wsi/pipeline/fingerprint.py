"""Compute the key of a user's callable from its code, its bound values and its helpers.

A key does not depend on the process, the hash seed, the position of the code in its file or the
layout of `wsi`. It depends on the Python version only for functions without source text.
"""

import copyreg
import dataclasses
import enum
import functools
import hashlib
import inspect
import linecache
import re
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from wsi import storage
from wsi.engine import modules, source

_KEY_PREFIX = "v2:"
# Class attributes that Python, `abc`, `enum`, `typing` and `namedtuple` generate.
_GENERATED_ATTRIBUTE = re.compile(r"_\w+_|_abc_impl|_make|_replace|_asdict|_is_protocol")
_ANNOTATION_FUNCTIONS = {"__annotate__", "__annotate_func__"}
_FIELD_TABLES = ("__dataclass_fields__", "__pydantic_fields__")


class Fingerprint(NamedTuple):
    """The identity of a callable."""

    key: str
    modules: dict[str, str]
    """The source digest of each user module that the callable depends on, by module name."""


def compute_fingerprint(value: Any) -> Fingerprint:
    """Compute the key of `value` and list the user modules that it depends on."""
    hasher = _Hasher(set(), {})
    value_digest = hasher.hash_value(value)
    # Workers import a module from its file, which may have changed since this process imported it.
    module_digests = modules.compute_module_digests(hasher.module_names)
    digest = storage.compute_digest("\0".join([value_digest, *module_digests.values()]))
    return Fingerprint(_KEY_PREFIX + digest, module_digests)


def get_function_name(function: object) -> str:
    """Return the name of a function, of the function of a partial, or of a callable's class."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def is_comparable_key(key: object) -> bool:
    """Return whether `key` is of the current scheme. Keys of wsi 0.1 and 0.2 are not."""
    return isinstance(key, str) and key.startswith(_KEY_PREFIX)


@dataclasses.dataclass
class _Hasher:
    """Hashes an object graph, and collects the names of the modules that it references."""

    module_names: set[str]
    memo: dict[int, tuple[str, Any]]
    """The digest of each visited object by `id`. The reference prevents reuse of that `id`."""
    depth: int = 0

    def hash_value(self, value: Any) -> str:
        """Return a string that identifies the content of `value`."""
        if value is None or type(value) in (str, bool, int, float, complex):
            return ascii(value)
        if id(value) not in self.memo:
            self.memo[id(value)] = f"cycle {self.depth}", value
            self.depth += 1
            digests = [self.hash_value(component) for component in self._split_value(value)]
            self.depth -= 1
            self.memo[id(value)] = f"#{storage.compute_digest(','.join(digests))}", value
        return self.memo[id(value)][0]

    def _split_value(self, value: Any) -> list[Any]:
        """Return the components that determine the behavior of `value`."""
        match value:
            case types.ModuleType():
                return self._split_module(value)
            case types.FunctionType():
                return self._split_function(value)
            case type():
                return self._split_class(value)
            case types.CodeType():
                parameters = value.co_varnames, value.co_argcount, value.co_kwonlyargcount
                bytecode = value.co_code, value.co_exceptiontable, value.co_consts
                return [*bytecode, value.co_names, value.co_freevars, *parameters]
            case types.MethodType():
                return ["method", value.__func__, value.__self__]
            case functools.partial() | functools.partialmethod():
                return ["partial", value.func, value.args, sorted(value.keywords.items())]
            case property():
                return ["property", value.fget, value.fset]
            case functools.cached_property():
                return ["cached_property", value.func]
            case enum.Enum():
                return [type(value), value.name, value.value]
            case set() | frozenset():
                # A shared memo would make the digests of cycles depend on the iteration order.
                return ["set", *sorted(map(self._hash_set_item, value))]
            case list() | tuple():
                return [type(value), *value, *_get_attributes(value)]
            case dict() | types.MappingProxyType():
                factory = getattr(value, "default_factory", None)
                return [type(value), factory, *value.items(), *_get_attributes(value)]
        # Numba dispatchers, `functools.wraps` objects and `np.vectorize`.
        for name in ("py_func", "__wrapped__", "pyfunc"):
            if inspect.getattr_static(value, name, None) is not None and _is_installed(type(value)):
                return [getattr(value, name)]
        return _split_data(value) or _split_instance(value)

    def _hash_set_item(self, item: Any) -> str:
        memo = {} if isinstance(item, str | int | float) else dict(self.memo)
        return _Hasher(self.module_names, memo, self.depth).hash_value(item)

    def _split_module(self, module: types.ModuleType) -> list[Any]:
        name = module.__name__
        if _is_wsi_module(name):
            return ["wsi"]
        self.module_names.add(name)
        if name in sys.modules:
            return ["module", name]
        # A module that was loaded from a path is pickled by value.
        return [item for item in vars(module).items() if not item[0].startswith("__")]

    def _split_function(self, function: types.FunctionType) -> list[Any]:
        code, closure = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # The cell is empty.
                closure[name] = cell.cell_contents
        if not modules.is_user_code(code):
            if wrapped := getattr(function, "__wrapped__", None):
                return [wrapped]
            if _is_wsi_module(function.__module__ or ""):
                return ["wsi", function.__name__]
            return [_get_public_name(function), *closure.values()]
        global_names, imported_names = source.list_references(code)
        namespace = function.__globals__
        self.module_names |= {function.__module__ or "", *imported_names}
        return [
            source.serialize_code(code) or code,
            function.__defaults__,
            function.__kwdefaults__,
            sorted(closure.items()),
            [(name, namespace[name]) for name in global_names if name in namespace],
            _get_attributes(function),
        ]

    def _split_class(self, cls: type) -> list[Any]:
        if _is_wsi_module(cls.__module__):
            return ["wsi"]
        if _is_installed(cls):
            return [_get_public_name(cls)]
        self.module_names.add(cls.__module__)
        attributes = [item for item in vars(cls).items() if _is_user_attribute(*item)]
        fields = [
            (name, [d for d in (f.default, f.default_factory) if d is not dataclasses.MISSING])
            for table in _FIELD_TABLES
            for name, f in vars(cls).get(table, {}).items()
        ]
        members = list(cls.__members__.items()) if issubclass(cls, enum.Enum) else []
        return [cls.__name__, cls.__bases__, sorted(attributes), fields, members]


def _split_data(value: Any) -> list[Any] | None:
    """Return the content of a path, buffer, array or table, or None for other types.

    The pickles of these types vary with the memory layout or the library version.
    """
    match value:
        case PurePath():
            return ["path", value.as_posix()]
        case bytes() | bytearray():
            return ["bytes", hashlib.sha256(value).hexdigest()]
        case np.ma.MaskedArray():
            return ["masked", value.data, value.mask]
        case np.ndarray() | np.generic():
            content = value.tolist() if value.dtype.hasobject else value.tobytes()
            return ["array", str(value.dtype), value.shape, content]
        case pd.DataFrame():
            return ["table", *value.items()]
        case pd.Series():
            return ["series", str(value.dtype), value.index.to_numpy(), value.to_numpy()]
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        tensor = value.detach().cpu().to_dense()
        content = (tensor.dequantize() if tensor.is_quantized else tensor).contiguous().flatten()
        return ["tensor", str(value.dtype), tuple(value.shape), content.view(torch.uint8).numpy()]
    return None


def _split_instance(value: Any) -> list[Any]:
    """Return the class and the state of `value`, as the pickle protocol defines them."""
    cls = type(value)
    if _is_wsi_module(cls.__module__):
        # The names of our classes and attributes must not enter the key.
        state = _drop_cached_properties(value.__getstate__(), cls)
        if isinstance(digest := getattr(value, "digest", None), str):
            return [digest]
        return list(state.values()) if isinstance(state, dict) else [state]
    try:
        reducer = copyreg.dispatch_table.get(cls)
        reduction = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:
        # Locks, open files and native handles have no state that can be compared.
        return [cls, *_get_attributes(value)]
    if isinstance(reduction, str):
        return [_strip_private_modules(getattr(value, "__module__", None) or ""), reduction]
    items = (list(item) if isinstance(item, Iterator) else item for item in reduction)
    return [cls, *(_drop_cached_properties(item, cls) for item in items)]


def _drop_cached_properties(state: Any, cls: type) -> Any:
    """Remove from `state` the values that an instance of `cls` has only after their first use."""
    if not isinstance(state, dict):
        return state
    attributes = {
        name: value
        for name, value in state.items()
        if not isinstance(getattr(cls, str(name), None), functools.cached_property)
    }
    return attributes or None


def _get_attributes(value: Any) -> list[tuple[str, Any]]:
    attributes: Mapping[str, Any] = getattr(value, "__dict__", {})
    return sorted(item for item in attributes.items() if not item[0].startswith("__"))


def _is_user_attribute(name: str, value: Any) -> bool:
    """Return whether the class attribute `name` was written by the user, not generated."""
    if name in _ANNOTATION_FUNCTIONS:
        return False
    if inspect.isdatadescriptor(value):
        return isinstance(value, property) or not _is_installed(type(value))
    if not _GENERATED_ATTRIBUTE.fullmatch(name):
        return True
    function = inspect.unwrap(getattr(value, "py_func", value)) if callable(value) else None
    if not inspect.isfunction(function):
        return False
    # `dataclass` and `namedtuple` compile their methods in a namespace of their own.
    code = function.__code__
    is_generated = code.co_qualname.startswith("__create_fn__") or (
        function.__globals__.get("__name__", "").startswith("namedtuple_")
    )
    return modules.is_user_code(code) and not is_generated


def _is_installed(cls: type) -> bool:
    module = sys.modules.get(cls.__module__)
    if module is None or module.__name__ == "__main__":
        # Extension types may name a module that cannot be imported.
        return "__firstlineno__" not in vars(cls) and not any(
            name in vars(cls) for name in ("__dict__", "__slots__", "_member_map_")
        )
    return modules.is_installed(getattr(module, "__file__", None))


def _is_wsi_module(name: str) -> bool:
    return name.partition(".")[0] == "wsi"


def _get_public_name(value: type | types.FunctionType) -> str:
    return f"{_strip_private_modules(value.__module__ or '')}.{value.__qualname__}"


def _strip_private_modules(module_name: str) -> str:
    """Remove the private submodules from `module_name`; libraries rename them in new versions."""
    return module_name.partition("._")[0]


def restore_source_lines(traceback_text: str, callables: Iterable[Any]) -> str:
    """Add to `traceback_text` the file names and source lines that pickling by value removed."""
    functions = [f for c in callables if inspect.isfunction(f := getattr(c, "func", c))]
    helpers = [v for f in functions for v in f.__globals__.values() if inspect.isfunction(v)]
    path_by_name = {f.__code__.co_name: f.__code__.co_filename for f in helpers + functions}

    def restore_frame(match: re.Match[str]) -> str:
        line_number, name = match.groups()
        if (path := path_by_name.get(name)) is None:
            return match[0]
        line = linecache.getline(path, int(line_number)).strip()
        return f'File "{path}", line {line_number}, in {name}\n    {line}'

    return re.sub(r'File "<dynamic-code>", line (\d+), in (\S+)', restore_frame, traceback_text)
