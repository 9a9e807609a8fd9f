"""The interface of an image encoder, and the checks of its output."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from wsi.types import Array, Json

type Device = Literal["cpu", "cuda"]


class Network(NamedTuple):
    """A loaded encoder, in two steps so that a GPU does not wait for the first."""

    preprocess: Callable[[Array], Any]
    """Converts uint8 (tile, y, x, 3) pixels to the input of `run`, on a decoding thread."""
    run: Callable[[Any], Any]
    """Returns one vector per tile."""


class Encoder(Protocol):
    """A picklable reference to an encoder's files."""

    @property
    def provenance(self) -> Json:
        """The name of the encoder as `encoder`, and any details of its source."""

    @property
    def digest(self) -> str:
        """A digest of everything that determines its output."""

    @property
    def weight_bytes(self) -> int:
        """The size of its weights."""

    def find_cuda_problem(self) -> str | None:
        """Return why its library cannot use CUDA in this process, or None if it can."""

    def load_network(self, device: Device) -> Network:
        """Load the weights onto `device`."""


def restore_batch_axis(output: Array, image_count: int) -> Array:
    """Return `output` with the batch axis that `squeeze()` removes from a batch of one image."""
    return output[None] if image_count == 1 and output.shape[:1] != (1,) else output


def check_vectors(output: Any, image_count: int) -> Array:
    """Return an encoder's `output` as a new float32 (`image_count`, length) array."""
    vectors = restore_batch_axis(np.asarray(output).astype(np.float32), image_count)
    if vectors.ndim != 2 or len(vectors) != image_count or not vectors.size:
        raise TypeError(
            f"an encoder must return one vector per image; for {image_count} images "
            f"it returned the shape {vectors.shape}"
        )
    if not np.isfinite(vectors).all():
        raise ValueError("the encoder returned NaN or infinity")
    return vectors


def generate_probe_images(side: int) -> Array:
    """Return two fixed uint8 RGB images of `side` pixels, to test and identify an encoder."""
    y, x, channel = np.ogrid[:side, :side, :3]
    waves = [np.sin(x / period + channel) * np.cos(y / (period + channel)) for period in (3, 17)]
    return (160 + 90 * np.stack(waves)).astype(np.uint8)
