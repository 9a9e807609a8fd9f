"""Features of small convolutional networks on a grid of cells, with one pass per pixel."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Self

import numpy as np

from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.models import Model, cells, runtime
from wsi.models.cells import CELL_PX
from wsi.types import Array

# Sizes in pixels of 1 µm. Blocks are aligned to the slide and processed independently, so results
# do not depend on tiling.
BLOCK = 176
MAX_BLOCK = BLOCK * 3 // 2
IMAGENET_MEAN = np.array([123.675, 116.28, 103.53], np.float32)
IMAGENET_STD = np.array([58.395, 57.12, 57.375], np.float32)


def extract_network(model: Model) -> Model | None:
    """Return the network embedded in the grade `model` as a separate model, or None."""
    return model.extract_submodel("network") if model.get_array_group("network") else None


def extract_tissue_encoder(network: Model) -> Model | None:
    """Return the tissue encoder embedded in `network`, whose features follow its own, or None."""
    return network.extract_submodel("histology") if "histology/digest" in network.arrays else None


def get_feature_names(network: Model, family: str | None = None) -> tuple[str, ...]:
    """Return the names of the features of `network` and its tissue encoder, or of one `family`."""
    widths = {
        "network": network.arrays["width"],
        "histology": network.arrays.get("histology/width", 0),
    }
    families = [family] if family else widths
    return tuple(f"{name}_{i}" for name in families for i in range(int(widths[name])))


def iterate_blocks(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """Yield the blocks that intersect `box`. A narrow last block merges with the previous one."""
    spans = []
    for axis_slice, length in zip(box.slices, shape, strict=True):
        edges = [*range(0, max(length - BLOCK // 2, 1), BLOCK), length]
        spans.append(
            [(a, b) for a, b in pairwise(edges) if a < axis_slice.stop and b > axis_slice.start]
        )
    return (Box(top, left, bottom, right) for (top, bottom), (left, right) in product(*spans))


def _crop_block(block: Box, tissue: Array, frame: Box) -> Box:
    """Return the cells of `block` that bound its tissue. The mask `tissue` covers `frame`.

    The background costs time, and makes the adjacent tissue resemble glands.
    """
    box = Box.from_mask(tissue[block.get_relative_slices(frame)][::2, ::2]).scale(2)
    return box if box.is_empty else box.translate(*block[:2]).align_to_grid(CELL_PX) & block


def _encode_blocks(
    network: Model, images: Sequence[Array], masks: Sequence[Array], background: Array
) -> list[Array]:
    """Return the uint8 (row, column, feature) features of each of the RGB `images`."""
    inputs = [
        cells.prepare_input(stains.normalize_mean_density(image, mask, background))
        for image, mask in zip(images, masks, strict=True)
    ]
    families = [runtime.run_network_batch(network, inputs)]
    if tissue_encoder := extract_tissue_encoder(network):
        inputs = list(map(cells.prepare_encoder_input, images))
        families.append(runtime.run_network_batch(tissue_encoder, inputs))
    return list(map(np.dstack, zip(*families, strict=True)))


@dataclass(frozen=True)
class CellFeatures:
    """The feature vector and the tissue fraction of each grid cell of `frame`."""

    values: Array
    tissue: Array
    frame: Box

    @classmethod
    def from_image(
        cls,
        network: Model,
        rgb: Array,
        tissue: Array,
        background: Array,
        frame: Box,
        block_boxes: list[Box],
    ) -> Self:
        """Run `network` on `block_boxes` within `frame`, which `rgb` and `tissue` cover."""
        grid = frame.to_grid_cells(CELL_PX)
        values = np.zeros((*grid.shape, len(get_feature_names(network))), np.uint8)
        tissue_fractions = np.zeros(grid.shape, np.float32)
        boxes = [_crop_block(block, tissue, frame) for block in block_boxes]
        boxes = [box for box in boxes if not box.is_empty]
        images = [rgb[box.get_relative_slices(frame)] for box in boxes]
        masks = [tissue[box.get_relative_slices(frame)] for box in boxes]
        outputs = _encode_blocks(network, images, masks, background)
        for box, mask, output in zip(boxes, masks, outputs, strict=True):
            slices = box.to_grid_cells(CELL_PX).get_relative_slices(grid)
            values[slices], tissue_fractions[slices] = output, cells.compute_cell_fractions(mask)
        return cls(values, tissue_fractions, frame)

    def compute_window_mean(self, window: Box) -> Array:
        """Return the mean feature vector of the tissue in `window`."""
        cell_box = window.to_grid_cells(CELL_PX)
        row_overlaps, column_overlaps = (
            np.diff((np.arange(span.start, span.stop + 1) * CELL_PX).clip(side.start, side.stop))
            for span, side in zip(cell_box.slices, window.slices, strict=True)
        )
        slices = cell_box.get_relative_slices(self.frame.to_grid_cells(CELL_PX))
        weights = self.tissue[slices] * np.outer(row_overlaps, column_overlaps)
        return np.tensordot(weights / weights.sum(), self.values[slices])
