"""Tissue detection: includes pale immunostains and fat, excludes glass, ink and coverslip edges."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np

from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.slides.tissue.mark_detection import COARSEST_SCAN_MPP, PATCH_MPP
from wsi.slides.tissue.mask import Mask
from wsi.slides.tissue.parameters import TissueParameters
from wsi.slides.tissue.segmentation import compute_channel_extremes, segment_tissue
from wsi.types import Array

_FINEST_CELL_UM = 4.0
# The maximum cell count of a mask at the finest cell size, and at any coarser size.
_MAX_FINEST_CELLS, _MAX_CELLS = 1e6, 1e7
_MARGIN_UM = 12.0

# Limits for bare glass, in 8-bit levels: brightness, chroma, and range within a window.
_MIN_GLASS_LEVEL, _MAX_GLASS_CHROMA, _MAX_GLASS_RANGE = 170, 20, 5
_GLASS_WINDOW_UM = 80
_MIN_GLASS_FRACTION = 0.02
_GLASS_SAMPLE_VALUES = 7e5
_PURE_WHITE = 254
# Without bare glass, the glass level is the greater of this level and this percentile.
_DEFAULT_GLASS_LEVEL, _BRIGHT_PERCENTILE = 245.0, 99.5

# In fluorescence, most pixels are below the dark level and almost none above the light level.
_DARK_LEVEL, _MIN_DARK_FRACTION = 60, 0.5
_LIGHT_LEVEL, _MAX_LIGHT_FRACTION = 100, 0.01
_MIN_CHROMA_LEVELS = 2


class Scan(Protocol):
    """The slide interface that tissue detection requires."""

    @property
    def height(self) -> int: ...

    @property
    def width(self) -> int: ...

    def require_pixel_size(self) -> tuple[float, float]: ...

    def plane(self, mpp: float) -> Plane: ...


@dataclass(frozen=True)
class Tissue:
    """The tissue mask, the RGB color of the glass, and the slide's extent in µm (y, x)."""

    mask: Mask
    glass: Array
    extent_um: tuple[float, float]
    rejection_reason: str | None
    """The reason why the slide is not a color brightfield image, or None if it is one."""
    excluded_mm2: float
    """The area excluded as ink, smudges, or tissue far out of focus."""

    @cached_property
    def dilated_mask(self) -> Mask:
        """The mask dilated to include nuclei and vessel walls that cross the tissue boundary."""
        return self.mask.dilate(_MARGIN_UM)

    def compute_cell_areas_um2(self, box: Box | None = None) -> Array:
        """Return the tissue area of each cell in `box`. Cells are cropped at the slide's border."""
        rows, columns = (box or Box.from_shape(self.mask.cells.shape)).slices
        heights, widths = (
            np.diff(np.arange(count) * self.mask.cell_um, append=extent).astype(np.float32)
            for count, extent in zip(self.mask.cells.shape, self.extent_um, strict=True)
        )
        areas = self.mask.cells[rows, columns] * heights[rows, None]
        areas *= widths[columns]
        return areas

    @property
    def area_mm2(self) -> float:
        return float(self.compute_cell_areas_um2().sum(dtype=np.float64)) / 1e6


def find_tissue(slide: Scan, parameters: TissueParameters | None = None) -> Tissue:
    """Return the tissue of `slide`, on a grid of 4 µm, or a coarser one for a large slide."""
    y, x = slide.require_pixel_size()
    extent = slide.height * y, slide.width * x
    cell_um = _select_cell_size_um(extent[0] * extent[1])
    rgb = replace(slide.plane(cell_um), oversampled=True).read()
    glass = estimate_glass_color(rgb, cell_um)
    parameters = parameters or TissueParameters.parse({})
    scan = slide.plane(PATCH_MPP) if max(y, x) <= COARSEST_SCAN_MPP else None
    cells, mark_cell_count = segment_tissue(rgb, glass, cell_um, scan, parameters)
    smooth_mm2 = mark_cell_count * (cell_um / 1000) ** 2
    return Tissue(
        Mask(cells, cell_um), glass, extent, _get_rejection_reason(rgb, cells), smooth_mm2
    )


def _select_cell_size_um(slide_um2: float) -> float:
    """Return the smallest cell size for which `slide_um2` is within the cell count limit."""
    cell_um, max_cells = _FINEST_CELL_UM, _MAX_FINEST_CELLS
    while slide_um2 / cell_um**2 > max_cells:
        cell_um, max_cells = 2 * cell_um, _MAX_CELLS
    return cell_um


def estimate_glass_color(rgb: Array, cell_um: float) -> Array:
    """Return the RGB color of the glass in the overview `rgb`, whose pixels measure `cell_um`.

    This is the median of the wide, uniform, bright and nearly neutral areas. If there are none, it
    is a neutral level at least as bright as the brightest pixels.
    """
    stride = max(int(np.sqrt(rgb.size / _GLASS_SAMPLE_VALUES)), 1)
    # `take` copies whole pixels, whereas a slice copies byte by byte.
    rgb = rgb[::stride].take(np.arange(0, rgb.shape[1], stride), 1)
    min_channel, max_channel = compute_channel_extremes(rgb)
    window = np.ones((max(round(_GLASS_WINDOW_UM / cell_um / stride), 3),) * 2, np.uint8)
    local_range = cv2.morphologyEx(cv2.blur(min_channel, (3, 3)), cv2.MORPH_GRADIENT, window)
    is_glass = local_range <= _MAX_GLASS_RANGE
    is_glass &= (min_channel > _MIN_GLASS_LEVEL) & (max_channel - min_channel < _MAX_GLASS_CHROMA)
    # Pure white is often the scanner's padding, adjacent to real glass that is darker.
    for candidates in (is_glass & (min_channel < _PURE_WHITE), is_glass):
        if candidates.mean() > _MIN_GLASS_FRACTION:
            return _compute_median_color(rgb, candidates)
    bright_level = float(np.percentile(min_channel, _BRIGHT_PERCENTILE))
    return np.full(3, max(_DEFAULT_GLASS_LEVEL, bright_level), np.float32)


def _compute_median_color(rgb: Array, mask: Array) -> Array:
    """Return the median color of `rgb` in `mask`. Histograms avoid a copy and a sort."""
    medians = []
    for channel in range(3):
        counts = cv2.calcHist([rgb], [channel], mask.view(np.uint8), [256], [0, 256])
        cumulative_counts = counts.cumsum(dtype=np.int64)
        middle_ranks = (cumulative_counts[-1] - 1) // 2, cumulative_counts[-1] // 2
        medians.append(np.searchsorted(cumulative_counts, middle_ranks, "right").mean())
    return np.array(medians, np.float32)


def _get_rejection_reason(rgb: Array, cells: Array) -> str | None:
    """Return the reason why `rgb` is not a color brightfield image, or None."""
    min_channel, max_channel = compute_channel_extremes(rgb)
    mostly_dark = (max_channel < _DARK_LEVEL).mean() > _MIN_DARK_FRACTION
    if mostly_dark and (min_channel > _LIGHT_LEVEL).mean() < _MAX_LIGHT_FRACTION:
        return "it has a dark background, as in fluorescence; the analyses need brightfield"
    if cells.any() and (max_channel - min_channel).max() < _MIN_CHROMA_LEVELS:
        return "it is greyscale; the analyses need RGB color"
    return None
