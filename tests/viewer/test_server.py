"""HTTP tests of the viewer's server. They need no browser."""

import io
import os
import shutil
import socket
import subprocess
import urllib.request
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from PIL import Image

import wsi
from tests.helpers import (
    WSI_COMMAND,
    call_api,
    get_base_url,
    get_json,
    post_json,
    read_all_files,
    run_viewer,
    save_corrections,
    send_request,
    wait_until,
    write_small_slide,
)
from tests.viewer.browser_session import run_viewer_in_thread
from wsi.io.edits import Drawing
from wsi.pipeline.corrections import submission


@pytest.fixture(scope="module")
def address(study_directory):
    original_contents = read_all_files(study_directory)
    with run_viewer(study_directory) as url:
        yield url
    assert read_all_files(study_directory) == original_contents


def test_server_listens_only_on_loopback(address):
    parts = urlsplit(address)
    assert parts.hostname == "127.0.0.1" and len(parts.query) > 30
    listening = [c.laddr for c in psutil.net_connections() if c.status == "LISTEN"]
    assert [a.ip for a in listening if a.port == parts.port] == ["127.0.0.1"]


def test_requests_without_token_return_401(address):
    base_url = address.partition("?")[0]
    for path in ("api/cohort", "x/api/cohort", "%C3%A9/api/cohort", "api/cohort?once=x"):
        assert send_request(base_url + path)[0] == 401
    assert (
        send_request(f"{base_url}x/api/judge", {"slide": "he", "word": "reject", "who": "a"})[0]
        == 401
    )
    # The page has no study data, and asks for the token.
    status, page = send_request(base_url)
    assert status == 200 and address.partition("=")[2].encode() not in page
    assert send_request(address)[0] == call_api(address, "cohort")[0] == 200


def test_foreign_host_and_origin_are_rejected_but_ssh_tunnel_is_accepted(address):
    url, body = f"{get_base_url(address)}/api/judge", {"slide": "he", "word": "reject", "who": "a"}
    for host in ("example.test", "127.0.0.1.example.test", "a@127.0.0.1", "["):
        assert send_request(address, Host=host)[0] == 403
    for origin in ("http://example.test", "null", "http://127.0.0.1:1"):
        assert send_request(url, body, Origin=origin)[0] == 403
    assert send_request(address, Host="localhost:9000", Origin="http://localhost:9000")[0] == 200


def test_path_traversal_is_rejected(address):
    for path in ("static/../api.py", "static/%2e%2e/api.py", "leaflet/..%2f__init__.py", "static/"):
        assert send_request(address.partition("?")[0] + path)[0] in (401, 403, 404)
    assert call_api(address, "thumbnail", slide="../he")[0] == 400
    assert call_api(address, "annotations", slide="he", table="../ihc/hotspots")[0] == 400
    assert call_api(address, "map_scale", slide="he", map="../ihc/mvd", by="mvd_per_mm2")[0] == 400


def test_invalid_requests_return_400_with_cause(address):
    assert call_api(address, "tile", slide="he", z=9, x=0, y=0)[1].startswith(
        b"z must be at most 0"
    )
    assert (
        b"by the column 'q'"
        in call_api(address, "object_style", slide="he", table="nuclei", by="q")[1]
    )
    details = get_json(address, "slide", slide="ihc")
    image, (unit,) = {"version": details["image_version"]}, details["units"]
    drawing = {"kind": "region", "points": [[0, 0], [1, 1], [2, 2]]}
    core = {"name": "A1", "at": [5, 5], "diameter_px": 9}
    for name, body, expected_message in (
        ("judge", {"word": "3+4", "version": unit["version"]}, b"it has no grades"),
        ("judge", {"word": "reject"}, b"version is missing"),
        ("draw", image | {"drawing": drawing}, b"the drawing covers 0"),
        ("edit_vessel", image | {"add": True, "at": [-5, 5]}, b"is outside the slide"),
        ("place_core", {"edit": core, "version": details["cores_version"]}, b"as a TMA"),
        (
            "new_sample",
            {"table": "vessels", "count": 2.5, "side_um": None},
            b"fields must be a whole number; the side must be a number",
        ),
    ):
        status, message = post_json(address, name, who="a", slide="ihc", **body)
        assert status == 400 and expected_message in message


def test_concurrent_decisions_through_two_servers_store_one(output_directory, monkeypatch):
    with (
        run_viewer_in_thread(output_directory) as first,
        run_viewer_in_thread(output_directory) as second,
    ):
        (unit,) = get_json(first, "slide", slide="ihc")["units"]
        request = {"slide": "ihc", "version": unit["version"]}
        bob_request = request | {"who": "Bob", "word": "reject", "request_id": "0123456789ab"}
        save_batch = submission.save_corrections

        def save_after_other_server(store, corrections):
            monkeypatch.setattr(submission, "save_corrections", save_batch)
            assert post_json(second, "judge", **bob_request)[0] == 200
            save_batch(store, corrections)

        # Bob's decision is stored between the validation and the storage of Ann's.
        monkeypatch.setattr(submission, "save_corrections", save_after_other_server)
        status, message = post_json(first, "judge", who="Ann", word="accept", **request)
        assert status == 409 and b"Bob changed this at the same time" in message
        assert post_json(first, "judge", **bob_request) == (200, b'["0123456789ab"]')
    corrections = wsi.open_results(output_directory).corrections
    assert corrections[["who", "state"]].to_numpy().tolist() == [
        ["Bob", "applied"],
        ["Ann", "undone"],
    ]


def test_tile_matches_slide_pixels(address, he_slide):
    tile = np.asarray(
        Image.open(io.BytesIO(call_api(address, "tile", slide="he", z=0, x=1, y=1)[1]))
    )
    expected = np.asarray(Image.open(he_slide))[512:1024, 512:1024]
    assert np.abs(tile.astype(int) - expected).mean() < 6


def test_outline_and_map_tiles_align_with_stored_results(address, study_directory):
    results = wsi.open_results(study_directory)
    encoded = np.frombuffer(
        call_api(address, "outlines", slide="he", table="nuclei", z=0, x=1, y=1)[1], "<i4"
    )
    lengths, _, points = np.split(encoded[1:], [encoded[0], 2 * encoded[0]])
    rings = np.split(points.reshape(-1, 2) / 8 + 512, lengths.cumsum())
    centroids = np.array([ring[:-1].mean(0) for ring in rings[:-1]])
    stored = results["he"].table("nuclei").query("512 < x < 1024 and 512 < y < 1024")
    assert len(stored) <= len(centroids) < 1.3 * len(stored)
    assert max(np.hypot(*(centroids - xy).T).min() for xy in stored[["x", "y"]].to_numpy()) < 3

    query = {"slide": "ihc", "map": "mvd", "by": "mvd_per_mm2", "z": -3, "x": 0, "y": 0}
    rgba = np.asarray(Image.open(io.BytesIO(call_api(address, "map_tile", **query)[1])))
    density = results["ihc"].map("mvd")["mvd_per_mm2"]
    cell_colors = rgba[np.ix_(*((density[axis].to_numpy() / 4).astype(int) for axis in "yx"))]
    has_value = density.notnull().to_numpy()
    np.testing.assert_array_equal(cell_colors[..., 3] > 0, has_value)
    assert np.corrcoef(cell_colors[has_value, 1], density.to_numpy()[has_value])[0, 1] > 0.98


def test_stale_result_is_reported_with_the_remeasurement_error(working_directory, caplog):
    wsi.segment_nuclei(
        write_small_slide("a.tif", 0, 300), out := working_directory / "out", no_report=True
    )
    save_corrections(out, "a", Drawing(points=[(0, 0), (200, 0), (200, 200), (0, 200)]))
    with run_viewer_in_thread(out) as address:

        def remeasure_slides():
            assert post_json(address, "measure")[0] == 200
            wait_until(lambda: not get_json(address, "state")["is_measuring"])
            return get_json(address, "state")

        details = get_json(address, "slide", slide="a")
        assert {(u["is_stale"], u["review_reason"]) for u in details["units"]} == {(True, None)}
        assert [row["kind"] for row in details["corrections"]] == ["region"]

        shutil.move("a.tif", "moved")
        state = remeasure_slides()
        assert state["is_stale"] and "a.tif" in state["error"]

        shutil.move("moved", "a.tif")
        state = remeasure_slides()
        assert not state["is_stale"] and state["error"] is None
        assert not any(unit["is_stale"] for unit in get_json(address, "slide", slide="a")["units"])
    assert not [record for record in caplog.records if record.exc_info]


def test_port_in_use_and_invalid_path_raise_usage_errors(cli_runner, study_directory, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        run = cli_runner(
            "view", study_directory, "--port", listener.getsockname()[1], "--no-browser"
        )
    assert run.returncode == 2 and "--port 0 picks a free one" in run.stderr
    with pytest.raises(wsi.UsageError, match="holds no wsi results"):
        wsi.view(tmp_path)


def test_browser_receives_single_use_ticket_instead_of_token(he_slide, tmp_path):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/opened\n')
    browser.chmod(0o755)
    command, url_file = [*WSI_COMMAND, "view", he_slide, "--port", "0"], tmp_path / "opened"
    environment = os.environ | {"BROWSER": str(browser)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as run:
        try:
            token = run.stdout.readline().strip().partition("token=")[2]
            wait_until(lambda: url_file.exists() and url_file.read_text())
            link = url_file.read_text().strip()
            assert token not in link
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            assert token in opener.open(link).url
            assert token not in opener.open(link).url
        finally:
            run.terminate()
