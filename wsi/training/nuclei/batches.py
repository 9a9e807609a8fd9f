"""Reproducible training batches from outlined, point-labelled and unlabelled examples."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from wsi.training.nuclei import augmentation
from wsi.training.nuclei.examples import Example
from wsi.types import Array

# Multiplies the planes of `Crop.target` for storage as int8.
TARGET_SCALES = (127, 127, 127, 127, 10, 10)

_CROPS_PER_RESCAN = 6
# The default fraction of crops from examples that have points but no outlines.
_POINT_LABELLED_FRACTION = 0.22
# The fraction of rescanned crops that are unlabelled.
_UNLABELLED_FRACTION = 0.4
# Limits the sampling weight of an image, so that dense lymphocytes do not dominate.
_MAX_COUNTED_NUCLEI = 700


class Batch[T](NamedTuple):
    """Arrays or tensors for n crops."""

    darkness: T
    """uint8 (n + k, y, x, 3): 255 - RGB. The last k images are rescans of the first k."""
    target: T
    """int8 (n, 6, y, x): `Crop.target` multiplied by `TARGET_SCALES`."""
    classes: T
    """int64 (n, y / 4, x / 4): class indices, or -1 where unknown."""
    is_typable: T
    """bool (n,): `Crop.is_typable`."""


class BatchDataset:
    """Batches of `batch_size` crops at `mpp`, each determined by `seed` and its index alone.

    `source_weights` is the relative sampling frequency for each `Example.source_index`.
    """

    def __init__(
        self,
        examples: Sequence[Example],
        mpp: float,
        *,
        batch_size: int,
        seed: int,
        source_weights: Sequence[float] = (),
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        with ThreadPoolExecutor(4) as executor:
            self.croppers = list(executor.map(lambda e: augmentation.Cropper(e, mpp), examples))
        self.probabilities = _compute_probabilities(examples, source_weights)
        self.unlabelled_indices = np.flatnonzero([not c.is_labelled for c in self.croppers])

    def __getitem__(self, index: int) -> Batch[Array]:
        rng = np.random.default_rng([self.seed, index])
        rescan_count = max(self.batch_size // _CROPS_PER_RESCAN, 1)
        indices = rng.choice(len(self.croppers), self.batch_size, p=self.probabilities)
        if len(self.unlabelled_indices):
            unlabelled_count = rng.binomial(rescan_count, _UNLABELLED_FRACTION)
            indices[:unlabelled_count] = rng.choice(self.unlabelled_indices, unlabelled_count)
        crops = [self.croppers[i].sample_crop(rng) for i in indices]
        images = [crop.rgb for crop in crops]
        images += [augmentation.simulate_rescan(rgb, rng) for rgb in images[:rescan_count]]
        return Batch(
            255 - np.stack(images),
            np.stack([_quantize_target(crop.target) for crop in crops]),
            np.stack([crop.class_map[2::4, 2::4] for crop in crops]).astype(np.int64) - 1,
            np.array([crop.is_typable for crop in crops]),
        )


def _quantize_target(target: Array) -> Array:
    scaled = target * np.array(TARGET_SCALES, np.float32)[:, None, None]
    quantized: Array = np.rint(scaled).clip(-127, 127).astype(np.int8)
    return quantized


def _compute_probabilities(examples: Sequence[Example], source_weights: Sequence[float]) -> Array:
    """Return the sampling probability of each example; it is 0 for unlabelled examples."""
    has_outlines = np.array([example.labels is not None for example in examples])
    counts = np.array([max(example.instance_count, len(example.centers)) for example in examples])
    weights = (np.minimum(counts, _MAX_COUNTED_NUCLEI) + 20.0) * (has_outlines | (counts > 0))
    if source_weights:
        groups = np.array([example.source_index for example in examples])
        group_weights = np.array(source_weights)
    else:
        groups = has_outlines.astype(int)
        group_weights = np.array([_POINT_LABELLED_FRACTION, 1 - _POINT_LABELLED_FRACTION])
    weights *= group_weights[groups] / np.maximum(np.bincount(groups, weights), 1)[groups]
    probabilities: Array = weights / weights.sum()
    return probabilities
