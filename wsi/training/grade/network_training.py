"""The network of a new grade model: inherited, or distilled on crops of the labeled images."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import cv2
import numpy as np

from wsi import models, storage
from wsi.compartments.encoder import FEATURE_COUNT
from wsi.errors import UsageError, format_missing_extra_message
from wsi.grading import augmentation, network
from wsi.models import Model
from wsi.pipeline.options import RegionParameters
from wsi.pipeline.scope import find_scope
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.grade.labels import Label
from wsi.training.grade.settings import Settings
from wsi.types import Array

if TYPE_CHECKING:
    from wsi.training.grade.distillation.loop import Crop

# A teacher pass costs more than a student step, so each crop is reused with this many stainings.
_AUGMENTATIONS_PER_CROP = 5
_SIDE = 2 * network.BLOCK


def prepare_network(
    initial_model: Model,
    tissue_encoder: Model | None,
    labels: Sequence[Label],
    weights: Array,
    settings: Settings,
) -> Model:
    """Return a new network, or else that of `initial_model`, or else the bundled one.

    `tissue_encoder` replaces the network's own.
    """
    if settings.network_steps:
        arrays = _distill_network(labels, weights, settings)
        backbone = Model(initial_model.card, arrays, str(arrays["digest"]))
    else:
        bundled = models.load_bundled_model("grade")
        backbone = network.extract_network(initial_model) or bundled.extract_submodel("network")
    return _embed_tissue_encoder(backbone, tissue_encoder) if tissue_encoder else backbone


def _embed_tissue_encoder(backbone: Model, tissue_encoder: Model) -> Model:
    """Return `backbone` with `tissue_encoder`, and without what depends on an earlier one."""
    digest = storage.compute_digest(
        backbone.arrays["onnx"].tobytes() + tissue_encoder.digest.encode()
    )
    encoder_arrays = models.prefix_arrays(
        "histology",
        {**tissue_encoder.arrays, "digest": tissue_encoder.digest, "width": FEATURE_COUNT},
    )
    arrays = backbone.drop_array_groups("histology", "organ").arrays
    return Model(backbone.card, {**arrays, **encoder_arrays, "digest": np.array(digest)}, digest)


def _distill_network(
    labels: Sequence[Label], weights: Array, settings: Settings
) -> dict[str, Array]:
    """Distill a network, and return the model arrays under ``network/``."""
    try:
        from wsi.training.grade.distillation import loop
    except ImportError:
        raise UsageError(format_missing_extra_message("distilling a network", "distil")) from None
    steps, seed = settings.network_steps, settings.seed
    count = max(steps * loop.BATCH_SIZE // _AUGMENTATIONS_PER_CROP, 2)
    crops = list(_sample_crops(labels, weights, count, np.random.default_rng(seed), settings))
    if len(crops) < 2:
        raise UsageError("the labelled images have too little tissue to distil a network on")
    arrays = loop.export_student(
        loop.train_student(crops, loop.compute_targets(crops), steps, seed), crops
    )
    return arrays | {"digest": np.array(storage.compute_digest(arrays["onnx"].tobytes()))}


def _sample_crops(
    labels: Sequence[Label],
    weights: Array,
    crop_count: int,
    rng: np.random.Generator,
    parameters: RegionParameters,
) -> Iterator[Crop]:
    from wsi.training.grade.distillation.loop import Crop

    # The square root reduces the effect of `weights`: label noise does not affect distillation.
    cumulative_fractions = np.sqrt(weights).cumsum() / np.sqrt(weights).sum()
    for label, count in zip(
        labels, np.diff(np.rint(cumulative_fractions * crop_count), prepend=0), strict=True
    ):
        if not count:
            continue
        scope = find_scope(label.item.entry, label.item.entry.open_slide(), parameters)
        mask, background = scope.compute_mask(), scope.tissue.glass
        for box in scope.sample_boxes(mask, int(count), _SIDE, ANALYSIS_MPP):
            stacked = np.dstack(
                [scope.slide.plane(ANALYSIS_MPP).read(box), mask.sample_box(box, ANALYSIS_MPP)]
            )
            stacked = cv2.resize(stacked, (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC)
            rgb, tissue = augmentation.augment_geometry(
                stacked[..., :3], stacked[..., 3] > 0, background, rng
            )
            if tissue.mean() > 0.2:
                yield Crop(rgb, tissue[::2, ::2].copy(), background)
