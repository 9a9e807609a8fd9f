"""Image responses of the viewer: the tile grid, and JPEG images read from slide files."""

import math
from functools import lru_cache
from typing import Annotated, NamedTuple

import cv2
from pydantic import Field

from wsi import storage
from wsi.errors import WsiError
from wsi.imaging.boxes import Box
from wsi.report import THUMBNAIL_FILE_NAME, figures
from wsi.slides.plane import Plane
from wsi.slides.slide import Slide
from wsi.types import Array, Json
from wsi.viewer.workspace import Workspace

TILE_PX = 512
_CROP_PX = 300
ZoomLevel = Annotated[int, Field(ge=-20, le=0)]
"""Zoom level: 0 is full resolution, and each lower level halves the resolution."""
TileIndex = Annotated[int, Field(ge=-4, le=2**20)]
PixelCoordinate = Annotated[float, Field(ge=-1e7, le=1e7)]


class BinaryResponse(NamedTuple):
    """The body and media type of a response that is not JSON."""

    content: bytes
    media_type: str


def get_tile_box(x: int, y: int) -> Box:
    """Return the bounds of the tile in column `x` and row `y`, in pixels of its zoom level."""
    return Box(y, x, y + 1, x + 1).scale(TILE_PX)


def get_slide_size(workspace: Workspace, slide: str) -> Json:
    """Return the dimensions and pixel size of `slide`, or the error that prevents reading it."""
    workspace.refresh_results()
    workspace.get_slide_results(slide)
    try:
        reader = workspace.open_reader(slide, verify=True)
    except WsiError as error:
        return {"error": str(error)}
    return {
        "width": reader.width,
        "height": reader.height,
        "mpp": (reader.pixel_size or [None])[-1],
    }


def read_tile(
    workspace: Workspace, slide: str, z: ZoomLevel, x: TileIndex, y: TileIndex
) -> BinaryResponse:
    """Read tile (`z`, `x`, `y`) of `slide` as JPEG."""
    return _read_jpeg(workspace.open_reader(slide), 2**-z, get_tile_box(x, y))


def read_crop(
    workspace: Workspace, slide: str, x: PixelCoordinate, y: PixelCoordinate, side: PixelCoordinate
) -> BinaryResponse:
    """Read a square of `side` pixels centered on (`x`, `y`), downsampled to at most `_CROP_PX`."""
    downsample = max(side / _CROP_PX, 1)
    top, left = int(y / downsample), int(x / downsample)
    box = Box(top, left, top, left).expand(max(int(side / downsample / 2), 1))
    return _read_jpeg(workspace.open_reader(slide), downsample, box)


def read_thumbnail(workspace: Workspace, slide: str) -> BinaryResponse:
    """Read the thumbnail from the results, or from the slide file if they have none."""
    slide_results = workspace.get_slide_results(slide)
    if THUMBNAIL_FILE_NAME in slide_results.files:
        content = storage.read_file(slide_results.get_url(THUMBNAIL_FILE_NAME))
        return BinaryResponse(content, "image/jpeg")
    reader = workspace.open_reader(slide)
    downsample = max(reader.width / _CROP_PX, reader.height / _CROP_PX, 1)
    box = Box(0, 0, math.ceil(reader.height / downsample), math.ceil(reader.width / downsample))
    return _read_jpeg(reader, downsample, box)


@lru_cache(maxsize=64)
def get_plane(reader: Slide, downsample: float) -> Plane:
    return reader.downsample_plane(downsample)


def encode_jpeg(rgb: Array) -> BinaryResponse:
    return BinaryResponse(
        figures.encode_image(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), "jpeg"), "image/jpeg"
    )


@lru_cache(maxsize=300)
def _read_jpeg(reader: Slide, downsample: float, box: Box) -> BinaryResponse:
    return encode_jpeg(get_plane(reader, downsample).read(box))
