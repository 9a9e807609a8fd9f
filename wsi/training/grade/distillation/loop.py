"""Training of a student network to predict DINOv2 features from stain-augmented images."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from wsi import models
from wsi.grading import augmentation, network
from wsi.imaging import stains
from wsi.models import quantization
from wsi.models.cells import CELL_PX
from wsi.slides.readers.source import downsample_by_averaging
from wsi.training.dinov2 import Dinov2
from wsi.training.grade.distillation.student import Student
from wsi.types import Array

BATCH_SIZE = 16
_LEARNING_RATES = 6e-4, 3e-3
# Inference uses only window means, but the per-cell loss provides far more training signal.
_CELL_WEIGHT = 0.15
# The 8-bit outputs span ± this many standard deviations of the block means.
_OUTPUT_RANGE = 12
_log = logging.getLogger("wsi")


class Crop(NamedTuple):
    """One block at 0.5 µm per pixel, with its tissue mask at 1 µm per pixel."""

    rgb: Array
    tissue: Array
    background: Array

    def render_input(self, rng: np.random.Generator | None = None) -> Array:
        """Return the stain-normalized network input, augmented if `rng` is given."""
        rgb = downsample_by_averaging(
            augmentation.augment_scan(self.rgb, rng) if rng else self.rgb, 2
        )
        rgb = augmentation.augment_stain(rgb, self.background, rng) if rng else rgb
        return stains.normalize_mean_density(rgb, self.tissue, self.background)


def compute_targets(crops: Sequence[Crop]) -> Array:
    """Compute the teacher's vector for each cell, standardized over the means of `crops`."""
    teacher = Dinov2(tokens_per_cell=1, device=torch.device("cpu"))
    cell_count = network.BLOCK // CELL_PX
    tokens = np.empty((len(crops), cell_count, cell_count, teacher.width), np.float16)
    for start in range(0, len(crops), BATCH_SIZE):
        images = np.stack([crop.render_input() for crop in crops[start : start + BATCH_SIZE]])
        tokens[start : start + BATCH_SIZE] = teacher.compute_features(torch.tensor(images)).numpy()
    means = tokens.mean((1, 2), np.float32)
    tokens -= means.mean(0)
    tokens /= means.std(0)
    return tokens


def train_student(crops: Sequence[Crop], targets: Array, steps: int, seed: int) -> Student:
    torch.manual_seed(seed)
    rng, student = np.random.default_rng(seed), Student.from_pretrained(targets.shape[-1])
    student.to(memory_format=torch.channels_last).train()
    groups = [*student.layer2.parameters(), *student.layer3.parameters()], student.head.parameters()
    optimizer = torch.optim.AdamW(
        [{"params": group} for group in groups], weight_decay=0.05, fused=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, list(_LEARNING_RATES), steps, pct_start=0.1, anneal_strategy="linear"
    )
    order, losses = np.resize(rng.permutation(len(crops)), (steps, BATCH_SIZE)), []
    for step, batch_indices in enumerate(order, 1):
        pairs = [
            _rotate_and_flip(rng, crops[i].render_input(rng), targets[i]) for i in batch_indices
        ]
        images, batch_targets = (
            torch.from_numpy(np.stack(group)).float() for group in zip(*pairs, strict=True)
        )
        error = student(images) - batch_targets
        block_loss = error.mean((1, 2)).square().mean()
        optimizer.zero_grad()
        (block_loss + _CELL_WEIGHT * error.square().mean()).backward()
        optimizer.step()
        schedule.step()
        losses.append(block_loss.item())
        if step % 100 == 0:
            _log.info("step %d of %d: block loss %.3f", step, steps, np.mean(losses[-100:]))
    return student.eval()


def _rotate_and_flip(rng: np.random.Generator, *images: Array) -> list[Array]:
    rotation_count, mirror = int(rng.integers(4)), rng.choice([-1, 1])
    return [np.rot90(image[::mirror], rotation_count) for image in images]


def export_student(student: Student, crops: Sequence[Crop]) -> dict[str, Array]:
    images = [crop.render_input()[None] for crop in crops[:: max(len(crops) // 64, 1)]]
    graph = quantization.export_quantized_onnx(
        student, images, "rgb", _OUTPUT_RANGE / 128, ["features"]
    )
    width = np.array(student.head[-1].out_channels)
    return models.create_network_arrays(graph, {}) | {"width": width}
