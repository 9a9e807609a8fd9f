"""The cost of merging objects across tiles: ``python -m benchmarks.instances [--large]``.

The function returns synthetic nuclei that were drawn in advance, so the difference to a run that
discards them is the cost of merging, measuring and storing. ``--large`` adds 5 million objects.
"""

import json
import logging
import resource
import subprocess
import sys
import time
from functools import cache, partial

import numpy as np
import pandas as pd
import shapely
from scipy import spatial

import wsi
from benchmarks.common import print_row, reset_scratch_directory
from tests.thread_cluster import start_thread_cluster
from wsi import startup
from wsi.analyses.custom import instance_files
from wsi.analyses.custom.job import FunctionJob
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom

SEGMENTER_PX_PER_S = 5e6
PERIOD_PX, MAX_TILE_PX = 504, 2176
# At 0.5 µm per pixel, a spacing of 28 px is 5,100 nuclei per mm².
TYPICAL_SPACING_PX, DENSE_SPACING_PX = 28, 12
# The function reads no pixels, so a small slide at a fine resolution stands for a large one.
TILE_MPP, SLIDE_MPP = 0.05, 0.5


@cache
def draw_nuclei(spacing):
    """Return a periodic label image of discs of about `spacing` pixels, some of which touch."""
    rng = np.random.default_rng(0)
    centers = np.mgrid[:PERIOD_PX:spacing, :PERIOD_PX:spacing].reshape(2, -1).T
    centers = (centers + rng.uniform(0, 0.6 * spacing, centers.shape)) % PERIOD_PX
    pixels = np.mgrid[:PERIOD_PX, :PERIOD_PX].reshape(2, -1).T
    distances, indices = spatial.KDTree(centers, boxsize=PERIOD_PX).query(pixels)
    is_nucleus = distances < 0.3 * spacing
    # Copies of a nucleus in different periods get different labels.
    repeat_count = MAX_TILE_PX // PERIOD_PX + 2
    periods = np.rint((pixels - centers[indices]) / PERIOD_PX).astype(int) @ [repeat_count + 2, 1]
    blocks = [
        [
            (
                is_nucleus
                * (1 + indices + len(centers) * (periods + row * (repeat_count + 2) + column))
            )
            .astype(np.int32)
            .reshape(PERIOD_PX, PERIOD_PX)
            for column in range(1, repeat_count + 1)
        ]
        for row in range(1, repeat_count + 1)
    ]
    return np.block(blocks)


def crop_labels(tile, spacing):
    (top, left), side = np.mod(tile.origin, PERIOD_PX), tile.box.shape[0]
    return draw_nuclei(spacing)[top : top + side, left : left + side].copy()


def list_polygons(tile, spacing):
    """Return a lattice of discs with 32 vertices, clipped to `tile`."""
    side = tile.box.shape[0]
    y, x = (
        np.arange(-origin % spacing - spacing, side + spacing, spacing) for origin in tile.origin
    )
    centers = np.stack(np.meshgrid(x, y), 2).reshape(-1, 1, 2)
    angles = np.linspace(0, 2 * np.pi, 32, endpoint=False)
    rings = centers + 0.3 * spacing * np.c_[np.cos(angles), np.sin(angles)]
    polygons = shapely.polygons(rings.clip(0, side))
    table = pd.DataFrame({"x": centers[:, 0, 0], "y": centers[:, 0, 1], "geometry": polygons})
    return table[shapely.area(polygons) > 0]


def discard_result(tile, function):
    function(tile)


def measure_case(kind, side, size, overlap, spacing):
    """Return the object count, the added CPU seconds in total and in serial steps, and peak MB."""
    startup.tune_own_process()
    logging.disable(logging.WARNING)
    directory, serial_seconds = reset_scratch_directory("instances"), []
    directory.mkdir()
    slide_side = round(side * TILE_MPP / SLIDE_MPP)
    tissue = np.tile(generate_prostate_phantom("5", (300, 300), 0), (10, 10, 1))
    canvas.save_slide(directory / "a.tif", tissue[:slide_side, :slide_side].copy())

    def record_time(function):
        def call_function(*arguments):
            start = time.process_time()
            result = function(*arguments)
            serial_seconds.append(time.process_time() - start)
            return result

        return call_function

    def time_run(name, function, mpp=TILE_MPP, **options):
        serial_seconds.clear()
        start = time.process_time()
        options |= {"size": size, "overlap": overlap, "client": client, "no_report": True}
        wsi.map_tiles(function, directory / "a.tif", directory / name, name="f", mpp=mpp, **options)
        return time.process_time() - start

    FunctionJob.reduce = record_time(FunctionJob.reduce)
    instance_files._number_objects = record_time(instance_files._number_objects)
    is_labels = kind == "labels"
    function = partial(crop_labels if is_labels else list_polygons, spacing=spacing)
    with start_thread_cluster(1) as client:
        time_run("warm-up", function, mpp=TILE_MPP * side / 2500, instances=is_labels)
        baseline_s = time_run("baseline", partial(discard_result, function=function))
        total_s = time_run("merged", function, instances=is_labels)
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    count = len(wsi.open_results(directory / "merged")["a"].table("f", ["x"]))
    reset_scratch_directory("instances")
    return count, total_s - baseline_s, sum(serial_seconds), peak_mb


def main():
    cases = [
        ("labels", 12240, 2048, 64, TYPICAL_SPACING_PX),
        ("labels", 8160, 512, 64, TYPICAL_SPACING_PX),
        ("polygons", 8160, 2048, 64, TYPICAL_SPACING_PX),
    ]
    if "--large" in sys.argv:
        cases += [("labels", side, 2048, 64, DENSE_SPACING_PX) for side in (12000, 27000)]
    print_row("Result", "Mpx", "Tile", "Objects", "Added CPU s", "Added %", "Serial %", "Peak MB")
    for case in cases:
        # Each case has its own process, and so its own peak memory.
        command = [sys.executable, "-m", __spec__.name, "--case", json.dumps(case)]
        count, added_s, serial_s, peak_mb = json.loads(subprocess.check_output(command))
        kind, side, size, overlap, _ = case
        segmenter_s = (side * (1 + 2 * overlap / size)) ** 2 / SEGMENTER_PX_PER_S
        shares = (f"{100 * seconds / segmenter_s:.1f}" for seconds in (added_s, serial_s))
        print_row(kind, side**2 // 10**6, size, count, f"{added_s:.1f}", *shares, round(peak_mb))


if __name__ == "__main__":
    if "--case" in sys.argv:
        print(json.dumps(measure_case(*json.loads(sys.argv[-1]))))
    else:
        main()
