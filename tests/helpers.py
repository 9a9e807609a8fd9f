"""Helper functions that several test modules use."""

import io
import json
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from urllib.parse import urlencode

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from wsi.phantoms import canvas
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.pipeline.corrections import submission
from wsi.study.corrections.log import Correction

ROOT = Path(__file__).parent.parent
WSI_COMMAND = [sys.executable, "-m", "wsi"]
INJECTION_TEXT = "=cmd|' <img src=x onerror=alert(1)> #50%"


def run_cli(*arguments, **options):
    """Run `wsi` with `arguments` in a subprocess, and return the `CompletedProcess`."""
    return subprocess.run(
        [*WSI_COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=300, **options
    )


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)


def read_slide_table(out, slide, name):
    return pd.read_parquet(Path(out, slide, f"{name}.parquet"))


def write_regions(path, *regions, object_type="annotation"):
    """Write `regions`, pairs of a class name and a shapely geometry, as GeoJSON to `path`."""
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"objectType": object_type, "classification": {"name": name}},
        }
        for name, shape in regions
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


def list_corners(*bounds):
    """Return the (x, y) corners of the box with the `bounds` left, top, right and bottom."""
    return tuple(shapely.box(*bounds).exterior.coords)


def match_by_iou(first, second):
    """Return, for each polygon of `first`, its highest IoU in `second` and that polygon's index."""
    i, j = shapely.STRtree(second).query(first)
    intersection_area = shapely.area(shapely.intersection(first[i], second[j]))
    iou = intersection_area / (shapely.area(first[i]) + shapely.area(second[j]) - intersection_area)
    best_iou, best_index, order = np.zeros(len(first)), np.full(len(first), -1), np.argsort(iou)
    best_iou[i[order]], best_index[i[order]] = iou[order], j[order]
    return best_iou, best_index


def read_all_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@cache
def _encode_small_slide(seed, side):
    buffer = io.BytesIO()
    canvas.save_slide(buffer, generate_prostate_phantom("3", (side, side), seed))
    return buffer.getvalue()


def write_small_slide(path, seed=0, side=300):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(_encode_small_slide(seed, side))
    return Path(path)


def save_corrections(out, slide, *changes, reviewer="Ann"):
    """Save `changes` as corrections through the viewer's code path, and return their ids."""
    results = wsi.open_results(out)
    corrections = [
        Correction.create(change, reviewer, slide and results[slide].slide_record)
        for change in changes
    ]
    submission.save_corrections(results.store, corrections)
    return [entry.id for entry in corrections]


@contextmanager
def launch_chromium():
    """Yield a Playwright browser, or skip the test if Chromium is not installed."""
    # The headless shell has the same engine, and needs half the CPU time for a page.
    names = "chromium-headless-shell", "chromium", "chromium-browser"
    if not (executable := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("no chromium on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=executable, args=["--disable-background-networking"]
        )


@contextmanager
def run_viewer(out):
    """Run `wsi view` in a subprocess, and yield the URL that it prints."""
    command = [*WSI_COMMAND, "view", str(out), "--port", "0", "--no-browser"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
            stderr = process.communicate(timeout=60)[1]
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr, stderr


def send_request(url, body=None, **headers):
    """Send a GET request, or a POST with a JSON `body`. Return the status code and the content."""
    content = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, content, headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, response.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


def get_base_url(viewer_url):
    return viewer_url.replace("?token=", "")


def call_api(viewer_url, name, **values):
    return send_request(f"{get_base_url(viewer_url)}/api/{name}?{urlencode(values)}")


def get_json(viewer_url, name, **values):
    status, content = call_api(viewer_url, name, **values)
    assert status == 200, content
    return json.loads(content)


def post_json(viewer_url, name, **body):
    return send_request(f"{get_base_url(viewer_url)}/api/{name}", body)


def request_all_layers(viewer_url):
    """Request every slide and layer from the viewer, and return the metadata of each slide."""

    def get_content(name, **values):
        status, content = call_api(viewer_url, name, **values)
        assert status == 200, (name, values, content)
        return content

    slide_metadata, tile_index = {}, {"z": -1, "x": 0, "y": 0}
    for slide in json.loads(get_content("cohort"))["columns"][0]["values"]:
        slide_metadata[slide] = json.loads(get_content("slide", slide=slide))
        get_content("regions", slide=slide)
        for layer in slide_metadata[slide]["layers"]:
            if layer["kind"] == "map":
                get_content(
                    "map_tile", slide=slide, map=layer["id"], by=min(layer["columns"]), **tile_index
                )
            elif layer["kind"] == "objects":
                get_content("object_style", slide=slide, table=layer["id"])
                for name in ("outlines", "density_tile"):
                    get_content(name, slide=slide, table=layer["id"], **tile_index)
            else:
                get_content("annotations", slide=slide, table=layer["id"])
    return slide_metadata
