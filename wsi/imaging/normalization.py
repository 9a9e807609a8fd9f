"""H&E stain normalization: statistics are fitted once, and then applied to each pixel separately.

References
----------
Macenko et al., "A method for normalizing histology slides for quantitative analysis", ISBI 2009.
Reinhard et al., "Color transfer between images", IEEE Computer Graphics and Applications 2001.
"""

from dataclasses import dataclass
from typing import Literal, Protocol, Self, get_args

import numpy as np

from wsi.errors import UsageError
from wsi.imaging import stains
from wsi.types import Array

Method = Literal["macenko", "reinhard"]

REFERENCE_GLASS = 240
"""The level of glass in every channel of a normalized image."""

# The customary reference of Macenko's method, as in torchstain: the hematoxylin and eosin vectors,
# and the 99th percentile of each concentration in natural-log optical density.
REFERENCE_STAINS = np.array([[0.5626, 0.7201, 0.4062], [0.2159, 0.8012, 0.5581]])
REFERENCE_CONCENTRATIONS = np.array([1.9705, 1.0308])
# The median CIELAB statistics of Macenko-normalized H&E images, so both methods give similar color.
REFERENCE_LAB_MEAN, REFERENCE_LAB_STD = np.array([60.0, 23.0, -9.0]), np.array([14.0, 6.0, 6.0])

# Macenko's beta and alpha.
_MIN_DENSITY, _EXTREME_PERCENTILE = 0.15, 1
# Beta would exclude most of a faded slide. It falls to the noise level over this range of the
# slide's peak density, which is about 1.5 in a well-stained slide.
_FADED_PEAK_DENSITIES, _NOISE_DENSITY = (0.4, 0.7), 0.04
_MIN_PIXEL_COUNT = 100
# In real images, the pink fraction is at least 0.45 in H&E and at most 0.22 in immunostains.
_MIN_PINK_FRACTION = 1 / 3
# The two stain vectors of real H&E images are at least 8 degrees apart.
_MIN_STAIN_ANGLE_DEGREES = 4
# Lumina are at least this fraction of the pixels, this bright and this neutral, in 8-bit levels.
_MIN_LUMEN_FRACTION, _MIN_LUMEN_LEVEL, _MAX_LUMEN_CHROMA = 0.02, 200, 12
# The range of levels below the brightest pixels that noise and shading give the lumina.
_LUMEN_LEVEL_RANGE = 12
_ONE_STAIN_MESSAGE = "stain normalization needs H&E, but the tissue has only one stain"


class StainError(ValueError):
    """The pixels are not stained with both hematoxylin and eosin."""


class Normalizer(Protocol):
    """A fitted color transform. It can be pickled."""

    def apply(self, rgb: Array) -> Array:
        """Return a normalized copy of the uint8 (..., 3) array `rgb`."""


@dataclass(frozen=True, eq=False)
class MacenkoNormalizer:
    """Unmixes hematoxylin and eosin, rescales them, and mixes them with the reference vectors.

    Unmixing amplifies the noise and shading of the glass, so unstained pixels get only a part of
    the transform, in proportion to their density.
    """

    glass: Array
    matrix: Array
    """The (3, 3) map from a row of source densities to reference densities."""
    stain_threshold: float
    """The density from which a pixel gets the whole transform."""

    @classmethod
    def fit(cls, pixels: Array, glass: Array) -> Self:
        """Fit the normalizer to the stained uint8 (n, 3) `pixels` on `glass`."""
        densities = _compute_natural_density(pixels, glass)
        unmixing = np.linalg.pinv(_estimate_stain_vectors(densities))
        concentrations = np.percentile(densities @ unmixing, 100 - _EXTREME_PERCENTILE, axis=0)
        if concentrations.min() <= 0:
            raise StainError(_ONE_STAIN_MESSAGE)
        matrix = unmixing * (REFERENCE_CONCENTRATIONS / concentrations) @ REFERENCE_STAINS
        return cls(glass, matrix, _compute_stain_threshold(densities))

    def apply(self, rgb: Array) -> Array:
        from wsi.imaging import color_kernels

        densities = _compute_natural_density(np.arange(256)[:, None], self.glass)
        return color_kernels.transform_densities(
            rgb, densities, self.matrix, self.stain_threshold, REFERENCE_GLASS
        )


@dataclass(frozen=True, eq=False)
class ReinhardNormalizer:
    """Matches the mean and standard deviation of each CIELAB channel to the reference.

    That alone would tint the glass, so a correction is added that increases linearly with
    lightness, from 0 at `tissue_lightness` to `glass_correction` at `glass_lightness`.
    """

    gain: Array
    offset: Array
    glass_correction: Array
    tissue_lightness: float
    glass_lightness: float

    @classmethod
    def fit(cls, pixels: Array, glass: Array) -> Self:
        """Fit the normalizer to the stained uint8 (n, 3) `pixels` on `glass`."""
        from wsi.imaging.color_kernels import convert_rgb_to_lab

        lab = convert_rgb_to_lab(pixels)
        source_glass, target_glass = convert_rgb_to_lab(np.array([glass, [REFERENCE_GLASS] * 3]))
        # A deviation below 1 is imperceptible, and scaling it up would only amplify noise.
        gain = REFERENCE_LAB_STD / np.maximum(lab.std(0), 1)
        offset = REFERENCE_LAB_MEAN - gain * lab.mean(0)
        # The correction starts halfway from the tissue's mean to the glass, in the source or the
        # target, whichever is darker. Lightness therefore remains monotonic.
        tissue_lightness = min(
            (lab[:, 0].mean() + source_glass[0]) / 2,
            ((REFERENCE_LAB_MEAN[0] + target_glass[0]) / 2 - offset[0]) / gain[0],
        )
        correction = target_glass - (gain * source_glass + offset)
        return cls(gain, offset, correction, float(tissue_lightness), float(source_glass[0]))

    def apply(self, rgb: Array) -> Array:
        from wsi.imaging import color_kernels

        ramp = self.tissue_lightness, self.glass_lightness
        return color_kernels.transform_lab(rgb, self.gain, self.offset, self.glass_correction, ramp)


def check_method(method: str | None) -> None:
    """Raise `UsageError` unless `method` is None or the name of a normalization method."""
    if method is not None and method not in get_args(Method):
        raise UsageError(f'normalize must be "macenko", "reinhard" or None, not {method!r}')


def fit_normalizer(
    method: str, pixels: Array, glass: Array, *, is_glass_assumed: bool = False
) -> Normalizer:
    """Fit `method` to uint8 (n, 3) tissue `pixels`. `glass` is the RGB color of the background.

    Unstained pixels, such as those of lumina and fat, are ignored. Raise `StainError` unless the
    others contain both hematoxylin and eosin. If `is_glass_assumed`, the fit uses the color of the
    lumina instead of `glass`, so that they are not tinted.
    """
    check_method(method)
    glass = np.asarray(glass, np.float64)
    _check_stains(_compute_natural_density(_select_stained_pixels(pixels, glass), glass))
    if is_glass_assumed and (lumen_color := _estimate_lumen_color(pixels)) is not None:
        glass = lumen_color
    normalizer_type = MacenkoNormalizer if method == "macenko" else ReinhardNormalizer
    return normalizer_type.fit(_select_stained_pixels(pixels, glass), glass)


def _select_stained_pixels(pixels: Array, glass: Array) -> Array:
    densities = _compute_natural_density(pixels, glass)
    return pixels[densities.max(1) > _compute_stain_threshold(densities)]


def _estimate_lumen_color(pixels: Array) -> Array | None:
    """Return the RGB color of the lumina among uint8 (n, 3) `pixels`, or None without lumina."""
    levels = pixels.min(1)
    is_bright = levels >= np.percentile(levels, 100 - _EXTREME_PERCENTILE) - _LUMEN_LEVEL_RANGE
    color: Array = np.median(pixels[is_bright], axis=0)
    is_unstained = color.min() >= _MIN_LUMEN_LEVEL and np.ptp(color) <= _MAX_LUMEN_CHROMA
    # In a faded image without lumina, the brightest pixels are most of the tissue.
    has_stain = is_unstained and (
        len(_select_dense_pixels(_compute_natural_density(pixels, color))) >= _MIN_PIXEL_COUNT
    )
    return color if has_stain and is_bright.mean() >= _MIN_LUMEN_FRACTION else None


def _compute_natural_density(rgb: Array, glass: Array) -> Array:
    return np.log((glass + 1) / (rgb + 1.0))


def _compute_stain_threshold(densities: Array) -> float:
    """Return the density below which a pixel among `densities` counts as unstained."""
    peak = np.percentile(densities.max(1), 100 - _EXTREME_PERCENTILE) if len(densities) else 0
    return float(np.interp(peak, _FADED_PEAK_DENSITIES, (_NOISE_DENSITY, _MIN_DENSITY)))


def _select_dense_pixels(densities: Array) -> Array:
    """Return the rows of `densities` that are high enough in every channel to have a stable hue."""
    return densities[densities.min(1) >= _compute_stain_threshold(densities)]


def _check_stains(densities: Array) -> None:
    """Raise `StainError` unless the stained pixels' `densities` are those of H&E."""
    dense_count = len(_select_dense_pixels(densities))
    if dense_count < _MIN_PIXEL_COUNT:
        raise StainError(
            f"stain normalization needs {_MIN_PIXEL_COUNT} stained pixels that absorb in every "
            f"channel, but the tissue sample has {dense_count}"
        )
    if stains.compute_pink_fraction(densities / np.log(10)) < _MIN_PINK_FRACTION:
        raise StainError("stain normalization needs H&E, but the tissue has no eosin")
    # No hue identifies hematoxylin: in an eosin-rich slide it is as red as another slide's eosin.
    first, second = _estimate_stain_vectors(densities)
    if first @ second > np.cos(np.radians(_MIN_STAIN_ANGLE_DEGREES)):
        raise StainError(_ONE_STAIN_MESSAGE)


def _estimate_stain_vectors(densities: Array) -> Array:
    """Return hematoxylin and eosin as rows: the extreme directions in the principal plane."""
    dense = _select_dense_pixels(densities)
    plane = np.linalg.eigh(np.cov(dense.T))[1][:, 1:]
    points = dense @ plane @ np.array([1, 1j])
    # Angles are relative to the mean direction, so they do not wrap around.
    center = points.mean() / abs(points.mean())
    angles = np.percentile(
        np.angle(points / center), [_EXTREME_PERCENTILE, 100 - _EXTREME_PERCENTILE]
    )
    extremes = center * np.exp(1j * angles)
    vectors = np.column_stack([extremes.real, extremes.imag]) @ plane.T
    # Eosin absorbs much less red than green.
    return vectors[np.argsort(np.arctan2(vectors[:, 1], vectors[:, 0]))]
