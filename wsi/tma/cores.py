"""Detection of TMA cores of unknown size on an overview image."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.imaging.boxes import Box
from wsi.slides.tissue.segmentation import compute_channel_extremes
from wsi.types import Array

_MIN_RADIUS_PX = 3.0
_MAX_PEAKS = 20_000

# Background estimation. Lengths are overview pixels; densities are optical densities.
_SMOOTHING_PX = 0.8
_UNSCANNED_LEVEL, _UNSCANNED_RADIUS_PX, _UNSCANNED_RIM_PX = 16, 3, 4
# Uneven illumination adds at most this density to that of the brightest tenth of the image.
_MAX_SHADING, _BARE_DENSITY = 0.06, 0.01
# Foreground exceeds this density and a multiple of the noise of the brightest pixels.
_MIN_DENSITY, _NOISE_MULTIPLE = 0.011, 4
_GLASS_PERCENTILE, _DEVIATION_PER_MEDIAN = 40, 1.5
_GLARE_FRACTION = 0.2
# The weight of a window's brightest level, which is the fallback where it has no bare glass.
_FALLBACK_WEIGHT = 1e-3
# Added to the density that normalizes detail, to suppress the noise on glass.
_DETAIL_FLOOR = 0.04

# Lengths and areas in units of the typical core's radius.
_GLARE_RADIUS = 0.6
_SPECK_AREA = 0.04
_GAP_RADIUS, _MAX_GAP_RADIUS_PX = 1 / 8, 6
_RING_RADIUS, _DETAIL_RADIUS, _SCORE_SMOOTHING = 1.25, 1.1, 1 / 8
_STREAK_HALF_LENGTH, _STREAK_RADIUS, _MAX_STREAK_RADIUS_PX = 6, 0.7, 15
MIN_SPACING = 1.45

# The score is the foreground coverage of the disk minus this weight times that of the ring.
_RING_WEIGHT, _MIN_SCORE = 0.6, 0.05
# At the search radius, the score penalty is this constant plus this fraction of the best score.
_DISTANCE_PENALTY, _DISTANCE_PENALTY_FRACTION = 0.02, 0.5

# Estimation of the typical radius.
_SPECK_PX, _LUMEN_AREA, _MIN_ROUNDNESS = 6, 0.3, 0.7
_CIRCLE_SPACING, _DEPTH_PERCENTILE = 1.5, 99.9
# Tolerances on the log radius: for votes between radii, and for membership of one size class.
_VOTE_TOLERANCE, _SIZE_TOLERANCE = 0.12, 0.2
_RADIUS_PERCENTILE = 70
# The area range of a separate core in squared radii, and the correction of its radius.
_SEPARATE_CORE_AREAS, _SEPARATE_RADIUS_FACTOR = (2.5, 5.5), 0.97


@dataclass(frozen=True)
class CoreFits:
    """Per-pixel maps of how well a core of `radius` fits the overview."""

    density: Array
    foreground: Array
    radius: float
    score: Array
    coverage: Array

    def sample_coverage(self, centers: Array) -> Array:
        """Return the foreground fraction of the disk around each (x, y) of `centers`."""
        return sample_image(self.coverage, centers)

    def sample_detail(self, centers: Array) -> Array:
        """Return the fine detail, which smudges lack, around each (x, y) of `centers`."""
        return sample_image(self._detail, centers)

    @cached_property
    def _detail(self) -> Array:
        """The detail map, computed lazily because rejecting a non-TMA slide does not need it."""
        # Normalization by the local density makes the detail independent of stain strength.
        local_max = _compute_local_max(self.density, 2).clip(0) + _DETAIL_FLOOR
        laplacian = abs(cv2.Laplacian(self.density, -1)) / local_max
        return _compute_disk_mean(laplacian * self.foreground, _DETAIL_RADIUS * self.radius)

    def find_candidates(self) -> Array:
        """Return the (x, y) of the local score maxima, after non-maximum suppression."""
        peaks = _find_true_pixels(
            (self.score > _MIN_SCORE) & (self.score == _compute_local_max(self.score, 2))
        )
        spacing = np.full(len(peaks), MIN_SPACING * self.radius)
        selected, _ = _suppress_non_maxima(peaks, self.score[*peaks.T], spacing)
        return selected[:, ::-1] + 0.5

    def find_best_center(self, center: Array, search_radius: float) -> Array:
        """Return the best (x, y) within `search_radius` of `center`, with a penalty on distance."""
        pixel = Box(0, 0, 1, 1).translate(*center[::-1].astype(int).tolist())
        box = pixel.expand(int(search_radius)) & Box.from_shape(self.foreground.shape)
        if box.is_empty:
            return np.full(2, np.nan)
        rows, columns = np.ogrid[box.slices]
        relative_distance = (
            np.hypot(rows + 0.5 - center[1], columns + 0.5 - center[0]) / search_radius
        )
        score = self.score[box.slices]
        max_penalty = _DISTANCE_PENALTY + _DISTANCE_PENALTY_FRACTION * abs(score).max()
        row, column = np.unravel_index(
            (score - max_penalty * relative_distance**2).argmax(), box.shape
        )
        return np.array([box.left + column + 0.5, box.top + row + 0.5])


def sample_image(image: Array, points: Array) -> Array:
    """Return the values of `image` at the (x, y) `points`, clipped to the image."""
    pixels = points[:, ::-1].astype(np.intp).clip(0, np.array(image.shape[:2]) - 1)
    return image[*pixels.T]


def compute_core_fits(rgb: Array, diameters_px: tuple[float, float]) -> CoreFits | None:
    """Score each pixel of `rgb` by the foreground inside, and not around, a core-sized disk.

    Return None if the typical core diameter is outside the range `diameters_px`.
    """
    density = _compute_density(rgb)
    foreground = _find_foreground(density)
    if not (rough_radius := _estimate_core_radius(foreground)):
        return None
    rough_area = np.count_nonzero(foreground)
    foreground &= ~_find_glare(density, rough_radius)
    foreground &= ~_find_streaks(foreground, rough_radius)
    is_unchanged = np.count_nonzero(foreground) == rough_area
    radius = rough_radius if is_unchanged else _estimate_core_radius(foreground)
    min_diameter, max_diameter = diameters_px
    if not radius or not min_diameter <= 2 * radius <= max_diameter:
        return None
    foreground = morphology.remove_small_objects(foreground, _SPECK_AREA * radius**2)
    solid = morphology.close_mask(foreground, min(max(_GAP_RADIUS * radius, 1), _MAX_GAP_RADIUS_PX))
    inner = _compute_disk_mean(solid, radius)
    outer = _compute_disk_mean(solid, _RING_RADIUS * radius)
    penalty = _RING_WEIGHT * (outer * _RING_RADIUS**2 - inner) / (_RING_RADIUS**2 - 1)
    score = morphology.apply_gaussian_filter(inner - penalty, _SCORE_SMOOTHING * radius)
    return CoreFits(density, solid, radius, score, inner)


def _compute_density(rgb: Array) -> Array:
    """Return the optical density relative to the local glass. Unscanned black areas become 0."""
    min_channel, max_channel = compute_channel_extremes(rgb)
    raw_density = cv2.LUT(min_channel, stains.compute_density(np.arange(256), (255.0,)))
    density = morphology.apply_gaussian_filter(raw_density, _SMOOTHING_PX)
    density -= _estimate_background(density)
    if (black := max_channel < _UNSCANNED_LEVEL).any():
        unscanned = morphology.open_mask(black, _UNSCANNED_RADIUS_PX)
        density[morphology.dilate_mask(unscanned, _UNSCANNED_RIM_PX)] = 0
    return density


def _estimate_background(density: Array) -> Array:
    """Estimate the density of unevenly lit glass, in windows of a sixth of the image."""
    small = density
    if min(density.shape) > 16:
        small = cv2.resize(density, None, fx=0.25, fy=0.25, interpolation=cv2.INTER_AREA)
    window = np.ones((max(small.shape) // 12 * 2 + 1,) * 2, np.uint8)
    min_density = cv2.morphologyEx(small, cv2.MORPH_OPEN, window)
    min_density = np.minimum(min_density, np.percentile(small, 10) + _MAX_SHADING)
    bare = (small < min_density + _BARE_DENSITY).astype(np.float32)
    total = cv2.blur(small * bare + _FALLBACK_WEIGHT * min_density, window.shape)
    level = total / cv2.blur(bare + _FALLBACK_WEIGHT, window.shape)
    return cv2.resize(np.maximum(level, min_density), density.shape[::-1])


def _find_foreground(density: Array) -> Array:
    """Return the pixels whose `density` exceeds the noise of the glass."""
    glass = density[density <= np.percentile(density, _GLASS_PERCENTILE)]
    noise = _DEVIATION_PER_MEDIAN * float(np.median(abs(glass)))
    return density > max(_MIN_DENSITY, _NOISE_MULTIPLE * noise)


def _find_glare(density: Array, radius: float) -> Array:
    """Return the faint pixels near a dark core: glare, or the glass of a composited image."""
    window_radius = round(_GLARE_RADIUS * radius)
    local_max = _compute_local_max(
        cv2.blur(density, (window_radius + 1, window_radius + 1)), window_radius
    )
    return density <= _GLARE_FRACTION * local_max


def _find_streaks(foreground: Array, radius: float) -> Array:
    """Return coverslip edges and scratches: long lines that are thin or at the image border."""
    length = 2 * round(_STREAK_HALF_LENGTH * radius) + 1
    lines = _find_lines(foreground, (length, 1)) | _find_lines(foreground, (1, length))
    if not lines.any():
        return lines
    # Touching cores also form lines, but thick ones.
    thin_radius = min(_STREAK_RADIUS * radius, _MAX_STREAK_RADIUS_PX)
    thick = morphology.open_mask(foreground & ~_select_border_components(lines), thin_radius)
    return morphology.dilate_mask(lines, 2) & ~thick


def _find_lines(mask: Array, size: tuple[int, int]) -> Array:
    """Open `mask` with a line of `size` (width, height), at a cost independent of its length."""

    def count_pixels(pixels: Array) -> Array:
        return cv2.boxFilter(
            pixels.view(np.uint8), cv2.CV_32S, size, normalize=False, borderType=cv2.BORDER_CONSTANT
        )

    width, height = size
    if height > mask.shape[0] or width > mask.shape[1]:
        return np.zeros_like(mask)
    line_centers = count_pixels(mask) == width * height
    return count_pixels(line_centers) > 0 if line_centers.any() else line_centers


def _select_border_components(mask: Array) -> Array:
    """Return the connected components of `mask` that touch the image border."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    touching = np.isin(np.arange(count), np.r_[labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    return mask & touching.take(labels)


def _fill_lumina(foreground: Array) -> Array:
    """Return `foreground` with lumina filled, but not the gaps between touching cores."""
    closed = morphology.close_mask(morphology.remove_small_objects(foreground, _SPECK_PX), 1.5)
    depth = cv2.distanceTransform(closed.view(np.uint8), cv2.DIST_L2, 5)
    max_depth = np.percentile(depth, _DEPTH_PERCENTILE)
    gaps = morphology.remove_small_objects(~closed, _LUMEN_AREA * max_depth**2, connectivity=4)
    filled = (~gaps).view(np.uint8)
    for outline in cv2.findContours(filled, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        _, radius = cv2.minEnclosingCircle(outline)
        # A round component is one core, regardless of its holes.
        if cv2.contourArea(outline) > _MIN_ROUNDNESS * np.pi * radius**2:
            cv2.drawContours(filled, [outline], 0, (1,), cv2.FILLED)
    return filled.view(np.bool_)


def _estimate_core_radius(foreground: Array) -> float:
    """Return the area-weighted mode of the radii of circles inscribed in `foreground`, or 0."""
    solid = np.pad(_fill_lumina(foreground), 1).view(np.uint8)
    depth = cv2.distanceTransform(solid, cv2.DIST_L2, 5)
    peaks = _find_true_pixels((depth >= _MIN_RADIUS_PX) & (depth == _compute_local_max(depth, 3)))
    radii = _suppress_non_maxima(peaks, depth[*peaks.T], _CIRCLE_SPACING * depth[*peaks.T])[1]
    if not len(radii):
        return 0.0
    support = (abs(np.log(radii[:, None] / radii)) < _VOTE_TOLERANCE).sum(1) * radii**1.5
    similar_radii = radii[abs(np.log(radii / radii[support.argmax()])) < _SIZE_TOLERANCE]
    inscribed_radius = float(np.percentile(similar_radii, _RADIUS_PERCENTILE))
    # Notches reduce the inscribed radius, so the areas of separate cores are a better estimate.
    areas = cv2.connectedComponentsWithStats(solid)[2][1:, cv2.CC_STAT_AREA]
    min_area, max_area = np.multiply(_SEPARATE_CORE_AREAS, inscribed_radius**2)
    separate_radii = np.sqrt(areas[(areas > min_area) & (areas < max_area)] / np.pi)
    if 2 * len(separate_radii) <= len(similar_radii):
        return inscribed_radius
    return max(inscribed_radius, _SEPARATE_RADIUS_FACTOR * float(np.median(separate_radii)))


def _suppress_non_maxima(points: Array, score: Array, min_distances: Array) -> tuple[Array, Array]:
    """Apply greedy non-maximum suppression; return the selected `points` and their `score`."""
    order = np.argsort(-score, kind="stable")[:_MAX_PEAKS]
    y, x = points[order].T
    selected = []
    while len(order):
        selected.append(index := order[0])
        is_distant = (y - y[0]) ** 2 + (x - x[0]) ** 2 > float(min_distances[index]) ** 2
        order, y, x = order[is_distant], y[is_distant], x[is_distant]
    return points[selected], score[selected]


def _find_true_pixels(mask: Array) -> Array:
    """Return `np.argwhere(mask)`, which is itself several times slower in two dimensions."""
    return np.stack(np.unravel_index(np.flatnonzero(mask), mask.shape), 1)


def _compute_local_max(image: Array, radius: int) -> Array:
    return cv2.dilate(image, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))


def _compute_disk_mean(image: Array, radius: float) -> Array:
    disk = morphology.make_disk(radius).astype(np.float32)
    return cv2.filter2D(
        image.astype(np.float32), -1, disk / disk.sum(), borderType=cv2.BORDER_CONSTANT
    )
