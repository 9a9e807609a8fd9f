"""Importing scores, acceptances and rejections from a spreadsheet with `wsi review`."""

import gzip
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

import wsi
from tests.helpers import (
    INJECTION_TEXT,
    read_all_files,
    save_corrections,
    write_small_slide,
)
from tests.tma.small_tma import grade_small_tma, save_core_edit
from wsi.analyses.grade import scoring
from wsi.analyses.grade.pooling import compute_patient_grade
from wsi.study.corrections.log import Undo


def submit_review(*lines, header="slide,core,score", out="out", **options):
    Path("review.csv").write_text("\n".join([header, *lines]))
    return wsi.review(out, "review.csv", **options)


def read_grades(out="out"):
    return pd.read_csv(Path(out, "grades.csv")).set_index("core")


def regrade_tma(**options):
    return wsi.grade("tma.tif", "out", tma_map="map.csv", tma_orientation="identity", **options)


def test_score_propagates_to_tables_pages_and_exports(cli_runner, tma_output_directory):
    before = read_grades()
    wsi.export(tma_output_directory)
    Path("review.csv").write_text("slide,core,score\ntma,A1,3+4\ntma,A2,4+5\ntma,B1,benign\n")
    run = cli_runner("review", tma_output_directory, "review.csv", "--reviewer", INJECTION_TEXT)
    assert run.returncode == 0 and run.stdout.splitlines()[-1].startswith("3 applied; ")

    after = read_grades()
    reviewed = after.loc[["A1", "A2", "B1"]]
    assert reviewed["gleason_score"].tolist() == ["3+4", "4+5", "benign"]
    assert reviewed["grade_group"].tolist() == [2, 5, 0]
    assert set(reviewed["status"]) == {"graded"} and reviewed["needs_review"].isna().all()
    model_scores = before["gleason_score"].fillna(before["suggested_score"])
    assert reviewed["model_gleason_score"].tolist() == model_scores[reviewed.index].tolist()
    assert after["reviewed"][after["reviewed"]].index.tolist() == reviewed.index.tolist()
    assert set(reviewed["reviewed_by"]) == {"'" + INJECTION_TEXT}
    pd.testing.assert_series_equal(after["p_4"], before["p_4"])

    patients = pd.read_csv(tma_output_directory / "patients.csv").set_index("patient")
    assert patients["gleason_score"][["P1", "P2"]].tolist() == ["3+4", "4+5"]
    assert patients.loc["P2", ["n_cores", "n_reviewed", "n_needs_review"]].tolist() == [2, 2, 0]
    assert pd.isna(patients["percent_pattern_4"]["P2"])
    assert (
        pd.read_csv(tma_output_directory / "summary.csv")["n_graded"][0]
        == (after["status"] == "graded").sum()
    )
    for page in ("report.html", "tma/grade.html"):
        text = (tma_output_directory / page).read_text()
        assert "scored 4+5" in text and "<img src=x" not in text
    assert (
        "On 1 slide, 1 reviewer scored 3 specimens."
        in (tma_output_directory / "report.html").read_text()
    )

    assert not (tma_output_directory / "tma/export/scores.geojson.gz").exists()
    wsi.export(tma_output_directory)
    wsi.export(tma_output_directory, "csv")
    exported = json.loads(
        gzip.decompress((tma_output_directory / "tma/export/scores.geojson.gz").read_bytes())
    )
    properties = {f["properties"]["name"]: f["properties"] for f in exported["features"]}["A2"]
    assert properties["classification"]["name"] == "4+5"
    assert properties["metadata"]["model_gleason_score"] == model_scores["A2"]
    for table in (
        pd.read_csv(tma_output_directory / "tma/export/scores.csv"),
        wsi.open_results(tma_output_directory).table("scores").compute(),
    ):
        assert list(table[table["reviewed"]]["gleason_score"]) == ["3+4", "4+5", "benign"]


@pytest.mark.parametrize("score", scoring.SCORES)
@pytest.mark.parametrize("status", ["needs_review", "out_of_focus"])
def test_single_core_patient_has_reviewed_score(score, status):
    row = {"status": status, "n_windows": 30}
    if status == "needs_review":
        fractions = {"share_benign": 0.5, "share_3": 0.4, "share_4": 0.1, "share_5": 0.0}
        row |= fractions | {"suggested_score": "3+4", "graded_mm2": 0.3, "rule": "resection"}
    pooled = compute_patient_grade(
        [scoring.apply_score(row, score)], {"min_second_share": 0.05}, []
    )
    assert pooled["gleason_score"] == score


@pytest.mark.parametrize("text", ["3+4", " 3 + 4 ", "3+4=7", "7 (3+4)", "Gleason score 3+4 (7)"])
def test_parse_accepts_common_score_notations(text):
    assert scoring.parse_score(text) == "3+4"


def test_accept_and_reject_update_grades_and_patients(tma_output_directory):
    before = read_grades()
    results = submit_review("TMA,a02,Accept", "tma.tif,A1,rejected")
    after = read_grades()
    assert after["gleason_score"]["A2"] == before["suggested_score"]["A2"]
    assert after["share_3"]["A2"] == before["share_3"]["A2"]
    assert after["status"]["A1"] == "rejected" and pd.isna(after["grade_group"]["A1"])
    assert after["model_gleason_score"]["A1"] == before["gleason_score"]["A1"]
    first = results.patients.set_index("patient").loc["P1"]
    assert first[["n_cores", "n_rejected", "n_cores_failed"]].tolist() == [0, 1, 0]
    assert (
        submit_review("tma,A1,accept").grades["gleason_score"][0] == before["gleason_score"]["A1"]
    )


def test_pooling_includes_accepted_and_excludes_rejected_slides(data_directory, working_directory):
    slides = [
        data_directory / "slides/kidney-cd20-20x.tif",
        data_directory / "slides/acinar-cd31-field.jpg",
    ]
    manifest = pd.DataFrame({"slide": slides, "patient": ["P1", "P2"]})
    before = wsi.measure_mvd(manifest, "out", mpp=0.5).summary.set_index("patient")
    assert before["needs_review"].notna().tolist() == [False, True]
    decisions = pd.DataFrame({"slide": before["slide"], "score": ["reject", "accept"]})
    results = wsi.review("out", decisions)
    summary, patients = (
        table.set_index("patient") for table in (results.summary, results.patients)
    )
    assert summary["needs_review"].isna().all() and summary["reviewed"].all()
    assert set(summary["status"]) == {"done"}
    assert patients["mvd_per_mm2"]["P1"] == pytest.approx(before["suggested_mvd_per_mm2"]["P1"])
    for table in summary, patients:
        assert table.loc["P2", ["mvd_per_mm2", "n_vessels"]].isna().all()
    assert summary["model_mvd_per_mm2"]["P2"] == before["mvd_per_mm2"]["P2"]
    assert "Needs review" not in Path("out/kidney-cd20-20x/mvd.html").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tam,A1,3+4", "no slide is named 'tam'; the nearest are tma"),
        ("tma,F9,3+4", "there is no F9"),
        ("tma,B2,3+4", "B2 is marked missing"),
        ("tma,,3+4", "must name its core"),
        ("tma,,accept", "must name its core"),
        ("tma,A1,7", "'7' is not accept, reject, benign or a score"),
        ("tma,A1,4", "'4' is not accept"),
        ("tma,A1,3+4=8", "'3+4=8' is not accept"),
        ("tma,A2,4+4", "4+4 conflicts with 3+3 in an earlier row"),
    ],
)
def test_invalid_row_reports_line_number_and_saves_nothing(tma_output_directory, line, cause):
    before = read_all_files(tma_output_directory)
    with pytest.raises(wsi.UsageError) as raised:
        submit_review("tma,A2,3+3", line)
    assert "review.csv, line 3: " in str(raised.value) and cause in str(raised.value)
    assert read_all_files(tma_output_directory) == before


def test_multi_slide_study_requires_slide_column(tma_output_directory):
    assert submit_review("A2,4+3", header="core,score").grades["gleason_score"][1] == "4+3"
    wsi.grade(write_small_slide("other.tif"), tma_output_directory, no_report=True)
    with pytest.raises(wsi.UsageError, match=r"a column named slide or image or file$"):
        submit_review("A2,3+3", header="core,score")


def test_import_is_idempotent_and_latest_score_applies(tma_output_directory):
    for score in ("3+4", "3+4", "4+3", "3+4"):
        results = submit_review(f"tma,A2,{score}", "tma,A1,", reviewer="Ann")
    assert results.corrections["state"].tolist() == ["replaced", "replaced", "applied"]
    assert read_grades()["gleason_score"]["A2"] == "3+4"
    exported = wsi.export(tma_output_directory)
    wsi.review(tma_output_directory)
    assert all(Path(file).exists() for file in exported)
    assert set(submit_review("tma,A2,undo").corrections["state"]) == {"undone"}
    assert read_grades()["status"]["A2"] == "needs_review"


def test_edited_grades_csv_imports_only_modified_scores(tma_output_directory):
    stale_grades = read_grades()
    submit_review("tma,A1,5+5")
    stale_grades.loc["A2", "gleason_score"] = "4+3"
    stale_grades.to_csv(tma_output_directory / "grades.csv")
    results = wsi.review(tma_output_directory, tma_output_directory / "grades.csv")
    assert results.corrections["correction"].tolist() == ["scored 5+5", "scored 4+3"]
    assert pd.read_csv(tma_output_directory / "grades.new.csv")["gleason_score"][:2].tolist() == [
        "5+5",
        "4+3",
    ]


def test_corrections_persist_across_reruns_parameter_changes_and_moves(working_directory):
    tma = grade_small_tma()
    submit_review("tma,A2,4+3")
    finished = regrade_tma().records[0].finished
    page = (tma / "tma/grade.html").read_bytes()
    assert regrade_tma().records[0].finished == finished
    assert (tma / "tma/grade.html").read_bytes() == page
    regraded = regrade_tma(overwrite=True, sure_probability=0.5)
    assert regraded.records[0].finished != finished
    assert "scored 4+3" in (tma / "tma/grade.html").read_text()
    shutil.move(tma, "elsewhere")
    Path("tma.tif").unlink()
    assert wsi.review("elsewhere").corrections["state"].tolist() == ["applied"]
    assert read_grades("elsewhere")["gleason_score"]["A2"] == "4+3"


def test_score_is_matched_by_position_after_core_rename(working_directory):
    tma = grade_small_tma()
    submit_review("tma,A2,5+5")
    core = save_core_edit(tma, "A2", name="A3")
    results = wsi.review(tma)
    scored = results.grades.query("gleason_score == '5+5'")
    assert scored[["core", "patient"]].to_numpy().tolist() == [["A3", "P3"]]
    assert results["tma"].table("cores").set_index("core")["x"]["A2"] > core["x"]


def test_inapplicable_correction_is_listed_and_reapplied(working_directory):
    tma = grade_small_tma()
    submit_review("tma,A2,4+3")

    def read_correction_state():
        return (
            pd.read_csv(tma / "corrections.csv", keep_default_na=False)
            .loc[0, ["state", "reason"]]
            .tolist()
        )

    wsi.forget(tma, "tma")
    assert read_correction_state() == ["inapplicable", "the slide has left the study"]
    wsi.grade("tma.tif", tma, layout="single", no_report=True, overwrite=True)
    assert read_correction_state() == ["inapplicable", "there is no A2"]
    shutil.move("tma.tif", "original.tif")
    wsi.grade(write_small_slide("tma.tif"), tma, no_report=True, overwrite=True)
    assert read_correction_state() == ["inapplicable", "the slide's file has changed"]
    shutil.move("original.tif", "tma.tif")
    regrade_tma(no_report=True)
    assert read_correction_state() == ["applied", ""]


def test_undo_redo_and_corrupt_file_set_correction_state(tma_output_directory):
    before = read_grades()
    (correction_id,) = submit_review("tma,A2,4+3").corrections["id"]
    (undo,) = save_corrections(tma_output_directory, None, Undo(of=correction_id))
    assert wsi.review(tma_output_directory).corrections["state"].tolist() == ["undone"]
    pd.testing.assert_frame_equal(read_grades(), before)
    assert "scored" not in (tma_output_directory / "tma/grade.html").read_text()
    save_corrections(tma_output_directory, None, Undo(of=undo))
    assert wsi.review(tma_output_directory).corrections["state"].tolist() == ["applied"]
    first_file = min((tma_output_directory / ".wsi/corrections").iterdir())
    first_file.write_bytes(first_file.read_bytes()[:50])
    (row,) = wsi.review(tma_output_directory).corrections.to_dict("records")
    assert row["state"] == "damaged" and first_file.name in row["reason"] and first_file.exists()


def test_concurrent_reviews_are_all_saved(tma_output_directory):
    cores = ["A1", "A2", "A3", "B1", "B3", "C1"]

    def submit_as_reviewer(core):
        decisions = pd.DataFrame({"slide": "tma", "core": [core, "C3"], "score": "4+5"})
        wsi.review(tma_output_directory, decisions, reviewer=core)

    with ThreadPoolExecutor(len(cores)) as pool:
        list(pool.map(submit_as_reviewer, cores))
    corrections = pd.read_csv(tma_output_directory / "corrections.csv")
    assert corrections["state"].value_counts().to_dict() == {"applied": 7, "replaced": 5}
    assert read_grades()["reviewed_by"][cores].tolist() == cores
    assert not list(tma_output_directory.rglob("*.new*"))


def test_training_uses_only_reviewed_scores(tma_output_directory):
    with pytest.raises(wsi.UsageError, match="no reviewed score"):
        wsi.train("grade", tma_output_directory, "custom.model")
    # The TMA alternates two core images; these scores contradict the bundled model on both.
    scores = dict.fromkeys(["A1", "A3", "C1"], "5+5") | dict.fromkeys(["A2", "B1", "B3"], "benign")
    submit_review(*(f"tma,{core},{score}" for core, score in scores.items()))
    model = wsi.train("grade", tma_output_directory, "custom.model", variants=0, folds=2)
    assert "6 specimens (5: 3, benign: 3) in 5 groups" in model.card.training_data
    assert "PANDA" in model.card.training_data and "non-commercial" in model.card.licence
    assert (
        model.card.scores["cross_validated"]["accuracy"] > model.card.scores["before"]["accuracy"]
    )
    assert model.arrays["classifier/classes"].tolist() == [0, 1, 2, 3]
    with pytest.raises(wsi.UsageError, match="only logistic regression can be adapted"):
        wsi.train(
            "grade",
            tma_output_directory,
            "qda.model",
            variants=0,
            classifier="qda",
            families="network",
            adapt=True,
        )
    regraded = regrade_tma(model="custom.model", overwrite=True, no_report=True)
    predictions = regraded.grades.set_index("core")
    assert predictions["p_5"]["C3"] > 0.5 and predictions["p_benign"]["C2"] > 0.5
    assert predictions["reviewed"].sum() == 6

    # The rerun uses the study's copies of the deleted model and map.
    Path("custom.model").unlink()
    Path("map.csv").unlink()
    save_core_edit(tma_output_directory, "C3", diameter_px=700)
    resized_core = wsi.review(tma_output_directory).grades.set_index("core").loc["C3"]
    assert resized_core["n_windows"] < predictions["n_windows"]["C3"] and resized_core["p_5"] > 0.5
    assert resized_core["patient"] == "P7"
