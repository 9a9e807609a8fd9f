"""Tests of the side-by-side view of registered sections."""

import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

import wsi
from tests.helpers import call_api
from tests.registration.sections import create_section, move_section
from tests.viewer.browser_session import run_viewer_in_thread
from wsi.phantoms import canvas


@pytest.fixture(scope="module")
def registered_directory(tmp_path_factory, client):
    """A study of the section `he`, two moved copies of it, and a section of another block."""
    directory, section = tmp_path_factory.mktemp("sections"), create_section(0)
    canvas.save_slide(directory / "he.tif", section, 1.0)
    canvas.save_slide(directory / "flip.tif", move_section(section, 70, 2, flip=True)[0], 0.5)
    canvas.save_slide(directory / "turn.tif", move_section(section, 200, 1, flip=False)[0], 1.0)
    canvas.save_slide(directory / "other.tif", create_section(1), 1.0)
    manifest = directory / "sections.csv"
    manifest.write_text("image,reference\nhe.tif,\nflip.tif,he\nturn.tif,he\nother.tif,he\n")
    wsi.register(manifest, directory / "out", client=client, no_report=True)
    return directory / "out"


def test_aligned_tile_matches_the_tile_of_the_other_section(registered_directory):
    def read_tile(endpoint, **query):
        content = call_api(address, endpoint, z=-1, x=0, y=0, **query)[1]
        return np.asarray(Image.open(io.BytesIO(content)).convert("L"))[80:170, 80:170].ravel()

    with run_viewer_in_thread(registered_directory) as address:
        for left, right in (("he", "flip"), ("turn", "he"), ("turn", "flip")):
            aligned = read_tile("aligned_tile", slide=right, aligned_to=left)
            assert np.corrcoef(read_tile("tile", slide=left), aligned)[0, 1] > 0.9


def test_sections_have_linked_views_and_review_reasons(registered_directory, open_session):
    with open_session(registered_directory) as user:
        page = user.open_page("slide", slide="he", x=250, y=200, zoom=0)
        user.click_button("Compare sections")
        expect(page.locator(".pane-title")).to_have_text(["he", "flip"])
        expect(page.locator(".viewport[data-image=loaded]")).to_have_count(2)
        expect(page.locator("aside .warning")).to_have_count(0)
        left, right = page.locator(".viewport").all()
        right.get_by_role("button", name="Zoom in").click()
        page.wait_for_url("**zoom=1.00*")
        right.hover()
        expect(left.locator(".linked-cursor")).to_be_visible()
        box = right.bounding_box()
        page.mouse.down()
        page.mouse.move(box["x"] + 100, box["y"] + 300, steps=3)
        page.wait_for_timeout(200)
        page.mouse.up()
        page.wait_for_function("() => new URLSearchParams(location.hash).get('x') > 280")
        for pane in (left, right):
            expect(pane.locator(".scale-bar")).to_have_text("50 µm")
        page.wait_for_function(
            "() => new Set([...document.querySelectorAll('.visible-area')]"
            ".map((area) => Math.round(parseFloat(area.style.left) / 2))).size === 1"
        )
        user.save_screenshot("comparison")
        page.get_by_label("Section").select_option("other")
        user.expect_text("aside .warning", "other: its registration needs review")
