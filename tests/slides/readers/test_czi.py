"""Tests of the CZI reader."""

import czifile
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import wsi
from tests.slides import slide_files as files
from tests.slides.slide_files import FIELD, SECOND_FIELD, make_czi_subblock, read_pixels, write_czi


@pytest.mark.parametrize("dimensions", ["T", "B", "Z", "H", "TZBM"])
def test_czi_accepts_dimensions_of_size_one(tmp_path, dimensions):
    path = write_czi(
        tmp_path / "a.czi", make_czi_subblock(SECOND_FIELD, **dict.fromkeys(dimensions, 2))
    )
    assert wsi.open_slide(path).mpp == 0.5
    assert_array_equal(read_pixels(path), SECOND_FIELD)


@pytest.mark.parametrize("compression", [files.CZI_JPEG_XR, files.CZI_ZSTD])
def test_czi_decodes_compressed_subblocks(tmp_path, compression):
    path = write_czi(tmp_path / "a.czi", make_czi_subblock(SECOND_FIELD, compression=compression))
    assert_array_equal(read_pixels(path), SECOND_FIELD)


def test_czi_scales_samples_by_component_bit_count(tmp_path):
    samples = np.rint(SECOND_FIELD * (4095 / 255)).astype("u2")
    path = write_czi(tmp_path / "a.czi", make_czi_subblock(samples), bit_count=12)
    assert_array_equal(read_pixels(path), SECOND_FIELD)


def test_czi_mosaic_draws_higher_index_on_top(tmp_path):
    subblocks = make_czi_subblock(SECOND_FIELD, 300, 700, M=1), make_czi_subblock(FIELD, M=0)
    path = write_czi(tmp_path / "a.czi", *subblocks)
    expected = czifile.imread(path, fillvalue=255)
    assert_array_equal(expected[300:700, 700:], SECOND_FIELD)
    assert_array_equal(read_pixels(path), expected)


def test_czi_reduced_level_is_white_outside_scanned_area(tmp_path, caplog):
    canvas = np.zeros((800, 1040, 3), np.uint8)
    canvas[:400, :520] = canvas[400:, 520:] = SECOND_FIELD
    path = write_czi(
        tmp_path / "a.czi",
        make_czi_subblock(SECOND_FIELD, -5000, -9000, M=0),
        make_czi_subblock(SECOND_FIELD, -4600, -8480, M=1),
        make_czi_subblock(files.downsample_image(canvas, 2), -5000, -9000, downsample=2),
    )
    canvas[:400, 520:] = canvas[400:, :520] = 255
    slide = wsi.open_slide(path)
    assert slide.info()["level_sizes"] == [[1040, 800], [520, 400]]
    assert_array_equal(slide.plane().read(), canvas)
    assert_array_equal(slide.plane(1.0).read(), files.downsample_image(canvas, 2))
    assert not caplog.text


@pytest.mark.parametrize(
    ("dimension", "message"), [("Z", "2 focal planes"), ("T", "2 time points"), ("C", "2 channels")]
)
def test_czi_rejects_multiple_planes(tmp_path, dimension, message):
    subblocks = [make_czi_subblock(SECOND_FIELD, **{dimension: index}) for index in range(2)]
    with pytest.raises(wsi.SlideError, match=message):
        wsi.open_slide(write_czi(tmp_path / "a.czi", *subblocks))


def test_czi_rejects_grayscale_multi_file_and_truncated_files(tmp_path):
    with pytest.raises(wsi.SlideError, match="GRAY8"):
        wsi.open_slide(write_czi(tmp_path / "gray.czi", make_czi_subblock(SECOND_FIELD[..., 0])))
    with pytest.raises(wsi.SlideError, match="multi-file"):
        wsi.open_slide(
            write_czi(tmp_path / "part.czi", make_czi_subblock(SECOND_FIELD), file_part=1)
        )
    path = write_czi(
        tmp_path / "a.czi", make_czi_subblock(SECOND_FIELD), make_czi_subblock(SECOND_FIELD, 400)
    )
    path.write_bytes(path.read_bytes()[: SECOND_FIELD.size + 2000])
    with pytest.raises(wsi.SlideError, match="truncated"):
        wsi.open_slide(path)
