"""Browser tests of the cohort table."""

import re

import pandas as pd
import pytest
from playwright.sync_api import expect

import wsi
from tests.helpers import INJECTION_TEXT, write_small_slide


def test_cohort_table_sorts_filters_and_lists_flagged_slides_first(
    tma_output_directory, open_session
):
    names = ["b", "c", "a<img src=x onerror=alert(1)>"]
    slides = [write_small_slide(f"{name}.tif", i, 300 + 100 * i) for i, name in enumerate(names)]
    manifest = pd.DataFrame({"slide": slides, "arm": ["low", "high", INJECTION_TEXT]})
    wsi.segment_nuclei(manifest, tma_output_directory)
    with open_session(tma_output_directory) as user:
        page = user.open_page("slides")
        slide_links = page.locator("td.name a:first-child")
        expect(slide_links).to_have_text(["tma", names[2], "b", "c"])
        user.expect_text("tbody", INJECTION_TEXT)
        user.save_screenshot("cohort")
        user.click_button("Nuclei")
        expect(slide_links).to_have_text([*names, "tma"])
        min_count = wsi.open_results(tma_output_directory).summary["n_nuclei"].min()
        page.get_by_label("Filter by Nuclei", exact=True).fill(f">{min_count}")
        expect(slide_links).to_have_text(names[1:])
        page.get_by_label("Filter by arm").fill("HIGH")
        page.reload()
        expect(slide_links).to_have_text(["c"])
        user.open_page("slides").get_by_label("Filter by Status").select_option("to review")
        expect(slide_links).to_have_text(["tma"])
        user.open_page("slide", slide=names[2])
        user.expect_text("aside", INJECTION_TEXT)


@pytest.fixture(scope="module")
def cohort_directory(tmp_path_factory, client):
    directory = tmp_path_factory.mktemp("cohort")
    slides = [write_small_slide(directory / f"{name}.tif", i) for i, name in enumerate("abc")]
    columns = {"dose": ["9", "12000", "NA"], "code": ["007", "070", "700"]}
    manifest = pd.DataFrame({"slide": slides, **columns})
    wsi.segment_nuclei(manifest, directory / "out", client=client, no_report=True)
    return directory / "out"


def test_numeric_filters_read_numbers_as_they_are_displayed(cohort_directory, open_session):
    densities = wsi.open_results(cohort_directory).summary["nuclei_per_mm2"]
    with open_session(cohort_directory) as user:
        page, links = user.page, user.page.locator("td.name a")
        for label, text, expected_slides in (
            ("Nuclei/mm²", f"{densities[1]:.0f}", "b"),
            ("Nuclei/mm²", f"{densities[1]:,.0f}..{densities[1]:,.0f}", "b"),
            ("Nuclei/mm²", ">100,000", ""),
            ("dose", "<10,000", "a"),
            ("dose", "10..", "b"),
            ("code", "07", "ab"),
        ):
            (box := page.get_by_label(f"Filter by {label}", exact=True)).fill(text)
            expect(links).to_have_text(list(expected_slides))
            box.clear()
        for text in ("1,5", ">x", "..", "5 mg"):
            (box := page.get_by_label("Filter by dose")).fill(text)
            expect(box).to_have_attribute("aria-invalid", "true")
            user.expect_text(".notice", "The filter of dose is not applied")
        box.clear()
        expect(page.locator(".notice")).to_be_hidden()


def test_slides_tab_keeps_the_view_and_added_columns_can_be_removed(cohort_directory, open_session):
    with open_session(cohort_directory) as user:
        page, links = user.page, user.page.locator("td.name a")
        page.set_viewport_size({"width": 900, "height": 600})
        page.get_by_label("Filter by dose").fill(">0")
        user.click_button("dose")
        page.locator("th[aria-sort] button").click()
        page.get_by_label("Add a column").select_option("mpp")
        remove_button = page.get_by_label(re.compile("Remove the column"))
        expect(remove_button).to_be_in_viewport()
        links.first.click()
        user.expect_text("aside h1", "b")
        page.reload()
        page.get_by_role("link", name="Slides").click()
        expect(links).to_have_text(["b", "a"])
        remove_button.click()
        expect(remove_button).to_have_count(0)
        assert "columns" not in user.url_state
