"""`wsi train encoder`: the tissue encoder, from several kinds of labels at once."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from pydantic import Field, PositiveFloat

from wsi import models
from wsi.compartments.encoder import FEATURE_STEP, MPP
from wsi.errors import UsageError, format_missing_extra_message
from wsi.grading.parameters import SPLIT_VALUES
from wsi.io.annotations import class_names
from wsi.models import Card, Model
from wsi.pipeline.options import Names
from wsi.training.encoder.batches import BatchDataset
from wsi.training.encoder.examples import read_examples
from wsi.training.labels import NetworkParameters, TrainOptions, check_source_count

Options = TrainOptions
# These batches set the teacher's standardization and the ranges of the 8-bit activations.
_SAMPLE_BATCH_COUNT = 8


class Settings(NetworkParameters):
    steps: int = Field(5000, ge=1, description="Number of optimization steps.")
    batch_size: int = Field(32, ge=2, le=1024, description="Crops of 160 µm in each step.")
    rate: float = Field(0.004, gt=0, le=0.1, description="Learning rate.")
    classes: Names = Field(
        ("nucleus",), description="The classes of nuclei, each as its synonyms: tumour=neoplastic."
    )
    weights: Annotated[tuple[PositiveFloat, ...], SPLIT_VALUES] = Field(
        (), description="Relative sampling frequency of each of the LABELS; by default equal."
    )


def fit(sources: Sequence[str], model_url: str, options: TrainOptions, settings: Settings) -> Model:
    """Train an encoder from random weights, with checkpoints beside `model_url`."""
    try:
        import torch

        from wsi.models import fitting, quantization
        from wsi.training import optimization
        from wsi.training.encoder.network import MultiTaskNetwork
        from wsi.training.encoder.teacher import Teacher
    except ImportError:
        raise UsageError(format_missing_extra_message("training the encoder", "distil")) from None
    check_source_count("weights", settings.weights, sources)
    weights = settings.weights or [1.0] * len(sources)
    nucleus_classes = class_names.split_synonyms(settings.classes)
    examples, tissue_classes = read_examples(sources, nucleus_classes, options.mpp)
    class_counts = len(nucleus_classes), len(tissue_classes)
    dataset = BatchDataset(
        examples, weights, class_counts, batch_size=settings.batch_size, seed=settings.seed
    )
    inputs = (
        values for e in examples for values in (e.rgb, e.nuclei, e.tissue, np.array(e.organ or ""))
    )
    run = optimization.TrainingRun.create(dataset, inputs, model_url, settings, options.workers)
    fitting.configure_torch(settings.seed, options.workers)
    sample = [dataset[index] for index in range(min(_SAMPLE_BATCH_COUNT, settings.steps))]
    teacher = Teacher(torch.tensor(np.concatenate([b.normalized for b in sample])), run.device)
    network = MultiTaskNetwork([*class_counts, len(dataset.organs), teacher.width])
    run.fit_network(
        "encoder",
        network,
        lambda batch: network.compute_loss(batch, teacher(batch.normalized)),
        settings.steps,
        settings.rate,
    )
    calibration = [batch.darkness for batch in sample]
    graph = quantization.export_quantized_onnx(
        network.encoder.cpu(), calibration, "darkness", FEATURE_STEP, ["features"]
    )
    run.remove_checkpoints()
    nucleus_count = sum(len(e.nuclei) for e in examples if e.nuclei is not None)
    summary = f"{len(examples):,} images, with {nucleus_count:,} classed nuclei."
    card = Card(
        stage="encoder",
        method="8-bit convolutional network, trained on nuclear types, tissue classes, organs "
        "and the features of DINOv2-small",
        mpp=MPP,
        **settings.build_card_fields(summary, None),
        limits=f"It gives features, not classes. {settings.limits}",
        settings=settings.model_dump(include={"steps", "batch_size", "rate", "seed"}),
    )
    return Model(card, models.create_network_arrays(graph, {}))
