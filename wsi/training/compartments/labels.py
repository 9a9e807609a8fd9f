"""The classified polygons of the training slides, from files and from the viewer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import shapely

from wsi import limits, storage
from wsi.analyses.compartments.columns import RESERVED_KEYS, format_class_key
from wsi.errors import UsageError
from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.io import edits
from wsi.io.annotations import annotation_files, class_names
from wsi.io.annotations.annotation import UNCLASSIFIED, Annotation
from wsi.io.annotations.regions import read_regions
from wsi.io.cohort import SlideInput
from wsi.results.reader import open_results
from wsi.slides.slide import Slide
from wsi.training.labels import index_class_synonyms, is_study, read_labeled_images
from wsi.types import Array

UNLABELED = -1

# The URL and the scene.
type _SlideKey = tuple[str, str | None]
type _SlideAnnotations = tuple[_SlideKey, Slide, str | None, list[Annotation]]


@dataclass(frozen=True)
class AnnotatedSlide:
    slide: Slide
    group: str
    """The patient or group, or else the slide's URL. A group is never split between folds."""
    annotations: list[Annotation]
    """Where they overlap, the later one applies."""


def read_annotated_slides(
    sources: Sequence[str], default_mpp: float | None
) -> list[AnnotatedSlide]:
    """Return the slides of `sources` that have annotations. A slide may be in several."""
    slides: dict[_SlideKey, AnnotatedSlide] = {}
    # Drawings in a study are corrections, so they apply last.
    for source in sorted(sources, key=is_study):
        read_source = _read_drawings if is_study(source) else _read_files
        for key, slide, group, annotations in read_source(source, default_mpp):
            annotated = slides.setdefault(key, AnnotatedSlide(slide, group or str(key), []))
            annotated.annotations.extend(annotations)
    if not slides:
        raise UsageError(
            "no slide has annotations; name a GeoJSON or XML file in the manifest's roi column, "
            "or draw compartments in wsi view"
        )
    return list(slides.values())


def _read_files(source: str, default_mpp: float | None) -> Iterator[_SlideAnnotations]:
    for item in read_labeled_images([source], default_mpp, require_labels=False):
        # The manifest may also name labels for another stage, such as an image of nuclei.
        has_polygons = (item.labels or "").lower().endswith(annotation_files.SUFFIXES)
        if url := item.labels if has_polygons else item.entry.roi or item.labels:
            slide = item.entry.open_slide()
            geometry_by_class = read_regions(url, slide).classes
            annotations = [
                Annotation(polygon, name)
                for name, geometry in geometry_by_class.items()
                # QuPath marks the classes that are no tissue type, such as Region*, with a star.
                if name != UNCLASSIFIED and not name.endswith("*")
                for polygon in shapely.get_parts(geometry)
            ]
            if not annotations:
                raise item.row.create_error(f"no polygon in {storage.redact_urls(url)} has a class")
            # A polygon that is drawn inside another, such as necrosis in tumor, replaces it there.
            annotations.sort(key=lambda annotation: -annotation.geometry.area)
            yield (item.entry.url, item.entry.scene), slide, item.group, annotations


def _read_drawings(source: str, default_mpp: float | None) -> Iterator[_SlideAnnotations]:
    results = open_results(source)
    for record in results.study.registry.values():
        slide_edits = results.study.correction_log.get_active_edits(record, ["compartment"])
        if drawings := edits.filter_by_type(slide_edits, edits.CompartmentDrawing).values():
            slide = results[record.name].slide
            mpp = record.mpp if slide.mpp_source == "file" else slide.mpp
            entry = SlideInput(slide.url, mpp=mpp, default_mpp=default_mpp, scene=record.scene)
            annotations = [Annotation(drawing.shape, drawing.label) for drawing in drawings]
            yield (entry.url, entry.scene), entry.open_slide(), record.patient, annotations


def select_classes(
    slides: Sequence[AnnotatedSlide], requested_classes: Sequence[str]
) -> tuple[list[str], dict[str, int]]:
    """Return the class names, and the class index of each annotation label that is used.

    Each of `requested_classes` lists the synonyms of a class, separated by ``=``. Without any,
    every label is a class.
    """
    labels = [annotation.label for slide in slides for annotation in slide.annotations]
    names = sorted(set(class_names.find_common_spellings(labels).values()))
    groups = class_names.split_synonyms(requested_classes)
    if not groups:
        _check_spellings(names)
    groups = groups or [[name] for name in names]
    classes = [synonyms[0].strip() for synonyms in groups]
    _check_classes(classes, names)
    index_by_key = index_class_synonyms(groups)
    # A class includes those that derive from it; the most specific one applies.
    return classes, {
        label: index_by_key[key]
        for label in labels
        for key in class_names.list_ancestry_keys(label)
        if key in index_by_key
    }


def _check_spellings(names: Sequence[str]) -> None:
    for first, second in combinations(names, 2):
        if class_names.is_misspelling(first, second):
            others = "".join(f",{name}" for name in names if name not in (first, second))
            raise UsageError(
                f"the annotations have the classes {first!r} and {second!r}; if they are one "
                f"class, pass --set 'classes={first}={second}{others}', and otherwise list both"
            )


def _check_classes(classes: Sequence[str], names: Sequence[str]) -> None:
    if not 2 <= len(classes) <= limits.COMPARTMENT_CLASSES:
        raise UsageError(
            f"a model needs 2 to {limits.COMPARTMENT_CLASSES} classes, not {len(classes)}; the "
            f"annotations have {', '.join(names[:20])}. Unlabelled tissue is no class, so "
            "annotate the other tissue too, or select classes with --set classes=A,B"
        )
    keys = list(map(format_class_key, classes))
    for name, key in zip(classes, keys, strict=True):
        if key in RESERVED_KEYS or keys.count(key) > 1:
            raise UsageError(
                f"the class {name!r} would give the column {key}_fraction, which is taken; rename "
                f"it with --set classes=NEW={name},..."
            )


def rasterize_classes(
    annotations: Sequence[Annotation],
    index_by_label: dict[str, int],
    grid: Box,
    cell_px: tuple[float, float],
) -> Array:
    """Return the class index at the center of each cell of `grid`, or `UNLABELED`."""
    classes = np.full(grid.shape, UNLABELED, np.int8)
    for annotation in annotations:
        box = raster.compute_bounding_box(annotation.geometry, cell_px) & grid
        if not box.is_empty:
            is_inside = raster.rasterize_geometry(annotation.geometry, box, cell_px)
            classes[box.slices][is_inside] = index_by_label.get(annotation.label, UNLABELED)
    return classes
