import io
import os
import subprocess
import sys
from functools import partial

import fsspec
import pandas as pd
import pytest
from aiobotocore.client import AioBaseClient

import wsi
from tests.helpers import (
    call_api,
    get_json,
    post_json,
    read_slide_table,
    request_all_layers,
    run_cli,
    run_viewer,
    save_corrections,
    write_small_slide,
)
from tests.servers import SignedUrlHandler, serve_directory
from wsi import storage
from wsi.imaging.boxes import Box
from wsi.io.cohort import find_slides
from wsi.io.edits import Drawing
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_vessel_phantom


@pytest.fixture(scope="module")
def small_he_slide(tmp_path_factory):
    return write_small_slide(tmp_path_factory.mktemp("slides") / "he.tif", side=600)


class CountingHandler(SignedUrlHandler):
    """Counts requests and bytes, and fails every `server.failure_interval`th request with 503."""

    def get_error_status(self):
        self.server.request_count += 1
        is_failing = self.server.request_count % self.server.failure_interval == 0
        return super().get_error_status() or (503 if is_failing else None)

    def copyfile(self, source, destination):
        super().copyfile(source, body := io.BytesIO())
        self.server.bytes_sent += body.tell()
        destination.write(body.getvalue())


@pytest.fixture
def http_server(ihc_slide):
    with serve_directory(ihc_slide.parent, CountingHandler) as server:
        server.request_count, server.bytes_sent, server.failure_interval = 0, 0, 10**9
        yield server


def test_region_read_bounds_request_count_and_bytes(http_server, ihc_slide):
    slide = wsi.open_slide(f"{http_server.url}/ihc.tif?sig=SECRET")
    http_server.request_count = http_server.bytes_sent = 0
    box = Box(512, 512, 1536, 1536)
    assert (slide.plane().read(box) == wsi.open_slide(ihc_slide).plane().read(box)).all()
    assert http_server.request_count == 4
    assert http_server.bytes_sent < 1.5 * ihc_slide.stat().st_size * 1024**2 / (3000 * 3600)


def test_transient_errors_are_retried_and_secrets_are_not_stored(
    http_server, study_directory, tmp_path, client, caplog
):
    http_server.failure_interval = 41
    urls = [f"{http_server.url}/ihc.tif?sig=SECRET", f"{http_server.url}/denied.tif?token=SECRET"]
    results = wsi.measure_mvd(urls, tmp_path, client=client)
    assert http_server.request_count > http_server.failure_interval
    assert list(results.failed) == ["denied"]
    assert "403" in results.failed["denied"]
    pd.testing.assert_frame_equal(
        read_slide_table(tmp_path, "ihc", "vessels"),
        read_slide_table(study_directory, "ihc", "vessels"),
    )
    assert not [
        path for path in tmp_path.rglob("*") if path.is_file() and b"SECRET" in path.read_bytes()
    ]
    assert "SECRET" not in caplog.text + repr(wsi.open_slide(urls[0]))


def test_s3_inputs_and_output_match_a_local_run(bucket, tmp_path, client):
    slide = tmp_path / "ihc.tif"
    canvas.save_slide(slide, generate_vessel_phantom(500, (1100, 1300)).rgb)
    local = wsi.measure_mvd(slide, tmp_path / "out", client=client, no_report=True)["ihc"]
    bucket.put_file(str(slide), "lab/scans/ihc.tif")
    bucket.pipe_file("lab/cohort.csv", b"image,patient\nscans/ihc.tif,P1\n")
    results = wsi.measure_mvd("s3://lab/cohort.csv", "s3://lab/out", tile=1024, client=client)
    assert len(local.table("vessels")) > 10
    assert results["ihc"].table("vessels")["x"].equals(local.table("vessels")["x"])
    assert results["ihc"].map("mvd").equals(local.map("mvd"))
    assert not bucket.find("lab/out/.wsi/parts")
    resumed = wsi.measure_mvd(
        ["s3://lab/scans", "s3://lab/scans/*.tif"], "s3://lab/out", client=client
    )
    assert [record.finished for record in resumed.records] == [results.records[0].finished]
    assert (
        wsi.export("s3://lab/out", "csv", client=client)[0]
        == "s3://lab/out/ihc/export/hotspots.csv"
    )
    copy = wsi.open_slide(
        wsi.convert("s3://lab/scans/ihc.tif", "s3://lab/ihc.ome.zarr", client=client)
    )
    assert copy.array()[:600, :600].equals(wsi.open_slide(slide).array()[:600, :600])


def test_viewer_and_corrections_work_on_s3(bucket, small_he_slide, shared_cluster, monkeypatch):
    bucket.put_file(str(small_he_slide), "lab/he.tif")
    initial_count = wsi.segment_nuclei("s3://lab/he.tif", "s3://lab/out").summary["n_nuclei"][0]
    monkeypatch.setenv("AWS_ENDPOINT_URL", fsspec.config.conf["s3"]["endpoint_url"])
    with run_viewer("s3://lab/out") as viewer_url:
        assert request_all_layers(viewer_url)["he"]["layers"]
        assert call_api(viewer_url, "tile", slide="he", z=0, x=1, y=1)[1].startswith(b"\xff\xd8")
        (unit,) = get_json(viewer_url, "slide", slide="he")["units"]
        request = {"who": "Ann", "slide": "he", "version": unit["version"], "word": "accept"}
        assert post_json(viewer_url, "judge", **request)[0] == 200
    assert b",accepted,Ann," in bucket.cat_file("lab/out/summary.csv")
    save_corrections("s3://lab/out", "he", Drawing(points=[(0, 0), (300, 0), (300, 600), (0, 600)]))
    assert 0 < wsi.review("s3://lab/out").summary["n_nuclei"][0] < 0.7 * initial_count


def test_local_run_uses_only_loopback_sockets(small_he_slide, tmp_path):
    """Check with an audit hook, which rejects any other address before it is used."""
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "def check_address(event, args):\n"
        "    if event in ('socket.bind', 'socket.connect') and isinstance(args[1], tuple):\n"
        f"        open({str(tmp_path / 'hosts')!r}, 'a').write(repr(args[1][0]) + '\\n')\n"
        "        if args[1][0] != '127.0.0.1':\n"
        "            raise OSError('not loopback')\n"
        "sys.addaudithook(check_address)\n"
    )
    script = (
        f"import wsi; wsi.segment_nuclei({str(small_he_slide)!r}, 'a'); "
        f"wsi.map_tiles(lambda t: 1, {str(small_he_slide)!r}, 'a', workers=1)"
    )
    subprocess.run(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        check=True,
        timeout=200,
    )
    assert set((tmp_path / "hosts").read_text().split()) == {"'127.0.0.1'"}


def test_storage_options_propagate_to_workers_and_are_not_stored(
    bucket, small_he_slide, tmp_path, client
):
    bucket.put_file(str(small_he_slide), "lab/he.tif")
    options = {
        "endpoint_url": fsspec.config.conf["s3"]["endpoint_url"],
        "secret": "SECRET",
        "key": "k",
    }
    # Without the options, requests go to a bucket that does not exist.
    fsspec.config.conf["s3"] = {"endpoint_url": f"{options['endpoint_url']}/nowhere"}
    assert wsi.segment_nuclei("s3://lab/he.tif", tmp_path / "no-options", client=client).failed
    results = wsi.map_tiles(
        lambda tile: tile.tissue,
        "s3://lab/he.tif",
        "s3://lab/out",
        size=512,
        name="m",
        storage_options=options,
        client=client,
    )
    assert results["he"].map("m")["m"].any()
    assert results["he"].slide.array()[300, 300].sum() > 0
    assert not [name for name in bucket.find("lab/out") if b"SECRET" in bucket.cat_file(name)]

    slide = wsi.open_slide("s3://lab/he.tif", storage_options=options)
    assert not wsi.segment_nuclei(slide, tmp_path / "opened", client=client, no_report=True).failed
    (tmp_path / "job.toml").write_text(
        'command = "nuclei"\ninputs = "s3://lab/he.tif"\nout = "job"\n'
        f'[storage_options."s3://lab"]\nendpoint_url = "{options["endpoint_url"]}"\n'
    )
    assert not wsi.run(tmp_path / "job.toml", client=client).failed
    flags = [f"--storage-option={key}={value}" for key, value in options.items()]
    environment = os.environ | {"AWS_ENDPOINT_URL": fsspec.config.conf["s3"]["endpoint_url"]}
    assert run_cli("status", "s3://lab/out", *flags, env=environment).stdout.startswith("1 done")


def test_s3_key_that_is_also_a_prefix_is_read(bucket, small_he_slide, client):
    bucket.put_file(str(small_he_slide), "lab/scans/he.tif")
    bucket.pipe_file("lab/scans/he.tif/notes.txt", b"user content")
    bucket.pipe_file("lab/scans", b"")
    for location in "s3://lab/scans/he.tif", "s3://lab/scans":
        results = wsi.segment_nuclei(location, "s3://lab/out", client=client, no_report=True)
        assert results.summary["status"].tolist() == ["done"]


def test_urls_with_different_queries_are_different_slides():
    queries = ["key=a", "key=b", "a.svs", "b.svs", "token=a", "token=b", "sp=1", "design=2"]
    assert len(find_slides([f"http://127.0.0.1:1/get?{query}" for query in queries])) == 8
    signed = "https://example.org/a.svs?sv=2024&se={0}&sp=r&sig={0}"
    assert storage.compute_url_digest(signed.format(1)) == storage.compute_url_digest(
        signed.format(2)
    )


def test_azure_container_name_is_not_redacted():
    url = "abfs://{}@lab.dfs.core.windows.net/a.svs"
    assert storage.redact_urls(url.format("scans") + "?sig=x") == url.format("scans")
    assert storage.compute_url_digest(url.format("one")) != storage.compute_url_digest(
        url.format("two")
    )


def test_client_error_is_not_retried(monkeypatch):
    error_type = type(
        "HttpResponseError",
        (Exception,),
        {"__module__": "azure.core.exceptions", "status_code": 403},
    )
    calls = []

    def raise_forbidden(*_):
        calls.append(1)
        raise error_type

    monkeypatch.setenv("WSI_RETRY_SECONDS", "1")
    with pytest.raises(error_type):
        storage.call_with_retries("memory://a", raise_forbidden)
    assert len(calls) == 1


def test_rerun_and_status_make_no_request_per_slide(bucket, tmp_path, client, monkeypatch):
    for seed in range(4):
        path = write_small_slide(tmp_path / "slide.tif", seed, side=128)
        bucket.put_file(str(path), f"lab/scans/slide{seed}.tif")
    run = partial(wsi.segment_nuclei, "s3://lab/scans", "s3://lab/out", client=client)
    finished_times = [record.finished for record in run().records]
    requests, make_request = [], AioBaseClient._make_api_call

    def record_request(self, operation, parameters):
        requests.append(str(parameters))
        return make_request(self, operation, parameters)

    monkeypatch.setattr(AioBaseClient, "_make_api_call", record_request)
    assert [record.finished for record in run().records] == finished_times
    assert wsi.status("s3://lab/out").counts["done"] == 4
    assert requests
    assert not [request for request in requests if "slide3" in request]
    bucket.rm_file("lab/out/slide1/nuclei.zarr/x/0")
    bucket.copy("lab/scans/slide0.tif", "lab/scans/slide2.tif")
    is_reused = [r.finished == time for r, time in zip(run().records, finished_times, strict=True)]
    assert is_reused == [True, False, False, True]


def test_empty_directory_in_a_bucket_is_not_preserved_as_a_user_file(
    bucket, small_he_slide, client
):
    bucket.call_s3("put_object", Bucket="lab", Key="out/he/nuclei.zarr/", Body=b"")
    results = wsi.segment_nuclei(small_he_slide, "s3://lab/out", no_report=True, client=client)
    assert results["he"].files["nuclei.zarr"] == "nuclei.zarr"
