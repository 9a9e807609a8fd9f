"""Digests that identify files, by their content or by the store's metadata."""

import hashlib
from collections.abc import Iterable
from typing import Any

from wsi import storage
from wsi.types import Json

_REQUEST_BYTES, _READ_BYTES = 16 * 2**20, 2**20
_BOUNDARY_BYTES = 2**16


def compute_content_digest(url: str) -> str:
    """Return the digest of every byte of the file at `url`, in constant memory."""

    def hash_file(file_system: Any, path: str) -> str:
        # fsspec takes longer to open a small local file than to hash it.
        with (
            open(path, "rb", buffering=0)
            if storage.is_local(url)
            else file_system.open(path, block_size=_REQUEST_BYTES)
        ) as file:
            hasher = hashlib.sha256()
            while block := file.read(_READ_BYTES):
                hasher.update(block)
        return hasher.hexdigest()[:16]

    return storage.call_with_retries(url, hash_file)


def compute_metadata_digest(entries: Iterable[Json]) -> str:
    """Return the digest of the size and the modification time or ETag of fsspec `entries`."""
    return storage.compute_digest(" ".join(map(storage.get_file_version, entries)))


def compute_boundary_digest(url: str) -> str:
    """Return the digest of the size and the first and last 64 kB of `url`.

    Grade models store it to recognize their training images, so the formula cannot change.
    """
    entry = storage.get_file_info(url)
    if entry["type"] == "directory":
        sizes = [(name, child["size"]) for name, child in storage.list_directory(url).items()]
        return storage.compute_digest(repr([storage.get_file_name(url), *sizes]))
    size = entry["size"]
    length = min(_BOUNDARY_BYTES, size)
    head, tail = storage.read_ranges(url, [0, size - length], [length, size])
    return storage.compute_digest(head + tail + str(size).encode())


def has_validator(entry: Json) -> bool:
    """Return whether the store reports a modification time or an ETag in `entry`."""
    return not storage.get_file_version(entry).endswith(":")


def get_prefix(digest: str | None) -> str | None:
    """Return the first part of a compound `digest` of the form ``PREFIX-SUFFIX``."""
    return digest and digest.partition("-")[0]
