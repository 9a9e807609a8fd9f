"""Features of the tissue encoder for each cell of a block."""

import numpy as np

from wsi.imaging.boxes import Box
from wsi.models import Model, runtime
from wsi.models.cells import CELL_PX, prepare_encoder_input
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

MPP = 1.0
# Blocks are aligned to the slide and encoded independently, so results do not depend on tiling.
BLOCK_PX = 256
CELL_UM = CELL_PX * MPP
_MIN_SIDE_PX = 80
FEATURE_COUNT = 128
# The 8-bit outputs span ± 6 standard deviations.
FEATURE_STEP = 6 / 128


def crop_block(block: Box, tissue: Mask, plane_box: Box) -> Box:
    """Return the box to encode for the cells of `block` with `tissue`; it is empty without any.

    A narrow box is widened beyond `block`, because its cells would have no surroundings.
    """
    box = tissue.compute_bounding_box(block & plane_box, MPP)
    if box.is_empty:
        return box
    top, left, bottom, right = box = box.align_to_grid(CELL_PX)
    rows, columns = (max(_MIN_SIDE_PX - length, 0) for length in box.shape)
    return Box(top - rows, left - columns, bottom + rows, right + columns) & plane_box


def encode_cells(network: Model, rgb: Array) -> Array:
    """Return the float32 (row, column, feature) features of the cells of `rgb`, at `MPP`."""
    levels = runtime.run_network(network, prepare_encoder_input(rgb))[0]
    return (levels - np.float32(128)) * np.float32(FEATURE_STEP)
