"""Grouping of TIFF pages into images and pyramids, for every dialect except OME."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from wsi.errors import SlideError
from wsi.slides.readers import levels, metadata, scenes
from wsi.slides.readers.levels import Geometry, Pair
from wsi.slides.readers.tiff_level import get_palette_color
from wsi.slides.readers.tiff_page import get_page_shape, get_segment_shape
from wsi.types import Json

# Keys are values of the ResolutionUnit tag.
_UM_PER_RESOLUTION_UNIT = {2: metadata.UM_PER_INCH, 3: 1e4, 4: 1e3, 5: 1.0}
_NDPI_LENS_TAG = 65421
_SCENE = re.compile(r"(scene|region|scan)[ _#-]*\w{1,3}$", re.I)
_QPI_TYPE = re.compile(r"<ImageType>(\w+)</ImageType>")
_APERIO_TYPE = re.compile(r"^(label|macro) \d+x\d+|^(label|macro)\s*$", re.I | re.M)


class Level(NamedTuple):
    pages: Sequence[Any]
    """The tifffile pages: one, or one per channel."""
    geometry: Geometry


@dataclass(frozen=True, eq=False)
class TiffImage(scenes.ImageInfo):
    levels: Sequence[Level] = ()
    channel_labels: Sequence[Sequence[str]] = ()
    """Lists of channel names or colors, in order of priority."""
    bits: int | None = None
    error: SlideError | None = None
    """Raised only if this image is selected."""


@dataclass(eq=False)
class _PageStack:
    """Pages of equal size and type, and the pages of their reduced levels."""

    pages: list[Any]
    name: str
    reduced: list[Sequence[Any]] = field(default_factory=list)


def read_description(page: Any) -> str:
    return metadata.decode_text(page.tags.valueof("ImageDescription"))


def detect_dialect(page: Any) -> str:
    """Return the name of the TIFF dialect, given the first `page`."""
    text, software = read_description(page), metadata.decode_text(page.tags.valueof("Software"))
    signatures = {
        "ome-tiff": text.startswith("<") and re.search(r"<(\w+:)?OME[\s>]", text),
        "aperio": text.startswith("Aperio"),
        "hamamatsu": page.is_ndpi,
        "philips": software.startswith("Philips") and "DPUfsImport" in text,
        "qptiff": software.startswith("PerkinElmer-QPI"),
        "leica": "leica-microsystems.com/scn" in text,
        "trestle": software.startswith("MedScan"),
        "ventana": "<iScan" in metadata.decode_text(page.tags.valueof("XMP")),
    }
    return next((name for name, matches in signatures.items() if matches), "tiff")


def list_images(tiff: Any, dialect: str) -> list[TiffImage]:
    """Return the images that the pages of the tifffile.TiffFile `tiff` form."""
    pages = [page for page in tiff.pages if page.shape and not page.is_mask]
    if dialect == "philips" and (image := _build_philips_image(pages)):
        return [image]
    stacks = _attach_reduced_levels(_group_pages(pages, dialect), dialect)
    if dialect != "tiff":
        # A vendor file contains one scan; all other images are associated images.
        scans = [stack for stack in stacks if not scenes.is_associated_image_name(stack.name)]
        stacks = [max(scans, key=_rank_stack)] if scans else stacks
    return [_build_image(stack, dialect) for stack in stacks]


def _rank_stack(stack: _PageStack) -> tuple[bool, int]:
    return stack.pages[0].is_tiled, stack.pages[0].size


def _group_pages(pages: Iterable[Any], dialect: str) -> list[_PageStack]:
    groups = defaultdict(list)
    for page in pages:
        name = _get_page_name(page, dialect)
        # Other page names may denote channels or focal planes, so they do not split a group.
        group_name = name if scenes.is_associated_image_name(name) or _SCENE.search(name) else ""
        groups[page.shape, page.is_tiled, page.is_reduced, group_name].append(page)
    return [_PageStack(group, _get_page_name(group[0], dialect)) for group in groups.values()]


def _get_page_name(page: Any, dialect: str) -> str:
    text = read_description(page)
    if dialect == "hamamatsu":
        return "macro" if page.tags.valueof(_NDPI_LENS_TAG, 1) < 0 else ""
    if match := _QPI_TYPE.search(text) or _APERIO_TYPE.search(text):
        return str(match[match.lastindex or 0])
    page_name = metadata.decode_text(
        page.tags.valueof("PageName") or _parse_shaped_metadata(page).get("name")
    )
    return page_name or (text if re.fullmatch(r"[\w #.-]{1,40}", text) else "")


def _parse_shaped_metadata(page: Any) -> Json:
    """Return the array metadata that tifffile stores as JSON in the description of `page`."""
    with suppress(ValueError):
        if page.description.startswith("{"):
            return dict(json.loads(page.description))
    return {}


def _attach_reduced_levels(stacks: list[_PageStack], dialect: str) -> list[_PageStack]:
    """Return the full-resolution stacks, after attaching each reduced stack to its parent."""
    full_stacks: list[_PageStack] = []
    for stack in sorted(stacks, key=lambda stack: -stack.pages[0].imagewidth):
        page = stack.pages[0]
        parents = [
            full_stack for full_stack in full_stacks if _may_be_level(stack, full_stack, dialect)
        ]
        preceding = [full_stack for full_stack in parents if full_stack.pages[0].index < page.index]
        if parents:
            parent = max(preceding or parents[:1], key=lambda full_stack: full_stack.pages[0].index)
            parent.reduced.append(stack.pages)
        elif not page.is_reduced or all(
            scenes.is_associated_image_name(full_stack.name) for full_stack in full_stacks
        ):
            full_stacks.append(stack)
    return [stack for stack in stacks if stack in full_stacks]


def _may_be_level(stack: _PageStack, full_stack: _PageStack, dialect: str) -> bool:
    page, full_page = stack.pages[0], full_stack.pages[0]
    if scenes.is_associated_image_name(stack.name) or scenes.is_associated_image_name(
        full_stack.name
    ):
        return False
    if _SCENE.search(stack.name) and stack.name != full_stack.name and not page.is_reduced:
        return False
    # A page in strips in a tiled file is a thumbnail, but NDPI's small levels have no tiles.
    if page.is_tiled != full_page.is_tiled and dialect != "hamamatsu":
        return False
    downsamples = levels.find_padded_downsamples(
        get_page_shape(full_page), get_page_shape(page), get_segment_shape(page)
    )
    return bool(downsamples or _infer_geometry(full_page, page))


def _infer_geometry(full_page: Any, page: Any) -> Geometry | None:
    page_mpp, full_mpp = read_tagged_mpp(page), read_tagged_mpp(full_page)
    spacing = page_mpp[1] / full_mpp[1] if page_mpp and full_mpp else None
    return levels.infer_geometry(
        get_page_shape(full_page), get_page_shape(page), get_segment_shape(page), spacing
    )


def build_pyramid(pages: Sequence[Any], reduced: Iterable[Sequence[Any]] = ()) -> list[Level]:
    """Return the levels of `pages`, including SubIFDs and `reduced` pages of known downsample."""
    full_page = pages[0]
    levels_by_downsample = {
        1.0: Level(pages, Geometry.from_downsample(get_page_shape(full_page), 1))
    }
    for stack in (*zip(*(page.pages or () for page in pages), strict=False), *reduced):
        page = stack[0]
        has_same_channels = (
            len(stack) == len(pages) and page.samplesperpixel == full_page.samplesperpixel
        )
        if has_same_channels and (geometry := _infer_geometry(full_page, page)):
            levels_by_downsample.setdefault(geometry.downsample[1], Level(stack, geometry))
    return [levels_by_downsample[downsample] for downsample in sorted(levels_by_downsample)]


def _build_image(stack: _PageStack, dialect: str) -> TiffImage:
    page = stack.pages[0]
    mpp = read_tagged_mpp(page)
    if dialect == "aperio" and (
        mpp_fields := re.findall(r"\|\s*MPP\s*=([^|]*)", read_description(page))
    ):
        mpp = next(((size, size) for size in metadata.parse_numbers(mpp_fields[-1])), mpp)
    pyramid_levels = build_pyramid(stack.pages, stack.reduced)
    labels = (
        [_get_page_name(page, dialect) for page in stack.pages],
        list(map(get_palette_color, stack.pages)),
    )
    return TiffImage(
        stack.name,
        get_page_shape(page),
        mpp,
        tiled=page.is_tiled,
        pyramidal=len(pyramid_levels) > 1,
        levels=pyramid_levels,
        channel_labels=labels,
        error=_find_plane_error(stack.pages, dialect, labels),
    )


def _find_plane_error(
    pages: list[Any], dialect: str, labels: Sequence[Sequence[str]]
) -> SlideError | None:
    """Return an error if `pages` are several planes that are not declared as channels."""
    page = pages[0]
    imagej, shaped = page.parent.imagej_metadata or {}, _parse_shaped_metadata(page)
    sizes = dict(zip(shaped.get("axes", ""), shaped.get("shape", ()), strict=False))
    if (plane_count := max(page.imagedepth, imagej.get("slices", 1), sizes.get("Z", 1))) > 1:
        return scenes.make_multiple_planes_error(plane_count)
    if (time_count := max(imagej.get("frames", 1), sizes.get("T", 1))) > 1:
        return scenes.make_multiple_planes_error(time_count, "time points")
    channel_count = imagej.get("channels") or sizes.get("C") or sizes.get("S")
    has_rgb_names = any(
        {"red", "green", "blue"} == {name.lower() for name in names} for names in labels
    )
    has_palettes = len(set(map(get_palette_color, pages))) > 1
    are_channels = (
        channel_count == len(pages) or dialect == "qptiff" or has_rgb_names or has_palettes
    )
    if len(pages) == 1 or (are_channels and page.samplesperpixel == 1):
        return None
    if dialect != "tiff":
        return scenes.make_multiple_planes_error(len(pages))
    return scenes.make_multiple_planes_error(
        len(pages), "pages of equal size that are not declared as channels (a z-stack?)"
    )


def read_tagged_mpp(page: Any) -> Pair | None:
    """Return the (y, x) µm per pixel from the resolution tags of `page`, if they have a unit."""
    unit = _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit) or metadata.UM_PER_UNIT.get(
        (page.parent.imagej_metadata or {}).get("unit", "")
    )
    x, y = page.resolution
    return (unit / y, unit / x) if unit and x and y and "XResolution" in page.tags else None


def _build_philips_image(pages: list[Any]) -> TiffImage | None:
    """Return the scan of a Philips TIFF. Its padding is arbitrary, so spacings give downsamples."""
    root = metadata.parse_xml(read_description(pages[0]), "Philips")
    spacing_path = "Attribute[@Name='DICOM_PIXEL_SPACING']"
    level_path = "DataObject[@ObjectType='PixelDataRepresentation']"
    spacings = [
        metadata.parse_numbers(element.text)
        for element in root.iterfind(f".//{level_path}/{spacing_path}")
    ]
    tiled_pages = [page for page in pages if page.is_tiled]
    tiled_pages = [
        page
        for page in tiled_pages
        if not scenes.is_associated_image_name(_get_page_name(page, "philips"))
    ]
    if not (tiled_pages and spacings and all(len(pair) == 2 and all(pair) for pair in spacings)):
        return None
    # The spacing of the scan has more digits than that of its first level.
    all_spacings = [
        metadata.parse_numbers(element.text) for element in root.iterfind(f".//{spacing_path}")
    ]
    y, x = next(
        pair for pair in all_spacings if len(pair) == 2 and abs(pair[1] / spacings[0][1] - 1) < 0.1
    )
    full_shape = get_page_shape(tiled_pages[0])
    pyramid_levels = [
        Level([page], Geometry.from_downsample(full_shape, max(round(pair[1] / spacings[0][1]), 1)))
        for page, pair in zip(tiled_pages, spacings, strict=False)
    ]
    mpp = y * 1000, x * 1000
    return TiffImage(
        "", full_shape, mpp, tiled=True, pyramidal=len(pyramid_levels) > 1, levels=pyramid_levels
    )
