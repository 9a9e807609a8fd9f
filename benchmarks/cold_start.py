"""The extra time of a first run: with no kernel cache, and with a precompiled portable one.

Command-line arguments select the cases whose names contain them. By default, "demo" is omitted.
"""

import os
import sys
from unittest.mock import patch

from benchmarks.common import (
    NUCLEI_ARGUMENTS,
    RELEASE_DIRECTORY,
    SCRATCH,
    SVS,
    WSI_COMMAND,
    measure_command,
    print_row,
    reset_scratch_directory,
    select_cases,
)
from wsi.jit import targets
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_vessel_phantom

IHC_SLIDE = SCRATCH / "cold-start-ihc.tif"
CASES = {"nuclei": (*NUCLEI_ARGUMENTS, SVS), "mvd": ("mvd", IHC_SLIDE), "demo": ("demo",)}


def measure_run(arguments, cache_directory, is_release=False):
    """Return the wall seconds of the command `arguments`, with kernels in `cache_directory`."""
    variables = {"WSI_CACHE_DIR": str(cache_directory)}
    if is_release:
        variables |= {"PYTHONPATH": str(RELEASE_DIRECTORY), "PYTHONSAFEPATH": "1"}
    with patch.dict(os.environ, variables):
        out = reset_scratch_directory("cold-start-out")
        return measure_command(*WSI_COMMAND, *arguments, "-o", out).wall_s


def measure_first_run(arguments, is_release):
    """Return the wall seconds of a run with an empty cache, and of the next run."""
    directory = reset_scratch_directory("cold-start-cache")
    return [measure_run(arguments, directory, is_release) for _ in range(2)]


def build_portable_cache():
    """Compile the target that this CPU loads from the image, and return the cache directory."""
    directory = SCRATCH / "cold-start-portable"
    variables = targets.get_target_environment(targets.list_compatible_targets()[1])
    with patch.dict(os.environ, variables | {"WSI_CACHE_DIR": str(directory)}):
        measure_command(*WSI_COMMAND, "precompile")
    return directory


if __name__ == "__main__":
    SCRATCH.mkdir(parents=True, exist_ok=True)
    canvas.save_slide(IHC_SLIDE, generate_vessel_phantom(0, (1500, 1500)).rgb)
    portable_directory = build_portable_cache()
    print_row("Extra seconds", "f6f53f8, no cache", "No cache", "Precompiled", "Later runs, total")
    for name in select_cases(CASES) if sys.argv[1:] else ("nuclei", "mvd"):
        release_first_s, release_later_s = measure_first_run(CASES[name], is_release=True)
        first_s, later_s = measure_first_run(CASES[name], is_release=False)
        cache_paths = sorted(portable_directory.rglob("*"))
        precompiled_s = measure_run(CASES[name], portable_directory)
        assert sorted(portable_directory.rglob("*")) == cache_paths, "a kernel was compiled"
        extra_s = release_first_s - release_later_s, first_s - later_s, precompiled_s - later_s
        print_row(name, *(f"{seconds:.1f}" for seconds in (*extra_s, later_s)))
