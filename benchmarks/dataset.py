"""`TileDataset` on one core: shuffled access to many slides, on disk and behind a slow server.

The cohort is synthetic: links to one real slide, which the operating system caches. The baseline
keeps every slide open in OpenSlide, reads the same tiles, and resizes them with Pillow.
"""

import pickle
import sys
import threading
import time
from functools import partial
from http.server import ThreadingHTTPServer

import numpy as np
import openslide
from RangeHTTPServer import RangeRequestHandler

import wsi
from benchmarks.common import PANCREAS, print_row, reset_scratch_directory
from wsi.engine import process_settings

SLIDE_COUNT = int(sys.argv[1]) if sys.argv[1:] else 40
SIZE, BATCH_SIZE, BATCH_COUNT, LATENCY_S = 224, 32, 20, 0.02


class SlowHandler(RangeRequestHandler):
    request_count = 0

    def log_request(self, *_):
        SlowHandler.request_count += 1
        time.sleep(LATENCY_S)


class Server(ThreadingHTTPServer):
    request_queue_size = 128


def measure_rates(read_batch, tile_count):
    """Return the tiles per second and per CPU second of `read_batch` on random indices."""
    batches = np.random.default_rng(0).integers(0, tile_count, (BATCH_COUNT + 1, BATCH_SIZE))
    read_batch(batches[0])
    wall_start, cpu_start = time.perf_counter(), time.process_time()
    for indices in batches[1:]:
        read_batch(indices)
    seconds = time.perf_counter() - wall_start, time.process_time() - cpu_start
    return [f"{BATCH_COUNT * BATCH_SIZE / value:.0f}" for value in seconds]


def create_openslide_reader(dataset, directory):
    table = dataset.table()
    slides = {name: openslide.OpenSlide(directory / f"{name}.tif") for name in set(table["slide"])}
    side = round(2 * (table["x"][0] - table["tile_x"][0]))

    def read_batch(indices):
        return [
            slides[row.slide]
            .read_region((round(row.tile_x), round(row.tile_y)), 0, (side, side))
            .convert("RGB")
            .resize((SIZE, SIZE))
            for row in table.iloc[indices].itertuples()
        ]

    return read_batch


def main():
    process_settings.prepare_process()
    directory = reset_scratch_directory("dataset")
    directory.mkdir()
    for index in range(SLIDE_COUNT):
        (directory / f"{index}.tif").symlink_to(PANCREAS)
    start = time.perf_counter()
    dataset = wsi.TileDataset(directory, size=SIZE)
    print(f"{dataset}, constructed in {time.perf_counter() - start:.1f} s")
    print(f"Pickled: {len(pickle.dumps(dataset)) / len(dataset):.0f} bytes per tile")
    print_row("case", "tiles per s", "per CPU s", "requests per tile")
    print_row("local", *measure_rates(dataset.__getitems__, len(dataset)), "")
    print_row(
        "OpenSlide", *measure_rates(create_openslide_reader(dataset, directory), len(dataset)), ""
    )
    with Server(("127.0.0.1", 0), partial(SlowHandler, directory=directory)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        urls = [
            f"http://127.0.0.1:{server.server_port}/{i}.tif" for i in range(min(SLIDE_COUNT, 20))
        ]
        remote = wsi.TileDataset(urls, size=SIZE)
        SlowHandler.request_count = 0
        rate, _ = measure_rates(remote.__getitems__, len(remote))
        requests = SlowHandler.request_count / (BATCH_COUNT + 1) / BATCH_SIZE
        print_row(f"HTTP with {1000 * LATENCY_S:.0f} ms of latency", rate, "", f"{requests:.1f}")
        server.shutdown()


if __name__ == "__main__":
    main()
