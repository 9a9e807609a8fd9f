"""`wsi train nuclei`: trains the evidence network, its cell types and the shape prior."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from wsi import models, storage
from wsi.errors import UsageError, format_missing_extra_message
from wsi.grading.parameters import SPLIT_VALUES
from wsi.models import Card, Model
from wsi.nuclei import network, prior
from wsi.nuclei.detector import Detector
from wsi.nuclei.parameters import NucleiParameters
from wsi.parameters import TypeHint
from wsi.pipeline.options import Names, Paths
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.labels import (
    LabeledImage,
    NetworkParameters,
    TrainOptions,
    check_source_count,
    read_labeled_images,
    select_held_out_groups,
)
from wsi.training.nuclei import labels, scores
from wsi.training.nuclei.batches import BatchDataset
from wsi.training.nuclei.examples import Example, OutlineKind, find_isolated_outlines
from wsi.types import Array, Json

Options = TrainOptions
_MIN_PRIOR_OUTLINES, _MAX_PRIOR_OUTLINES = 10, 6000
_SCRATCH_RATE, _FINE_TUNING_RATE = 3e-3, 5e-4
_CARD_SETTINGS = {"steps", "batch_size", "teacher_steps", "from_scratch", "holdout", "seed"}


class Settings(NetworkParameters):
    steps: int = Field(2000, ge=1, description="Number of optimization steps.")
    batch_size: int = Field(8, ge=1, le=1024, description="Crops of 64 µm in each step.")
    teacher_steps: int = Field(
        0,
        ge=0,
        description="Steps to train a large teacher network from random weights, which the "
        "network is then distilled from. 0 trains none. It needs a GPU and many outlines.",
    )
    from_scratch: bool = Field(
        False, description="Start from random weights, not from a trained model."
    )
    width: int = Field(
        1, ge=1, le=4, description="Multiplies the channel counts of a network from scratch."
    )
    rate: float | None = Field(
        None,
        gt=0,
        le=0.1,
        description=f"Learning rate: {_SCRATCH_RATE} from scratch, else {_FINE_TUNING_RATE}.",
    )
    holdout: float = Field(
        0.2, ge=0, lt=1, description="Fraction of the patients held out for validation."
    )
    classes: Names = Field(
        (),
        description="The cell types to train, instead of every class in the labels. "
        "tumour,stroma=spindle gives two types; the second merges two classes.",
    )
    weights: Annotated[tuple[PositiveFloat, ...], SPLIT_VALUES] = Field(
        (),
        description="Relative sampling frequency of each of the LABELS. "
        "By default, images are sampled by their number of nuclei.",
    )
    outlines: Annotated[
        tuple[OutlineKind, ...], SPLIT_VALUES, TypeHint("str | Sequence[str]", "KIND")
    ] = Field(
        (),
        description="For each of the LABELS: complete (the default), merged if touching nuclei "
        "share an outline, or partial if some nuclei have none.",
    )
    min_nuclear_fraction: float | None = Field(
        None,
        gt=0,
        lt=1,
        description="A marker is nuclear if the network confidently assigns this fraction of dark "
        "DAB to nuclei. Long training lowers it. By default that of the base model.",
    )
    unlabelled: Paths = Field(
        (), description="Slides without labels, for the consistency loss and for distillation."
    )


def fit(sources: Sequence[str], model_url: str, options: TrainOptions, settings: Settings) -> Model:
    """Train a nuclei model on the label `sources`, with checkpoints beside `model_url`."""
    try:
        from wsi.models import fitting
        from wsi.training import optimization
        from wsi.training.nuclei import loop as training
    except ImportError:
        raise UsageError(format_missing_extra_message("training the network", "train")) from None
    # Fail before the labels are read.
    optimization.select_device(settings.device)
    base = (
        None if settings.from_scratch else models.select_models(["nuclei"], options.model)["nuclei"]
    )
    base_classes = network.get_classes(base) if base else []
    train_set, validation_set, label_classes = _read_sources(sources, options.mpp, settings)
    classes, templates = label_classes or base_classes, _fit_prior(train_set, base)
    labelled = _add_pseudo_labels(train_set, base) if base else train_set
    examples = [
        *labelled,
        *labels.read_unlabelled_examples(settings.unlabelled, options.mpp),
    ]
    dataset = BatchDataset(
        examples,
        ANALYSIS_MPP,
        batch_size=settings.batch_size,
        seed=settings.seed,
        source_weights=settings.weights,
    )
    run = optimization.TrainingRun.create(
        dataset, _list_inputs(examples, base), model_url, settings, options.workers
    )
    fitting.configure_torch(settings.seed, options.workers)
    student = training.create_network(
        base, len(classes), settings.width, reset_classes=classes != base_classes
    )
    teacher = None
    if settings.teacher_steps:
        teacher = training.fit_teacher(run, len(classes), settings.teacher_steps)
    rate = settings.rate or (_FINE_TUNING_RATE if base else _SCRATCH_RATE)
    training.fit_network(run, student, settings.steps, rate, teacher)
    graph, weights = training.export_network(student, dataset)
    arrays = {**models.create_network_arrays(graph, weights), "prior": templates}
    capabilities = _describe_capabilities(labelled, classes)
    capabilities |= _select_dab_settings(labelled, base, settings)
    card = _create_card(train_set, base, settings, capabilities)
    card.scores = _score_models(
        Model(card, arrays, storage.compute_digest(graph)), base, validation_set
    )
    run.remove_checkpoints()
    return Model(card, arrays)


def _read_sources(
    sources: Sequence[str], default_mpp: float | None, settings: Settings
) -> tuple[list[Example], list[Example], list[str]]:
    """Return the training examples, the validation examples and the type names of the labels."""
    check_source_count("weights", settings.weights, sources)
    check_source_count("outlines", settings.outlines, sources)
    items_by_source = [list(read_labeled_images([source], default_mpp)) for source in sources]
    outline_kinds: Sequence[OutlineKind] = settings.outlines or ["complete"] * len(sources)
    examples, classes = labels.read_examples(items_by_source, outline_kinds, settings.classes)
    return *_split_examples(examples, items_by_source, settings), classes


def _list_inputs(examples: Sequence[Example], base: Model | None) -> Iterator[Array | None]:
    """Yield all data on which the optimization depends, which identifies its checkpoints."""
    yield np.array(base.digest if base else "")
    for example in examples:
        yield np.array([example.mpp, example.source_index])
        yield from (example.rgb, example.labels, example.centers)


def _create_detector(model: Model) -> Detector:
    return Detector(NucleiParameters.parse({}), model)


def _score_models(model: Model, base: Model | None, validation_set: Sequence[Example]) -> Json:
    """Score `model` and its `base` model on `validation_set`, for the card."""
    return {
        name: scores.score_detector(
            _create_detector(candidate),
            validation_set,
            score_types=network.get_classes(candidate) == network.get_classes(model),
        )
        for name, candidate in (("held_out", model), ("held_out_before", base))
        if candidate and validation_set
    }


def _fit_prior(examples: Sequence[Example], base: Model | None) -> Array:
    """Fit the shape prior to the outlines of `examples`, or return that of `base` without any."""
    label_images = [example.labels for example in examples if example.labels is not None]
    if base and not label_images:
        return base.arrays["prior"]
    outlines = [outline for labels in label_images for outline in find_isolated_outlines(labels)]
    if len(outlines) < _MIN_PRIOR_OUTLINES:
        raise UsageError(
            f"only {len(outlines)} outlined nuclei touch no other nucleus; "
            f"the shape prior needs {_MIN_PRIOR_OUTLINES}"
        )
    return prior.learn_prior(outlines[:: len(outlines) // _MAX_PRIOR_OUTLINES + 1])


def _add_pseudo_labels(examples: list[Example], base: Model) -> list[Example]:
    """Add the outlines or types that `base` predicts if no example has any, against forgetting."""
    detector = _create_detector(base)
    if all(example.labels is None for example in examples):
        return [replace(e, labels=scores.predict_example(detector, e).labels) for e in examples]
    if network.get_classes(base) and not any(len(example.centers) for example in examples):
        return [replace(e, centers=scores.predict_example(detector, e).centers) for e in examples]
    return examples


def _describe_capabilities(examples: Sequence[Example], classes: list[str]) -> Json:
    """Return the card settings that analyses read. Augmentation always simulates DAB from H&E."""
    outlined_stains = {example.stain for example in examples if example.labels is not None}
    typed_stains = {example.stain for example in examples if len(example.centers)}
    return {
        "stains": sorted(outlined_stains | {"he", "dab"}),
        "classes": classes if typed_stains else [],
        "typed_stains": sorted(typed_stains),
    }


def _select_dab_settings(
    examples: Sequence[Example], base: Model | None, settings: Settings
) -> Json:
    """Return the card settings for immunostains. A network that saw real ones reads them as is."""
    inherited = network.load_settings(base) if base else None
    has_real_dab = any(example.stain == "dab" for example in examples)
    fraction = inherited.min_nuclear_fraction if inherited else network.DEFAULT_MIN_NUCLEAR_FRACTION
    return {
        "restains_dab": not has_real_dab and (not inherited or inherited.restains_dab),
        "min_nuclear_fraction": settings.min_nuclear_fraction or fraction,
    }


def _create_card(
    examples: Sequence[Example], base: Model | None, settings: Settings, capabilities: Json
) -> Card:
    outline_count = sum(example.instance_count for example in examples)
    typed_count = sum(len(example.centers) for example in examples)
    summary = (
        f"{outline_count:,} outlined and {typed_count:,} typed nuclei in {len(examples):,} images."
    )
    return Card(
        stage="nuclei",
        method="8-bit U-Net evidence and cell types, and a PCA shape prior, for AdACM",
        mpp=ANALYSIS_MPP,
        **settings.build_card_fields(summary, base),
        limits=f"For scans at 0.25 to 1 µm per pixel. {settings.limits}",
        settings=settings.model_dump(include=_CARD_SETTINGS) | capabilities,
    )


def _split_examples(
    examples: list[Example], items_by_source: list[list[LabeledImage]], settings: Settings
) -> tuple[list[Example], list[Example]]:
    """Split `examples` into training and validation sets by patient, stratified by source.

    With a single patient, the bottom rows of each image are the validation set.
    """
    if not settings.holdout:
        return examples, []
    groups = [[item.group or item.entry.url for item in items] for items in items_by_source]
    all_groups = [name for names in groups for name in names]
    if len(set(all_groups)) == 1:
        split_rows = [(e, round(len(e.rgb) * (1 - settings.holdout))) for e in examples]
        return (
            [example.crop_rows(0, row) for example, row in split_rows],
            [example.crop_rows(row, len(example.rgb)) for example, row in split_rows],
        )
    strata = [names for names in groups if len(set(names)) > 1] or [all_groups]
    validation_groups = [
        name
        for names in strata
        for name in compress(names, select_held_out_groups(names, settings.holdout, settings.seed))
    ]
    is_validation = np.isin(all_groups, validation_groups)
    return list(compress(examples, ~is_validation)), list(compress(examples, is_validation))
