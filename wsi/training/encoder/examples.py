"""Training images for the encoder, with whichever labels each has."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from wsi import storage
from wsi.compartments import counterstain
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.io import cohort
from wsi.io.annotations import class_names
from wsi.pipeline.options import RegionParameters
from wsi.pipeline.scope import find_scope
from wsi.slides.readers import formats
from wsi.training.labels import LabeledImage, index_class_synonyms, read_labeled_images
from wsi.training.nuclei import labels as nucleus_labels
from wsi.types import Array

# Finer than the encoder's input, so that rotation and scaling do not blur it.
EXAMPLE_MPP = 0.75
_COLUMNS = {name: (name,) for name in ("tissue", "tissue_mask", "organ", "stain")}
_MAX_WHOLE_SIDE_PX, _SAMPLE_SIDE_PX, _SAMPLE_COUNT = 1500, 256, 60


@dataclass(frozen=True)
class Example:
    """An image at about `EXAMPLE_MPP`, and its labels. Classes are indices into global lists."""

    rgb: Array
    source_index: int
    is_counterstain: bool
    nuclei: Array | None = None
    """Rows of x, y and class, for all nuclei in the image."""
    tissue: Array | None = None
    """uint8 (y, x): the tissue class + 1, or 0 where it is unknown."""
    organ: str | None = None


def read_examples(
    sources: Sequence[str], nucleus_classes: Sequence[Sequence[str]], default_mpp: float | None
) -> tuple[list[Example], list[str]]:
    """Return the examples of the tables `sources`, and the names of their tissue classes.

    Each of `nucleus_classes` lists the synonyms of one class.
    """
    index_by_name = index_class_synonyms(nucleus_classes)
    examples: list[Example] = []
    tissue_classes: list[str] = []
    for source_index, source in enumerate(sources):
        for item in read_labeled_images([source], default_mpp, _COLUMNS):
            is_counterstain = (item.row.get_text("stain") or "").casefold() == "dab"
            for rgb in _read_images(item, is_counterstain):
                nuclei = _read_nuclei(item, rgb.shape, index_by_name) if item.labels else None
                tissue = _read_tissue(item, source, rgb.shape, tissue_classes)
                organ = (item.row.get_text("organ") or "").casefold() or None
                examples.append(Example(rgb, source_index, is_counterstain, nuclei, tissue, organ))
    return examples, tissue_classes


def _read_images(item: LabeledImage, is_counterstain: bool) -> Iterator[Array]:
    """Yield the image of `item`, or samples of its tissue if it is a large, unlabelled slide."""
    slide = item.entry.open_slide()
    plane, glass = slide.plane(EXAMPLE_MPP), np.array(stains.WHITE)
    boxes: Sequence[Box] = [plane.box]
    if max(plane.shape) > _MAX_WHOLE_SIDE_PX:
        if item.labels or item.row.get_text("tissue"):
            raise item.row.create_error(
                f"a labelled image may be {_MAX_WHOLE_SIDE_PX * EXAMPLE_MPP:.0f} µm wide at most"
            )
        scope = find_scope(item.entry, slide, RegionParameters.parse({}))
        boxes = scope.sample_boxes(scope.tissue.mask, _SAMPLE_COUNT, _SAMPLE_SIDE_PX, EXAMPLE_MPP)
        glass = scope.tissue.glass
    for rgb in map(plane.read, boxes):
        yield counterstain.extract_counterstain(rgb, glass) if is_counterstain else rgb


def _read_nuclei(item: LabeledImage, shape: Sequence[int], index_by_name: dict[str, int]) -> Array:
    field = nucleus_labels.read_annotations(item)
    scale = shape[1] / item.entry.open_slide().width
    points = (field.points + np.array([field.box.left, field.box.top])) * scale
    names = [class_names.normalize_name(name or "") for name in field.classes]
    if unknown_names := set(names) - index_by_name.keys():
        raise item.row.create_error(f"the nucleus class {min(unknown_names)!r} is not in classes")
    return np.c_[points, [index_by_name[name] for name in names]]


def _read_tissue(
    item: LabeledImage, source: str, shape: Sequence[int], tissue_classes: list[str]
) -> Array | None:
    """Return the tissue class image of `item`, and append its new classes to `tissue_classes`.

    The column `tissue` names the class of the image, or of the values 1, 2, ... of `tissue_mask`.
    """
    if not (text := item.row.get_text("tissue")):
        return None
    names = text.split("|")
    tissue_classes += [name for name in dict.fromkeys(names) if name not in tissue_classes]
    mask = np.ones(shape[:2], np.uint8)
    if url := cohort.resolve_linked_file(item.row, "tissue_mask", storage.resolve_location(source)):
        with formats.convert_read_errors(url):
            mask = np.asarray(Image.open(io.BytesIO(storage.read_file(url))))
        mask = cv2.resize(mask, (shape[1], shape[0]), interpolation=cv2.INTER_NEAREST_EXACT)
    if mask.max() > len(names):
        raise item.row.create_error(f"tissue has no name for the value {mask.max()} of tissue_mask")
    return np.array([0, *(tissue_classes.index(name) + 1 for name in names)], np.uint8)[mask]
