"""Reader for the tiles or strips of one TIFF page, using byte-range requests."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import zict

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import prefetch, tiff_codecs
from wsi.slides.readers.levels import Shape
from wsi.slides.readers.tiff_index import SegmentIndex
from wsi.types import Array

_MAX_GAP_BYTES = 4096
_MIN_CACHED_SEGMENT_PX = 2**22
# The halos of two adjacent tiles overlap in up to two rows or columns of segments.
_INNER_SEGMENTS = slice(2, -2)
_decoded_segments: zict.LRU[tuple[object, ...], Array] = zict.LRU(
    192 * 2**20, {}, weight=lambda _, pixels: pixels.nbytes
)


def get_page_shape(page: Any) -> Shape:
    return int(page.imagelength), int(page.imagewidth)


def get_segment_shape(page: Any) -> Shape:
    """Return the shape of a tile or strip of `page`."""
    if page.is_tiled:
        return int(page.tilelength), int(page.tilewidth)
    return int(page.rowsperstrip), int(page.imagewidth)


class _Segment(NamedTuple):
    """A tile or strip: its byte range in the file, and its position in the page's index."""

    offset: int
    length: int
    plane: int
    row: int
    column: int

    @property
    def stop(self) -> int:
        return self.offset + self.length


class PageReader:
    """A reader that keeps no file handle, and is therefore thread-safe."""

    def __init__(self, url: str, page: Any, is_aperio: bool) -> None:
        self.url, self.shape, self.segment = url, get_page_shape(page), get_segment_shape(page)
        if self.segment[0] * self.segment[1] > limits.WHOLE_IMAGE_PX:
            raise SlideError(
                f"its tiles or strips are over the limit of {limits.WHOLE_IMAGE_PX:,} pixels; "
                "save it as a tiled TIFF"
            )
        self.codec = tiff_codecs.select_codec(page, is_aperio)
        self._dtype, self._samples = page.dtype, page.samplesperpixel
        rows, columns = (
            -(-side // step) for side, step in zip(self.shape, self.segment, strict=True)
        )
        self.index = SegmentIndex(url, page, (rows, columns))

    def read(self, box: Box, shrink: int) -> Array:
        """Return `box` decoded at 1 / `shrink` as (y, x, sample); 0 where no segment is stored."""
        height, width = (side // shrink for side in self.segment)
        segments = self._list_segments(box, height, width)
        stored_segments = [segment for segment in segments if segment.length]
        is_covered = (
            len(stored_segments) == len(segments)
            and box & Box.from_shape(self.shape).to_grid_cells(shrink) == box
        )
        samples = (np.empty if is_covered else np.zeros)((*box.shape, self._samples), self._dtype)
        for segment, pixels in self._iterate_segments(stored_segments, shrink):
            top, left = segment.row * height - box.top, segment.column * width - box.left
            pixels = pixels[
                max(-top, 0) : len(samples) - top, max(-left, 0) : samples.shape[1] - left
            ]
            top, left, (rows, columns, channels) = max(top, 0), max(left, 0), pixels.shape
            samples[
                top : top + rows, left : left + columns, segment.plane : segment.plane + channels
            ] = pixels
        return self.codec.convert_samples(samples)

    def _list_segments(self, box: Box, height: int, width: int) -> list[_Segment]:
        """Return the segments, decoded to `height` by `width` pixels, that intersect `box`."""
        plane_count, row_count, column_count = self.index.shape
        rows = range(box.top // height, min(-(-box.bottom // height), row_count))
        columns = range(box.left // width, min(-(-box.right // width), column_count))
        if not (positions := list(product(range(plane_count), rows, columns))):
            return []
        offsets, lengths = self.index.look_up(
            np.ravel_multi_index(np.transpose(positions), self.index.shape)
        )
        return [
            _Segment(offset, length, *position)
            for offset, length, position in zip(
                offsets.tolist(), lengths.tolist(), positions, strict=True
            )
        ]

    def _iterate_segments(
        self, segments: list[_Segment], shrink: int
    ) -> Iterator[tuple[_Segment, Array]]:
        if self.segment[0] * self.segment[1] >= _MIN_CACHED_SEGMENT_PX:
            return ((segment, _fetch_cached_segment(self, segment, shrink)) for segment in segments)
        if self.codec.is_slow:
            return self._reuse_segments(segments, shrink)
        return self.fetch_segments(segments, shrink)

    def _reuse_segments(
        self, segments: list[_Segment], shrink: int
    ) -> Iterator[tuple[_Segment, Array]]:
        """Yield each of `segments` with its pixels, and cache those near the border."""
        rows, columns = sorted({s.row for s in segments}), sorted({s.column for s in segments})
        inner_rows, inner_columns = rows[_INNER_SEGMENTS], columns[_INNER_SEGMENTS]
        missing_segments = []
        for segment in segments:
            if (pixels := _decoded_segments.get((self, segment, shrink))) is None:
                missing_segments.append(segment)
            else:
                yield segment, pixels
        for segment, pixels in self.fetch_segments(missing_segments, shrink):
            if segment.row not in inner_rows or segment.column not in inner_columns:
                _decoded_segments[self, segment, shrink] = pixels
            yield segment, pixels

    def prefetch_segments(self, boxes: list[Box]) -> prefetch.Segments:
        """Return the stored bytes of the segments that intersect `boxes`, without decoding them."""
        if self.segment[0] * self.segment[1] >= _MIN_CACHED_SEGMENT_PX:
            return {}
        segments = {segment for box in boxes for segment in self._list_segments(box, *self.segment)}
        stored_segments = [segment for segment in segments if segment.length]
        return {
            self._get_key(segment): data
            for segment, data in self._request_segments(stored_segments)
        }

    def fetch_segments(
        self, segments: list[_Segment], shrink: int
    ) -> Iterator[tuple[_Segment, Array]]:
        """Yield each of `segments` with its pixels."""
        prefetched, missing_segments = prefetch.get_segments(), []
        for segment in segments:
            if (data := prefetched.get(self._get_key(segment))) is None:
                missing_segments.append(segment)
            else:
                yield segment, self._decode_segment(data, segment.row, segment.column, shrink)
        for segment, data in self._request_segments(missing_segments):
            yield segment, self._decode_segment(data, segment.row, segment.column, shrink)

    def _get_key(self, segment: _Segment) -> tuple[str, int, int]:
        return self.url, segment.offset, segment.length

    def _request_segments(self, segments: list[_Segment]) -> Iterator[tuple[_Segment, bytes]]:
        """Yield each of `segments` with its bytes, with one request per contiguous byte range."""
        runs: list[list[_Segment]] = []
        for segment in sorted(segments):
            if not runs or segment.offset - runs[-1][-1].stop > _MAX_GAP_BYTES:
                runs.append([])
            runs[-1].append(segment)
        starts = [run[0].offset for run in runs]
        stops = [max(segment.stop for segment in run) for run in runs]
        chunks = storage.read_ranges(self.url, starts, stops) if runs else []
        for run, start, stop, chunk in zip(runs, starts, stops, chunks, strict=True):
            if len(chunk) != stop - start:
                raise SlideError("the file is truncated, or its server does not serve byte ranges")
            for segment in run:
                yield segment, chunk[segment.offset - start : segment.stop - start]

    def _decode_segment(self, data: bytes, row: int, column: int, shrink: int) -> Array:
        height, width = self.segment
        top, left = row * height, column * width
        try:
            segment = self.codec.decode(data, row * self.index.shape[2] + column, shrink)
            if (
                segment.shape[0] * shrink < min(height, self.shape[0] - top)
                or segment.shape[1] * shrink < min(width, self.shape[1] - left)
                or segment.shape[2] * self.index.shape[0] != self._samples
            ):
                raise ValueError(f"it decodes to the shape {segment.shape}")
        except Exception as error:
            raise SlideError(
                f"the tile at x={left}, y={top} of the {self.shape[1]} x {self.shape[0]} level "
                f"is corrupt ({storage.describe_error(error)}); copy or scan the slide again"
            ) from None
        return segment[: height // shrink, : width // shrink]


@lru_cache(maxsize=3)
def _fetch_cached_segment(reader: PageReader, segment: _Segment, shrink: int) -> Array:
    """Decode a segment and cache it, because one large strip overlaps many analysis tiles."""
    return next(reader.fetch_segments([segment], shrink))[1]
