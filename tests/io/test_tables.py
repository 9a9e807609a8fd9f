"""Defects that editors and spreadsheet programs introduce into manifests and TMA maps."""

import openpyxl
import pytest

import wsi
from wsi.io.cohort import find_slides
from wsi.io.tma_map import read_tma_map

ERROR_VALUES = ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#¡VALOR!", "#N/D", "Err:502", "####"]


def write_table(path, rows, merged_ranges=()):
    if path.suffix == ".csv":
        path.write_text("".join(",".join(row) + "\n" for row in rows), "utf-8")
        return path
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for merged_range in merged_ranges:
        workbook.active.merge_cells(merged_range)
    workbook.save(path)
    return path


def read_map_cells(path):
    return read_tma_map(str(path), None, ()).cells.tolist()


def read_patients(path):
    return [entry.patient for entry in find_slides(path)]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("rows", "line_number"),
    [
        ('a.svs,P1,"pale\nb.svs,P2,ok\nc.svs,P3,ok\n', 2),
        ('"a.svs,P1,pale\nb.svs,P2,ok\n', 2),
        ('a.svs,P1,ok\nb.svs,"P2,ok', 3),
        ('a.svs,P1,"pale\nb.svs,P2,"folded"\nc.svs,P3,ok\n', 2),
        ('"a.svs","P1,"ok"\n"b.svs","P2","ok"\n', 2),
        ('a.svs,P1,ok\nb.svs,P2,"\nc.svs,P3,"\n', 3),
        ('a.svs,P1,"two\nlines"\nb.svs,P2,"pale\nc.svs,P3,ok\n', 4),
        ('a.svs,P1,"pale\n' + "b.svs,P2,ok\n" * 20_000, 2),
    ],
    ids=["last", "first", "end", "next_quote", "one_line", "ditto", "after_multiline", "long"],
)
def test_unclosed_quote_error_names_line(tmp_path, delimiter, rows, line_number):
    (tmp_path / "a.csv").write_text(f"image,patient,note\n{rows}".replace(",", delimiter))
    with pytest.raises(wsi.UsageError, match=f"line {line_number} has a quote"):
        find_slides(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('5" wide', '5" wide'),
        ('"a,;"', "a,;"),
        ('"pale" section', "pale section"),
        ('"a, ""b"""  ', 'a, "b"'),
        ('"pale,\nfolded, torn"', "pale,\nfolded, torn"),
    ],
)
def test_unambiguous_quotes_are_accepted(tmp_path, cell, expected):
    (tmp_path / "a.csv").write_text(f"image,patient,note\na.svs,P1,{cell}\nb.svs,P2,ok")
    notes = [entry.metadata["note"] for entry in find_slides(tmp_path / "a.csv")]
    assert notes == [expected, "ok"]


@pytest.mark.parametrize("name", ["a.csv", "a.xlsx"])
@pytest.mark.parametrize("value", [*ERROR_VALUES, "1.23457E+11"])
def test_invalid_patient_id_error_names_line(tmp_path, name, value):
    for read, rows in (
        (read_patients, [["image", "patient"], ["a.svs", value]]),
        (read_map_cells, [["core", "patient"], ["A1", value]]),
        (read_map_cells, [["P1", "P2"], ["P3", value]]),
    ):
        with pytest.raises(wsi.UsageError, match=r"line 2: .*spreadsheet"):
            read(write_table(tmp_path / name, rows))


def test_error_value_in_metadata_is_empty_and_hash_prefixed_id_is_valid(tmp_path):
    rows = [["image", "patient", "stage"], ["a.svs", "#12", "#N/A"]]
    (entry,) = find_slides(write_table(tmp_path / "a.csv", rows))
    assert (entry.patient, entry.metadata) == ("#12", {"stage": ""})


def test_uncalculated_formula_error_names_line(tmp_path):
    path = write_table(tmp_path / "a.xlsx", [["image", "patient"], ["a.svs", "=LEFT(A2,1)"]])
    with pytest.raises(wsi.UsageError, match=r"line 2: patient .* recalculate"):
        find_slides(path)


@pytest.mark.parametrize("directive", ["sep={}", '"sep={}"', "SEP={0}{0}"])
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("rows", ["P1,P2\nP3,P4", ",1,2\nA,P1,P2\nB,P3,P4"])
def test_delimiter_directive_is_not_a_map_row(tmp_path, directive, delimiter, rows):
    text = directive.format(delimiter) + "\r\n" + rows.replace(",", delimiter)
    (tmp_path / "a.csv").write_text(text, "utf-8-sig")
    assert read_map_cells(tmp_path / "a.csv") == [["P1", "P2"], ["P3", "P4"]]


def test_merged_cells_repeat_their_value_except_in_a_title(tmp_path):
    rows = [["image", "patient"], ["a.svs", "P1"], ["b.svs"]]
    assert read_patients(write_table(tmp_path / "a.xlsx", rows, ["B2:B3"])) == ["P1", "P1"]
    rows = [["Prostate array 1"], ["P1", None, "P2"], ["P3"]]
    path = write_table(tmp_path / "b.xlsx", rows, ["A1:C1", "A2:B2", "A3:C3"])
    assert read_map_cells(path) == [["P1", "P1", "P2"], ["P3", "P3", "P3"]]


def test_merged_map_headings_are_removed(tmp_path):
    rows = [[None, "1", "2"], ["A", "P1", "P2"], [None, "P3", "P4"], ["B", "P5", "P6"]]
    path = write_table(tmp_path / "a.xlsx", rows, ["A2:A3"])
    assert read_map_cells(path) == [["P1", "P2"], ["P3", "P4"], ["P5", "P6"]]


def test_only_sheet_with_header_is_selected(tmp_path):
    path = write_table(tmp_path / "a.xlsx", [["image", "patient"], ["a.svs", "P1"]])
    workbook = openpyxl.load_workbook(path)
    workbook.create_sheet("Notes", 0).append(["Scanned in March"])
    workbook.save(path)
    assert read_patients(path) == ["P1"]
    workbook["Notes"].append(["image"])
    workbook.save(path)
    with pytest.raises(wsi.UsageError, match="Notes, Sheet"):
        find_slides(path)


def test_patient_ids_are_normalized_and_paths_are_not(tmp_path):
    decomposed = "Mu\u0308ller\xa03"
    rows = [["image", "patient"], [f"{decomposed}.svs", decomposed]]
    (entry,) = find_slides(write_table(tmp_path / "a.csv", rows))
    assert (entry.url, entry.patient) == (f"{tmp_path}/{decomposed}.svs", "Müller 3")
    assert read_map_cells(write_table(tmp_path / "b.csv", [[decomposed]])) == [["Müller 3"]]
