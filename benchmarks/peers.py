"""Run times of the analyses, compared with release 0.2.0 (f6f53f8), InstanSeg and HistomicsTK.

Each run is a whole process, and the versions alternate. Command-line arguments select the cases
whose names contain them. This takes about six minutes on two cores:

    python -m benchmarks.peers pancreas "100 mm²" "JPEG 2000" InstanSeg
"""

from contextlib import suppress
from functools import partial

import psutil

import wsi
from benchmarks import inputs
from benchmarks.common import (
    CORES,
    DATA,
    KIDNEY,
    PANCREAS,
    PEER_PYTHON,
    SCRATCH,
    SVS,
    compare_with_release,
    measure_command,
    print_release_header,
    print_row,
    reset_scratch_directory,
    run_peer_script,
    select_cases,
)
from wsi.slides.plane import ANALYSIS_MPP

REPEATS = 2
# HistomicsTK's defaults are for 40x, and detect few nuclei at 20x.
HISTOMICSTK_SETTINGS = (
    "--foreground_threshold 110 --min_radius 4 --max_radius 10 --min_nucleus_area 30 "
    "--local_max_search_radius 5 --scheduler multiprocessing --num_workers 2"
)
PEER_CASE = "nuclei, pancreas (20 mm²)"
CASES = {
    "nuclei, SVS (0.7 mm²)": lambda: ("nuclei", SVS),
    PEER_CASE: lambda: ("nuclei", PANCREAS),
    "nuclei, full of tissue (17 mm²)": lambda: ("nuclei", inputs.build_dense_slide()),
    "nuclei, the same as JPEG 2000": lambda: ("nuclei", inputs.build_jpeg2000_slide()),
    "nuclei, the same as JPEG 2000 at 40x": lambda: ("nuclei", inputs.build_jpeg2000_slide_40x()),
    "features, pancreas (20 mm²)": lambda: ("features", PANCREAS),
    "mvd, kidney (8.7 mm²)": lambda: ("mvd", KIDNEY),
    "mvd, full of tissue (100 mm²)": lambda: ("mvd", inputs.build_vessel_slide()),
    "mvd, full of tissue (400 mm²)": lambda: (
        "mvd",
        inputs.build_repeated_slide("vessels-400", inputs.load_kidney_pattern, (40000, 40000)),
    ),
    "grade, two cores": lambda: ("grade", CORES, "--mpp", 0.23),
    "grade, 20-core TMA": lambda: ("grade", inputs.build_small_tma()),
}


def measure_histomicstk():
    """Return the CPU seconds of HistomicsTK's command, with its worker processes."""
    script = next(
        PEER_PYTHON.parent.parent.rglob("histomicstk/cli/NucleiDetection/NucleiDetection.py")
    )
    seconds_by_pid = {}

    def record_cpu_times():
        # Its workers are children of a fork server that is never awaited, so rusage omits them.
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                seconds_by_pid[process.pid] = sum(process.cpu_times()[:2])

    arguments = PANCREAS, SCRATCH / "peer.anot", *HISTOMICSTK_SETTINGS.split()
    usage = measure_command(PEER_PYTHON, script, *arguments, on_poll=record_cpu_times)
    print(f"HistomicsTK: {usage.wall_s:.0f} wall s")
    return sum(seconds_by_pid.values())


def prepare_arguments(name, version):
    return *CASES[name](), "-o", reset_scratch_directory(f"peers-{version}")


def estimate_instanseg_seconds():
    """Return the CPU seconds of InstanSeg's network alone, extrapolated to the slide's tissue."""
    rate = float(run_peer_script("instanseg_network", DATA / "slides/dense-nuclei-0.5mpp.jpg"))
    print(f"InstanSeg's network, with random weights: {rate:.3f} Mpx per CPU second")
    return wsi.open_slide(PANCREAS).tissue.area_mm2 / ANALYSIS_MPP**2 / rate


PEERS = {
    "InstanSeg, network alone, extrapolated": estimate_instanseg_seconds,
    "HistomicsTK": measure_histomicstk,
}


def main():
    case_names, peer_names = select_cases(CASES), select_cases(PEERS)
    if peer_names and PEER_CASE not in case_names:
        case_names.append(PEER_CASE)
    print_release_header()
    cpu_seconds = {
        name: compare_with_release(name, partial(prepare_arguments, name), REPEATS)
        for name in case_names
    }
    peer_seconds = {name: PEERS[name]() for name in peer_names}
    if peer_seconds:
        print_row(PEER_CASE, "CPU s", "times as long as wsi")
    for name, seconds in peer_seconds.items():
        print_row(name, f"{seconds:.0f}", f"{seconds / cpu_seconds[PEER_CASE]:.1f}")


if __name__ == "__main__":
    main()
