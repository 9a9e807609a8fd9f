"""Tests of multi-file and preview-only containers, orientation tags and mpp conflicts."""

import struct

import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

import wsi
from tests.slides import slide_files as files
from tests.slides.slide_files import FIELD, SECOND_FIELD, find_slide_paths, read_pixels


def test_vms_parts_are_not_listed_as_slides(tmp_path):
    (tmp_path / "scan.vms").write_text("ImageFile=a.jpg\nMacroImage=macro.jpg\n")
    for name in ("a.jpg", "macro.jpg", "other.jpg"):
        (tmp_path / name).touch()
    assert find_slide_paths(tmp_path, tmp_path) == ["other.jpg", "scan.vms"]


@pytest.mark.parametrize(("name", "message"), [("a.VSI", "Olympus VSI"), ("a.nef", "camera raw")])
def test_preview_container_is_rejected_by_extension(tmp_path, name, message, caplog):
    tifffile.imwrite(tmp_path / name, SECOND_FIELD)
    with pytest.raises(wsi.SlideError, match=message):
        wsi.open_slide(tmp_path / name, source_mpp=0.5)
    files.write_svs(tmp_path / "b.svs")
    assert find_slide_paths(tmp_path, tmp_path) == ["b.svs"]
    assert f"{name} ({message} is not supported)" in caplog.text


def test_renamed_vsi_is_rejected_by_signature(tmp_path):
    (tmp_path / "a.tif").write_bytes(b"II*\0" + struct.pack("<IHH", 64, 24, 21321) + bytes(200))
    with pytest.raises(wsi.SlideError, match="Olympus VSI"):
        wsi.open_slide(tmp_path / "a.tif")


def test_preview_of_larger_subifd_is_rejected(tmp_path):
    preview = files.downsample_image(FIELD, 4), {"subifds": 1, "subfiletype": 1}
    with pytest.raises(wsi.SlideError, match="only a preview"):
        wsi.open_slide(files.write_pages(tmp_path / "a.tif", preview, (FIELD, {})))


@pytest.mark.parametrize("orientation", range(9))
def test_tiff_is_read_only_with_default_orientation(tmp_path, orientation):
    path = files.write_pyramid(
        tmp_path / "a.tif", SECOND_FIELD, extratags=[(274, "H", 1, orientation)]
    )
    if orientation < 2:
        assert_array_equal(read_pixels(path), SECOND_FIELD)
    else:
        with pytest.raises(wsi.SlideError, match=f"Orientation tag is {orientation}"):
            wsi.open_slide(path)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp"])
def test_exif_orientation_keeps_stored_order_and_warns(tmp_path, name, caplog):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(SECOND_FIELD).save(tmp_path / name, exif=exif)
    assert_array_equal(read_pixels(tmp_path / name), Image.open(tmp_path / name))
    assert "EXIF Orientation is 6" in caplog.text


def test_default_mpp_that_contradicts_file_is_reported(tmp_path, caplog):
    path = files.write_pyramid(tmp_path / "a.tif", SECOND_FIELD)
    assert not wsi.open_slide(path, default_mpp=0.504).warnings
    assert not wsi.open_slide(path, source_mpp=1.0, default_mpp=0.25).warnings
    (warning,) = wsi.open_slide(path, default_mpp=0.25).warnings
    for fragment in ("0.5 µm", "0.25 µm", "--mpp", "manifest"):
        assert fragment in warning
    assert warning in caplog.text
