"""Reproducible batches of augmented crops, with targets on the encoder's grids."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from wsi.compartments import counterstain
from wsi.compartments.encoder import MPP
from wsi.grading.augmentation import augment_stain
from wsi.imaging import stains
from wsi.models.cells import CELL_PX
from wsi.training.encoder.examples import EXAMPLE_MPP, Example
from wsi.training.nuclei import augmentation
from wsi.types import Array

CROP_PX = 160
HEATMAP_STRIDE = 4
_HEATMAP_SIGMA_PX = 2.5
_MOSAIC_PROBABILITY, _COUNTERSTAIN_PROBABILITY, _STRONG_RESTAINING_PROBABILITY = 0.2, 0.15, 0.5
_UNMIXING = stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.EOSIN)


class Batch[T](NamedTuple):
    """Arrays or tensors of shape (crop, y, x, channel). An unknown target is NaN."""

    darkness: T
    """uint8: 255 - RGB."""
    nuclei: T
    """A Gaussian at each nucleus in the channel of its class, at `HEATMAP_STRIDE`."""
    tissue: T
    """The fraction of each cell in each tissue class; NaN for classes that its source lacks."""
    organ: T
    """For each cell, 1 in the channel of its organ; all 0 if that is unknown."""
    normalized: T
    """uint8 RGB for the teacher: without color augmentation, and with a standard mean color."""


class BatchDataset:
    """Batches of `batch_size` crops, each determined by `seed` and its index alone."""

    def __init__(
        self,
        examples: Sequence[Example],
        source_weights: Sequence[float],
        class_counts: tuple[int, int],
        *,
        batch_size: int,
        seed: int,
    ) -> None:
        self.examples, self.batch_size, self.seed = examples, batch_size, seed
        self.nucleus_class_count, tissue_class_count = class_counts
        self.organs = sorted({example.organ for example in examples if example.organ})
        sources = np.array([example.source_index for example in examples])
        areas = np.array([example.rgb.size for example in examples], np.float64)
        weights = areas * (np.array(source_weights) / np.bincount(sources, areas))[sources]
        self.cumulative_weights = weights.cumsum() / weights.sum()
        self.has_class = np.zeros((len(source_weights), tissue_class_count + 1), np.bool_)
        for example in examples:
            if example.tissue is not None:
                self.has_class[example.source_index, np.unique(example.tissue)] = True

    def __getitem__(self, index: int) -> Batch[Array]:
        rng = np.random.default_rng([self.seed, index])
        crops = [self._sample_image(rng) for _ in range(self.batch_size)]
        return Batch(*map(np.stack, zip(*crops, strict=True)))

    def _sample_example(self, rng: np.random.Generator) -> Example:
        return self.examples[int(np.searchsorted(self.cumulative_weights, rng.random()))]

    def _sample_image(self, rng: np.random.Generator) -> Batch[Array]:
        """Return one crop, or a mosaic of four, whose borders keep the features local."""
        example = self._sample_example(rng)
        is_small = min(example.rgb.shape[:2]) * EXAMPLE_MPP < 0.75 * CROP_PX * MPP
        if not is_small and rng.random() > _MOSAIC_PROBABILITY:
            return self._sample_crop(example, CROP_PX, rng)
        examples = example, example, self._sample_example(rng), self._sample_example(rng)
        crops = [self._sample_crop(examples[i], CROP_PX // 2, rng) for i in rng.permutation(4)]
        return Batch(*(np.vstack([np.hstack(q[:2]), np.hstack(q[2:])]) for q in zip(*crops)))  # noqa: B905

    def _sample_crop(self, example: Example, side: int, rng: np.random.Generator) -> Batch[Array]:
        matrix = _sample_transform(example.rgb.shape, side, rng)
        rgb = _sample_cell_centers(example.rgb, matrix, side, cv2.INTER_CUBIC)
        organ = np.array([name == example.organ for name in self.organs], np.float32)
        return Batch(
            255 - _augment_colors(rgb, example.is_counterstain, rng),
            self._draw_nuclei(example, matrix, side),
            self._pool_tissue(example, matrix, side),
            np.tile(organ, (side // CELL_PX, side // CELL_PX, 1)),
            stains.normalize_mean_density(rgb, np.ones((side, side), np.bool_)),
        )

    def _draw_nuclei(self, example: Example, matrix: Array, side: int) -> Array:
        centers = (np.arange(side // HEATMAP_STRIDE, dtype=np.float32) + 0.5) * HEATMAP_STRIDE
        if example.nuclei is None:
            return np.full((*centers.shape * 2, self.nucleus_class_count), np.nan, np.float32)
        nuclei = _reflect_points(example.nuclei, example.rgb.shape)
        points = np.linalg.solve(matrix[:, :2], (nuclei[:, :2] - matrix[:, 2]).T).T
        is_near = (abs(points - side / 2) < side / 2 + 2 * _HEATMAP_SIGMA_PX).all(1)
        offsets = (points[is_near].T[..., None] - centers).astype(np.float32) / _HEATMAP_SIGMA_PX
        along_x, along_y = np.exp(-0.5 * np.minimum(offsets**2, 40))
        classes = np.eye(self.nucleus_class_count, dtype=np.float32)[nuclei[is_near, 2].astype(int)]
        return np.tensordot(along_y.T, along_x[..., None] * classes[:, None], 1).clip(max=1)

    def _pool_tissue(self, example: Example, matrix: Array, side: int) -> Array:
        has_class = self.has_class[example.source_index]
        cell_count, samples = side // CELL_PX, CELL_PX // HEATMAP_STRIDE
        fractions = np.zeros((cell_count, cell_count, len(has_class)), np.float32)
        if example.tissue is not None:
            classes = _sample_cell_centers(
                example.tissue, matrix, side, cv2.INTER_NEAREST, HEATMAP_STRIDE
            )
            cells = classes.reshape(cell_count, samples, cell_count, samples)
            fractions = np.eye(len(has_class), dtype=np.float32)[cells].mean((1, 3))
        return np.where(has_class, fractions, np.nan)[..., 1:]


def _sample_transform(shape: tuple[int, ...], side: int, rng: np.random.Generator) -> Array:
    """Return a random affine matrix from a crop of `side` pixels to an image of `shape`.

    In both, the origin is the corner of the first pixel.
    """
    scales = MPP / EXAMPLE_MPP * np.exp(rng.uniform(-0.22, 0.22) + rng.uniform(-0.07, 0.07, 2))
    size = np.array(shape[1::-1])
    margin = np.minimum(0.35 * side * MPP / EXAMPLE_MPP, 0.4 * size)
    return augmentation.sample_affine_matrix(scales, (margin, size - margin), side, rng)


def _sample_cell_centers(
    image: Array, matrix: Array, side: int, interpolation: int, stride: int = 1
) -> Array:
    """Sample `image` at the centers of the crop's cells of `stride` pixels."""
    linear = matrix[:, :2] * stride
    centered = np.column_stack([linear, matrix[:, 2] + linear.sum(1) / 2 - 0.5])
    return augmentation.warp_image(image, centered, interpolation, side // stride)


def _reflect_points(nuclei: Array, shape: tuple[int, ...]) -> Array:
    """Return `nuclei` with their reflections in the borders of an image of `shape`."""
    for axis, length in enumerate(shape[1::-1]):
        nuclei = np.stack([nuclei] * 3)
        nuclei[1:, :, axis] = np.array([[0], [2 * length]]) - nuclei[0, :, axis]
        nuclei = nuclei.reshape(-1, 3)
    return nuclei


def _augment_colors(rgb: Array, is_counterstain: bool, rng: np.random.Generator) -> Array:
    """Restain and rescan `rgb`. Some H&E crops become the counterstain of an immunostain."""
    rgb = augmentation.degrade_image(rgb, rng)
    is_he = not is_counterstain and rng.random() > _COUNTERSTAIN_PROBABILITY
    if is_he and rng.random() < _STRONG_RESTAINING_PROBABILITY:
        return augment_stain(rgb, np.array(stains.WHITE), rng)
    densities = cv2.LUT(rgb, augmentation.DENSITY_TABLE)
    if is_he:
        glass = (255 - 20 * rng.random() ** 2 - rng.uniform(0, 6, 3)).astype(np.float32)
        return stains.convert_density_to_rgb(augmentation.jitter_stains(densities, rng), glass)
    # Hematoxylin also stains cytoplasm and collagen a little.
    weights = _UNMIXING[:, 0] + rng.uniform(0, 0.35) * _UNMIXING[:, 1]
    strength = np.exp(rng.uniform(-0.4, 0.5) if is_counterstain else rng.uniform(-1.3, 0.1))
    hematoxylin = np.maximum(cv2.transform(densities, strength * weights[None]), 0)
    return counterstain.render_hematoxylin(hematoxylin)
