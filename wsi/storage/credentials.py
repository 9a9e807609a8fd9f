"""Separation of a URL into its public part and its credentials.

The credentials are the user, the password and the whole query, since any query key may be a token.
They stay in a private table of the process, keyed by the public URL, and are put back only to make
a request. All other code holds the public URL, so it cannot store or log them.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

# A public URL ends in this fragment if its query selects the file, as in ``/get?id=1``.
QUERY_TAG_PREFIX = "#query-"
QUERY_TAG = re.compile(QUERY_TAG_PREFIX + "([0-9a-f]{16})")
# In these schemes the text before the @ is a container name, not a user.
_AZURE_SCHEME = r"(?:abfss?|az|wasbs?)://"
# The user information ends at the first @ that a valid host follows, so that it may contain an
# email address or an unescaped delimiter. A URL with no valid host matches the last alternative.
_URL = re.compile(
    r"(?P<scheme>(?:[^?@]*::(?=\w+://))?.*?://)"
    r"(?:(?:(?P<userinfo>.*?)@)??(?P<host>(?:\[[^]/@]*]|[^:/?#@]*)(?::\d+)?)(?=[/?#]|\Z))?"
    r"(?P<rest>.*)",
    re.DOTALL,
)
_HTTP_FRAGMENT = re.compile(rf"(?!{QUERY_TAG.pattern})#.*", re.DOTALL)
# In the key of an object store, any other ? is a glob wildcard.
_OBJECT_STORE_QUERY = re.compile(r"\?(?=[\w.-]+=)")
_URL_IN_TEXT = re.compile(
    rf"(?:(?P<container>{_AZURE_SCHEME}[^/\s@:]*@)|://(?:[^/?\n]*@|[^/\n]*:(?!\d+/)[^\n]*?@)?)"
    r"(?P<location>(?:(?!://)[^?\n])*)"
    # After a space, the query continues if another of its parameters follows.
    r"(?:\?(?=\S)\S*?(?:\s(?:(?!://)[^\n])*?&\S*?)*(?P<punctuation>[:,)'\"]*)(?!\S)"
    r"(?!(?:(?!://)[^\n])*&))?"
)


@dataclass(frozen=True)
class UrlParts:
    """The components of a URL, exactly as they were written."""

    scheme: str
    """Includes ``://``, and the preceding links of an fsspec chain."""
    host: str
    path: str
    userinfo: str = field(default="", repr=False)
    query: str = field(default="", repr=False)

    @classmethod
    def from_url(cls, url: str) -> Self:
        """Parse `url`, which must contain ``://``. Reserved characters need not be escaped."""
        match = _URL.fullmatch(url)
        assert match
        scheme, userinfo, host, rest = (group or "" for group in match.groups())
        if userinfo and ":" not in userinfo and re.fullmatch(_AZURE_SCHEME, scheme):
            userinfo, host = "", f"{userinfo}@{host}"
        if scheme.lower().endswith(("http://", "https://")):
            scheme = scheme if "::" in scheme else scheme.lower()
            path, _, query = _HTTP_FRAGMENT.sub("", rest).partition("?")
        else:
            path, query, *_ = *_OBJECT_STORE_QUERY.split(rest, maxsplit=1), ""
        return cls(scheme, host, path, userinfo, query)

    @property
    def base_url(self) -> str:
        """The URL without user information and query."""
        return self.scheme + self.host + self.path

    def to_url(self) -> str:
        """Return the complete URL, including its credentials."""
        userinfo = self.userinfo and f"{self.userinfo}@"
        return self.scheme + userinfo + self.host + self.path + (self.query and f"?{self.query}")


_parts_by_public_url: dict[str, UrlParts] = {}


class PublicUrl(str):
    """A URL without credentials, whose pickle registers them in the process that loads it."""

    __slots__ = ()

    def __reduce__(self) -> tuple[Callable[..., str], tuple[object, ...]]:
        key = _find_registered_prefix(self)
        assert key
        return _unpickle_url, (str(self), str(key), _parts_by_public_url[key])


def _unpickle_url(url: str, key: str, parts: UrlParts) -> PublicUrl:
    register_credentials(key, parts)
    return PublicUrl(url)


def register_credentials(public_url: str, parts: UrlParts) -> None:
    """Use the credentials in `parts` for `public_url` and all URLs below it.

    They replace earlier ones, so that a renewed signature also applies to slides that are open.
    """
    _parts_by_public_url[str(public_url)] = parts


def bind_credentials(url: str) -> str:
    """Return `url` as a `PublicUrl` if it has registered credentials, otherwise unchanged.

    String operations return a plain `str`. Call this on a derived URL that is pickled on its own.
    """
    return PublicUrl(url) if _find_registered_prefix(url) else url


def get_request_parts(url: str) -> UrlParts:
    """Return the components of the public URL `url`, with its registered credentials."""
    key = _find_registered_prefix(url)
    if key is None:
        return UrlParts.from_url(QUERY_TAG.sub("", url))
    parts, child_path = _parts_by_public_url[key], url[len(key) :]
    return replace(parts, path=parts.path.rstrip("/") + child_path) if child_path else parts


def _find_registered_prefix(url: str) -> str | None:
    """Return `url` or its nearest parent that has registered credentials."""
    while "://" in url:
        if url in _parts_by_public_url:
            return url
        url = url.rpartition("/")[0]
    return None


def redact_urls(text: str) -> str:
    """Remove the user information and the query from every URL in `text`.

    This is for text that did not come from `resolve_location`: a table cell, or the message of an
    exception that user code raised. In such text the end of a URL can only be estimated.
    """
    if _URL_IN_TEXT.search(text) is None:
        return text
    if re.match(r"\w+://[^?]*\?\S", text):
        # A text that starts with a URL may be that URL alone, with spaces in its query.
        text = UrlParts.from_url(text).base_url
    return _URL_IN_TEXT.sub(
        lambda url: (url["container"] or "://") + url["location"] + (url["punctuation"] or ""), text
    )


def _has_no_pickle_argument(record: logging.LogRecord) -> bool:
    return not any(isinstance(argument, bytes | bytearray) for argument in record.args or ())


# Dask logs the bytes of a pickle that it cannot load, and then raises the error.
logging.getLogger("distributed.protocol.pickle").addFilter(_has_no_pickle_argument)
