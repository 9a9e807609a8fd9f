"""A user-supplied image encoder as an additional feature family."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from wsi import storage
from wsi.analyses.embeddings.interface import check_vectors, generate_probe_images
from wsi.analyses.embeddings.onnx_encoder import OnnxEncoder, resize_image
from wsi.errors import UsageError, wrap_user_exceptions
from wsi.models import Model
from wsi.pipeline.fingerprint import compute_fingerprint
from wsi.pipeline.job import Job
from wsi.types import Array

SIDE, BATCH_SIZE = 224, 16
# CPU type and half precision change the output by less than this; other weights by far more.
_PROBE_TOLERANCE = 0.05


@dataclass(frozen=True)
class Encoder:
    """A function from uint8 RGB of shape (window, `SIDE`, `SIDE`, 3) to one vector per window."""

    encode: Callable[[Array], Any]

    def __call__(self, images: list[Array]) -> Array:
        resized = [resize_image(image, (SIDE, SIDE)) for image in images]
        batches = (
            np.stack(resized[start : start + BATCH_SIZE])
            for start in range(0, len(resized), BATCH_SIZE)
        )
        return np.concatenate([self._encode_batch(batch) for batch in batches])

    def _encode_batch(self, batch: Array) -> Array:
        with wrap_user_exceptions():
            return check_vectors(self.encode(batch), len(batch))

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(f"encoder_{i}" for i in range(self.probe.shape[1]))

    @cached_property
    def probe(self) -> Array:
        """The output for two fixed images, which a model stores to identify its encoder."""
        try:
            return self(list(generate_probe_images(SIDE)))
        except Exception as error:
            raise UsageError(
                f"the encoder cannot be used: {storage.describe_error(error)}"
            ) from error


def load_encoder(source: Any) -> Encoder | None:
    """Create an encoder from `source`, a callable or the location of an ONNX file."""
    if source is None:
        return None
    if callable(source):
        return Encoder(source)
    return Encoder(OnnxEncoder.from_location(source))


def load_matching_encoder(model: Model, source: Any) -> Encoder | None:
    """Load the encoder `source`, and check that `model` was trained with it."""
    stored_probe, encoder = model.get_array_group("encoder").get("probe"), load_encoder(source)
    stage = model.card.stage
    if stored_probe is None:
        if encoder:
            raise UsageError(
                f"this {stage} model uses no encoder; train one with it, and pass both"
            )
        return None
    if encoder is None:
        raise UsageError(f"this {stage} model was trained with an encoder; pass it as encoder")
    # The tolerance is relative to the difference of the two outputs, which may share a large
    # offset.
    tolerance = _PROBE_TOLERANCE * np.linalg.norm(stored_probe[0] - stored_probe[1])
    if (
        encoder.probe.shape != stored_probe.shape
        or np.linalg.norm(encoder.probe - stored_probe) > tolerance
    ):
        raise UsageError(f"this is not the encoder that the {stage} model was trained with")
    return encoder


def add_encoder_to_recipe(job: Job, source: Any, encoder: Encoder | None) -> None:
    """Make the results of `job` depend on `encoder`, which was loaded from `source` and probed.

    The probe comes first, so that the key covers weights that an encoder loads on first use.
    """
    if callable(source):
        job.add_user_code("encoder", source)
    elif encoder:
        job.recipe["encoder"] = compute_fingerprint(encoder.encode).key
