"""Assignment of row and column indices to cores on a rotated, distorted and incomplete grid."""

from typing import NamedTuple

import numpy as np
import scipy

from wsi.types import Array

# The maximum distance, in pitches, between a core and the integer index that it fits.
_TOLERANCE = 0.36
# The local distortion is fitted to cores within about this many pitches, with a damped slope.
_LOCAL_PITCHES, _SLOPE_DAMPING = 2.0, 3.0

# Basis estimation. Diagonal neighbors, at 1.41 times the nearest distance, are excluded.
_NEIGHBOR_COUNT, _MAX_SIDE_DISTANCE_RATIO = 8, 1.25
_AXIS_TOLERANCE_RAD = 0.35
# An offset this many times longer than the lower quartile spans a missing core.
_MAX_STEP_RATIO = 1.3
_SINGLE_CORE_PITCH = 1.2

# Region growing. Lengths are in pitches.
_NEIGHBORHOOD_RADIUS, _MIN_BLOCK_NEIGHBORS = 1.5, 4
# Each iteration tests the cores adjacent to labeled ones, or the first line beyond a gap.
_ADJACENT_DISTANCE, _LINE_DEPTH = 1.6, 0.3
# The cost of an estimate is its rounding error plus a multiple of its distance. All estimates
# within the tolerance of the lowest cost are accepted together.
_GAP_COST, _COST_TOLERANCE = 0.25, 0.1
_BLOCK_GAP = 1.3


class Lattice(NamedTuple):
    """Core (x, y) `centers`, their integer (column, row) `indices`, and two `basis` row vectors."""

    centers: Array
    indices: Array
    basis: Array

    @property
    def pitch(self) -> float:
        return float(np.hypot(*self.basis.T).min())

    def locate_points(self, points: Array) -> Array:
        """Return the fractional (column, row) index of each of `points`, using local distortion."""
        inverse = np.linalg.inv(self.basis)
        return _interpolate_locally(self.centers @ inverse, self.indices, points @ inverse)

    def predict_centers(self, indices: Array) -> Array:
        """Return the expected (x, y) of the cores at the (column, row) `indices`."""
        lattice_points = self.centers @ np.linalg.inv(self.basis)
        return _interpolate_locally(self.indices, lattice_points, indices) @ self.basis


def _interpolate_locally(samples: Array, values: Array, queries: Array) -> Array:
    """Evaluate a locally weighted linear map from `samples` to `values` at `queries`.

    The map is regularized toward a translation where the samples are sparse.
    """
    offsets = samples - queries[:, None]
    squared_distances = (offsets**2).sum(-1)
    excess = squared_distances - squared_distances.min(1, keepdims=True)
    weights = 1 / (1 + excess / _LOCAL_PITCHES**2) ** 3
    design = np.concatenate([np.ones((*squared_distances.shape, 1)), offsets], -1)
    weighted = (design * weights[..., None]).swapaxes(1, 2)
    damping = np.diag([0, _SLOPE_DAMPING, _SLOPE_DAMPING])
    coefficients = np.linalg.solve(weighted @ design + damping, weighted @ (values - samples))
    return queries + coefficients[:, 0]


def estimate_basis(centers: Array, diameter: float) -> Array:
    """Return the rightward and downward lattice vectors, from the offsets between `centers`."""
    if len(centers) < 2:
        return np.eye(2) * _SINGLE_CORE_PITCH * diameter
    # Offsets are complex numbers, so that a multiplication rotates them.
    points = centers[:, 0] + 1j * centers[:, 1]
    _, neighbors = scipy.spatial.KDTree(centers).query(
        centers, min(_NEIGHBOR_COUNT + 1, len(centers))
    )
    offsets = points[neighbors[:, 1:]] - points[:, None]
    nearest = float(np.median(abs(offsets[:, 0])))
    row_direction = _estimate_row_direction(
        offsets[abs(offsets) < _MAX_SIDE_DISTANCE_RATIO * nearest]
    )
    basis = [
        _estimate_axis_step(axis, offsets) or nearest * axis
        for axis in (row_direction, 1j * row_direction)
    ]
    return np.array([[step.real, step.imag] for step in basis])


def _estimate_row_direction(offsets: Array) -> complex:
    """Return the unit direction of the rows. Quadrupled angles are equal for both axes."""
    mean = np.exp(4j * np.angle(offsets)).sum()
    return complex(np.exp(1j * np.angle(mean) / 4))


def _estimate_axis_step(axis: complex, offsets: Array) -> complex | None:
    """Return the median offset to the next core along `axis`. `offsets` has one row per core."""
    forward = np.where((offsets / axis).real < 0, -offsets, offsets)
    aligned = np.where(abs(np.angle(forward / axis)) < _AXIS_TOLERANCE_RAD, forward, np.inf)
    shortest = aligned[np.arange(len(aligned)), abs(aligned).argmin(1)]
    shortest = shortest[np.isfinite(shortest)]
    if not len(shortest):
        return None
    adjacent = shortest[abs(shortest) < _MAX_STEP_RATIO * np.percentile(abs(shortest), 25)]
    return complex(np.median(adjacent.real), np.median(adjacent.imag))


def grow_lattice(centers: Array, basis: Array) -> tuple[Lattice, bool]:
    """Assign indices to `centers` outward from the middle, in order of confidence.

    Return the lattice, and whether a gap made the index of some block ambiguous.
    """
    lattice_points = centers @ np.linalg.inv(basis)
    neighbor_counts = scipy.spatial.KDTree(lattice_points).query_ball_point(
        lattice_points, _NEIGHBORHOOD_RADIUS, return_length=True
    )
    indices, block_ids = np.zeros(lattice_points.shape), np.zeros(len(lattice_points), np.int64)
    is_labeled, is_pending = np.zeros(len(centers), np.bool_), np.ones(len(centers), np.bool_)
    # The distance from each core to the nearest labeled core.
    gap = np.full(len(lattice_points), np.inf)
    new_cores, is_ambiguous = np.array([_select_seed_core(lattice_points, neighbor_counts)]), False
    while True:
        is_labeled[new_cores], is_pending[new_cores] = True, False
        distances = np.linalg.norm(lattice_points[:, None] - lattice_points[new_cores], axis=-1)
        gap = np.minimum(gap, distances.min(1, initial=np.inf))
        if not is_pending.any():
            return Lattice(centers[is_labeled], indices[is_labeled], basis), is_ambiguous
        candidates = np.flatnonzero(
            is_pending & (gap < max(gap[is_pending].min() + _LINE_DEPTH, _ADJACENT_DISTANCE))
        )
        estimates = _estimate_indices(lattice_points, indices, is_labeled, block_ids, candidates)
        is_selected, fits = _select_estimates(estimates, gap[candidates])
        candidates, estimates = candidates[is_selected], estimates[is_selected]
        if not fits and gap[candidates[0]] > _BLOCK_GAP:
            # A block that is offset by a fraction of a pitch starts a separate lattice.
            block_ids[candidates] = block_ids.max() + 1
            if neighbor_counts[candidates[0]] > _MIN_BLOCK_NEIGHBORS:
                is_ambiguous |= _is_offset_sideways(estimates[0], indices[is_labeled])
        new_cores = _assign_indices(candidates, np.rint(estimates), indices, is_labeled, is_pending)
        for core in new_cores[block_ids[new_cores] == 0]:
            block_ids[core] = block_ids[is_labeled][
                np.hypot(*(lattice_points[is_labeled] - lattice_points[core]).T).argmin()
            ]


def _select_seed_core(lattice_points: Array, neighbor_counts: Array) -> int:
    """Return the most central core among those with the most neighbors."""
    center_distances = np.hypot(*(lattice_points - np.median(lattice_points, 0)).T)
    return int(np.lexsort((center_distances, -np.minimum(neighbor_counts, _NEIGHBOR_COUNT)))[0])


def _select_estimates(estimates: Array, gap: Array) -> tuple[Array, bool]:
    """Return the mask of estimates to accept, and whether they fit the lattice.

    If none fits, the estimate with the lowest cost is selected.
    """
    error = abs(estimates - np.rint(estimates)).max(1)
    cost = error + _GAP_COST * gap
    is_accepted = (error < _TOLERANCE) & (cost < cost.min() + _COST_TOLERANCE)
    return (is_accepted, True) if is_accepted.any() else (cost == cost.min(), False)


def _estimate_indices(
    lattice_points: Array, indices: Array, is_labeled: Array, block_ids: Array, queries: Array
) -> Array:
    """Estimate the fractional indices of the cores `queries`, each from its nearest block."""
    nearest_blocks = block_ids[is_labeled][
        scipy.spatial.KDTree(lattice_points[is_labeled]).query(lattice_points[queries])[1]
    ]
    estimates = np.empty((len(queries), 2))
    for block_id in np.unique(nearest_blocks):
        members = is_labeled & (block_ids == block_id)
        estimates[nearest_blocks == block_id] = _interpolate_locally(
            lattice_points[members],
            indices[members],
            lattice_points[queries[nearest_blocks == block_id]],
        )
    return estimates


def _is_offset_sideways(estimates: Array, indices: Array) -> bool:
    """Return whether a new block is offset parallel to the side that it shares with the grid."""
    is_alongside = (estimates > indices.min(0) - 0.5) & (estimates < indices.max(0) + 0.5)
    return bool((is_alongside & (abs(estimates - np.rint(estimates)) > _TOLERANCE)).any())


def _assign_indices(
    cores: Array, requested_indices: Array, indices: Array, is_labeled: Array, is_pending: Array
) -> Array:
    """Assign `requested_indices` to `cores`, and return the cores that received theirs.

    A core whose index is occupied is a fragment and is discarded.
    """
    occupied, assigned = set(map(tuple, indices[is_labeled].tolist())), []
    for core, index in zip(cores, map(tuple, requested_indices.tolist()), strict=True):
        is_pending[core] = False
        if index not in occupied:
            occupied.add(index)
            indices[core] = index
            assigned.append(core)
    return np.array(assigned, np.intp)
