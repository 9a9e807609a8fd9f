"""The regions of a slide, from its region file, another result or its reference, and its edits."""

import shapely

from wsi.errors import SlideError
from wsi.io import edits
from wsi.io.annotations import regions
from wsi.io.annotations.annotation import IGNORE, Annotation
from wsi.io.annotations.regions import Regions
from wsi.io.cohort import SlideInput
from wsi.pipeline.options import RegionParameters
from wsi.slides.slide import Slide


def read_entry_regions(entry: SlideInput, slide: Slide, parameters: RegionParameters) -> Regions:
    """Read the regions of `entry`, and select the classes that `parameters` name."""
    drawings = edits.to_annotations(entry.edits)
    if entry.roi_source or (entry.sources and not entry.roi):
        result = _read_source_regions(entry, slide, parameters, drawings)
    elif not entry.roi and (parameters.roi_class or parameters.exclude_class):
        raise slide.make_error(
            "roi_class or exclude_class is set, but it has no region file; pass --roi"
        )
    else:
        result = regions.read_regions(
            entry.roi, slide, parameters.roi_class, parameters.exclude_class, drawings
        )
    if parameters.margin_um and not (result.classes or result.absent_class):
        raise slide.make_error("margin_um is set, but it has no regions; pass --roi")
    if parameters.margin_um and len(result.classes) > 1 and not parameters.roi_class:
        raise slide.make_error(
            f"margin_um needs roi_class to name the tumour among {', '.join(result.classes)}"
        )
    return result


def _read_source_regions(
    entry: SlideInput, slide: Slide, parameters: RegionParameters, drawings: list[Annotation]
) -> Regions:
    """Return the regions of the source "roi" of `entry`, overridden by the slide's `drawings`."""
    from wsi.pipeline.sources import shapes

    if (source := entry.sources.get("roi")) is None:
        raise slide.make_error(f"roi={entry.roi_source!r} needs the results of a study")
    entry.check_sources()
    class_names = parameters.roi_class, parameters.exclude_class
    try:
        if source.reference:
            areas = shapes.read_drawn_areas(source, entry.roi, *class_names)
        else:
            areas = shapes.read_result_areas(source)
        areas = regions.override_areas(areas, drawings)
        if not any(_is_requested(area, parameters) for area in areas):
            return _describe_absent_regions(areas, source.name, parameters)
        result = regions.select_regions(areas, slide, *class_names, is_drawn=False)
        if parameters.margin_um and (extent := shapes.read_extent(source)):
            # The source did not classify the tissue outside its own regions, which may be tumor.
            unclassified = shapely.box(0, 0, slide.width, slide.height) - extent - result.extent
            return result._replace(exclusion=shapely.union_all([unclassified, result.exclusion]))
        return result
    except SlideError as error:
        raise type(error)(f"{slide.url}: {entry.roi_source}: {error}") from None


def _is_requested(area: Annotation, parameters: RegionParameters) -> bool:
    is_exclusion = area.label == IGNORE and IGNORE not in parameters.roi_class
    return not (is_exclusion or regions.is_unselected(area, parameters.roi_class))


def _describe_absent_regions(
    areas: list[Annotation], source_name: str, parameters: RegionParameters
) -> Regions:
    """Return the regions of a slide without the requested classes, such as a benign one."""
    name = regions.join_class_names(parameters.roi_class) or source_name
    warnings = regions.check_class_names(areas, list(parameters.roi_class))
    return Regions({}, [*warnings, f"it has no {name}, so nothing was measured"], absent_class=name)
