"""Browser tests of signing in and of the reviewer's identity."""

from urllib.parse import urlsplit

from playwright.sync_api import expect

import wsi
from tests.viewer.browser_session import run_viewer_in_thread


def test_each_tab_keeps_its_reviewer_across_a_reload(tma_output_directory, open_session, open_tab):
    with open_session(tma_output_directory) as ann:
        (bob := open_tab()).sign_in(ann.address)
        expect(bob.page.get_by_label("Reviewer")).to_have_value("")
        bob.enter_reviewer("Bob")
        for user, core in ((ann, "A1"), (bob, "A2")):
            user.open_page("slide", slide="tma", core=core).reload()
            user.click_button("Reject")
            user.expect_text("#toast", "Saved")
    assert wsi.open_results(tma_output_directory).corrections["who"].tolist() == ["Ann", "Bob"]


def test_bookmark_has_no_token_and_returns_to_its_view_after_a_restart(study_directory, open_tab):
    user = open_tab()
    with run_viewer_in_thread(study_directory) as address:
        user.sign_in(address)
        page = user.open_page("slide", slide="he", x=700, y=600, zoom=-1)
        bookmark, expected_state = page.url, user.url_state
        assert "token" not in bookmark and address.partition("=")[2] not in bookmark

    def check_view(session):
        expect(session.page.locator("dialog")).to_have_count(0)
        expect(session.page.locator(".viewport")).to_have_attribute("data-image", "loaded")
        assert session.url_state == expected_state

    with run_viewer_in_thread(study_directory, urlsplit(address).port) as new_address:
        user.poll_server()
        user.expect_text("dialog", "Sign in")
        (other := open_tab()).page.goto(bookmark)
        url_box = other.page.get_by_label("URL from wsi view")
        url_box.fill(address)
        url_box.press("Enter")
        other.expect_text("dialog", "This is not the URL of the running server")
        other.save_screenshot("sign-in")
        url_box.fill(new_address)
        url_box.press("Enter")
        check_view(other)
        # The tab that was open during the restart needs no input.
        check_view(user)
