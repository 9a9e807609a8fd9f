import pytest

import wsi
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.phantoms.vessels import generate_vessel_phantom


@pytest.mark.parametrize(
    ("name", "analyze", "generate_pixels"),
    [
        ("nuclei", wsi.segment_nuclei, lambda: generate_prostate_phantom("3", (400, 400), 0)),
        ("mvd", wsi.measure_mvd, lambda: generate_vessel_phantom(0, (800, 800)).rgb),
    ],
)
def test_page_of_a_finished_result_equals_that_of_a_new_one(
    tmp_path, name, analyze, generate_pixels
):
    canvas.save_slide(slide := tmp_path / "a.tif", generate_pixels())
    analyze(slide, tmp_path / "later", no_report=True)
    for out in "later", "first":
        analyze(slide, tmp_path / out)
    later, first = (tmp_path / out / f"a/{name}.html" for out in ("later", "first"))
    assert "<path data-layer" in first.read_text()
    assert later.read_bytes() == first.read_bytes()
