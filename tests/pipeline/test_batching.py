"""Feeding functions that use a GPU, on real worker processes with simulated GPUs."""

import os
import threading
import time
from pathlib import Path

import distributed
import numpy as np
import pytest

import wsi
from tests.helpers import write_small_slide
from tests.thread_cluster import start_thread_cluster
from wsi.pipeline import batching


def create_probe(directory):
    """Return a function that reports its GPU and thread, and fails if two calls overlap."""

    def describe_worker(rgb):
        gpu_name = os.environ["CUDA_VISIBLE_DEVICES"]
        (busy_marker := Path(directory, f"busy-{gpu_name}")).mkdir()
        Path(directory, gpu_name).mkdir(exist_ok=True)
        # Wait for the other process, which may start later, so that both get tasks.
        deadline = time.monotonic() + 90
        while len(list(Path(directory).glob("GPU-*"))) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        time.sleep(0.01)
        busy_marker.rmdir()
        worker = ord(gpu_name[-1]), os.getpid(), threading.get_native_id()
        return np.tile(worker, (len(rgb), 1))

    return describe_worker


@pytest.mark.parametrize("command", ["embed", "map_tiles"])
def test_each_gpu_gets_one_process_and_one_calling_thread(
    command, mock_gpus, forked_workers, tmp_path
):
    slide, out = write_small_slide(tmp_path / "a.tif", side=600), tmp_path / "out"
    probe = create_probe(str(tmp_path))
    options = {"batch_size": 4, "workers": 4, "no_report": True}
    if command == "embed":
        results = wsi.embed(slide, out, encoder=probe, device="cuda", tile_size=40, **options)
        workers = results["a"].vectors("embeddings")
    else:
        options |= {"size": 40, "name": "probe", "resources": {"GPU": 1}}
        workers = wsi.map_tiles(lambda b: probe(b.rgb), slide, out, **options)["a"].vectors("probe")
    assert np.unique(workers, axis=0)[:, 0].tolist() == [ord("a"), ord("b")]


def test_slide_with_one_part_runs_only_on_a_worker_with_the_resource(tmp_path):
    slides = [write_small_slide(tmp_path / f"{seed}.tif", seed, 100) for seed in range(6)]
    with start_thread_cluster(1) as client:
        client.cluster.scale(2)
        client.wait_for_workers(2)
        client.sync(client.cluster.workers[1].set_resources, accelerator=1)
        options = {"client": client, "resources": {"accelerator": 1}, "no_report": True}
        results = wsi.map_tiles(
            lambda _: distributed.get_worker().name, slides, tmp_path / "out", name="w", **options
        )
    assert results.table("w").compute()["value"].tolist() == [1] * 6


def test_next_batch_is_loaded_while_the_caller_holds_one():
    is_second_loaded = threading.Event()

    def load_batch(batch):
        if batch == (2, 3):
            is_second_loaded.set()
        return batch

    batches = batching.prefetch_batches(range(5), 2, load_batch)
    assert next(batches) == (0, 1)
    assert is_second_loaded.wait(30)
    assert list(batches) == [(2, 3), (4,)]
