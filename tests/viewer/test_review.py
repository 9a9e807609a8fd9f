"""Browser tests of decisions: each must apply, once, to the result that was displayed."""

import re

import pandas as pd
from playwright.sync_api import expect

import wsi
from tests.helpers import get_json, post_json, run_viewer, save_corrections
from tests.tma.small_tma import grade_small_tma, save_core_edit
from wsi.io.edits import Drawing


def list_decisions(out):
    """Return (core, correction, reviewer) of each correction that is not undone."""
    table = wsi.open_results(out).corrections.query("state != 'undone'")
    return list(table[["core", "correction", "who"]].itertuples(index=False, name=None))


def test_two_reviewers_save_tma_scores_by_keyboard_and_mouse(
    tma_output_directory, open_session, open_tab
):
    flagged = wsi.open_results(tma_output_directory).grades.query("status == 'needs_review'")
    first, second, third = flagged["core"][:3]
    with open_session(tma_output_directory, server=run_viewer) as ann:
        (bob := open_tab()).sign_in(ann.address, "Bob")
        gallery = bob.open_page("cores", slide="tma")
        expect(gallery.locator("a.core")).to_have_count(9)
        bob.expect_text("a.core:nth-child(2)", f"A2P2{flagged['suggested_score'].iloc[0]}?")
        gallery.wait_for_function("() => document.querySelector('a.core img').naturalWidth > 200")
        bob.save_screenshot("gallery")
        page = ann.open_page("queue")
        ann.expect_queue_item(first)
        ann.save_screenshot("queue")
        for keys, expected_core in (
            (["Enter"], second),
            (["5", "5"], third),
            (["Control+z"], second),
        ):
            for key in keys:
                page.keyboard.press(key)
            ann.expect_queue_item(expected_core)
        page.keyboard.type("4+3")
        ann.expect_queue_item(third)
        page.keyboard.press("x")
        ann.expect_text(".position", "4 of")

        gallery.locator("a.core").first.click()
        bob.click_button("benign")
        bob.expect_text(".review-card", "Bob: scored benign")
        ann.open_page("corrections")
        expect(page.locator("tbody .badge")).to_have_text([*["applied"] * 3, "undone", "applied"])
        ann.save_screenshot("corrections")
    # The server writes the tables before it exits.
    grades = (
        pd.read_csv(tma_output_directory / "grades.csv")
        .set_index("core")
        .loc[["A1", first, second, third]]
    )
    expected = ["benign", flagged["suggested_score"].iloc[0], "4+3", "rejected"]
    assert grades["gleason_score"].fillna(grades["status"]).tolist() == expected
    assert grades["reviewed_by"].tolist() == ["Bob", "Ann", "Ann", "Ann"]


def test_undo_is_retried_after_a_failure_but_not_after_a_conflict(
    tma_output_directory, open_session
):
    with open_session(tma_output_directory) as user:
        page = user.open_page("slide", slide="tma", core="A1")
        for score in ("3+5", "5+3"):
            user.click_button(score)
            user.expect_text(".review-card", f"scored {score}")
        # The client must classify this failure by its status, regardless of the message.
        page.route("**/api/undo?", lambda r: r.fulfill(status=503, body="already busy"), times=1)
        user.click_button("Undo")
        user.expect_text("#toast", "Not saved: already busy")

        latest_id = get_json(user.address, "corrections")[-1]["id"]
        assert post_json(user.address, "undo", who="Bob", ids=[latest_id])[0] == 200
        user.click_button("Undo")
        user.expect_text("#toast", "Not saved: this correction is already undone")
        user.click_button("Undo")
        user.expect_text("#toast", "Undone: A1 scored 3+5")


def test_score_applies_to_displayed_tissue_after_cores_swap_names(working_directory, open_session):
    out = grade_small_tma()
    with open_session(out) as user:
        page = user.open_page("queue", every=1)
        user.expect_queue_item("A1")
        user.suspend_polling()
        core = save_core_edit(out, "A1", name="B1")
        wsi.review(out)
        user.click_button("5+5")
        user.expect_text("#toast", "Not saved: this result has changed")
        user.resume_polling()
        user.expect_queue_item("B1")
        user.expect_text(".review-card", "PatientP4")
        user.click_button("5+5")
        user.expect_queue_item("A2")
        decision = wsi.open_results(out).corrections.iloc[-1]
        assert decision[["core", "x", "y"]].tolist() == ["B1", core["x"], core["y"]]

        save_core_edit(out, "B1", name="A1")
        assert wsi.review(out).grades.set_index("core")["gleason_score"]["A1"] == "5+5"
        row = user.open_page("corrections").locator("tr", has_text="scored 5+5")
        expect(row).to_contain_text("A1named B1 at the time")
        row.get_by_role("link").click()
        user.expect_text(".review-card", "scored 5+5")
        assert page.url.count("core=A1") == 1


def test_repeated_input_scores_one_core(tma_output_directory, open_session):
    with open_session(tma_output_directory) as user:
        page = user.open_page("queue", every=1)
        user.get_button("4+4").click()
        user.expect_queue_item("A2")
        # The second click of a slow double click arrives when the next card is ready.
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        user.get_button("3+5").dblclick()
        user.expect_queue_item("A3")
        user.press_keys_at_once("x", "x")
        user.expect_queue_item("B1")
        user.get_button("Undo").dblclick()
        user.expect_queue_item("A3")
        user.expect_text("#toast", "Undone: A3 rejected")
        row = user.open_page("corrections").locator("tr", has_text="scored 3+5")
        row.get_by_role("button").dblclick()
        expect(row.locator(".badge")).to_have_text("undone")
        expect(page.locator("#toast.error")).to_have_count(0)
    assert list_decisions(tma_output_directory) == [("A1", "scored 4+4", "Ann")]


def test_retry_after_lost_response_stores_one_correction(tma_output_directory, open_session):
    with open_session(tma_output_directory) as user:
        page = user.open_page("queue", every=1)
        user.suspend_polling()
        page.route("**/api/judge?", lambda route: (route.fetch(), route.abort()), times=1)
        user.click_button("4+4")
        user.expect_text("#toast", "Not confirmed")
        user.click_button("4+4")
        user.expect_queue_item("A2")
    assert list_decisions(tma_output_directory) == [("A1", "scored 4+4", "Ann")]


def test_rejected_score_leaves_no_digit_for_the_next_one(tma_output_directory, open_session):
    with open_session(tma_output_directory, reviewer=None) as user:
        page = user.open_page("queue", every=1)
        user.expect_queue_item("A1")
        page.keyboard.type("34")
        user.expect_text("#toast", "enter your name")
        # Enter returns the keyboard from the Reviewer box to the page.
        user.enter_reviewer("Ann")
        user.expect_queue_item("A1")
        user.press_keys_at_once("3", "4", "5")
        user.expect_queue_item("A2")
        page.keyboard.type("4")
        user.expect_text("#toast", "the card changed while you typed")
        page.keyboard.type("45")
        user.expect_queue_item("A3")
    expected = [("A1", "scored 3+4", "Ann"), ("A2", "scored 4+5", "Ann")]
    assert list_decisions(tma_output_directory) == expected


def test_interrupted_or_mistyped_score_leaves_no_digit(tma_output_directory, open_session):
    with open_session(tma_output_directory, reviewer=None) as user:
        page = user.open_page("queue", every=1)
        user.expect_queue_item("A1")
        page.keyboard.type("3")
        user.enter_reviewer("Ann")
        page.keyboard.type("34")
        user.expect_queue_item("A2")
        page.keyboard.type("46")
        user.expect_text("#toast", "Not saved: 6 is not a pattern")
        page.keyboard.type("45")
        user.expect_queue_item("A3")
    expected = [("A1", "scored 3+4", "Ann"), ("A2", "scored 4+5", "Ann")]
    assert list_decisions(tma_output_directory) == expected


def test_score_typed_during_undo_is_not_applied_to_the_next_core(
    tma_output_directory, open_session
):
    with open_session(tma_output_directory) as user:
        page = user.open_page("queue", every=1)
        user.expect_queue_item("A1")
        page.keyboard.type("43")
        user.expect_queue_item("A2")
        user.press_keys_at_once("Control+z", "3", "4")
        user.expect_queue_item("A1")
        page.keyboard.type("34")
        user.expect_queue_item("A2")
    assert list_decisions(tma_output_directory) == [("A1", "scored 3+4", "Ann")]


def test_card_shows_and_preserves_score_saved_through_another_server(
    tma_output_directory, open_session
):
    with (
        open_session(tma_output_directory) as ann,
        open_session(tma_output_directory, "Bob") as bob,
    ):
        page = ann.open_page("queue")
        ann.expect_queue_item("A2")
        bob.open_page("slide", slide="tma", core="A2")
        bob.click_button("5+5")
        ann.expect_text(".review-card", "Bob: scored 5+5")

        ann.suspend_polling()
        bob.expect_text(".review-card", "scored 5+5")
        bob.click_button("5+4")
        bob.expect_text(".review-card", "scored 5+4")
        page.keyboard.press("Enter")
        ann.expect_text("#toast", "Not saved: this result has changed")
        ann.resume_polling()
        ann.expect_text(".review-card", "Bob: scored 5+4")
    assert list_decisions(tma_output_directory)[-1] == ("A2", "scored 5+4", "Bob")


def test_item_that_fails_to_load_accepts_no_decision(tma_output_directory, open_session):
    with open_session(tma_output_directory) as user:
        page = user.open_page("queue", every=1)
        user.expect_queue_item("A1")
        page.route("**/api/slide?*", lambda route: route.fulfill(status=503, body="timeout"))
        page.keyboard.type("44")
        user.expect_text("aside", "This item cannot be loaded. timeout")
        expect(user.get_button("Try again")).to_be_enabled()
        user.suspend_polling()
        page.keyboard.type("55x")
        page.unroute("**/api/slide?*")
        user.click_button("Try again")
        user.expect_queue_item("A2")
    assert list_decisions(tma_output_directory) == [("A1", "scored 4+4", "Ann")]


def test_stale_and_rejected_cores_display_their_true_state(
    tma_output_directory, open_session, manual_remeasurement
):
    out = tma_output_directory
    flagged_count = len(wsi.open_results(out).grades.query("status == 'needs_review'"))
    with open_session(out) as user:
        page = user.open_page("slide", slide="tma", core="A1")
        user.click_button("Reject")
        user.expect_text(".core-label", "A1 rejected")
        expect(page.locator(".core-outline").first).to_have_attribute("stroke", "#b3212d")
        expect(page.locator(".scores [aria-pressed=true], .review-card .success")).to_have_count(0)

        save_corrections(out, "tma", Drawing(points=[(0, 0), (200, 0), (200, 200)]))
        user.poll_server()
        expect(user.get_button("Update measurements")).to_be_visible()
        user.open_page("cores", slide="tma")
        expect(page.locator(".core .to-review")).to_have_count(flagged_count)
        expect(page.locator(".core :is(.done, .reviewed)")).to_have_count(0)
        user.open_page("queue")
        user.expect_text(".position", f"1 of {flagged_count}")
        for _ in range(flagged_count):
            user.click_button("Skip")
            expect(page.locator("fieldset:disabled")).to_have_count(0)
        user.expect_text(".summary", "The measurements of 1 slide are not finished")


def test_links_at_the_end_of_a_queue_reopen_it(tma_output_directory, open_session):
    with open_session(tma_output_directory) as user:
        page = user.page
        for name in ("Review", "Review", "Review all results", "Review all results"):
            page.get_by_role("link", name=re.compile(rf"^{name} ?\d*$")).click()
            user.expect_text(".position", "1 of")
            item_count = int(page.locator(".position").inner_text().split()[-1])
            for number in range(1, item_count + 1):
                user.expect_text(".position", f"{number} of")
                page.keyboard.press("n")
            user.expect_text("h1", "End of the queue")
