"""`wsi train vessels`: training the vessel network from point annotations in a few fields."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
import shapely
from pydantic import Field

from wsi import models, storage
from wsi.engine.progress import Progress
from wsi.errors import UsageError, format_missing_extra_message
from wsi.io.cohort import SlideInput
from wsi.models import Card, Model
from wsi.phantoms import canvas, immunostains
from wsi.pipeline.options import Paths
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.labels import ModelCardParameters, TrainOptions, select_held_out_groups
from wsi.training.vessels import examples
from wsi.training.vessels.examples import Example
from wsi.training.vessels.fields import StainedSlide, read_fields
from wsi.types import Array
from wsi.vessels import evaluation, staining
from wsi.vessels.evaluation import MarkedField
from wsi.vessels.evidence import STAIN_NETWORK_KEY
from wsi.vessels.parameters import VesselParameters

_MIN_POINTS = 10
_STEPS_PER_PHANTOM, _MAX_PHANTOMS = 8, 1100


class Options(TrainOptions):
    points: Paths = Field((), description="GeoJSON of marks and fields for each input slide.")
    other_stain: Paths = Field(
        (), description="Slides whose DAB marks something other than vessels."
    )
    counterstain: Paths = Field(
        (), description="Slides whose DAB-negative tissue is the background of phantoms."
    )


class Settings(ModelCardParameters):
    steps: int = Field(600, ge=1, description="Batches of 16 crops of 128 µm.")
    from_scratch: bool = Field(
        False, description="Start from random weights, not from a trained model."
    )
    holdout: float = Field(
        0.25, ge=0, lt=1, description="Fraction of patients, or else fields, held out for scoring."
    )


def fit(sources: Sequence[str], _: str, options: Options, settings: Settings) -> Model:
    try:
        from wsi.training.vessels.fit import fit_network
        from wsi.training.vessels.outlines import create_marked_example
    except ImportError:
        raise UsageError(format_missing_extra_message("training the network", "train")) from None
    base_models = models.select_models(
        ["colors"] if settings.from_scratch else ["colors", "vessels"], options.model
    )
    classes, start = base_models["colors"].arrays["classes"], base_models.get("vessels")
    training_fields, held_out = _split_fields(
        list(read_fields(sources, options.points, options.mpp, classes)), settings
    )
    if (count := sum(len(field.marks) for field in training_fields)) < _MIN_POINTS:
        raise UsageError(f"only {count} points remain for training; mark at least {_MIN_POINTS}")
    vessels, cells, other_stains = _generate_auxiliary_examples(options, settings, classes)
    marked_examples = [create_marked_example(field) for field in training_fields]
    with Progress("training", settings.steps, "steps") as progress:
        graph, weights = fit_network(
            [
                (vessels, 8),
                (marked_examples, 5),
                (cells, 1 if other_stains else 3),
                (other_stains, 2),
            ],
            steps=settings.steps,
            seed=settings.seed,
            start=start.get_array_group("weights") if start else None,
            threads=options.workers,
            on_step=progress.finish_item,
        )
    card = _create_card(
        f"{count:,} marked vessels in {len(training_fields)} fields", start, settings
    )
    arrays = models.create_network_arrays(graph, weights)
    if start and not other_stains:
        # A network fine-tuned only on vessels classifies every real stain as vascular, so the base
        # network keeps predicting `foreign`.
        arrays[STAIN_NETWORK_KEY] = start.arrays.get(STAIN_NETWORK_KEY, start.arrays["onnx"])
    model = Model(card, arrays, storage.compute_digest(graph))
    models_by_name = {"held_out": model, "held_out_before": start}
    scores = {
        name: evaluation.score_model(candidate, held_out, VesselParameters.parse({}))
        for name, candidate in models_by_name.items()
        if candidate and held_out
    }
    return Model(card.model_copy(update={"scores": scores}), model.arrays)


def _create_card(data_description: str, start: Model | None, settings: Settings) -> Card:
    return Card(
        stage="vessels",
        method="8-bit U-Net for the bodies and cores of vessels, and for stain of other shapes",
        mpp=ANALYSIS_MPP,
        **settings.build_card_fields(f"Synthetic phantoms, and {data_description}.", start),
        limits=f"For CD31 or CD34 in DAB. {settings.limits}",
        settings=settings.model_dump(include={"steps", "from_scratch", "holdout", "seed"}),
    )


def _split_fields(
    labeled_fields: list[tuple[MarkedField, str | None]], settings: Settings
) -> tuple[list[MarkedField], list[MarkedField]]:
    """Split into training and held-out fields: by patient if there are several, else by field.

    A single field is split by rows, and its bottom part is held out.
    """
    fields = [field for field, _ in labeled_fields]
    if not settings.holdout:
        return fields, []
    if len(fields) == 1:
        rows = np.flatnonzero(fields[0].marked.any(1))
        split_row = int(np.quantile(rows, 1 - settings.holdout)) if len(rows) else 0
        return [_select_rows(fields[0], 0, split_row)], [
            _select_rows(fields[0], split_row, len(fields[0].marked))
        ]
    groups = [patient or f"field {index}" for index, (_, patient) in enumerate(labeled_fields)]
    groups = groups if len(set(groups)) > 1 else list(map(str, range(len(fields))))
    is_held_out = select_held_out_groups(groups, settings.holdout, settings.seed)
    return list(compress(fields, ~is_held_out)), list(compress(fields, is_held_out))


def _select_rows(field: MarkedField, top: int, bottom: int) -> MarkedField:
    marked, y = np.zeros_like(field.marked), shapely.get_y(shapely.centroid(field.marks))
    marked[top:bottom] = field.marked[top:bottom]
    return MarkedField(field.amounts, field.marks[(y >= top) & (y < bottom)], marked)


def _generate_auxiliary_examples(
    options: Options, settings: Settings, classes: Array
) -> tuple[list[Example], list[Example], list[Example]]:
    """Return examples of vessel phantoms, cell phantoms, and patches of other stains.

    During fine-tuning they prevent forgetting of patterns that the annotated fields lack.
    """

    def open_slides(urls: Sequence[str]) -> list[StainedSlide]:
        entries = (
            SlideInput(storage.resolve_location(url), default_mpp=options.mpp) for url in urls
        )
        return [StainedSlide(entry, classes) for entry in entries]

    def create_example(phantom: immunostains.Immunostain) -> Example:
        stains = staining.estimate_staining(
            phantom.rgb, np.array(canvas.GLASS), classes, VesselParameters.parse({})
        )
        amounts = stains.compute_amounts(staining.downsample_by_two(phantom.rgb))
        if phantom.labels is None:
            return examples.create_nonvascular_example(amounts)
        return examples.create_vessel_example(amounts, phantom.labels[::2, ::2])

    tissues = [
        patch
        for slide in open_slides(options.counterstain)
        for patch in slide.sample_unstained_patches()
    ]
    other_stains = [
        patch
        for slide in open_slides(options.other_stain)
        for patch in slide.sample_stained_patches()
    ]
    rng = np.random.default_rng(settings.seed)
    count = min(settings.steps // _STEPS_PER_PHANTOM + 1, _MAX_PHANTOMS)
    return (
        [create_example(immunostains.generate_vessel_field(rng, tissues)) for _ in range(count)],
        [
            create_example(immunostains.generate_cell_field(rng, tissues))
            for _ in range(count // 4 + 1)
        ],
        [
            examples.create_nonvascular_example(amounts)._replace(is_real=True)
            for amounts in other_stains
        ],
    )
