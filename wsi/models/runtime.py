"""Single-threaded inference of a model's network."""

import os
from collections.abc import Sequence
from functools import lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from wsi.models import Model
from wsi.types import Array

if TYPE_CHECKING:
    from wsi.models.winograd import Network

CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"


def import_onnxruntime(module: str = "") -> Any:
    """Import onnxruntime or its submodule `module`, with telemetry disabled before it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return import_module(f"onnxruntime.{module}".rstrip("."))


def open_session(graph: bytes | str, *, use_cuda: bool = False) -> Any:
    """Create a single-threaded inference session from the bytes or path of an ONNX `graph`."""
    library = import_onnxruntime()
    options = library.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_mem_pattern = False
    options.log_severity_level = 3
    if not use_cuda:
        return library.InferenceSession(graph, options, providers=[_CPU_PROVIDER])
    # Load the CUDA and cuDNN libraries that pip installed.
    library.preload_dlls()
    session = library.InferenceSession(graph, options, providers=[CUDA_PROVIDER, _CPU_PROVIDER])
    # onnxruntime falls back to the CPU if those libraries fail to load.
    if CUDA_PROVIDER not in session.get_providers():
        raise RuntimeError("onnxruntime cannot load CUDA and cuDNN")
    return session


class _OnnxNetwork:
    """An ONNX `graph` in onnxruntime, with the interface of `winograd.Network`."""

    def __init__(self, graph: bytes) -> None:
        self._session = open_session(graph)
        self._input_name = self._session.get_inputs()[0].name

    def __call__(self, pixels: Array, mask: Array | None = None) -> list[Array]:
        return [batch[0] for batch in self._session.run(None, {self._input_name: pixels[None]})]

    def run_batch(self, images: Sequence[Array]) -> list[Array]:
        return [self(pixels)[0] for pixels in images]


@lru_cache(maxsize=4)
def _load_network(model: Model) -> _OnnxNetwork | Network:
    """Return the network of `model` on the fastest available runtime."""
    if layers := model.get_array_group("layers"):
        from wsi.models import winograd

        if winograd.is_faster():
            return winograd.Network(layers)
    return _OnnxNetwork(model.arrays["onnx"].tobytes())


def run_network(model: Model, image: Array, mask: Array | None = None) -> list[Array]:
    """Return the outputs of the network of `model` for one (y, x, channel) `image`.

    The outputs are undefined outside the boolean `mask`, whose cells span `image`.
    """
    return _load_network(model)(image, mask)


def run_network_batch(model: Model, images: Sequence[Array]) -> list[Array]:
    """Return the first output of `run_network` for each of `images`, but faster if they are small.

    Their shapes may differ, but must be multiples of the network's stride.
    """
    return _load_network(model).run_batch(images)
