"""Evidence from the 8-bit U-Net, and the settings of its model."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel
from wsi.models import Model, runtime
from wsi.nuclei.evidence import LOGIT_STEP, MAX_DEPTH, TYPE_CELL_PX, Evidence
from wsi.types import Array

STRIDE = 8
RECEPTIVE_RADIUS = 32
_MARGIN_CELLS = RECEPTIVE_RADIUS // STRIDE
_BLOCK_PX = 1200**2
# A split must reduce the area to this fraction, since the Winograd kernels skip glass anyway.
_MAX_SPLIT_COST = 0.9
# After brief training, nuclear markers have at least 0.38, and other markers at most 0.2.
DEFAULT_MIN_NUCLEAR_FRACTION = 0.28
_TYPE_WEIGHTS = np.array([1, 2, 1, 2, 4, 2, 1, 2, 1])
_DEPTH_LOOKUP = np.rint(MAX_DEPTH / (1 + np.exp((128 - np.arange(256)) * LOGIT_STEP))).astype(
    np.uint16
)


class ModelSettings(NamedTuple):
    """The card settings of a nuclei model that detection depends on."""

    stains: list[str]
    """The stains that the model accepts without review."""
    classes: list[str]
    typed_stains: list[str]
    """The stains on which `classes` were trained."""
    restains_dab: bool
    """Whether slides with nuclear DAB are converted to H&E colors for the network."""
    min_nuclear_fraction: float
    """The lowest `dab.compute_nuclear_fraction` of a nuclear marker."""


def load_settings(model: Model) -> ModelSettings:
    """Return the settings of `model`, with defaults for those that its release did not store."""
    # A 0.1.0 model rejects no stain, was not trained on DAB, and predicts no cell types.
    defaults = ModelSettings(["he", "other"], [], [], False, DEFAULT_MIN_NUCLEAR_FRACTION)
    stored = model.card.settings
    return defaults._replace(**{name: stored[name] for name in stored.keys() & defaults._fields})


def compute_network_evidence(rgb: Array, mask: Array, model: Model) -> Evidence:
    """Compute the evidence within `mask`, at least `RECEPTIVE_RADIUS` from the border of `rgb`.

    The network uses integer arithmetic, so the evidence of a pixel is identical in every block that
    is aligned to `STRIDE`.
    """
    inside, depth = np.zeros((2, *mask.shape), np.uint8)
    class_count, types = len(get_classes(model)), None
    if class_count:
        types = np.zeros(
            (*Box.from_shape(mask.shape).to_grid_cells(TYPE_CELL_PX).shape, class_count), np.uint8
        )
    cells = morphology.pool_mask(mask, STRIDE)
    for block in _plan_blocks(cells):
        inverted = cv2.bitwise_not(
            cv2.cvtColor(rgb[block.expand(RECEPTIVE_RADIUS).slices], cv2.COLOR_RGB2RGBA)
        )
        block_cells = np.pad(cells[block.to_grid_cells(STRIDE).slices], _MARGIN_CELLS)
        logits, *type_outputs = runtime.run_network(model, inverted, block_cells)
        _unpack_cells(logits, RECEPTIVE_RADIUS // 2, block.top, block.left, mask, inside, depth)
        if types is not None:
            margin = RECEPTIVE_RADIUS // TYPE_CELL_PX
            types[block.to_grid_cells(TYPE_CELL_PX).slices] = type_outputs[0][
                margin:-margin, margin:-margin
            ]
    return Evidence(inside, cv2.LUT(depth, _DEPTH_LOOKUP), types)


def get_classes(model: Model) -> list[str]:
    """Return the names of the cell types that `model` predicts, which may be empty."""
    return load_settings(model).classes


def compute_type_probabilities(types: Array, mask: Array, x: Array, y: Array) -> Array:
    """Return (nucleus, class) probabilities from the logits of the 3 x 3 cells at (`x`, `y`)."""
    offsets = np.arange(-1, 2) * TYPE_CELL_PX
    rows = (y.astype(np.intp)[:, None] + offsets.repeat(3)).clip(0, mask.shape[0] - 1)
    columns = (x.astype(np.intp)[:, None] + np.tile(offsets, 3)).clip(0, mask.shape[1] - 1)
    # Outside `mask`, whether logits were computed depends on the block layout.
    weights = mask[rows, columns] * _TYPE_WEIGHTS
    cell_logits = types[rows // TYPE_CELL_PX, columns // TYPE_CELL_PX]
    logits = np.einsum("nk,nkc->nc", weights, cell_logits) / np.maximum(weights.sum(1), 1)[:, None]
    odds = np.exp(logits * LOGIT_STEP)
    return odds / odds.sum(1, keepdims=True)


def _plan_blocks(cells: Array) -> list[Box]:
    """Return pixel boxes that cover `cells` at a low total area, including their margins."""
    _, cover = _find_cheapest_cover(cells, Box.from_shape(cells.shape).expand(-_MARGIN_CELLS))
    return [box.scale(STRIDE) for box in cover]


def _find_cheapest_cover(cells: Array, bounds: Box) -> tuple[int, list[Box]]:
    """Return the cost and boxes that cover `cells`, bisecting their bounding box if cheaper."""
    if (
        bounds.is_empty
        or (box := Box.from_mask(cells[bounds.slices]).translate(*bounds[:2])).is_empty
    ):
        return 0, []
    (height, width), margin = box.shape, 2 * _MARGIN_CELLS
    cost, too_large = (height + margin) * (width + margin), height * width * STRIDE**2 > _BLOCK_PX
    if not too_large and (max(height, width) < 3 * margin or cells[box.slices].all()):
        return cost, [box]
    if height > width:
        halves = box._replace(bottom=box.top + height // 2), box._replace(top=box.top + height // 2)
    else:
        halves = box._replace(right=box.left + width // 2), box._replace(left=box.left + width // 2)
    (first_cost, first_boxes), (second_cost, second_boxes) = (
        _find_cheapest_cover(cells, half) for half in halves
    )
    return (
        (first_cost + second_cost, first_boxes + second_boxes)
        if too_large or first_cost + second_cost < _MAX_SPLIT_COST * cost
        else (cost, [box])
    )


@compile_kernel("void(u1[:, :, ::1], i8, i8, i8, b1[:, ::1], u1[:, ::1], u1[:, ::1])")
def _unpack_cells(
    cells: Array, margin: int, top: int, left: int, mask: Array, inside: Array, depth: Array
) -> None:
    """Write the eight values of each of `cells` to its 2 x 2 pixels in `inside` and `depth`."""
    for y in range(2 * (cells.shape[0] - 2 * margin)):
        source = cells[margin + y // 2, margin:].ravel()[2 * (y % 2) :]
        mask_row = mask[top + y, left:]
        inside_row = inside[top + y, left:]
        depth_row = depth[top + y, left:]
        for cell in range(cells.shape[1] - 2 * margin):
            for x in range(2):
                inside_row[2 * cell + x] = source[8 * cell + x] * mask_row[2 * cell + x]
                depth_row[2 * cell + x] = source[8 * cell + 4 + x] * mask_row[2 * cell + x]
