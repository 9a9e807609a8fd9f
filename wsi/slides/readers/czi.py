"""Reader for Zeiss CZI files. czifile parses the directory and decodes the subblocks.

OpenSlide rejects JPEG XR subblocks and every T, B or Z dimension, even of size 1.
"""

import operator
import weakref
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import combinations
from typing import Any
from xml.etree.ElementTree import Element

import czifile
import numpy as np

from wsi import limits
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import color, metadata, scenes
from wsi.slides.readers.levels import Geometry, Pair
from wsi.slides.readers.source import GLASS, Header, Source, crop_source
from wsi.types import Array

_COLOR_PIXEL_TYPES = ("BGR24", "BGR48", "BGRA32")
# czifile lists the color samples as S, and stores the scene and mosaic indices separately.
_IN_PLANE_DIMENSIONS = "YXS"
_DIMENSION_NAMES = {"Z": "focal planes (a z-stack)", "T": "time points", "C": "channels"}
_CACHED_SUBBLOCK_COUNT = 4


def open_source(path: str, scene: str | None) -> Source:
    """Open `scene` of the local CZI file at `path`."""
    canvas = CziSource(path)
    return crop_source(canvas, scenes.select_scene(canvas.get_scene_bounds(), scene))


def list_scene_names(path: str) -> list[str]:
    """Return the scene names of the local CZI file at `path`."""
    return list(CziSource(path).get_scene_bounds())


class CziSource(Source):
    """The mosaic of all scenes, with its origin at the top left corner of the subblocks."""

    def __init__(self, path: str) -> None:
        self._file = czifile.CziFile(path)
        weakref.finalize(self, self._file.close)
        self._file.set_lock(True)
        # Subblocks with a higher mosaic index are drawn on top.
        entries = sorted(_read_directory(self._file), key=lambda entry: entry.mosaic_index)
        _check_single_color_plane(entries)
        self._downsamples = _find_common_downsamples(entries)
        self._origin = np.min([_select_yx(entry, entry.start) for entry in entries], axis=0)
        self._entries = [
            [entry for entry in entries if _get_downsample(entry) == downsample]
            for downsample in self._downsamples
        ]
        self._boxes = [np.array(list(map(self._get_box, level))) for level in self._entries]
        shape = tuple(self._boxes[0][:, 2:].max(axis=0).tolist())
        geometries = [
            Geometry.from_downsample(shape, downsample) for downsample in self._downsamples
        ]
        root = metadata.parse_xml(metadata.decode_text(self._file.metadata()), "CZI")
        self.header = Header.from_levels("zeiss", geometries, _parse_mpp(root), (1, 1))
        self.bits = 8 * entries[0].dtype.itemsize
        if self.bits > 8:
            bit_count = root.findtext("Metadata/Information/Image/ComponentBitCount")
            self.bits = min(int(bit_count or self.bits), self.bits)

    def _get_box(self, entry: Any) -> Box:
        """Return the box of the subblock `entry`, in pixels of its own level."""
        corner = (_select_yx(entry, entry.start) - self._origin) / _get_downsample(entry)
        top, left = np.floor(corner + 0.5).astype(int).tolist()
        return Box.from_shape(_select_yx(entry, entry.stored_shape)).translate(top, left)

    def get_scene_bounds(self) -> dict[str, Box]:
        """Return the full-resolution bounding box of each scene, by name."""
        indices = np.array([entry.scene_index for entry in self._entries[0]])
        bounds = [Box.from_boxes(self._boxes[0][indices == index]) for index in np.unique(indices)]
        # Scenes whose boxes overlap would each count some of the other's tissue.
        if len(bounds) > 1 and all((a & b).is_empty for a, b in combinations(bounds, 2)):
            return {f"scene_{number}": box for number, box in enumerate(bounds, 1)}
        return {"": Box.from_boxes(self._boxes[0])}

    def read(self, level: int, box: Box) -> Array:
        rgb = np.full((*box.shape, 3), GLASS, np.uint8)
        for index in _find_intersecting_boxes(self._boxes[level], box):
            pixels = _decode_subblock(self, level, index)
            frame = Box.from_shape(pixels.shape).translate(*self._boxes[level][index, :2].tolist())
            overlap = frame & box
            rgb[overlap.get_relative_slices(box)] = pixels[overlap.get_relative_slices(frame)]
        if level:
            # Reduced subblocks contain a fill color, often black, where nothing was scanned.
            rgb[~self._compute_coverage(level, box)] = GLASS
        return rgb

    def _compute_coverage(self, level: int, box: Box) -> Array:
        """Return which pixels of `box` in `level` have their center in a scanned subblock."""
        boxes = np.floor(self._boxes[0] / self._downsamples[level] + 0.5).astype(int)
        is_covered = np.zeros(box.shape, np.bool_)
        for index in _find_intersecting_boxes(boxes, box):
            is_covered[(Box(*boxes[index].tolist()) & box).get_relative_slices(box)] = True
        return is_covered

    def decode_subblock(self, level: int, index: int) -> Array:
        """Return subblock `index` of `level` as uint8 (y, x, 3)."""
        samples = self._entries[level][index].read_segment_data(self._file).data()
        return color.to_uint8(samples.reshape(samples.shape[-3:])[..., :3], self.bits)


_decode_subblock = lru_cache(maxsize=_CACHED_SUBBLOCK_COUNT)(CziSource.decode_subblock)


def _read_directory(file: Any) -> Sequence[Any]:
    """Return all directory entries. `subblock_directory` would omit those that are unreadable."""
    position = file.header.directory_position
    segment = czifile.CziSegment(file, position).data() if 0 < position < file.filesize else None
    if not isinstance(segment, czifile.CziSubBlockDirectorySegmentData) or not segment.entries:
        raise SlideError("the CZI file is truncated or has no subblock directory; copy it again")
    if file.header.file_part or any(entry.file_part for entry in segment.entries):
        raise SlideError("multi-file CZI is not supported; save it as one file")
    return segment.entries


def _check_single_color_plane(entries: Sequence[Any]) -> None:
    """Raise unless every scene is one color plane. Dimensions of size 1 are allowed."""
    indices: dict[tuple[int, str], set[int]] = defaultdict(set)
    for entry in entries:
        if entry.pixel_type.name not in _COLOR_PIXEL_TYPES:
            raise SlideError(
                f"its CZI pixel type is {entry.pixel_type.name}, as in fluorescence; "
                "use a brightfield image in RGB"
            )
        if np.prod(_select_yx(entry, entry.stored_shape)) > limits.WHOLE_IMAGE_PX:
            raise SlideError(
                f"a CZI subblock is over the limit of {limits.WHOLE_IMAGE_PX:,} pixels; "
                "save it as a tiled TIFF"
            )
        for dimension, start, stop in zip(entry.dims, entry.start, entry.stop, strict=True):
            if dimension not in _IN_PLANE_DIMENSIONS:
                indices[entry.scene_index, dimension].update(range(start, stop))
    for (_, dimension), values in indices.items():
        if len(values) > 1:
            description = _DIMENSION_NAMES.get(dimension, f"planes along dimension {dimension}")
            raise scenes.make_multiple_planes_error(len(values), description)


def _find_common_downsamples(entries: Sequence[Any]) -> list[int]:
    """Return the downsamples that every scene has, in ascending order and starting with 1."""
    downsamples_by_scene = defaultdict(set)
    for entry in entries:
        downsamples_by_scene[entry.scene_index].add(_get_downsample(entry))
    downsamples = sorted(reduce(operator.and_, downsamples_by_scene.values()))
    if downsamples[:1] != [1]:
        raise SlideError("a CZI scene has no full-resolution subblocks; export it again")
    return downsamples


def _select_yx(entry: Any, values: Sequence[int]) -> tuple[int, int]:
    """Return the Y and X elements of `values`, which has one element per dimension of `entry`."""
    return values[entry.dims.index("Y")], values[entry.dims.index("X")]


def _get_downsample(entry: Any) -> int:
    """Return the downsample of `entry` from its longer side, which has less rounding error."""
    size, stored_size = (
        max(_select_yx(entry, shape)) for shape in (entry.shape, entry.stored_shape)
    )
    return round(size / stored_size)


def _parse_mpp(root: Element) -> Pair | None:
    y, x = (
        metadata.parse_numbers(
            root.findtext(f"Metadata/Scaling/Items/Distance[@Id='{axis}']/Value")
        )
        for axis in "YX"
    )
    # Values are in meters. Rounding removes the binary error of the conversion.
    return (round(y[0] * 1e6, 12), round(x[0] * 1e6, 12)) if any(y) and any(x) else None


def _find_intersecting_boxes(boxes: Array, box: Box) -> list[int]:
    """Return the indices of the rows of `boxes`, shaped (n, 4), that intersect `box`."""
    intersects = (boxes[:, :2] < box[2:]).all(axis=1) & (boxes[:, 2:] > box[:2]).all(axis=1)
    return np.flatnonzero(intersects).tolist()
