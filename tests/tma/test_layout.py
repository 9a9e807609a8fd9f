import numpy as np
import pandas as pd
import pytest

from tests.tma.small_tma import MAP_CELLS
from wsi.io.tma_map import read_tma_map
from wsi.tma import layout


def build_core_table(present):
    rows, cols = np.indices(present.shape).reshape(2, -1) + 1
    return pd.DataFrame(
        {
            "row": rows,
            "col": cols,
            "missing": ~present.ravel(),
            "coverage": present.ravel() * 1.0,
            "detached": False,
        }
    )


@pytest.mark.parametrize("name", layout.ORIENTATIONS)
def test_map_orientation_is_inferred_from_blanks(name):
    scanned = layout.ORIENTATIONS[name](MAP_CELLS)
    assignment = layout.assign_patients(build_core_table(scanned != ""), MAP_CELLS, None, {"liver"})
    assert (assignment.orientation, assignment.entries) == (name, scanned.ravel().tolist())


def test_ambiguous_or_mismatched_map_assigns_no_patients():
    full_map = np.where(MAP_CELLS == "", "P0", MAP_CELLS)
    all_cores = build_core_table(np.ones((3, 4), bool))
    assert "ambiguous" in layout.assign_patients(all_cores, full_map, None, ()).problem
    assert (
        layout.assign_patients(all_cores, full_map, "rotate180", ()).entries
        == full_map.ravel().tolist()[::-1]
    )
    assert (
        "does not match"
        in layout.assign_patients(
            build_core_table(np.ones((2, 4), bool)), full_map, "identity", ()
        ).problem
    )
    assert (
        "blanks"
        in layout.assign_patients(
            build_core_table(MAP_CELLS != ""), MAP_CELLS, "rotate180", ()
        ).problem
    )
    # Missing cores can match the blanks of another orientation.
    symmetric_presence = (MAP_CELLS != "") & (MAP_CELLS[:, ::-1] != "")
    assert (
        layout.assign_patients(build_core_table(symmetric_presence), MAP_CELLS, None, ()).entries
        is None
    )


def test_missing_row_and_empty_column_do_not_shift_patients():
    cells = np.vstack([MAP_CELLS, [["Q1", "Q2", "Q3", "Q4"]]])
    scanned = np.insert(cells, 2, "", 1)
    present = scanned != ""
    present[2] = False
    assignment = layout.assign_patients(build_core_table(present), cells, "identity", ())
    assert np.array(assignment.entries)[present.ravel()].tolist() == scanned[present].tolist()


MAPS = {
    "bare": ",P1,P2,P3\nP4,P5,,P6\nP7,P8,P9,Liver\n",
    "headed": "TMA 7 layout\n\n;1;2;3;4\nA;-;P1;P2;P3\nB;P4;P5;empty;P6\nC;P7;P8;P9;Liver\n;;;;\n",
    "titled": "Prostate block seven\n,P1,P2,P3\nP4,P5,,P6\nP7,P8,P9,Liver\n",
    "list": "Row,Column,Patient ID\n"
    + "".join(f"{'ABC'[r]},{c + 1},{p}\n" for (r, c), p in np.ndenumerate(MAP_CELLS) if p),
    "named": "core\tpatient\n"
    + "".join(f"{'ABC'[r]}-{c + 1}\t{p}\n" for (r, c), p in np.ndenumerate(MAP_CELLS)),
}


@pytest.mark.parametrize("name", MAPS)
def test_read_tma_map_accepts_grid_and_list_formats(tmp_path, name):
    (tmp_path / "map.csv").write_text(MAPS[name])
    cells = read_tma_map(str(tmp_path / "map.csv"), None, ()).cells
    np.testing.assert_array_equal(cells[(cells != "").any(1)], MAP_CELLS)


@pytest.mark.parametrize(
    "text", ["1,2,3\n4,5,6\n7,8,9\n", "1,1,2\n2,3,3\n", "001,002,003\n002,005,006\n"]
)
def test_read_tma_map_does_not_parse_numeric_ids_as_headers(tmp_path, text):
    (tmp_path / "map.csv").write_text(text)
    assert read_tma_map(str(tmp_path / "map.csv"), None, ()).cells.tolist() == [
        line.split(",") for line in text.split()
    ]
