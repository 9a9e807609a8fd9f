"""Tests that reads decode the stored tiles that they share only once."""

from dataclasses import replace

import imagecodecs
import numpy as np
import pytest
import tifffile

import wsi
from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("jpeg2000") / "slide.tif"
    rgb = np.random.default_rng(0).integers(0, 256, (256, 256, 3), np.uint8)
    tifffile.imwrite(path, rgb, tile=(16, 16), compression="jpeg2000", photometric="rgb")
    return path


def test_overlapping_reads_decode_each_tile_once(path, monkeypatch):
    expected, plane = tifffile.imread(path), wsi.open_slide(path, source_mpp=0.5).plane(0.5)
    decode, streams = imagecodecs.jpeg2k_decode, []

    def record_stream(data):
        streams.append(data)
        return decode(data)

    monkeypatch.setattr(imagecodecs, "jpeg2k_decode", record_stream)
    for core in plane.box.iterate_blocks(128):
        box = core.expand(6) & plane.box
        rgb = plane.read(box)
        np.testing.assert_array_equal(rgb, expected[box.slices])
        rgb[:] = 0
    assert len(streams) == len(set(streams)) == 256
    # The inner tiles of a read are not retained.
    plane.read(Box(64, 64, 80, 80))
    assert len(streams) == 257


def test_default_tile_of_a_40x_scan_is_one_read(path):
    header = replace(wsi.open_slide(path).header, shapes=((20_000, 20_000),), downsamples=())
    source_boxes = []

    def read_source(level, box, shrink):
        source_boxes.append(box)
        return np.zeros((*box.shape, 3), np.uint8)

    Plane(header, read_source, (1.98, 1.98)).read(Box(2048, 2048, 4096, 4096).expand(96))
    assert len(source_boxes) == 1
