"""Prevent the failure of one TLS connection from closing the other connections of a process.

After a broken pipe, CPython leaves the error in OpenSSL's per-thread queue, and raises it again on
the next read that would block, on any connection (python/cpython#148594). A scheduler would thus
drop a healthy worker whenever a peer disconnects. Dask can load this module as a preload script.
"""

import ssl
from contextlib import suppress

from tornado.iostream import IOStream, SSLIOStream


def isolate_connection_errors() -> None:
    """Make every TLS stream of this process clear OpenSSL's error queue when it closes."""
    SSLIOStream.close_fd = _close_socket  # type: ignore[method-assign,assignment]


def dask_setup(_server: object) -> None:
    """Run Dask's preload hook."""
    isolate_connection_errors()


def _close_socket(stream: SSLIOStream) -> None:
    IOStream.close_fd(stream)
    # The ssl module exposes ERR_clear_error only through the error path of such a call.
    with suppress(ssl.SSLError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).set_ciphers("")
