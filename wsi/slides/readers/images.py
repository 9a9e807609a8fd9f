"""Readers for plain images (PNG, JPEG, BMP, WebP) and in-memory arrays."""

import io
import threading
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import (
    BmpImagePlugin,
    ExifTags,
    Image,
    ImageFile,
    JpegImagePlugin,
    PngImagePlugin,
    WebPImagePlugin,
)

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers.color import to_rgb
from wsi.slides.readers.metadata import UM_PER_INCH
from wsi.slides.readers.source import Header, Source
from wsi.types import Array

# `Image.open` is not used, because changing its size limit would affect the whole process.
READERS: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
}


_thread_cache = threading.local()


class ImageSource(Source):
    """A plain image file, which is decoded whole on the first read."""

    def __init__(self, url: str, reader: type[ImageFile.ImageFile]) -> None:
        self.url, self.reader = url, reader
        self.header = storage.call_with_retries(url, self._parse_header)

    def _parse_header(self, filesystem: Any, path: str) -> Header:
        with filesystem.open(path, block_size=2**16) as file:
            image = self.reader(file)
        if image.width * image.height > limits.WHOLE_IMAGE_PX:
            raise SlideError(
                f"{image.width} x {image.height} is over the limit of {limits.WHOLE_IMAGE_PX:,} "
                f"pixels for {image.format}; save it as a tiled TIFF"
            )
        self._profile: bytes | None = image.info.get("icc_profile")
        # PngImageFile.getexif would decode all pixels to look for a trailing chunk.
        if (orientation := Image.Image.getexif(image).get(ExifTags.Base.Orientation)) in range(
            2, 9
        ):
            self.warnings = [
                f"its EXIF Orientation is {orientation} (rotated or mirrored); coordinates and TMA "
                "maps refer to the stored pixel order, which photo viewers do not show"
            ]
        x, y = map(float, image.info.get("dpi", (0, 0)))
        mpp = (UM_PER_INCH / y, UM_PER_INCH / x) if x > 0 and y > 0 else None
        return Header(str(image.format).lower(), ((image.height, image.width),), mpp)

    def read(self, level: int, box: Box) -> Array:
        # With more threads than the shared cache has entries, they would evict each other's images.
        if getattr(_thread_cache, "source", None) is not self:
            _thread_cache.pixels, _thread_cache.source = _decode_image(self), self
        return _thread_cache.pixels[box.slices].copy()

    def read_icc_profile(self) -> bytes | None:
        return self._profile


@lru_cache(maxsize=2)
def _decode_image(source: ImageSource) -> Array:
    """Decode all of `source` to uint8 RGB."""
    image: Any = source.reader(io.BytesIO(storage.read_file(source.url)))
    if image.mode not in ("RGB", "RGBA", "L", "I;16") or "transparency" in image.info:
        image = image.convert("RGBA")
    return to_rgb(np.asarray(image))


class ArraySource(Source):
    """An in-memory image with a single level."""

    def __init__(self, pixels: Array) -> None:
        self._rgb = to_rgb(pixels)
        self.header = Header("array", ((pixels.shape[0], pixels.shape[1]),), None)

    def read(self, level: int, box: Box) -> Array:
        return self._rgb[box.slices].copy()
