"""TMA maps in list form."""

import numpy as np
import pytest

import wsi
from wsi.io import tables
from wsi.io.tma_map import read_tma_map

CORE_LISTS = {
    "ids.csv": ("Core,Unique ID,Height", "{row}-{col},{patient},180", {"Height": "180"}),
    "column-first.csv": ("Name,Case ID", "{col}-{row},{patient}", {}),
    "export.tsv": (
        "Image\tObject ID\tName\tMissing core\tCentroid X µm\tCase ID\tArea µm^2\tStage",
        "a.svs\t{row}{col}f\t{row}-0{col}\tFalse\t1.5\t{patient}\t9\tpT2",
        {"Stage": "pT2"},
    ),
    "a.qptma": (
        "file:/a.svs\na\n\nTMA grid width: 2\nTMA grid height: 2\n"
        "Core name\tX\tY\tWidth\tHeight\tPresent\tUnique ID",
        "{row}-{col}\t0\t0\t40\t40\ttrue\t{patient}",
        {},
    ),
}


@pytest.mark.parametrize("name", CORE_LISTS)
def test_qupath_core_list_is_read_as_tma_map(tmp_path, name):
    header, line, details = CORE_LISTS[name]
    cells = [["P1", "P2"], ["", "007"]]
    lines = [
        line.format(row="AB"[row], col=col + 1, patient=patient)
        for (row, col), patient in np.ndenumerate(cells)
    ]
    (tmp_path / name).write_text("\n".join([header, *lines]), "utf-8")
    tma_map = read_tma_map(str(tmp_path / name), None, ())
    assert name.endswith(tables.SUFFIXES)
    assert tma_map.cells.tolist() == cells
    assert tma_map.patient_metadata == {patient: [details] for patient in ("P1", "P2", "007")}


def test_core_list_without_patient_column_is_rejected(tmp_path):
    (tmp_path / "a.tsv").write_text("Image\tName\tMissing\na.svs\tA-1\tFalse\n")
    with pytest.raises(wsi.UsageError, match="patient"):
        read_tma_map(str(tmp_path / "a.tsv"), None, ())


def test_totals_row_is_skipped(tmp_path):
    (tmp_path / "a.csv").write_text("core,patient,age\nA1,P1,60\nTotal,,60\n")
    assert read_tma_map(str(tmp_path / "a.csv"), None, ()).cells.tolist() == [["P1"]]
