"""Decoders for one TIFF tile or strip.

tifffile decodes all but three layouts: color JPEG, which can be decoded at a reduced size, and JPEG
2000 and packed YCbCr, which tifffile may reject or leave unconverted.
"""

import struct
from collections.abc import Sequence
from typing import Any

import imagecodecs
import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF

from wsi.errors import SlideError
from wsi.slides.readers import color
from wsi.slides.readers.source import downsample_by_averaging
from wsi.types import Array

_JPEG = (COMPRESSION.JPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_JPEG_2000 = (
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.JPEG_2000_LOSSY,
    COMPRESSION.APERIO_JP2000_RGB,
    COMPRESSION.JPEG2000,
)
_SUPPORTED_PHOTOMETRICS = (
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.YCBCR,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.PALETTE,
)
_JFIF, _ADOBE, _START_OF_SCAN = 0xE0, 0xEE, 0xDA
_START_OF_FRAME_CODES = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
# libjpeg-turbo uses its fast Huffman decoder only while a few kilobytes of input remain.
_STREAM_PADDING = bytes(5120)
# The JPEG 2000 SOC and SIZ markers, and the COD marker. JP2 wraps the codestream in boxes.
_SIZ_MARKER, _COD_MARKER = b"\xff\x4f\xff\x51", b"\xff\x52"
_SYCC_BOX = b"colr\x01\x00\x00\x00\x00\x00\x12"
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)
_FULL_RANGES = (0, 255, 128, 255, 128, 255)


class Codec:
    """The decoder for any layout that tifffile supports."""

    max_decoder_shrink = 1
    """The largest factor by which the decoder itself can downsample a segment."""
    is_slow: bool
    """True for JPEG 2000, which takes ten times as long to decode as JPEG."""
    is_picklable = False
    """True in the subclasses that do not use tifffile's decoder, which refers to its open file."""

    def __init__(self, page: Any) -> None:
        self._decode: Any = None if self.is_picklable else page.decode
        self._tables, self._header = page.jpegtables, page.jpegheader
        self.is_slow = page.compression in _JPEG_2000
        self._needs_end_marker = page.compression in _JPEG and not page.jpegheader
        self._weights = _read_rationals(page, "YCbCrCoefficients", _LUMA_WEIGHTS)
        self._ranges = _read_rationals(page, "ReferenceBlackWhite", _FULL_RANGES)
        self._is_tagged_ycbcr: bool = page.photometric == PHOTOMETRIC.YCBCR
        interleaved_jpeg = page.compression in _JPEG and page.shaped[-1] == 3
        self._outputs_ycbcr = self._is_tagged_ycbcr and not interleaved_jpeg

    def decode(self, data: bytes, index: int, shrink: int) -> Array:
        """Decode `data`, segment `index` of its plane, to (y, x, sample)."""
        self._check_end_marker(data)
        volume, *_ = self._decode(data, index, jpegtables=self._tables, jpegheader=self._header)
        segment: Array = volume[0]
        return segment

    def convert_samples(self, samples: Array) -> Array:
        """Convert YCbCr `samples` to RGB if needed. This requires all planes of a pixel."""
        return self._to_rgb(samples) if self._outputs_ycbcr else samples

    def _to_rgb(self, samples: Array) -> Array:
        return color.from_ycbcr(samples, self._weights, self._ranges)

    def _check_end_marker(self, data: bytes) -> None:
        # libjpeg silently fills the missing part of a truncated tile with gray.
        if self._needs_end_marker and data.rfind(b"\xff\xd9") < 0:
            raise ValueError("the JPEG data has no EOI marker")


class _ColorJpeg(Codec):
    """The decoder for 8-bit JPEG with three interleaved samples."""

    is_picklable = True

    def __init__(self, page: Any) -> None:
        super().__init__(page)
        # Tiles nearly always share their header, which is then parsed once.
        self._last_header = b"", False, False
        if page.is_tiled and not (page.tilelength % 8 or page.tilewidth % 8):
            self.max_decoder_shrink = 8

    def decode(self, data: bytes, index: int, shrink: int) -> Array:
        self._check_end_marker(data)
        stream = b"".join(
            [data[:2], (self._tables or b"")[2:-2], memoryview(data)[2:], _STREAM_PADDING]
        )
        header, is_ycbcr, has_jfif = self._last_header
        if not (header and stream.startswith(header)):
            markers, end = _parse_jpeg_markers(stream)
            is_ycbcr, has_jfif = self._is_ycbcr(markers), _JFIF in markers
            self._last_header = stream[:end], is_ycbcr, has_jfif
        # RGB streams with a JFIF marker are averaged, as results of earlier releases were.
        scale = 1 if has_jfif and not is_ycbcr else shrink
        rgb = imagecodecs.jpeg8_decode(
            stream, colorspace="YCBCR" if is_ycbcr else "RGB", outcolorspace="RGB", scale=scale
        )
        return downsample_by_averaging(rgb, shrink // scale)

    def _is_ycbcr(self, markers: dict[int, bytes]) -> bool:
        """Return whether the stream is YCbCr. `markers` take priority over the TIFF tag."""
        frame = next((markers[code] for code in _START_OF_FRAME_CODES if code in markers), b"")
        component_ids, sampling = frame[6::3], frame[7::3]
        if markers.get(_ADOBE, b"").startswith(b"Adobe"):
            return markers[_ADOBE][11] != 0
        if component_ids == b"RGB":
            return False
        return _JFIF in markers or len(set(sampling)) > 1 or self._is_tagged_ycbcr


class _YCbCrJpeg2000(Codec):
    """The decoder for YCbCr JPEG 2000. imagecodecs converts only subsampled or sYCC streams."""

    is_picklable = True

    def __init__(self, page: Any) -> None:
        super().__init__(page)
        self._outputs_ycbcr = False

    def decode(self, data: bytes, index: int, shrink: int) -> Array:
        samples: Array = imagecodecs.jpeg2k_decode(data)
        start = data.find(_SIZ_MARKER)
        # SIZ ends with three bytes per component: its depth and its x and y subsampling.
        components = data[start + 42 : start + 51]
        is_subsampled = components[1:3] != components[4:6]
        has_sycc_box = _SYCC_BOX in data[:start]
        # A stream with a color transform was encoded from RGB, unless it is tagged YCbCr.
        has_color_transform = data[data.find(_COD_MARKER, start + 51) + 8] == 1
        if is_subsampled or has_sycc_box or (has_color_transform and not self._is_tagged_ycbcr):
            return samples
        return self._to_rgb(samples)


class _Jpeg2000(Codec):
    """The decoder for RGB JPEG 2000, which tifffile rejects if it has a subsampling tag."""

    is_picklable = True

    def decode(self, data: bytes, index: int, shrink: int) -> Array:
        return np.atleast_3d(imagecodecs.jpeg2k_decode(data))


class _PackedYCbCr(Codec):
    """The decoder for luma blocks, each followed by one Cb and one Cr (TIFF 6.0, section 21)."""

    def __init__(self, page: Any) -> None:
        super().__init__(page)
        self._block = page.subsampling[::-1]
        self._width = page.tilewidth or page.imagewidth
        self._decompress = TIFF.DECOMPRESSORS[page.compression]

    def decode(self, data: bytes, index: int, shrink: int) -> Array:
        height, width = self._block
        packed = np.frombuffer(self._decompress(data), np.uint8)
        blocks = packed.reshape(-1, -(-self._width // width), height * width + 2)
        luma = blocks[..., :-2].reshape(*blocks.shape[:2], height, width).swapaxes(1, 2)
        chroma = blocks[..., -2:].repeat(height, 0).repeat(width, 1)
        return np.dstack([luma.reshape(chroma.shape[:2]), chroma])


def select_codec(page: Any, is_aperio: bool) -> Codec:
    """Return the decoder for the layout of `page`, or raise an error that names the layout."""
    compression = getattr(page.compression, "name", page.compression)
    if page.photometric not in _SUPPORTED_PHOTOMETRICS:
        color_space = getattr(page.photometric, "name", page.photometric)
        raise SlideError(f"its color space is {color_space}; save it as RGB")
    if page.compression == COMPRESSION.OJPEG or page.compression not in TIFF.DECOMPRESSORS:
        raise _make_unsupported_error(f"compression {compression}")
    color.check_sample_type(page.dtype if isinstance(page.bitspersample, int) else None)
    is_ycbcr = page.photometric == PHOTOMETRIC.YCBCR
    has_three_bytes = page.samplesperpixel == 3 and page.bitspersample == 8
    is_interleaved = page.planarconfig == PLANARCONFIG.CONTIG
    if is_ycbcr and not has_three_bytes:
        raise _make_unsupported_error(
            f"YCbCr in {page.samplesperpixel} samples of {page.bitspersample} bits"
        )
    if page.compression in _JPEG and is_interleaved:
        if page.samplesperpixel not in (1, 3):
            raise _make_unsupported_error(f"JPEG with {page.samplesperpixel} samples per pixel")
        return _ColorJpeg(page) if has_three_bytes and not page.jpegheader else Codec(page)
    if page.compression in _JPEG_2000 and is_interleaved:
        # Bio-Formats writes Aperio's YCbCr compression code for RGB data.
        is_ycbcr |= (
            is_aperio and has_three_bytes and page.compression == COMPRESSION.APERIO_JP2000_YCBC
        )
        return _YCbCrJpeg2000(page) if is_ycbcr else _Jpeg2000(page)
    if page.is_subsampled:
        is_packed = page.predictor == 1 and page.compression not in TIFF.IMAGE_COMPRESSIONS
        if not (is_ycbcr and is_interleaved and is_packed):
            raise _make_unsupported_error(
                f"this layout of subsampled chroma under compression {compression}"
            )
        return _PackedYCbCr(page)
    return Codec(page)


def _make_unsupported_error(layout: str) -> SlideError:
    return SlideError(f"{layout} is not supported; save it as an RGB TIFF with JPEG or LZW tiles")


def _read_rationals(page: Any, tag: str, default: Sequence[float]) -> Sequence[float]:
    """Return the rational values of `tag` as floats, or `default` if it is missing or invalid."""
    values = page.tags.valueof(tag, ()) if page.photometric == PHOTOMETRIC.YCBCR else ()
    if len(values) != 2 * len(default) or not all(values[1::2]):
        return default
    return [
        numerator / denominator
        for numerator, denominator in zip(values[::2], values[1::2], strict=True)
    ]


def _parse_jpeg_markers(stream: bytes) -> tuple[dict[int, bytes], int]:
    """Return the header segments of a JPEG `stream` by marker code, and the header's length."""
    markers, offset = {}, 2
    while stream[offset] == 0xFF and stream[offset + 1] != _START_OF_SCAN:
        if stream[offset + 1] == 0xFF:
            offset += 1
            continue
        (length,) = struct.unpack_from(">H", stream, offset + 2)
        markers[stream[offset + 1]] = stream[offset + 4 : offset + 2 + length]
        offset += 2 + length
    return markers, offset + 2
