"""Statistics on a coarse cell grid: the stained, folded and blurred area of each cell."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel, compile_step
from wsi.slides.tissue.mask import Mask
from wsi.types import Array
from wsi.vessels import artifacts, evidence, folds
from wsi.vessels.evidence import BODY, NEAR_STAIN, STRONG_STAIN, WALL

CELL_UM = 16
# Planes of the cell sums, in order: counts of analyzed pixels, wall pixels, wall edge pixels,
# strong stain outside any vessel, and nonvascular stain; squared second differences of green at 1
# and 3 µm; the count of unstained pixels and the sum of their red channel; the blur in nm of the
# focus patch that is centered in the cell, or 0. The last plane is the maximum of the red channel,
# not a sum.
_PLANES = 11
(
    ANALYZED,
    STAINED,
    EDGES,
    UNASSIGNED,
    NONVASCULAR,
    FINE,
    COARSE,
    UNSTAINED,
    UNSTAINED_RED,
    BLUR_NM,
    MAX_RED,
) = range(_PLANES)
_LAG = 3
# A pixel whose red channel exceeds its green channel by this much is stained red.
_RED_EXCESS = 40


def compute_cell_sums(
    rgb: Array, image: Array, analysis_mask: Array, frame: Box, core: Box, cell_px: int
) -> Array:
    """Return (row, column, plane) sums for the cells of `core`.

    `rgb`, the evidence `image` and `analysis_mask` cover the box `frame`.
    """
    sums = np.zeros((*core.to_grid_cells(cell_px).shape, _PLANES), np.int64)
    red, green, _ = cv2.split(rgb)
    _accumulate_sums(
        red, green, image, analysis_mask, (frame.top, frame.left), tuple(core), cell_px, sums
    )
    return sums


@compile_kernel(
    "void(u1[:, ::1], u1[:, ::1], u1[:, ::1], b1[:, ::1], "
    "UniTuple(i8, 2), UniTuple(i8, 4), i8, i8[:, :, ::1])"
)
def _accumulate_sums(
    red: Array,
    green: Array,
    image: Array,
    analysis_mask: Array,
    origin: tuple[int, int],
    core: tuple[int, ...],
    cell_px: int,
    sums: Array,
) -> None:
    """Accumulate per pixel column, which vectorizes, and flush to `sums` after each cell row."""
    top, left, bottom, right = core
    start, columns = left - origin[1], np.zeros((_PLANES, right - left), np.int32)
    for row in range(top, bottom):
        y = row - origin[0]
        row_mask = analysis_mask[y, start:]
        _add_squared_laplacian(green, y, start, 1, row_mask, columns[FINE])
        _add_squared_laplacian(green, y, start, _LAG, row_mask, columns[COARSE])
        _add_stain_counts(image, y, start, columns)
        _add_red_intensity(red[y, start:], green[y, start:], image[y, start:], row_mask, columns)
        if (row + 1) % cell_px == 0 or row + 1 == bottom:
            _flush_columns(columns, left, cell_px, sums[row // cell_px - top // cell_px])


@compile_step
def _add_squared_laplacian(
    green: Array, y: int, start: int, lag: int, row_mask: Array, total: Array
) -> None:
    above, center, below = green[y - lag, start:], green[y, start:], green[y + lag, start:]
    left, right = green[y, start - lag :], green[y, start + lag :]
    for x in range(len(total)):
        neighbor_sum = np.int32(above[x] + below[x] + left[x] + right[x])
        laplacian = neighbor_sum - np.int32(4 * center[x])
        total[x] += np.int32(laplacian * laplacian) * row_mask[x]


@compile_step
def _add_stain_counts(image: Array, y: int, start: int, columns: Array) -> None:
    bits, left_bits, upper_bits = image[y, start:], image[y, start - 1 :], image[y - 1, start:]
    for x in range(columns.shape[1]):
        columns[STAINED, x] += bits[x] & WALL != 0
        columns[EDGES, x] += ((bits[x] ^ left_bits[x]) | (bits[x] ^ upper_bits[x])) & WALL != 0
        columns[UNASSIGNED, x] += bits[x] & (STRONG_STAIN | BODY) == STRONG_STAIN
        columns[NONVASCULAR, x] += bits[x] & evidence.NONVASCULAR != 0


@compile_step
def _add_red_intensity(
    red: Array, green: Array, bits: Array, row_mask: Array, columns: Array
) -> None:
    for x in range(columns.shape[1]):
        unstained = row_mask[x] & (bits[x] & NEAR_STAIN == 0) & (red[x] < green[x] + _RED_EXCESS)
        columns[ANALYZED, x] += row_mask[x]
        columns[UNSTAINED, x] += unstained
        columns[UNSTAINED_RED, x] += unstained * red[x]
        columns[MAX_RED, x] = max(columns[MAX_RED, x], row_mask[x] * red[x])


@compile_step
def _flush_columns(columns: Array, left: int, cell_px: int, cells: Array) -> None:
    for x in range(columns.shape[1]):
        out = cells[(left + x) // cell_px - left // cell_px]
        for plane in range(MAX_RED):
            out[plane] += columns[plane, x]
        out[MAX_RED] = max(out[MAX_RED], columns[MAX_RED, x])
    columns[:] = 0


class CellAreas(NamedTuple):
    """Areas per cell. Tissue and stain areas are zero in excluded cells."""

    cell_um: int
    tissue_um2: Array
    stained_um2: Array
    unassigned_um2: Array
    nonvascular_um2: Array
    excluded_um2: dict[str, Array]
    """The excluded tissue area, under the keys "fold" and "blur"."""
    excluded: Mask
    blur_nm: Array
    """The blur of the focus patch in each cell, or 0."""


class CellMaps(NamedTuple):
    """The areas per cell before exclusion, and all artifacts except straight folds."""

    cell_um: int
    tissue_um2: Array
    stain_um2: Array
    """The planes of wall, unassigned stain and nonvascular stain."""
    evaluated: Array
    """The mask of the cells that may be excluded."""
    dark_folds: Array
    blur: Array
    blur_nm: Array

    def exclude_artifacts(self, fold_votes: list[tuple[Array, Array]]) -> CellAreas:
        """Return the areas outside all artifacts, given the votes of each search for folds."""
        folded = self.dark_folds | folds.build_fold_mask(fold_votes, self.evaluated)
        blurred = self.blur & ~folded
        tissue, included = self.tissue_um2, ~(folded | blurred)
        stained, unassigned, nonvascular = self.stain_um2 * included
        return CellAreas(
            self.cell_um,
            tissue * included,
            stained,
            unassigned,
            nonvascular,
            {"fold": tissue * folded, "blur": tissue * blurred},
            Mask(~included, self.cell_um),
            self.blur_nm,
        )


class CellStatistics:
    """The cell sums of a whole slide, accumulated tile by tile in any order."""

    def __init__(self, tissue_um2: Array, cell_um: int) -> None:
        self.tissue_um2, self.cell_um = tissue_um2, cell_um
        self._planes = np.zeros((_PLANES, *tissue_um2.shape), np.uint32)

    def add_sums(self, box: Box, sums: Array) -> None:
        overlap = box & Box.from_shape(self._planes.shape[1:])
        target = self._planes[:, *overlap.slices]
        source = np.moveaxis(sums[overlap.get_relative_slices(box)], -1, 0)
        target[:MAX_RED] += source[:MAX_RED].astype(np.uint32)
        np.maximum(target[MAX_RED], source[MAX_RED].astype(np.uint32), out=target[MAX_RED])

    def compute_maps(self, glass_red: float, *, exclude_artefacts: bool) -> CellMaps:
        evaluated = (self.tissue_um2 > 0) & exclude_artefacts
        counterstain = self._compute_counterstain(glass_red)
        min_density = stains.compute_density(self._compute_local_mean(MAX_RED), (glass_red,))
        fine, coarse, pixel_count = map(self._compute_local_mean, (FINE, COARSE, ANALYZED))
        return CellMaps(
            self.cell_um,
            self.tissue_um2,
            self._planes[[STAINED, UNASSIGNED, NONVASCULAR]].astype(np.float32),
            evaluated,
            artifacts.detect_dark_folds(counterstain, min_density, evaluated, self.cell_um),
            artifacts.detect_blur(fine, coarse, pixel_count, counterstain, evaluated),
            self._planes[BLUR_NM].astype(np.uint16),
        )

    def compute_wall_fractions(self) -> tuple[Array, Array]:
        """Return the fractions of each cell that are wall and wall edge, as two images."""
        walls, edges = self._planes[[STAINED, EDGES]].astype(np.float32) / self.cell_um**2
        return walls, edges

    def _compute_local_mean(self, plane: int) -> Array:
        """Return the mean of `plane` over the 3 x 3 neighborhood of each cell."""
        return cv2.blur(self._planes[plane].astype(np.float32), (3, 3))

    def _compute_counterstain(self, glass_red: float) -> Array:
        mean_red = self._compute_local_mean(UNSTAINED_RED) / np.maximum(
            self._compute_local_mean(UNSTAINED), 1e-3
        )
        return stains.compute_density(mean_red, (glass_red,)) * (
            self._compute_local_mean(UNSTAINED) > 0
        )

    def prepare_fold_searches(self, tissue: Array, glass_red: float) -> list[folds.FoldSearch]:
        unstained, red, stained = self._planes[[UNSTAINED, UNSTAINED_RED, STAINED]].astype(
            np.float32
        )
        density = stains.compute_density(red / np.maximum(unstained, 1), (glass_red,))
        return folds.prepare_searches(
            density, unstained / self.cell_um**2, stained / self.cell_um**2, tissue
        )
