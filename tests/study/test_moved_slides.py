"""Matching of moved slides takes linear work, even if all files have the same stem."""

from unittest import mock

from wsi.io.cohort import SlideInput
from wsi.slides.fingerprint import Fingerprint
from wsi.study import moved_slides
from wsi.study.records import FileLocation, ManifestRow, SlideRecord

SLIDE_COUNT = 50


def create_slide(directory, index, **fields):
    location = FileLocation(source=f"{directory}/{index}/he.svs", address=str(index))
    return SlideRecord(name=f"he-{index}", place=location, **fields)


def create_file(index, content, patient=None):
    url = f"/new/{index}/he.svs"
    location = FileLocation(source=url, address=url)
    entry = SlideInput(url, patient=patient)
    return moved_slides.NewFile(entry, location, Fingerprint("stamp", content))


def test_files_with_equal_stems_match_by_content_or_by_its_format_2_prefix(tmp_path):
    slides = [create_slide(tmp_path, i, content=c) for i, c in enumerate(["a-1", "a-2", "b"])]
    files = [create_file(i, content) for i, content in enumerate(["b-1", "a-3", "a-2", "a-2"])]
    assert moved_slides.match_moved_slides(files, slides) == {0: slides[2], 2: slides[1]}


def test_unread_slides_are_read_once_and_match_by_patient(tmp_path):
    indices = range(SLIDE_COUNT)
    slides = [create_slide(tmp_path, i, listings=[ManifestRow(patient=f"P{i}")]) for i in indices]
    files = [create_file(i, f"content{i}", f"P{i}") for i in reversed(indices)]
    with mock.patch.object(
        moved_slides, "compute_fingerprint", wraps=moved_slides.compute_fingerprint
    ) as compute_fingerprint:
        matches = moved_slides.match_moved_slides(files, slides)
    assert matches == dict(enumerate(reversed(slides)))
    assert compute_fingerprint.call_count == SLIDE_COUNT
