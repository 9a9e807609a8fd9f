"""An fsspec HTTP file system that takes public URLs and adds their credentials to each request.

fsspec logs only the paths that it is given. aiohttp puts the request's URL and headers into its
responses and exceptions, so they are removed there.
"""

import string
from typing import Any
from urllib.parse import quote, unquote_to_bytes

import aiohttp
from fsspec.implementations.http import HTTPFileSystem
from fsspec.utils import response_is_requested_range
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from wsi.errors import SlideError
from wsi.storage.credentials import get_request_parts


class CredentialHttpFileSystem(HTTPFileSystem):  # type: ignore[misc]
    """Accepts the options of `HTTPFileSystem`."""

    def __init__(self, client_kwargs: dict[str, Any] | None = None, **options: Any) -> None:
        client_options = {**(client_kwargs or {}), "response_class": _RedactedResponse}
        client_options["middlewares"] = (*client_options.get("middlewares", ()), _redact_timeout)
        # `call_with_retries` has the only retry policy.
        super().__init__(client_kwargs=client_options, **{"retries": 0, **options})

    def encode_url(self, url: str) -> str:
        """Return `url` unchanged, because fsspec logs the result. The session encodes it."""
        return url

    async def set_session(self) -> _CredentialSession:
        """Return the aiohttp session, wrapped so that it accepts public URLs."""
        return _CredentialSession(await super().set_session(), self.encoded)

    def _set_request_auth(self, url: str, request_options: dict[str, Any]) -> None:
        """Let a password in the URL take precedence over the option ``auth``."""
        if not get_request_parts(url).userinfo:
            super()._set_request_auth(url, request_options)

    def _open(self, path: str, *args: Any, **options: Any) -> Any:
        """Open `path` for random access, which requires a server that supports Range requests."""
        middlewares = (*self.client_kwargs["middlewares"], _require_range_support)
        return super()._open(path, *args, middlewares=middlewares, **options)


class _CredentialSession:
    """A proxy for an aiohttp session that adds the credentials to the URL of each request."""

    def __init__(self, session: aiohttp.ClientSession, is_encoded: bool) -> None:
        self._session, self._is_encoded = session, is_encoded

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._session, name)
        if name not in ("get", "head", "post", "put"):
            return attribute
        return lambda url, **options: attribute(self._build_request_url(url), **options)

    def _build_request_url(self, url: str) -> URL:
        parts = get_request_parts(url)
        # The credentials are added after validation, because its errors quote the URL.
        request_url = URL(parts.base_url, encoded=self._is_encoded)
        if not request_url.host:
            raise ValueError("the URL has no host name")
        if parts.query:
            request_url = URL.build(
                scheme=request_url.scheme,
                authority=request_url.raw_authority,
                path=_escape_invalid_characters(parts.path),
                query_string=_escape_invalid_characters(parts.query),
                encoded=True,
            )
        if parts.userinfo:
            # aiohttp encodes these as Latin-1, so decoding as Latin-1 preserves every byte.
            user, _, password = unquote_to_bytes(parts.userinfo).decode("latin-1").partition(":")
            request_url = request_url.with_user(user).with_password(password)
        return request_url


def _escape_invalid_characters(text: str) -> str:
    """Escape only what a request line cannot contain. Other changes invalidate a signature."""
    return quote(text, safe=string.punctuation, errors="surrogateescape")


class _RedactedResponse(aiohttp.ClientResponse):
    """A response that retains neither the query nor the headers of its request."""

    def __init__(self, method: str, url: URL, **options: Any) -> None:
        url = url.with_query(None)
        options["request_info"] = aiohttp.RequestInfo(
            url, method, CIMultiDictProxy(CIMultiDict()), url
        )
        super().__init__(method, url, **options)

    def raise_for_status(self) -> None:
        try:
            super().raise_for_status()
        except aiohttp.ClientResponseError as error:
            error.headers = headers = CIMultiDict(self.headers)
            headers.popall("Location", None)
            raise

    def __repr__(self) -> str:
        # The default includes the Location header, which may be a signed URL.
        return f"<ClientResponse({self.url}) [{self.status}]>"


async def _redact_timeout(
    request: aiohttp.ClientRequest, send_request: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Remove the query from the message of a connection timeout."""
    try:
        return await send_request(request)
    except aiohttp.ConnectionTimeoutError as error:
        error.args = (f"Connection timeout to host {request.url.origin()}",)
        raise


async def _require_range_support(
    request: aiohttp.ClientRequest, send_request: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Raise `SlideError` if the response to a Range request is a whole file that exceeds it."""
    response = await send_request(request)
    if response.status == 200 and "Range" in request.headers:
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        if not response_is_requested_range(response.status, response.headers, first, last + 1):
            response.close()
            raise SlideError(
                "its server ignores Range requests, so parts of it cannot be read; "
                "download the file, or use a server that serves byte ranges"
            )
    return response
