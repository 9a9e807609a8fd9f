"""Single-core throughput in a warm process, compared with baseline implementations."""

import logging
import subprocess
import time
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import openslide
from PIL import Image
from sklearn.cluster import DBSCAN
from sklearn.tree import DecisionTreeClassifier

import wsi
from benchmarks import inputs
from benchmarks.common import (
    CORES,
    DATA,
    KIDNEY,
    PEER_PYTHON,
    measure_cpu_seconds,
    print_row,
    reset_scratch_directory,
)
from tests.thread_cluster import start_thread_cluster
from wsi.analyses.mvd.job import MvdJob
from wsi.analyses.nuclei.job import NucleiJob
from wsi.engine import process_settings
from wsi.phantoms.stain_mixtures import generate_stain_mixtures
from wsi.vessels import colors, subimages

MOSAIC = DATA / "slides/dense-nuclei-0.5mpp.jpg"
MEGAPIXELS_PER_MM2 = 4


def time_analysis(client, function, *arguments, **options):
    """Return the CPU seconds of the analysis `function` on `client`, a thread of this process."""

    def run_analysis():
        out = reset_scratch_directory("kernels")
        function(*arguments, out, client=client, no_report=True, **options)

    return measure_cpu_seconds(run_analysis, 1)


def time_map_step(client, job, function, path):
    """Return the CPU seconds of `function` on `path`, and those in `job.map` without its reads."""
    original_map, map_times = job.map, []

    def run_timed_map(self, tile):
        read_times = []

        def read_timed(box):
            start = time.thread_time()
            rgb = tile.read(box)
            read_times.append(time.thread_time() - start)
            return rgb

        start = time.thread_time()
        part = original_map(self, replace(tile, read=read_timed))
        map_times.append(time.thread_time() - start - sum(read_times))
        return part

    with patch.object(job, "map", run_timed_map):
        total_seconds = time_analysis(client, function, path)
    # The first half is the warm-up run.
    return total_seconds, sum(map_times[len(map_times) // 2 :])


def cluster_with_sklearn(rgb, tree):
    classes = tree.predict(rgb.reshape(-1, 3)).reshape(rgb.shape[:2])
    for color in np.unique(classes):
        DBSCAN(2, min_samples=3).fit(np.argwhere(classes == color))


def read_with_openslide(path, corners):
    with openslide.OpenSlide(path) as slide:
        for corner in corners:
            np.asarray(slide.read_region(corner, 0, (2048, 2048)).convert("RGB"))


def benchmark_mosaic():
    rgb = np.asarray(Image.open(MOSAIC))
    megapixels = rgb.size / 3e6
    for evidence in ("net", "stain"):
        segment = partial(wsi.nuclei.segment, rgb, source_mpp=0.5, evidence=evidence)
        print_row(f"nuclei, {evidence}, Mpx per CPU s", megapixels / measure_cpu_seconds(segment))
    output = subprocess.check_output([PEER_PYTHON, "-Wignore", "benchmarks/peer/dense.py", MOSAIC])
    rates = (megapixels / float(seconds) for seconds in output.split()[-2:])
    print_row("HistomicsTK, Mpx per CPU s: to labels, to outlines", *rates)


def benchmark_nuclei(client):
    path = inputs.build_dense_slide()
    total_seconds, map_seconds = time_map_step(client, NucleiJob, wsi.segment_nuclei, path)
    print_row("engine and I/O, fraction of nuclei on a full slide", 1 - map_seconds / total_seconds)


def benchmark_mvd(client):
    megapixels = MEGAPIXELS_PER_MM2 * wsi.open_slide(KIDNEY).tissue.area_mm2
    total_seconds, map_seconds = time_map_step(client, MvdJob, wsi.measure_mvd, KIDNEY)
    rates = megapixels / map_seconds, megapixels / total_seconds
    print_row("MVD, Mpx of tissue per CPU s: pixels to vessels, and all", *rates)
    subimage = inputs.load_kidney_pattern()[: subimages.SIZE, : subimages.SIZE]
    pixels, names = generate_stain_mixtures(50_000, 0)
    tree = DecisionTreeClassifier(max_depth=12).fit(pixels, np.vectorize(colors.CLASSES.get)(names))
    seconds = measure_cpu_seconds(partial(cluster_with_sklearn, subimage, tree))
    print_row("scikit-learn's tree and DBSCAN, Mpx per CPU s", subimages.STRIDE**2 / 1e6 / seconds)


def benchmark_reading(client):
    path = inputs.build_vessel_slide()
    slide = wsi.open_slide(path)
    seconds = time_analysis(client, wsi.map_tiles, lambda tile: tile.rgb is None, path)
    print_row("no-op map_tiles, Mpx per CPU s", slide.height * slide.width / 1e6 / seconds)
    corners = np.mgrid[:8192:2048, :8192:2048].reshape(2, -1).T.tolist()
    seconds = measure_cpu_seconds(partial(read_with_openslide, path, corners), 1)
    print_row("OpenSlide loop, Mpx per CPU s", len(corners) * 2048**2 / 1e6 / seconds)


def benchmark_vector_loading(client):
    def compute_vectors(batch):
        return np.random.default_rng(0).random((len(batch), 1024), np.float32)

    path, out = inputs.build_vessel_slide(), reset_scratch_directory("kernels")
    results = wsi.map_tiles(compute_vectors, path, out, size=60, batch_size=512, client=client)
    start = time.perf_counter()
    row_count, length = results[path.stem].vectors("compute_vectors").shape
    print_row(f"loading {row_count} x {length} embeddings, wall s", time.perf_counter() - start)


def main():
    process_settings.prepare_process()
    logging.disable(logging.INFO)
    benchmark_mosaic()
    with start_thread_cluster(1) as client:
        benchmark_nuclei(client)
        benchmark_mvd(client)
        print_row("grading a core, CPU s", time_analysis(client, wsi.grade, CORES, mpp=0.23) / 2)
        benchmark_reading(client)
        benchmark_vector_loading(client)


if __name__ == "__main__":
    main()
