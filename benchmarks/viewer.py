"""Viewer latency in Chromium, for the nuclei of a 100,000-pixel slide and for 1,000 slides.

The analysis results are computed once and cached in the scratch directory.
"""

import shutil
import subprocess
import time
import urllib.request
from contextlib import contextmanager

import numpy as np
import psutil
from playwright.sync_api import sync_playwright

import wsi
from benchmarks import inputs
from benchmarks.common import SCRATCH, WSI_COMMAND, print_row

SIDE_PX, VIEW_COUNT = 100_000, 60
_TIMINGS = """() => performance.getEntriesByType("resource")
    .filter((entry) => entry.responseStatus === 200)
    .map((entry) => [new URL(entry.name).pathname.split("/").pop(), entry.duration])"""


def prepare_study(slides, name):
    if not (SCRATCH / name / "report.html").exists():
        wsi.segment_nuclei(slides, SCRATCH / name)
    return SCRATCH / name


@contextmanager
def open_viewer(out):
    """Serve `out`, print the startup time, and yield a page, the URL and the server process."""
    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=shutil.which("chromium"), args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1440, "height": 900})
        page.add_init_script("performance.setResourceTimingBufferSize(100000)")
        command = [*WSI_COMMAND, "view", out, "--port", "0", "--no-browser"]
        start = time.perf_counter()
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
        with psutil.Popen(command, **pipes) as server:
            address = server.stdout.readline().strip()
            print_row("server started, s", time.perf_counter() - start)
            try:
                yield page, address, server
            finally:
                server.terminate()


def time_page_load(page, address, selector):
    start = time.perf_counter()
    page.goto(address, wait_until="commit")
    page.wait_for_selector(selector, state="attached")
    return time.perf_counter() - start


def wait_for_tiles(page):
    page.wait_for_function(
        "() => document.querySelector('.slide .leaflet-tile')"
        " && !document.querySelector('.leaflet-tile:not(.leaflet-tile-loaded)')"
    )


def time_sequential_requests(address, slide, rng):
    """Print the latency of single tile requests. Random positions make cache hits rare."""
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    print_row("one request at a time", "requests", "median ms", "95th percentile ms")
    for endpoint, extra_query, zooms in (
        ("tile", "", range(-6, 1)),
        ("outlines", "&table=nuclei", (-2, -1, 0)),
    ):
        durations_ms = []
        for z in np.resize(zooms, 210).tolist():
            x, y = (rng.uniform(0, SIDE_PX, 2) * 2.0**z / 512).astype(int)
            start = time.perf_counter()
            api = address.replace("?token=", "")
            query = f"slide={slide}{extra_query}&z={z}&x={x}&y={y}"
            client.open(f"{api}/api/{endpoint}?{query}").read()
            durations_ms.append(1000 * (time.perf_counter() - start))
        print_row(
            endpoint, len(durations_ms), *np.percentile(durations_ms, (50, 95)).round().astype(int)
        )


def benchmark_large_slide():
    slide = inputs.build_giant_slide("nuclei", SIDE_PX)
    out = prepare_study(slide, "viewer-giant")
    print_row("nuclei", int(wsi.open_results(out).summary["n_nuclei"][0]))
    with open_viewer(out) as (page, address, server):
        view, start = f"{address}#/slide?slide={slide.stem}", time.perf_counter()
        print_row("first image, s", time_page_load(page, view, "[data-image=loaded]"))
        page.wait_for_selector(".heatmap .leaflet-tile-loaded", state="attached")
        print_row("density of all nuclei, s", time.perf_counter() - start)
        wait_for_tiles(page)
        # The page has removed the token from its URL. A URL with the token would reload it.
        view = f"{address.partition('?')[0]}#/slide?slide={slide.stem}"
        page.evaluate("performance.clearResourceTimings()")
        rng, peak_rss = np.random.default_rng(0), 0
        # Jump to a random position, cycling through the zoom levels, then pan by half a screen.
        for zoom in np.resize([0, -1, -2, -3, -4, -5], VIEW_COUNT):
            x, y = rng.uniform(0.1, 0.9, 2) * SIDE_PX
            page.evaluate("document.querySelector('.viewport').replaceChildren()")
            page.goto(f"{view}&x={x}&y={y}&zoom={zoom}")
            wait_for_tiles(page)
            page.mouse.move(800, 450)
            page.mouse.down()
            page.mouse.move(300, 450, steps=5)
            page.wait_for_timeout(150)
            page.mouse.up()
            page.wait_for_timeout(250)
            wait_for_tiles(page)
            peak_rss = max(peak_rss, server.memory_info().rss)
        timings = page.evaluate(_TIMINGS)
        page.goto("about:blank")
        time_sequential_requests(address, slide.stem, rng)
    print_row(
        "concurrent requests, timed by the browser", "requests", "median ms", "95th percentile ms"
    )
    for endpoint in ("tile", "outlines", "density_tile"):
        durations_ms = [duration for name, duration in timings if name == endpoint]
        print_row(
            endpoint, len(durations_ms), *np.percentile(durations_ms, (50, 95)).round().astype(int)
        )
    print_row("server's peak MB", round(peak_rss / 1e6))


def benchmark_cohort():
    with open_viewer(prepare_study(inputs.build_small_images(1000), "viewer-cohort")) as (
        page,
        address,
        _,
    ):
        print_row("list of 1,000 slides, s", time_page_load(page, address, "td.name"))


if __name__ == "__main__":
    benchmark_large_slide()
    benchmark_cohort()
