"""Detection of folds as straight bands with about twice the counterstain of both flanks.

Single cells are noisy on a pale section, so the stain is averaged along each candidate band. Only
ratios are compared, so the result is independent of stain intensity.
"""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.jit import compile_kernel
from wsi.types import Array

# Lengths are in cells of about 16 µm. A band must be detected in each of its segments.
_SEGMENTS, _SEGMENT_CELLS = 3, 9
_WIDTHS = (3, 5, 7, 9, 11, 13, 15)
_FLANK_CELLS, _GAP_CELLS = 4, 1
_DIRECTIONS = 24
_SEED_STRIDE, _SEED_BATCH_SIZE = 2, 1000

# Minimum ratio of a band's density to its darker flank's, in every segment and along every line.
_MIN_RATIO = 1.5
# A detected band is extended with a lower threshold, _ADVANCE_CELLS at a time.
_MIN_CONTINUING_RATIO, _ADVANCE_CELLS, _MAX_ADVANCES = 1.3, 5, 5
_MIN_VOTE_FRACTION = 0.25
# These reject a strand of tissue between empty spaces: it is no denser than the slide's median, or
# far denser than three layers of its flank.
_MIN_RATIO_TO_MEDIAN, _MAX_RATIO = 1.3, 4.0
# Lines with a lower density ratio to their surroundings are skipped.
_MIN_LINE_RATIO = 1.2
# The optical density of one gray level, below which ratios are noise.
_NOISE_OD = 0.002
_MIN_TISSUE_FRACTION, _MIN_UNSTAINED_FRACTION = 0.7, 0.2

# Indices of the summed planes. _STAIN is the density weighted by _UNSTAINED.
_STAIN, _UNSTAINED, _TISSUE, _WALLS = range(4)
_LENGTH = _SEGMENTS * _SEGMENT_CELLS
_HALF_WIDTH = _WIDTHS[-1] // 2 + _GAP_CELLS + _FLANK_CELLS
_PADDING = _LENGTH + _HALF_WIDTH
# An upper bound of the distance from a seed to any cell of its extended band.
_REACH_CELLS = _LENGTH // 2 + _MAX_ADVANCES * (_ADVANCE_CELLS + 1) + _HALF_WIDTH
_CELLS_PER_SEARCH = 300_000


class FoldSearch(NamedTuple):
    """The search for folds through the seeds of some rows. Searches are independent."""

    top: int
    """The row of the padded grid at which `cells` starts."""
    cells: Array
    """The (row, column, plane) values of all cells that a band through a seed can reach."""
    seeds: Array
    """Flat indices into `cells`."""
    surround_density: Array
    min_density: float


def count_searches(shape: tuple[int, ...]) -> int:
    """Return the number of searches on a grid of `shape`."""
    return max(min(math.prod(shape) // _CELLS_PER_SEARCH, shape[0] // _PADDING), 1)


def prepare_searches(
    density: Array, unstained: Array, walls: Array, tissue: Array
) -> list[FoldSearch]:
    """Divide the search for straight folds into `count_searches` ranges of rows.

    Parameters
    ----------
    density
        The optical density of the counterstain in each cell.
    unstained
        The fraction of each cell, free of other stains, on which `density` was measured.
    walls
        The fraction of each cell that is vessel wall.
    tissue
        The mask of cells to evaluate.
    """
    unstained = unstained * tissue
    median_density = float(np.median(density[unstained > 0])) if unstained.any() else 0
    min_density = max(_MIN_RATIO_TO_MEDIAN * median_density, _NOISE_OD)
    planes = [
        np.pad(plane.astype(np.float32, copy=False), _PADDING)
        for plane in (density * unstained, unstained, tissue, walls)
    ]
    seeds, surround_density = _find_seeds(planes, min_density)
    cells, width = cv2.merge(planes), planes[0].shape[1]
    edges = np.linspace(0, len(cells), count_searches(tissue.shape) + 1).astype(int).tolist()
    searches = []
    for start, stop in pairwise(edges):
        top = max(start - _REACH_CELLS, 0)
        in_range = slice(*np.searchsorted(seeds, [start * width, stop * width]))
        searches.append(
            FoldSearch(
                top,
                cells[top : stop + _REACH_CELLS],
                seeds[in_range] - top * width,
                surround_density[in_range],
                min_density,
            )
        )
    return searches


def collect_votes(search: FoldSearch) -> tuple[Array, Array]:
    """Return the flat indices, on the padded grid, of the cells on bands, and their vote counts."""
    _, cells, seeds, surround_density, min_density = search
    # Arrays from another worker are read-only, which the kernel's signature does not accept.
    cells, seeds = (np.require(array, requirements=["C", "W"]) for array in (cells, seeds))
    pixels = cells.reshape(-1, cells.shape[2])
    flat, votes = pixels.T, np.zeros(len(pixels), np.float32)
    for angle in np.arange(_DIRECTIONS if len(seeds) else 0) * np.pi / _DIRECTIONS:
        offsets = _compute_offsets(angle, cells.shape[1])
        center_line = offsets[_HALF_WIDTH].reshape(1, -1)
        stain, unstained_sum = _sum_at_offsets(pixels, seeds, center_line)[:_TISSUE, 0]
        lines = seeds[
            stain > np.maximum(_MIN_LINE_RATIO * surround_density, min_density) * unstained_sum
        ]
        for start in range(0, len(lines), _SEED_BATCH_SIZE):
            seed_batch = lines[start : start + _SEED_BATCH_SIZE]
            sums = _sum_at_offsets(pixels, seed_batch, offsets.reshape(-1, _SEGMENT_CELLS))
            widths = _select_widths(
                sums.reshape(len(flat), -1, _SEGMENTS, len(seed_batch)), min_density
            )
            for width in np.unique(widths[widths > 0]).tolist():
                centers = seed_batch[widths == width]
                np.add.at(votes, centers[:, None, None] + offsets[_get_strip_slices(width)[0]], 1)
                for directed_offsets in (offsets, offsets[:, ::-1]):
                    np.add.at(votes, _extend_bands(flat, centers, directed_offsets, width), 1)
    indices = np.flatnonzero(votes)
    return indices + search.top * cells.shape[1], votes[indices]


def build_fold_mask(search_votes: Iterable[tuple[Array, Array]], tissue: Array) -> Array:
    """Return the cells of `tissue` on straight folds, from the votes of all searches."""
    votes = np.zeros(np.add(tissue.shape, 2 * _PADDING), np.float32)
    for indices, counts in search_votes:
        votes.reshape(-1)[indices] += counts
    return _threshold_votes(votes)[_PADDING:-_PADDING, _PADDING:-_PADDING] & tissue


@compile_kernel("f4[:, :, ::1](f4[:, ::1], i8[::1], i8[:, ::1])")
def _sum_at_offsets(cells: Array, centers: Array, offsets: Array) -> Array:
    """Sum `cells` at `centers` plus each row of `offsets`; the axes are (plane, row, center)."""
    sums = np.empty((4, len(offsets), len(centers)), np.float32)
    for row in range(len(offsets)):
        for i in range(len(centers)):
            stain = unstained = tissue = walls = np.float32(0)
            for k in range(offsets.shape[1]):
                index = np.uint64(centers[i] + offsets[row, k])
                stain = stain + cells[index, _STAIN]
                unstained = unstained + cells[index, _UNSTAINED]
                tissue, walls = tissue + cells[index, _TISSUE], walls + cells[index, _WALLS]
            sums[_STAIN, row, i], sums[_UNSTAINED, row, i] = stain, unstained
            sums[_TISSUE, row, i], sums[_WALLS, row, i] = tissue, walls
    return sums


def _threshold_votes(votes: Array) -> Array:
    """Return the cells with enough `votes` relative to the local maximum.

    Many rectangles match one fold; the corners of misaligned ones receive few votes.
    """
    local_max = cv2.dilate(votes, morphology.make_disk(_FLANK_CELLS))
    return morphology.open_mask(
        morphology.close_mask(votes > _MIN_VOTE_FRACTION * local_max, 1.5), 1
    )


def _find_seeds(planes: list[Array], min_density: float) -> tuple[Array, Array]:
    """Return the flat indices of candidate band cells, and the mean density around each."""
    local_density, surround_density = (
        _compute_densities(np.stack([cv2.blur(plane, (side, side)) for plane in planes[:_TISSUE]]))
        for side in (_WIDTHS[0], 2 * _HALF_WIDTH + 1)
    )
    is_seed = np.zeros(local_density.shape, np.bool_)
    is_seed[::_SEED_STRIDE, ::_SEED_STRIDE] = True
    is_seed &= (planes[_TISSUE] > 0) & (
        local_density > np.maximum(_MIN_LINE_RATIO * surround_density, min_density)
    )
    return np.flatnonzero(is_seed), surround_density[is_seed]


def _compute_offsets(angle: float, row_length: int) -> Array:
    """Return flat offsets (across, along) from the center of a rectangle rotated by `angle`."""
    across, along = np.ogrid[-_HALF_WIDTH : _HALF_WIDTH + 1, -(_LENGTH // 2) : _LENGTH // 2 + 1]
    rows = np.rint(along * np.sin(angle) + across * np.cos(angle))
    columns = np.rint(along * np.cos(angle) - across * np.sin(angle))
    return (rows * row_length + columns).astype(np.intp)


def _get_strip_slices(width: int) -> tuple[slice, slice, slice]:
    """Return the slices of a band of `width` and of its two flanks, across the rectangle."""
    first, end = _HALF_WIDTH - width // 2, _HALF_WIDTH + width // 2 + 1
    left = slice(first - _GAP_CELLS - _FLANK_CELLS, first - _GAP_CELLS)
    return slice(first, end), left, slice(end + _GAP_CELLS, end + _GAP_CELLS + _FLANK_CELLS)


def _select_widths(sums: Array, min_density: float) -> Array:
    """Return the width with the highest fold ratio for each line, or 0 if it is not a fold.

    `sums` has the axes (plane, across, segment, line).
    """
    best_ratio, widths = np.zeros(sums.shape[-1]), np.zeros(sums.shape[-1], np.intp)
    lines = _compute_densities(sums[:_TISSUE].sum(2))
    for width in _WIDTHS:
        strip_slices = _get_strip_slices(width)
        band, left, right = (lines[strip].min(0) for strip in strip_slices)
        # A flank is at least as dense as its palest line, which excludes most lines cheaply.
        candidates = np.flatnonzero(band > 0.99 * _MIN_RATIO * np.maximum(left, right))
        if len(candidates):
            candidate_sums = sums.take(candidates, -1)
            strips = np.stack([candidate_sums[:, strip].mean(1) for strip in strip_slices], 1)
            ratio = _compute_fold_ratio(strips / _SEGMENT_CELLS, band[candidates], min_density)
            better = ratio > best_ratio[candidates]
            best_ratio[candidates[better]], widths[candidates[better]] = ratio[better], width
    return widths


def _compute_fold_ratio(strips: Array, min_line_density: Array, min_density: float) -> Array:
    """Return the ratio of each band's density to its darker flank's, or 0 if it is not a fold.

    `strips` holds means, with the axes (plane; band, left or right flank; segment; line).
    """
    band, *flanks = _compute_densities(strips.mean(2))
    min_flank, max_flank = np.minimum(*flanks), np.maximum(*flanks)
    segments, walls = _compute_densities(strips), strips[_WALLS].mean(1)
    measurable = (strips[_TISSUE] > _MIN_TISSUE_FRACTION) & (
        strips[_UNSTAINED] > _MIN_UNSTAINED_FRACTION
    )
    is_fold = (
        measurable.all((0, 1))
        & (min_line_density > _MIN_RATIO * max_flank)
        & (segments[0] > _MIN_RATIO * segments[1:].max(0)).all(0)
        & (band > min_density)
        & (band < _MAX_RATIO * min_flank)
        # Epithelium and tumor cords are also dense bands, but have fewer vessels than their flanks.
        & (walls[0] > walls[1:].max(0))
    )
    return np.where(is_fold, band / max_flank, 0)


def _extend_bands(flat: Array, centers: Array, offsets: Array, width: int) -> Array:
    """Return the cells beyond one end of detected bands that remain denser than their flanks."""
    extensions = []
    for _ in range(_MAX_ADVANCES):
        centers = centers + offsets[_HALF_WIDTH, _LENGTH // 2 + _ADVANCE_CELLS]
        band, left, right = (
            centers[:, None, None] + offsets[strip, -_SEGMENT_CELLS:]
            for strip in _get_strip_slices(width)
        )
        inside = np.ascontiguousarray(flat[:, band]).mean((2, 3))
        flanks = np.ascontiguousarray(flat[:, np.hstack([left, right])]).mean((2, 3))
        continues = _compute_densities(inside) > _MIN_CONTINUING_RATIO * _compute_densities(flanks)
        continues &= np.minimum(inside[_UNSTAINED], flanks[_UNSTAINED]) > 0
        centers = centers[continues]
        extensions.append(band[continues].ravel())
    return np.concatenate(extensions)


def _compute_densities(sums: Array) -> Array:
    return np.maximum(sums[_STAIN] / np.maximum(sums[_UNSTAINED], 1e-6), _NOISE_OD)
