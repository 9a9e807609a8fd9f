"""Selection and naming of the scans among the images of a file."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from wsi import limits
from wsi.errors import SlideError
from wsi.slides.readers.levels import Pair, Shape, compute_downsample, is_proportional

_ASSOCIATED_TERM = r"(?:label|macro|overview|thumb(?:nail)?|preview|barcode|map)"
_ASSOCIATED_NAME = re.compile(rf"(?:slide[ _]?)?{_ASSOCIATED_TERM}(?:[ _]?image)?[ _\dx]*", re.I)
_ASSOCIATED_WORD = re.compile(rf"(?<![a-z]){_ASSOCIATED_TERM}(?:image)?(?![a-z])", re.I)
_SCAN_WORD = re.compile(r"scene|region|scan|(?<![\d.])(?:10|20|40|60|63|80|100) ?x(?! ?\d)", re.I)
_GENERIC_NAME = re.compile(r"(?:image|series|level|resolution|pyramid)?[\W_\d]*", re.I)
# Bio-Formats names an image "original.vsi - 20x" or "original.czi #2".
_FILE_PREFIX = re.compile(r"^.*\.\w{2,6} +[-#] *")
# Scans are made at 10x or more; overviews at 5x or less.
_MAX_SCAN_MPP = 1.2
_MIN_SCAN_AREA_FRACTION = 0.4
_MAX_PHOTOGRAPH_PX, _MAX_PHOTOGRAPH_AREA_FRACTION = 2048, 0.1
_EXTENT_TOLERANCE = 0.02
_MAX_NAME_LENGTH = 60


@dataclass(frozen=True, eq=False)
class ImageInfo:
    """One image in a file: a scan, a label, a macro photograph or a thumbnail."""

    name: str
    shape: Shape
    mpp: Pair | None
    tiled: bool
    pyramidal: bool

    @property
    def area(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def title(self) -> str:
        return _FILE_PREFIX.sub("", self.name)

    @property
    def plausible_mpp(self) -> float | None:
        low, high = limits.PLAUSIBLE_MPP
        return self.mpp[1] if self.mpp and low <= self.mpp[1] <= high else None


def is_associated_image_name(name: str) -> bool:
    """Return whether `name` is only a term for an associated image, such as "macro image"."""
    return bool(_ASSOCIATED_NAME.fullmatch(_FILE_PREFIX.sub("", name)))


def is_scan_name(name: str) -> bool:
    """Return whether `name` mentions a scene, a region or an objective magnification."""
    return bool(_SCAN_WORD.search(_FILE_PREFIX.sub("", name)))


def select_scans[P: ImageInfo](images: Sequence[P]) -> dict[str, P]:
    """Return the scans among `images`, keyed by names that are unique and valid in a file name."""
    candidates = [image for image in images if not is_associated_image_name(image.name)]
    if not candidates:
        names = ", ".join(image.name for image in images) or "no image"
        raise SlideError(f"it contains no scan, only: {names}; use the file with the scan")
    largest = max(candidates, key=lambda image: image.area)
    candidates = [
        other
        for other in candidates
        if other is largest or not _ASSOCIATED_WORD.search(other.title)
    ]
    candidates = _filter_by_resolution(candidates)
    min_area = _MIN_SCAN_AREA_FRACTION * max(image.area for image in candidates)
    main_image = max(
        candidates, key=lambda image: (image.tiled and image.area >= min_area, image.area)
    )
    candidates = [
        other
        for other in candidates
        if not (_is_photograph(other, main_image) or _is_reduced_copy(other, candidates))
    ]
    return dict(zip(_assign_names(candidates), candidates, strict=True))


def _filter_by_resolution[P: ImageInfo](images: list[P]) -> list[P]:
    """Drop labels and overviews from `images`: by pixel size, or by area if they have none."""
    pixel_sizes = [image.plausible_mpp for image in images if image.plausible_mpp]
    max_mpp = max(_MAX_SCAN_MPP, 1.5 * min(pixel_sizes, default=0))
    fine_images = [
        other for other in images if other.plausible_mpp and other.plausible_mpp <= max_mpp
    ]
    largest = max(fine_images or images, key=lambda image: image.area)
    uncalibrated = [other for other in images if not other.plausible_mpp]
    if not fine_images:
        min_area = _MIN_SCAN_AREA_FRACTION * largest.area
        return [
            other
            for other in uncalibrated
            if other.pyramidal or other.area >= min_area or is_scan_name(other.name)
        ]
    larger_images = [
        other
        for other in uncalibrated
        if other.area >= largest.area and other.tiled >= largest.tiled
    ]
    if larger_images and min(pixel_sizes) > _MAX_SCAN_MPP:
        return _filter_by_resolution(uncalibrated)
    named_scans = [other for other in uncalibrated if is_scan_name(other.name)]
    return [other for other in images if other in (*fine_images, *larger_images, *named_scans)]


def _is_photograph(image: ImageInfo, main_image: ImageInfo) -> bool:
    """Return whether `image` lacks the tiles, pyramid or size of the scan `main_image`."""
    lacks_pyramid = main_image.pyramidal and not (image.pyramidal or image.name)
    is_small = (
        max(image.shape) <= _MAX_PHOTOGRAPH_PX
        and image.area < _MAX_PHOTOGRAPH_AREA_FRACTION * main_image.area
    )
    is_unnamed_thumbnail = (
        is_small and not image.pyramidal and bool(_GENERIC_NAME.fullmatch(image.title))
    )
    lacks_tiles = image.tiled < main_image.tiled
    return (lacks_pyramid or is_unnamed_thumbnail or lacks_tiles) and not is_scan_name(image.name)


def _is_reduced_copy(image: ImageInfo, images: Sequence[ImageInfo]) -> bool:
    """Return whether `image` is a pyramid level that a converter wrote as a separate image."""
    larger_images = [
        full_image for full_image in images if is_proportional(full_image.shape, image.shape)
    ]
    return any(_is_copy_of(image, full_image, images) for full_image in larger_images)


def _is_copy_of(image: ImageInfo, full_image: ImageInfo, images: Sequence[ImageInfo]) -> bool:
    image_mpp, full_mpp = image.plausible_mpp, full_image.plausible_mpp
    is_unnamed = bool(_GENERIC_NAME.fullmatch(image.title)) and not image.pyramidal
    if not (image_mpp and full_mpp):
        return is_unnamed
    if image_mpp != full_mpp:
        extent_ratio = image_mpp * image.shape[1] / (full_mpp * full_image.shape[1])
        return abs(extent_ratio - 1) < _EXTENT_TOLERANCE
    # Some converters repeat the pixel size. Two integer reductions indicate levels, not scenes.
    smaller_shapes = [
        other.shape for other in images if is_proportional(full_image.shape, other.shape)
    ]
    integer_reductions = {
        shape
        for shape in smaller_shapes
        if compute_downsample(full_image.shape, shape)[0].is_integer()
    }
    return is_unnamed and len(integer_reductions) > 1 and image.shape in integer_reductions


def _assign_names(images: Sequence[ImageInfo]) -> list[str]:
    """Return a unique name for each of `images`, numbering them if necessary."""
    names = [
        re.sub(r"[^\w-]+", "_", image.title)[:_MAX_NAME_LENGTH].strip("_-") for image in images
    ]
    if all(names) and len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{name or 'scene'}_{number}" for number, name in enumerate(names, 1)]


def select_scene[T](scans_by_name: Mapping[str, T], scene: str | None) -> T:
    """Return the scan named `scene`, which must be None if there is only one."""
    if len(scans_by_name) == 1:
        check_no_scene(scene)
        return next(iter(scans_by_name.values()))
    if scene is None or scene not in scans_by_name:
        detail = "name one with scene=" if scene is None else f"none is called {scene!r}"
        raise SlideError(
            f"it contains {len(scans_by_name)} scenes ({', '.join(scans_by_name)}); {detail}"
        )
    return scans_by_name[scene]


def check_no_scene(scene: str | None) -> None:
    if scene is not None:
        raise SlideError(f"it contains one scan and no scene called {scene!r}; omit scene=")


def make_multiple_planes_error(
    count: int | str, description: str = "focal planes (a z-stack)"
) -> SlideError:
    """Return the error for a file with `count` planes of the type `description`."""
    return SlideError(f"it has {count} {description}; save one of them as a separate file")
