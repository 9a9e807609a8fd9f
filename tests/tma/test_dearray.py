import json
from functools import partial

import numpy as np
import openpyxl
import pandas as pd
import pytest
from PIL import Image
from scipy.spatial import KDTree

import wsi
from tests.helpers import read_slide_table
from tests.tma.small_tma import MAP_CELLS
from wsi.imaging import stains
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma
from wsi.phantoms.tma import generate_tma_phantom
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.tma import cores, dearray


@pytest.mark.parametrize("seed", range(12))
def test_find_grid_labels_distorted_phantom_correctly(seed):
    phantom = generate_tma_phantom(seed)
    grid = dearray.find_grid(phantom.rgb, (10, 100))
    detections = grid.cores[~grid.cores["missing"]]
    distance, nearest = KDTree(phantom.centers).query(detections[["x", "y"]])
    assert not grid.is_ambiguous
    assert (distance < phantom.pitch / 3).sum() >= len(phantom.centers) - 1
    np.testing.assert_array_equal(detections[["row", "col"]] - 1, phantom.labels[nearest])


@pytest.mark.parametrize("edge", [np.s_[20:24], np.s_[:, 20:24]], ids=["across", "down"])
def test_foreground_excludes_coverslip_edge(edge):
    rgb = draw_array_with_displaced_core(0, radius=14)
    clean = cores.compute_core_fits(rgb, (10, 100))
    rgb[edge] = 90
    np.testing.assert_array_equal(
        cores.compute_core_fits(rgb, (10, 100)).foreground, clean.foreground
    )


def test_dearray_detects_cores_on_real_overviews(data_directory, tmp_path, client):
    assert not wsi.dearray(
        data_directory / "tma/images", tmp_path, client=client, no_report=True
    ).failed
    hits = total = 0
    for path in (data_directory / "tma/truth").iterdir():
        truth = np.array([(core["x"], core["y"]) for core in json.loads(path.read_text())])
        detections = read_slide_table(tmp_path, path.stem, "cores").query("~missing")
        pitch = np.median(KDTree(truth).query(truth, 2)[0][:, 1])
        hits += (KDTree(detections[["x", "y"]]).query(truth)[0] < pitch / 3).sum()
        total += len(truth) + len(detections)
    assert 2 * hits / total > 0.98


@pytest.fixture(scope="module")
def ihc_array(tmp_path_factory):
    def draw_core(seed):
        rgb = generate_vessel_phantom(seed, (700, 700), coverage=None).rgb
        y, x = np.ogrid[:700, :700]
        rgb[np.hypot(y - 350, x - 350) > 300] = canvas.GLASS
        return rgb

    path = tmp_path_factory.mktemp("tma") / "tma.tif"
    scanned = MAP_CELLS[:, ::-1]
    canvas.save_slide(
        path,
        assemble_tma(
            [
                [
                    draw_core(4 * row_index + column_index) if patient else None
                    for column_index, patient in enumerate(row)
                ]
                for row_index, row in enumerate(scanned)
            ],
            760,
        ),
    )
    return path


def test_mvd_reports_cores_and_patients_from_workbook_map(ihc_array, tmp_path, client):
    book = openpyxl.Workbook()
    book.active.append(["notes"])
    sheet = book.create_sheet("Block 2")
    for row in MAP_CELLS:
        sheet.append([cell or None for cell in row])
    book.save(tmp_path / "maps.xlsx")
    (tmp_path / "cohort.csv").write_text(
        f"slide,tma_map,tma_sheet\n{ihc_array},maps.xlsx,block 2\n"
    )
    results = wsi.measure_mvd(tmp_path / "cohort.csv", tmp_path / "out", client=client)
    rows = results.regions.set_index("core")
    assert results.summary["tma_orientation"][0] == "flip-horizontal"
    assert rows.loc[["A1", "B4", "C4"], "patient"].tolist() == ["P3", "P4", "P7"]
    assert rows.loc[["A4", "C1"], "status"].tolist() == ["missing", "control"]
    assert rows["tissue_mm2"].dropna().tolist() == pytest.approx([np.pi * 0.15**2] * 10, rel=0.05)
    assert rows["n_vessels"].sum() == results.summary["n_vessels"][0]
    assert results.patients["patient"].tolist() == [f"P{i}" for i in range(1, 10)]


@pytest.mark.parametrize("kind", ["csv", "geojson"])
def test_dearray_uses_corrected_cores_file(tmp_path, client, kind):
    Image.fromarray(generate_tma_phantom(3).rgb).save(tmp_path / "tma.png")
    run_dearray = partial(
        wsi.dearray, tmp_path / "tma.png", tmp_path / "out", client=client, no_report=True
    )
    run_dearray()
    before = read_slide_table(tmp_path / "out", "tma", "cores").query("~missing")
    stored_path, corrected_path = tmp_path / f"out/tma/cores.{kind}", tmp_path / f"fixed.{kind}"
    if kind == "csv":
        written = pd.read_csv(stored_path)
        remaining = written[written["core"] != before["core"].iloc[0]]
        remaining.to_csv(corrected_path, sep=";", decimal=",", index=False)
    else:
        collection = json.loads(stored_path.read_text())
        corrected_path.write_text(json.dumps(collection["features"][1:]))
    assert not run_dearray(cores=corrected_path).failed
    after = read_slide_table(tmp_path / "out", "tma", "cores").query("~missing")
    assert after["core"].tolist() == before["core"].tolist()[1:]
    np.testing.assert_allclose(after[["x", "y"]], before[["x", "y"]][1:], atol=0.1)


def draw_array_with_displaced_core(shift, radius=16):
    """Return a 5 x 6 array in which C4 is missing and C3 is moved toward it by `shift` pitches."""
    hematoxylin = np.zeros((350, 400), np.float32)
    for row, col in np.ndindex(5, 6):
        if (row, col) != (2, 3):
            x = 75 + 50 * (col + shift * ((row, col) == (2, 2)))
            canvas.fill_polygon(
                hematoxylin,
                canvas.create_ellipse(np.array([x, 75 + 50 * row]), (radius,) * 2, 0),
                0.3,
            )
    return canvas.render_rgb([(hematoxylin, stains.HEMATOXYLIN)], np.random.default_rng(0))


@pytest.mark.parametrize("radius", [14, 18, 22])
@pytest.mark.parametrize("shift", [0.1, 0.25, 0.42, 0.5, 0.58, 0.75])
def test_core_between_two_positions_is_labeled_once(shift, radius):
    detections = dearray.find_grid(draw_array_with_displaced_core(shift, radius)).cores.query(
        "~missing"
    )
    assert len(detections) == 29
    (displaced_core,) = detections.query("row == 3 and col in (3, 4)").to_dict("records")
    if abs(shift - 0.5) < 0.1:
        assert {f"C{displaced_core['col']}", displaced_core["alternative"]} == {"C3", "C4"}
    else:
        assert (displaced_core["col"], displaced_core["alternative"]) == (3 + round(shift), None)
    assert detections["alternative"].count() <= 1


def test_ambiguous_core_is_excluded_from_patient_results(tmp_path, client):
    Image.fromarray(draw_array_with_displaced_core(0.5)).resize((3200, 2800)).save(
        tmp_path / "array.bmp"
    )
    (tmp_path / "map.csv").write_text(
        "\n".join(",".join(f"P{row}{col}" for col in range(6)) for row in range(5))
    )
    options = {"tma_map": tmp_path / "map.csv", "tma_orientation": "identity", "no_report": True}
    results = wsi.measure_mvd(
        tmp_path / "array.bmp", tmp_path / "out", mpp=0.5, client=client, **options
    )
    assert results.regions["needs_review"].str.contains("lies between").sum() == 1
    affected_patients = results.patients.query("patient in ('P22', 'P23')")
    assert affected_patients[["n_cores", "n_needs_review"]].sum().tolist() == [0, 1]
