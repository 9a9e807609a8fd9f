"""DINOv2, the pretrained teacher of the tissue encoder and of the grading network."""

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from wsi.grading.network import IMAGENET_MEAN, IMAGENET_STD
from wsi.models import fitting
from wsi.models.cells import CELL_PX

_MODEL_NAME = "facebook/dinov2-small"


class Dinov2:
    """DINOv2 on crops that are resized to `tokens_per_cell` tokens along each side of a cell."""

    def __init__(self, tokens_per_cell: int, device: torch.device) -> None:
        self.network = transformers.AutoModel.from_pretrained(_MODEL_NAME).to(device).eval()
        self.width: int = self.network.config.hidden_size
        self.tokens_per_cell = tokens_per_cell

    @torch.no_grad()
    def compute_features(self, rgb: Tensor) -> Tensor:
        """Return (crop, row, column, feature) for the uint8 (crop, y, x, 3) `rgb`."""
        cell_count = rgb.shape[1] // CELL_PX
        pixels = rgb.float()
        pixels = (pixels - pixels.new_tensor(IMAGENET_MEAN)) / pixels.new_tensor(IMAGENET_STD)
        side = cell_count * self.tokens_per_cell * self.network.config.patch_size
        resized = functional.interpolate(pixels.permute(0, 3, 1, 2), side, mode="bicubic")
        with fitting.create_autocast(rgb.device):
            tokens: Tensor = self.network(resized).last_hidden_state[:, 1:]
        return tokens.float().unflatten(1, (cell_count, self.tokens_per_cell) * 2).mean((2, 4))
