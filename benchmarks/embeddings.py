"""The rate at which `wsi embed` supplies batches of 224 px tiles, compared with LazySlide.

Command-line arguments select the cases whose names contain them. LazySlide runs from
`.venv-lazyslide`, or from the interpreter that WSI_LAZYSLIDE_PYTHON names.
"""

import logging
import os
import time

import numpy as np

import wsi
from benchmarks import inputs
from benchmarks.common import (
    DATA,
    PANCREAS,
    measure_cpu_seconds,
    print_row,
    reset_scratch_directory,
    run_peer_script,
    select_cases,
)
from tests.thread_cluster import start_thread_cluster
from wsi.analyses.embeddings.job import EmbeddingJob
from wsi.engine import process_settings
from wsi.imaging.boxes import Box
from wsi.pipeline import batching, tiling
from wsi.slides.tiles import Tile
from wsi.slides.tissue.detection import find_tissue
from wsi.slides.tissue.parameters import TissueParameters

PANCREAS_40X = DATA / "slides/pancreas-he-40x-part.tif"
# The minimum tissue fraction is LazySlide's default.
SIZE, BATCH_SIZE, MIN_TISSUE = 224, 32, 0.7
# LazySlide refuses to upsample, and the 20x slide has 0.527 µm per pixel.
TILE_MPP = 0.53
GPU_TILES_PER_S, VECTOR_LENGTH = 5000, 1024
PEER_CASES = {"LazySlide, 20x": PANCREAS, "LazySlide, 40x": PANCREAS_40X}
FEEDING_CASES = {"feeding, 20x": 0.5, "feeding, 40x": 0.25}


def read_batches(slide, mask, min_tissue):
    """Read every batch as the tasks of `wsi embed` do, and return the number of tiles."""
    plane, tile_box, tile_count = slide.plane(TILE_MPP), Box.from_shape((SIZE, SIZE)), 0
    tasks, block_size = tiling.group_tiles(
        mask, plane, TILE_MPP, SIZE, BATCH_SIZE, EmbeddingJob.square_px, min_tissue
    )
    for origins in tasks:
        read = tiling.create_tile_reader(plane, origins, SIZE, 0, block_size, is_local=True)
        tiles = (
            Tile(tile_box.translate(*origin), 0, TILE_MPP, plane, mask, read)
            for origin in origins.tolist()
        )
        tile_count += sum(batching.prefetch_batches(tiles, BATCH_SIZE, lambda b: len(b.rgb)))
    return tile_count


def measure_wsi(path, min_tissue):
    """Return the tile count, and the CPU seconds of tissue detection and of reading."""

    def find_mask():
        return find_tissue(wsi.open_slide(path), TissueParameters()).mask

    mask = find_mask()
    return (
        read_batches(wsi.open_slide(path), mask, min_tissue),
        measure_cpu_seconds(find_mask, 2),
        measure_cpu_seconds(lambda: read_batches(wsi.open_slide(path), mask, min_tissue), 2),
    )


def measure_lazyslide(path):
    output = run_peer_script("lazyslide_batches", path, SIZE, TILE_MPP, MIN_TISSUE)
    return list(map(float, output.split()))


def measure_feeding(scan_mpp, thread_count):
    """Return tiles per CPU second and per second of a whole run whose encoder takes no time.

    As for one GPU, the tasks are threads of one process.
    """
    shape = (round(12_288 * 0.5 / scan_mpp),) * 2
    path = inputs.build_repeated_slide(
        f"embeddings-{scan_mpp}", inputs.load_dense_nuclei_pattern, shape, scan_mpp
    )

    def encode(rgb):
        return np.zeros((len(rgb), VECTOR_LENGTH), np.float32)

    with start_thread_cluster(thread_count) as client:
        options = {"encoder": encode, "tile_mpp": TILE_MPP, "client": client, "no_report": True}
        for source in (PANCREAS_40X, path):  # The first run imports and compiles.
            out = reset_scratch_directory("embeddings")
            cpu_start, wall_start = time.process_time(), time.perf_counter()
            results = wsi.embed(source, out, **options)
            seconds = time.process_time() - cpu_start, time.perf_counter() - wall_start
    return results.summary["n_embeddings"][0] / np.array(seconds)


def main():
    process_settings.prepare_process()
    logging.disable(logging.INFO)
    print("Tiles per CPU second, including tissue detection; then without it")
    print_row("case", "min_tissue", "tiles", "LazySlide's", *("wsi", "LazySlide", "ratio") * 2)
    for name in select_cases(PEER_CASES):
        peer_measurement = measure_lazyslide(PEER_CASES[name])
        # Our default, and then that of LazySlide.
        for min_tissue in (0, MIN_TISSUE):
            measurement = measure_wsi(PEER_CASES[name], min_tissue)
            counts, mask_s, read_s = np.transpose([measurement, peer_measurement])
            cells = [f"{count:.0f}" for count in counts]
            for rate, peer_rate in (counts / (mask_s + read_s), counts / read_s):
                cells += [f"{rate:.0f}", f"{peer_rate:.0f}", f"{rate / peer_rate:.1f}"]
            print_row(name, str(min_tissue), *cells)
    print("\nA whole run without the encoder's time, on a synthetic slide that is full of tissue")
    print_row("case", "threads", "tiles per s", "per CPU s", f"cores for {GPU_TILES_PER_S} per s")
    for name in select_cases(FEEDING_CASES):
        for thread_count in sorted({1, min(os.process_cpu_count(), 8)}):
            cpu_rate, wall_rate = measure_feeding(FEEDING_CASES[name], thread_count)
            cells = f"{wall_rate:.0f}", f"{cpu_rate:.0f}", f"{GPU_TILES_PER_S / cpu_rate:.1f}"
            print_row(name, thread_count, *cells)


if __name__ == "__main__":
    main()
