"""Registered serial sections, and tiles of one section in the coordinates of another."""

from functools import lru_cache
from typing import TYPE_CHECKING

import cv2
import numpy as np

from wsi.errors import UsageError
from wsi.imaging.boxes import Box
from wsi.results import registration
from wsi.results.reader import Results
from wsi.study.records import Record
from wsi.types import Array, Json
from wsi.viewer import images
from wsi.viewer.images import TILE_PX, BinaryResponse, TileIndex, ZoomLevel
from wsi.viewer.workspace import Workspace

if TYPE_CHECKING:
    from wsi.registration.transform import Transform

# The transform is evaluated at this spacing in a tile, and interpolated in between.
_GRID_STEP_PX = 8
_BACKGROUND_RGB = (233, 236, 241)

type _Path = tuple[Record | None, Record | None]


@lru_cache(maxsize=1)
def _find_moving_records(results: Results) -> dict[str, Record]:
    """Return the registration record of each slide that has a transform, by slide name."""
    return {
        record.slide: record
        for record in results.records
        if record.analysis == registration.ANALYSIS_NAME
        and registration.TRANSFORM_FILE_NAME in record.files
        and registration.get_reference_name(record) in results.slides
    }


def _find_paths(results: Results, slide: str) -> dict[str, _Path]:
    """Return the registrations that link `slide` to each other section of its block.

    The first leads from `slide` to the reference, and the second from the other section to it.
    """
    records = _find_moving_records(results)
    own_record = records.get(slide)
    paths: dict[str, _Path] = {}
    if own_reference := own_record and registration.get_reference_name(own_record):
        paths[own_reference] = own_record, None
    for name, record in records.items():
        reference = registration.get_reference_name(record)
        if name != slide and reference in (slide, own_reference):
            paths[name] = None if reference == slide else own_record, record
    return paths


def list_sections(results: Results, slide: str) -> list[Json]:
    """Return the sections that are registered with `slide`, and why an alignment is doubtful."""
    return [
        {
            "name": name,
            "problems": [
                f"{record.slide}: {problem}"
                for record in filter(None, path)
                if (problem := registration.find_registration_problem(record))
            ],
        }
        for name, path in _find_paths(results, slide).items()
    ]


@lru_cache(maxsize=16)
def _load_transform(url: str, version: object) -> Transform:
    return registration.read_transform(url)


def _map_points(results: Results, source: str, target: str, points: Array) -> Array:
    """Map the full-resolution (x, y) `points` from the slide `source` to the slide `target`."""
    if (path := _find_paths(results, source).get(target)) is None:
        raise UsageError(f"{target} is not registered with {source}; run wsi register")
    for record, is_inverse in zip(path, (False, True), strict=True):
        if record:
            url = registration.get_transform_url(results.store, record)
            transform = _load_transform(url, record.finished)
            points = (transform.inverse if is_inverse else transform).transform_points(points)
    return points


def read_aligned_tile(
    workspace: Workspace, slide: str, aligned_to: str, z: ZoomLevel, x: TileIndex, y: TileIndex
) -> BinaryResponse:
    """Resample `slide` onto tile (`z`, `x`, `y`) of the slide `aligned_to`, as JPEG."""
    reader = workspace.open_reader(slide)
    # One extra point on each side keeps the interpolation linear up to the tile's edges.
    offsets = (np.arange(-1, TILE_PX // _GRID_STEP_PX + 1) + 0.5) * _GRID_STEP_PX
    grid = np.stack(np.meshgrid(x * TILE_PX + offsets, y * TILE_PX + offsets), -1) * 2**-z
    points = _map_points(workspace.results, aligned_to, slide, grid)
    step_px = np.median(np.linalg.norm(np.diff(points, axis=1), axis=-1)) / _GRID_STEP_PX
    downsample = 2 ** max(round(np.log2(step_px)), 0)
    plane, points = images.get_plane(reader, downsample), points / downsample
    corners = np.concatenate([points.min((0, 1))[::-1], points.max((0, 1))[::-1]])
    box = Box(*corners.astype(int).tolist()).expand(2) & plane.box
    if box.is_empty:
        return images.encode_jpeg(np.full((1, 1, 3), _BACKGROUND_RGB, np.uint8))
    # OpenCV puts the center of a pixel at integer coordinates.
    coarse_map = (points - (box.left, box.top) - 0.5).astype(np.float32)
    pixel_map = cv2.resize(coarse_map, None, fx=_GRID_STEP_PX, fy=_GRID_STEP_PX)
    tile = slice(_GRID_STEP_PX, -_GRID_STEP_PX)
    map_x, map_y = (np.ascontiguousarray(pixel_map[tile, tile, axis]) for axis in (0, 1))
    return images.encode_jpeg(
        cv2.remap(plane.read(box), map_x, map_y, cv2.INTER_LINEAR, borderValue=_BACKGROUND_RGB)
    )
