"""Inputs of the networks that give one feature vector for each cell of a square grid."""

import cv2
import numpy as np

from wsi.types import Array

CELL_PX = 16


def prepare_input(rgb: Array) -> Array:
    """Return `rgb` with a fourth channel, and padded to whole cells by reflection."""
    return _pad_to_cells(cv2.cvtColor(rgb, cv2.COLOR_RGB2RGBA), cv2.BORDER_REFLECT)


def prepare_encoder_input(rgb: Array) -> Array:
    """Return the tissue encoder's input, which is inverted so that zero padding equals glass."""
    return prepare_input(cv2.bitwise_not(rgb))


def compute_cell_fractions(mask: Array) -> Array:
    """Return the fraction of each cell that the boolean pixel `mask` covers."""
    levels = _pad_to_cells(mask.astype(np.float32), cv2.BORDER_CONSTANT)
    return cv2.resize(levels, None, fx=1 / CELL_PX, fy=1 / CELL_PX, interpolation=cv2.INTER_AREA)


def _pad_to_cells(image: Array, border: int) -> Array:
    rows, columns = (-length % CELL_PX for length in image.shape[:2])
    return cv2.copyMakeBorder(image, 0, rows, 0, columns, border)
