"""Browser tests of manual counts and their agreement with the automatic ones."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import shapely
from playwright.sync_api import expect

import wsi
from tests.helpers import get_json, post_json, save_corrections, write_small_slide
from tests.viewer.browser_session import GET_FRAME_BOX, run_viewer_in_thread
from wsi.io.edits import Drawing
from wsi.study.corrections.log import ManualCount
from wsi.validation import counting, sampling

BLIND_ENDPOINTS = {"new_sample", "sample", "slide_size", "tile", "draft", "mark", "state"}


def click_in_frame(user, x_fraction, y_fraction):
    left, top, side = user.page.evaluate(GET_FRAME_BOX)
    user.page.mouse.click(left + x_fraction * side, top + y_fraction * side)


def flush_drafts(user):
    user.page.evaluate("import('/static/drafts.js').then(({ flushDrafts }) => flushDrafts())")


def create_sample(out, field_count):
    """Save a sample of vessel fields, and return its id and the sample."""
    rng = np.random.default_rng(0)
    sample = sampling.draw_sample(wsi.open_results(out), "vessels", field_count, 300, ["ihc"], rng)
    return save_corrections(out, None, sample)[0], sample


def expect_field(user, number, mark_count):
    user.expect_text(".position", f"Field {number} of")
    expect(user.page.locator("aside h1")).to_have_text(f"{mark_count} marked")
    expect(user.page.locator("aside:not([inert])")).to_be_attached()


def test_validation_hides_results_during_marking_and_reports_agreement(
    output_directory, open_session
):
    out = output_directory
    vessels = wsi.open_results(out)["ihc"].table("vessels").query("kind == 'microvessel'")
    outlines, endpoints = vessels["geometry"].to_numpy(), []
    with open_session(out) as user:
        page = user.open_page("validation")
        page.get_by_label("Objects").select_option("vessels")
        page.get_by_label("Fields").fill("900")
        page.keyboard.press("Enter")
        user.expect_text("#toast", "the field count must be 1 to 500")
        page.get_by_label("Fields").fill("3")
        page.on("request", lambda request: endpoints.extend(re.findall(r"/api/(\w+)", request.url)))
        user.get_button("Sample fields").dblclick()
        user.expect_text(".position", "Field 1 of 3")
        assert len(get_json(user.address, "samples")["samples"]) == 1
        # The server's sample is random, so the test continues with a seeded one.
        rng = np.random.default_rng(0)
        sample = sampling.draw_sample(wsi.open_results(out), "vessels", 3, 300, ["ihc"], rng)
        user.open_page("count", id=save_corrections(out, None, sample)[0])
        for number, frame in enumerate(sample.frames, 1):
            user.expect_text(".position", f"Field {number} of 3")
            detections = outlines[counting.is_counted_in_frame(outlines, frame.box)]
            detections = shapely.point_on_surface(shapely.clip_by_rect(detections, *frame.box))
            for point in (shapely.get_coordinates(detections) - frame.box[:2]) / 600:
                click_in_frame(user, *point)
            user.expect_text("aside h1", f"{len(detections)} marked")
            user.save_screenshot("counting")
            assert set(endpoints) <= BLIND_ENDPOINTS
            page.keyboard.press("Enter")
        expect(page.locator(".metric b").first).to_have_text("1.00")
        user.expect_text(".paragraph", "Precision was 1.00, recall 1.00")
        user.expect_text(".paragraph", "blind to the automatic result")
        user.expect_text(".paragraph", "3 systematic random")
        user.save_screenshot("agreement")
        with page.expect_download() as download:
            page.get_by_text("Plot as SVG").click()
        assert "Automatic minus manual" in Path(download.value.path()).read_text()
        with page.expect_download() as download:
            page.get_by_text("Counts as CSV").click()
        assert len(pd.read_csv(download.value.path())) == 3


def test_drafts_and_saved_marks_survive_a_restart_on_another_port(output_directory, open_tab):
    sample_id, _ = create_sample(output_directory, 3)
    user = open_tab()
    with run_viewer_in_thread(output_directory) as address:
        user.sign_in(address, "Ann")
        page = user.open_page("count", id=sample_id)
        expect_field(user, 1, 0)
        click_in_frame(user, 0.5, 0.5)
        page.keyboard.press("Enter")
        expect_field(user, 2, 0)
        user.click_button("Previous")
        expect_field(user, 1, 1)
        click_in_frame(user, 0.6, 0.5)
        user.click_button("Next")
        expect_field(user, 2, 0)
        for x in (0.4, 0.5, 0.6):
            click_in_frame(user, x, 0.5)
        flush_drafts(user)
    with run_viewer_in_thread(output_directory) as address:
        user.sign_in(address)
        user.open_page("count", id=sample_id, field=2)
        user.expect_text("h1", "Who is reviewing?")
        user.click_button("Ann")
        expect_field(user, 2, 3)
        user.click_button("Previous")
        expect_field(user, 1, 2)
        user.expect_text("aside .badge", "draft")
        for name, mark_count in (("Bob", 0), ("ann", 2)):
            user.enter_reviewer(name)
            expect_field(user, 1, mark_count)

        # Marks that were saved in another tab are not overwritten.
        save_corrections(output_directory, None, ManualCount(sample=sample_id, frame=0, points=[]))
        page.keyboard.press("Enter")
        user.expect_text("#toast", "Not saved: other marks were saved for this field")


def test_outdated_tab_does_not_overwrite_a_newer_draft(output_directory, open_session):
    sample_id, _ = create_sample(output_directory, 1)
    with open_session(output_directory) as first, open_session(output_directory) as second:
        for user in (first, second):
            user.open_page("count", id=sample_id)
            expect_field(user, 1, 0)
        click_in_frame(second, 0.4, 0.5)
        left, top, side = second.page.evaluate(GET_FRAME_BOX)
        second.page.mouse.dblclick(left + side / 2, top + side / 2)
        flush_drafts(second)
        click_in_frame(first, 0.6, 0.5)
        first.expect_text("#toast", "Another tab has newer marks for this field")
        flush_drafts(first)
        first.page.reload()
        expect_field(first, 1, 2)
        click_in_frame(first, 0.6, 0.5)
        flush_drafts(first)
        second.page.reload()
        expect_field(second, 1, 3)


def test_invalid_marks_are_rejected_and_undo_reverts_the_last_click(output_directory, open_session):
    sample_id, _ = create_sample(output_directory, 3)
    with open_session(output_directory) as user:
        page = user.open_page("slide", slide="ihc")
        user.click_button("Accept")
        user.expect_text(".entry", "accepted")
        user.open_page("count", id=sample_id)
        expect_field(user, 1, 0)
        expect(user.get_button("Undo")).to_be_disabled()
        for position in ((-0.05, 0.5), (1.1, 0.5), (0.4, 0.5), (0.5, 0.5), (0.4, 0.5)):
            click_in_frame(user, *position)
        user.expect_text("#toast", "outside the counting frame")
        expect_field(user, 1, 1)
        for mark_count in (2, 1, 0):
            user.click_button("Undo")
            expect_field(user, 1, mark_count)
        for key in ("Control+z", "Enter", "Enter"):
            page.keyboard.press(key)
        user.expect_text("aside", "Is this field empty?")
        assert get_json(user.address, "samples")["samples"][0]["marked_counts"] == {}
        page.keyboard.press("0")
        expect_field(user, 2, 0)
        version = get_json(user.address, "sample", id=sample_id, who="Ann")["fields"][1]["version"]
        request = {"who": "Ann", "id": sample_id, "frame": 1, "version": version}
        assert (
            b"outside the counting"
            in post_json(user.address, "mark", points=[(-9, 0)], **request)[1]
        )
    assert wsi.open_results(output_directory).corrections["state"].tolist() == ["applied"]


def test_paragraph_states_omitted_fields_and_unblinded_marks(output_directory, open_session):
    out, (sample_id, sample) = output_directory, create_sample(output_directory, 8)
    vessels = wsi.open_results(out)["ihc"].table("vessels").query("kind == 'microvessel'")
    # Marking every outline in the frame, even on the red line, makes the two numerators differ.
    for index, frame in enumerate(sample.frames):
        parts = shapely.clip_by_rect(vessels["geometry"].to_numpy(), *frame.box)
        points = shapely.get_coordinates(shapely.point_on_surface(parts))[1:].tolist()
        marks = ManualCount(sample=sample_id, frame=index, points=points, is_blind=True)
        save_corrections(out, None, marks)
    with open_session(out) as user:
        page = user.open_page("agreement", id=sample_id, observer="Ann")
        user.expect_text(".paragraph", "blind to the automatic result")
        totals = page.locator("tr", has_text="Total").locator("td").all_inner_texts()[2:]
        marked, recalled, detected, confirmed = map(int, totals)
        expected = [f"{confirmed / detected:.2f}", f"{recalled / marked:.2f}"]
        assert recalled != confirmed and page.locator(".metric b").all_inner_texts()[:2] == expected
        for interval in page.locator(".metric :text('95% CI')").all_inner_texts():
            user.expect_text(".paragraph", interval)

        user.open_page("count", id=sample_id)
        user.expect_text("aside .notice", "Marks that you save now are not blind")
        click_in_frame(user, 0.5, 0.5)
        page.keyboard.press("Enter")
        user.expect_text(".paragraph", "The marks of 1 frame were made or changed after")
        expect(page.locator(".paragraph")).not_to_contain_text("blind")

        left_half = [(0, 0), (1800, 0), (1800, 3000), (0, 3000)]
        save_corrections(out, "ihc", Drawing(label="Tumor", points=left_half))
        user.poll_server()
        user.expect_text(".notice", "has not been measured with its current regions")
        wsi.review(out)
        user.poll_server()
        outside_count = sum(frame.box[2] > 1800 for frame in sample.frames)
        user.expect_text(".notice", f"{outside_count} of 8 fields are left out")
        user.expect_text(".notice", "no longer within the analysed area")
        user.expect_text(".paragraph", f"These are {8 - outside_count} of the 8 frames")
        expect(page.locator(".paragraph")).not_to_contain_text("systematic random")
        assert float(page.locator(".metric b").nth(1).inner_text()) > 0.9
        user.save_screenshot("agreement-omitted")


def test_drafts_marks_and_decisions_work_in_a_bucket(bucket, working_directory, open_session):
    bucket.put_file(str(write_small_slide("he.tif", side=600)), "lab/he.tif")
    wsi.segment_nuclei("s3://lab/he.tif", out := "s3://lab/out", no_report=True)
    with open_session(out) as user, open_session(out) as second_tab:
        page = user.open_page("validation")
        page.get_by_label("Fields").fill("1")
        page.keyboard.press("Enter")
        expect_field(user, 1, 0)
        with page.expect_response("**/api/draft?"):
            click_in_frame(user, 0.5, 0.5)
        second_tab.open_page("count", id=user.url_state["id"])
        expect_field(second_tab, 1, 1)
        second_tab.page.keyboard.press("Enter")
        second_tab.expect_text(".paragraph", "marked 1 nuclei in 1 systematic random")
        for session in (user, second_tab):
            session.open_page("slide", slide="he")
        user.click_button("Reject")
        user.expect_text(".review-card", "Ann: rejected")
        second_tab.poll_server()
        second_tab.expect_text(".review-card", "Ann: rejected")
    assert b",rejected,Ann," in bucket.cat_file("lab/out/summary.csv")
