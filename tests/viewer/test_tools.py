"""Browser tests of the tools that edit cores, regions and vessels, and of Undo."""

import numpy as np
import pandas as pd
import pytest
import shapely
from playwright.sync_api import expect

import wsi
from tests.helpers import wait_until
from tests.tma.small_tma import grade_small_tma
from wsi.phantoms import canvas


def test_core_tool_moves_and_renames_core(working_directory, open_session, run_tasks_in_process):
    run_tasks_in_process()
    tma = grade_small_tma()
    core = wsi.open_results(tma).records[0].cores["B3"]
    with open_session(tma) as user:
        page = user.open_page("slide", slide="tma")
        page.keyboard.press("c")
        user.click_point(core["x"], core["y"])
        page.locator(".handle").hover()
        page.mouse.down()
        page.mouse.move(*user.to_screen_point(core["x"] - 80, core["y"]), steps=4)
        page.mouse.up()
        page.get_by_label("Name", exact=True).fill("b2")
        user.save_screenshot("core")
        page.keyboard.press("Enter")
        user.expect_text(".entry .badge", "applied")
    moved = pd.read_csv(tma / "tma/cores.csv").set_index("core").loc["B2"]
    assert moved[["x", "y"]].tolist() == pytest.approx([core["x"] - 80, core["y"]], abs=8)


def test_region_and_vessel_corrections_trigger_remeasurement(
    ihc_phantom, working_directory, open_session, run_tasks_in_process
):
    run_tasks_in_process()
    # Each correction triggers a remeasurement, so the slide is cropped to the visible area.
    canvas.save_slide("ihc.tif", ihc_phantom.rgb[1000:2000, 1000:2500], quality=75)
    wsi.measure_mvd("ihc.tif", out := working_directory / "out")
    vessels = wsi.open_results(out)["ihc"].table("vessels")
    visible_vessels = vessels.query("kind == 'microvessel' and 500 < x < 1100 and 300 < y < 700")
    removal_points = [
        outline.representative_point().coords[0] for outline in visible_vessels["geometry"][:2]
    ]
    candidates = shapely.points([(x, 500) for x in range(500, 1100, 10)])
    added_point = next(
        p for p in candidates if not shapely.dwithin(vessels["geometry"], p, 15).any()
    )
    with open_session(out) as user:
        page = user.open_page("slide", slide="ihc", x=800, y=500, zoom=-1)
        page.keyboard.press("d")
        for count, point in enumerate(removal_points, 1):
            user.click_point(*point)
            expect(page.locator(".edit.removed")).to_have_count(count)
        user.click_button("Undo")
        expect(page.locator(".edit.removed")).to_have_count(1)
        page.keyboard.press("a")
        page.mouse.dblclick(*user.to_screen_point(added_point.x, added_point.y))
        expect(page.locator(".edit.added")).to_have_count(1)
        for key, corners in (
            ("r", [(250, 150), (1350, 150), (1350, 850), (250, 850)]),
            ("e", [(1150, 200), (1300, 200), (1300, 800)]),
        ):
            page.keyboard.press(key)
            user.draw_polygon(corners)
            user.expect_text("#toast", "exclusion drawn" if key == "e" else "region Tumor drawn")
        expect(page.locator(".entry .badge")).to_have_text([*["applied"] * 3, "undone", "applied"])
        user.expect_text(".review-card", "Model's MVD")
        user.save_screenshot("vessels")
        wait_until(lambda: len(pd.read_csv(out / "regions.csv")))
    (row,) = pd.read_csv(out / "regions.csv").to_dict("records")
    assert row["tissue_mm2"] == pytest.approx((1100 * 700 - 150 * 300) / 4e6, rel=0.03)
    edited_vessels = (
        wsi.open_results(out)["ihc"].table("vessels").query("reviewed").set_index("kind")
    )
    assert edited_vessels["geometry"]["removed"].equals(visible_vessels["geometry"].iloc[0])
    assert edited_vessels["geometry"]["microvessel"].contains(added_point)


def test_core_tool_rejects_edits_that_do_not_fit_the_map(
    tma_output_directory, open_session, manual_remeasurement
):
    cores = wsi.open_results(tma_output_directory).records[0].cores
    with open_session(tma_output_directory) as user:
        page = user.open_page("slide", slide="tma")
        page.keyboard.press("c")
        for label, text, expected_message in (
            ("Name", "C33", "the core name C33 is outside the grid from A1 to C3"),
            ("Name", "A0", "the core name A0 is outside the grid"),
            ("Name", "C4", "no core would have a patient"),
            ("Diameter", "9000", "the diameter must be between"),
            ("Name", "A1", "Saved: core A1 placed"),
        ):
            user.click_point(cores["C3"]["x"], cores["C3"]["y"])
            page.get_by_label(label, exact=True).fill(text)
            page.keyboard.press("Enter")
            user.expect_text("#toast", expected_message)
        # The names are swapped before the slide is measured again, so the next edit keeps them.
        user.expect_text(".entry", "core A1 placed")
        user.click_point(cores["A1"]["x"], cores["A1"]["y"])
        expect(page.get_by_label("Name", exact=True)).to_have_value("C3")
    assert len(wsi.open_results(tma_output_directory).corrections) == 1


def test_undo_reverts_corners_before_saved_corrections(
    output_directory, open_session, manual_remeasurement
):
    corners = [(500, 500), (1500, 500), (1500, 1500), (500, 1500)]
    with open_session(output_directory) as user:
        page = user.open_page("slide", slide="ihc")
        user.click_button("Accept")
        user.expect_text(".entry", "accepted")
        page.keyboard.press("r")
        for corner in [*corners, (300, 900), (200, 700)]:
            user.click_point(*corner)
        page.keyboard.press("Backspace")
        page.keyboard.press("Control+z")
        page.keyboard.press("Control+z")
        user.click_button("Undo")
        page.get_by_label("Class").fill(" ")
        page.keyboard.press("Enter")
        user.expect_text("#toast", "Not saved: the class must not be empty")
        page.get_by_label("Class").fill("Stroma")
        page.keyboard.press("Enter")
        user.expect_text("#toast", "Saved: region Stroma drawn")
        expect(page.locator(".entry .badge")).to_have_text(["waiting", "applied"])
        user.open_page("corrections")
        expect(user.get_button("Undo")).to_be_disabled()
    *_, entry = wsi.open_results(output_directory).study.correction_log.entries.values()
    np.testing.assert_allclose(entry.change.points, corners, atol=8)


def test_unfinished_polygon_is_kept_until_it_is_saved_or_discarded(
    output_directory, open_session, manual_remeasurement
):
    corners = [(500, 800), (1500, 800), (1500, 1800)]
    with open_session(output_directory) as user:
        page = user.open_page("slide", slide="ihc", tool="t")
        for corner in corners:
            user.click_point(*corner)
        # The page cancels this event, so that the browser asks before a reload.
        assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")
        page.get_by_role("link", name="Next slide").click()
        user.expect_text("#toast", "The polygon is not saved")
        user.click_button("Train and predict")
        page.keyboard.press("r")
        page.keyboard.press("Enter")
        user.expect_text(".entry", "compartment Tumor drawn")
        for corner in corners:
            user.click_point(*corner)
        page.keyboard.press("Escape")
        page.get_by_role("link", name="Corrections").click()
        expect(page.locator("tbody tr")).to_have_count(1)
