"""Access to fsspec file systems: storage options, retries and error conversion."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

import fsspec

from wsi.errors import RunStopped, UsageError, format_missing_extra_message
from wsi.storage.azure import disable_exit_finalizers
from wsi.storage.credentials import bind_credentials, get_request_parts, redact_urls
from wsi.storage.urls import is_http, is_local
from wsi.types import Json

_PERMANENT_ERRORS = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError)
_NETWORK_CLIENT_MODULES = ("aiohttp", "aiobotocore", "botocore", "gcsfs", "azure", "fsspec")


_options: ContextVar[Json] = ContextVar("storage_options")


@contextmanager
def use_storage_options(options: Mapping[str, Any] | None) -> Iterator[None]:
    """Apply the fsspec `options` within the context. None keeps the current options.

    A key such as ``s3://public`` holds the options of the URLs that start with it. Other keys
    are options for every object store.
    """
    token = _options.set(get_storage_options() if options is None else dict(options))
    try:
        yield
    finally:
        _options.reset(token)


def get_storage_options() -> Json:
    """Return the current storage options, for an object that reads later or in another process."""
    return _options.get({})


def get_url_options(url: str) -> Json:
    """Return the current storage options that apply to `url`. Longer prefixes take precedence."""
    current = get_storage_options()
    options = (
        {} if is_http(url) else {key: value for key, value in current.items() if is_local(key)}
    )
    for prefix, key in sorted((redact_urls(key), key) for key in current if not is_local(key)):
        if f"{url}/".startswith(prefix if prefix.endswith("/") else f"{prefix}/"):
            options |= current[key]
    return options


def open_zarr_store(url: str, *, read_only: bool = True) -> Any:
    """Return a Zarr store for the path or URL `url`."""
    from zarr.storage import FsspecStore, LocalStore

    # Zarr's own parser would read :: in a local path as an fsspec chain.
    if is_local(url):
        return LocalStore(url, read_only=read_only)
    if is_http(url):
        file_system = _create_http_file_system(url, asynchronous=True)
        return FsspecStore(file_system, read_only, bind_credentials(url))
    options = {"use_listings_cache": False, **get_url_options(url)}
    store = FsspecStore.from_url(get_request_parts(url).to_url(), options, read_only)
    disable_exit_finalizers(store.fs)
    return store


def _create_http_file_system(url: str, **options: Any) -> Any:
    from wsi.storage.http import CredentialHttpFileSystem

    return CredentialHttpFileSystem(**get_url_options(url) | options)


def is_not_found(error: BaseException) -> bool:
    """Return whether `error` means that the store was reached and has no such file."""
    error = _unwrap_error(error)
    return isinstance(error, FileNotFoundError) or getattr(error, "status", None) == 404


def describe_error(error: BaseException) -> str:
    """Return the message of `error` as one line without credentials."""
    if is_not_found(error):
        return "no such file; check the path"
    error = _unwrap_error(error)
    reason = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return redact_urls(" ".join(reason.split())) or type(error).__name__


def get_file_system(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path of `url` in that file system."""
    if is_local(url):
        return fsspec.filesystem("file"), url
    if is_http(url):
        return _create_http_file_system(url), url
    options = {"use_listings_cache": False, **get_url_options(url)}
    if "::http" in url:
        # A chain uses fsspec's own HTTP file system, whose retry warnings contain the whole URL.
        for scheme in "http", "https":
            options[scheme] = {"retries": 0, **options.get(scheme, {})}
    try:
        # Other file systems take the user and password from the URL, and omit them from the path.
        file_system, path = fsspec.url_to_fs(get_request_parts(url).to_url(), **options)
    except ImportError:
        raise UsageError(format_missing_extra_message(url, "cloud")) from None
    except ValueError as error:
        raise UsageError(f"{url}: {describe_error(error)}") from None
    disable_exit_finalizers(file_system)
    return file_system, path


def call_with_retries[T](url: str, action: Callable[[Any, str], T]) -> T:
    """Return ``action(file_system, path)``, retrying transient errors if `url` is remote."""
    if is_local(url):
        return action(*get_file_system(url))
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_transient_error),
        wait=tenacity.wait_random_exponential(0.25, 10),
        stop=tenacity.stop_after_delay(float(os.environ.get("WSI_RETRY_SECONDS", 60))),
        reraise=True,
    )
    return retrying(action, *get_file_system(url))


def _unwrap_error(error: BaseException) -> BaseException:
    """Return the aiohttp error that fsspec wrapped in a FileNotFoundError, or else `error`."""
    cause = error.__cause__
    is_wrapped = isinstance(error, FileNotFoundError) and "aiohttp" in type(cause).__module__
    return cause if is_wrapped and cause else error


def is_transient_error(error: BaseException) -> bool:
    """Return whether a retry of the request that raised `error` may succeed."""
    error = _unwrap_error(error)
    # The aiohttp, Azure and Google clients use different attributes for the HTTP status.
    codes = (getattr(error, name, None) for name in ("status", "status_code", "code"))
    status = next((code for code in codes if isinstance(code, int)), 0) or 500
    is_client_error = 400 <= status < 500 and status not in (408, 429)
    if (
        is_client_error
        or isinstance(error, _PERMANENT_ERRORS)
        or any(word in type(error).__name__ for word in ("Credential", "Authentication"))
    ):
        return False
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or getattr(error, "errno", None) not in (None, errno.EINVAL, errno.ENOSPC)
        or type(error).__module__.startswith(_NETWORK_CLIENT_MODULES)
    )


def map_concurrently[T, U](
    action: Callable[[T], U], items: Iterable[T], thread_count: int = 16
) -> list[U]:
    """Apply `action` to `items` in threads that share the storage options.

    The default `thread_count` is for an I/O-bound `action`.
    """
    if len(items := list(items)) < 2:
        return list(map(action, items))
    context = copy_context()
    with ThreadPoolExecutor(thread_count) as pool:
        return list(pool.map(lambda item: context.copy().run(action, item), items))


@contextmanager
def convert_storage_errors(url: str) -> Iterator[None]:
    """Convert errors in accessing `url` to `RunStopped`, since they affect every slide."""
    try:
        yield
    except FileExistsError, UsageError:
        raise
    except Exception as error:
        reason = describe_error(error)
        if is_not_found(error) and not is_local(url):
            reason = "it or its bucket does not exist"
        raise RunStopped(
            f"cannot write or read {url} ({reason}); fix the cause, and run again to resume"
        ) from error
