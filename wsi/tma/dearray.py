"""De-arraying: conversion of an overview image to a labeled grid of cores."""

from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
import scipy

from wsi.imaging import stains
from wsi.tma import cores, lattice, recognition
from wsi.tma.layout import format_core_name
from wsi.types import Array

OVERVIEW_PX = 1024
# Minimum disk coverage of an intact core, a confident core and a fragment, whose minimum increases
# with its grid offset. Then the minimum detail, relative to the typical core.
_INTACT_COVERAGE, _CONFIDENT_COVERAGE = 0.8, 0.42
_FRAGMENT_COVERAGE, _FRAGMENT_SLOPE = 0.1, 1.0
_CONFIDENT_DETAIL, _FRAGMENT_DETAIL = 0.45, 0.1
_MAX_CORES, _MAX_POSITIONS = 2000, 6000
# A separate group is a marker if it has few cores and at most this fraction of the cores per line
# of the densest group.
_MAX_MARKER_GROUP, _MARKER_LINE_FRACTION = 6, 0.4
# An outer line is debris if it has under this fraction of the median core count, and no core has
# this coverage.
_DEBRIS_LINE_FRACTION, _DEBRIS_COVERAGE, _MAX_DEBRIS_LINES = 0.25, 0.7, 3
# The ratio of the reported diameter to the fitted diameter or the pitch.
_DIAMETER_MARGIN = 1.05
# The maximum distance, in pitches, of an aligned core from its expected position.
_ALIGNMENT_TOLERANCE = 0.15
# The search radius for a fragment, and its minimum distance from another core, in pitches.
_SEARCH_RADIUS, _FRAGMENT_SPACING = 0.4, 0.6
# A core's index is unambiguous if every empty position is this many times as far.
_AMBIGUITY_RATIO = 1.75


@dataclass(frozen=True)
class TmaGrid:
    """A grid whose `cores` has one row per position: row, col, x, y, diameter_px, missing.

    Rows and columns start at 1. `detached` cores may have indices outside the main grid.
    `alternative` names an empty position that is about as near to the core as its assigned one.
    """

    cores: pd.DataFrame
    is_ambiguous: bool
    """Whether the row or column index of some block is ambiguous."""


def find_grid(rgb: Array, diameters_px: tuple[float, float] | None = None) -> TmaGrid | None:
    """Fit a grid to the confident cores of `rgb`, then search its empty positions for fragments.

    Return None if there is no grid. With `diameters_px`, the slide must also consist mostly of
    round cores in that diameter range.
    """
    if (fits := cores.compute_core_fits(rgb, diameters_px or (0, np.inf))) is None:
        return None
    centers = fits.find_candidates()
    coverage = fits.sample_coverage(centers)
    is_covered = coverage >= _CONFIDENT_COVERAGE
    if not 0 < is_covered.sum() <= _MAX_CORES:
        return None
    plausible_centers = centers[coverage >= _CONFIDENT_COVERAGE / 2]
    if diameters_px and not recognition.is_microarray(fits, plausible_centers):
        return None
    centers, coverage = centers[is_covered], coverage[is_covered]
    detail = fits.sample_detail(centers)
    typical_detail = float(np.median(detail / coverage))
    confident_centers = centers[
        (coverage >= _INTACT_COVERAGE) | (detail >= _CONFIDENT_DETAIL * typical_detail * coverage)
    ]
    basis = lattice.estimate_basis(confident_centers, 2 * fits.radius)
    grid, is_ambiguous = lattice.grow_lattice(confident_centers, basis)
    if np.prod(np.ptp(grid.indices, axis=0) + 1) > _MAX_POSITIONS:
        return None
    detections = _build_table(
        grid.centers,
        grid.indices,
        fits.sample_coverage(grid.centers),
        _find_detached_cores(grid.indices),
    )
    detections = _search_grid_positions(_remove_debris(detections), basis, fits, typical_detail)
    detections["colour"] = list(_measure_colors(rgb, _get_centers(detections), fits.radius))
    diameter = _DIAMETER_MARGIN * min(2 * fits.radius, grid.pitch)
    table = _number_positions(detections, basis, diameter)
    table["alternative"] = _find_alternative_positions(table, basis)
    return TmaGrid(table, is_ambiguous)


def label_points(centers: Array, diameter: float) -> pd.DataFrame:
    """Return the grid table for cores with the known (x, y) `centers` and `diameter`."""
    basis = lattice.estimate_basis(centers, diameter)
    grid, _ = lattice.grow_lattice(centers, basis)
    detections = _build_table(
        grid.centers, grid.indices, np.ones(len(grid.indices)), _find_detached_cores(grid.indices)
    )
    return _number_positions(detections, basis, diameter)


def _remove_debris(detections: pd.DataFrame) -> pd.DataFrame:
    """Remove debris from `detections`: an outer line needs several cores or an intact one."""
    intact_indices = _get_indices(
        detections[detections["detached"] & (detections["coverage"] > _INTACT_COVERAGE)]
    )
    is_near_intact = (abs(_get_indices(detections)[:, None] - intact_indices).max(-1) <= 1).any(1)
    detections = detections[~detections["detached"] | is_near_intact]
    for axis in ("row", "col") * _MAX_DEBRIS_LINES:
        main = detections[~detections["detached"]]
        lines = main.groupby(axis)["coverage"].agg(["size", "max"])
        sparse = lines["size"] < _DEBRIS_LINE_FRACTION * lines["size"].median()
        debris_lines = lines.index[sparse & (lines["max"] < _DEBRIS_COVERAGE)]
        at_edge = debris_lines.intersection(lines.index[[0, -1]])
        detections = detections.drop(main.index[main[axis].isin(at_edge)])
    return detections


def _search_grid_positions(
    detections: pd.DataFrame, basis: Array, fits: cores.CoreFits, typical_detail: float
) -> pd.DataFrame:
    """Search for a core at each grid position that is empty or has a misaligned core."""
    grid = _build_lattice(detections, basis)
    aligned = detections[detections["detached"] | _is_aligned(detections, grid)]
    empty = _add_empty_positions(detections, basis).merge(aligned[["row", "col"]], how="left_anti")
    indices = _get_indices(empty)
    best = [
        fits.find_best_center(center, _SEARCH_RADIUS * grid.pitch)
        for center in grid.predict_centers(indices)
    ]
    centers = np.reshape(best, (-1, 2))
    is_on_image = np.isfinite(centers).all(1)
    centers, indices = centers[is_on_image], indices[is_on_image]
    coverage, detail = fits.sample_coverage(centers), fits.sample_detail(centers)
    spacing = max(cores.MIN_SPACING * fits.radius, _FRAGMENT_SPACING * grid.pitch)
    is_separate = scipy.spatial.KDTree(_get_centers(aligned)).query(centers)[0] > spacing
    grid_offsets = abs(grid.locate_points(centers) - indices).max(1)
    is_fragment = (
        is_separate
        & (coverage >= _FRAGMENT_COVERAGE + _FRAGMENT_SLOPE * grid_offsets)
        & (detail >= _FRAGMENT_DETAIL * typical_detail)
    )
    fragments = _build_table(centers, indices, coverage)[is_fragment]
    misaligned = detections.drop(aligned.index)
    # The search is biased toward the grid position, so an intact core keeps its detected center.
    intact = misaligned[misaligned["coverage"] >= _INTACT_COVERAGE]
    candidates = pd.concat([intact, fragments, misaligned]).drop_duplicates(["row", "col"])
    return pd.concat([aligned, _remove_duplicates(candidates, spacing)], ignore_index=True)


def _is_aligned(detections: pd.DataFrame, grid: lattice.Lattice) -> Array:
    """Return whether each of `detections` is near its expected position on `grid`."""
    expected = grid.predict_centers(_get_indices(detections))
    return np.hypot(*(expected - _get_centers(detections)).T) < _ALIGNMENT_TOLERANCE * grid.pitch


def _remove_duplicates(detections: pd.DataFrame, spacing: float) -> pd.DataFrame:
    """Among `detections` nearer than `spacing`, retain the one with the highest coverage."""
    detections = detections.sort_values("coverage", ascending=False, kind="stable")
    centers = _get_centers(detections)
    is_near = scipy.spatial.distance.cdist(centers, centers) < spacing
    selected: list[int] = []
    for i in range(len(detections)):
        if not is_near[i, selected].any():
            selected.append(i)
    return detections.iloc[selected]


def _find_alternative_positions(table: pd.DataFrame, basis: Array) -> pd.Series:
    """Return the name of an equally plausible empty position for each core, or None."""
    present = table[~table["missing"] & ~table["detached"]]
    is_aligned = _is_aligned(present, _build_lattice(present, basis))
    empty, misaligned = table[table["missing"]], present[~is_aligned]
    alternatives = pd.Series([None] * len(table), table.index, object)
    if is_aligned.any() and len(empty) and len(misaligned):
        located = _build_lattice(present[is_aligned], basis).locate_points(_get_centers(misaligned))
        assigned_distances = np.hypot(*(located - _get_indices(misaligned)).T)
        empty_distances, nearest = scipy.spatial.KDTree(_get_indices(empty)).query(located)
        names = np.array(
            [format_core_name(*index) for index in empty[["row", "col"]].to_numpy().tolist()]
        )
        is_ambiguous = empty_distances < _AMBIGUITY_RATIO * assigned_distances
        alternatives[misaligned.index[is_ambiguous]] = names[nearest[is_ambiguous]]
    return alternatives


def _build_lattice(detections: pd.DataFrame, basis: Array) -> lattice.Lattice:
    main = detections[~detections["detached"]]
    return lattice.Lattice(_get_centers(main), _get_indices(main), basis)


def _get_centers(table: pd.DataFrame) -> Array:
    return table[["x", "y"]].to_numpy()


def _get_indices(table: pd.DataFrame) -> Array:
    return table[["col", "row"]].to_numpy()


def _build_table(
    centers: Array, indices: Array, coverage: Array, detached: Array | bool = False
) -> pd.DataFrame:
    col, row = indices.astype(np.int64).T
    return pd.DataFrame(
        {
            "row": row,
            "col": col,
            "x": centers[:, 0],
            "y": centers[:, 1],
            "coverage": coverage,
            "detached": detached,
        }
    )


def _find_detached_cores(indices: Array) -> Array:
    """Return which `indices` form small groups beyond an empty line, such as orientation cores."""
    detached = np.zeros(len(indices), np.bool_)
    for axis_indices in indices.T:
        lines, first_of_line = np.unique(axis_indices, return_index=True)
        group = np.searchsorted(lines[1:][np.diff(lines) > 1], axis_indices, "right")
        sizes = np.bincount(group)
        per_line = sizes / np.bincount(group[first_of_line])
        full_lines = per_line > _MARKER_LINE_FRACTION * per_line.max()
        main = np.flatnonzero((sizes > _MAX_MARKER_GROUP) | full_lines)
        detached |= (group < main[0]) | (group > main[-1])
    return detached & ~detached.all()


def _add_empty_positions(detections: pd.DataFrame, basis: Array) -> pd.DataFrame:
    """Add a `missing` row, at its expected center, for each grid position without a core."""
    grid = _build_lattice(detections, basis)
    low, high = grid.indices.min(0), grid.indices.max(0)
    indices = np.indices(high - low + 1).reshape(2, -1).T + low
    empty = _build_table(grid.predict_centers(indices), indices, np.zeros(len(indices)))
    table = pd.concat([detections.assign(missing=False), empty.assign(missing=True)])
    table = table.drop_duplicates(["row", "col"])
    return table.sort_values(["detached", "row", "col"], ignore_index=True)


def _number_positions(detections: pd.DataFrame, basis: Array, diameter: float) -> pd.DataFrame:
    """Return the table of all grid positions, with rows and columns numbered from 1."""
    table = _add_empty_positions(detections, basis)
    table[["col", "row"]] += 1 - _build_lattice(detections, basis).indices.min(0)
    return table.assign(diameter_px=diameter)


def _measure_colors(rgb: Array, centers: Array, radius: float) -> Array:
    """Return the mean RGB optical density around each of `centers`."""
    blurred = cv2.blur(rgb, (max(round(radius), 1),) * 2)
    return stains.compute_density(cores.sample_image(blurred, centers))
