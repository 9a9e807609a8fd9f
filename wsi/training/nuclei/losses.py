"""The training loss: outlines, cell types, distillation and consistency between scans."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from wsi.training.nuclei.batches import TARGET_SCALES, Batch

# Each quantity has four output channels, one for each pixel of a 2 x 2 cell.
_FOREGROUND, _DEPTH, _EVIDENCE, _OFFSETS = slice(4), slice(4, 8), slice(8), slice(8, None)
_DEFAULT_PIXEL_WEIGHT = 1 / 3
_OFFSET_UNIT_UM = 2


class LossWeights(NamedTuple):
    types: float = 0.3
    consistency: float = 5.0
    bias: float = 0.4
    teacher: float = 0.5
    """The teacher's fraction of the target on annotated pixels. On other pixels it is 1."""


class _OutlineTarget(NamedTuple):
    """Tensors in the layout of the network output."""

    foreground: Tensor
    depth: Tensor
    weight: Tensor
    annotated: Tensor
    offsets: Tensor


def compute_loss(
    batch: Batch[Tensor],
    outputs: Sequence[Tensor],
    teacher_outputs: Sequence[Tensor],
    weights: LossWeights,
) -> Tensor:
    """Return the scalar loss of `outputs` for `batch`. `teacher_outputs` may be empty."""
    crop_count = len(batch.target)
    logits, rescan_logits = outputs[0][:crop_count], outputs[0][crop_count:]
    target = _decode_target(batch.target)
    if teacher_outputs:
        target = _blend_teacher_target(target, teacher_outputs[0], weights.teacher)
    loss = _compute_outline_loss(logits, target)
    loss = loss + _compute_consistency_loss(logits, rescan_logits, target.annotated, weights)
    if len(outputs) > 1:
        type_logits = outputs[1][:crop_count]
        loss = loss + weights.types * _compute_type_loss(type_logits, batch.classes)
        if teacher_outputs:
            distillation = _compute_type_distillation_loss(type_logits, teacher_outputs, batch)
            loss = loss + weights.types * distillation
    return loss


def _decode_target(quantized: Tensor) -> _OutlineTarget:
    cells = quantized.unflatten(2, (-1, 2)).unflatten(4, (-1, 2)).permute(1, 0, 2, 4, 3, 5)
    foreground, depth, weight, annotated, offset_x, offset_y = (
        plane.flatten(3) / scale for plane, scale in zip(cells, TARGET_SCALES, strict=True)
    )
    offsets = torch.cat([offset_x, offset_y], -1) / _OFFSET_UNIT_UM
    return _OutlineTarget(foreground, depth, weight, annotated, offsets)


def _blend_teacher_target(
    target: _OutlineTarget, teacher_logits: Tensor, teacher_fraction: float
) -> _OutlineTarget:
    """Mix the teacher's prediction into `target`, and use it alone where labels are unreliable."""
    label_fraction = 1 - teacher_fraction
    depth_fraction = label_fraction * (target.weight / _DEFAULT_PIXEL_WEIGHT).clamp(max=1)
    foreground, depth = teacher_logits[..., _EVIDENCE].sigmoid().chunk(2, -1)
    return _OutlineTarget(
        foreground.lerp(target.foreground, label_fraction * target.annotated),
        depth.lerp(target.depth, depth_fraction),
        target.weight.clamp(min=_DEFAULT_PIXEL_WEIGHT),
        torch.ones_like(target.annotated),
        teacher_logits[..., _OFFSETS].lerp(target.offsets, depth_fraction.repeat(1, 1, 1, 2)),
    )


def _compute_outline_loss(logits: Tensor, target: _OutlineTarget) -> Tensor:
    foreground_logits, depth_logits = (logits[..., s].contiguous() for s in (_FOREGROUND, _DEPTH))
    predicted = foreground_logits.sigmoid() * target.annotated
    intersection = (predicted * target.foreground).sum()
    dice = 1 - (2 * intersection + 1) / (predicted.sum() + target.foreground.sum() + 1)
    offset_errors = functional.smooth_l1_loss(
        logits[..., _OFFSETS], target.offsets, reduction="none", beta=0.1
    )
    offset_weight = (target.weight * (target.foreground > 0.7)).repeat(1, 1, 1, 2)
    foreground_weight = 0.5 * target.annotated + 1.5 * target.weight
    cross_entropy = functional.binary_cross_entropy_with_logits
    pixel_loss = (
        cross_entropy(foreground_logits, target.foreground, foreground_weight)
        + 6 * cross_entropy(depth_logits, target.depth, target.weight)
        + 4 * (offset_errors * offset_weight).mean()
    )
    return pixel_loss / target.annotated.mean().clamp(min=0.1) + 0.5 * dice


def _compute_consistency_loss(
    logits: Tensor, rescan_logits: Tensor, annotated: Tensor, weights: LossWeights
) -> Tensor:
    """Penalize differences between the first crops of `logits` and their rescans."""
    rescan_count = len(rescan_logits)
    original = logits[:rescan_count, ..., _EVIDENCE].sigmoid()
    # Without a target, the original gets no gradient; else both could collapse to background.
    original = torch.where(annotated[:rescan_count, ..., :1] > 0, original, original.detach())
    difference = rescan_logits[..., _EVIDENCE].sigmoid() - original
    # The mean difference of a crop is what changes its nucleus count.
    bias = difference.unflatten(-1, (2, 4)).mean((1, 2, 4)).abs().mean()
    return weights.consistency * difference.square().mean() + weights.bias * bias


def _compute_type_loss(type_logits: Tensor, classes: Tensor) -> Tensor:
    errors = functional.cross_entropy(
        type_logits.flatten(0, 2),
        classes.flatten(),
        ignore_index=-1,
        reduction="none",
        label_smoothing=0.03,
    )
    return errors.sum() / ((classes >= 0).sum() + 30)


def _compute_type_distillation_loss(
    type_logits: Tensor, teacher_outputs: Sequence[Tensor], batch: Batch[Tensor]
) -> Tensor:
    """Return the cross-entropy with the teacher's types, near the centers that it predicts."""
    teacher_logits, teacher_types = teacher_outputs
    depth = functional.avg_pool2d(teacher_logits[..., _DEPTH].sigmoid().mean(-1), 2)
    mask = (depth > 0.5) & batch.is_typable[:, None, None]
    errors = -(teacher_types.softmax(-1) * type_logits.log_softmax(-1)).sum(-1)
    return (errors * mask).sum() / (mask.sum() + 30)
