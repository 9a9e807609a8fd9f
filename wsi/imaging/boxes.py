"""Axis-aligned rectangles in pixel coordinates."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from wsi.types import Array


class Box(NamedTuple):
    """The half-open ranges of rows [`top`, `bottom`) and columns [`left`, `right`)."""

    top: int
    left: int
    bottom: int
    right: int

    @classmethod
    def from_shape(cls, shape: tuple[int, ...]) -> Self:
        """Return the box that covers an array of `shape`."""
        return cls(0, 0, shape[0], shape[1])

    @classmethod
    def from_mask(cls, mask: Array) -> Self:
        """Return the bounding box of the true pixels of `mask`, or an empty box if it has none."""
        rows, columns = np.flatnonzero(mask.any(1)), np.flatnonzero(mask.any(0))
        if not len(rows):
            return cls(0, 0, 0, 0)
        return cls(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box] | Array) -> Self:
        """Return the bounding box of one or more `boxes`, or of the rows of an (n, 4) array."""
        corners = np.asarray(boxes)
        return cls(*corners[:, :2].min(0).tolist(), *corners[:, 2:].max(0).tolist())

    @property
    def shape(self) -> tuple[int, int]:
        return max(self.bottom - self.top, 0), max(self.right - self.left, 0)

    @property
    def is_empty(self) -> bool:
        return 0 in self.shape

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def expand(self, margin: int) -> Box:
        """Return the box expanded by `margin` pixels on every side."""
        return Box(self.top - margin, self.left - margin, self.bottom + margin, self.right + margin)

    def translate(self, rows: int, columns: int) -> Box:
        """Return the box translated by `rows` and `columns`."""
        return Box(self.top + rows, self.left + columns, self.bottom + rows, self.right + columns)

    def get_relative_slices(self, outer: Box) -> tuple[slice, slice]:
        """Return the slices that select this box from an array that covers `outer`."""
        return self.translate(-outer.top, -outer.left).slices

    def scale(self, factor: int) -> Box:
        """Return the box with every coordinate multiplied by `factor`."""
        return Box(*(side * factor for side in self))

    def to_grid_cells(self, size: int) -> Box:
        """Return the index range of the grid cells of `size` pixels that this box intersects."""
        return Box(
            self.top // size, self.left // size, -(-self.bottom // size), -(-self.right // size)
        )

    def align_to_grid(self, size: int) -> Box:
        """Return the smallest enclosing box whose coordinates are multiples of `size`."""
        return self.to_grid_cells(size).scale(size)

    def iterate_blocks(self, size: int) -> Iterator[Box]:
        """Yield the intersections of this box with the grid cells of `size`, in row-major order."""
        cells = self.to_grid_cells(size)
        for row in range(cells.top, cells.bottom):
            for column in range(cells.left, cells.right):
                yield Box(row, column, row + 1, column + 1).scale(size) & self

    def __and__(self, other: Box) -> Box:
        return Box(
            max(self.top, other.top),
            max(self.left, other.left),
            min(self.bottom, other.bottom),
            min(self.right, other.right),
        )
