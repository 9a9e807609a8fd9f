"""The student network: three stages of ResNet-18 and a head with one output vector per cell."""

from typing import Self

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from wsi.grading.network import IMAGENET_MEAN, IMAGENET_STD

PRETRAINED = "timm/resnet18.tv_in1k"
_HIDDEN_CHANNELS = 512


class _Residual(nn.Module):
    """A residual block whose attribute names match the keys of the published weights."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, 1, 1, bias=False)
        self.bn1, self.bn2 = nn.BatchNorm2d(out_channels), nn.BatchNorm2d(out_channels)
        projection = (
            nn.Conv2d(in_channels, out_channels, 1, stride, bias=False),
            nn.BatchNorm2d(out_channels),
        )
        self.downsample = nn.Sequential(*projection if stride > 1 else ())

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return functional.relu(residual + self.downsample(x))


class Student(nn.Module):
    """A network from channels-last RGB in 0 to 255 to `width` features per 16 px cell."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(
                _Residual(in_channels, out_channels), _Residual(out_channels, out_channels)
            )
            for in_channels, out_channels in ((64, 64), (64, 128), (128, 256))
        )
        self.head = nn.Sequential(
            nn.Conv2d(256, _HIDDEN_CHANNELS, 1, bias=False),
            nn.BatchNorm2d(_HIDDEN_CHANNELS),
            nn.ReLU(),
            nn.Conv2d(_HIDDEN_CHANNELS, width, 1),
        )

    @classmethod
    def from_pretrained(cls, width: int) -> Self:
        student, weights = cls(width), load_file(hf_hub_download(PRETRAINED, "model.safetensors"))
        # Fold the ImageNet normalization into the first layer, so that it accepts raw pixels.
        first_kernel = weights["conv1.weight"] / torch.from_numpy(IMAGENET_STD)[:, None, None]
        offset = first_kernel.sum((2, 3)) @ torch.from_numpy(IMAGENET_MEAN)
        weights |= {
            "conv1.weight": first_kernel,
            "bn1.running_mean": weights["bn1.running_mean"] + offset,
        }
        student.load_state_dict(weights, strict=False)
        for layer in (student.conv1, student.bn1, student.layer1):
            layer.requires_grad_(False)
        return student

    def train(self, mode: bool = True) -> Self:
        """Set the training mode. The early layers are generic and stay in evaluation mode."""
        super().train(mode)
        self.bn1.eval()
        self.layer1.eval()
        return self

    def forward(self, rgb: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(rgb.permute(0, 3, 1, 2))).relu(), 3, 2, 1)
        features: Tensor = self.head(self.layer3(self.layer2(self.layer1(x))))
        return features.permute(0, 2, 3, 1)
