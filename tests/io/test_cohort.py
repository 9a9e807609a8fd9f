"""Manifests, directories and URLs as slide inputs."""

import csv
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wsi
from wsi import storage
from wsi.io import tables
from wsi.io.cohort import find_slides

CELL_TEXTS = (
    st.text('abcXYZ019 ,;"éµ-', min_size=1, max_size=8)
    .map(str.strip)
    .filter(lambda text: len(text) > 3)
)


@given(
    st.lists(CELL_TEXTS, min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Cohort of 2026\r\n\r\n", "sep=;\n"]),
)
def test_manifest_is_independent_of_delimiter_and_encoding(
    tmp_path_factory, notes, delimiter, encoding, title
):
    text = io.StringIO()
    rows = [
        [f"{i}.svs", "0.25" if delimiter == "," else "0,25", "007", note]
        for i, note in enumerate(notes)
    ]
    csv.writer(text, delimiter=delimiter).writerows(
        [[" Image", "MPP (µm)", "Patient ID", "note"], *rows, [""] * 4]
    )
    path = tmp_path_factory.mktemp("manifest") / "cohort.CSV"
    path.write_bytes((title + text.getvalue()).encode(encoding))
    actual = [(entry.url, entry.mpp, entry.patient, entry.metadata) for entry in find_slides(path)]
    assert actual == [
        (f"{path.parent}/{i}.svs", 0.25, "007", {"note": note}) for i, note in enumerate(notes)
    ]


def test_workbook_preserves_formatted_leading_zeros(tmp_path):
    workbook = openpyxl.Workbook()
    for row in (["Our slides"], [], ["slide", "patient", "mpp"], ["scans\\a.svs", 7, 0.5]):
        workbook.active.append(row)
    workbook.active["B4"].number_format = "000"
    workbook.save(tmp_path / "cohort.xlsx")
    (entry,) = find_slides(tmp_path / "cohort.xlsx")
    assert (entry.url, entry.patient, entry.mpp) == (f"{tmp_path}/scans/a.svs", "007", 0.5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,mpp\na.svs,0.5", "no header row"),
        ("image,mpp\na.svs,0,5", "line 2: more cells"),
        ("image,mpp\na.svs,20x", "line 2: mpp is '20x'"),
        ("image,mpp\na.svs,250", "implausible"),
        ("image,patient\n,P1", "image is empty"),
        ("image,patient\na.svs,P1\na.svs,P2", "listed twice"),
        ("image,mpp,MPP\na.svs,0.5,0.25", "appears twice"),
        ("image\n", "no rows"),
    ],
)
def test_invalid_manifest_raises_usage_error(tmp_path, text, message):
    (tmp_path / "cohort.csv").write_text(text)
    with pytest.raises(wsi.UsageError, match=message):
        find_slides(tmp_path / "cohort.csv")


def test_directory_listing_logs_skipped_files(tmp_path, caplog):
    for name in ("a.SVS", "b [1].ome.tif", "notes.docx", "deep/c.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert [storage.get_file_name(entry.url) for entry in find_slides(tmp_path)] == [
        "a.SVS",
        "b [1].ome.tif",
    ]
    assert "deep/, notes.docx" in caplog.text
    assert (
        len(find_slides([tmp_path / "**/*.png", tmp_path / "b [1].ome.tif", tmp_path / "deep"]))
        == 2
    )


def test_dicom_directory_is_one_slide(data_directory):
    assert len(find_slides(data_directory / "formats")) == 9
    assert (
        len(
            find_slides(
                [
                    data_directory / "formats/CMU-1-Small-Region-dicom",
                    data_directory / "formats/*dicom/*.dcm",
                ]
            )
        )
        == 1
    )


def test_url_signature_is_redacted_and_excluded_from_address():
    url = "https://me:hunter2@example.org/get?id=1&X-Amz-Signature=abc"
    assert (
        storage.redact_urls(f"403, url='{url}' ({url}: no)")
        == "403, url='https://example.org/get' (https://example.org/get: no)"
    )
    assert (
        storage.compute_url_digest(url)
        == storage.compute_url_digest(url.replace("abc", "xyz"))
        != storage.compute_url_digest(url.replace("id=1", "id=2"))
    )


@pytest.mark.parametrize(
    ("x", "y", "expected"),
    [
        ("1,200", "40,5", 1.2),
        ("150.523", "1200.125", 150.523),
        ("1,200", "40.5", None),
        ("1.200", "40", None),
    ],
)
def test_ambiguous_separator_is_inferred_from_other_numbers(tmp_path, x, y, expected):
    (tmp_path / "t.csv").write_text(f"x;y\n{x};{y}\n")
    (row,) = tables.read_rows(str(tmp_path / "t.csv"), {"x": ["x"], "y": ["y"]}, ["x"])
    if expected:
        assert row.parse_pixels("x") == expected
    else:
        with pytest.raises(wsi.UsageError, match=r"line 2: x is .* ambiguous"):
            row.parse_pixels("x")
