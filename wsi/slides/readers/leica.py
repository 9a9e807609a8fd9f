"""Reader for Leica SCN: OpenSlide on a local disk, and tiffslide in any other store."""

import math
import threading
from typing import Any

import numpy as np

from wsi import storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import metadata, openslide_formats, scenes
from wsi.slides.readers.source import GLASS, Header, Source, crop_source
from wsi.types import Array


def open_source(url: str, description: str) -> Source:
    """Open the SCN file at `url`, whose ImageDescription tag contains `description`."""
    # OpenSlide silently reads the first focal plane, and fails on fluorescence without a reason.
    root = metadata.parse_xml(description, "Leica")
    if len(planes := {element.get("z", "0") for element in root.iterfind(".//{*}dimension")}) > 1:
        raise scenes.make_multiple_planes_error(len(planes))
    illumination_sources = [element.text for element in root.iterfind(".//{*}illuminationSource")]
    # One brightfield image may be the macro photograph.
    if "fluorescence" in illumination_sources and illumination_sources.count("brightfield") < 2:
        raise SlideError("it is a fluorescence scan; use a brightfield image")
    if storage.is_local(url):
        return openslide_formats.open_source(url, None)
    canvas = _TiffSlideSource(url)
    return crop_source(canvas, canvas.bounds)


class _TiffSlideSource(Source):
    def __init__(self, url: str) -> None:
        import tiffslide

        filesystem, path = storage.get_file_system(url)
        self._url, self._lock = url, threading.Lock()
        file = filesystem.open(path, block_size=2**18, cache_type="blockcache")
        self._slide: Any = tiffslide.TiffSlide(file)
        properties = self._slide.properties
        shapes = tuple((height, width) for width, height in self._slide.level_dimensions)
        self.header = Header(
            "leica", shapes, (properties["tiffslide.mpp-y"], properties["tiffslide.mpp-x"])
        )
        top, left, *shape = (
            properties[f"tiffslide.bounds-{name}"] for name in ("y", "x", "height", "width")
        )
        self.bounds = Box.from_shape(tuple(shape)).translate(top, left)

    def read(self, level: int, box: Box) -> Array:
        # tiffslide divides a full-resolution corner by the downsample, and truncates.
        scale = self._slide.level_downsamples[level]
        corner = [math.ceil(side * scale + 1e-6) if level else side for side in (box.left, box.top)]
        with self._lock:
            rgb = storage.call_with_retries(
                self._url,
                lambda *_: self._slide.read_region(corner, level, box.shape[::-1], as_array=True),
            )
        # tiffslide fills the area between scanned regions with black.
        return np.where(rgb.any(2, keepdims=True), rgb, np.uint8(GLASS))
