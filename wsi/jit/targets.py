"""The CPU targets that kernels are compiled for."""

import hashlib
import platform
from functools import cache

import numba
from numba.core.registry import cpu_target

# The microarchitecture levels of the x86-64 psABI, in LLVM's feature names.
_V2 = frozenset({"cx16", "sahf", "popcnt", "sse3", "ssse3", "sse4.1", "sse4.2"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe", "xsave"}
_V4 = _V3 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}
# Code for a generic level takes up to 1.8 times as long on Zen 2, so Zen has its own targets.
# These sets list the features that LLVM may use without an intrinsic. Only AMD has SSE4a.
_ZEN2 = _V3 | {"sse4a", "adx", "pclmul"}
_ZEN4_AVX512_SUBSETS = "bf16", "bitalg", "ifma", "vbmi", "vbmi2", "vnni", "vpopcntdq"
_ZEN4 = _ZEN2 | _V4 | {"gfni", "vpclmulqdq", *(f"avx512{name}" for name in _ZEN4_AVX512_SUBSETS)}

PORTABLE_TARGETS: dict[str, frozenset[str]] = (
    {"znver4": _ZEN4, "x86-64-v4": _V4, "znver2": _ZEN2, "x86-64-v3": _V3, "x86-64-v2": _V2}
    if platform.machine().lower() in ("x86_64", "amd64")
    else {"generic": frozenset()}
)
"""The required features of each LLVM CPU name that covers a family of CPUs, fastest first."""


@cache
def get_current_target() -> str:
    """Return the name of the target that Numba compiles for in this process."""
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    if not features:
        return str(cpu_name)
    return f"{cpu_name}-{hashlib.sha256(features.encode()).hexdigest()[:8]}"


@cache
def get_current_features() -> frozenset[str]:
    """Return the CPU features of the current target."""
    _, cpu_name, features = cpu_target.target_context.codegen().magic_tuple()
    enabled_features = {flag[1:] for flag in features.split(",") if flag.startswith("+")}
    return PORTABLE_TARGETS.get(cpu_name, frozenset()) | enabled_features


def list_compatible_targets() -> list[str]:
    """Return the targets whose machine code this process may load, fastest first."""
    # NUMBA_CPU_NAME selects exactly one target.
    if numba.config.CPU_NAME:
        return [get_current_target()]
    features = get_current_features()
    portable_names = [name for name, required in PORTABLE_TARGETS.items() if required <= features]
    return [get_current_target(), *portable_names]


def get_target_environment(target: str) -> dict[str, str]:
    """Return the variables that make a new process compile for the portable `target`."""
    return {"NUMBA_CPU_NAME": target, "NUMBA_CPU_FEATURES": ""}
