"""The viewer's main flows in Firefox. Playwright cannot drive a stock Firefox, so Selenium does."""

import os
import shutil
from pathlib import Path
from urllib.parse import parse_qsl, urlencode

import numpy as np
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

import wsi
from tests.helpers import get_json, wait_until
from tests.viewer.browser_session import (
    GET_FRAME_BOX,
    IS_DRAWN,
    compute_screen_point,
    run_viewer_in_thread,
)


class FirefoxSession:
    """A Firefox window that is signed in to the server at `address` as Ann."""

    def __init__(self, driver, address):
        self.driver, self.origin = driver, address.partition("?")[0]
        driver.get(address)
        self.wait_for_text("h1", "Slides")
        self.submit_text("#reviewer-name", "Ann")

    def call_script(self, function, *arguments):
        return self.driver.execute_script(f"return ({function})(...arguments)", *arguments)

    def find_element(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def submit_text(self, selector, text):
        (box := self.find_element(selector)).clear()
        box.send_keys(text, Keys.ENTER)

    def locate_button(self, text):
        """Return the center of a button. An element would be stale after the next rendering."""
        script = """(text) => {
            const buttons = [...document.querySelectorAll("button")];
            const button = buttons.find((b) => b.textContent.startsWith(text));
            button.scrollIntoView({ block: "nearest" });
            const box = button.getBoundingClientRect();
            return [box.x + box.width / 2, box.y + box.height / 2];
        }"""
        return self.call_script(script, text)

    def wait_for_text(self, selector, text=""):
        script = (
            "(s, t) => [...document.querySelectorAll(s)].some((e) => e.textContent.includes(t))"
        )
        wait_until(lambda: self.call_script(script, selector, text))

    def open_page(self, name, **parameters):
        self.driver.get(f"{self.origin}#/{name}?{urlencode(parameters)}")

    def press_keys(self, keys):
        ActionChains(self.driver).send_keys(keys).perform()

    def press_undo(self):
        ActionChains(self.driver).key_down(Keys.CONTROL).send_keys("z").key_up(
            Keys.CONTROL
        ).perform()

    def click_screen_point(self, x, y, *, double=False):
        actions = ActionChains(self.driver, duration=0)
        actions.w3c_actions.pointer_action.move_to_location(round(x), round(y))
        (actions.double_click() if double else actions.click()).perform()

    def to_screen_point(self, x, y):
        url_state = dict(parse_qsl(self.driver.current_url.partition("?")[2]))
        return compute_screen_point(self.find_element(".viewport").rect, url_state, x, y)

    def save_screenshot(self, name):
        if directory := os.environ.get("WSI_SCREENSHOTS"):
            self.driver.save_screenshot(Path(directory, f"firefox-{name}.png"))


@pytest.fixture(scope="module")
def driver():
    geckodriver, firefox = shutil.which("geckodriver"), shutil.which("firefox")
    if not (geckodriver and firefox):
        pytest.skip("no firefox and geckodriver on the PATH")
    options = webdriver.FirefoxOptions()
    options.binary_location = firefox
    options.add_argument("--headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(geckodriver)) as instance:
        instance.set_window_size(1300, 900)
        yield instance


def test_queue_saves_scores_once_and_undoes_them(tma_output_directory, driver):
    with run_viewer_in_thread(tma_output_directory) as address:
        user = FirefoxSession(driver, address)
        user.open_page("queue", every=1)
        ready_card = "fieldset:enabled h2"
        user.wait_for_text(ready_card, "A1")
        user.press_keys("34")
        user.wait_for_text(ready_card, "A2")
        user.click_screen_point(*user.locate_button("5+5"), double=True)
        user.wait_for_text(ready_card, "A3")
        user.press_keys("x")
        user.wait_for_text(ready_card, "B1")
        user.press_undo()
        user.wait_for_text(ready_card, "A3")
        user.wait_for_text("[data-image=loaded]")
        user.save_screenshot("queue")
    table = wsi.open_results(tma_output_directory).corrections.query("state == 'applied'")
    expected = [["A1", "scored 3+4", "Ann"], ["A2", "scored 5+5", "Ann"]]
    assert table[["core", "correction", "who"]].to_numpy().tolist() == expected


def test_layers_are_drawn_and_polygons_are_saved(output_directory, driver, manual_remeasurement):
    nuclei = wsi.open_results(output_directory)["he"].table("nuclei")
    nucleus = nuclei.query("600 < x < 900 and 500 < y < 800").iloc[0]
    corners = [(500, 450), (1000, 450), (1000, 850)]
    with run_viewer_in_thread(output_directory) as address:
        user = FirefoxSession(driver, address)
        user.open_page("slide", slide="he", x=750, y=650, zoom=-0.3)
        user.wait_for_text(".chip", nucleus["cell_type"])
        outline_point = user.to_screen_point(*nucleus["geometry"].exterior.coords[0])
        wait_until(lambda: user.call_script(IS_DRAWN, outline_point))
        user.click_screen_point(*user.locate_button(nucleus["cell_type"]))
        driver.refresh()
        user.wait_for_text(".chip[aria-pressed=false]", nucleus["cell_type"])
        for key, description in (("r", "region Tumor drawn"), ("t", "compartment Tumor drawn")):
            user.press_keys(key)
            for corner in [*corners, (600, 800)]:
                user.click_screen_point(*user.to_screen_point(*corner))
            user.press_undo()
            user.press_keys(Keys.ENTER)
            user.wait_for_text(".entry", description)
        user.save_screenshot("slide")
    entries = wsi.open_results(output_directory).study.correction_log.entries.values()
    np.testing.assert_allclose([entry.change.points for entry in entries], [corners] * 2, atol=3)


def test_marks_survive_a_reload_and_are_scored(output_directory, driver):
    with run_viewer_in_thread(output_directory) as address:
        user = FirefoxSession(driver, address)
        user.open_page("validation")
        user.wait_for_text("form")
        user.submit_text("form input", "1")
        user.wait_for_text("aside h1", "0 marked")
        left, top, side = user.call_script(GET_FRAME_BOX)
        user.click_screen_point(left + side / 2, top + side / 2)
        (sample,) = get_json(address, "samples")["samples"]
        query = {"id": sample["id"], "who": "Ann"}
        wait_until(lambda: get_json(address, "sample", **query)["fields"][0]["draft_points"])
        driver.refresh()
        user.wait_for_text("aside h1", "1 marked")
        user.press_keys(Keys.ENTER)
        user.wait_for_text(".paragraph", "blind to the automatic result, marked 1 ")
        assert "token" not in driver.current_url
