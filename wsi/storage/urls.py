"""Normalization of paths and URLs, and the names and digests that derive from them."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qsl, unquote

from wsi.errors import UsageError
from wsi.storage import credentials
from wsi.storage.credentials import QUERY_TAG, QUERY_TAG_PREFIX, UrlParts
from wsi.types import Location

_SIGNING_KEY = re.compile(r"x-amz-.*|x-goog-.*|signature|expires|awsaccesskeyid|key-pair-id", re.I)
_AZURE_SIGNING_KEY = re.compile(r"sig|s[eprstv]|spr|srt|sip|sk.{1,3}")
# In ``ann:123/x@example.org/a.svs``, ``ann:123`` is a host and port, or starts the credentials.
_POSSIBLE_USERINFO = re.compile(r"(?!(localhost|\d+(\.\d+){3}):)[^:\[]*:\d+")
_HOST_IN_PATH = re.compile(r"@[^/]+/")


def resolve_location(location: Location, base_file: str | None = None) -> str:
    """Return `location` as an absolute path, or as a public URL.

    Every location from the user must pass through this function, which moves the credentials of a
    URL to `wsi.storage.credentials`. A resolved location resolves to itself.

    A relative `location` is relative to the directory of the resolved location `base_file`, and
    inherits its user and password but not its query.
    """
    text = os.fspath(location).removeprefix("file://")
    if not is_local(text):
        return _to_public_url(UrlParts.from_url(text))
    if re.match("https?:/", text):
        raise UsageError("the URL has one slash after its scheme; pass a str, not a Path")
    text = os.path.expanduser(text)
    if not base_file or os.path.isabs(text):
        return Path(os.path.abspath(text)).as_posix()
    relative_path = text.removeprefix("./")
    if is_local(base_file):
        return resolve_location(f"{base_file.rpartition('/')[0]}/{relative_path}")
    base = credentials.get_request_parts(base_file)
    url = f"{base.scheme}{base.host}{base.path.rpartition('/')[0]}/{relative_path}"
    return _to_public_url(replace(UrlParts.from_url(url), userinfo=base.userinfo))


def _to_public_url(parts: UrlParts) -> str:
    """Register the credentials in `parts`, and return a URL that identifies the same file."""
    public_url = parts.base_url.rstrip("/")
    if _POSSIBLE_USERINFO.fullmatch(parts.host) and _HOST_IN_PATH.search(parts.path):
        raise UsageError(
            "a URL of the form NAME:DIGITS/...@.../ is ambiguous, so it is not shown; "
            "write a / in its password as %2F, or an @ in its path as %40"
        )
    if not parts.query:
        parts = replace(parts, path=parts.path.rstrip("/"))
    elif (url_digest := _compute_parts_digest(parts)) != compute_url_digest(public_url):
        public_url += QUERY_TAG_PREFIX + url_digest
    if parts.userinfo or parts.query:
        credentials.register_credentials(public_url, parts)
    return credentials.bind_credentials(public_url)


def is_local(url: str) -> bool:
    """Return whether `url` is a path in the local file system."""
    return "://" not in url


def is_http(url: str) -> bool:
    """Return whether `url` has the scheme http or https."""
    return url.startswith(("http://", "https://"))


def get_file_name(url: str) -> str:
    """Return the last path component of `url`, percent-decoded if it is an HTTP URL."""
    if is_local(url):
        return url.rpartition("/")[2]
    parts = UrlParts.from_url(QUERY_TAG.sub("", url))
    return (unquote(parts.path) if is_http(url) else parts.base_url).rpartition("/")[2]


def compute_url_digest(url: str) -> str:
    """Return a digest that identifies the file at `url`, independent of passwords and signatures.

    Result directories store this digest. A URL and its public URL have the same one.
    """
    if is_local(url):
        return compute_digest(repr((url, [])))
    if (tag := QUERY_TAG.search(url)) and tag.end() == len(url):
        return tag[1]
    return _compute_parts_digest(UrlParts.from_url(url))


def _compute_parts_digest(parts: UrlParts) -> str:
    query = parse_qsl(parts.query, keep_blank_values=True)
    signing_key = _AZURE_SIGNING_KEY if {"sig", "sv"} <= dict(query).keys() else _SIGNING_KEY
    selecting_pairs = [(key, value) for key, value in query if not signing_key.fullmatch(key)]
    return compute_digest(repr((parts.base_url, selecting_pairs)))


def compute_digest(content: bytes | str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of `content`."""
    data = content.encode(errors="surrogateescape") if isinstance(content, str) else content
    return hashlib.sha256(data).hexdigest()[:16]
