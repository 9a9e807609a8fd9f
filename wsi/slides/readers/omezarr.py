"""Reader for OME-Zarr pyramids, versions 0.1 to 0.5."""

from dataclasses import dataclass, replace
from itertools import chain, count, repeat, takewhile
from typing import Any

import numpy as np
import zarr

from wsi import limits, storage
from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.slides.readers import color, levels, metadata, ome, scenes
from wsi.slides.readers.levels import Geometry, Pair
from wsi.slides.readers.source import GLASS, Header, Source, rescale_box
from wsi.slides.readers.zarr_level import CANVAS_ORIGIN_ATTRIBUTE, ZarrLevel, make_incomplete_error
from wsi.types import Array, Json

_VERSIONS = ("0.1", "0.2", "0.3", "0.4", "0.5")
# A region contains tissue if this fraction of its pixels is between the two uint8 thresholds.
_MIN_TISSUE_FRACTION, _BLACK_THRESHOLD, _GLASS_THRESHOLD = 0.02, 30, 200


@dataclass(frozen=True, eq=False)
class _ZarrImage(scenes.ImageInfo):
    group: Any
    multiscale: Json
    ome_image: ome.OmeImage | None


def open_source(url: str, scene: str | None) -> Source:
    return storage.call_with_retries(
        url, lambda *_: OmeZarrSource(url, scenes.select_scene(_find_scans(url), scene))
    )


def list_scene_names(url: str) -> list[str]:
    return storage.call_with_retries(url, lambda *_: list(_find_scans(url)))


def open_arrays(url: str) -> list[Any]:
    """Return the Zarr array of every level of every scan."""
    return [
        image.group[dataset["path"]]
        for image in _find_scans(url).values()
        for dataset in image.multiscale["datasets"]
    ]


def _find_scans(url: str) -> dict[str, _ZarrImage]:
    """Return the scans in the Zarr hierarchy at `url`, by scene name."""
    root = zarr.open_group(storage.open_zarr_store(url), mode="r", use_consolidated=False)
    if "plate" in _get_ome_attributes(root):
        raise SlideError(
            "it is a multi-well plate, not a slide; pass the path of one of its images"
        )
    groups: list[Any] = [root]
    ome_images: list[ome.OmeImage] = []
    if "bioformats2raw.layout" in _get_ome_attributes(root):
        # Groups are requested by index, because a web server may not list directories.
        numbered_groups = (root.get(str(number)) for number in count())
        groups = list(takewhile(lambda group: group is not None, numbered_groups))
        if storage.path_exists(xml_url := f"{url}/OME/METADATA.ome.xml"):
            text = metadata.decode_text(storage.read_file(xml_url, limits.TABLE_BYTES))
            ome_images = ome.parse_images(metadata.parse_xml(text, "OME"))
        if len(groups) < max(len(ome_images), 1):
            raise make_incomplete_error(f"image {len(groups)}")
    descriptions = chain(ome_images, repeat(None))
    return scenes.select_scans(list(map(_parse_image, groups, descriptions, strict=False)))


def _get_ome_attributes(group: Any) -> Json:
    return dict(group.attrs.get("ome", group.attrs))


def _parse_image(group: Any, ome_image: ome.OmeImage | None) -> _ZarrImage:
    attributes = _get_ome_attributes(group)
    if "multiscales" not in attributes and "analysis" in attributes:
        attributes["multiscales"] = [_describe_stored_map(group, attributes["analysis"])]
    if not attributes.get("multiscales"):
        raise SlideError("this Zarr group has no OME multiscales; check that it is complete")
    multiscale = attributes["multiscales"][0]
    version = str(attributes.get("version") or multiscale.get("version") or _VERSIONS[0])
    if not version.startswith(_VERSIONS):
        raise SlideError(f"OME-Zarr version {version} is not supported; save it as 0.4 or 0.5")
    shape = ZarrLevel(group, multiscale["datasets"][0]["path"], _get_axes(multiscale)).shape
    name = (ome_image and ome_image.name) or multiscale.get("name") or ""
    mpp = _parse_pixel_size(multiscale) or (ome_image.mpp if ome_image else None)
    # Converters also write pyramids for labels, so only a calibrated one indicates a scan.
    pyramidal = len(multiscale["datasets"]) > 1 and bool(mpp)
    return _ZarrImage(str(name), shape, mpp, True, pyramidal, group, multiscale, ome_image)


def _describe_stored_map(group: Any, name: str) -> Json:
    """Return multiscale metadata for the RGB map `name` that `map_tiles` stored in `group`."""
    array = group.get(name)
    if array is None or array.shape[2:] != (3,) or array.dtype != np.uint8:
        raise SlideError("this map is not uint8 RGB; read it with results[slide].map(name)")
    axes = [{"name": axis, "unit": "micrometer"} for axis in "yx"]
    # The first coordinate is the center of the first pixel.
    scale = [2 * float(group[axis][0]) for axis in "yx"]
    transformations = [{"type": "scale", "scale": [*scale, 1]}]
    return {
        "axes": [*axes, {"name": "c"}],
        "datasets": [{"path": name, "coordinateTransformations": transformations}],
    }


def _get_axes(multiscale: Json) -> list[str]:
    """Return the axis names. They are always tczyx before version 0.3, and strings in 0.3."""
    axes = multiscale.get("axes", "tczyx")
    return [
        "c" if axis.get("type") == "channel" else axis["name"].lower()
        for axis in (axis if isinstance(axis, dict) else {"name": axis} for axis in axes)
    ]


def _compute_scale(multiscale: Json, dataset: Json) -> Array:
    """Return the (y, x) scale of `dataset`, including the transformations of `multiscale`."""
    transformations = [
        *dataset.get("coordinateTransformations", ()),
        *(multiscale.get("coordinateTransformations") or ()),
    ]
    axes = _get_axes(multiscale)
    scales = [
        np.ones(len(axes)),
        *(item["scale"] for item in transformations if item["type"] == "scale"),
    ]
    scale: Array = np.prod(scales, 0)[[axes.index("y"), axes.index("x")]]
    return scale


def _parse_pixel_size(multiscale: Json) -> Pair | None:
    axes = [axis for axis in multiscale.get("axes", ()) if isinstance(axis, dict)]
    units = {axis["name"].lower(): axis.get("unit", "") for axis in axes}
    y, x = (
        float(size) * metadata.UM_PER_UNIT.get(units.get(axis, ""), 0)
        for axis, size in zip(
            "yx", _compute_scale(multiscale, multiscale["datasets"][0]), strict=True
        )
    )
    return (y, x) if x and y else None


class OmeZarrSource(Source):
    """One multiscale image. Missing chunks of reduced levels are computed from finer levels."""

    def __init__(self, url: str, image: _ZarrImage) -> None:
        self._url = url
        multiscale, datasets = image.multiscale, image.multiscale["datasets"]
        stored_levels = [
            ZarrLevel(image.group, dataset["path"], _get_axes(multiscale)) for dataset in datasets
        ]
        full_level = stored_levels[0]
        full_level.check_layout()
        self._levels, geometries = [full_level], [Geometry.from_downsample(full_level.shape, 1)]
        for level, dataset in zip(stored_levels[1:], datasets[1:], strict=True):
            spacing = (
                _compute_scale(multiscale, dataset) / _compute_scale(multiscale, datasets[0])
            )[1]
            if geometry := levels.infer_geometry(
                full_level.shape, level.shape, level.chunk_shape, float(spacing)
            ):
                self._levels.append(level)
                geometries.append(geometry)
        header = Header.from_levels("ome-zarr", geometries, image.mpp, full_level.chunk_shape)
        origin = image.group.attrs.get(CANVAS_ORIGIN_ATTRIBUTE, header.origin)
        self.header = replace(header, origin=tuple(origin))
        omero_channels = _get_ome_attributes(image.group).get("omero", {}).get("channels", [])
        labels = [
            [str(channel.get(key, "")) for channel in omero_channels] for key in ("label", "color")
        ]
        self._channels = color.find_rgb_channels(full_level.channels, *labels)
        declared_bits = (image.ome_image and image.ome_image.bits) or _infer_display_bits(
            omero_channels
        )
        self.bits = min(declared_bits or full_level.bits, full_level.bits)

    def read(self, level: int, box: Box) -> Array:
        rgb, missing_boxes = self._read_stored_pixels(level, box)
        for chunk_box in missing_boxes:
            overlap = chunk_box & box
            if level:
                rgb[overlap.get_relative_slices(box)] = self.read_from_finer_level(
                    level, chunk_box
                )[overlap.get_relative_slices(chunk_box)]
            else:
                self._check_chunk_is_blank(chunk_box)
                rgb[overlap.get_relative_slices(box)] = GLASS
        return rgb

    def _read_stored_pixels(self, level: int, box: Box) -> tuple[Array, list[Box]]:
        """Return the RGB pixels of `box` in `level`, and the boxes of its missing chunks."""
        zarr_level = self._levels[level]
        samples = storage.call_with_retries(self._url, lambda *_: zarr_level.read(box))
        missing_boxes = zarr_level.find_missing_boxes(self._url, box, samples)
        if self._channels != list(range(zarr_level.channels)):
            samples = samples[..., self._channels]
        return np.ascontiguousarray(color.to_rgb(samples, self.bits)), missing_boxes

    def _check_chunk_is_blank(self, chunk_box: Box) -> None:
        """Raise if a reduced level shows tissue in `chunk_box`, a missing full-resolution chunk."""
        for level, shape in enumerate(self.header.shapes[1:], 1):
            reduced_box = rescale_box(chunk_box, np.divide(1, self.header.get_downsample(level)))
            # The border may include pixels of neighboring chunks.
            reduced_box = reduced_box.expand(-2) & Box.from_shape(shape)
            if reduced_box.is_empty:
                return
            rgb, missing_boxes = self._read_stored_pixels(level, reduced_box)
            is_tissue = (rgb.max(2) > _BLACK_THRESHOLD) & (rgb.min(2) < _GLASS_THRESHOLD)
            if is_tissue.mean() > _MIN_TISSUE_FRACTION:
                raise self._levels[0].make_missing_chunk_error(chunk_box)
            if not missing_boxes:
                return


def _infer_display_bits(channels: list[Json]) -> int | None:
    """Return the bit depth that the OMERO display range of `channels` implies, if any."""
    max_value = max((channel.get("window", {}).get("max", 0) for channel in channels), default=0)
    return color.infer_bit_depth(int(max_value))
