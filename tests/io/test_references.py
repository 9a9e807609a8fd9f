"""The `reference` column of a manifest."""

from pathlib import Path

import pytest

import wsi
from tests.helpers import write_small_slide
from wsi.analyses import Analysis, AnalysisOptions, Column, Job, Plan, RegionParameters, analyse
from wsi.analyses.registration.job import RegistrationJob
from wsi.errors import UsageError
from wsi.io import cohort, references
from wsi.study.records import Outcome


class ReferenceWidthJob(Job):
    prepare_entries = RegistrationJob.prepare_entries

    def plan(self, entry, slide):
        return Plan(None, None, entry.reference and entry.reference.open_slide().width)

    def reduce(self, work, parts):
        return Outcome(measures={"width": work.plan.context})


ANALYSIS = Analysis(
    name="widths",
    summary="Measure the width of the reference.",
    job=f"{__name__}:ReferenceWidthJob",
    parameters=RegionParameters,
    options=AnalysisOptions,
    slide_measures={"width": Column("int64", "In pixels.")},
)


def resolve_references(*rows):
    Path("study").mkdir(exist_ok=True)
    Path("study/cohort.csv").write_text("\n".join(["image,Reference,mpp", *rows]))
    return [
        e.reference for e in references.attach_references(cohort.find_slides("study/cohort.csv"))
    ]


@pytest.mark.parametrize("cell", ["slides/he.tif", "slides\\he.tif", "he", "HE.tif"])
def test_reference_is_the_row_with_that_path_or_name(working_directory, cell):
    own, other, blank = resolve_references(
        f"slides/he.tif,{cell},0.25", f"a.tif,{cell},", "b.tif,,"
    )
    assert (own, blank) == (None, None)
    assert (other.url, other.mpp) == (f"{working_directory}/study/slides/he.tif", 0.25)


def test_reference_needs_no_row(working_directory):
    assert resolve_references("a.tif,he.tif,")[0].url == f"{working_directory}/study/he.tif"


def test_ambiguous_reference_is_an_error(working_directory):
    with pytest.raises(UsageError, match="'he' of a matches 2 slides"):
        resolve_references("1/he.tif,,", "2/he.tif,,", "a.tif,he,")


def test_changed_reference_invalidates_the_result(working_directory):
    def run_analysis():
        return analyse(ANALYSIS, "cohort.csv", "out", {"no_report": True}).records[0]

    write_small_slide("a.tif")
    write_small_slide("he.tif", 1, side=320)
    Path("cohort.csv").write_text("image,reference\na.tif,he.tif\n")
    first = run_analysis()
    assert (first.measures["width"], run_analysis().finished) == (320, first.finished)
    write_small_slide("he.tif", 1, side=340)
    assert run_analysis().measures["width"] == 340


def test_reference_is_metadata_for_other_analyses(working_directory):
    write_small_slide("a.tif")
    Path("cohort.csv").write_text("image,reference\na.tif,Smith 2020\n")
    summary = wsi.segment_nuclei("cohort.csv", "out", no_report=True).summary
    assert summary[["status", "reference"]].to_numpy().tolist() == [["done", "Smith 2020"]]
