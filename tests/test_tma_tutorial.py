"""The tutorial docs/tma-review.md, on a synthetic TMA."""

from pathlib import Path

import wsi
from tests.manual_pages import list_blocks, read_page, run_blocks
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom


def test_tutorial_gives_patients_the_scores_of_their_cores(working_directory, capsys):
    core = generate_prostate_phantom("4", (400, 400), 0, round_core=True)
    rows = [[core] * 4, [core, core, None, core], [core] * 4]
    canvas.save_slide("array.tif", assemble_tma(rows, 520))
    page = read_page("tma-review.md")
    for name, text in zip(["map.csv", "scores.csv"], list_blocks(page, "csv"), strict=True):
        Path(name).write_text(text)
    patients = run_blocks(page)["patients"]
    assert patients["highest_grade_group"][["P1", "P3"]].tolist() == [3, 0]
    results = wsi.open_results("results")
    statuses = results.grades.set_index("core")["status"]
    assert statuses[["A1", "B2", "B3"]].tolist() == ["control", "rejected", "missing"]
    assert Path("results/report-standalone.html").exists()
    # The orientation is ambiguous only for the first command.
    assert capsys.readouterr().out.count("no patients were assigned") == 1
    assert not results.summary["warnings"].str.contains("no patients").any()
