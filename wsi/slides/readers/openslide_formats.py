"""Reader for DICOM, MRXS and the other formats that OpenSlide decodes."""

import re
from collections.abc import Sequence
from os.path import dirname
from typing import Any

import numpy as np

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import dicom, levels, metadata, scenes
from wsi.slides.readers.color import to_rgb
from wsi.slides.readers.levels import Geometry
from wsi.slides.readers.source import Header, Source, crop_source
from wsi.types import Array

_BLOCK_PX = 512
_FOCAL_PLANES_PROPERTY = "hamamatsu.NoLayers"
_HAMAMATSU_PART = re.compile(
    r"^(?:ImageFile[^=]*|MapFile|MacroImage|OptimisationFile)=(.+?)\s*$", re.M
)


def open_source(path: str, scene: str | None) -> Source:
    """Open the local file at `path` with OpenSlide, cropped to its scanned area."""
    scenes.check_no_scene(scene)
    check_local(path)
    companion_paths = list_companions(path)
    # OpenSlide would report only an unknown format. The first companion is always required.
    if companion_paths and not storage.path_exists(companion_paths[0]):
        name = storage.get_file_name(companion_paths[0])
        raise SlideError(
            f"its pixels are in {name}, which is not found in its directory; copy it too"
        )
    canvas = OpenSlideSource(path)
    canvas.companions = companion_paths
    return crop_source(canvas, canvas.get_bounds())


def open_dicom(path: str, scene: str | None) -> Source:
    """Open the DICOM slide that `path` names: a directory, a DICOMDIR or any of its files."""
    scenes.check_no_scene(scene)
    if not storage.is_local(path):
        raise SlideError(
            "a DICOM slide or directory is read from a local disk only; use wsi convert there"
        )
    if not (instances := dicom.find_series(path)):
        raise SlideError(
            "it is not a slide: it contains no DICOM whole-slide pyramid; pass a slide file"
        )
    source = OpenSlideSource(instances[0].path, instances)
    source.companions = [
        file.path for file in instances if path not in (file.path, dirname(file.path))
    ]
    return source


def check_local(url: str) -> None:
    if not storage.is_local(url):
        raise SlideError("this format is read from a local disk only; use wsi convert there")


def list_companions(url: str) -> list[str]:
    """Return the data directory of an MRXS, or the image files of a VMS or VMU."""
    if url.lower().endswith(".mrxs"):
        return [url[: -len(".mrxs")]]
    if url.lower().endswith((".vms", ".vmu")):
        index = metadata.decode_text(storage.read_file(url, limits.TABLE_BYTES))
        return [storage.resolve_location(name, url) for name in _HAMAMATSU_PART.findall(index)]
    return []


class OpenSlideSource(Source):
    def __init__(self, path: str, instances: Sequence[dicom.Instance] = ()) -> None:
        import openslide

        try:
            self._slide: Any = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            if "TotalPixelMatrixFocalPlanes" in str(error):
                raise scenes.make_multiple_planes_error("several") from None
            raise
        properties = self._slide.properties
        if self._get_number(_FOCAL_PLANES_PROPERTY) > 1:
            raise scenes.make_multiple_planes_error(properties[_FOCAL_PLANES_PROPERTY])
        y, x = (self._get_number(f"openslide.mpp-{axis}") for axis in "yx")
        geometry_by_level = self._infer_geometries(instances)
        self._levels = sorted(
            geometry_by_level, key=lambda level: geometry_by_level[level].downsample
        )
        geometries = [geometry_by_level[level] for level in self._levels]
        mpp = (y, x) if x and y else None
        self.header = Header.from_levels(
            properties["openslide.vendor"], geometries, mpp, self._get_tile_shape()
        )

    def _get_number(self, name: str, default: float = 0) -> float:
        return float(self._slide.properties.get(name, default))

    def _get_tile_shape(self) -> levels.Shape:
        height, width = (
            self._get_number(f"openslide.level[0].tile-{name}", 1) for name in ("height", "width")
        )
        return int(height), int(width)

    def _infer_geometries(self, instances: Sequence[dicom.Instance]) -> dict[int, Geometry]:
        """Return the geometry of each usable OpenSlide level.

        OpenSlide derives downsamples from level sizes, which may be padded in DICOM, so the pixel
        spacings of `instances` are used where available.
        """
        shapes = [(height, width) for width, height in self._slide.level_dimensions]
        full_shape = shapes[0]
        if not instances:
            return {
                level: Geometry(shape, levels.compute_downsample(full_shape, shape))
                for level, shape in enumerate(shapes)
            }
        spacings = dicom.group_spacings(instances)
        full_spacing = min(spacings.get(full_shape, [0]))
        geometries = {0: Geometry.from_downsample(full_shape, 1)}
        for level, shape in enumerate(shapes[1:], 1):
            spacing, *other_spacings = spacings.get(shape, [0])
            geometry = levels.infer_geometry(
                full_shape, shape, self._get_tile_shape(), full_spacing and spacing / full_spacing
            )
            if geometry and not other_spacings:
                geometries[level] = geometry
        return geometries

    def get_bounds(self) -> Box:
        names = ("y", "x", "height", "width")
        top, left, *shape = (int(self._get_number(f"openslide.bounds-{name}")) for name in names)
        return Box.from_shape(tuple(shape)).translate(top, left)

    def read_icc_profile(self) -> bytes | None:
        profile = self._slide.color_profile
        return bytes(profile.tobytes()) if profile else None

    def read(self, level: int, box: Box) -> Array:
        # OpenSlide positions a read in full-resolution pixels and interpolates the fractional
        # offset. Reading fixed blocks makes a pixel's value independent of `box`.
        rgb = np.empty((*box.shape, 3), np.uint8)
        level = self._levels[level]
        scale = self._slide.level_downsamples[level]
        for block in (box if scale.is_integer() else box.align_to_grid(_BLOCK_PX)).iterate_blocks(
            _BLOCK_PX
        ):
            corner = round(block.left * scale), round(block.top * scale)
            pixels = np.asarray(self._slide.read_region(corner, level, block.shape[::-1]))
            overlap = block & box
            rgb[overlap.get_relative_slices(box)] = to_rgb(
                pixels[overlap.get_relative_slices(block)]
            )
        return rgb
