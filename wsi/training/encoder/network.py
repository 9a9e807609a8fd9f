"""The encoder network, and the heads and loss that train it."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsi.compartments.encoder import FEATURE_COUNT
from wsi.models import fitting
from wsi.models.cells import CELL_PX
from wsi.training.encoder.batches import CROP_PX, HEATMAP_STRIDE, Batch
from wsi.training.nuclei.unet import create_layer

_DECODER_WIDTH = 32
_HEATMAP_WEIGHT, _DENSITY_WEIGHT, _TISSUE_WEIGHT, _ORGAN_WEIGHT = 4.0, 2.0, 1.0, 0.25
# Grading uses means over windows, and compartments use single cells.
_QUADRANT_TEACHER_WEIGHT, _CELL_TEACHER_WEIGHT = 1.5, 0.4


class Encoder(nn.Module):
    """A network from 255 - RGB, as (batch, y, x, 3), to standardized features for each cell.

    It has only the layer types of `wsi.models.winograd`, and costs 11,000 multiplications a pixel.
    """

    def __init__(self) -> None:
        super().__init__()
        layer = create_layer
        self.quarter_scale = nn.Sequential(
            layer(3, 24, 4, 2), layer(24, 48, 2, 2), layer(48, 48), layer(48, 48)
        )
        self.eighth_scale = nn.Sequential(layer(48, 96, 2, 2), layer(96, 96), layer(96, 96))
        self.cell_scale = nn.Sequential(
            layer(96, 192, 2, 2),
            layer(192, 192),
            layer(192, 192),
            layer(192, 192),
            layer(192, 384, 1),
            nn.Conv2d(384, FEATURE_COUNT, 1, bias=False),
            nn.BatchNorm2d(FEATURE_COUNT, momentum=0.03, affine=False),
        )

    def compute_scales(self, darkness: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the channels-first maps at 1/4, 1/8 and 1/16 scale."""
        quarter = self.quarter_scale(darkness.permute(0, 3, 1, 2))
        eighth = self.eighth_scale(quarter)
        return quarter, eighth, self.cell_scale(eighth)

    def forward(self, darkness: Tensor) -> Tensor:
        return self.compute_scales(darkness)[-1].permute(0, 2, 3, 1)


class MultiTaskNetwork(nn.Module):
    """An `Encoder` with heads that are discarded after training.

    The heads on the cells are linear, as the compartment classifier is. The decoder of nucleus
    positions gives the early layers a dense training signal.
    """

    def __init__(self, head_widths: Sequence[int]) -> None:
        """`head_widths` counts nucleus classes, tissue classes, organs and teacher features."""
        super().__init__()
        self.encoder = Encoder()
        self.projections = nn.ModuleList(
            nn.Conv2d(width, _DECODER_WIDTH, 1) for width in (48, 96, FEATURE_COUNT)
        )
        self.heatmap_head = nn.Conv2d(_DECODER_WIDTH, head_widths[0], 1)
        self.head_widths = list(head_widths)
        self.cell_head = nn.Linear(FEATURE_COUNT, sum(self.head_widths))

    def compute_loss(self, batch: Batch[Tensor], teacher_features: Tensor) -> Tensor:
        with fitting.create_autocast(batch.darkness.device):
            scales = self.encoder.compute_scales(batch.darkness.float())
            decoded = sum(
                functional.interpolate(self.projections[level](maps), scale_factor=2.0**level)
                for level, maps in enumerate(scales)
            )
            heatmap = self.heatmap_head(torch.as_tensor(decoded).relu()).permute(0, 2, 3, 1)
        cell_outputs = self.cell_head(scales[-1].permute(0, 2, 3, 1).float())
        density, tissue, organ, features = cell_outputs.split(self.head_widths, -1)
        density_target = _pool_cells(batch.nuclei, CELL_PX // HEATMAP_STRIDE)
        errors = features - teacher_features
        return (
            _HEATMAP_WEIGHT * _compute_nucleus_loss(heatmap.float(), batch.nuclei)
            + _DENSITY_WEIGHT * _compute_nucleus_loss(density, density_target)
            + _TISSUE_WEIGHT * _compute_class_loss(tissue, batch.tissue)
            + _ORGAN_WEIGHT * _compute_class_loss(*map(pool_quadrants, (organ, batch.organ)))
            + _QUADRANT_TEACHER_WEIGHT * pool_quadrants(errors).square().mean()
            + _CELL_TEACHER_WEIGHT * errors.square().mean()
        )


def _pool_cells(maps: Tensor, side: int) -> Tensor:
    """Average the channels-last `maps` over squares of `side` cells."""
    return maps.unflatten(1, (-1, side)).unflatten(3, (-1, side)).mean((2, 4))


def pool_quadrants(cells: Tensor) -> Tensor:
    """Average `cells` over the quadrants of each crop, which are the parts of a mosaic."""
    return _pool_cells(cells, CROP_PX // CELL_PX // 2)


def _compute_nucleus_loss(logits: Tensor, target: Tensor) -> Tensor:
    # The offset starts the outputs near the mean of the target.
    errors = functional.binary_cross_entropy_with_logits(
        logits - 3.5, target.nan_to_num(), ~target.isnan(), reduction="none"
    )
    return errors.sum(-1).mean()


def _compute_class_loss(logits: Tensor, fractions: Tensor) -> Tensor:
    """Return the cross-entropy among the classes of each cell's source, as sources name others."""
    log_probabilities = logits.masked_fill(fractions.isnan(), -1e4).log_softmax(-1)
    return -(fractions.nan_to_num() * log_probabilities).sum(-1).mean()
