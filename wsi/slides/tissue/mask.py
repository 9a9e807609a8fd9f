"""A boolean raster at low resolution over a slide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.types import Array


@dataclass(frozen=True)
class Mask:
    """A boolean grid of square cells of `cell_um`, with its origin at the slide's origin."""

    cells: Array
    cell_um: float

    def __reduce__(self) -> tuple[Callable[..., Mask], tuple[Any, ...]]:
        """Pickle booleans as bits, since every worker receives the masks of a slide's plan."""
        if self.cells.dtype != np.bool_:
            return Mask, (self.cells, self.cell_um)
        return _unpack_mask, (np.packbits(self.cells, 1), self.cells.shape[1], self.cell_um)

    def get_cell_indices(self, coordinates_um: Array, axis: int) -> Array:
        """Return the cell index along `axis` of each coordinate, clipped to the grid."""
        return np.clip(coordinates_um // self.cell_um, 0, self.cells.shape[axis] - 1).astype(
            np.intp
        )

    def sample_points(self, x_um: Array, y_um: Array) -> Array:
        """Return the mask values at the points (`x_um`, `y_um`)."""
        return self.cells[self.get_cell_indices(y_um, 0), self.get_cell_indices(x_um, 1)]

    def sample_box(self, box: Box, mpp: float, stride: int = 1) -> Array:
        """Return the mask at every `stride`th pixel of `box`, in the plane at `mpp`."""
        rows, columns = self._compute_box_cells(box, mpp, stride)
        # Columns are expanded first, while the array has few rows.
        row_block = self.cells[rows[0] : rows[-1] + 1].take(columns, 1)
        return row_block.take(rows - rows[0], 0)

    def compute_bounding_box(self, box: Box, mpp: float) -> Box:
        """Return the smallest part of `box`, in the plane at `mpp`, that contains its mask."""
        (rows, tops), (columns, lefts) = (
            np.unique(cells, return_index=True) for cells in self._compute_box_cells(box, mpp, 1)
        )
        top, left, bottom, right = Box.from_mask(self.cells[np.ix_(rows, columns)])
        ys, xs = [*(box.top + tops).tolist(), box.bottom], [*(box.left + lefts).tolist(), box.right]
        return Box(ys[top], xs[left], ys[bottom], xs[right])

    def _compute_box_cells(self, box: Box, mpp: float, stride: int) -> list[Array]:
        """Return the cell indices of every `stride`th row and column of `box`."""
        return [
            self.get_cell_indices((np.arange(side.start, side.stop, stride) + 0.5) * mpp, axis)
            for axis, side in enumerate(box.slices)
        ]

    def dilate(self, radius_um: float) -> Mask:
        """Return the mask dilated by `radius_um`, and by at least one cell."""
        return Mask(
            morphology.dilate_mask(self.cells, max(radius_um / self.cell_um, 1.5)), self.cell_um
        )


def _unpack_mask(bits: Array, width: int, cell_um: float) -> Mask:
    return Mask(np.unpackbits(bits, 1, width).view(np.bool_), cell_um)
