"""The results that `wsi review` lists, if one depends on another."""

import wsi
from tests.pipeline.sources.analyses import run_analysis
from wsi.cli import printing


def test_review_lists_the_reason_of_a_source_and_of_its_dependent(capsys):
    run_analysis("zones", flag="its zones are uncertain")
    run_analysis("areas", roi="result:zones")
    printing.print_corrections(wsi.review("out"))
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "needs review: a: it uses the result zones of a, which needs review",
        "needs review: a: its zones are uncertain",
        "no corrections; 1 left to review",
    ]
