"""Selection and validation of the annotated regions of a slide, by class."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import shapely

from wsi.errors import SlideError
from wsi.imaging.polygons import extract_polygons
from wsi.io.annotations import class_names
from wsi.io.annotations.annotation import IGNORE, Annotation
from wsi.io.annotations.annotation_files import read_annotations
from wsi.slides.slide import Slide
from wsi.types import Array

# An outline may cross the slide's edge. A lower fraction indicates another slide or scale.
MIN_FRACTION_ON_SLIDE = 0.5
# A total area below both limits (a few cells, and a fraction of the image) indicates a wrong scale.
MIN_AREA_UM2 = 625.0
_MIN_SLIDE_FRACTION = 0.05
# The range of coordinates normalized to 0..1, with a margin for outlines that cross the edge.
_UNIT_SQUARE = shapely.box(-0.5, -0.5, 1.5, 1.5)
_MAX_DIRECT_UNION_COUNT = 16
_UNITS_HINT = "coordinates must be full-resolution pixels"


class Regions(NamedTuple):
    """One geometry per class, with warnings about the class names."""

    classes: dict[str, shapely.Geometry]
    warnings: list[str]
    remaining_area: shapely.Geometry | None = None
    """The slide minus the exclusions, if there are exclusions but no regions."""
    exclusion: shapely.Geometry | None = None
    """The union of the excluded areas, which `classes` lack already."""
    absent_class: str | None = None
    """The requested class if a model found none of it, so that there is nothing to analyze."""

    @property
    def extent(self) -> shapely.Geometry | None:
        """The area to analyze, or None for the entire slide."""
        return merge_polygons(list(self.classes.values())) if self.classes else self.remaining_area


def read_regions(
    url: str | None,
    slide: Slide,
    include: Sequence[str] = (),
    exclude: Sequence[str] = (),
    viewer_annotations: Sequence[Annotation] = (),
) -> Regions:
    """Read the regions of a slide from an annotation file.

    Parameters
    ----------
    url
        GeoJSON, or ASAP or ImageScope XML, in full-resolution pixels.
    slide
        The annotated slide.
    include
        The classes to analyze, including their derived classes. By default, every class.
    exclude
        The classes to subtract, in addition to QuPath's ``Ignore*``.
    viewer_annotations
        Areas drawn in the viewer, which are appended to those of the file.

    Raises
    ------
    SlideError
        If no area remains, a class name appears to be misspelled, or the scale is wrong.
    """
    areas = [area for area in read_annotations(url, slide) if area.has_area] if url else []
    slide_box = shapely.box(0, 0, slide.width, slide.height)
    if not url and all(area.label == IGNORE for area in viewer_annotations):
        exclusion = shapely.union_all([area.geometry for area in viewer_annotations])
        return Regions(
            {}, [], extract_polygons(slide_box - exclusion) if viewer_annotations else None
        )
    try:
        if url and not areas:
            raise SlideError(
                "the file contains no annotated area; export annotations, not detections"
            )
        return select_regions([*areas, *viewer_annotations], slide, include, exclude, is_drawn=True)
    except SlideError as error:
        raise SlideError(f"{url or slide.url}: {error}") from None


def select_regions(
    areas: list[Annotation],
    slide: Slide,
    include: Sequence[str],
    exclude: Sequence[str],
    *,
    is_drawn: bool,
) -> Regions:
    """Merge `areas` by class; see `read_regions`. Their scale is checked only if `is_drawn`."""
    warnings = check_class_names(areas, [*include, *exclude])
    geometry_by_class, exclusion = _select_classes(areas, include, exclude)
    if is_drawn:
        _check_scale(geometry_by_class, slide)
    slide_box, classes = shapely.box(0, 0, slide.width, slide.height), {}
    for name, geometry in geometry_by_class.items():
        clipped = geometry if slide_box.covers(geometry.envelope) else geometry & slide_box
        if (region := extract_polygons(clipped - exclusion if exclusion else clipped)).area:
            classes[name] = region
    if not classes:
        raise SlideError(
            "the excluded classes cover every region" if exclusion else "no region is on the slide"
        )
    return Regions(classes, warnings, exclusion=exclusion)


def join_class_names(names: Sequence[str]) -> str:
    """Return the name of the union of the classes `names`, which is the same in any order."""
    name_by_key = {class_names.normalize_name(name): name for name in names}
    return " + ".join(name_by_key[key] for key in sorted(name_by_key))


def override_areas(areas: list[Annotation], drawings: Sequence[Annotation]) -> list[Annotation]:
    """Return `areas` and `drawings`, each without the later `drawings` of a class that cover it."""
    for drawing in drawings:
        if drawing.label != IGNORE:
            is_covered = shapely.intersects(drawing.geometry, [area.geometry for area in areas])
            areas = [
                replace(area, geometry=area.geometry - drawing.geometry)
                if is_cut and area.label != IGNORE
                else area
                for area, is_cut in zip(areas, is_covered, strict=True)
            ]
        areas = [*areas, drawing]
    return [area for area in areas if area.has_area]


def merge_polygons(geometries: Sequence[shapely.Geometry]) -> shapely.Geometry:
    """Return the union of the valid `geometries`. It is fast if few of them touch."""
    if len(geometries) == 1:
        return geometries[0]
    if len(geometries) > _MAX_DIRECT_UNION_COUNT:
        multipolygon = shapely.multipolygons(_list_polygons(geometries))
        if multipolygon.is_valid:
            return multipolygon
    return shapely.union_all(geometries)


def _list_polygons(geometries: Sequence[shapely.Geometry]) -> Array:
    parts: Array = shapely.get_parts(shapely.get_parts(geometries))
    return parts[shapely.area(parts) > 0]


def is_unselected(area: Annotation, include: Sequence[str]) -> bool:
    """Return whether `include` is set and `area` is neither in its classes nor an exclusion."""
    selected_keys = set(map(class_names.normalize_name, [*include, IGNORE]))
    return bool(include) and not selected_keys & _get_matching_classes(area).keys()


def _get_matching_classes(area: Annotation) -> dict[str, str]:
    """Return every class that selects `area`, as normalized name to the file's spelling."""
    return _expand_labels((area.label, *area.other_labels))


@lru_cache(maxsize=1024)
def _expand_labels(labels: tuple[str, ...]) -> dict[str, str]:
    return {
        class_names.normalize_name(name): name
        for label in labels
        for name in class_names.list_ancestry(label)
    }


def _format_labels(areas: list[Annotation]) -> str:
    return ", ".join(sorted({area.label for area in areas}))


def check_class_names(areas: list[Annotation], requested_names: list[str]) -> list[str]:
    """Return warnings for absent or similar classes. Raise `SlideError` for a misspelled one."""
    name_by_key = {key: name for area in areas for key, name in _get_matching_classes(area).items()}
    requested_keys = set(map(class_names.normalize_name, requested_names))
    other_names = [name_by_key[key] for key in sorted(name_by_key.keys() - requested_keys)]
    warnings = []
    for name in dict.fromkeys(requested_names):
        similar_name = next(
            (other for other in other_names if class_names.is_misspelling(name, other)), None
        )
        is_present = class_names.normalize_name(name) in name_by_key
        if similar_name and not is_present:
            raise SlideError(
                f"it has no class {name!r}, but it has {similar_name!r}; correct the name, "
                "or name both if they are different classes"
            )
        if similar_name:
            warnings.append(
                f"the class {similar_name!r} was not matched to {name!r}; "
                "name both if they are the same class"
            )
        elif not is_present:
            warnings.append(
                f"no region is of the class {name!r}; the classes are {_format_labels(areas)}"
            )
    return warnings


def _select_classes(
    areas: list[Annotation], include: Sequence[str], exclude: Sequence[str]
) -> tuple[dict[str, shapely.Geometry], shapely.Geometry]:
    """Return the union of `areas` for each included class, and the union of all exclusions."""
    included_keys = set(map(class_names.normalize_name, include))
    excluded_keys = set(map(class_names.normalize_name, exclude))
    geometries_by_class, exclusions = defaultdict(list), []
    spellings: dict[str, str] = {}
    for area in areas:
        classes = _get_matching_classes(area)
        matched_keys = included_keys & classes.keys()
        is_ignored = class_names.normalize_name(IGNORE) in classes and not matched_keys
        if is_ignored or excluded_keys & classes.keys():
            exclusions.append(area.geometry)
        else:
            for key in matched_keys if included_keys else [class_names.normalize_name(area.label)]:
                geometries_by_class[spellings.setdefault(key, classes[key])].append(area.geometry)
    if not geometries_by_class:
        raise SlideError(
            f"no region is of a class to analyse; its classes are {_format_labels(areas)}"
        )
    unions = {
        name: merge_polygons(geometries_by_class[name]) for name in sorted(geometries_by_class)
    }
    return unions, merge_polygons(exclusions)


def _check_scale(geometry_by_class: dict[str, shapely.Geometry], slide: Slide) -> None:
    slide_box = shapely.box(0, 0, slide.width, slide.height)
    if all(_UNIT_SQUARE.covers(region) for region in geometry_by_class.values()):
        raise SlideError(f"its regions are at the wrong scale, in units of 0 to 1; {_UNITS_HINT}")
    for name, region in geometry_by_class.items():
        if (fraction := (region & slide_box).area / region.area) < MIN_FRACTION_ON_SLIDE:
            raise SlideError(
                f"{1 - fraction:.0%} of the region {name!r} lies off the slide of {slide.width} x "
                f"{slide.height} px, which indicates another slide or another scale; {_UNITS_HINT}"
            )
    area_px = sum(region.area for region in geometry_by_class.values())
    min_area_px = min(MIN_AREA_UM2 / (slide.mpp or 1) ** 2, _MIN_SLIDE_FRACTION * slide_box.area)
    if area_px < min_area_px:
        raise SlideError(
            f"its regions are too small: {area_px:.3g} pixels, below the minimum of "
            f"{min_area_px:.0f}; {_UNITS_HINT}, not mm or thumbnail pixels"
        )
