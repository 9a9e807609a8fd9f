"""`wsi precompile`: compile every kernel of the package ahead of its first use."""

import logging
import os
from pathlib import Path

import wsi
from wsi.errors import UsageError, WsiError, check_worker_count
from wsi.jit import cache, processes, targets
from wsi.startup import get_cache_directory

_log = logging.getLogger("wsi")


def precompile(*, portable: bool = False, workers: int | None = None) -> str:
    """Compile all Numba kernels into ``WSI_CACHE_DIR``, or else the user's cache directory.

    The directory can then be moved, shared and made read-only. It is valid for the installed
    versions of wsi, Python, Numba and NumPy.

    Parameters
    ----------
    portable : bool
        Compile for all common CPUs of this architecture instead of this machine's CPU, for a
        container image or a cluster's shared file system.
    workers : int, optional
        Number of CPU cores to use.

    Returns
    -------
    str
        The cache directory.

    Examples
    --------
    >>> wsi.precompile(portable=True)  # doctest: +SKIP
    '/home/ann/.cache/wsi'
    """
    check_worker_count(workers)
    directory = cache.find_writable_root()
    if directory != get_cache_directory():
        raise UsageError(
            f"{get_cache_directory()} is not writable; set WSI_CACHE_DIR to another directory"
        )
    environments = (
        {target: targets.get_target_environment(target) for target in targets.PORTABLE_TARGETS}
        if portable
        else {targets.get_current_target(): {}}
    )
    module_names, process_count = find_kernel_modules(), workers or os.process_cpu_count() or 1
    for target, environment in environments.items():
        _log.info("Compiling kernels for %s", target)
        with processes.start_compilers(module_names, process_count, environment) as compilers:
            for process in compilers:
                if exit_code := process.wait():
                    raise WsiError(f"compilation for {target} exited with status {exit_code}")
    return str(directory)


def find_kernel_modules() -> list[str]:
    """Return the modules that define kernels. Importing all modules would need every extra."""
    package_directory = Path(wsi.__file__).parent
    paths = [
        path.relative_to(package_directory.parent).with_suffix("")
        for path in sorted(package_directory.rglob("*.py"))
        if path.parent.name != "jit" and b"compile_kernel" in path.read_bytes()
    ]
    return [".".join(path.parts).removesuffix(".__init__") for path in paths]
