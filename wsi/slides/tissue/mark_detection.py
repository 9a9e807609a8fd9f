"""Detection of ink and smudges on the coverslip, which lies far above the focal plane.

Tissue is in focus, or has both a stain's color and texture at the scale of nuclei, some of which
survives defocus. A mark is out of focus, and is either untextured (ink) or unstained (a smudge,
which can be mottled). The overview selects candidate areas; patches of the scan classify them.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.types import Array

PATCH_MPP = 1.0
COARSEST_SCAN_MPP = 4.0
"""Larger pixels do not resolve nuclei, so texture cannot distinguish tissue from a mark."""

# Optical densities are int16. The stray light offset limits the amplification of noise in dark
# pixels, which would otherwise be measured as detail.
_STEPS_PER_DENSITY, _STRAY_LIGHT = 10_000, 16
_DENSITY_TABLE = np.rint(-_STEPS_PER_DENSITY * np.log10((np.arange(256) + _STRAY_LIGHT) / 256))
_MIN_DENSITY = 0.005 * _STEPS_PER_DENSITY


class _Limit(NamedTuple):
    """An upper limit on a signal: a noise floor plus a fraction of the local optical density."""

    noise_density: float
    fraction: float

    def evaluate(self, density: Array) -> Array:
        """Return the limit at each value of `density`, in the same steps."""
        noise = self.noise_density * _STEPS_PER_DENSITY
        return density * np.float32(self.fraction) + np.float32(noise)


# The limits on the overview's detail are permissive, because they only select candidates.
_INK_OVERVIEW_DETAIL, _SMUDGE_OVERVIEW_DETAIL = _Limit(0.0015, 0.025), _Limit(0.0015, 0.3)
# Band-pass filters, as the standard deviations of two Gaussians: nuclei, and in-focus edges.
_TEXTURE_BAND_UM, _TEXTURE_LIMIT = (2, 6), _Limit(0.0005, 0.005)
_FOCUS_BAND_UM, _FOCUS_LIMIT, _FOCUS_PERCENTILE = (0.7, 2), _Limit(0.0014, 0.05), 80
_PATCH_UM, _PATCH_MARGIN_UM = 48, 24

# A dye absorbs in a band, whereas dirt scatters and has a nearly linear spectrum. The slope is the
# difference between red and blue density, and the curvature is the excess of green over their mean.
_STRONG_CURVATURE, _STRONG_SLOPE = _Limit(0.003, 0.15), _Limit(0.004, 0.5)
# Faint stains are within the quantization noise of one block, so they are measured over a region.
# A curvature that could be the rounding error of JPEG chroma counts only together with a slope.
_FAINT_CURVATURE, _FAINT_SLOPE, _CHROMA_ROUNDING_DENSITY = 0.025, 0.14, 0.0015
_SPECTRUM_BLOCK_UM, _SPECTRUM_REGION_UM = 16, 400
# Glare in the scanner spreads this fraction of the color of strong stains over a window.
_GLARE_FRACTION, _GLARE_WINDOW_UM = 0.1, 800

_MIN_RADIUS_UM, _MIN_FOREGROUND_UM2 = 24, 500
_BLOCK_UM, _MAX_PATCHES, _CONCURRENT_READS = 256, 512, 8

# The edge of a mark is detail in the overview, so this many cells along it are no candidates.
_EDGE_CELLS = 3.5
# The remainder of the edge is bounded in width, in distance, and in density relative to the mark.
_REMNANT_RADIUS_UM, _REMNANT_DISTANCE_UM, _MAX_EDGE_DENSITY_RATIO = 48, 120, 1.25


class _Candidate(NamedTuple):
    """The overview cells that one patch classifies, and the (y, x) center of that patch."""

    rows: Array
    columns: Array
    center_um: Array


class _Patch(NamedTuple):
    """The optical density of luminance at `PATCH_MPP`, and the slices that exclude its margin."""

    density: Array
    interior: tuple[slice, slice]
    magnification: float
    """The factor by which a scan coarser than `PATCH_MPP` was enlarged, or 1."""


def find_marks(rgb: Array, glass: Array, cell_um: float, foreground: Array, scan: Plane) -> Array:
    """Return the mask of overview cells that show ink or a smudge and no tissue through it.

    Parameters
    ----------
    rgb
        The overview, with one pixel per cell.
    glass
        The RGB color of bare glass.
    cell_um
        The side of a cell.
    foreground
        The cells that would otherwise count as tissue. No patch is read for a mark without any.
    scan
        The slide at `PATCH_MPP`.
    """
    density = _compute_gray_density(rgb, glass)
    detail = _compute_overview_detail(density)
    untextured = (detail < _INK_OVERVIEW_DETAIL.evaluate(density)) & (density > _MIN_DENSITY)
    unstained = _find_unstained_cells(rgb, glass, detail, cell_um)
    marks = np.zeros_like(foreground)
    for mask, has_detail in ((untextured, _has_texture), (unstained, _is_in_focus)):
        wide = morphology.open_mask(mask, max(_MIN_RADIUS_UM / cell_um, 1)) & ~marks
        candidates = list(_split_candidates(wide, foreground, cell_um))
        # Concurrent reads hide the request latency of remote slides.
        with ThreadPoolExecutor(_CONCURRENT_READS) as pool:
            patches = pool.map(lambda item: _read_patch(scan, item.center_um, glass), candidates)
            for candidate, patch in zip(candidates, patches, strict=True):
                marks[candidate.rows, candidate.columns] = not has_detail(patch)
    return _add_mark_edges(marks, density, foreground, cell_um) if marks.any() else marks


def _compute_density(channel: Array, glass_level: float) -> Array:
    """Return the int16 optical density of a uint8 `channel`, relative to `glass_level`."""
    table = _DENSITY_TABLE - _DENSITY_TABLE[round(glass_level)]
    return cv2.LUT(channel, table.astype(np.int16))


def _compute_gray_density(rgb: Array, glass: Array) -> Array:
    """Return the optical density of luminance, which JPEG stores without subsampling."""
    glass_level = cv2.cvtColor(np.rint(glass).astype(np.uint8)[None, None], cv2.COLOR_RGB2GRAY)
    return _compute_density(cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY), glass_level.item())


def _compute_overview_detail(density: Array) -> Array:
    """Return the local amplitude of the highest spatial frequencies of `density`."""
    detail = density
    # The first high-pass removes gradients; the second removes the curvature of blurred edges.
    for _ in range(2):
        detail = detail - cv2.blur(detail, (3, 3))
    return cv2.blur(abs(detail), (3, 3))


def _find_unstained_cells(rgb: Array, glass: Array, detail: Array, cell_um: float) -> Array:
    """Return the cells that are darker than glass, low in `detail`, and have no stain's color."""
    height, width = detail.shape
    block = max(round(_SPECTRUM_BLOCK_UM / cell_um), 1)
    size = max(width // block, 1), max(height // block, 1)

    def average_blocks(image: Array) -> Array:
        return cv2.blur(cv2.resize(image, size, interpolation=cv2.INTER_AREA), (3, 3))

    def compute_window(side_um: float) -> tuple[int, int]:
        side = round(side_um / (block * cell_um)) | 1
        return side, side

    densities = map(_compute_density, cv2.split(rgb), glass.tolist(), strict=True)
    red, green, blue = map(average_blocks, densities)
    curvature, slope = green - (red + blue) // 2, abs(red - blue)
    strong = abs(curvature) > _STRONG_CURVATURE.evaluate(green)
    glare = cv2.blur(curvature * strong, compute_window(_GLARE_WINDOW_UM))
    curvature = cv2.addWeighted(curvature, 1, glare, -_GLARE_FRACTION, 0)
    faint = ~strong & (green > _MIN_DENSITY) & (slope < _STRONG_SLOPE.evaluate(green))
    faint &= average_blocks(detail) < _SMUDGE_OVERVIEW_DETAIL.evaluate(green)

    # Only faint blocks contribute, so that adjacent tissue does not color a smudge.
    window = compute_window(_SPECTRUM_REGION_UM)
    green, curvature, slope, count = (
        cv2.boxFilter(image * faint, cv2.CV_32F, window)
        for image in (green, curvature, slope, np.uint8(1))
    )
    curvature -= _FAINT_CURVATURE * green
    stained = (curvature > 0) & (slope > _FAINT_SLOPE * green)
    stained |= curvature > _CHROMA_ROUNDING_DENSITY * _STEPS_PER_DENSITY * count
    return cv2.resize((faint & ~stained).view(np.uint8), (width, height)).view(np.bool_)


def _split_candidates(mask: Array, foreground: Array, cell_um: float) -> Iterator[_Candidate]:
    """Split the connected components of `mask` along a square lattice.

    The pitch grows to limit the count to `_MAX_PATCHES`. The smallest beyond it are skipped.
    """
    if not (mask & foreground).any():
        return
    label_count, label_image = cv2.connectedComponents(mask.view(np.uint8))
    rows, columns = np.nonzero(mask)
    labels, is_foreground = label_image[rows, columns], foreground[rows, columns]
    depth = cv2.distanceTransform(np.pad(mask, 1).view(np.uint8), cv2.DIST_L2, 3)
    depth = depth[rows + 1, columns + 1]
    # A pen stroke fills about a third of the blocks that it crosses.
    block = int(max(_BLOCK_UM / cell_um, np.sqrt(3 * is_foreground.sum() / _MAX_PATCHES), 1))
    keys = (rows // block * mask.shape[1] + columns // block) * label_count + labels
    order = np.argsort(keys, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    min_cells = _MIN_FOREGROUND_UM2 / cell_um**2
    groups = [indices for indices in groups if is_foreground[indices].sum() >= min_cells]
    for indices in sorted(groups, key=len, reverse=True)[:_MAX_PATCHES]:
        innermost = indices[depth[indices].argmax()]
        center = np.array([rows[innermost], columns[innermost]]) + 0.5
        yield _Candidate(rows[indices], columns[indices], center * cell_um)


def _read_patch(scan: Plane, center_um: Array, glass: Array) -> _Patch:
    """Read the patch at `center_um` (y, x), with a margin for filtering."""
    y, x = (center_um / PATCH_MPP).astype(int).tolist()
    box = Box(y, x, y, x).expand(round(_PATCH_UM / 2 / PATCH_MPP)) & scan.box
    frame = box.expand(round(_PATCH_MARGIN_UM / PATCH_MPP)) & scan.box
    density = _compute_gray_density(scan.read(frame), glass)
    return _Patch(density, box.get_relative_slices(frame), max(1 / min(scan.scale), 1))


def _has_texture(patch: _Patch) -> bool:
    """Return whether `patch` has detail at the scale of nuclei."""
    amplitude = _compute_band_amplitude(patch.density, _TEXTURE_BAND_UM)[patch.interior]
    # The median ignores a dust particle or the edge of a mark.
    limit = _TEXTURE_LIMIT.evaluate(np.median(patch.density[patch.interior]))
    return bool(np.median(amplitude) > limit)


def _is_in_focus(patch: _Patch) -> bool:
    """Return whether `patch` has detail at the finest scale that the scan resolves."""
    band_um = np.multiply(_FOCUS_BAND_UM, patch.magnification)
    amplitude = _compute_band_amplitude(patch.density, band_um)[patch.interior]
    limit = _FOCUS_LIMIT.evaluate(np.median(patch.density[patch.interior]))
    return bool(np.percentile(amplitude, _FOCUS_PERCENTILE) > limit)


def _compute_band_amplitude(density: Array, band_um: tuple[float, float] | Array) -> Array:
    """Return the absolute band-pass response of a patch at `PATCH_MPP`."""
    fine_um, coarse_um = band_um
    detail = morphology.apply_gaussian_filter(density, fine_um / PATCH_MPP)
    for _ in range(2):
        detail = detail - morphology.apply_gaussian_filter(detail, coarse_um / PATCH_MPP)
    return abs(detail)


def _add_mark_edges(marks: Array, density: Array, foreground: Array, cell_um: float) -> Array:
    """Extend `marks` over their edges. Cells darker than the mark are tissue and are not added."""
    radius = _EDGE_CELLS + _REMNANT_DISTANCE_UM / cell_um
    window = np.ones((2 * int(radius) + 1,) * 2, np.uint8)
    mark_density = cv2.dilate(density * marks, window)
    max_density = mark_density * np.float32(_MAX_EDGE_DENSITY_RATIO)
    may_be_edge = (mark_density > 0) & (density < max_density)
    marks = marks | (morphology.dilate_mask(marks, _EDGE_CELLS) & may_be_edge)
    remainder = morphology.close_mask(foreground & ~marks, _MIN_RADIUS_UM / cell_um) & ~marks
    return marks | (may_be_edge & ~morphology.open_mask(remainder, _REMNANT_RADIUS_UM / cell_um))
