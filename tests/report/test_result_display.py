"""Display of results in notebooks, plots and HTML reports."""

import csv

import pandas as pd
import pytest
from PIL import Image

import wsi
from tests.helpers import INJECTION_TEXT
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.study.store import Store


@pytest.fixture(scope="module")
def page(browser):
    page = browser.new_page()
    page.error_events = []
    for event in ("pageerror", "dialog", "requestfailed"):
        page.on(event, lambda error_event: page.error_events.append(error_event))
    page.on(
        "request",
        lambda request: (
            request.url.startswith(("file:", "data:")) or page.error_events.append(request)
        ),
    )
    return page


def test_results_provide_tables_html_and_plots(study_directory, he_slide, ihc_slide):
    results = wsi.open_results(study_directory)
    assert list(results) == ["he", "ihc"]
    with pytest.raises(KeyError, match="nearest are he"):
        results["he.tif"]
    lazy_table = results.table("nuclei")
    assert lazy_table.groupby("slide")["area_um2"].count().compute().to_dict() == {
        "he": results.summary["n_nuclei"][0]
    }
    assert results._repr_html_().count("data:image/jpeg") == 2
    slide = wsi.open_slide(he_slide)
    assert slide._repr_png_().startswith(b"\x89PNG")
    ax = wsi.plot.overlay(slide, results["he"].table("nuclei"), x=400, y=500, size=300)
    assert ax.get_xlim() == (400, 700)
    assert len(ax.collections[0].get_segments()) > 50
    assert (
        wsi.plot.heatmap(wsi.open_slide(ihc_slide), results["ihc"].map("mvd")["mvd_per_mm2"])
        .collections[0]
        .get_array()
        .max()
        > 100
    )


def test_user_text_is_escaped_in_csv_and_html(tmp_path, client, page):
    Image.fromarray(generate_prostate_phantom("3", (300, 300), 0)).save(
        tmp_path / f"{INJECTION_TEXT}.png"
    )
    with open(tmp_path / "cohort.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [
                ["image", "mpp", "patient", "@note"],
                [f"{INJECTION_TEXT}.png", 0.5, INJECTION_TEXT, INJECTION_TEXT],
                ["<b>gone.png", 0.5, "", ""],
            ]
        )
    wsi.segment_nuclei(tmp_path / "cohort.csv", tmp_path / "out", client=client)
    row = pd.read_csv(tmp_path / "out/summary.csv").iloc[1]
    assert row["slide"] == row["patient"] == row["'@note"] == f"'{INJECTION_TEXT}"
    page.goto((tmp_path / "out/report.html").as_uri())
    assert "<b>gone.png: no such file" in page.inner_text("body")
    assert (
        page.eval_on_selector(
            "#slides img", "image => image.decode().then(() => image.naturalWidth)"
        )
        > 0
    )
    page.click("text=/^nuclei$/")
    assert page.inner_text("h1").startswith(INJECTION_TEXT)
    assert not page.error_events


def test_checkbox_toggles_outline_layer(study_directory, page):
    page.goto((study_directory / "ihc/mvd.html").as_uri())
    outline = page.locator("path[data-layer=microvessel]").first
    assert outline.is_visible()
    page.uncheck("input[data-layer=microvessel]")
    assert not outline.is_visible()
    assert "synthetic phantoms only" in page.inner_text("body")
    assert not page.error_events


def test_report_index_sorts_1000_slides(output_directory, page):
    store = Store(str(output_directory))
    record, member = store.load_record("he.nuclei"), store.load_slide_record("he")
    for i in range(1000):
        measures = {"n_nuclei": i * 37 % 1000 * 100}
        store.save_record(record.with_changes(slide=f"s{i}", files={}, measures=measures))
        store.save_slide_record(member.with_changes(name=f"s{i}"))
    assert wsi.status(output_directory).counts["done"] == 1002
    page.goto((output_directory / "report.html").as_uri())
    for _ in range(2):
        page.click("#slides th:text-is('Nuclei')")
    assert page.locator("#slides tbody tr").count() == 1002
    assert "99,900" in page.locator("#slides tbody tr").first.inner_text()
    assert not page.error_events
