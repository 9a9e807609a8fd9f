"""The training of the evidence network and of its teacher, and the export of the network."""

import copy
from collections.abc import Callable
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from wsi.models import Model, fitting, quantization
from wsi.nuclei.evidence import LOGIT_STEP
from wsi.training.nuclei.batches import Batch, BatchDataset
from wsi.training.nuclei.losses import LossWeights, compute_loss
from wsi.training.nuclei.unet import TeacherUNet, UNet, remove_chroma_detail
from wsi.training.optimization import TrainingRun
from wsi.types import Array

_TEACHER_RATE = 2e-3
_CALIBRATION_CROP_COUNT = 256


def fit_teacher(run: TrainingRun, class_count: int, step_count: int) -> nn.Module:
    """Train a teacher from random weights, and return it in evaluation mode."""
    teacher = TeacherUNet(class_count)
    run.fit_network("teacher", teacher, create_loss(teacher, None), step_count, _TEACHER_RATE)
    remove_chroma_detail(teacher)
    return teacher


def fit_network(
    run: TrainingRun, network: UNet, step_count: int, rate: float, teacher: nn.Module | None
) -> None:
    """Train `network` in place, with the peak learning rate `rate`."""
    run.fit_network("network", network, create_loss(network, teacher), step_count, rate)
    remove_chroma_detail(network)


def create_loss(network: nn.Module, teacher: nn.Module | None) -> Callable[[Batch[Tensor]], Tensor]:
    """Return the loss function of `network`, which also distills `teacher` if there is one."""

    def compute_batch_loss(batch: Batch[Tensor]) -> Tensor:
        remove_chroma_detail(network)
        darkness = batch.darkness.float()
        with fitting.create_autocast(darkness.device):
            outputs = network(darkness)
            with torch.no_grad():
                soft_targets = teacher(darkness[: len(batch.target)]) if teacher else ()
        return compute_loss(
            batch,
            [output.float() for output in outputs],
            [output.float() for output in soft_targets],
            LossWeights(),
        )

    return compute_batch_loss


def create_network(
    base_model: Model | None, class_count: int, width: int, *, reset_classes: bool
) -> UNet:
    """Return a network with the weights of `base_model`, or else a random one of `width`."""
    if base_model is None:
        return UNet(class_count, width)
    weights = base_model.get_array_group("weights")
    if reset_classes:
        weights = {name: w for name, w in weights.items() if not name.startswith("types.1")}
    return UNet.from_weights(weights, class_count)


def export_network(network: UNet, dataset: BatchDataset) -> tuple[bytes, dict[str, Array]]:
    """Return `network` as 8-bit ONNX, calibrated on `dataset`, and its float weights.

    The graph maps uint8 ``255 - RGBA`` to uint8 logits, and omits the centroid offsets.
    """
    exported = copy.deepcopy(network).cpu()
    head = cast(nn.Conv2d, exported.head[-1])
    head.weight, head.bias = (nn.Parameter(values[:8].detach()) for values in head.parameters())
    batch_count = -(-_CALIBRATION_CROP_COUNT // dataset.batch_size)
    images = np.concatenate([dataset[index].darkness for index in range(batch_count)])
    # Activation ranges are means over batches, so the batch size is fixed.
    calibration = np.array_split(images, len(images) // 9)
    output_names = ("logits", "types") if network.types else ("logits",)
    graph = quantization.export_quantized_onnx(
        exported, calibration, "darkness", LOGIT_STEP, output_names
    )
    return graph, fitting.get_weights(network)
