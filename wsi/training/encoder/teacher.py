"""The teacher features that the encoder learns to predict."""

import torch
from torch import Tensor

from wsi.training.dinov2 import Dinov2
from wsi.training.encoder.network import pool_quadrants


class Teacher(Dinov2):
    """DINOv2's features for each cell, standardized over the quadrants of the crops `sample`."""

    def __init__(self, sample: Tensor, device: torch.device) -> None:
        super().__init__(tokens_per_cell=2, device=device)
        features = [self.compute_features(rgb.to(device)) for rgb in sample.split(32)]
        self.deviation, self.mean = torch.std_mean(pool_quadrants(torch.cat(features)), (0, 1, 2))

    def __call__(self, rgb: Tensor) -> Tensor:
        """Return (crop, row, column, feature) for the uint8 (crop, y, x, 3) `rgb`."""
        return (self.compute_features(rgb) - self.mean) / self.deviation
