"""The tutorial docs/bucket-embeddings.md, on synthetic slides of two Gleason patterns."""

from pathlib import Path

import pytest

from tests.manual_pages import list_blocks, read_page, run_blocks
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom


def test_tutorial_separates_patients_and_draws_a_heat_map(working_directory, bucket, capsys):
    rows = ["image,patient,label"]
    for index, patient in enumerate([*range(10), 0, 1]):
        rgb = generate_prostate_phantom("34"[patient % 2], (224, 448), index)
        canvas.save_slide(Path(f"{index}.tif"), rgb)
        bucket.put(f"{index}.tif", f"lab/slides/{index}.tif")
        rows.append(f"slides/{index}.tif,P{patient},{patient % 2}")
    page, manifest = read_page("bucket-embeddings.md"), "\n".join(rows)
    assert manifest.startswith(*list_blocks(page, "csv"))
    bucket.pipe("lab/cohort.csv", manifest.encode())
    variables = run_blocks(page)
    (code,) = list_blocks(page, "py")
    assert len(code.splitlines()) < 30
    assert len(variables["patients"]) == 10
    assert float(capsys.readouterr().out.split("AUC:")[1].split()[0]) >= 0.9
    assert variables["tile_scores"].mean() == pytest.approx(variables["scores"].max(), abs=1e-3)
    assert Path("heatmap.png").stat().st_size > 10_000
    assert len(bucket.glob("lab/results/export/embeddings.trident/*.h5")) == 12
