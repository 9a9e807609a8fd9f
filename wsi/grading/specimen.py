"""Specimen-level statistics of window probabilities, and needle biopsy detection."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from scipy import ndimage

from wsi.grading.parameters import PATTERNS, ScoreParameters
from wsi.imaging import morphology
from wsi.types import Array

_SMOOTHING_KERNEL = np.outer([1, 2, 1], [1, 2, 1])[..., None]
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True)
class Specimen:
    probabilities: Array
    """Shape (window, pattern)."""
    areas_mm2: Array
    """The tissue area that each window represents."""
    grid_indices: tuple[Array, Array]

    @classmethod
    def from_windows(
        cls, probabilities: Array, areas_mm2: Array, rows: Array, columns: Array
    ) -> Self:
        """Smooth `probabilities` over adjacent windows, so that one outlier adds no pattern."""
        grid_indices = rows - rows.min(), columns - columns.min()
        grid = np.zeros((grid_indices[0].max() + 1, grid_indices[1].max() + 1, len(PATTERNS)))
        grid[grid_indices] = probabilities * areas_mm2[:, None]
        sums = ndimage.correlate(grid, _SMOOTHING_KERNEL, mode="constant")[grid_indices]
        return cls(sums / sums.sum(1, keepdims=True), areas_mm2, grid_indices)

    @property
    def cancer_probabilities(self) -> Array:
        """The cancer probability of each window."""
        return 1 - self.probabilities[:, 0]

    @property
    def peak_probability(self) -> float:
        """The maximum cancer probability of a window."""
        return float(self.cancer_probabilities.max())

    def compute_field_probability(self, side: int) -> float:
        """Return the highest probability of cancer in a square field of `side` windows.

        If a focus is equally likely anywhere in a field, the field's odds are the mean odds of its
        windows. Unlike their maximum, that does not grow with the number of benign windows.
        """
        odds = self.cancer_probabilities / np.maximum(self.probabilities[:, 0], _MIN_PROBABILITY)
        grid = np.zeros((*(axis.max() + 1 for axis in self.grid_indices), 2))
        grid[self.grid_indices] = np.c_[odds * self.areas_mm2, self.areas_mm2]
        sums = ndimage.correlate(grid, np.ones((side, side, 1)), mode="constant")[self.grid_indices]
        return float((sums[:, 0] / sums.sum(1)).max())

    def compute_extent_probability(self, parameters: ScoreParameters) -> float:
        """Return the highest probability threshold at which the minimum tumor extent is met."""
        levels = np.unique(self.cancer_probabilities)[::-1]
        return float(
            levels[
                bisect_left(
                    levels, True, key=lambda level: self._meets_tumor_extent(level, parameters)
                )
            ]
        )

    def _meets_tumor_extent(self, level: float, parameters: ScoreParameters) -> bool:
        """Return whether windows at or above `level` meet the minimum fraction or focus area.

        The area is per connected focus, because scattered windows accumulate on a large slide.
        """
        is_tumor = self.cancer_probabilities >= level
        if self.areas_mm2[is_tumor].sum() >= parameters.min_tumour_share * self.areas_mm2.sum():
            return True
        grid = np.zeros([axis.max() + 1 for axis in self.grid_indices], np.bool_)
        grid[self.grid_indices] = is_tumor
        focus_labels = ndimage.label(grid, np.ones((3, 3)))[0][self.grid_indices]
        return bool(
            np.bincount(focus_labels[is_tumor], self.areas_mm2[is_tumor]).max()
            >= parameters.min_tumour_mm2
        )

    def assign_patterns(self, is_tumor: Array, odds: float) -> Array:
        """Return each window's index into `PATTERNS`; 0 (benign) outside `is_tumor`.

        A window gets the dominant pattern unless another is `odds` times as probable in it.
        """
        if not is_tumor.any():
            return np.zeros(len(is_tumor), np.intp)
        pattern_areas = self.sum_pattern_areas(
            np.where(is_tumor, 1 + self.probabilities[:, 1:].argmax(1), 0)
        )[1:]
        weighted = self.probabilities[:, 1:] * np.where(
            np.arange(3) == pattern_areas.argmax(), odds, 1
        )
        return np.where(is_tumor, 1 + weighted.argmax(1), 0)

    def sum_pattern_areas(self, patterns: Array) -> Array:
        return np.bincount(patterns, self.areas_mm2, len(PATTERNS))

    def compute_median_odds(self, is_tumor: Array) -> float:
        """Return the area-weighted median ratio of the top two pattern probabilities."""
        *_, second, first = np.sort(self.probabilities[is_tumor, 1:]).T
        odds = first / np.maximum(second, _MIN_PROBABILITY)
        return float(
            np.quantile(odds, 0.5, weights=self.areas_mm2[is_tumor], method="inverted_cdf")
        )


# Needles of 14 to 18 gauge cut cores of 0.5 to 1.6 mm, which often break.
_MAX_WIDTH_UM, _MIN_LENGTH_UM, _MIN_ASPECT_RATIO = 1700, 2000, 3.5
# Closing fills lumina and tears up to twice this wide.
_CLOSING_RADIUS_UM = 150
_CELL_UM = 40


def is_needle_biopsy(tissue: Array, cell_um: float) -> bool:
    """Return whether most of the mask `tissue` is in long, thin connected components."""
    step = max(round(_CELL_UM / cell_um), 1)
    cell_um *= step
    radius = _CLOSING_RADIUS_UM / cell_um
    closed_mask = morphology.close_mask(np.pad(tissue[::step, ::step], int(radius) + 2), radius)
    component_labels = cv2.connectedComponents(closed_mask.view(np.uint8))[1][closed_mask]
    depth_um = (
        cv2.distanceTransform(closed_mask.view(np.uint8), cv2.DIST_L2, 5)[closed_mask] - 0.5
    ) * cell_um
    cell_counts = np.bincount(component_labels)[1:]
    # The mean distance to the edge of a strip is a quarter of its width.
    width = 4 * np.bincount(component_labels, depth_um)[1:] / cell_counts
    length = cell_counts * cell_um**2 / width
    is_thin = width <= np.minimum(_MAX_WIDTH_UM, length / _MIN_ASPECT_RATIO)
    return bool(cell_counts[is_thin & (length >= _MIN_LENGTH_UM)].sum() > cell_counts.sum() / 2)
