"""URL routing. Each endpoint runs a synchronous function on a thread; none accepts a file path."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import pydantic
from aiohttp import web
from aiohttp.typedefs import Handler
from xstatic.pkg import leaflet

from wsi import storage
from wsi.errors import CorrectionConflictError, UsageError, WsiError
from wsi.viewer import (
    compartment_handlers,
    correction_handlers,
    density_tiles,
    grid_tiles,
    images,
    object_handlers,
    sections,
    slide_details,
    study_handlers,
    transactions,
    validation_handlers,
    vector_layers,
)
from wsi.viewer.arguments import describe_validation_error, validate_arguments
from wsi.viewer.auth import TokenAuthenticator
from wsi.viewer.images import BinaryResponse
from wsi.viewer.workspace import Workspace

_STATIC_DIRECTORY = Path(__file__).parent / "static"
_MAX_REQUEST_BYTES = 8 * 2**20
# Each table of endpoints has its own thread pool, so an unreachable slide blocks only pixel reads.
_PIXEL_ENDPOINTS: dict[str, Callable[..., Any]] = {
    "slide_size": images.get_slide_size,
    "tile": images.read_tile,
    "aligned_tile": sections.read_aligned_tile,
    "crop": images.read_crop,
    "tissue": vector_layers.get_tissue_features,
}
_RESULT_ENDPOINTS: dict[str, Callable[..., Any]] = {
    "state": study_handlers.get_server_state,
    "cohort": study_handlers.get_cohort_table,
    "queue": study_handlers.get_review_queue,
    "corrections": study_handlers.list_corrections,
    "slide": slide_details.describe_slide,
    "thumbnail": images.read_thumbnail,
    "regions": vector_layers.get_region_features,
    "annotations": vector_layers.get_table_features,
    "drawings": compartment_handlers.get_drawing_features,
    "compartments": compartment_handlers.get_compartment_status,
    "object_style": object_handlers.get_object_style,
    "outlines": object_handlers.encode_outline_tile,
    "measurements": object_handlers.get_object_measurements,
    "density_scale": density_tiles.get_density_scale,
    "density_tile": density_tiles.render_density_tile,
    "map_scale": grid_tiles.get_map_scale,
    "map_tile": grid_tiles.render_map_tile,
    "samples": validation_handlers.list_samples,
    "sample": validation_handlers.get_sample,
    "agreement": validation_handlers.get_agreement,
    "plot": validation_handlers.render_plot,
    "counts": validation_handlers.export_counts,
}
# These return corrections, which `transactions.submit_corrections` stores.
_CORRECTION_ENDPOINTS: dict[str, Callable[..., Any]] = {
    "judge": correction_handlers.build_decision,
    "draw": correction_handlers.build_drawing,
    "place_core": correction_handlers.build_core_edit,
    "edit_vessel": correction_handlers.build_vessel_edit,
    "undo": correction_handlers.build_undo,
    "new_sample": validation_handlers.build_sample,
    "mark": validation_handlers.build_marks,
    "view_results": validation_handlers.build_results_view,
}
_ACTION_ENDPOINTS: dict[str, Callable[..., Any]] = {
    "measure": study_handlers.request_remeasurement,
    "train": compartment_handlers.request_training,
    "draft": validation_handlers.save_draft,
}


def create_application(workspace: Workspace, authenticator: TokenAuthenticator) -> web.Application:
    """Create the aiohttp application. All routes that return study data start with the token."""
    app = web.Application(
        middlewares=[authenticator.authenticate_request], client_max_size=_MAX_REQUEST_BYTES
    )
    app.on_response_prepare.append(authenticator.add_security_headers)

    async def serve_index(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_STATIC_DIRECTORY / "index.html")

    app.router.add_get("/", serve_index)
    app.router.add_static("/static", _STATIC_DIRECTORY)
    app.router.add_static("/leaflet", leaflet.BASE_DIR)
    for method, endpoints in (
        ("GET", _PIXEL_ENDPOINTS),
        ("GET", _RESULT_ENDPOINTS),
        ("POST", _CORRECTION_ENDPOINTS),
        ("POST", _ACTION_ENDPOINTS),
    ):
        executor = ThreadPoolExecutor(4)
        for name, function in endpoints.items():
            call = validate_arguments(function)
            if endpoints is _CORRECTION_ENDPOINTS:
                call = partial(validate_arguments(transactions.submit_corrections), call)
            handler = _create_handler(partial(call, workspace), workspace, executor)
            app.router.add_route(method, f"/{authenticator.token}/api/{name}", handler)
    return app


def _create_handler(
    function: Callable[..., Any], workspace: Workspace, executor: ThreadPoolExecutor
) -> Handler:
    """Wrap `function`, which takes the request's parameters as keywords, as a handler."""

    def build_response(query: dict[str, str], body: bytes) -> web.Response:
        try:
            with storage.use_storage_options(workspace.storage_options):
                result = function(**query, **_parse_json_body(body))
        except pydantic.ValidationError as error:
            return web.Response(status=400, text=describe_validation_error(error))
        except (WsiError, OSError) as error:
            return web.Response(status=_get_status_code(error), text=storage.describe_error(error))
        if isinstance(result, BinaryResponse):
            return web.Response(body=result.content, content_type=result.media_type)
        content = orjson.dumps(result, default=lambda _: None, option=orjson.OPT_SERIALIZE_NUMPY)
        return web.Response(body=content, content_type="application/json")

    async def handle_request(request: web.Request) -> web.Response:
        is_post = request.method == "POST"
        query, body = ({}, await request.read()) if is_post else (dict(request.query), b"{}")
        # Clients add this parameter only to bypass the browser's image cache.
        query.pop("nonce", None)
        future = asyncio.get_running_loop().run_in_executor(
            executor, partial(build_response, query, body)
        )
        # Shielding saves a correction even if the client disconnects.
        return await (asyncio.shield(future) if is_post else future)

    return handle_request


def _get_status_code(error: Exception) -> int:
    """Return the HTTP status for `error`. The client branches on it, never on the message."""
    if isinstance(error, CorrectionConflictError):
        return 409
    return 400 if isinstance(error, UsageError) else 503


def _parse_json_body(body: bytes) -> dict[str, Any]:
    return pydantic.TypeAdapter(dict[str, Any]).validate_json(body)
