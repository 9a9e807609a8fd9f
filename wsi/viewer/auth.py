"""Access control: token authentication, Host and Origin checks, and security headers."""

import secrets

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

# The port is not checked, because an SSH tunnel may use a different one.
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "::1")
_PUBLIC_PREFIXES = ("", "static", "leaflet")
_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; object-src 'none'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class TokenAuthenticator:
    """Middleware that requires a random token in every URL, except those of the application's code.

    A cookie is not used, because browsers would also send it to other servers on this host. The
    page keeps the token in the storage of its origin, which includes the port.
    """

    def __init__(self) -> None:
        self.token = secrets.token_urlsafe(24)
        self._tickets: set[str] = set()

    def create_ticket(self) -> str:
        """Return a single-use code that redirects to the URL with the token.

        The browser is started with this code, because other users can read its command line.
        """
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return ticket

    @web.middleware
    async def authenticate_request(
        self, request: web.Request, handler: Handler
    ) -> web.StreamResponse:
        """Call `handler` if the Host, Origin and token of `request` are valid."""
        host = request.headers.get("Host", "")
        if not _is_loopback(host):
            raise web.HTTPForbidden(text="The URL's host must be 127.0.0.1 or localhost.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="Cross-origin requests are not allowed.")
        if (ticket := request.query.get("once", "")) in self._tickets:
            self._tickets.remove(ticket)
            raise web.HTTPSeeOther(f"/?token={self.token}")
        prefix = request.path[1:].partition("/")[0]
        is_valid_token = secrets.compare_digest(
            prefix.encode(errors="replace"), self.token.encode()
        )
        if not is_valid_token and prefix not in _PUBLIC_PREFIXES:
            raise web.HTTPUnauthorized(
                text="The token is missing or invalid. Open the full URL that wsi view printed."
            )
        return await handler(request)

    @staticmethod
    async def add_security_headers(_: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_SECURITY_HEADERS)


def _is_loopback(host: str) -> bool:
    try:
        url = URL(f"http://{host}")
    except ValueError:
        return False
    return url.host in _LOOPBACK_HOSTS and url.user is None
