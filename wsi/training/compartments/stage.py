"""`wsi train compartments`: a classifier of tissue, from polygons on a few slides."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Literal

import numpy as np
import threadpoolctl
from pydantic import Field

from wsi import limits, models, storage
from wsi.analyses.compartments.features import CellFeatureExtractor, identify_stain
from wsi.analyses.grade.declaration import UserEncoderOptions
from wsi.analyses.grade.encoder import load_encoder
from wsi.compartments.encoder import CELL_UM, MPP
from wsi.engine.host import count_usable_cores
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput
from wsi.models import Card, Model
from wsi.models.cells import CELL_PX
from wsi.pipeline.options import Names, RegionParameters
from wsi.pipeline.scope import find_scope
from wsi.slides.tissue.parameters import TissueParameters
from wsi.training.compartments import fitting, labels, samples
from wsi.training.compartments.labels import UNLABELED, AnnotatedSlide
from wsi.training.compartments.samples import Block, Cells
from wsi.training.labels import ModelCardParameters, TrainOptions
from wsi.types import Array, Json

_MIN_CLASS_CELLS = 10
_MIN_DAB_SLIDE_FRACTION = 1 / 3
_LOW_DICE = 0.5
_log = logging.getLogger("wsi")


class Options(UserEncoderOptions, TrainOptions):
    pass


class Settings(ModelCardParameters, TissueParameters):
    classes: Names = Field(
        (),
        description="The classes to train, instead of every class in the labels. "
        "Tumor,Stroma=Fat gives two classes; the second merges two.",
    )
    stain: Literal["auto", "he", "dab"] = Field(
        "auto", description="The stain of the slides. With dab, the model sees only haematoxylin."
    )
    use_dab: bool = Field(
        False,
        description="Let the model see DAB, if it marks a compartment, as cytokeratin does. "
        "Never use it with the marker that you measure.",
    )
    sample_mm2: float = Field(
        40.0,
        ge=1,
        le=500,
        description="Tissue to sample from all slides together. Time grows with it.",
    )


def fit(sources: Sequence[str], model_url: str, options: Options, settings: Settings) -> Model:
    """Train a compartment model on the annotations of `sources`."""
    slides = labels.read_annotated_slides(sources, options.mpp)
    if len(slides) > limits.COMPARTMENT_TRAINING_SLIDES:
        raise UsageError(
            f"{len(slides):,} slides have annotations; the limit is "
            f"{limits.COMPARTMENT_TRAINING_SLIDES:,}"
        )
    classes, index_by_label = labels.select_classes(slides, settings.classes)
    network = models.select_models(["encoder"], options.model)["encoder"]
    user_encoder = load_encoder(options.encoder)
    probe = {"encoder/probe": user_encoder.probe} if user_encoder else {}
    # A user's function need not be thread-safe.
    thread_count = 1 if callable(options.encoder) else options.workers or count_usable_cores()
    with threadpoolctl.threadpool_limits(1):
        blocks, stains = _sample_slides(slides, index_by_label, settings, thread_count)
        _check_class_areas(blocks, classes)
        ignores_dab, known_stains = _select_stain_handling(stains, settings)
        extractor = CellFeatureExtractor(network, user_encoder, ignores_dab)
        donor = samples.DabDonor(blocks) if ignores_dab else None
        block_cells = storage.map_concurrently(
            lambda index: samples.compute_cells(blocks[index], index, extractor, donor),
            range(len(blocks)),
            thread_count,
        )
        cells = Cells(*map(np.concatenate, zip(*block_cells, strict=True)))
        held_out_unit, fold_groups = _select_folds(cells, slides)
        fitted = fitting.fit_classifier(cells, len(classes), fold_groups)
    card = _create_card(network, settings, cells, classes, len(slides))
    card.settings = {
        "classes": classes,
        "stains": known_stains,
        "ignores_dab": ignores_dab,
        "has_user_encoder": user_encoder is not None,
        "slide_count": len(slides),
        "max_novelty": fitted.max_novelty,
    }
    card.scores = _score_cells(fitted.held_out_logits, cells, classes, held_out_unit)
    network_arrays = models.prefix_arrays(
        "network", {**network.arrays, "digest": np.array(network.digest)}
    )
    return Model(card, network_arrays | fitted.classifier.to_arrays() | probe)


def _sample_slides(
    slides: Sequence[AnnotatedSlide],
    index_by_label: dict[str, int],
    settings: Settings,
    thread_count: int,
) -> tuple[list[Block], list[str]]:
    """Return the sampled blocks of all `slides`, and the stain of each slide."""
    block_count = round(settings.sample_mm2 / samples.BLOCK_MM2 / len(slides))
    parameters = RegionParameters.parse(
        settings.model_dump(include=set(TissueParameters.model_fields))
    )

    def sample_slide(index: int) -> tuple[list[Block], str]:
        slide = slides[index].slide
        scope = find_scope(SlideInput(slide.url), slide, parameters)
        grid, cell_px = slide.plane(MPP).box.to_grid_cells(CELL_PX), scope.get_cell_size_px(CELL_UM)
        classes = labels.rasterize_classes(slides[index].annotations, index_by_label, grid, cell_px)
        blocks = samples.sample_blocks(scope, index, classes, block_count, settings.seed)
        if (classes != UNLABELED).any() and not any(_get_labels(block).size for block in blocks):
            raise slide.make_error(
                "its annotations contain no tissue; check that they belong to this slide"
            )
        return blocks, identify_stain(scope) if settings.stain == "auto" else settings.stain

    results = storage.map_concurrently(sample_slide, range(len(slides)), thread_count)
    return [block for blocks, _ in results for block in blocks], [stain for _, stain in results]


def _get_labels(block: Block) -> Array:
    return block.classes[(block.classes != UNLABELED) & (block.tissue >= 0.5)]


def _check_class_areas(blocks: Sequence[Block], classes: Sequence[str]) -> None:
    counts = Counter(index for block in blocks for index in _get_labels(block).tolist())
    for index, name in enumerate(classes):
        if counts[index] < _MIN_CLASS_CELLS:
            raise UsageError(
                f"the class {name!r} covers {counts[index] * CELL_UM**2:.0f} µm² of tissue; "
                f"annotate at least {_MIN_CLASS_CELLS * CELL_UM**2:.0f} µm², or omit it with "
                "--set classes=A,B"
            )


def _select_stain_handling(stains: Sequence[str], settings: Settings) -> tuple[bool, list[str]]:
    """Return whether to remove DAB, and the stains on which the model may be trusted."""
    known_stains = set(stains)
    if settings.use_dab:
        return False, sorted(known_stains)
    dab_count = stains.count("dab")
    ignores_dab = dab_count >= _MIN_DAB_SLIDE_FRACTION * len(stains)
    if dab_count and not ignores_dab:
        _log.warning(
            "%d of %d slides look like immunostains, so this model is for the others; "
            "to use it on both, pass --set stain=dab",
            dab_count,
            len(stains),
        )
        known_stains.remove("dab")
    return ignores_dab, sorted(known_stains)


def _select_folds(cells: Cells, slides: Sequence[AnnotatedSlide]) -> tuple[str, Array]:
    """Return what is left out for validation, and the index of that unit for each cell."""
    groups = np.unique([slide.group for slide in slides], return_inverse=True)[1]
    for unit, indices in (
        ("slides", groups[cells.slide_indices]),
        ("slides of the same patient", cells.slide_indices),
        ("parts of the same slide", cells.block_indices),
    ):
        if len(np.unique(indices)) > 1:
            return unit, indices
    return "parts of the same slide", np.arange(len(cells.classes)) * 2 // len(cells.classes)


def _score_cells(logits: Array, cells: Cells, classes: Sequence[str], held_out_unit: str) -> Json:
    dice = fitting.compute_dice(logits, cells.classes, classes)
    for name in classes:
        if name not in dice:
            _log.warning("%s could not be validated; annotate it, and others, on more slides", name)
        elif dice[name] < _LOW_DICE:
            _log.warning("the Dice of %s is only %.2f; annotate more of it", name, dice[name])
    return {"left_out": held_out_unit, "dice": dice}


def _create_card(
    network: Model, settings: Settings, cells: Cells, classes: Sequence[str], slide_count: int
) -> Card:
    areas = np.bincount(cells.classes[cells.classes != UNLABELED]) * CELL_UM**2 / 1e6
    listing = ", ".join(f"{name} {area:.3g} mm²" for name, area in zip(classes, areas, strict=True))
    return Card(
        stage="compartments",
        method="logistic regression on the features of the tissue encoder",
        mpp=MPP,
        training_data=f"{slide_count} annotated slide{'s' * (slide_count > 1)}, sampled as "
        f"{listing}. {settings.credit}",
        licence=f"{settings.licence} Its encoder: {network.card.licence}",
        limits="It holds for the organ, stain and classes of its training slides, and gives any "
        f"other tissue one of those classes. {settings.limits}",
    )
