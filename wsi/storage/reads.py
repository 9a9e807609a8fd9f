"""Listing and reading files."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from wsi.storage.access import call_with_retries, map_concurrently
from wsi.storage.credentials import get_request_parts
from wsi.storage.urls import is_http, is_local, resolve_location
from wsi.types import Json

_MIN_LISTED_FILES = 4
_VERSION_FIELDS = (
    "ETag",
    "etag",
    "generation",
    "mtime",
    "LastModified",
    "Last-Modified",
    "last_modified",
    "created",
)


def get_file_info(url: str) -> Json:
    """Return the fsspec metadata of `url`, which includes ``size`` and ``type``."""
    entry = call_with_retries(url, lambda file_system, path: dict(file_system.info(path)))
    # In object stores, some programs mark a directory with an empty object of the same name.
    may_be_marker = not is_local(url) and not is_http(url) and entry.get("size") == 0
    return entry | {"type": "directory"} if may_be_marker and list_directory(url) else entry


def path_exists(url: str) -> bool:
    """Return whether a file or directory exists at `url`. Access errors are raised."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return bool(get_file_info(url))
    return False


def list_directory(url: str) -> dict[str, Json]:
    """Return the metadata of each entry of the directory `url` by name; empty if it is missing."""

    def list_children(file_system: Any, path: str) -> list[Json]:
        parent, _, name = path.rpartition("/")
        if parent and _is_s3(url):
            # For a missing directory, `ls` lists the parent, which may have an entry per slide.
            options = {"maxdepth": 1, "withdirs": True, "detail": True, "prefix": f"{name}/"}
            entries = file_system.find(parent, **options).values()
        else:
            entries = file_system.ls(path, detail=True)
        return [entry for entry in entries if entry["name"].rstrip("/") != path]

    with suppress(FileNotFoundError):
        entries = call_with_retries(url, list_children)
        # If a key is also a prefix of other keys, the object sorts last and replaces the prefix.
        entries.sort(key=lambda entry: (entry["name"].rstrip("/"), bool(entry["size"])))
        return {entry["name"].rstrip("/").rpartition("/")[2]: entry for entry in entries}
    return {}


def list_names(url: str) -> set[str]:
    """Return the names in the directory `url`, which is faster than `list_directory` on a disk."""
    with suppress(FileNotFoundError):
        return set(os.listdir(url) if is_local(url) else list_directory(url))
    return set()


def list_file_versions(url: str) -> dict[str, str]:
    """Return a token that changes with each write, for each entry of the directory `url`."""
    if not is_local(url):
        # An ETag alone recurs when earlier content is written again.
        return {
            name: f"{get_file_version(entry)}:{entry.get('LastModified')}"
            for name, entry in list_directory(url).items()
        }
    # fsspec is several times slower, and omits the precision that separates two quick writes.
    versions = {}
    with suppress(FileNotFoundError), os.scandir(url) as entries:
        for entry in entries:
            try:
                status = entry.stat()
            except FileNotFoundError:
                continue
            versions[entry.name] = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ino}"
    return versions


def list_files_recursively(url: str) -> dict[str, Json]:
    """Return the metadata of every file below the directory `url`, by relative path."""

    def find_files(file_system: Any, path: str) -> dict[str, Json]:
        entries = file_system.find(path, detail=True)
        children = {name[len(path) + 1 :]: entries[name] for name in sorted(entries)}
        return {name: entry for name, entry in children.items() if name and entry["type"] == "file"}

    return call_with_retries(url, find_files)


def expand_glob(url: str) -> dict[str, str]:
    """Return the type, "file" or "directory", of each match of the pattern `url`, by URL."""

    def find_matches(file_system: Any, path: str) -> dict[str, str]:
        types = {match: info["type"] for match, info in file_system.glob(path, detail=True).items()}
        if is_local(url):
            return types
        if (parts := get_request_parts(url)).path != path or not parts.host:
            return {file_system.unstrip_protocol(match): types[match] for match in types}
        # The paths of SFTP and similar file systems omit the host and the credentials.
        host_url = resolve_location(replace(parts, path="", query="").to_url())
        return {host_url + match: types[match] for match in types}

    return call_with_retries(url, find_matches)


def find_file_infos(urls: Collection[str]) -> dict[str, Json]:
    """Return the metadata of those `urls` that are accessible.

    Files that share a directory in an object store cost one request per 1,000, not one each.
    """
    urls_by_directory = defaultdict(list)
    for url in urls:
        is_listable = not is_local(url) and not is_http(url)
        urls_by_directory[url.rpartition("/")[0] if is_listable else url].append(url)

    def find_group(directory: str) -> dict[str, Json]:
        group = urls_by_directory[directory]
        with suppress(Exception):
            if len(group) < _MIN_LISTED_FILES:
                return {url: get_file_info(url) for url in group}
            entries = {f"{directory}/{n}": entry for n, entry in list_directory(directory).items()}
            return {url: entries[url] for url in group if url in entries}
        return {}

    groups = map_concurrently(find_group, urls_by_directory)
    return {url: entry for group in groups for url, entry in group.items()}


def get_file_version(entry: Json) -> str:
    """Return the size and the ETag or modification time in the fsspec `entry`, as text."""
    stamp = next((entry[field] for field in _VERSION_FIELDS if entry.get(field)), "")
    return f"{entry.get('size')}:{stamp}"


def read_file(url: str, max_bytes: int | None = None) -> bytes:
    """Return the content of `url`. Raise OSError before reading if it exceeds `max_bytes`."""
    if max_bytes and (get_file_info(url)["size"] or 0) > max_bytes:
        raise OSError(f"larger than the limit of {max_bytes // 2**20} MB")
    if is_local(url):
        # fsspec takes longer than the read of a small file.
        with open(url, "rb", buffering=0) as file:
            return file.readall()
    # s3fs otherwise requests the size first, to decide on a parallel download.
    options = {"max_concurrency": 1} if _is_s3(url) else {}
    return call_with_retries(url, lambda system, path: bytes(system.cat_file(path, **options)))


def _is_s3(url: str) -> bool:
    return url.startswith("s3://")


def read_ranges(url: str, starts: Sequence[int], stops: Sequence[int]) -> list[bytes]:
    """Return the byte ranges of `url` from `starts` to `stops` (exclusive), read concurrently."""

    def fetch_ranges(file_system: Any, path: str) -> list[bytes]:
        chunks = file_system.cat_ranges(
            [path] * len(starts), list(starts), list(stops), on_error="raise"
        )
        for chunk in chunks:
            if isinstance(chunk, BaseException):
                raise chunk
        return list(chunks)

    return call_with_retries(url, fetch_ranges)
