"""The tile grid, and the Tile and TileBatch objects that user functions receive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from wsi import limits
from wsi.errors import UsageError
from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

if TYPE_CHECKING:
    import pandas as pd


class Origin(NamedTuple):
    """A row and column in the plane."""

    y: int
    x: int


@dataclass(frozen=True)
class Tile:
    """A square core of the slide with a surrounding halo. Cores of different tiles are disjoint."""

    core_box: Box
    overlap: int
    mpp: float
    plane: Plane
    mask: Mask
    read: Callable[[Box], Array]
    context: Any = None
    """The return value of `prepare(slide)`."""
    state: Any = None
    """The return value of `setup()` in this process."""
    read_objects: Callable[..., Any] | None = None

    @property
    def box(self) -> Box:
        return self.core_box.expand(self.overlap)

    @property
    def origin(self) -> Origin:
        """The position of ``rgb[0, 0]``, in pixels at `mpp`."""
        return Origin(*self.box[:2])

    @property
    def core(self) -> tuple[slice, slice]:
        """The slices of `rgb` that select the core, without the halo."""
        return self.core_box.get_relative_slices(self.box)

    @cached_property
    def rgb(self) -> Array:
        """The uint8 (y, x, 3) pixels, including the halo; white outside the slide."""
        return self.read(self.box)

    @cached_property
    def tissue(self) -> Array:
        """The boolean mask of the pixels of `rgb` that are on the tissue to be analyzed."""
        return self.sample_mask(self.mask)

    def sample_mask(self, mask: Mask) -> Array:
        """Return `mask` sampled at the pixels of `rgb`; False outside the slide."""
        is_covered = np.zeros(self.box.shape, np.bool_)
        clipped_box = self.box & self.plane.box
        is_covered[clipped_box.get_relative_slices(self.box)] = mask.sample_box(
            clipped_box, self.mpp
        )
        return is_covered

    def contains_in_core(self, x: Array, y: Array) -> Array:
        """Return which tile-local points (`x`, `y`) are in the core and on the slide."""
        rows, columns = (self.core_box & self.plane.box).get_relative_slices(self.box)
        return (y >= rows.start) & (y < rows.stop) & (x >= columns.start) & (x < columns.stop)

    def to_slide_coordinates(self, points: Array) -> Array:
        """Convert (n, 2) tile-local x, y `points` to full-resolution pixels."""
        slide_points: Array = (points.astype(np.float64) + self.origin[::-1]) * self.plane.scale[
            ::-1
        ]
        height, width = self.plane.header.shapes[0]
        # The last pixel of the plane may extend slightly beyond the slide.
        return np.minimum(slide_points, (width, height), out=slide_points)

    def objects(
        self, name: str, columns: Sequence[str] | None = None, *, intersecting: bool = False
    ) -> pd.DataFrame:
        """Return the rows of an earlier result whose centers are in this tile or its overlap.

        Parameters
        ----------
        name : str
            A finished table in the same output directory, such as "nuclei".
        columns : list of str, optional
            The columns to read in addition to `x` and `y`.
        intersecting : bool
            Select the rows whose `geometry` intersects the tile or its overlap, wherever their
            centers are. Several tiles then receive the same object.

        Returns
        -------
        pandas.DataFrame
            With `x`, `y` and `geometry` in the pixels of `rgb`.

        Examples
        --------
        >>> def select_large(tile):
        ...     return tile.objects("nuclei").query("area_um2 > 40")
        >>> _ = wsi.segment_nuclei("slides", "results")
        >>> results = wsi.map_tiles(select_large, "slides", "results")
        """
        if self.read_objects is None:
            raise UsageError("only the tiles of a run have earlier results")
        return self.read_objects(name, self, columns, intersecting)

    def replace_context(self, context: Any) -> Tile:
        return replace(self, context=context)

    def crop_to_mask(self, step: int) -> Tile:
        """Return this tile with its core cropped to the mask, aligned to multiples of `step`."""
        mask_box = self.mask.compute_bounding_box(self.core_box & self.plane.box, self.mpp)
        if mask_box.is_empty:
            return self
        return replace(self, core_box=mask_box.align_to_grid(step) & self.core_box)


class TileBatch(tuple[Tile, ...]):
    """A tuple of the tiles that a function receives in one call when `batch_size` is set."""

    @cached_property
    def rgb(self) -> Array:
        """The uint8 (tile, y, x, 3) pixels."""
        return np.stack([tile.read(tile.box) for tile in self])

    @cached_property
    def tissue(self) -> Array:
        """The boolean (tile, y, x) tissue masks."""
        return np.stack([tile.tissue for tile in self])

    @property
    def mpp(self) -> float:
        return self[0].mpp

    @property
    def core(self) -> tuple[slice, slice]:
        return self[0].core

    @property
    def context(self) -> Any:
        """The return value of `prepare(slide)`."""
        return self[0].context

    @property
    def state(self) -> Any:
        """The return value of `setup()` in this process."""
        return self[0].state


def check_tile_size(size: int, overlap: int) -> None:
    if not all(isinstance(value, int | np.integer) for value in (size, overlap)):
        raise UsageError(f"size={size!r} and overlap={overlap!r} must each be one integer")
    if size < 8 or overlap < 0 or size + 2 * overlap > limits.TILE_SIDE_PX:
        raise UsageError(
            f"a tile of {size} px with an overlap of {overlap} is outside the limits: "
            f"at least 8 px, and at most {limits.TILE_SIDE_PX} with its overlap"
        )


def check_min_tissue(min_tissue: float) -> None:
    if not 0 <= min_tissue <= 1:
        raise UsageError(f"min_tissue={min_tissue} must be a fraction from 0 to 1")


def find_core_origins(
    mask: Mask, mpp: float, shape: tuple[int, int], size: int, min_tissue: float = 0
) -> Array:
    """Return the top left (row, column) of each core that intersects `mask`, in row-major order.

    Cores whose tissue fraction is below `min_tissue` are omitted.
    """
    has_mask = mask.cells
    for axis, length in enumerate(shape):
        starts = np.arange(0, length, size)
        first = mask.get_cell_indices((starts + 0.5) * mpp, axis)
        last = mask.get_cell_indices((np.minimum(starts + size, length) - 0.5) * mpp, axis)
        spans = zip(first, last + 1, strict=True)
        # Stacking along axis 1 transposes, so the second pass treats the columns as rows.
        has_mask = np.stack([has_mask[start:stop].any(0) for start, stop in spans], 1)
    origins = np.argwhere(has_mask) * size
    if min_tissue:
        return origins[compute_tissue_fractions(mask, mpp, shape, origins, size) >= min_tissue]
    return origins


def compute_tissue_fractions(
    mask: Mask, mpp: float, shape: tuple[int, int], origins: Array, size: int
) -> Array:
    """Return ``tile.tissue[tile.core].mean()`` for the cores at the (n, 2) `origins`.

    `shape` is that of the plane at `mpp`. Pixels outside it are not tissue.
    """
    pixel_counts = np.zeros(len(origins))
    if not len(origins):
        return pixel_counts

    def group_pixels_by_cell(start: int, stop: int, axis: int) -> tuple[Array, Array]:
        pixel_centers_um = (np.arange(start, min(stop, shape[axis])) + 0.5) * mpp
        return np.unique(mask.get_cell_indices(pixel_centers_um, axis), return_counts=True)

    tops, lefts = origins.T
    columns, widths = group_pixels_by_cell(lefts.min(), lefts.max() + size, 1)
    cell_edges = lefts.min() + np.r_[0, widths.cumsum()]
    order = np.argsort(tops, kind="stable")
    for indices in np.split(order, np.flatnonzero(np.diff(tops[order])) + 1):
        rows, heights = group_pixels_by_cell(tops[indices[0]], tops[indices[0]] + size, 0)
        # The number of tissue pixels to the left of x is linear in x within each cell.
        counts_at_edges = np.r_[0, (heights @ mask.cells[rows].take(columns, 1) * widths).cumsum()]
        counts = np.interp(lefts[indices] + [[0], [size]], cell_edges, counts_at_edges)
        pixel_counts[indices] = np.rint(counts[1] - counts[0])
    return pixel_counts / size**2
