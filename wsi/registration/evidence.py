"""Measures of how well two aligned sections agree."""

import numpy as np

from wsi.imaging import morphology
from wsi.registration import matching
from wsi.registration.descriptors import compute_descriptors, get_pixel_positions
from wsi.registration.section import MASK_MARGIN_PX, TISSUE, Section, compute_scale
from wsi.registration.transform import Transform
from wsi.types import Array

# The rim of the tissue is replaced, and descriptors near the replaced pixels are ignored.
_RIM_PX, _GUARD_PX, _FILL_SIGMA_PX = 2, 2, 3
# Shifts in this range of lengths sample the correlation of unrelated positions.
_MIN_NULL_SHIFT_PX, _MAX_NULL_SHIFT_PX = 6, 8
# The area over which the products of unrelated descriptors are correlated, at least.
_CORRELATION_AREA_PX = 8
_BLOCK_PX = 16


def compute_structure_score(
    fixed: Section, moving: Section, transform: Transform, cell_px: int
) -> float:
    """Return the correlation of the sections' interiors, in standard deviations above chance.

    The outlines do not contribute. `cell_px` must be finer than any resolution that `transform`
    was fitted at, because a fit also correlates unrelated sections.
    """
    first, second = (
        _describe_interior(samples, section.pixel_size * cell_px / compute_scale(matrix))
        for samples, section, matrix in zip(
            matching.sample_pair(fixed, moving, transform, cell_px),
            (fixed, moving),
            (transform.grid_to_fixed, transform.grid_to_moving),
            strict=True,
        )
    )
    correlations = matching.correlate_cells(first, second, _BLOCK_PX, _MAX_NULL_SHIFT_PX)
    shifts = get_pixel_positions(correlations.shape[2:], 1) - _MAX_NULL_SHIFT_PX
    null = correlations[..., np.linalg.norm(shifts, axis=2) >= _MIN_NULL_SHIFT_PX]
    excess = correlations[..., _MAX_NULL_SHIFT_PX, _MAX_NULL_SHIFT_PX] - null.mean(2)
    # On narrow tissue the shifted interiors barely overlap, so their variance is too low.
    min_variance = np.square(first * second).sum() * _CORRELATION_AREA_PX / _BLOCK_PX**4
    return float(excess.sum() / np.sqrt(max(null.var(2).sum(), min_variance, 1e-9)))


def _describe_interior(samples: Array, zoom: float) -> Array:
    """Return the descriptors of `samples` after extending its interior over the glass.

    `zoom` is the number of its pixels per pixel of the section.
    """
    is_tissue = samples[..., TISSUE] * samples[..., -1] > 0.7
    # An erosion would be slow with the large radius of a small image.
    distances = morphology.compute_distance_transform(is_tissue)
    interior = distances > round(_RIM_PX + MASK_MARGIN_PX * zoom)
    weighted_means = morphology.apply_gaussian_filter(samples * interior[..., None], _FILL_SIGMA_PX)
    filling = weighted_means / (weighted_means[..., -1:] + 1e-9)
    descriptors = compute_descriptors(np.where(interior[..., None], samples, filling))
    descriptors *= morphology.erode_mask(interior, _GUARD_PX)
    return np.pad(descriptors, [(0, 0), *((0, -side % _BLOCK_PX) for side in interior.shape)])


def compute_similarity(
    fixed: Section, moving: Section, transform: Transform, cell_px: int
) -> float:
    """Return the total correlation of the sections, including their outlines."""
    first, second = map(
        compute_descriptors, matching.sample_pair(fixed, moving, transform, cell_px)
    )
    return float((first * second).sum())


def compute_tissue_overlap(fixed: Section, moving: Section, transform: Transform) -> float:
    """Return the fraction of one section's tissue that maps to tissue, for the better section.

    A missing fragment lowers the fraction of one section, and a misplaced one that of both.
    Tissue that maps outside the other image is not counted.
    """
    fractions = []
    for source, target, mapping in ((moving, fixed, transform), (fixed, moving, transform.inverse)):
        positions = mapping.transform_points(source.tissue_points).astype(np.float32)
        # One row would exceed the size limit of `cv2.remap`.
        positions = np.resize(positions, (len(positions) // 100 + 1, 100, 2))
        samples = target.sample_channels(np.eye(3), positions, target.pixel_size)
        fractions.append(
            (samples[..., TISSUE] * samples[..., -1]).sum() / (samples[..., -1].sum() + 1)
        )
    return float(max(fractions))
