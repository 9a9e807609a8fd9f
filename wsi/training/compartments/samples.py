"""A bounded sample of blocks from the annotated slides, and the features of their cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from wsi.analyses.compartments.declaration import DEFAULT_SMOOTHING_UM
from wsi.analyses.compartments.features import CellFeatureExtractor
from wsi.compartments import counterstain, encoder, partition
from wsi.compartments.classifier import CONTEXT_UM
from wsi.compartments.encoder import BLOCK_PX, CELL_UM, MPP
from wsi.imaging.boxes import Box
from wsi.models.cells import CELL_PX, compute_cell_fractions
from wsi.pipeline.scope import Scope
from wsi.slides import sampling
from wsi.training.compartments.labels import UNLABELED
from wsi.types import Array

BLOCK_MM2 = (BLOCK_PX * MPP / 1000) ** 2
_BLOCK_CELLS = BLOCK_PX // CELL_PX


@dataclass(frozen=True)
class Block:
    """The pixels of one block, with the class index and the tissue fraction of each cell."""

    scope: Scope
    slide_index: int
    box: Box
    rgb: Array
    classes: Array
    tissue: Array


class Cells(NamedTuple):
    """One row for each sampled cell of tissue."""

    features: Array
    """(cell, scale, feature), smoothed as in prediction but only within each block."""
    training_features: Array
    """The same, unless DAB from the other classes is added."""
    unsmoothed_features: Array
    """Of the tissue encoder only, for the novelty score."""
    classes: Array
    slide_indices: Array
    block_indices: Array


def sample_blocks(
    scope: Scope, slide_index: int, classes: Array, block_count: int, seed: int
) -> list[Block]:
    """Read about `block_count` blocks: equally many for each of the cells' `classes`, and for all.

    The blocks from all the tissue show what is familiar, beyond the annotated areas.
    """
    rng, mask, plane = np.random.default_rng(seed), scope.tissue.mask, scope.slide.plane(MPP)
    is_tissue = mask.sample_box(Box.from_shape(classes.shape), CELL_UM)
    strata = [is_tissue & (classes == index) for index in np.unique(classes) if index != UNLABELED]
    origins: set[tuple[int, int]] = set()
    for stratum in [*strata, is_tissue]:
        # Blocks are drawn without replacement, in proportion to their cells in the stratum.
        cells = rng.permutation(np.argwhere(stratum)) // _BLOCK_CELLS * BLOCK_PX
        first_indices = np.unique(cells @ (plane.shape[1], 1), return_index=True)[1]
        count = max(block_count // (len(strata) + 1), 1)
        origins.update(map(tuple, cells[np.sort(first_indices)[:count]].tolist()))
    blocks = (Box.from_shape((BLOCK_PX,) * 2).translate(*origin) for origin in sorted(origins))
    boxes = [encoder.crop_block(block, mask, plane.box) for block in blocks]
    boxes = [box for box in boxes if not box.is_empty]
    return [
        Block(
            scope,
            slide_index,
            box,
            rgb,
            classes[box.to_grid_cells(CELL_PX).slices],
            compute_cell_fractions(mask.sample_box(box, MPP)),
        )
        for box, rgb in zip(boxes, sampling.read_boxes(scope.slide, plane, boxes), strict=True)
    ]


class DabDonor:
    """The DAB of each class, to add to the other classes.

    The removal of DAB leaves traces. If all classes have the same ones, they predict none.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        patches, classes = [], []
        for block in blocks:
            dab = counterstain.unmix_stains(block.rgb, block.scope.tissue.glass)[1]
            rows, columns = block.classes.shape
            padded = np.pad(dab, [(0, -length % CELL_PX) for length in dab.shape], "symmetric")
            cells = padded.reshape(rows, CELL_PX, columns, CELL_PX).swapaxes(1, 2)
            is_labeled = (block.classes != UNLABELED) & (block.tissue >= 0.5)
            patches.append(cells[is_labeled].astype(np.float16))
            classes.append(block.classes[is_labeled])
        all_patches, all_classes = np.concatenate(patches), np.concatenate(classes)
        self._patches = {index: all_patches[all_classes == index] for index in set(all_classes)}

    def sample_density(self, classes: Array, rng: np.random.Generator) -> Array:
        """Return a square block's DAB: in each cell, that of every class except its `classes`."""
        shape = _BLOCK_CELLS, _BLOCK_CELLS
        classes = np.pad(classes, [(0, _BLOCK_CELLS - length) for length in classes.shape], "edge")
        cells = np.zeros((*shape, CELL_PX, CELL_PX), np.float32)
        for index, patches in self._patches.items():
            # Consecutive cells keep vessels whole along the rows.
            rows = (rng.integers(len(patches)) + np.arange(classes.size)) % len(patches)
            is_other = classes != index
            cells[is_other] = np.maximum(cells[is_other], patches[rows.reshape(shape)[is_other]])
        return cells.swapaxes(1, 2).reshape(BLOCK_PX, BLOCK_PX)


def compute_cells(
    block: Block, block_index: int, extractor: CellFeatureExtractor, donor: DabDonor | None
) -> Cells:
    """Return the rows of the cells of `block` that are mostly tissue."""
    is_tissue = block.tissue >= 0.5

    def smooth_features(features: Array) -> Array:
        scales = [
            partition.smooth_planes(features.transpose(2, 0, 1), block.tissue, sigma_um / CELL_UM)
            for sigma_um in (DEFAULT_SMOOTHING_UM, CONTEXT_UM)
        ]
        return np.stack(scales)[..., is_tissue].transpose(2, 0, 1)

    features = extractor.compute_features(block.scope, block.box, block.rgb)
    smoothed = training_features = smooth_features(features)
    if donor and (block.classes != UNLABELED).any():
        dab = donor.sample_density(block.classes, np.random.default_rng(block_index))
        training_features = smooth_features(
            extractor.compute_features(block.scope, block.box, block.rgb, dab)
        )
    return Cells(
        smoothed,
        training_features,
        features[is_tissue, : encoder.FEATURE_COUNT],
        block.classes[is_tissue],
        np.full(len(smoothed), block.slide_index),
        np.full(len(smoothed), block_index),
    )
