"""A browser tab and an in-process server for the viewer's tests.

WSI_SCREENSHOTS may name a directory for screenshots.
"""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue
from unittest import mock
from urllib.parse import parse_qsl, urlencode

from playwright.sync_api import expect

import wsi

expect.set_options(timeout=60_000)
IS_DRAWN = """([x, y]) => [...document.querySelectorAll(".outlines canvas")].some((canvas) => {
    const { left, top, width } = canvas.getBoundingClientRect(), scale = canvas.width / width;
    const corner = [(x - left) * scale - 2, (y - top) * scale - 2];
    return canvas.getContext("2d").getImageData(...corner, 5, 5).data.some(Boolean);
})"""
# Returns the left, top and width of the counting frame, in screen pixels.
GET_FRAME_BOX = """() => {
    const path = document.querySelector("path[stroke-dasharray]"), box = path.getBBox();
    return [box.x + path.getScreenCTM().e, box.y + path.getScreenCTM().f, box.width];
}"""
DISPATCH_KEYS = """(keys) => keys.forEach((name) => {
    const options = { key: name.at(-1), ctrlKey: name.startsWith("Control+"), bubbles: true };
    document.body.dispatchEvent(new KeyboardEvent("keydown", options));
})"""


def compute_screen_point(viewport_box, url_state, x, y):
    """Convert (`x`, `y`) from slide pixels to screen pixels."""
    scale = 2 ** float(url_state["zoom"])
    return (
        viewport_box["x"] + viewport_box["width"] / 2 + (x - float(url_state["x"])) * scale,
        viewport_box["y"] + viewport_box["height"] / 2 + (y - float(url_state["y"])) * scale,
    )


class BrowserSession:
    """A browser tab. Script errors, HTTP 500s and external requests are appended to `errors`."""

    def __init__(self, context, errors):
        self.page = page = context.new_page()
        self.address = None
        for event in ("pageerror", "dialog"):
            page.on(event, lambda error: errors.append(error))
        page.on("console", lambda message: "Policy" in message.text and errors.append(message.text))
        local_prefixes = ("http://127.0.0.1:", "data:")
        page.on("request", lambda r: r.url.startswith(local_prefixes) or errors.append(r))
        page.on("response", lambda r: r.status == 500 and errors.append(r))

    @property
    def origin(self):
        return self.address.partition("?")[0]

    def sign_in(self, address, reviewer=None):
        """Open the printed URL `address`, and enter the name `reviewer`."""
        self.address = address
        self.page.goto(address)
        expect(self.page.locator("main > *")).to_be_visible()
        if reviewer:
            self.enter_reviewer(reviewer)

    def enter_reviewer(self, name):
        self.page.get_by_label("Reviewer").fill(name)
        self.page.keyboard.press("Enter")

    def open_page(self, name, **parameters):
        # Only the URL fragment changes, so wait until the router has replaced the previous page.
        previous_main = self.page.query_selector("main")
        self.page.goto(f"{self.origin}#/{name}?{urlencode(parameters)}")
        self.page.wait_for_function("(main) => !main.isConnected", arg=previous_main)
        if name == "slide":
            expect(self.page.locator("aside h1")).to_be_visible()
        return self.page

    @property
    def url_state(self):
        return dict(parse_qsl(self.page.evaluate("location.hash").partition("?")[2]))

    def to_screen_point(self, x, y):
        box = self.page.locator(".viewport").first.bounding_box()
        return compute_screen_point(box, self.url_state, x, y)

    def click_point(self, x, y):
        self.page.mouse.click(*self.to_screen_point(x, y))

    def draw_polygon(self, corners):
        for corner in corners:
            self.click_point(*corner)
        self.page.keyboard.press("Enter")

    def press_keys_at_once(self, *keys):
        """Press the character `keys` in one browser task, so that no response arrives between."""
        self.page.evaluate(DISPATCH_KEYS, list(keys))

    def expect_text(self, selector, text):
        expect(self.page.locator(selector).first).to_contain_text(text)

    def expect_queue_item(self, text):
        """Wait until the queue's title contains `text`, and its card accepts a decision."""
        self.expect_text("aside h1", text)
        expect(self.page.locator("fieldset .danger")).to_be_enabled()

    def get_button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).first

    def click_button(self, name):
        self.get_button(name).click()

    def poll_server(self):
        """Make the page check for changes now, as it does if its tab is selected."""
        self.page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")

    def suspend_polling(self):
        """Keep the page from noticing changes, as between two polls, until `resume_polling`."""
        self.page.route("**/api/state?", lambda route: route.abort())

    def resume_polling(self):
        self.page.unroute("**/api/state?")
        self.poll_server()

    def save_screenshot(self, name):
        if directory := os.environ.get("WSI_SCREENSHOTS"):
            self.page.wait_for_timeout(1000)
            self.page.screenshot(path=Path(directory, f"{name}.png"))


@contextmanager
def run_viewer_in_thread(out, port=0, **options):
    """Serve `out` from a thread, which avoids the CLI's startup time, and yield the URL."""
    stdout_lines, stop = SimpleQueue(), threading.Event()
    stubs = {
        "print": lambda text, **_: stdout_lines.put(text),
        "_wait_for_interrupt": lambda _: (is_waiting.set(), stop.wait()),
    }
    is_waiting = threading.Event()
    with ThreadPoolExecutor(1) as executor:
        try:
            with mock.patch.multiple("wsi.viewer.api", create=True, **stubs):
                server_future = executor.submit(wsi.view, out, port=port, browser=False, **options)
                server_future.add_done_callback(lambda _: is_waiting.set())
                is_waiting.wait()
            if server_future.done():
                server_future.result()
            yield stdout_lines.get_nowait()
        finally:
            stop.set()
    server_future.result()
