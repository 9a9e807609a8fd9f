"""Numba decorators with shared options. Kernels are compiled on first call, and cached on disk."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, cast

import numba

from wsi.jit.kernels import OPTIONS, register_kernel


def compile_step(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile `function` as a subroutine that only other compiled code can call."""
    decorator = numba.njit(no_cpython_wrapper=True, **OPTIONS, **options)
    return cast(Callable[..., Any], decorator(function))


def compile_inline_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as a subroutine that is inlined, to keep its values in registers."""
    return compile_step(function, forceinline=True)


def compile_fastmath_step(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` as a subroutine whose sums may be reordered for vectorization.

    The last bits of its result depend on the CPU type.
    """
    return compile_step(function, fastmath={"reassoc", "contract", "nsz", "arcp", "nnan", "ninf"})


def compile_kernel[F: Callable[..., Any]](
    signature: str, *, cpu_features: Sequence[str] = ()
) -> Callable[[F], F]:
    """Return a decorator that compiles a function for `signature` on first call, and caches it.

    `cpu_features` names the LLVM features that the function's intrinsics require. It is not
    precompiled for a CPU that lacks one.
    """

    def wrap_function(function: F) -> F:
        kernel = register_kernel(function, signature, cpu_features)

        @wraps(function)
        def call_kernel(*arguments: Any) -> Any:
            return (kernel.dispatcher or kernel.load_dispatcher())(*arguments)

        return cast(F, call_kernel)

    return wrap_function
