"""Select the encoder and the device for the options of `wsi embed`."""

import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from wsi import storage
from wsi.analyses.embeddings import hub_encoder
from wsi.analyses.embeddings.declaration import EmbeddingOptions
from wsi.analyses.embeddings.interface import Device, Encoder, Network
from wsi.analyses.embeddings.onnx_encoder import OnnxEncoder
from wsi.engine import gpus
from wsi.errors import UsageError
from wsi.pipeline.fingerprint import get_function_name
from wsi.types import Array, Json

_log = logging.getLogger("wsi")


@dataclass(frozen=True)
class FunctionEncoder:
    """A user's callable. It selects its own device, and the job fingerprints its code."""

    function: Callable[[Array], Any]
    digest: str = ""
    weight_bytes: int = 0

    @property
    def provenance(self) -> Json:
        return {"encoder": get_function_name(self.function)}

    def find_cuda_problem(self) -> str | None:
        return None

    def load_network(self, device: Device) -> Network:
        return Network(lambda rgb: rgb, self.function)


def resolve_encoder(source: Any, allow_pickle: bool) -> Encoder:
    """Return the encoder that `source`, the value of the option `encoder`, refers to."""
    if callable(source):
        return FunctionEncoder(source)
    if not source or not isinstance(source, str | os.PathLike):
        raise UsageError("pass --encoder with an ONNX file, hf:OWNER/NAME or a model's directory")
    if (name := os.fspath(source)).startswith(hub_encoder.PREFIX):
        return hub_encoder.HubEncoder.from_hub(name, allow_pickle)
    url = storage.resolve_location(source)
    if storage.is_local(url) and Path(url).is_dir():
        return hub_encoder.HubEncoder.from_directory(Path(url), allow_pickle)
    return OnnxEncoder.from_location(url)


def select_device(encoder: Encoder, options: EmbeddingOptions) -> Device | None:
    """Return the device of all workers, or None if each worker of a cluster selects its own."""
    is_local = options.compute and not (options.client or options.scheduler)
    if options.device == "cpu" or (options.device == "cuda" and not is_local):
        return options.device
    if options.device == "auto" and isinstance(encoder, FunctionEncoder):
        return "cpu"
    if not is_local:
        return None
    has_gpu = bool(gpus.list_gpus())
    problem = encoder.find_cuda_problem() if has_gpu else "nvidia-smi lists no visible GPU"
    if problem and options.device == "cuda":
        raise UsageError(f"device=cuda, but {problem}")
    if problem and has_gpu:
        _log.warning("the encoder runs on CPUs, not on the GPU, because %s", problem)
    return "cpu" if problem else "cuda"
