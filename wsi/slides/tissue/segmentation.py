"""Classification of the cells of a slide's overview grid as tissue or background."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.slides.plane import Plane
from wsi.slides.tissue.isolated_cells import find_isolated_nuclei
from wsi.slides.tissue.mark_detection import find_marks
from wsi.slides.tissue.parameters import DEFAULT_SPECK_MM2, TissueParameters
from wsi.types import Array

# Optical densities are stored as uint8 to limit the memory for a whole slide.
_STEPS_PER_DENSITY = 200

# Multiples of the parameter `tissue_density`.
_MIN_DENSITY = 0.8
_STAINED_DENSITY, _STAINED_CHROMA = 5, 2
_MAX_FAT_DENSITY = 10
_TINTED_CHROMA = 0.5
# Low density beside a dark object is glare or JPEG ringing. Within this radius, the maximum density
# is at most 16 times that of textured tissue, and 3 times that of smooth tissue.
_GLARE_RADIUS_UM = 60
_TEXTURED_GLARE_RATIO, _SMOOTH_GLARE_RATIO = 16, 3
_NOISE_SPECK_CELLS, _NOISE_SPECK_MM2 = 3, 4e-5
# On a small image, a speck is also smaller than the image area divided by this number.
_SPECKS_PER_IMAGE = 500

# Fat: membranes thinner than twice this radius cover a fraction of a window near solid tissue.
_MEMBRANE_RADIUS_UM, _MIN_MEMBRANE_FRACTION, _FAT_WINDOW_RADIUS_UM = 12, 0.04, 80
_SOLID_RADIUS_UM, _SOLID_WINDOW_MULTIPLE = 24, 4
_ADIPOCYTE_RADIUS_UM = 64

# Lines thinner than twice this radius are retained only where a third of their cells is tinted.
# A cell is tinted if its chroma exceeds a sixth of its density.
_LINE_RADIUS_UM, _TINT_WINDOW_RADIUS_UM = 44, 24
_CELLS_PER_TINTED_CELL, _DENSITY_PER_CHROMA = 3, 6
_BORDER_HOLE_DIVISOR = 8
_MIN_FRINGE_DENSITY_RATIO = 0.4

# Ink marks are at least twice this radius wide. Their gaps are closed and their blurred rim added.
_INK_RADIUS_UM, _INK_GAP_RADIUS_UM, _INK_RIM_UM = 20, 48, 12
# Up to this area, a separate nucleated object is cytoplasm even in the color of a pen, as in a
# Papanicolaou smear.
_MAX_CYTOPLASM_UM2 = 30_000


class _Overview(NamedTuple):
    """Maps of optical density relative to the glass, in steps of 1 / `_STEPS_PER_DENSITY`."""

    cell_um: float
    channels: Array
    min_density: Array
    """The minimum over the channels."""
    max_density: Array
    """The maximum over the channels."""
    chroma: Array
    """The smoothed difference between `max_density` and `min_density`."""
    roughness: Array
    """The range of `max_density` among neighboring cells."""

    @classmethod
    def from_rgb(cls, rgb: Array, glass: Array, cell_um: float) -> _Overview:
        table = stains.compute_density(np.arange(256)[:, None, None], glass) * _STEPS_PER_DENSITY
        channels = cv2.LUT(rgb, np.clip(np.rint(table), 0, 255).astype(np.uint8))
        minimum, maximum = compute_channel_extremes(channels)
        roughness = _blur_map(cv2.morphologyEx(maximum, cv2.MORPH_GRADIENT, _make_square(3)))
        return cls(cell_um, channels, minimum, maximum, _blur_map(maximum - minimum), roughness)


def segment_tissue(
    rgb: Array, glass: Array, cell_um: float, scan: Plane | None, parameters: TissueParameters
) -> tuple[Array, int]:
    """Return the tissue mask of the overview `rgb`, and the number of cells excluded as marks.

    `rgb` has one pixel per cell. `scan` is the slide at `PATCH_MPP`, of which a few patches are
    read, or None if the slide is too coarse to resolve nuclei.
    """
    overview = _Overview.from_rgb(rgb, glass, cell_um)
    threshold, cell_mm2 = parameters.tissue_density * _STEPS_PER_DENSITY, (cell_um / 1000) ** 2
    foreground = _find_foreground(overview, threshold)
    ink = _find_ink(overview)
    mask = foreground & ~ink
    # Unlike `ink`, marks may be filled again: a small, smooth area in tissue is a secretion.
    marks = np.zeros_like(mask) if scan is None else find_marks(rgb, glass, cell_um, mask, scan)
    # Noise is removed first, because closing would connect it to the tissue.
    noise_area = min(_NOISE_SPECK_CELLS, _NOISE_SPECK_MM2 / cell_mm2)
    mask = morphology.remove_small_objects(mask & ~marks, noise_area)
    fat = _find_fat(mask, overview.max_density < _MAX_FAT_DENSITY * threshold, cell_um)
    mask = _close_gaps(mask, parameters.tissue_gap_um / 2 / cell_um) | fat
    mask = _remove_gray_lines(mask, overview, threshold)
    mask = _fill_holes(mask, min(parameters.tissue_hole_mm2 / cell_mm2, float(mask.sum()))) & ~ink
    mask = _remove_fringe(mask, overview.max_density)
    speck_area = min(parameters.tissue_speck_mm2 / cell_mm2, mask.size / _SPECKS_PER_IMAGE)
    tissue = morphology.remove_small_objects(mask, speck_area)
    # A raised limit is a request to exclude small fragments, including nucleated ones.
    if scan is not None and parameters.tissue_speck_mm2 <= DEFAULT_SPECK_MM2:
        tissue |= _find_isolated_cells(overview, tissue, mask & ~tissue, foreground, ink, marks)
    return tissue, int(np.count_nonzero((marks | ink) & foreground & ~tissue))


def compute_channel_extremes(image: Array) -> tuple[Array, Array]:
    """Return the per-pixel minimum and maximum over the three channels of `image`."""
    first, second, third = cv2.split(image)
    return cv2.min(cv2.min(first, second), third), cv2.max(cv2.max(first, second), third)


def _blur_map(image: Array) -> Array:
    return cv2.blur(image, (3, 3))


def _make_square(side: int) -> Array:
    return np.ones((side, side), np.uint8)


def _compute_window_side(radius_um: float, cell_um: float) -> int:
    """Return the odd side, in cells, of a square that extends `radius_um` from its center."""
    return 2 * round(radius_um / cell_um) + 1


def _compute_local_coverage(mask: Array, side: int) -> Array:
    """Return the coverage by `mask`, from 0 to 255, of the square window around each cell."""
    return cv2.blur(mask.view(np.uint8) * np.uint8(255), (side, side))


def _find_foreground(overview: _Overview, threshold: float) -> Array:
    """Return the cells that are darker than glass, and either textured or clearly stained."""
    density = overview.max_density
    window = _make_square(_compute_window_side(_GLARE_RADIUS_UM, overview.cell_um))
    local_max = cv2.dilate(_blur_map(density), window)
    stained = density > _STAINED_DENSITY * threshold
    stained |= overview.chroma > _STAINED_CHROMA * threshold
    stained &= density > local_max // _SMOOTH_GLARE_RATIO
    visible = (density > _MIN_DENSITY * threshold) & (density > local_max // _TEXTURED_GLARE_RATIO)
    return visible & ((overview.roughness > threshold) | stained)


def _find_isolated_cells(
    overview: _Overview, tissue: Array, specks: Array, foreground: Array, ink: Array, marks: Array
) -> Array:
    """Return the nucleated objects outside `tissue`.

    `specks` are the objects that were excluded only for their size.
    """
    cell_um = overview.cell_um
    if ink.any():
        small = ~morphology.remove_small_objects(foreground, _MAX_CYTOPLASM_UM2 / cell_um**2)
        specks = specks | (foreground & ink & small)
        foreground = foreground & (small | ~ink)
    # Peaks adjacent to the tissue belong to its boundary.
    candidates = foreground & ~morphology.dilate_mask(tissue, 1.5)
    if not candidates.any():
        return candidates
    nuclei = find_isolated_nuclei(overview.channels, _STEPS_PER_DENSITY, cell_um, candidates, marks)
    if not nuclei.any():
        return nuclei
    objects = specks | (morphology.dilate_mask(nuclei, 1.5) & foreground)
    count, labels = cv2.connectedComponents(objects.view(np.uint8))
    is_nucleated = np.zeros(count, np.bool_)
    is_nucleated[labels[nuclei]] = True
    return is_nucleated.take(labels)


def _close_gaps(mask: Array, radius: float) -> Array:
    """Apply a morphological closing that does not extend `mask` to a nearby image border."""
    margin = int(radius) + 1
    closed = morphology.close_mask(np.pad(mask, margin, mode="edge"), radius)
    return np.ascontiguousarray(closed[margin:-margin, margin:-margin])


def _find_fat(mask: Array, pale: Array, cell_um: float) -> Array:
    """Return adipose tissue: a mesh of `pale` membranes, often torn, with wide gaps."""
    membranes = mask & pale & ~morphology.open_mask(mask, max(_MEMBRANE_RADIUS_UM / cell_um, 1))
    side = _compute_window_side(_FAT_WINDOW_RADIUS_UM, cell_um)
    mesh = _compute_local_coverage(membranes, side) > 255 * _MIN_MEMBRANE_FRACTION
    if not mesh.any():
        return mesh
    # Dirt on the glass forms similar meshes, so solid tissue must be near.
    solid = morphology.open_mask(mask, max(_SOLID_RADIUS_UM / cell_um, 1))
    near_solid = cv2.dilate(solid.view(np.uint8), _make_square(_SOLID_WINDOW_MULTIPLE * side))
    return mesh & near_solid.view(np.bool_) & _close_gaps(mask, _ADIPOCYTE_RADIUS_UM / cell_um)


def _remove_gray_lines(mask: Array, overview: _Overview, threshold: float) -> Array:
    """Remove thin, gray structures from `mask`: coverslip edges, bubble rims and fibers."""
    tinted = overview.chroma > _TINTED_CHROMA * threshold
    tinted &= overview.chroma > _blur_map(overview.max_density) // _DENSITY_PER_CHROMA
    side = _compute_window_side(_TINT_WINDOW_RADIUS_UM, overview.cell_um)
    min_coverage = _compute_local_coverage(mask, side) // _CELLS_PER_TINTED_CELL
    colored = _compute_local_coverage(tinted & mask, side) > min_coverage
    wide = morphology.open_mask(mask, max(_LINE_RADIUS_UM / overview.cell_um, 1.5))
    return mask & (wide | colored)


def _fill_holes(mask: Array, max_area: float) -> Array:
    """Fill the holes of `mask` that have fewer than `max_area` cells."""
    _, holes, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    limits = np.full(len(stats), float(max_area))
    # A hole at the image border may be the surrounding glass, so its limit is lower.
    limits[np.r_[holes[0], holes[-1], holes[:, 0], holes[:, -1]]] /= _BORDER_HOLE_DIVISOR
    return mask | (stats[:, cv2.CC_STAT_AREA] < limits).take(holes)


def _find_ink(overview: _Overview) -> Array:
    """Return the wide areas that have the color of a marker pen."""
    cell_um = overview.cell_um
    ink = morphology.open_mask(_match_ink_colors(overview), max(_INK_RADIUS_UM / cell_um, 1))
    ink = morphology.close_mask(ink, _INK_GAP_RADIUS_UM / cell_um) if ink.any() else ink
    return morphology.dilate_mask(ink, max(_INK_RIM_UM / cell_um, 1.5))


def _match_ink_colors(overview: _Overview) -> Array:
    """Return the cells that match a pen's minimum density and channel ratios."""
    red, green, blue = cv2.split(overview.channels)
    minimum, maximum = overview.min_density, overview.max_density
    turquoise_pen = (red > 40) & (green < red - red // 3)
    blue_pen = (red > 70) & (green < red - red // 7) & (blue < red // 2)
    green_pen = (red > 30) & (blue > 20) & (green < cv2.min(red, blue) - blue // 5)
    red_pen = (green > 80) & (red < green // 6) & (blue > green - green // 5)
    black_pen = (minimum > 70) & (maximum - minimum < maximum // 9)
    # Hematoxylin can have the hue of a blue pen, but is less uniform.
    uniform = overview.roughness < maximum // 10
    return turquoise_pen | (blue_pen & uniform) | green_pen | red_pen | black_pen


def _remove_fringe(mask: Array, density: Array) -> Array:
    """Remove boundary cells that are mostly glass: much paler than the adjacent interior."""
    interior = morphology.erode_mask(mask, 1)
    coverage, mean = _compute_local_coverage(interior, 5), cv2.blur(density * interior, (5, 5))
    min_density = cv2.divide(mean, coverage, scale=255 * _MIN_FRINGE_DENSITY_RATIO)
    return interior | (mask & (density >= min_density))
