"""Slides with different pixels never share a result or a correction."""

import os
import shutil
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from fsspec.implementations.local import LocalFileOpener

import wsi
from tests.helpers import write_small_slide
from tests.servers import FileHandler, serve_directory
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.slides import fingerprint
from wsi.storage.digests import get_prefix

pytestmark = pytest.mark.usefixtures("working_directory")


def write_tiff(path, rgb, compression=None):
    resolution = {"resolution": (2e4, 2e4), "resolutionunit": 3}
    tifffile.imwrite(path, rgb, tile=(256, 256), compression=compression, **resolution)
    return str(Path(path).absolute())


def write_biopsy(path, seed):
    """Write 12 MB of uncompressed background, with tissue only between the samples."""
    rgb = np.full((2048, 2048, 3), 255, np.uint8)
    rgb[300:500, 300:700] = generate_prostate_phantom("3", (200, 400), seed)
    return write_tiff(path, rgb)


def run_segmentation(inputs, **options):
    return wsi.segment_nuclei(inputs, "out", no_report=True, **options)


def read_centers(results, slide_name):
    return results[slide_name].table("nuclei")["x"].tolist()


def get_finish_time(results):
    return results.attempted[0].finished


@pytest.fixture
def small_samples(monkeypatch):
    """Treat files over 1 kB as large."""
    monkeypatch.setattr(fingerprint, "_SMALL_FILE_BYTES", 1000)
    monkeypatch.setattr(fingerprint, "_SAMPLE_BYTES", 16)


@pytest.fixture
def http_root(working_directory):
    with serve_directory(working_directory) as server:
        yield server.url


def test_slide_with_equal_samples_is_not_matched_as_renamed():
    first = fingerprint.compute_fingerprint(write_biopsy("a.tif", 0))
    run_segmentation("a.tif")
    os.remove("a.tif")
    second = fingerprint.compute_fingerprint(write_biopsy("b.tif", 1))
    assert get_prefix(first.content) == get_prefix(second.content)
    results = run_segmentation("b.tif")
    assert list(results) == ["a", "b"]
    assert read_centers(results, "a") != read_centers(results, "b")


def test_edit_with_restored_modification_time_invalidates_result_and_correction():
    write_biopsy("a.tif", 0)
    stat, centers = os.stat("a.tif"), read_centers(run_segmentation("a.tif"), "a")
    wsi.review("out", pd.DataFrame({"slide": ["a"], "score": ["reject"]}))
    write_biopsy("a.tif", 1)
    os.utime("a.tif", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    after = run_segmentation("a.tif")
    assert after.corrections["state"].tolist() == ["inapplicable"]
    assert read_centers(after, "a") != centers
    write_biopsy("a.tif", 0)
    assert run_segmentation("a.tif").corrections["state"].tolist() == ["applied"]


@cache
def generate_large_image(is_noise):
    if is_noise:
        return np.random.default_rng(0).integers(0, 256, (1024, 1024, 3), np.uint8)
    return generate_prostate_phantom("3", (1024, 1024), 0)


@pytest.mark.parametrize("compression", [None, "zlib", "lzw", "jpeg", "packbits"])
@pytest.mark.parametrize("is_noise", [False, True])
def test_swapping_two_tiles_changes_the_fingerprint(small_samples, compression, is_noise):
    rgb = generate_large_image(is_noise).copy()
    original = fingerprint.compute_fingerprint(write_tiff("a.tif", rgb, compression))
    copy = fingerprint.compute_fingerprint(write_tiff("copy.tif", rgb, compression))
    rgb[256:512, 256:768] = np.roll(rgb[256:512, 256:768], 256, axis=1)
    edited = fingerprint.compute_fingerprint(write_tiff("b.tif", rgb, compression))
    assert original.content == copy.content != edited.content


def test_compressed_slide_is_not_read_completely(monkeypatch):
    rgb = np.random.default_rng(0).integers(0, 256, (4096, 4096, 3), np.uint8)
    url, byte_counts = write_tiff("a.tif", rgb, "jpeg"), []

    def record_read(file, *arguments):
        byte_counts.append(len(data := file.f.read(*arguments)))
        return data

    monkeypatch.setattr(LocalFileOpener, "read", record_read)
    assert not fingerprint.compute_fingerprint(url).is_exhaustive
    assert 0 < sum(byte_counts) < os.path.getsize(url) / 10


def test_overwrite_recomputes_only_unverified_results(small_samples):
    write_small_slide("a.tif")
    finish_time = get_finish_time(run_segmentation("a.tif"))
    os.chmod("a.tif", 0o444)
    assert get_finish_time(run_segmentation("a.tif", overwrite=True)) == finish_time
    os.mkdir("archive")
    shutil.copy("a.tif", "archive")
    assert get_finish_time(run_segmentation("archive/a.tif")) == finish_time
    finish_time, previous = (
        get_finish_time(run_segmentation("archive/a.tif", overwrite=True)),
        finish_time,
    )
    assert finish_time > previous
    assert get_finish_time(run_segmentation("archive/a.tif", overwrite=True)) == finish_time


def test_replaced_http_zarr_is_analyzed_again(http_root):
    for seed, name in enumerate("ab"):
        wsi.convert(write_small_slide(f"{name}.tif", seed), f"{name}.ome.zarr")
    url = f"{http_root}/a.ome.zarr"
    finish_time = get_finish_time(run_segmentation(url))
    assert get_finish_time(run_segmentation(url)) == finish_time
    for chunk in filter(Path.is_file, Path("b.ome.zarr").rglob("[0-9]*")):
        shutil.copy(chunk, Path("a.ome.zarr", *chunk.parts[1:]))
    results = run_segmentation([url, "b.tif"])
    assert read_centers(results, "a") == read_centers(results, "b")


def test_overwrite_recomputes_slide_whose_server_reports_no_modification_time(
    http_root, small_samples, monkeypatch
):
    monkeypatch.setattr(FileHandler, "date_time_string", lambda *_: "")
    url = f"{http_root}/{write_small_slide('a.tif')}"
    finish_time = get_finish_time(run_segmentation(url))
    assert get_finish_time(run_segmentation(url)) == finish_time
    assert get_finish_time(run_segmentation(url, overwrite=True)) > finish_time
