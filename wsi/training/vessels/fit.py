"""The vessel U-Net and its training loop."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import binary_cross_entropy_with_logits as cross_entropy

from wsi.models import fitting, quantization
from wsi.training.vessels import examples
from wsi.training.vessels.examples import CROP, Example
from wsi.types import Array
from wsi.vessels import evidence


def _create_block(*layer_specs: tuple[int, int, int]) -> nn.Sequential:
    """Build convolutions from (in channels, out channels, kernel size); size 2 has stride 2."""
    layers: list[nn.Module] = []
    for in_channels, out_channels, kernel_size in layer_specs:
        stride, padding = 2 if kernel_size == 2 else 1, (kernel_size - 1) // 2
        layers += [nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)]
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(nn.Module):
    """A U-Net on cells of 4, 8 and 16 µm, with at most 46 µm of context beyond the largest.

    The input is (batch, y, x/2, 4): the two stain amounts of two adjacent 1 µm pixels, since 8-bit
    convolutions need a multiple of four channels. The output is (batch, y/4, x/4, 16): for each 2
    µm quarter of a cell, the logits of `evidence.OUTPUTS` and one unused channel.
    """

    def __init__(self) -> None:
        super().__init__()
        stem = nn.Conv2d(4, 32, (8, 4), (4, 2), (2, 1), bias=False)
        self.fine = nn.Sequential(stem, nn.BatchNorm2d(32), nn.ReLU(inplace=True))
        self.middle = _create_block((32, 48, 2), (48, 48, 3))
        self.coarse = _create_block((48, 64, 2), (64, 64, 3), (64, 48, 1))
        self.middle_again = _create_block((48, 48, 3), (48, 32, 1))
        self.head = nn.Sequential(_create_block((32, 16, 3)), nn.Conv2d(16, 16, 1))

    def forward(self, amounts: Tensor) -> Tensor:
        fine = self.fine(amounts.permute(0, 3, 1, 2))
        middle = self.middle(fine)
        middle = middle + functional.interpolate(self.coarse(middle), scale_factor=2.0)
        fine = fine + functional.interpolate(self.middle_again(middle), scale_factor=2.0)
        logits: Tensor = self.head(fine).permute(0, 2, 3, 1)
        return logits


_CALIBRATION_BATCHES = 24
_NONVASCULAR_WEIGHT, _SWAP_PROBABILITY = 0.4, 0.35

type BatchComposition = Sequence[tuple[Sequence[Example], int]]
"""Pairs of an example set and its number of crops per batch."""


def fit_network(
    composition: BatchComposition,
    *,
    steps: int,
    seed: int,
    start: Mapping[str, Array] | None = None,
    threads: int | None = None,
    on_step: Callable[[], None] = lambda: None,
) -> tuple[bytes, dict[str, Array]]:
    """Train from scratch or from the weights `start`; return the ONNX graph and the weights."""
    fitting.configure_torch(seed, threads)
    network = UNet()
    if start:
        network.load_state_dict({name: torch.tensor(value) for name, value in start.items()})
    network.to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    batches = _generate_batches(composition, np.random.default_rng(seed))
    peak_rate = 5e-4 if start else 5e-3
    learning_rates = peak_rate * np.interp(
        np.arange(steps) / steps, (0, 0.03, 0.3, 1), (0.05, 1, 1, 0)
    )
    for learning_rate, (amounts, *truth) in zip(learning_rates, batches, strict=False):
        optimizer.param_groups[0]["lr"] = float(learning_rate)
        with fitting.create_autocast(torch.device("cpu")):
            logits = network(torch.from_numpy(amounts).float())
        torch.autograd.backward(_compute_loss(logits.float(), *map(torch.from_numpy, truth)))
        optimizer.step()
        optimizer.zero_grad()
        on_step()
    calibration = [amounts for amounts, *_ in islice(batches, _CALIBRATION_BATCHES)]
    graph = quantization.export_quantized_onnx(network, calibration, "amounts", evidence.LOGIT_STEP)
    return graph, fitting.get_weights(network)


def _generate_batches(
    composition: BatchComposition, rng: np.random.Generator
) -> Iterator[tuple[Array, Array, Array]]:
    """Yield (amounts, targets, weights) indefinitely, in the network's tensor layout."""
    while True:
        batch_examples = [
            pool[i]
            for pool, crop_count in composition
            if pool
            for i in rng.integers(len(pool), size=crop_count)
        ]
        amounts, targets = map(
            np.stack, zip(*(examples.sample_crop(e, rng) for e in batch_examples), strict=True)
        )
        for i, example in enumerate(batch_examples):
            if example.is_real and rng.random() < _SWAP_PROBABILITY:
                amounts[i] = examples.replace_counterstain(rng.choice(amounts), amounts[i])
        cells = targets.reshape(-1, CROP // 4, 2, CROP // 4, 2, 4).transpose(5, 0, 1, 3, 2, 4)
        cells = cells.astype(np.float32).reshape(4, -1, CROP // 4, CROP // 4, 4)
        body, core, weight, stained = cells
        nonvascular = (
            np.zeros_like(body)
            + np.array([e.is_nonvascular for e in batch_examples])[:, None, None, None]
        )
        weights = np.concatenate([weight / 2, weight, _NONVASCULAR_WEIGHT * stained], -1)
        yield (
            amounts.reshape(-1, CROP, CROP // 2, 4),
            np.concatenate([body / 255, core / 255, nonvascular], -1),
            weights * np.float32(examples.WEIGHT_STEP),
        )


def _compute_loss(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    output_logits = logits[..., : 4 * len(evidence.OUTPUTS)]
    return cross_entropy(output_logits.contiguous(), targets, weights)
