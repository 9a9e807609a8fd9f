"""Run an image encoder from an ONNX file."""

import os
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple, Self

import cv2
import numpy as np

from wsi import storage
from wsi.analyses.embeddings.interface import Device, Network, restore_batch_axis
from wsi.engine import file_access
from wsi.errors import UsageError
from wsi.grading.network import IMAGENET_MEAN, IMAGENET_STD
from wsi.models import runtime
from wsi.types import Array, Json, Location

_MAX_FILE_BYTES = 2**31
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", "pytorch_model.bin")
_INPUT_TYPES = {"tensor(uint8)": "u1", "tensor(float16)": "f2", "tensor(float)": "f4"}


@dataclass(frozen=True)
class OnnxEncoder:
    """An ONNX file. Calling it encodes a batch on the CPU, with one session per process."""

    url: str
    digest: str
    weight_bytes: int

    @classmethod
    def from_location(cls, location: Location) -> Self:
        url = storage.resolve_location(location)
        if url.endswith(_CHECKPOINT_SUFFIXES):
            raise UsageError(
                f"the encoder {url} is a checkpoint; export it to ONNX, or pass the directory "
                "that has its config.json"
            )
        if not storage.path_exists(url):
            raise UsageError(
                f"the encoder {url} does not exist; pass an ONNX file, or hf:OWNER/NAME"
            )
        _, digest, weight_bytes = _read_graph(url)
        return cls(url, digest, weight_bytes)

    @property
    def provenance(self) -> Json:
        return {"encoder": storage.get_file_name(self.url)}

    def find_cuda_problem(self) -> str | None:
        if runtime.CUDA_PROVIDER in runtime.import_onnxruntime().get_available_providers():
            return None
        return (
            "this build of onnxruntime has no CUDA support; run pip uninstall onnxruntime, "
            'then pip install "onnxruntime-gpu[cuda,cudnn]"'
        )

    def load_network(self, device: Device) -> Network:
        graph, digest, _ = _read_graph(self.url)
        if digest != self.digest:
            raise ValueError(f"{self.url} differs from the file that the run started with")
        session = runtime.open_session(graph, use_cuda=device == "cuda")
        graph_input = _describe_input(session)
        return Network(graph_input.convert_images, partial(_run_session, session, graph_input))

    def __call__(self, rgb: Array) -> Array:
        network = _load_cpu_network(self)
        return network.run(network.preprocess(rgb))


@lru_cache(1)
def _load_cpu_network(encoder: OnnxEncoder) -> Network:
    return encoder.load_network("cpu")


def _read_graph(url: str) -> tuple[str | bytes, str, int]:
    """Return the path or content of the graph at `url`, its digest, and its size in bytes."""
    if not storage.is_local(url):
        content = storage.read_file(url, _MAX_FILE_BYTES)
        return content, storage.compute_digest(content), len(content)
    # onnxruntime needs a path to locate the external weight files of a large network.
    paths = [url, *file_access.list_external_data(url)]
    digest = storage.compute_digest(repr([file_access.compute_file_digest(p) for p in paths]))
    return url, digest, sum(map(os.path.getsize, filter(os.path.isfile, paths)))


class _GraphInput(NamedTuple):
    """The input of a graph. A dimension is None if the graph accepts any size."""

    name: str
    dtype: str
    is_channels_last: bool
    batch_size: int | None
    height: int | None
    width: int | None

    def convert_images(self, rgb: Array) -> Array:
        """Resize, scale and transpose the uint8 (image, y, x, 3) array `rgb` for this input."""
        size = self.height or rgb.shape[1], self.width or rgb.shape[2]
        if size != rgb.shape[1:3]:
            rgb = np.stack([resize_image(image, size) for image in rgb])
        if self.dtype == "u1":
            return rgb if self.is_channels_last else np.ascontiguousarray(rgb.transpose(0, 3, 1, 2))
        # A lookup per channel is several times as fast as arithmetic that broadcasts over 3 values.
        tables = (np.arange(256, dtype=np.float32)[:, None] - IMAGENET_MEAN) / IMAGENET_STD
        planes = np.empty((len(rgb), 3, *size), np.float32)
        for image, image_planes in zip(rgb, planes, strict=True):
            for source, table, target in zip(cv2.split(image), tables.T, image_planes, strict=True):
                cv2.LUT(source, table, target)
        ordered = planes.transpose(0, 2, 3, 1) if self.is_channels_last else planes
        return np.ascontiguousarray(ordered, self.dtype)


def _describe_input(session: Any) -> _GraphInput:
    graph_input, *other_inputs = session.get_inputs()
    if other_inputs or len(graph_input.shape) != 4:
        raise ValueError("the ONNX graph must have one input, a batch of RGB images")
    if graph_input.type not in _INPUT_TYPES:
        raise ValueError(f"the ONNX input is {graph_input.type}, not uint8, float16 or float32")
    batch_size, *shape = (size if isinstance(size, int) else None for size in graph_input.shape)
    is_channels_last = shape[2] == 3
    if not is_channels_last and shape[0] not in (3, None):
        raise ValueError(f"the ONNX input has the shape {graph_input.shape}, not 3 color channels")
    height, width = shape[:2] if is_channels_last else shape[1:]
    dtype = _INPUT_TYPES[graph_input.type]
    return _GraphInput(graph_input.name, dtype, is_channels_last, batch_size, height, width)


def _run_session(session: Any, graph_input: _GraphInput, images: Array) -> Array:
    """Return the vectors of `images`. For a fixed batch size, the last batch repeats images."""
    batch_size, vectors = graph_input.batch_size or len(images), []
    for start in range(0, len(images), batch_size):
        batch = images[start : start + batch_size]
        if len(batch) < batch_size:
            batch = np.resize(batch, (batch_size, *batch.shape[1:]))
        outputs = session.run(None, {graph_input.name: batch})
        vectors.append(_select_vectors([restore_batch_axis(o, len(batch)) for o in outputs]))
    return np.concatenate(vectors)[: len(images)]


def _select_vectors(outputs: list[Array]) -> Array:
    """Return the first 2-D output, or else the first output's mean over tokens or positions."""
    output = next((candidate for candidate in outputs if candidate.ndim == 2), outputs[0])
    if output.ndim == 4:
        # Tiles are square, so the two axes of equal length are y and x. Swin has channels last.
        is_channels_last = output.shape[1] == output.shape[2] != output.shape[3]
        return output.mean((1, 2) if is_channels_last else (2, 3))
    return output.mean(1) if output.ndim == 3 else output


def resize_image(image: Array, size: tuple[int, int]) -> Array:
    """Return `image` at the (height, width) `size`."""
    is_downscale = image.shape[0] > size[0]
    interpolation = cv2.INTER_AREA if is_downscale else cv2.INTER_CUBIC
    return cv2.resize(image, size[::-1], interpolation=interpolation)
