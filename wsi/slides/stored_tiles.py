"""Cache the decoded tiles of a slide's file, for a plane that is read one row after another."""

from dataclasses import replace
from itertools import groupby

import numpy as np

from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.types import Array

# Other sizes are strips, untiled images, or formats whose tiles are not on one grid.
_CACHED_SIDES_PX = range(128, 1025)
_MIN_CELL_PX = 64


def has_tile_grid(plane: Plane) -> bool:
    """Return whether the file of `plane` stores square tiles on a grid from its origin."""
    height, width = plane.header.tile
    return height == width and height in _CACHED_SIDES_PX and plane.header.origin == (0, 0)


def cache_stored_tiles(plane: Plane) -> Plane:
    """Return `plane` with a cache, so that consecutive reads decode the tiles they share once."""
    return replace(plane, read_source=_StoredTileCache(plane).read_source)


class _StoredTileCache:
    """Holds the rows of cells of the last read. A cell is one stored tile, or a square of them."""

    def __init__(self, plane: Plane) -> None:
        self._plane = plane
        self._rows: dict[tuple[int, int, int], dict[int, Array]] = {}
        """The cells by column, for each level, shrink factor and row."""

    def read_source(self, level: int, box: Box, shrink: int) -> Array:
        """Return `box` of `level`, reduced by `shrink`."""
        side = max(self._plane.header.tile[0] // shrink, 1)
        side *= -(-_MIN_CELL_PX // side)
        cells = box.to_grid_cells(side)
        columns = range(cells.left, cells.right)
        keys = [(level, shrink, row) for row in range(cells.top, cells.bottom)]
        # Another thread that reads concurrently replaces the attribute, not this dictionary.
        self._rows = rows = {key: self._rows.get(key, {}) for key in keys}
        rgb = np.empty((*box.shape, 3), np.uint8)
        for key, row_cells in rows.items():
            for is_cached, run in groupby(columns, set(row_cells).__contains__):
                if not is_cached:
                    row_cells |= self._decode_cells(*key, list(run), side)
            top = key[2] * side - box.top
            target_rows = rgb[max(top, 0) : top + side]
            for column in columns:
                left = column * side - box.left
                target = target_rows[:, max(left, 0) : left + side]
                cell = row_cells[column][max(-top, 0) :, max(-left, 0) :]
                target[:] = cell[: target.shape[0], : target.shape[1]]
        return rgb

    def _decode_cells(
        self, level: int, shrink: int, row: int, columns: list[int], side: int
    ) -> dict[int, Array]:
        """Return the cells at the consecutive `columns` of `row`, from one read."""
        level_box = Box.from_shape(self._plane.header.shapes[level]).to_grid_cells(shrink)
        box = Box(row, columns[0], row + 1, columns[-1] + 1).scale(side) & level_box
        rgb = self._plane.read_source(level, box, shrink)
        return {column: rgb[:, i * side : (i + 1) * side] for i, column in enumerate(columns)}
