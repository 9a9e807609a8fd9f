"""Tiles that are read together have the same pixels as tiles that are read alone."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import wsi
from wsi.imaging.boxes import Box
from wsi.pipeline import tiling
from wsi.slides.tissue.mask import Mask

SHAPE, STORED_SIDE = (901, 1203), 128


@pytest.fixture(scope="module")
def slide(tmp_path_factory):
    path = tmp_path_factory.mktemp("slides") / "noise.tif"
    rgb = np.random.default_rng(0).integers(0, 256, (*SHAPE, 3), np.uint8)
    tifffile.imwrite(path, rgb, tile=(STORED_SIDE, STORED_SIDE), compression="jpeg")
    return wsi.open_slide(path, source_mpp=0.5)


def read_tiles(plane, mask, mpp, size, overlap, batch_size, is_local):
    """Yield the box and the pixels of each tile on `mask`."""
    tasks, block_size = tiling.group_tiles(mask, plane, mpp, size, batch_size, 2048)
    for origins in tasks:
        read_tile = tiling.create_tile_reader(plane, origins, size, overlap, block_size, is_local)
        for origin in origins.tolist():
            box = Box.from_shape((size, size)).translate(*origin).expand(overlap)
            yield box, read_tile(box)


@cache
def read_padded_plane(slide, mpp):
    plane = slide.plane(mpp)
    return plane.read(plane.box.expand(400))


@given(
    mpp=st.sampled_from([0.4, 0.5, 0.53, 1, 1.1, 4, 9]),
    size=st.integers(40, 300),
    overlap=st.integers(0, 50),
    batch_size=st.sampled_from([None, 3, 32]),
    is_local=st.booleans(),
    seed=st.integers(0, 9),
)
def test_tiles_equal_the_plane(slide, mpp, size, overlap, batch_size, is_local, seed):
    plane, mask = slide.plane(mpp), Mask(np.random.default_rng(seed).random((8, 11)) < 0.4, 60)
    padded = read_padded_plane(slide, mpp)
    for box, rgb in read_tiles(plane, mask, mpp, size, overlap, batch_size, is_local):
        assert np.array_equal(rgb, padded[box.translate(400, 400).slices]), box


def test_local_slide_decodes_only_the_stored_tiles_under_the_mask_once(slide):
    plane, decode_counts = slide.plane(0.5), np.zeros((8, 10), int)

    def read_source(level, box, shrink):
        decode_counts[box.to_grid_cells(STORED_SIDE).slices] += 1
        return plane.read_source(level, box, shrink)

    mask, expected = Mask(np.eye(10, 13, dtype=bool), 50), np.zeros_like(decode_counts)
    counting_plane = replace(plane, read_source=read_source)
    for box, _ in read_tiles(counting_plane, mask, 0.5, 100, 0, 32, is_local=True):
        expected[(box & plane.box).to_grid_cells(STORED_SIDE).slices] = 1
    assert 0 < expected.mean() < 0.5
    np.testing.assert_array_equal(decode_counts, expected)
