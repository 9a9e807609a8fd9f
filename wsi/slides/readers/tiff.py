"""Reader for SVS, NDPI, Philips, QPTIFF, OME and generic TIFF. tifffile parses the IFDs."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import tifffile

from wsi import storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import color, leica, openslide_formats, scenes, tiff_images
from wsi.slides.readers.ome_tiff import OmeTiff
from wsi.slides.readers.prefetch import Segments
from wsi.slides.readers.source import (
    GLASS,
    Header,
    Source,
    crop_source,
    downsample_by_averaging,
    rescale_box,
)
from wsi.slides.readers.tiff_images import TiffImage
from wsi.slides.readers.tiff_level import TiffLevel
from wsi.slides.readers.tiff_page import PageReader
from wsi.types import Array

# These dialects have overlapping tiles, or images positioned on a canvas.
_DELEGATED_DIALECTS = ("leica", "trestle", "ventana")


class _TiffFiles(ExitStack):
    """The TIFF files of one slide, which stay open while their IFDs are parsed."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.url = url
        self._files: dict[str, Any] = {}

    def open_file(self, url: str) -> Any:
        if url not in self._files:
            filesystem, path = storage.get_file_system(url)
            # Small blocks: the default read-ahead would fetch megabytes for each directory.
            file = self.enter_context(
                filesystem.open(path, block_size=2**16, cache_type="blockcache")
            )
            self._files[url] = tifffile.TiffFile(file, name=storage.get_file_name(url))
        if not self._files[url].pages:
            raise SlideError("the file is truncated before its directory; copy it again")
        return self._files[url]

    def get_page_url(self, page: Any) -> str:
        return next(url for url, tiff in self._files.items() if tiff is page.parent)

    @cached_property
    def dialect(self) -> str:
        return tiff_images.detect_dialect(self.open_file(self.url).pages.first)

    @cached_property
    def _ome(self) -> OmeTiff:
        return OmeTiff(self.url, self.open_file)

    def find_scans(self) -> dict[str, TiffImage]:
        if self.dialect == "ome-tiff":
            return scenes.select_scans(self._ome.list_images())
        return scenes.select_scans(tiff_images.list_images(self.open_file(self.url), self.dialect))

    def list_scene_names(self) -> list[str]:
        return [] if self.dialect in _DELEGATED_DIALECTS else list(self.find_scans())

    def list_companions(self) -> list[str]:
        return self._ome.list_companions() if self.dialect == "ome-tiff" else []

    def open_source(self, scene: str | None) -> Source:
        if self.dialect == "leica":
            scenes.check_no_scene(scene)
            first_page = self.open_file(self.url).pages.first
            return leica.open_source(self.url, tiff_images.read_description(first_page))
        if self.dialect in _DELEGATED_DIALECTS:
            return openslide_formats.open_source(self.url, scene)
        source = TiffSource(self, scenes.select_scene(self.find_scans(), scene))
        # OpenSlide, and therefore QuPath, crops missing tiles only in generic TIFF.
        return crop_source(source, source.compute_bounds()) if self.dialect == "tiff" else source


def _parse_files[T](url: str, action: Callable[[_TiffFiles], T]) -> T:
    """Return `action` applied to the open files of `url`, retrying on transient storage errors."""

    def run_action(*_: object) -> T:
        with _TiffFiles(url) as files:
            return action(files)

    return storage.call_with_retries(url, run_action)


def open_source(url: str, scene: str | None) -> Source:
    return _parse_files(url, lambda files: files.open_source(scene))


def list_scene_names(url: str) -> list[str]:
    return _parse_files(url, _TiffFiles.list_scene_names)


def list_companions(url: str) -> list[str]:
    return _parse_files(url, _TiffFiles.list_companions)


class TiffSource(Source):
    """One image of a TIFF. Missing tiles of reduced levels are computed from finer levels."""

    def __init__(self, files: _TiffFiles, image: TiffImage) -> None:
        if image.error:
            raise image.error
        full_pages = image.levels[0].pages
        _check_not_preview(full_pages[0])
        _check_orientation(full_pages)
        channel_order = color.find_rgb_channels(len(full_pages), *image.channel_labels)
        self.bits = image.bits or _get_significant_bits(full_pages[0])
        self._levels = []
        for stack, geometry in image.levels:
            pages = [stack[channel] for channel in channel_order]
            readers = [
                PageReader(files.get_page_url(page), page, files.dialect == "aperio")
                for page in pages
            ]
            self._levels.append(TiffLevel(pages, readers, geometry, self.bits))
        if not self._levels[0].lengths.any():
            raise SlideError("it contains no full-resolution tiles; copy or export it again")
        self.is_picklable = all(level.is_picklable for level in self._levels)
        self.companions = files.list_companions()
        geometries = [level.geometry for level in self._levels]
        header = Header.from_levels(files.dialect, geometries, image.mpp, self._levels[0].segment)
        self.header = replace(header, has_slow_decoder=self._levels[0].has_slow_decoder)
        # A profile may take megabytes, so it is fetched only with the first pixels.
        tag = full_pages[0].tags.get("InterColorProfile")
        self._profile = tag and (files.get_page_url(full_pages[0]), tag.valueoffset, tag.count)

    def read_icc_profile(self) -> bytes | None:
        if not self._profile:
            return None
        url, start, length = self._profile
        return storage.read_ranges(url, [start], [start + length])[0]

    def compute_bounds(self) -> Box:
        """Return the bounding box of the stored full-resolution tiles."""
        full_level = self._levels[0]
        return rescale_box(Box.from_mask(full_level.lengths > 0), np.array(full_level.segment))

    def get_tile_byte_counts(self, rows: Array, columns: Array) -> Array:
        full_level = self._levels[0]
        byte_counts: Array = full_level.lengths[
            rows // full_level.segment[0], columns // full_level.segment[1]
        ]
        return byte_counts

    def read(self, level: int, box: Box) -> Array:
        return self.read_downsampled(level, box, 1)

    def prefetch_segments(self, level: int, boxes: list[Box]) -> Segments:
        return self._levels[level].prefetch_segments(boxes)

    def read_downsampled(self, level: int, box: Box, shrink: int) -> Array:
        tiff_level = self._levels[level]
        decoder_shrink = min(shrink, tiff_level.max_decoder_shrink)
        level_box = Box.from_shape(tiff_level.geometry.shape).to_grid_cells(decoder_shrink)
        decoded_box = box.scale(shrink // decoder_shrink) & level_box
        rgb = tiff_level.read(decoded_box, decoder_shrink)
        for segment_box in tiff_level.find_missing_boxes(decoded_box.scale(decoder_shrink)):
            frame = segment_box.to_grid_cells(decoder_shrink)
            overlap = frame & decoded_box
            if level and self._is_scanned(level, segment_box):
                fill_pixels = downsample_by_averaging(
                    self.read_from_finer_level(level, segment_box), decoder_shrink
                )
                rgb[overlap.get_relative_slices(decoded_box)] = fill_pixels[
                    overlap.get_relative_slices(frame)
                ]
            else:
                rgb[overlap.get_relative_slices(decoded_box)] = GLASS
        return downsample_by_averaging(rgb, shrink // decoder_shrink)

    def _is_scanned(self, level: int, box: Box) -> bool:
        full_box = rescale_box(box, np.array(self.header.get_downsample(level)))
        return self._levels[0].has_segments(full_box)


def _check_not_preview(page: Any) -> None:
    """Raise if `page` is the preview of a larger image in a SubIFD, as in camera raw files."""
    if page.is_reduced and any(child.imagewidth > page.imagewidth for child in page.pages or ()):
        raise SlideError(
            "its first image is only a preview of an image in a SubIFD, as in a camera raw file; "
            "export the full image as an RGB TIFF"
        )


def _check_orientation(pages: Sequence[Any]) -> None:
    """Raise for a rotated or mirrored page, whose coordinates depend on the viewer.

    Bio-Formats ignores the tag, Pillow transforms the image, and OpenSlide flips each tile in
    place unless it is a JPEG. No single interpretation matches the annotations of all of them.
    """
    for page in pages:
        if (orientation := int(page.tags.valueof("Orientation", 1))) in range(2, 9):
            raise SlideError(
                f"its TIFF Orientation tag is {orientation} (rotated or mirrored), which viewers "
                "interpret differently; save it with Orientation 1, for example with "
                "vips autorot, or keep the stored pixel order with tiffset -s 274 1"
            )


def _get_significant_bits(page: Any) -> int:
    """Return the significant bits from MaxSampleValue if it is 2**n - 1, else BitsPerSample."""
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    return color.infer_bit_depth(max_value) or int(np.max(page.bitspersample))
