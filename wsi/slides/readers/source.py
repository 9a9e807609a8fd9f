"""The interface of all slide readers: a pyramid of 8-bit RGB levels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np

from wsi.imaging.boxes import Box
from wsi.slides.readers import color
from wsi.slides.readers.levels import Geometry, Pair, Shape, compute_downsample
from wsi.slides.readers.prefetch import Segments
from wsi.types import Array

GLASS = color.GLASS


@dataclass(frozen=True)
class Header:
    """The metadata of a slide that is available without reading pixels. Pairs are (y, x)."""

    format: str
    shapes: tuple[Shape, ...]
    declared_mpp: Pair | None
    downsamples: tuple[Pair, ...] = field(default=(), repr=False)
    """The downsample of each level. If empty, it is derived from `shapes`."""
    tile: Shape = field(default=(1, 1), repr=False)
    """The shape of a stored tile, strip or chunk at full resolution."""
    origin: Shape = field(default=(0, 0), repr=False)
    """The position of the slide on the scanner's canvas, as in OpenSlide's bounds."""
    has_slow_decoder: bool = field(default=False, repr=False)
    """Whether decoding is so slow that the reader caches the tiles at the border of each read."""

    @classmethod
    def from_levels(
        cls, format_name: str, levels: Sequence[Geometry], mpp: Pair | None, tile_shape: Shape
    ) -> Header:
        shapes, downsamples = zip(*levels, strict=True)
        return cls(format_name, shapes, mpp, downsamples, tile_shape)

    def get_downsample(self, level: int) -> Pair:
        """Return the (y, x) number of full-resolution pixels per pixel of `level`."""
        if self.downsamples:
            return self.downsamples[level]
        return compute_downsample(self.shapes[0], self.shapes[level])


class Source(ABC):
    """An open file, safe to read from several threads."""

    header: Header
    bits: int = 8
    """The significant bits of a stored sample."""
    companions: Sequence[str] = ()
    """The other files and directories from which the slide is read."""
    warnings: Sequence[str] = ()
    """Messages about the file for the user."""
    is_remote = False
    """Whether reads wait for a network, so that concurrent reads are faster."""
    is_picklable = False
    """Whether a pickled copy is small, and reads pixels without opening the file again."""

    @abstractmethod
    def read(self, level: int, box: Box) -> Array:
        """Return `box`, which must be inside `level`, as uint8 (y, x, 3)."""

    def read_downsampled(self, level: int, box: Box, shrink: int) -> Array:
        """Return `box` of `level` downsampled by `shrink`. `box` is in downsampled pixels."""
        source_box = box.scale(shrink) & Box.from_shape(self.header.shapes[level])
        return downsample_by_averaging(self.read(level, source_box), shrink)

    def prefetch_segments(self, level: int, boxes: list[Box]) -> Segments:
        """Fetch the stored bytes of `boxes`, inside `level`, if the format can use them later."""
        return {}

    def read_from_finer_level(self, level: int, box: Box) -> Array:
        """Compute `box` of `level` by downsampling the next finer level."""
        ratio = np.divide(self.header.get_downsample(level), self.header.get_downsample(level - 1))
        finer_box = rescale_box(box, ratio)
        clipped_box = finer_box & Box.from_shape(self.header.shapes[level - 1])
        if clipped_box.is_empty:
            return np.full((*box.shape, 3), GLASS, np.uint8)
        rgb = _pad_to_shape(self.read(level - 1, clipped_box), finer_box.shape)
        resized: Array = cv2.resize(rgb, box.shape[::-1], interpolation=cv2.INTER_AREA)
        return resized

    def get_tile_byte_counts(self, rows: Array, columns: Array) -> Array:
        """Return the byte count of the tile at each full-resolution position, or 0 if unknown."""
        return np.zeros(np.broadcast_shapes(rows.shape, columns.shape))

    def read_icc_profile(self) -> bytes | None:
        """Return the embedded ICC profile, if any."""
        return None

    @cached_property
    def to_srgb(self) -> Callable[[Array], Array]:
        return color.make_srgb_converter(self.read_icc_profile())

    @cached_property
    def level_validity(self) -> dict[int, bool]:
        """The cached validation result of each reduced level."""
        return {}

    @cached_property
    def patch_validity(self) -> dict[tuple[int, int, int], bool]:
        """The cached validation result of each patch, by level, row and column."""
        return {}


class CroppedSource(Source):
    """The scanned part of a larger canvas. QuPath's coordinates have the same origin."""

    def __init__(self, canvas: Source, bounds: Box) -> None:
        self._canvas, self.bits, self.companions = canvas, canvas.bits, canvas.companions
        header, self.is_picklable = canvas.header, canvas.is_picklable
        downsamples = tuple(map(header.get_downsample, range(len(header.shapes))))
        boxes = [
            rescale_box(bounds, np.divide(1, downsample)) & Box.from_shape(shape)
            for shape, downsample in zip(header.shapes, downsamples, strict=True)
        ]
        self._boxes = boxes[: next((i for i, box in enumerate(boxes) if box.is_empty), None)]
        shapes = tuple(box.shape for box in self._boxes)
        self.header = replace(header, shapes=shapes, downsamples=downsamples, origin=bounds[:2])

    def read(self, level: int, box: Box) -> Array:
        return self._canvas.read(level, box.translate(*self._boxes[level][:2]))

    def prefetch_segments(self, level: int, boxes: list[Box]) -> Segments:
        origin = self._boxes[level][:2]
        return self._canvas.prefetch_segments(level, [box.translate(*origin) for box in boxes])

    def read_downsampled(self, level: int, box: Box, shrink: int) -> Array:
        top, left = self._boxes[level][:2]
        if top % shrink or left % shrink:
            return super().read_downsampled(level, box, shrink)
        return self._canvas.read_downsampled(
            level, box.translate(top // shrink, left // shrink), shrink
        )

    def get_tile_byte_counts(self, rows: Array, columns: Array) -> Array:
        top, left = self.header.origin
        return self._canvas.get_tile_byte_counts(rows + top, columns + left)

    def read_icc_profile(self) -> bytes | None:
        return self._canvas.read_icc_profile()


def crop_source(canvas: Source, bounds: Box) -> Source:
    """Return the part of `canvas` inside `bounds`, or all of it if `bounds` is empty."""
    canvas_box = Box.from_shape(canvas.header.shapes[0])
    bounds &= canvas_box
    return canvas if bounds == canvas_box or bounds.is_empty else CroppedSource(canvas, bounds)


def rescale_box(box: Box, ratio: Array) -> Box:
    """Multiply `box` by the (y, x) `ratio` and round it to integer coordinates."""
    return Box(*np.floor(np.tile(ratio, 2) * box + 0.5).astype(int).tolist())


def downsample_by_averaging(rgb: Array, shrink: int) -> Array:
    """Downsample `rgb` by averaging blocks of `shrink` pixels, replicating the last edges."""
    if shrink == 1:
        return rgb
    output_box = Box.from_shape(rgb.shape).to_grid_cells(shrink)
    rgb = _pad_to_shape(rgb, output_box.scale(shrink).shape)
    means: Array = cv2.resize(rgb, output_box.shape[::-1], interpolation=cv2.INTER_AREA)
    return means


def _pad_to_shape(rgb: Array, shape: Shape) -> Array:
    """Pad `rgb` to `shape` by replicating its last row and column."""
    rows, columns = shape[0] - rgb.shape[0], shape[1] - rgb.shape[1]
    if rows or columns:
        rgb = cv2.copyMakeBorder(rgb, 0, rows, 0, columns, cv2.BORDER_REPLICATE)
    return rgb
