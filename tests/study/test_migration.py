"""Studies that 0.1.0 wrote on synthetic slides in /data/study.

The last run of the fixture format-1 was interrupted.
"""

import pandas as pd
import pytest

import wsi
from tests.helpers import read_all_files, read_slide_table, request_all_layers
from tests.study.release_fixtures import assert_matches_stored_tables, compute_mean, extract_fixture
from tests.viewer.browser_session import run_viewer_in_thread


@pytest.fixture
def study_directory(tmp_path):
    return extract_fixture("format-1", tmp_path)


def test_open_results_loads_all_values_without_writing(study_directory):
    before, results = read_all_files(study_directory), wsi.open_results(study_directory / "out")
    assert_matches_stored_tables(results, study_directory / "out")
    assert (
        results["a"]
        .table("nuclei")["x"]
        .equals(read_slide_table(study_directory / "out", "a", "nuclei")["x"])
    )
    assert results["b"].map("mvd")["mvd_per_mm2"].max() > 0
    assert results.patients["group"].tolist() == ["treated", "control"]
    assert wsi.status(study_directory / "out").counts == {
        "done": 4,
        "running": 1,
        "waiting": 0,
        "failed": 0,
    }
    assert wsi.load_model(study_directory / "own.model").card.stage == "angiogenesis"
    assert read_all_files(study_directory) == before
    assert len(wsi.export(study_directory / "out", "geojson")) == 4


def test_interrupted_run_resumes_in_moved_directory(study_directory, client):
    before = wsi.open_results(study_directory / "out").summary
    results = wsi.map_tiles(
        compute_mean,
        study_directory / "he.csv",
        study_directory / "out",
        name="mean",
        size=160,
        client=client,
    )
    assert results.summary["status"].tolist() == ["done"] * 3
    assert len(results["a"].table("mean")) == 4
    stable_columns = ["slide", "patient", "n_nuclei", "n_vessels", "n_cores"]
    pd.testing.assert_frame_equal(results.summary[stable_columns], before[stable_columns])
    wsi.segment_nuclei(study_directory / "he.csv", study_directory / "out", client=client)
    wsi.dearray(study_directory / "array.jpg", study_directory / "out", client=client)
    rerun = wsi.measure_mvd(
        study_directory / "ihc.csv",
        study_directory / "out",
        model=study_directory / "own.model",
        client=client,
    )
    assert rerun.patients["n_slides"].tolist() == [1, 1]
    assert rerun.summary["slide"].tolist() == ["a", "array", "b"]
    assert not list(study_directory.rglob("*.new.*"))


def test_migration_preserves_edited_tables(study_directory, client):
    grades, cores = study_directory / "out/grades.csv", study_directory / "out/array/cores.csv"
    grades.write_bytes(grades.read_bytes().replace(b"treated", b"checked"))
    cores.write_bytes(cores.read_bytes().replace(b"True", b"False"))
    edits = grades.read_bytes(), cores.read_bytes()
    wsi.dearray(study_directory / "array.jpg", study_directory / "out", client=client)
    assert (grades.read_bytes(), cores.read_bytes()) == edits
    assert "treated" in (study_directory / "out/grades.new.csv").read_text()


def test_legacy_grades_and_grade_model_load(tmp_path, client):
    extract_fixture("format-1-grades", tmp_path)
    before = wsi.open_results(tmp_path / "out")
    assert_matches_stored_tables(before, tmp_path / "out")
    assert before.grades["gleason_score"].tolist() == ["benign", "3+3", "4+4"]
    model = tmp_path / "own.model"
    rerun = wsi.grade(tmp_path / "cohort.csv", tmp_path / "out", model=model, client=client)
    assert rerun.grades["gleason_score"].tolist() == ["benign", "3+3", "4+4"]
    assert not list(tmp_path.rglob("*.new.*"))


def test_viewer_serves_study_without_writing(study_directory):
    before = read_all_files(study_directory)
    with run_viewer_in_thread(study_directory / "out") as base_url:
        responses = request_all_layers(base_url)
    assert "nuclei" in [layer["id"] for layer in responses["a"]["layers"]]
    assert responses["array"]["cores"] and read_all_files(study_directory) == before


def test_review_corrects_legacy_grades(tmp_path):
    extract_fixture("format-1-grades", tmp_path)
    first_row = wsi.open_results(tmp_path / "out").grades.iloc[0]
    decisions = pd.DataFrame({"slide": [first_row["slide"]], "score": "4+3"})
    results = wsi.review(tmp_path / "out", decisions)
    grades = pd.read_csv(tmp_path / "out/grades.csv")
    assert grades["gleason_score"].tolist() == ["4+3", "3+3", "4+4"]
    assert results.patients.set_index("patient")["highest_grade_group"][first_row["patient"]] >= 3


def test_review_updates_legacy_pages(study_directory):
    wsi.review(
        study_directory / "out",
        pd.DataFrame({"slide": ["array"], "score": "reject"}),
        reviewer="Ann",
    )
    page = (study_directory / "out/array/dearray.html").read_text()
    assert page.index("by Ann: rejected") < page.index("Before review")
    assert not list(study_directory.rglob("*.new.*"))
