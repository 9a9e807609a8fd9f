"""The report as one self-contained file."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from playwright.sync_api import expect

import wsi
from tests.helpers import INJECTION_TEXT, save_corrections, write_small_slide
from tests.study.release_fixtures import extract_fixture
from wsi.report import standalone
from wsi.study.corrections.log import ReviewDecision


@pytest.fixture(scope="module")
def source_directory(tmp_path_factory, client):
    """A directory with three slides, a corrupt file, and their results in ``out``."""
    directory = tmp_path_factory.mktemp("Jane Doe")
    slides = [write_small_slide(directory / f"Private Scans/s{i}.tif", i) for i in range(3)]
    (corrupt_path := directory / "Private Scans/corrupt.tif").write_bytes(b"not a slide")
    manifest = pd.DataFrame(
        {"slide": [*slides, corrupt_path], "arm": ["a", "a", INJECTION_TEXT, "a"], "name": "Smith"}
    )
    wsi.segment_nuclei(manifest, directory / "out", group="arm", client=client)
    return directory


@pytest.fixture
def output_directory(source_directory, working_directory):
    return shutil.copytree(source_directory / "out", working_directory / "out")


def test_file_opens_alone_with_images_and_working_links(output_directory, tmp_path, browser):
    (url,) = wsi.export(output_directory, "html")
    path = Path(shutil.move(url, tmp_path / "sent.html"))
    shutil.rmtree(output_directory)
    page, errors = browser.new_page(), []
    page.on("request", lambda request: request.url == path.as_uri() or errors.append(request.url))
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda error: errors.append(error))
    page.goto(path.as_uri())

    expect(page.locator("svg", has_text=INJECTION_TEXT).first).to_be_visible()
    thumbnails = page.locator("#slides img")
    expect(thumbnails).to_have_count(3)
    for image in thumbnails.all():
        image.scroll_into_view_if_needed()
        expect(image).to_have_js_property("naturalWidth", 160)
    links = page.eval_on_selector_all("a", "(links) => links.map((a) => a.getAttribute('href'))")
    assert [page.locator(link).count() for link in links] == [1] * 6

    page.locator("tr", has_text="s1").get_by_role("link").click()
    expect(page.locator("h1:visible")).to_have_text("s1 nuclei")
    assert page.locator("image:visible").first.get_attribute("href").startswith("data:image/jpeg")
    page.get_by_role("checkbox", name="tissue").uncheck()
    hidden_layers = page.locator('path[data-layer="tissue"][style]')
    assert set(hidden_layers.evaluate_all("(all) => all.map((p) => p.closest('.page').id)")) == {
        page.url.partition("#")[2]
    }
    page.get_by_role("link", name="Cohort").click()
    expect(page.locator("h1:visible")).to_contain_text("Cohort report")
    assert not errors


def test_file_contains_no_directories_or_undisplayed_columns(output_directory):
    assert "Private Scans" in (output_directory / "report.html").read_text()
    text = Path(wsi.export(output_directory, "html")[0]).read_text()
    text = re.sub(r"base64,[^\"]+", "", text)
    assert not re.search("Jane|Private|Scans|pytest|Smith", text)
    assert ">corrupt.tif: " in text and "Nuclei/mm²" in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/data/Jane Doe/a.svs: it has 3 µm/px", "a.svs: it has 3 µm/px"),
        ("copy /a/b.tif to s3://bucket/c d/e.tif", "copy b.tif to e.tif"),
        ("https://ann:secret@host:80/x/a.svs?token=b/c failed", "a.svs failed"),
        (r"C:\Users\Ann Lee\a.svs and \\server\share\b.svs", "a.svs and b.svs"),
        ("File &#34;/home/ann/f.py&#34;, line 3", "File &#34;f.py&#34;, line 3"),
        ("vessels / area, 1/3 of CK7/p40, doi:10.5281/zenodo.1, (a)/b, mm²/h", None),
    ],
)
def test_paths_are_reduced_to_file_names(text, expected):
    assert standalone.remove_directories(text) == (expected or text)


def test_size_limit_retains_the_pages_that_need_attention(output_directory, monkeypatch):
    page_bytes = (output_directory / "s2/nuclei.html").stat().st_size
    monkeypatch.setattr(standalone, "MAX_EMBEDDED_BYTES", int(1.6 * page_bytes))
    monkeypatch.setattr("wsi.report.quality.find_outliers", lambda _: {"s2": {}})
    text = Path(wsi.export(output_directory, "html")[0]).read_text()
    assert re.findall(r"<h1>(\w+) <small>nuclei", text) == ["s2"]
    assert text.count('href="#page-') == 1 and "1 of the 3 slide pages" in text


def test_file_shows_corrections_and_is_deleted_when_outdated(output_directory):
    save_corrections(output_directory, "s0", ReviewDecision(word="reject", analysis="nuclei"))
    (output_directory / "s1/nuclei.html").unlink()
    path = Path(wsi.export(output_directory, "html")[0])
    assert "<b>Reviewed</b> by Ann" in path.read_text()
    assert path.read_text().count('href="#page-') == 2
    wsi.forget(output_directory, "s0")
    assert not path.exists()


def test_pages_of_an_earlier_release_are_embedded(working_directory):
    (page,) = extract_fixture("format-1", working_directory).glob("out/array/dearray.html")
    text = Path(wsi.export("out", "html")[0]).read_text()
    assert re.search(r'href="data:image[^"]+', page.read_text())[0] in text
