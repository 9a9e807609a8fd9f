"""Handlers for annotating compartments, training a model on them, and choosing the next slide."""

from collections import Counter
from functools import lru_cache

import shapely

from wsi import models
from wsi.analyses.compartments import columns
from wsi.analyses.compartments.declaration import ANALYSIS
from wsi.errors import UsageError
from wsi.io import edits, geojson
from wsi.io.annotations.class_names import normalize_name
from wsi.io.edits import CompartmentDrawing
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study import input_copies
from wsi.types import Json
from wsi.viewer.workspace import Workspace

_DEFAULT_CLASSES = ("Tumor", "Stroma", "Necrosis")
_MAX_LISTED_SLIDES = 100


def _get_drawings(results: Results, slide: SlideResults) -> list[CompartmentDrawing]:
    active_edits = results.study.correction_log.get_active_edits(
        slide.slide_record, ["compartment"]
    )
    return list(edits.filter_by_type(active_edits, CompartmentDrawing).values())


@lru_cache(maxsize=1)
def _count_drawings(results: Results) -> Counter[str]:
    """Return the number of compartment drawings in the study, by class."""
    slides = results.slides.values()
    return Counter(drawing.label for slide in slides for drawing in _get_drawings(results, slide))


@lru_cache(maxsize=1)
def _find_model_card(results: Results) -> models.Card | None:
    """Return the card of the model that the study's compartments were predicted with."""
    record = next((r for r in results.records if r.analysis == ANALYSIS.name), None)
    urls = input_copies.get_model_urls(results.store, record) if record else []
    return _load_card(urls[0]) if urls else None


@lru_cache(maxsize=4)
def _load_card(url: str) -> models.Card:
    return models.load_model(url).card


def _get_model_classes(results: Results) -> list[str]:
    return card.settings["classes"] if (card := _find_model_card(results)) else []


def list_classes(results: Results) -> list[str]:
    """Return the classes to offer: the defaults, then the model's and those that were drawn."""
    names = [*_DEFAULT_CLASSES, *_get_model_classes(results), *sorted(_count_drawings(results))]
    return list({normalize_name(name): name for name in names}.values())


def _get_colors(results: Results) -> dict[str, tuple[int, int, int]]:
    # The model's classes come first, so that a drawing has the color of its prediction.
    names = dict.fromkeys([*_get_model_classes(results), *sorted(_count_drawings(results))])
    return columns.get_class_colors(list(names))


def normalize_drawing(results: Results, drawing: CompartmentDrawing) -> CompartmentDrawing:
    """Return `drawing` with the study's spelling of its class. Raise if the name is reserved."""
    key = columns.format_class_key(drawing.label)
    if key in columns.RESERVED_KEYS:
        raise UsageError(f"the class name {drawing.label!r} is reserved; choose another")
    spellings = {columns.format_class_key(name): name for name in list_classes(results)}
    return drawing.model_copy(update={"label": spellings.get(key, drawing.label)})


def get_drawing_features(workspace: Workspace, slide: str) -> list[Json]:
    """Return the compartment drawings of `slide` as GeoJSON features."""
    results = workspace.results
    colors = _get_colors(results)
    return [
        geojson.create_feature(
            shapely.geometry.mapping(drawing.shape), "annotation", drawing.label, {}, colors
        )
        for drawing in _get_drawings(results, workspace.get_slide_results(slide))
    ]


def get_compartment_status(workspace: Workspace) -> Json:
    """Return the drawn classes, the model's accuracy, and the slides most worth annotating."""
    results = workspace.refresh_results()
    card, colors = _find_model_card(results), _get_colors(results)
    dice_by_class = card.scores.get("dice", {}) if card else {}
    slides = [_describe_slide(results, slide) for slide in results.slides.values()]
    slides.sort(key=lambda slide: (-(slide["priority"] or 0), slide["drawing_count"]))
    return {
        "classes": [
            {
                "name": name,
                "color": color,
                "drawing_count": _count_drawings(results)[name],
                "dice": dice_by_class.get(name),
            }
            for name, color in colors.items()
        ],
        "model": card and {"left_out": card.scores.get("left_out"), "data": card.training_data},
        "slides": slides[:_MAX_LISTED_SLIDES],
        "slide_count": len(slides),
        "finished_count": sum(slide["status"] in ("done", "failed") for slide in slides),
        "training": workspace.background_tasks.get_training_state(),
    }


def _describe_slide(results: Results, slide: SlideResults) -> Json:
    record = next((r for r in slide.records if r.analysis == ANALYSIS.name), None)
    return {
        "name": slide.name,
        "status": record and record.status,
        "note": record and (record.error or record.measures.get("needs_review")),
        "priority": record and record.measures.get("annotation_priority"),
        "drawing_count": len(_get_drawings(results, slide)),
    }


def request_training(workspace: Workspace, slide: str | None = None) -> None:
    """Start training on the study's drawings. The model is then applied, to `slide` first."""
    if len(classes := _count_drawings(workspace.reload_results())) < 2:
        raise UsageError(
            f"training needs polygons of at least 2 classes, and the study has {len(classes)}; "
            "tissue without a polygon is not a class"
        )
    workspace.background_tasks.request_training(slide)
