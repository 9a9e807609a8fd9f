"""The registry of imported kernels, each of which is loaded from the cache or compiled into it."""

import io
import logging
import pickle
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache as memoize
from functools import cached_property
from typing import Any

import numba
from numba.core import compiler, compiler_lock, environment, serialize
from numba.core.runtime import rtsys

from wsi.jit import cache, cache_keys, processes, targets

OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_LOAD_LOCK = threading.RLock()
_log = logging.getLogger("wsi")
_registered_kernels: list[Kernel] = []


@dataclass
class Kernel:
    """A function with one Numba signature."""

    function: Callable[..., Any]
    signature: str
    cpu_features: frozenset[str]
    dispatcher: Callable[..., Any] | None = None

    @cached_property
    def entry_name(self) -> str:
        """The name of this kernel in the cache."""
        key = cache_keys.compute_cache_key(self.function, self.signature, OPTIONS)
        return f"{self.function.__name__.strip('_')}-{key}"

    def load_dispatcher(self) -> Callable[..., Any]:
        """Return the compiled function, and compile it first if it is not cached."""
        if numba.config.DISABLE_JIT:
            return self.function
        with _LOAD_LOCK:
            if not self.dispatcher and not cache.read_entry(self.entry_name):
                _log_compilation()
                self._compile_cooperatively()
            self.dispatcher = self.dispatcher or self._deserialize_dispatcher()
            return self.dispatcher

    def ensure_cached(self, *, blocking: bool) -> bool:
        """Compile this kernel unless it is cached, and return whether it is cached afterwards.

        If another process is compiling it, wait only if `blocking` is true.
        """
        if cache.read_entry(self.entry_name):
            return True
        import filelock

        try:
            with filelock.FileLock(cache.get_lock_path(self.entry_name), blocking=blocking):
                if not cache.read_entry(self.entry_name):
                    self.dispatcher = numba.njit(self.signature, **OPTIONS)(self.function)
                    cache.write_entry(self.entry_name, _serialize_dispatcher(self.dispatcher))
        except filelock.Timeout:
            return False
        return True

    def _compile_cooperatively(self) -> None:
        """Compile this kernel; while another process holds its lock, compile other kernels."""
        other_kernels = list_kernels()
        processes.start_background_compilers({k.function.__module__ for k in other_kernels})
        while not self.ensure_cached(blocking=not other_kernels):
            other_kernels.pop().ensure_cached(blocking=False)

    def _deserialize_dispatcher(self) -> Callable[..., Any]:
        content = cache.read_entry(self.entry_name)
        assert content
        dispatcher = numba.njit(**OPTIONS)(self.function)
        # Numba's `cache=True` makes these calls, but only for the exact CPU that compiled. It also
        # loads all typing and lowering rules, which takes 0.25 s and which only the compiler needs.
        with compiler_lock.global_compiler_lock:
            context = dispatcher.targetctx
            rtsys.initialize(context)
            dispatcher.add_overload(
                compiler.CompileResult._rebuild(
                    context, *_KernelUnpickler(io.BytesIO(content)).load()
                )
            )
        dispatcher.disable_compile()
        return dispatcher


class _KernelUnpickler(pickle.Unpickler):
    """Loads compiled code without importing the module of each function that was linked into it.

    Only object mode reads that module's globals, and Numba's NumPy modules import SciPy's BLAS.
    """

    def find_class(self, module: str, name: str) -> Any:
        value = super().find_class(module, name)
        if value is environment._rebuild_env:
            return lambda _module_name, *state: value("numba", *state)
        return value


def register_kernel(
    function: Callable[..., Any], signature: str, cpu_features: Sequence[str]
) -> Kernel:
    """Return the `Kernel` of `function`, and add it to those that `list_kernels` returns."""
    _registered_kernels.append(kernel := Kernel(function, signature, frozenset(cpu_features)))
    return kernel


def list_kernels() -> list[Kernel]:
    """Return the imported kernels that can be compiled for the current target."""
    features = targets.get_current_features()
    return [kernel for kernel in _registered_kernels if kernel.cpu_features <= features]


def _serialize_dispatcher(dispatcher: Any) -> bytes:
    (compile_result,) = dispatcher.overloads.values()
    if compile_result.library.has_dynamic_globals:
        raise TypeError(
            f"{dispatcher.__name__} cannot be cached, because its code contains the address of a "
            "large global array or of a ctypes function; pass that value as an argument"
        )
    return serialize.dumps(compile_result._reduce())


@memoize
def _log_compilation() -> None:
    _log.warning("Compiling kernels; this happens once per machine")
