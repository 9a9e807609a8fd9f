"""Credentials in URLs reach the server unchanged, and appear in no file, log or exception."""

import base64
import logging
import pickle
import random
import subprocess
import sys
import traceback
from pathlib import Path
from urllib.parse import quote, unquote

import aiohttp
import fsspec
import pytest
from distributed.protocol import pickle as dask_pickle
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from numpy.testing import assert_array_equal

import wsi
from tests.helpers import run_cli, write_small_slide
from tests.servers import FileHandler, serve_directory
from wsi import storage
from wsi.io.cohort import find_slides
from wsi.storage import credentials

SPECIAL_CHARACTERS = " '\"@:;,()[]{}<>|\\^`*+=&$!~é病"


class AuthenticatingHandler(FileHandler):
    """Requires the credentials that `server.credentials` has for the file."""

    def send_response(self, status, *arguments):
        super().send_response(status, *arguments)
        if status >= 302:
            self.send_header("Location", "/redirect.tif?sig=SECRET")

    def get_error_status(self):
        path, _, query = self.path.partition("?")
        userinfo = base64.b64decode(self.headers.get("Authorization", "")[6:]).decode()
        self.server.requests.append((userinfo, path, query))
        if status := {"/redirect.tif": 302, "/unavailable.tif": 503}.get(path):
            return status
        if (userinfo, query) != self.server.credentials.get(unquote(path.split("/")[1])):
            return 403
        return None if Path(self.translate_path(path)).is_file() else 404


@pytest.fixture
def server(tmp_path):
    (directory := tmp_path / "served").mkdir()
    with serve_directory(directory, AuthenticatingHandler) as server:
        server.credentials, server.requests = {}, []
        yield server


def authorize_url(server, name, userinfo="", query=""):
    """Make `server` require these credentials for `name`, and return the complete URL."""
    server.credentials[name] = userinfo, query.replace(" ", "%20")
    return f"http://{userinfo and f'{userinfo}@'}{server.host}/{name}{query and f'?{query}'}"


def generate_text(generator, marker, alphabet):
    """Return `marker` twice, with random characters of `alphabet` before, between and after."""
    return marker.join(
        "".join(generator.choices(alphabet, k=generator.randrange(4))) for _ in "abc"
    )


def format_exception_chain(error):
    """Return the traceback of `error` and the repr of every exception that it links to."""
    if error is None:
        return ""
    linked = format_exception_chain(error.__cause__ or error.__context__)
    return "".join(traceback.format_exception_only(error)) + repr(error) + linked


def find_files_with_secret(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file())
    return [path for path in files if b"SECRET" in path.read_bytes() + bytes(path)]


@pytest.mark.parametrize("seed", range(5))
def test_random_credentials_reach_only_the_server(server, seed, caplog):
    caplog.set_level(logging.DEBUG)
    generator = random.Random(seed)
    for index in range(40):
        name = f"{index}{generate_text(generator, 'slide', SPECIAL_CHARACTERS)}.tif"
        user = generate_text(generator, "SECRET", SPECIAL_CHARACTERS.replace(":", ""))
        # After an @, a delimiter ends a valid host name, so a password has one kind or the other.
        alphabet = generator.choice([SPECIAL_CHARACTERS, " '\":/?#"])
        password = "x" + generate_text(generator, "SECRET", alphabet)
        userinfo = generator.choice(["", f"{user}:{password}"])
        key = generator.choice(["X-Amz-Signature", "sv=1&sig", "token"])
        value = generate_text(generator, "SECRET", [*SPECIAL_CHARACTERS, "/", "?", "%2f", "%7E"])
        query = generator.choice(["", f"{key}={value}"])
        url = authorize_url(server, name, userinfo, query)
        escaped_query = "".join(c if "!" <= c <= "~" else quote(c) for c in query)
        server.credentials[name] = userinfo, escaped_query
        (server.directory / name).write_bytes(b"content")

        public_url = storage.resolve_location(url)
        assert storage.resolve_location(str(public_url)) == public_url
        assert storage.compute_url_digest(public_url) == storage.compute_url_digest(url)
        assert storage.get_file_name(public_url) == name
        assert storage.read_file(public_url) == b"content"
        server.credentials.clear()
        with pytest.raises(FileNotFoundError) as failure:
            storage.get_file_info(public_url)
        assert "403" in storage.describe_error(failure.value)
        assert "SECRET" not in public_url + format_exception_chain(failure.value)
        assert "SECRET" not in storage.redact_urls(url), url
    assert "SECRET" not in caplog.text


def test_cohort_run_on_worker_processes_stores_and_prints_no_secret(server, tmp_path):
    for index, name in enumerate(["case 1.tif", "b.tif", "c.tif"]):
        write_small_slide(server.directory / name, side=300 + 20 * index)
    (server.directory / "roi.geojson").write_text(
        '{"type": "Polygon", "coordinates": [[[0, 0], [200, 0], [200, 200], [0, 0]]]}'
    )
    roi = authorize_url(server, "roi.geojson", query="token=SECRET 1")
    (server.directory / "cohort.csv").write_text(
        "image,roi,link\n"
        f"{authorize_url(server, 'case 1.tif', query='sv=1&sig=SECRET/')},{roi},{roi}\n"
        f"{authorize_url(server, 'b.tif', query="name=UTF-8''b&X-Amz-Signature=SECRET%2f")},,\n"
        "c.tif,,\n"
        f"http://ann@lab.example:SECRET@{server.host}/denied.tif?token=SECRET,,\n"
    )
    authorize_url(server, "c.tif", "ann@lab.example:SECRET")
    manifest = authorize_url(server, "cohort.csv", "ann@lab.example:SECRET", "token=SECRET")
    script = (
        "import logging, sys, wsi\n"
        "logging.basicConfig(level=logging.DEBUG)\n"
        "results = wsi.map_tiles(lambda tile: 1, sys.argv[1], 'out', name='one', workers=1)\n"
        "print(results, results.failed, results.summary['status'].tolist())\n"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, manifest],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.stdout.count("'done'") == 3, process.stdout + process.stderr[-2000:]
    assert "403" in process.stdout
    dry_run = run_cli("nuclei", manifest, "-o", tmp_path / "out", "--dry-run")
    assert "denied" in dry_run.stdout
    assert "SECRET" not in process.stdout + process.stderr + dry_run.stdout + dry_run.stderr
    assert not find_files_with_secret(tmp_path / "out")


@pytest.mark.parametrize("name", ["a.tif", "a.ome.zarr"])
def test_pickled_slide_and_array_carry_only_their_own_credentials(
    server, name, monkeypatch, client
):
    path = write_small_slide(server.directory / "a.tif", side=300)
    if name != path.name:
        wsi.convert(path, server.directory / name, client=client)
    storage.resolve_location(f"http://{server.host}/other.tif?token=UNRELATED")
    slide = wsi.open_slide(authorize_url(server, name, "ann:SECRET", "token=SECRET"))
    assert "SECRET" not in repr([slide.url, slide, slide.zarr(), dict(slide.array().data.dask)])
    for source, read_pixels in (slide, lambda s: s.plane().read()), (slide.array(), lambda a: a):
        payload = dask_pickle.dumps(source)
        assert b"UNRELATED" not in payload
        monkeypatch.setattr(credentials, "_parts_by_public_url", {})
        assert_array_equal(read_pixels(pickle.loads(payload)), wsi.open_slide(path).plane().read())


def test_renewed_signature_applies_to_an_open_slide(server):
    write_small_slide(server.directory / "a.tif", side=300)
    slide = wsi.open_slide(authorize_url(server, "a.tif", query="Signature=old"))
    wsi.open_slide(authorize_url(server, "a.tif", query="Signature=new"))
    assert slide.plane().read().shape == (300, 300, 3)


@pytest.mark.parametrize("name", ["unavailable.tif", "redirect.tif", "missing.tif"])
def test_http_errors_and_retry_warnings_contain_no_secret(server, name, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("WSI_RETRY_SECONDS", "0")
    url = authorize_url(server, name, "ann:SECRET", "sig=SECRET")
    options = {f"http://{server.host}": {"retries": 1, "retry_wait": 0}}
    with pytest.raises(wsi.SlideError) as failure:
        wsi.open_slide(url, storage_options=options)
    assert server.requests[0] == ("ann:SECRET", f"/{name}", "sig=SECRET")
    text = caplog.text + format_exception_chain(failure.value)
    assert "SECRET" not in text
    assert base64.b64encode(b"ann:SECRET").decode() not in text


def test_connection_timeout_contains_no_secret(server, monkeypatch):
    async def raise_timeout(*_, **__):
        raise TimeoutError

    monkeypatch.setattr(aiohttp.BaseConnector, "connect", raise_timeout)
    monkeypatch.setenv("WSI_RETRY_SECONDS", "0")
    with pytest.raises(TimeoutError) as failure:
        storage.read_file(storage.resolve_location(f"http://{server.host}/a.tif?sig=SECRET"))
    text = format_exception_chain(failure.value)
    assert "Connection timeout" in text
    assert "SECRET" not in text


def test_dask_does_not_log_a_pickle_that_fails_to_load(caplog):
    caplog.set_level(logging.DEBUG, "distributed.protocol.pickle")
    logging.getLogger("distributed.protocol.pickle").addHandler(caplog.handler)
    payload = pickle.dumps(storage.resolve_location("https://example.org/pickled.tif?sig=SECRET"))
    with pytest.raises((pickle.UnpicklingError, EOFError)):
        dask_pickle.loads(payload[:-1])
    logging.getLogger("distributed.protocol.pickle").removeHandler(caplog.handler)
    assert "SECRET" not in caplog.text


def test_job_file_variables_may_hold_parts_of_a_url(server, tmp_path, monkeypatch, client):
    write_small_slide(server.directory / "a.tif", side=300)
    authorize_url(server, "a.tif", "ann:SECRET", "token=SECRET")
    monkeypatch.setenv("SERVER", f"http://ann:SECRET@{server.host}")
    monkeypatch.setenv("QUERY", "token=SECRET")
    job_file = tmp_path / "job.toml"
    job_file.write_text('command = "nuclei"\ninputs = "${SERVER}/a.tif?${QUERY}"\nout = "out"\n')
    assert wsi.run(job_file, client=client).summary["status"].tolist() == ["done"]
    assert not find_files_with_secret(tmp_path / "out")


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://example.org/a%20b.svs?X-Amz-Expires=60&X-Amz-Signature=a%2F", "af7c81ca7f89262b"),
        ("https://example.org/a.svs?sv=2024&se=1&sp=r&sig=abc", "6b64b6d097bf955d"),
        ("https://ann:password@example.org/get?id=1&Signature=abc", "4b735adbfc187fd6"),
        ("https://example.org/get/?Signature=abc", "2ae26cc0c1b39c43"),
        ("https://example.org/a.svs?token=abc", "243c861def8f9f4a"),
        ("abfs://scans@lab.example/a.svs", "707d20309303be8e"),
        ("s3://lab/a.svs", "f94d4c3ebb29c96e"),
        ("/scans/a.svs", "1c486a7cd6f98075"),
    ],
)
def test_address_equals_the_digest_that_version_0_2_stored(url, expected):
    assert storage.compute_url_digest(storage.resolve_location(url)) == expected


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("sftp://ann@lab.example:SEC/RET@example.org:22/a.svs", "sftp://example.org:22/a.svs"),
        ("HTTPS://ann:SECRET@[::1]:8080/a@2x.svs#SECRET", "https://[::1]:8080/a@2x.svs"),
        ("abfs://scans@lab.example/a.svs?sv=1&sig=SECRET", "abfs://scans@lab.example/a.svs"),
        ("zip://a.svs::https://a:SECRET@example.org/z", "zip://a.svs::https://example.org/z"),
        ("s3://lab/ann@lab/year=202?/#1.svs", "s3://lab/ann@lab/year=202?/#1.svs"),
    ],
)
def test_resolve_returns_the_public_url_for_any_scheme(url, expected):
    assert storage.resolve_location(url) == expected


@pytest.mark.parametrize("user", ["ann", "ann.lee", "ann@lab.example"])
def test_password_that_starts_like_a_port_is_rejected_without_being_quoted(user):
    with pytest.raises(wsi.UsageError, match="%2F") as failure:
        storage.resolve_location(f"https://{user}:123/SECRET@example.org/a.svs")
    assert "SECRET" not in str(failure.value)
    url = storage.resolve_location(f"https://{user}:123%2FSECRET@example.org/a.svs")
    assert url == "https://example.org/a.svs"


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org:8443/a@2x.svs",
        "https://example.org/ann@lab.example/a.svs",
        "http://localhost:8000/ann@lab.example/a.svs",
        "http://127.0.0.1:8000/ann@lab.example/a.svs",
    ],
)
def test_unambiguous_at_sign_stays_in_the_path(url):
    assert storage.resolve_location(url) == url


def test_other_file_systems_receive_the_password(monkeypatch):
    monkeypatch.setattr("fsspec.url_to_fs", lambda url, **_: (None, url))
    directory = storage.resolve_location("sftp://ann:SECRET@example.org/scans")
    child_url = storage.bind_credentials(f"{directory}/a.svs")
    payload = pickle.dumps(child_url)
    monkeypatch.setattr(credentials, "_parts_by_public_url", {})
    assert (
        storage.get_file_system(pickle.loads(payload))[1]
        == "sftp://ann:SECRET@example.org/scans/a.svs"
    )


class HostFileSystem(LocalFileSystem):
    """Serves local files as SFTP would: the host and the password are not part of the path."""

    protocol = "host"
    _get_kwargs_from_urls = staticmethod(FTPFileSystem._get_kwargs_from_urls)
    _strip_protocol = FTPFileSystem._strip_protocol

    def __init__(self, host=None, password=None, **_):
        if (host, password) != ("example.org", "SECRET"):
            raise PermissionError("wrong host or password")
        super().__init__()


def test_matches_of_a_glob_keep_its_host_and_password(tmp_path, monkeypatch):
    monkeypatch.setattr(credentials, "_parts_by_public_url", {})
    fsspec.register_implementation("host", HostFileSystem, clobber=True)
    path = write_small_slide(tmp_path / "case/a.tif")
    (entry,) = find_slides(f"host://ann:SECRET@example.org{tmp_path}/*/*.tif")
    assert entry.url == f"host://example.org{path}"
    assert storage.read_file(entry.url) == path.read_bytes()


@pytest.mark.parametrize("scheme", ["", "memory://"])
def test_glob_without_a_host_lists_its_slides(tmp_path, scheme):
    storage.write_file(url := f"{scheme}{tmp_path}/case/a.tif", b"")
    assert [entry.url for entry in find_slides(f"{scheme}{tmp_path}/**/*.tif")] == [url]


def test_url_in_a_path_object_is_rejected_without_being_quoted():
    with pytest.raises(wsi.UsageError, match="not a Path") as failure:
        find_slides(Path("https://example.org/a.svs?sig=SECRET"))
    assert "SECRET" not in str(failure.value)


@pytest.mark.parametrize(
    "url",
    [
        "https://example.org/case 1.svs?sig=SECRET",
        "https://example.org/case 1.svs?name=UTF-8''a b.svs&sig=SECRET",
        "https://ann@lab.example:SECRET@example.org/case 1.svs",
        "https://ann:SECRET/SECRET?@example.org/case 1.svs",
    ],
)
def test_redact_removes_credentials_from_free_text(url):
    message = "cannot open '{}': is it there?"
    assert storage.redact_urls(message.format(url)) == message.format(
        "https://example.org/case 1.svs"
    )
