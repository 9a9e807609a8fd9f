"""The evidence network, and the larger teacher network for distillation."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from wsi.types import Array

# Channel counts of the first layer, and at 1/2, 1/4 and 1/8 scale.
_WIDTHS = (16, 32, 64, 96)
# Channel counts at 1/2, 1/4, 1/8 and 1/16 scale.
_TEACHER_WIDTHS = (64, 128, 192, 256)


def create_layer(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    normalization = nn.BatchNorm2d(outputs, momentum=0.03)
    return nn.Sequential(convolution, normalization, nn.ReLU(inplace=True))


class UNet(nn.Module):
    """A U-Net at 1/2, 1/4 and 1/8 scale, whose receptive field extends 31 px beyond an 8 px cell.

    The input is 255 - RGB as (batch, y, x, 3), so that zero padding equals glass. The first output
    is (batch, y/2, x/2, 16). For the four pixels of each 2 x 2 cell, it holds the foreground
    logits, the depth logits, and the x and y offsets to the nucleus centroid. The offsets are an
    auxiliary task and are not exported. If `class_count` is positive, the second output holds the
    class logits as (batch, y/4, x/4, class_count). `width` multiplies all channel counts.
    """

    def __init__(self, class_count: int, width: int = 1) -> None:
        super().__init__()
        layer = create_layer
        stem, half, quarter, eighth = (width * count for count in _WIDTHS)
        self.half_scale = nn.Sequential(layer(3, stem, 4, 2), layer(stem, half))
        self.quarter_scale = nn.Sequential(layer(half, quarter, 2, 2), layer(quarter, quarter))
        self.eighth_scale = nn.Sequential(
            layer(quarter, eighth, 2, 2),
            layer(eighth, eighth),
            layer(eighth, eighth),
            layer(eighth, quarter, 1),
        )
        self.quarter_again = nn.Sequential(layer(quarter, quarter), layer(quarter, half, 1))
        self.head = nn.Sequential(layer(half, half), nn.Conv2d(half, 16, 1))
        self.types = None
        if class_count:
            self.types = nn.Sequential(layer(quarter, half, 1), nn.Conv2d(half, class_count, 1))

    @classmethod
    def from_weights(cls, weights: Mapping[str, Array], class_count: int) -> Self:
        """Create a network from `weights`, which may lack the layers of the type head."""
        width = len(weights["half_scale.1.0.weight"]) // _WIDTHS[1]
        network = cls(class_count, width)
        state = {name: torch.tensor(values).float() for name, values in weights.items()}
        state = _prune_stem(state, width * _WIDTHS[0])
        if network.types:
            # New classes start with equal logits.
            for parameter in network.types[-1].parameters():
                nn.init.zeros_(parameter)
        network.load_state_dict(state, strict=False)
        remove_chroma_detail(network)
        return network

    def forward(self, darkness: Tensor) -> tuple[Tensor, ...]:
        half = self.half_scale(darkness.permute(0, 3, 1, 2))
        quarter = self.quarter_scale(half)
        quarter = self.quarter_again[0](quarter + _upsample_maps(self.eighth_scale(quarter)))
        outputs = [self.head(half + _upsample_maps(self.quarter_again[1](quarter)))]
        if self.types:
            outputs.append(self.types(quarter))
        return tuple(output.permute(0, 2, 3, 1) for output in outputs)


class _ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(create_layer(width, width), create_layer(width, width)[:2])

    def forward(self, maps: Tensor) -> Tensor:
        return functional.relu(maps + self.branch(maps))


class TeacherUNet(nn.Module):
    """A residual U-Net down to 1/16 scale, with the inputs and outputs of `UNet`."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        widths = _TEACHER_WIDTHS
        self.half_scale = nn.Sequential(create_layer(3, widths[0], 4, 2), _ResidualBlock(widths[0]))
        self.encoders = nn.ModuleList(
            nn.Sequential(create_layer(fine, coarse, 2, 2), _ResidualBlock(coarse))
            for fine, coarse in pairwise(widths)
        )
        self.bottleneck = _ResidualBlock(widths[-1])
        self.projections = nn.ModuleList(
            create_layer(coarse, fine, 1) for coarse, fine in pairwise(widths[::-1])
        )
        self.decoders = nn.ModuleList(_ResidualBlock(width) for width in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 16, 1)
        self.types = nn.Conv2d(widths[1], class_count, 1) if class_count else None

    def forward(self, darkness: Tensor) -> tuple[Tensor, ...]:
        skips = [self.half_scale(darkness.permute(0, 3, 1, 2))]
        for encoder in self.encoders:
            skips.append(encoder(skips[-1]))
        decoded = [self.bottleneck(skips.pop())]
        for projection, decoder in zip(self.projections, self.decoders, strict=True):
            decoded.append(decoder(skips.pop() + _upsample_maps(projection(decoded[-1]))))
        outputs = [self.head(decoded[-1])]
        if self.types:
            outputs.append(self.types(decoded[-2]))
        return tuple(output.permute(0, 2, 3, 1) for output in outputs)


@torch.no_grad()
def remove_chroma_detail(network: nn.Module) -> None:
    """Project the first filters of `network` so that only their luma component varies spatially.

    Scanners differ most in the chroma resolution that their JPEG compression keeps.
    """
    weight = network.get_parameter("half_scale.0.0.weight")
    luma = weight.new_tensor([0.299, 0.587, 0.114]).view(1, 3, 1, 1)
    mean = weight.mean((2, 3), keepdim=True)
    detail = ((weight - mean) * luma).sum(1, keepdim=True) / luma.square().sum()
    weight.copy_(mean + detail * luma)


def _prune_stem(state: dict[str, Tensor], filter_count: int) -> dict[str, Tensor]:
    """Keep the `filter_count` most important first-layer filters; models of wsi 0.1 have more."""
    next_weight = state["half_scale.1.0.weight"]
    importance = state["half_scale.0.1.weight"].square() * next_weight.square().sum((0, 2, 3))
    indices = importance.topk(filter_count).indices.sort().values
    stem = {n: w[indices] for n, w in state.items() if n.startswith("half_scale.0.") and w.ndim}
    return state | stem | {"half_scale.1.0.weight": next_weight[:, indices]}


def _upsample_maps(maps: Tensor) -> Tensor:
    # CUDA autocast would otherwise promote the interpolation to float32.
    with torch.autocast(maps.device.type, enabled=False):
        upsampled: Tensor = functional.interpolate(maps, scale_factor=2.0)
    return upsampled
