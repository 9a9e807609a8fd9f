"""Tests of DICOM slide discovery and reading."""

import pytest
from numpy.testing import assert_array_equal
from PIL import Image

import wsi
from tests.slides import slide_files as files
from tests.slides.slide_files import FIELD, find_slide_paths, read_pixels, write_dicom
from wsi.io.cohort import find_slides
from wsi.slides.readers import formats

ANNOTATION_CLASS_UID = "1.2.840.10008.5.1.4.1.1.91.1"
DIRECTORY_CLASS_UID = "1.2.840.10008.1.3.10"


@pytest.mark.parametrize("name", ["{}.dcm", "{}.DCM", "IM00000{}", "1.2.840.113.{}", "{}.ima"])
def test_dicom_directory_ignores_file_names_and_other_objects(tmp_path, name):
    directory = write_dicom(tmp_path / "scan", name=name)
    write_dicom(directory, series=5, name="0-annotation-{}.dcm", sop_class=ANNOTATION_CLASS_UID)
    (directory / "._1.dcm").write_bytes(b"\x00\x05\x16\x07".ljust(4096, b"\0"))
    (directory / "LOCKFILE").touch()
    Image.fromarray(files.LABEL).save(directory / "label.jpg")
    for inputs in (tmp_path, directory, directory / "*"):
        assert find_slide_paths(inputs, tmp_path) == ["scan"]
    for path in (directory, directory / name.format(4)):
        assert_array_equal(read_pixels(path)[:763, :901], FIELD)


def test_dicom_file_has_other_levels_as_companions(tmp_path):
    directory = write_dicom(tmp_path / "scan")
    write_dicom(directory, series=5, name="other-{}")
    assert formats.list_companions(f"{directory}/2.dcm") == [f"{directory}/{n}.dcm" for n in (1, 4)]
    assert formats.list_companions(str(directory)) == []


def test_each_dicom_series_in_directory_is_a_slide(tmp_path):
    write_dicom(tmp_path, name="A{}")
    write_dicom(tmp_path, rgb=FIELD[::-1], series=5, name="B{}")
    assert find_slide_paths(tmp_path, tmp_path) == ["A1", "B1"]
    assert find_slide_paths(tmp_path / "B*", tmp_path) == ["B1"]
    assert_array_equal(read_pixels(tmp_path / "B1")[:763, :901], FIELD[::-1])
    with pytest.raises(wsi.SlideError, match=r"2 DICOM slides.*A1, B1"):
        wsi.open_slide(tmp_path)


def test_dicom_files_do_not_hide_other_slides(tmp_path):
    write_dicom(tmp_path)
    files.write_svs(tmp_path / "a.svs")
    assert find_slide_paths(tmp_path, tmp_path) == ["1.dcm", "a.svs"]


def test_dicom_directory_does_not_hide_slides_in_subdirectories(tmp_path):
    write_dicom(tmp_path / "scan")
    write_dicom(tmp_path / "scan/nested", series=5)
    assert find_slide_paths(tmp_path / "scan", tmp_path) == ["scan", "scan/nested"]


def test_dicomdir_export_is_searched_recursively(tmp_path):
    export = write_dicom(tmp_path / "export", name="DICOMDIR", sop_class=DIRECTORY_CLASS_UID)
    write_dicom(export / "DICOM/ST1/SE1", name="IM{}")
    for path in (export, export / "DICOMDIR"):
        assert find_slide_paths(path, tmp_path) == ["export"]
        assert_array_equal(read_pixels(path)[:763, :901], FIELD)
    write_dicom(export / "SE2", series=5, name="IM{}")
    for path in (tmp_path, export, export / "DICOMDIR", export / "**"):
        assert find_slide_paths(path, export) == ["DICOM/ST1/SE1/IM1", "SE2/IM1"]


@pytest.mark.parametrize("size", [0, 200])
def test_dicom_rejects_truncated_full_resolution_header(tmp_path, size):
    path = write_dicom(tmp_path / "scan") / "1.dcm"
    path.write_bytes(path.read_bytes()[:size])
    (entry,) = find_slides(tmp_path)
    with pytest.raises(wsi.SlideError, match=r"1\.dcm is unreadable"):
        entry.open_slide()
