"""The optimizer of the convolutional networks, and a training loop that resumes."""

import hashlib
import io
import logging
import os
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor, nn

from wsi import storage
from wsi.engine.progress import Progress
from wsi.errors import UsageError
from wsi.models import fitting
from wsi.training.labels import MAX_LOADER_PROCESSES, NetworkParameters
from wsi.types import Array

CHECKPOINT_INTERVAL_S = 60
# Smaller batches have noisy statistics, so batch normalization is frozen for their last steps.
_MIN_STABLE_BATCH_SIZE, _FREEZE_PROGRESS = 32, 0.6
_MUON_MOMENTUM, _MUON_WEIGHT_DECAY = 0.95, 0.05
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
# These settings do not affect the optimization, so they may change when a run resumes.
_RESUMABLE_SETTINGS = {
    "credit",
    "licence",
    "limits",
    "device",
    "loader_processes",
    "unlabelled",
    "min_nuclear_fraction",
}
_log = logging.getLogger("wsi")


def select_device(name: str) -> torch.device:
    """Return the device for `name`: "cpu", "cuda", or "auto" for CUDA if it is available."""
    has_cuda = torch.cuda.is_available()
    if name == "cuda" and not has_cuda:
        raise UsageError("device=cuda, but PyTorch finds no CUDA device; set device=cpu or auto")
    return torch.device("cuda" if has_cuda and name != "cpu" else "cpu")


class Optimizer:
    """Optimizes `network`: Muon for the hidden convolutions, AdamW for the rest."""

    def __init__(self, network: nn.Module) -> None:
        self.network = network
        hidden = [
            layer.weight
            for layer in network.modules()
            if isinstance(layer, nn.Conv2d) and layer.bias is None and layer.in_channels > 3
        ]
        self.momenta = {weight: torch.zeros_like(weight) for weight in hidden}
        self.adam = torch.optim.AdamW(
            [parameter for parameter in network.parameters() if parameter not in self.momenta],
            weight_decay=0.01,
            fused=True,
        )

    def update_weights(self, loss: Tensor, rate: float) -> None:
        """Take one step against the gradient of `loss`."""
        self.network.zero_grad()
        torch.autograd.backward(loss)
        self._apply_muon_update(rate)
        self.adam.param_groups[0]["lr"] = rate
        self.adam.step()

    @torch.no_grad()
    def _apply_muon_update(self, rate: float) -> None:
        """Apply Muon (Jordan et al. 2024). `torch.optim.Muon` uses bfloat16, slow on most CPUs."""
        decay = 1 - rate * _MUON_WEIGHT_DECAY
        for weight, momentum in self.momenta.items():
            gradient = cast(Tensor, weight.grad)
            momentum.lerp_(gradient, 1 - _MUON_MOMENTUM)
            direction = gradient.lerp(momentum, _MUON_MOMENTUM).flatten(1)
            update = _orthogonalize_rows(direction)
            # Matches the RMS of AdamW updates, so that both optimizers use one rate.
            step_size = rate * 0.2 * max(update.shape) ** 0.5
            weight.mul_(decay).sub_(update.view(weight.shape), alpha=step_size)

    def get_state(self) -> dict[str, Tensor]:
        """Return the network and optimizer state as a flat dictionary."""
        state = {f"network/{name}": value for name, value in self.network.state_dict().items()}
        state |= {f"muon/{index}": value for index, value in enumerate(self.momenta.values())}
        for index, values in self.adam.state_dict()["state"].items():
            state |= {f"adam/{index}/{name}": value for name, value in values.items()}
        return state

    def load_state(self, state: Mapping[str, Tensor]) -> None:
        """Restore a `state` from `get_state`. Call it before the first step."""
        self.network.load_state_dict({n: state[f"network/{n}"] for n in self.network.state_dict()})
        for index, momentum in enumerate(self.momenta.values()):
            momentum.copy_(state[f"muon/{index}"])
        for index, parameter in enumerate(self.adam.param_groups[0]["params"]):
            self.adam.state[parameter] = {
                "step": state[f"adam/{index}/step"].to(parameter.device),
                # The fused kernel requires the memory format of the parameter.
                **{
                    name: torch.empty_like(parameter).copy_(state[f"adam/{index}/{name}"])
                    for name in ("exp_avg", "exp_avg_sq")
                },
            }


def _orthogonalize_rows(matrix: Tensor) -> Tensor:
    """Approximate the nearest semi-orthogonal matrix by five Newton-Schulz iterations."""
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (torch.linalg.vector_norm(matrix) + 1e-12)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


@dataclass(frozen=True)
class TrainingRun:
    """The data, hardware and checkpoint directory of one or more networks."""

    dataset: Any
    """It has a `batch_size`, and maps the index of a step to a named tuple of arrays."""
    device: torch.device
    loader_process_count: int
    checkpoint_directory: str
    """It must be specific to the data and the settings, since any checkpoint in it is resumed."""

    @classmethod
    def create(
        cls,
        dataset: Any,
        inputs: Iterable[Array | None],
        model_url: str,
        settings: NetworkParameters,
        core_count: int | None,
    ) -> Self:
        """Return a run whose checkpoints, beside `model_url`, depend on `inputs` and `settings`."""
        device = select_device(settings.device)
        digest = hashlib.sha256(settings.model_dump_json(exclude=_RESUMABLE_SETTINGS).encode())
        for values in inputs:
            digest.update(b"" if values is None else values.tobytes())
        process_count = settings.loader_processes
        if process_count is None:
            # On a CPU, the optimization step uses all cores and takes most of the time.
            spare_cores = (core_count or os.process_cpu_count() or 1) - 1
            process_count = min(spare_cores, MAX_LOADER_PROCESSES) if device.type == "cuda" else 0
        directory = f"{model_url}.checkpoints/{digest.hexdigest()[:16]}"
        return cls(dataset, device, process_count, directory)

    def remove_checkpoints(self) -> None:
        """Delete the checkpoints of this run, and those of earlier runs for the same model file."""
        storage.remove_path(self.checkpoint_directory.rpartition("/")[0])

    def fit_network(
        self,
        name: str,
        network: nn.Module,
        compute_loss: Callable[[Any], Tensor],
        step_count: int,
        peak_rate: float,
    ) -> None:
        """Train `network` in place, with a trapezoidal schedule of the learning rate."""
        network.to(self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        optimizer, url = Optimizer(network), f"{self.checkpoint_directory}/{name}.npz"
        first_step = _load_checkpoint(url, optimizer) if storage.path_exists(url) else 0
        if first_step:
            _log.info("%s: resuming after step %d of %d", name, first_step, step_count)
        steps, saved_at = range(first_step, step_count), time.monotonic()
        batches = fitting.load_batches(self.dataset, steps, self.loader_process_count, self.device)
        is_stable = self.dataset.batch_size >= _MIN_STABLE_BATCH_SIZE
        with Progress(f"training the {name} on {self.device}", len(steps), "steps") as progress:
            for step, batch in zip(steps, batches, strict=True):
                network.train(is_stable or step < _FREEZE_PROGRESS * step_count)
                tensors = (tensor.to(self.device, non_blocking=True) for tensor in batch)
                loss = compute_loss(type(batch)(*tensors))
                if not loss.isfinite():
                    raise UsageError(f"the {name}'s loss is {loss:f} at step {step}; lower rate")
                schedule = min(50 * (step + 1), 1.25 * (step_count - step), step_count)
                optimizer.update_weights(loss, peak_rate * schedule / step_count)
                if step + 1 == step_count or time.monotonic() - saved_at >= CHECKPOINT_INTERVAL_S:
                    _save_checkpoint(url, optimizer, step + 1)
                    saved_at = time.monotonic()
                progress.finish_item()
        network.eval()


def _save_checkpoint(url: str, optimizer: Optimizer, completed_steps: int) -> None:
    arrays = {name: value.cpu().numpy() for name, value in optimizer.get_state().items()}
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, completed_steps=completed_steps, **arrays)
    storage.write_file(url, content.getvalue())


def _load_checkpoint(url: str, optimizer: Optimizer) -> int:
    """Restore `optimizer` from the checkpoint at `url`, and return its completed step count."""
    arrays = np.load(io.BytesIO(storage.read_file(url)))
    optimizer.load_state({name: torch.tensor(values) for name, values in arrays.items()})
    return int(arrays["completed_steps"])
