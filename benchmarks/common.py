"""Paths, process measurement and table output for the benchmarks."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("WSI_TEST_DATA", ROOT / "../shared/data")).resolve()
SCRATCH = ROOT / "out/bench"
PEER_PYTHON = ROOT / ".venv-peer/bin/python"
LAZYSLIDE_PYTHON = os.environ.get("WSI_LAZYSLIDE_PYTHON", ROOT / ".venv-lazyslide/bin/python")
RELEASE_DIRECTORY = ROOT / ".venv-peer/release"
SOURCES = {"current": ROOT, "release": RELEASE_DIRECTORY}
WSI_COMMAND = [sys.executable, "-m", "wsi"]
# Without --stain, one strongly magenta image of the small set is rejected as PAS.
NUCLEI_ARGUMENTS = "nuclei", "--stain", "he"
KIDNEY, PANCREAS = DATA / "slides/kidney-cd34-20x.tif", DATA / "slides/pancreas-he-20x.tif"
SVS, CORES = DATA / "formats/CMU-1-Small-Region.svs", DATA / "gleason/zurich-cores/images"


class ResourceUsage(NamedTuple):
    """The time and memory that a command used."""

    wall_s: float
    cpu_s: float
    peak_mb: float
    """The peak resident memory of the largest single process."""
    client_mb: float

    def __str__(self):
        return f"{self.wall_s:.1f} | {self.cpu_s:.1f} | {self.peak_mb:.0f}"


def select_cases(names):
    """Return the `names` that contain any command-line argument, or all if there is no argument."""
    return [name for name in names if any(argument in name for argument in sys.argv[1:] or [""])]


def reset_scratch_directory(name):
    """Delete the scratch subdirectory `name` if it exists, and return its path."""
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    return SCRATCH / name


def build_python_command(source):
    """Return the command that starts Python with the `wsi` package in the directory `source`."""
    # -P keeps the working directory's package off sys.path.
    return ["env", f"PYTHONPATH={source}", sys.executable, "-P"]


def measure_command(*command, on_poll=lambda: None):
    """Run `command` and return its `ResourceUsage`, children included. Call `on_poll` meanwhile."""
    usage_before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    process = psutil.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    peak_bytes, client_bytes, processes, last_listing_time = 0, 0, [process], start
    while True:
        with suppress(psutil.Error):
            # Listing children is slow enough to affect the measurement, so do it once per second.
            if time.perf_counter() - last_listing_time > 1:
                processes = [process, *process.children(recursive=True)]
                last_listing_time = time.perf_counter()
            rss_bytes = [member.memory_info().rss for member in processes if member.is_running()]
            peak_bytes, client_bytes = max(peak_bytes, *rss_bytes), max(client_bytes, rss_bytes[0])
        with suppress(FileNotFoundError):
            on_poll()
        with suppress(psutil.TimeoutExpired):
            exit_code = process.wait(0.02 if time.perf_counter() - start < 2 else 0.1)
            break
    wall_s, usage_after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if exit_code:
        raise SystemExit(f"failed: {' '.join(map(str, command))}")
    return ResourceUsage(
        wall_s, sum(usage_after[:2]) - sum(usage_before[:2]), peak_bytes / 1e6, client_bytes / 1e6
    )


def print_release_header():
    """Print the column names of the rows from `compare_with_release`."""
    print_row("case", "wall s", "CPU s", "0.2.0, wall s", "CPU s", "times as fast, in CPU")


def compare_with_release(name, get_arguments, repeats=3, entry_point=("-m", "wsi")):
    """Run `wsi` of this version and of the release alternately, and print a row for `name`.

    `get_arguments(version)` prepares a run for a key of `SOURCES`, and returns the arguments after
    `entry_point`. Each time is the minimum of `repeats` runs, which excludes first-run compilation.
    Return this version's CPU seconds.
    """
    runs = [
        [
            measure_command(*build_python_command(source), *entry_point, *get_arguments(version))[
                :2
            ]
            for version, source in SOURCES.items()
        ]
        for _ in range(repeats)
    ]
    current, released = np.min(runs, 0)
    times = (f"{seconds:.1f}" for seconds in (*current, *released))
    print_row(name, *times, f"{released[1] / current[1]:.2f}")
    return current[1]


def measure_cpu_seconds(function, repeats=3):
    """Return the minimum CPU seconds of `repeats` calls of `function`, after one warm-up call."""
    function()
    times = []
    for _ in range(repeats):
        start = time.process_time()
        function()
        times.append(time.process_time() - start)
    return min(times)


def print_row(*cells):
    """Print `cells` as a row of a Markdown table."""
    print(
        "| "
        + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in cells)
        + " |",
        flush=True,
    )


def run_peer_script(name, *arguments):
    """Run the script `name` of `peer/` with LazySlide and InstanSeg, and return its last line."""
    command = [LAZYSLIDE_PYTHON, ROOT / f"benchmarks/peer/{name}.py", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(process.stderr)
    return process.stdout.splitlines()[-1]


def run_scorer(name, *arguments):
    """Run the independent scoring script `name` of the test data, and return its output."""
    output = subprocess.check_output(
        [sys.executable, DATA.parent / f"tools/{name}.py", *arguments], text=True
    )
    return json.loads(output) if "--json" in arguments else output.strip()
