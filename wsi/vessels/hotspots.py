"""Weidner's hot spots and the Chalkley-style count. Lengths are in µm."""

from dataclasses import dataclass

import cv2
import numpy as np
import shapely

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel
from wsi.slides.tissue.mask import Mask
from wsi.types import Array
from wsi.vessels import packing

# Tissue components separated by less than this form one fragment.
_MAX_GAP_UM = 64
# Maximum ratio of a field's radius to the smallest nearby radius, and the relative radius step.
_RADIUS_TOLERANCE, _RADIUS_STEP = 1.05, 0.04
# The lattice of centers has about this many points per radius, up to _MAX_CELLS in total.
_CENTERS_PER_RADIUS, _MAX_CELLS = 14, 1_000_000
# Number of points of the Chalkley graticule, and number of rotations evaluated.
_POINT_COUNT, _ROTATION_COUNT = 25, 72


@dataclass(frozen=True)
class Field:
    x: float
    y: float
    radius: float
    tissue_mm2: float
    count: int

    @property
    def density(self) -> float:
        return self.count / self.tissue_mm2


class HotspotSearch:
    """Candidate fields that contain `field_mm2` of tissue, independent of vessel positions.

    `tissue_um2` is the tissue area of each square cell. A field is confined to one fragment; where
    that is narrow, its radius increases by a factor of up to `growth`.
    """

    def __init__(self, tissue_um2: Array, cell_um: float, field_mm2: float, growth: float) -> None:
        self._cell_um, self._field_mm2 = cell_um, field_mm2
        self._fragments: list[_Fragment] = []
        self._labels = np.zeros((1, 1), np.int32)
        if tissue_um2.sum(dtype=np.float64) < field_mm2 * 1e6:
            return
        dilated = morphology.dilate_mask(tissue_um2 > 0, max(_MAX_GAP_UM / 2 / cell_um, 1))
        _, self._labels, stats, _ = cv2.connectedComponentsWithStats(dilated.view(np.uint8))
        areas = np.bincount(self._labels.ravel(), tissue_um2.ravel())
        for label in np.flatnonzero(areas >= field_mm2 * 1e6):
            left, top, width, height = stats[label, :4].tolist()
            box = Box(top, left, top + height, left + width)
            fragment_tissue = tissue_um2[box.slices] * (self._labels[box.slices] == label)
            self._fragments.append(
                _Fragment(int(label), fragment_tissue, box, cell_um, field_mm2 * 1e6, growth)
            )

    def find_densest_fields(
        self, points: Array, count: int, weights: Array | None = None
    ) -> list[Field]:
        """Return up to `count` non-overlapping fields with the maximum total weight, densest first.

        `points` holds the (x, y) of each vessel, and `weights` its contribution to the count.
        """
        if not self._fragments:
            return []
        weights = np.ones(len(points)) if weights is None else weights
        point_labels = Mask(self._labels, self._cell_um).sample_points(*points.T)
        totals = np.concatenate(
            [
                fragment.sum_weights(
                    points[point_labels == fragment.label], weights[point_labels == fragment.label]
                )
                for fragment in self._fragments
            ]
        )
        circles = np.concatenate([fragment.circles for fragment in self._fragments])
        selected_rows = packing.select_circles(circles, totals, count)
        return [
            Field(x, y, radius, self._field_mm2, round(weight))
            for x, y, radius, _, weight in np.c_[
                circles[selected_rows], totals[selected_rows]
            ].tolist()
        ]


class _Fragment:
    """One tissue fragment, with the candidate `circles` centered on a lattice."""

    def __init__(
        self, label: int, tissue: Array, box: Box, cell_um: float, field_um2: float, growth: float
    ) -> None:
        min_radius_um = np.sqrt(field_um2 / np.pi)
        min_factor = np.ceil(np.sqrt(tissue.size / _MAX_CELLS))
        factor = int(max(min_radius_um / _CENTERS_PER_RADIUS / cell_um, min_factor, 1))
        self.label, self._step = label, cell_um * factor
        self._origin = np.array([box.left, box.top]) * cell_um + self._step / 2
        self._radius = _compute_radii(
            sum_blocks(tissue, factor) / field_um2, min_radius_um / self._step, growth
        )
        rows, columns = np.nonzero(self._radius)
        x, y, radius = self._step * np.array([columns, rows, self._radius[rows, columns]])
        self.circles = np.column_stack(
            [x + self._origin[0], y + self._origin[1], radius, np.full(len(x), label)]
        )

    def sum_weights(self, points: Array, weights: Array) -> Array:
        """Return the total weight of the `points` in each circle."""
        cell_coordinates = np.ascontiguousarray(points - self._origin) / self._step
        return _sum_weights_in_radius(cell_coordinates, weights, self._radius)[
            self._radius > 0
        ].round(6)


def _compute_radii(tissue: Array, min_radius: float, growth: float) -> Array:
    """Return the radius, in cells, at which a circle on each cell has one unit of tissue, or 0.

    A field may extend past the tissue edge only as far as the local tissue width requires.
    """
    unfilled = 2 * growth * min_radius
    radius, max_allowed = np.full((2, *tissue.shape), unfilled)
    neighborhood = np.ones((2 * int(1.5 * min_radius) + 1,) * 2, np.uint8)
    inner, previous_area = 0.0, np.zeros(tissue.shape)
    for outer in min_radius * np.geomspace(
        0.98, 1.01 * growth, int(np.log(growth) / _RADIUS_STEP) + 2
    ):
        if inner > max_allowed[tissue > 0].max():
            break
        offsets = np.arange(-int(outer) - 1, int(outer) + 2)
        disc = np.clip(outer + 0.5 - np.hypot(offsets[:, None], offsets), 0, 1)
        area = cv2.filter2D(tissue, -1, disc, borderType=cv2.BORDER_CONSTANT)
        filled = (radius == unfilled) & (tissue > 0) & (area >= 1)
        fraction = (1 - previous_area[filled]) / (area - previous_area)[filled]
        radius[filled] = inner + (outer - inner) * fraction
        inner = outer
        previous_area = area
        max_allowed = _RADIUS_TOLERANCE * cv2.erode(radius, neighborhood)
    return np.where((radius < unfilled) & (radius <= max_allowed), radius.round(6), 0)


@compile_kernel("f8[:, ::1](f8[:, ::1], f8[::1], f8[:, ::1])")
def _sum_weights_in_radius(points: Array, weights: Array, radius: Array) -> Array:
    """Return the total weight of the (x, y) `points` within each cell's `radius`, in cell units."""
    counts, squared, max_radius = np.zeros(radius.shape), radius**2, radius.max()
    dx_squared = np.empty(int(2 * max_radius) + 3)
    for i in range(len(points)):
        x, y, weight = points[i, 0], points[i, 1], weights[i]
        left = max(int(x - max_radius), 0)
        for k in range(len(dx_squared)):
            dx_squared[k] = (left + k - x) ** 2
        for row in range(max(int(y - max_radius), 0), min(int(y + max_radius) + 1, len(counts))):
            line, limit = counts[row, left : max(int(x + max_radius) + 1, 0)], squared[row, left:]
            dy_squared = (row - y) ** 2
            for k in range(len(line)):
                line[k] += weight if dx_squared[k] + dy_squared <= limit[k] else 0.0
    return counts


def sum_blocks(cells: Array, factor: int) -> Array:
    """Return the sum of each block of `factor` x `factor` cells."""
    # Strided additions are several times faster than `np.add.reduceat`.
    for _ in range(2):
        sums = cells[::factor].astype(np.float64, order="K")
        for offset in range(1, factor):
            addends = cells[offset::factor]
            sums[: len(addends)] += addends
        cells = sums.T
    return np.ascontiguousarray(cells)


def create_graticule(radius: float) -> Array:
    """Return 25 points on a golden-angle spiral at each rotation, as (rotation, point, xy)."""
    indices = np.arange(_POINT_COUNT)
    spiral = np.sqrt((indices + 0.5) / _POINT_COUNT) * np.exp(
        1j * indices * np.pi * (3 - np.sqrt(5))
    )
    rotated = (
        radius * spiral * np.exp(2j * np.pi * np.arange(_ROTATION_COUNT) / _ROTATION_COUNT)[:, None]
    )
    return np.stack([rotated.real, rotated.imag], -1)


def count_max_hits(points: Array, outlines: shapely.STRtree) -> int:
    """Return the maximum, over rotations, of the number of graticule `points` on `outlines`."""
    hit = np.zeros(_ROTATION_COUNT * _POINT_COUNT, np.bool_)
    hit[outlines.query(shapely.points(points.reshape(-1, 2)), predicate="intersects")[0]] = True
    return int(hit.reshape(_ROTATION_COUNT, _POINT_COUNT).sum(1).max())
