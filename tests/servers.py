"""HTTP servers on the loopback interface, for tests of remote slides."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import ThreadingHTTPServer

from RangeHTTPServer import RangeRequestHandler

# `shutdown` waits for up to one interval.
_POLL_INTERVAL_S = 0.02


class FileHandler(RangeRequestHandler):
    """Serves files by byte ranges. A subclass overrides `get_error_status` to refuse requests."""

    def get_error_status(self):
        """Return the HTTP status with which the request fails, or None to serve it."""

    def send_head(self):
        status = self.get_error_status()
        return self.send_error(status) if status else super().send_head()

    def log_message(self, *_):
        pass


class SignedUrlHandler(FileHandler):
    """Requires the query sig=SECRET."""

    def get_error_status(self):
        return None if "sig=SECRET" in self.path else 403


@contextmanager
def serve_directory(directory, handler=FileHandler):
    """Yield a server of `directory`, with the attributes `directory`, `host` and `url`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(handler, directory=directory)) as server:
        server.directory, server.host = directory, f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[_POLL_INTERVAL_S], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
