"""Readers for nucleus annotations: outlines, points and instance label images."""

import io
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from PIL import Image
from scipy import ndimage

from wsi import storage
from wsi.analyses.compartments.columns import format_class_key
from wsi.errors import UsageError
from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.io import cohort, tables
from wsi.io.annotations import annotation_files, class_names
from wsi.io.annotations.annotation import IGNORE, UNCLASSIFIED
from wsi.nuclei.staining import StainSample
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.readers import formats
from wsi.slides.tissue.detection import estimate_glass_color
from wsi.training.labels import LabeledImage, index_class_synonyms
from wsi.training.nuclei.examples import Example, OutlineKind
from wsi.types import Array

_MAX_PIXELS = 64_000_000
_MAX_NUCLEUS_AREA_UM2 = 3000
_POINT_MARGIN_UM = 32
_UNLABELLED_TILE_COUNT, _UNLABELLED_TILE_PX = 120, 256
_MAX_TISSUE_BRIGHTNESS = 225
_MIN_NUCLEI_PER_CLASS, _MAX_CLASS_COUNT = 10, 16
_RESERVED_NAMES = {"", "nuclei", "dab_positive"}
_CLASS_COLUMN = {"class": ("class", "classification", "cell_type", "type", "label")}


class FieldAnnotations(NamedTuple):
    """The annotations within `box` of an image."""

    box: Box
    labels: Array | None
    points: Array
    """Rows of x, y relative to `box`."""
    classes: list[str | None]
    """The class of each point. With `labels`, point i belongs to label i + 1."""


def read_examples(
    items_by_source: Sequence[Sequence[LabeledImage]],
    outline_kinds: Sequence[OutlineKind],
    requested_classes: Sequence[str],
) -> tuple[list[Example], list[str]]:
    """Return an example for each item, and the type names that their class indices refer to.

    `outline_kinds` has an entry for each source.
    """
    items = [(index, item) for index, source in enumerate(items_by_source) for item in source]
    fields = [read_annotations(item) for _, item in items]
    counts = Counter(
        class_names.normalize_name(name) for field in fields for name in field.classes if name
    )
    groups = _group_classes(counts, requested_classes)
    index_by_key = index_class_synonyms(groups.values())
    examples = [
        _create_example(item, field, index_by_key, outline_kinds[source_index], source_index)
        for (source_index, item), field in zip(items, fields, strict=True)
    ]
    if not groups and any(example.labels is None for example in examples):
        raise UsageError("point labels train only cell types, so they need at least two classes")
    return examples, list(groups)


def _group_classes(counts: Counter[str], requested: Sequence[str]) -> dict[str, list[str]]:
    """Return the class keys of each type, by the type's column name."""
    groups = [
        list(map(class_names.normalize_name, names))
        for names in class_names.split_synonyms(requested)
    ]
    if not groups:
        groups = [[key] for key in sorted(counts)]
        if len(groups) < 2:
            return {}
    available = ", ".join(f"{key} ({count})" for key, count in counts.most_common(20)) or "none"
    keys_by_name = {format_class_key(keys[0]): keys for keys in groups}
    if (
        len(keys_by_name) != len(groups)
        or keys_by_name.keys() & _RESERVED_NAMES
        or not 2 <= len(keys_by_name) <= _MAX_CLASS_COUNT
    ):
        raise UsageError(
            f"classes must list 2 to {_MAX_CLASS_COUNT} distinct names other than nuclei and "
            f"dab_positive; the labels have {available}"
        )
    for keys in groups:
        if sum(counts[key] for key in keys) < _MIN_NUCLEI_PER_CLASS:
            raise UsageError(
                f"the class {keys[0]!r} has fewer than {_MIN_NUCLEI_PER_CLASS} nuclei; label "
                f"more, or select other classes with classes=. The labels have {available}"
            )
    return keys_by_name


def read_annotations(item: LabeledImage) -> FieldAnnotations:
    slide, url = item.entry.open_slide(), item.get_labels_file()
    image_box, pixel_um = slide.plane().box, float(np.sqrt(np.prod(slide.require_pixel_size())))
    if url.lower().endswith(annotation_files.SUFFIXES):
        return _read_geometries(item, image_box, pixel_um)
    if url.lower().endswith(tables.SUFFIXES):
        columns = {"x": ("x",), "y": ("y",), **_CLASS_COLUMN}
        rows = tables.read_rows(url, columns, ["x", "y", "class"])
        points = np.array([[_parse_number(row, axis) for axis in "xy"] for row in rows])
        classes = [row.get_text("class") for row in rows]
        return _create_point_field(item, image_box, pixel_um, points, classes)
    return _read_label_image(item, _validate_box(item, image_box))


def _create_example(
    item: LabeledImage,
    field: FieldAnnotations,
    index_by_key: Mapping[str, int],
    outline_kind: OutlineKind,
    source_index: int,
) -> Example:
    """Read the pixels of `field`. `index_by_key` maps the keys of trained classes to indices."""
    slide, labels = item.entry.open_slide(), field.labels
    indices = np.array(
        [index_by_key.get(class_names.normalize_name(n or ""), -1) for n in field.classes]
    )
    centers = np.c_[field.points, indices][indices >= 0]
    if labels is not None and outline_kind == "partial" and index_by_key:
        # Outlines of excluded classes may enclose whole cells, so they count as unannotated.
        excluded = [i + 1 for i, name in enumerate(field.classes) if name and indices[i] < 0]
        labels = np.where(np.isin(labels, excluded), 0, labels)
    rgb, mpp = slide.plane().read(field.box), slide.mpp or slide.require_pixel_size()[1]
    sample = StainSample(rgb, estimate_glass_color(rgb[::8, ::8], 8 * mpp))
    stain = sample.identify_staining(reject_other=False)
    return Example(rgb, mpp, stain.kind, labels, centers, outline_kind, source_index)


def read_unlabelled_examples(inputs: Sequence[str], default_mpp: float | None) -> Iterator[Example]:
    """Yield tissue tiles, sampled at regular intervals from each slide of `inputs`."""
    for url in inputs:
        slide = cohort.SlideInput(
            storage.resolve_location(url), default_mpp=default_mpp
        ).open_slide()
        tiles = slide.tiles(size=_UNLABELLED_TILE_PX, overlap=0)
        stride = len(tiles) // _UNLABELLED_TILE_COUNT + 1
        for rgb in tiles[::stride].compute(scheduler="sync").values:
            if np.mean(rgb.min(-1) < _MAX_TISSUE_BRIGHTNESS) > 0.5:
                yield Example(rgb, ANALYSIS_MPP, "other")


def _parse_number(row: tables.Row, column: str) -> float:
    row.require_text(column)
    return row.parse_pixels(column) or 0.0


def _validate_box(item: LabeledImage, box: Box) -> Box:
    if box.is_empty or box.shape[0] * box.shape[1] > _MAX_PIXELS:
        raise item.row.create_error(
            f"the nuclei must lie on the image, in one field of at most {_MAX_PIXELS:,} pixels"
        )
    return box


def _compute_bounding_box(shapes: Array, margin_px: int, image_box: Box) -> Box:
    if not len(shapes):
        return Box(0, 0, 0, 0)
    bounds = shapely.box(*shapely.total_bounds(shapes))
    return raster.compute_bounding_box(bounds).expand(margin_px) & image_box


def _read_geometries(item: LabeledImage, image_box: Box, pixel_um: float) -> FieldAnnotations:
    """Read outlines and points. Polygons over `_MAX_NUCLEUS_AREA_UM2` are parent annotations."""
    nuclei = [
        (part, None if a.label in (UNCLASSIFIED, IGNORE) else a.label)
        for a in annotation_files.read_annotations(
            item.get_labels_file(), item.entry.open_slide(), detections=True
        )
        for part in ([a.geometry] if a.has_area else shapely.get_parts(a.geometry))
        if isinstance(part, shapely.Point) or 0 < part.area * pixel_um**2 < _MAX_NUCLEUS_AREA_UM2
    ]
    # Outlines precede points, so that point i belongs to label i + 1.
    nuclei.sort(key=lambda nucleus: nucleus[0].area == 0)
    shapes, classes = np.array([shape for shape, _ in nuclei], object), [name for _, name in nuclei]
    points = shapely.get_coordinates(shapely.centroid(shapes))
    outlines = shapes[shapely.area(shapes) > 0]
    if not len(outlines):
        return _create_point_field(item, image_box, pixel_um, points, classes)
    box = _validate_box(item, _compute_bounding_box(outlines, 0, image_box))
    labels = raster.rasterize_labels(outlines, box, np.arange(len(outlines)) + 1).astype(np.int32)
    return FieldAnnotations(box, labels, points - (box.left, box.top), classes)


def _create_point_field(
    item: LabeledImage, image_box: Box, pixel_um: float, points: Array, classes: list[str | None]
) -> FieldAnnotations:
    points = points.reshape(-1, 2)
    if (points < -1).any() or (points > np.add(image_box.shape[::-1], 1)).any():
        raise item.row.create_error(
            "a point lies outside the image; x and y must be in image pixels"
        )
    margin_px = round(_POINT_MARGIN_UM / pixel_um)
    box = _compute_bounding_box(np.asarray(shapely.points(points)), margin_px, image_box)
    return FieldAnnotations(_validate_box(item, box), None, points - (box.left, box.top), classes)


def _read_label_image(item: LabeledImage, box: Box) -> FieldAnnotations:
    """Read an instance label image, and its classes from NAME.classes.csv if that exists."""
    url = item.get_labels_file()
    with formats.convert_read_errors(url):
        image = np.asarray(Image.open(io.BytesIO(storage.read_file(url))))
    if image.shape != box.shape:
        raise item.row.create_error(
            f"the labels have the shape {image.shape}, but the image {box.shape}"
        )
    ids, ranks = np.unique(image, return_inverse=True)
    if len(ids) == 2 and ids[1] == 255:
        raise item.row.create_error(
            "the label image is a binary mask; each nucleus needs a distinct id"
        )
    labels, ids = (ranks + (ids[0] != 0)).astype(np.int32), ids[ids != 0]
    classes_url = url.rpartition(".")[0].removesuffix(".labels") + ".classes.csv"
    if not len(ids) or not storage.path_exists(classes_url):
        return FieldAnnotations(box, labels, np.zeros((0, 2)), [])
    rows = tables.read_rows(classes_url, {"id": ("id",), **_CLASS_COLUMN}, ["id", "class"])
    class_by_id = {_parse_number(row, "id"): row.get_text("class") for row in rows}
    centers = ndimage.center_of_mass(labels > 0, labels, np.arange(len(ids)) + 1)
    points = np.reshape(centers, (-1, 2))[:, ::-1] + 0.5
    return FieldAnnotations(box, labels, points, [class_by_id.get(i) for i in ids.tolist()])
