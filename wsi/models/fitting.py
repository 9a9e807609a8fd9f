"""PyTorch utilities for the training loops: seeding, mixed precision and batch loading."""

import atexit
import gc
import sys
from collections.abc import Iterable
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader

from wsi.types import Array


def configure_torch(seed: int, threads: int | None) -> None:
    """Seed PyTorch, and limit it to `threads` threads unless that is None."""
    # If objects are frozen at exit, the bindings of PyTorch's triton print leak warnings.
    atexit.unregister(gc.freeze)
    torch.manual_seed(seed)
    if threads:
        torch.set_num_threads(threads)
        cv2.setNumThreads(1)


def get_weights(network: torch.nn.Module) -> dict[str, Array]:
    """Return the state dictionary of `network` as NumPy arrays."""
    return {name: value.cpu().numpy() for name, value in network.state_dict().items()}


def create_autocast(device: torch.device) -> torch.autocast:
    """Return a bfloat16 autocast context, disabled if `device` would emulate that type."""
    if device.type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


def load_batches(
    dataset: Any, indices: range, process_count: int, device: torch.device
) -> Iterable[Any]:
    """Return ``dataset[index]`` for `indices` as tensors, computed by `process_count` processes."""
    # Forked processes share the examples; with other start methods, each holds a copy.
    use_fork = process_count > 0 and sys.platform == "linux"
    if use_fork:
        # OpenCV's thread pool can deadlock a forked child.
        cv2.setNumThreads(0)
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        num_workers=process_count,
        multiprocessing_context="fork" if use_fork else None,
        pin_memory=device.type == "cuda",
    )
