"""Gland features that extend Ali et al. (2015): lumina, rings of nuclei and their orientation."""

from collections.abc import Mapping

import cv2
import numpy as np

from wsi.imaging import morphology, spans
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

_RADII_UM = (10, 20, 40)
_GAPS_UM = (6, 12, 20)
_LUMEN_LEVELS = {"clear": 0.3, "pale": 0.6}
_MIN_LUMEN_UM2 = 50
_LUMEN = (
    "share",
    "count",
    "large_share",
    "roundness",
    "lined",
    "near_10um",
    "near_25um",
    "radial_nuclei",
)
_CYTOLOGY = (
    "density",
    "area_p25",
    "area_p50",
    "area_p90",
    "area_variation",
    "elongation",
    "spindle_share",
    "plump_density",
    "plump_area",
    "dark_small_share",
    "stain_variation",
    "chromatin",
    "overlapping",
)
_ARRANGEMENT = (
    *(
        f"{name}_{r}um"
        for r in _RADII_UM
        for name in ("neighbours", "clumping", "chain", "edge", "aligned", "across")
    ),
    *(f"gap_over_{um}um" for um in _GAPS_UM),
    *("nearest", "nearest_variation"),
)
NAMES = (
    *(f"gland_{name}" for name in _CYTOLOGY),
    *(f"gland_{group}_{name}" for group in ("all", "plump") for name in _ARRANGEMENT),
    *(f"gland_{level}_lumen_{name}" for level in _LUMEN_LEVELS for name in _LUMEN),
)


def compute_gland_features(nuclei: Mapping[str, Array], density: Array, tissue: Array) -> Array:
    """Compute the features in `NAMES` from `nuclei`, whose coordinates are in µm.

    `density` is an optical density image at 1 µm per pixel, with a mean of 1 over `tissue`.
    """
    points = np.c_[nuclei["x"], nuclei["y"]]
    if len(points) < 4:
        return np.full(len(NAMES), np.nan)
    elongation = nuclei["major_axis_um"] / nuclei["minor_axis_um"]
    # An axis has no sign, so its angle is doubled. The magnitude increases with elongation.
    axes = np.exp(2j * np.radians(nuclei["orientation_deg"])) * (1 - 1 / elongation)
    # Epithelial nuclei are plump; stromal ones are spindles and lymphocytes are small.
    is_plump = (elongation < 1.9) & (nuclei["area_um2"] > 18)
    pixel_indices = points[:, ::-1].astype(np.intp, order="C").clip(0, np.array(tissue.shape) - 1)
    gaps, plump_gaps = (
        _compute_gaps(indices, _GAP_TEMPLATE, tissue.shape)
        for indices in (pixel_indices, pixel_indices[is_plump])
    )
    return np.concatenate(
        [
            _compute_cytology(nuclei, elongation, is_plump, int(np.count_nonzero(tissue))),
            _compute_arrangement(points, axes, gaps[tissue]),
            _compute_arrangement(points[is_plump], axes[is_plump], plump_gaps[tissue]),
            *(
                _compute_lumen_features(density < level, pixel_indices, axes, gaps, tissue)
                for level in _LUMEN_LEVELS.values()
            ),
        ]
    )


def _compute_cytology(
    nuclei: Mapping[str, Array], elongation: Array, is_plump: Array, tissue_um2: float
) -> Array:
    area = nuclei["area_um2"]
    stain = np.fmax(nuclei["haematoxylin_mean_od"], 0.02)
    return np.array(
        [
            len(area) / tissue_um2 * 1e3,
            *_compute_quantiles(area, [0.25, 0.5, 0.9]),
            area.std() / area.mean(),
            _compute_quantiles(elongation),
            (elongation > 2.2).mean(),
            is_plump.sum() / tissue_um2 * 1e3,
            area[is_plump].mean() if is_plump.any() else np.nan,
            ((area < 25) & (stain > 1.15 * _compute_quantiles(stain))).mean(),
            stain.std() / stain.mean(),
            _compute_quantiles(np.fmax(nuclei["haematoxylin_std_od"], 0) / stain),
            nuclei["overlaps"].mean(),
        ]
    )


def _compute_quantiles(values: Array, fractions: float | list[float] = 0.5) -> Array:
    """Return ``np.quantile(values, fractions)``, at a tenth of its overhead."""
    return np.interp(
        np.multiply(fractions, len(values) - 1), np.arange(len(values)), np.sort(values)
    )


def _compute_distance_map(mask: Array) -> Array:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)


_GAP_TEMPLATE = _compute_distance_map(np.pad([[True]], max(_GAPS_UM)))


@compile_kernel("f4[:, :](i8[:, ::1], f4[:, ::1], UniTuple(i8, 2))")
def _compute_gaps(pixel_indices: Array, template: Array, shape: tuple[int, int]) -> Array:
    """Return the distance to the nearest of `pixel_indices`, where it is within `template`."""
    side, radius = len(template), len(template) // 2
    gaps = np.full((shape[0] + side, shape[1] + side), np.inf, np.float32)
    for i in range(len(pixel_indices)):
        top, left = np.uint64(pixel_indices[i, 0]), np.uint64(pixel_indices[i, 1])
        for y in range(np.uint64(side)):
            for x in range(np.uint64(side)):
                gaps[top + y, left + x] = min(gaps[top + y, left + x], template[y, x])
    return gaps[radius : radius + shape[0], radius : radius + shape[1]]


def _compute_arrangement(points: Array, axes: Array, gaps: Array) -> Array:
    """`gaps` is the distance from each tissue pixel to the nearest of `points`."""
    if len(points) < 4:
        return np.full(len(_ARRANGEMENT), np.nan)
    sums, nearest = _sum_neighbors(points, axes)
    counts, first_moments, second_moments, neighbor_axes = sums.transpose(2, 1, 0)
    pair_counts = counts.real.sum(1)
    mean_counts = pair_counts / len(points)
    orientation_sums = (
        abs(second_moments),
        abs(first_moments),
        (axes * neighbor_axes.conjugate()).real,
        -(axes * second_moments.conjugate()).real,
    )
    statistics = np.vstack(
        [
            mean_counts,
            mean_counts / (len(points) / len(gaps) * np.pi * np.square(_RADII_UM)),
            np.sum(orientation_sums, 2) / np.maximum(pair_counts, 1),
        ]
    )
    return np.array(
        [
            *statistics.T.ravel(),
            *(np.count_nonzero(gaps > um) / len(gaps) for um in _GAPS_UM),
            nearest.mean(),
            nearest.std() / nearest.mean(),
        ]
    )


@compile_kernel("Tuple((c16[:, :, ::1], f8[::1]))(f8[:, ::1], c16[::1])")
def _sum_neighbors(points: Array, axes: Array) -> tuple[Array, Array]:
    """Return (point, radius, 4) sums over the neighbors, and the distance to the nearest one.

    The sums are of 1, the direction to the neighbor, its square, and the neighbor's axis. A window
    has too few points for a spatial index to be faster than comparing all pairs.
    """
    sums = np.zeros((len(points), len(_RADII_UM), 4), np.complex128)
    nearest = np.full(len(points), np.inf)
    for i in range(len(points)):
        for j in range(i):
            x, y = points[j, 0] - points[i, 0], points[j, 1] - points[i, 1]
            square = x * x + y * y
            nearest[i], nearest[j] = min(nearest[i], square), min(nearest[j], square)
            for ring in range(len(_RADII_UM)):
                if square <= _RADII_UM[ring] ** 2:
                    direction = complex(x, y) * (1 / max(np.sqrt(square), 1e-6))
                    for source, target, sign in (i, j, 1), (j, i, -1):
                        sums[source, ring, 0] += 1
                        sums[source, ring, 1] += sign * direction
                        sums[source, ring, 2] += direction * direction
                        sums[source, ring, 3] += axes[target]
    return sums, np.sqrt(nearest)


def _compute_lumen_features(
    low_density_mask: Array, pixel_indices: Array, axes: Array, gaps: Array, tissue: Array
) -> Array:
    """`gaps` is the distance from each pixel to the nearest nucleus."""
    lumen = morphology.open_mask(low_density_mask & tissue, 2.3)
    if not _remove_small_lumina(lumen.view(np.uint8)):
        return np.zeros(len(_LUMEN))
    outlines = cv2.findContours(lumen.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    area, length = np.array(
        [(cv2.contourArea(outline), cv2.arcLength(outline, True)) for outline in outlines]
    ).T
    distance, tissue_um2 = _compute_distance_map(lumen), np.count_nonzero(tissue)
    weights = np.sqrt(area)
    return np.array(
        [
            np.sqrt(np.count_nonzero(lumen) / tissue_um2),
            len(area) / tissue_um2 * 1e4,
            np.sqrt(area[area > 600].sum() / tissue_um2),
            (4 * np.pi * area / length**2) @ weights / weights.sum(),
            _compute_lined_fraction(lumen, gaps),
            *_measure_nuclei_near_lumina(distance, pixel_indices, axes),
        ]
    )


def _remove_small_lumina(mask: Array) -> bool:
    """Clear the small components of the uint8 `mask` in place, and return whether any remains."""
    runs = spans.find_spans(mask, 1)
    components = spans.SpanComponents(runs, *spans.connect_spans(runs, True))
    is_small = (components.compute_areas() < _MIN_LUMEN_UM2)[components.component_indices]
    _clear_spans(runs.compress(is_small, 0), mask)
    return not is_small.all()


@compile_kernel("void(i4[:, ::1], u1[:, ::1])")
def _clear_spans(runs: Array, mask: Array) -> None:
    for i in range(len(runs)):
        mask[runs[i, 0], runs[i, 1] : runs[i, 2]] = 0


@compile_kernel("f8(b1[:, ::1], f4[:, :])")
def _compute_lined_fraction(lumen: Array, gaps: Array) -> float:
    """Return the fraction of the rim of `lumen` that is within 12 µm of a nucleus."""
    (height, width), rim_count, lined_count = lumen.shape, 0, 0
    for y in range(height):
        above, row, below = lumen[max(y - 1, 0)], lumen[y], lumen[min(y + 1, height - 1)]
        for x in range(np.uint64(width)):
            if row[x]:
                left, right = row[max(np.int64(x) - 1, 0)], row[min(np.int64(x) + 1, width - 1)]
                is_rim = not (above[x] & below[x] & left & right)
                rim_count += is_rim
                lined_count += is_rim & (gaps[y, x] < 12)
    return lined_count / max(rim_count, 1)


@compile_kernel("UniTuple(f8, 3)(f4[:, ::1], i8[:, ::1], c16[::1])")
def _measure_nuclei_near_lumina(
    distance: Array, pixel_indices: Array, axes: Array
) -> tuple[float, float, float]:
    """Return the fractions of nuclei within 10 and 25 µm, and the radial alignment within 20."""
    count_10um = count_20um = count_25um = 0
    alignment = 0.0
    for i in range(len(axes)):
        y, x = pixel_indices[i, 0], pixel_indices[i, 1]
        count_10um += distance[y, x] < 10
        count_25um += distance[y, x] < 25
        if distance[y, x] < 20:
            alignment += (axes[i] * np.exp(-2j * _compute_gradient_angle(distance, y, x))).real
            count_20um += 1
    return count_10um / len(axes), count_25um / len(axes), alignment / (count_20um + 5)


@compile_step
def _compute_gradient_angle(image: Array, y: int, x: int) -> float:
    """Return the direction of the Sobel gradient at one pixel, with the borders reflected."""
    top, bottom = abs(y - 1), y + 1 if y + 1 < image.shape[0] else y - 1
    left, right = abs(x - 1), x + 1 if x + 1 < image.shape[1] else x - 1
    a, b, c, two = image[top], image[y], image[bottom], np.float32(2)
    dx = (a[right] - a[left]) + (c[right] - c[left]) + two * (b[right] - b[left])
    dy = (c[left] + c[right] + two * c[x]) - (a[left] + a[right] + two * a[x])
    return np.arctan2(dy, dx)
