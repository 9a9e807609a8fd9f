"""The index replaces reads of documents, and never changes a result."""

import json
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

import wsi
from tests.helpers import write_small_slide
from tests.study.synthetic import add_slide_copies, record_document_reads
from wsi.pipeline import cohort_files
from wsi.report import cohort
from wsi.study.corrections.log import Correction, ReviewDecision
from wsi.study.store import Store
from wsi.viewer import transactions
from wsi.viewer import workspace as workspace_module
from wsi.viewer.workspace import Workspace

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("index")
    wsi.segment_nuclei(write_small_slide(directory / "a.tif"), directory / "out")
    add_slide_copies(directory / "out", 12)
    return directory


@pytest.fixture
def out(source_directory, working_directory):
    """A study of 13 slides, whose index and tables are current."""
    shutil.copytree(source_directory / "out", "out")
    wsi.status("out")
    return working_directory / "out"


def reject_slide(name):
    return wsi.review("out", pd.DataFrame({"slide": [name], "score": ["reject"]}))


def set_nucleus_count(out, slide, count):
    """Edit a record in place, which keeps its size if `count` has as many digits as before."""
    path = out / f".wsi/records/{slide}.nuclei.json"
    record = json.loads(path.read_text())
    record["measures"]["n_nuclei"] = count
    path.write_text(json.dumps(record))


def read_counts(out):
    return pd.read_csv(out / "summary.csv", index_col="slide")["n_nuclei"]


@pytest.mark.parametrize(
    "operation",
    [
        lambda: wsi.status("out"),
        lambda: wsi.open_results("out").summary,
        lambda: reject_slide("s3"),
        lambda: wsi.segment_nuclei(write_small_slide("b.tif", 1), "out"),
        lambda: wsi.forget("out", "a"),
    ],
    ids=["status", "open", "review", "add", "forget"],
)
def test_operation_reads_no_document_of_other_slides(out, operation):
    with record_document_reads() as names:
        operation()
    assert not [name for name in names if name.startswith(("slides/s", "records/s"))]


def test_viewer_reads_only_the_changed_record(out):
    workspace = Workspace(str(out), None)
    set_nucleus_count(out, "s3", 777)
    with record_document_reads() as names:
        summary = workspace.refresh_results().summary
    assert names == ["records/s3.nuclei"]
    assert summary.set_index("slide").at["s3", "n_nuclei"] == 777


def test_viewer_of_a_large_study_defers_checks_except_after_its_own_correction(out, monkeypatch):
    monkeypatch.setattr(workspace_module, "_DOCUMENTS_PER_PAGE", 1)
    monkeypatch.setattr(workspace_module, "_CHECK_INTERVAL_PER_PAGE_S", 3600)
    workspace = Workspace(str(out), None)
    results = workspace.refresh_results()
    set_nucleus_count(out, "s3", 777)
    assert workspace.refresh_results() is results
    decision = ReviewDecision(word="reject")
    correction = Correction.create(decision, "Ann", results.study.slides["s4"])
    transactions.submit_corrections(lambda _: [correction], workspace)
    workspace.close()
    summary = workspace.refresh_results().summary.set_index("slide")
    assert (summary.at["s3", "n_nuclei"], summary.at["s4", "reviewed"]) == (777, True)


@pytest.mark.parametrize("fault", ["stale", "missing", "truncated", "bit flip"])
def test_faulty_index_changes_no_table(out, fault):
    shutil.copytree(out / ".wsi/index", "old-index")
    set_nucleus_count(out, "s3", 777)
    wsi.forget(out, "s4")
    expected = reject_slide("s5").tables
    for path in (out / ".wsi/index").iterdir():
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content[: len(content) // 2] if fault == "truncated" else content)
        if fault == "stale":
            shutil.copy(f"old-index/{path.name}", path)
        elif fault == "missing":
            path.unlink()
    for name, table in wsi.open_results(out).tables.items():
        pd.testing.assert_frame_equal(table, expected[name])


def test_values_that_the_index_cannot_encode_are_read_from_their_documents(out):
    path = out / ".wsi/slides/s3.json"
    source = os.fsdecode(b"/scans/caf\xe9.svs")
    path.write_text(path.read_text().replace('"/scans/s3.svs"', json.dumps(source)))
    wsi.status(out)
    assert wsi.open_results(out)["s3"].slide_record.place.source == source


def test_status_rewrites_tables_only_if_they_or_their_sources_changed(out):
    inode = (out / "summary.csv").stat().st_ino
    wsi.status(out)
    assert (out / "summary.csv").stat().st_ino == inode
    (out / "patients.csv").unlink()
    wsi.status(out)
    assert (out / "patients.csv").exists()
    set_nucleus_count(out, "s3", 777)
    wsi.status(out)
    assert read_counts(out)["s3"] == 777


def test_slow_writer_does_not_leave_older_tables_than_a_concurrent_one(out, monkeypatch):
    render_files = cohort_files._render_csv_files

    def render_during_other_update(tables):
        monkeypatch.setattr(cohort_files, "_render_csv_files", render_files)
        set_nucleus_count(out, "s3", 888)
        cohort_files.update_cohort_files(Store(str(out)), report=False)
        return render_files(tables)

    set_nucleus_count(out, "s3", 777)
    monkeypatch.setattr(cohort_files, "_render_csv_files", render_during_other_update)
    wsi.status(out)
    assert read_counts(out)["s3"] == 888
    assert not list(out.glob("*.new*"))


def test_long_report_lists_failed_slides_first(out, monkeypatch):
    monkeypatch.setattr(cohort, "MAX_LISTED_ROWS", 3)
    (out / ".wsi/records/s9.nuclei.json").write_text("")
    wsi.status(out)
    page = Path(out, "report.html").read_text()
    assert "3 of 13 rows are shown" in page
    assert [name for name in ("a", "s0", "s1", "s9") if f'"name">{name}<' in page] == [
        "a",
        "s0",
        "s9",
    ]


def test_tables_have_no_columns_of_unused_analyses(out):
    for name in "summary", "regions", "patients":
        columns = pd.read_csv(out / f"{name}.csv").columns
        assert "nuclei_per_mm2" in columns
        assert "mvd_per_mm2" not in columns


def test_status_updates_tables_of_a_study_that_lost_its_recipe(out):
    (out / ".wsi/recipes/nuclei.json").unlink()
    set_nucleus_count(out, "s3", 777)
    wsi.status(out)
    assert read_counts(out)["s3"] == 777
