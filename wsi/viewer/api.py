"""`wsi.view`: start the viewer's server and run it until it is interrupted."""

import asyncio
import logging
import signal
import socket
import threading
import webbrowser
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from aiohttp import web

from wsi import storage
from wsi.errors import UsageError
from wsi.pipeline.corrections.slide_addition import add_slides
from wsi.study.store import Store
from wsi.types import Inputs, Location
from wsi.viewer.auth import TokenAuthenticator
from wsi.viewer.routes import create_application
from wsi.viewer.workspace import Workspace

_DEFAULT_PORT = 8642


def view(
    out: Location,
    *,
    slides: Inputs | None = None,
    port: int | None = None,
    browser: bool = True,
    scene: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> None:
    """Serve a study for viewing, correction and validation in a browser, until interrupted.

    The server accepts only local connections, and requires the token in the printed URL.

    Parameters
    ----------
    out : path or URL
        A result directory or a slide.
    slides : path, URL, DataFrame or list, optional
        Slides, directories or manifests to add to the study `out` first, which is created if
        necessary. They can be annotated before any analysis has run.
    port : int, optional
        TCP port; 0 selects a free port. The default is 8642, or a free port if 8642 is in use.
    browser : bool
        Open the URL in the default browser.
    scene : str, optional
        The scene to show, if `out` is a slide file with several scenes.
    storage_options : dict, optional
        fsspec options for object stores.

    Returns
    -------
    None

    Examples
    --------
    >>> wsi.view("results")  # doctest: +SKIP
    """
    with storage.use_storage_options(storage_options):
        url = storage.resolve_location(out)
        if slides is not None:
            add_slides(Store(url), slides)
        workspace = Workspace(url, scene)
    authenticator, stop = TokenAuthenticator(), threading.Event()
    with _open_listener(port) as listener, ThreadPoolExecutor(1) as executor:
        base_url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        # A notebook already runs an event loop in this thread, so the server uses another one.
        server_future = executor.submit(
            asyncio.run, _run_server(create_application(workspace, authenticator), listener, stop)
        )
        print(f"{base_url}?token={authenticator.token}", flush=True)
        logging.getLogger("wsi").info("Corrections are saved as you make them. Ctrl+C stops.")
        try:
            if browser:
                ticket_url = f"{base_url}?once={authenticator.create_ticket()}"
                threading.Thread(target=webbrowser.open, args=[ticket_url], daemon=True).start()
            _wait_for_interrupt(server_future.result)
        finally:
            stop.set()
    workspace.close()


def _open_listener(port: int | None) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server(("127.0.0.1", _DEFAULT_PORT))
    try:
        return socket.create_server(("127.0.0.1", port or 0))
    except (OSError, OverflowError) as error:
        raise UsageError(f"cannot use port {port} ({error}); --port 0 picks a free one") from None


def _wait_for_interrupt(wait_for_server: Callable[[], None]) -> None:
    """Block until the server stops, SIGINT or SIGTERM. Both signals allow a final table update."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = (
        signal.signal(signal.SIGTERM, signal.default_int_handler) if is_main_thread else None
    )
    try:
        with suppress(KeyboardInterrupt):
            wait_for_server()
    finally:
        if is_main_thread:
            signal.signal(signal.SIGTERM, previous_handler)


async def _run_server(app: web.Application, listener: socket.socket, stop: threading.Event) -> None:
    # URLs contain the token, so access logging is off. Aborted tile requests are cancelled.
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=2)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        await asyncio.to_thread(stop.wait)
    finally:
        await runner.cleanup()
