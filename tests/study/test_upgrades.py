"""Studies that 0.1.0 and 0.2.0 wrote on synthetic slides keep their results in this release.

Both have nuclei for the slides a and b of patient P1 and c of P2, from cohort.csv. That of 0.2.0
also has grades, MVD, a user function, and corrections of c and of raw, an uncompressed slide.
"""

import os
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest

import wsi
from tests.helpers import read_all_files, write_small_slide
from tests.study.release_fixtures import assert_matches_stored_tables, compute_mean, extract_fixture
from wsi import models

FIXTURES = {"0.1.0": "format-1-cohort", "0.2.0": "format-2"}


@pytest.fixture(params=FIXTURES)
def release(request, working_directory):
    extract_fixture(FIXTURES[request.param], working_directory)
    return request.param


def run_segmentation(inputs, **options):
    return wsi.segment_nuclei(inputs, "out", no_report=True, **options)


def read_counts():
    return pd.read_csv("out/summary.csv").set_index("slide")["n_nuclei"].dropna().to_dict()


def write_manifest(path, *rows):
    Path(path).write_text("\n".join(["image,patient,group", *rows]))
    return path


def test_study_opens_unchanged(release, working_directory):
    before = read_all_files(working_directory)
    assert_matches_stored_tables(wsi.open_results("out"), working_directory / "out")
    assert read_all_files(working_directory) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("has_new_model", [False, True])
def test_adding_slide_preserves_results_and_does_not_pool_across_releases(
    release, overwrite, has_new_model, monkeypatch
):
    before, new_slide = read_counts(), write_small_slide("d.tif", 7)
    if has_new_model:
        new_model = replace(models.load_bundled_model("nuclei"), digest="new")
        monkeypatch.setattr(models, "load_bundled_model", lambda _: new_model)
    results = run_segmentation(
        write_manifest("new.csv", f"{new_slide},P1,treated"), overwrite=overwrite
    )
    after = read_counts()
    assert after == before | {"d": after["d"]}
    summary = results.summary.set_index("slide")
    assert summary["nuclei_version"][["a", "d"]].tolist() == [release, wsi.__version__]
    assert release in summary["warnings"]["a"]
    rows = results.patients.query("patient == 'P1'")
    assert rows["nuclei_version"].tolist() == [wsi.__version__, release]
    assert rows["n_nuclei"].tolist() == [after["d"], before["a"] + before["b"]]


def test_rerunning_every_slide_pools_patients_again(release):
    results = run_segmentation(["cohort.csv", *Path().glob("raw.tif")])
    assert "nuclei_version" not in results.summary
    assert results.patients["patient"].tolist() == ["P1", "P2"]


def test_rerun_preserves_results_of_archived_slide(release):
    before = read_counts()
    os.remove("a.tif")
    assert not run_segmentation("cohort.csv").failed
    assert read_counts()["a"] == before["a"]


def test_changed_parameter_is_rejected(release):
    with pytest.raises(wsi.UsageError, match=r"\(min_area_um2 was 5.0, now 30.0\)"):
        run_segmentation("a.tif", min_area_um2=30)


def test_deleted_manifest_row_is_removed_from_tables(release):
    run_segmentation(write_manifest("cohort.csv", "a.tif,P1,treated", "c.tif,P2,control"))
    assert read_counts().keys() - {"raw"} == {"a", "c"}


def test_rows_of_other_manifest_are_preserved(release):
    run_segmentation(write_manifest("subset.csv", "a.tif,P1,treated"))
    assert read_counts().keys() >= {"a", "b", "c"}


def test_user_function_of_format_2_is_extended_without_losing_results(working_directory):
    extract_fixture("format-2", working_directory)
    results = wsi.map_tiles(compute_mean, "a.tif", "out", name="mean", size=128, no_report=True)
    versions = results.summary.set_index("slide")["mean_version"]
    assert versions[["a", "b"]].tolist() == [wsi.__version__, "0.2.0"]
    assert len(results["b"].table("mean")) == 4


def test_format_2_correction_of_large_slide_applies_until_pixels_change(working_directory):
    def get_state(results):
        return results.corrections.set_index("slide")["state"]["raw"]

    extract_fixture("format-2", working_directory)
    assert get_state(run_segmentation("raw.tif")) == "applied"
    with open("raw.tif", "r+b") as file:
        file.seek(1_600_000)
        file.write(b"edit")
    assert get_state(run_segmentation("raw.tif")) == "inapplicable"


def test_report_shows_the_version_of_each_patient_row(release):
    wsi.segment_nuclei("a.tif", "out")
    patients_section = Path("out/report.html").read_text().partition("Patients")[2]
    assert f">{release}<" in patients_section
    assert f">{wsi.__version__}<" in patients_section
