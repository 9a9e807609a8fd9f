"""Optical density conversion and the reference color vectors of common stains."""

import cv2
import numpy as np

from wsi.types import Array

# Unit optical-density vectors in R, G, B, after Ruifrok and Johnston (2001).
HEMATOXYLIN = np.array([0.651, 0.701, 0.290])
EOSIN = np.array([0.216, 0.801, 0.558])
DAB = np.array([0.269, 0.568, 0.778])
FAST_RED = np.array([0.214, 0.851, 0.478])

WHITE = (255.0, 255.0, 255.0)
# The mean density of a typical H&E section.
STANDARD_DENSITY = np.array([0.17, 0.33, 0.17], np.float32)


def compute_density(rgb: Array, glass: Array | tuple[float, ...] = WHITE) -> Array:
    """Return the base-10 optical density of each channel of `rgb`, relative to `glass`."""
    transmittance = (np.asarray(rgb, np.float32) + 1) / (np.asarray(glass, np.float32) + 1)
    return -np.log10(transmittance)


def build_density_table(glass: Array | tuple[float, ...]) -> Array:
    """Return a `cv2.LUT` table of the optical density of each 8-bit value, clipped at 0."""
    return compute_density(np.arange(256)[:, None, None], glass).clip(0)


def compute_normalization_gain(densities: Array, tissue: Array) -> Array:
    """Return the per-channel gain that normalizes the mean density of stained `tissue` to 1."""
    tissue_densities = densities.reshape(-1, 3).compress(tissue.ravel(), 0)
    total = tissue_densities @ np.ones(3, np.float32)
    stained = (total > 0.4 * total.mean()).astype(np.float32)
    gain: Array = 1 / np.maximum(stained @ tissue_densities / max(stained.sum(), 1), 0.01)
    return gain


def convert_density_to_rgb(densities: Array, glass: Array | tuple[float, ...] = WHITE) -> Array:
    """Convert optical `densities`, relative to `glass`, to uint8 RGB."""
    transmittance = np.exp(np.asarray(densities, np.float32) * np.float32(-np.log(10)))
    intensities = scale_channels(transmittance, np.asarray(glass, np.float32) + 1)
    return np.clip(intensities - 0.5, 0, 255).astype(np.uint8)


def scale_channels(image: Array, factors: Array) -> Array:
    """Return ``image * factors``. Broadcasting over a last axis of 3 is several times slower."""
    return image * (np.tile(factors, (image.shape[-2], 1)) if image.ndim > 2 else factors)


def normalize_mean_density(
    rgb: Array, tissue: Array, glass: Array | tuple[float, ...] = WHITE
) -> Array:
    """Scale each channel's optical density, so that its mean in `tissue` is the standard one."""
    table = build_density_table(glass)
    gain = compute_normalization_gain(cv2.LUT(rgb[::2, ::2], table), tissue[::2, ::2])
    return cv2.LUT(rgb, convert_density_to_rgb(table * gain * STANDARD_DENSITY))


def build_stain_basis(first: Array, second: Array) -> Array:
    """Return the stain vectors `first` and `second` and their unit normal as matrix rows."""
    residual = np.cross(first, second)
    return np.stack([first, second, residual / np.linalg.norm(residual)])


def build_unmixing_matrix(first: Array, second: Array) -> Array:
    """Return the matrix that converts densities to stain concentrations: ``densities @ matrix``."""
    return np.linalg.inv(build_stain_basis(first, second)).astype(np.float32)


def scale_stain_density(
    rgb: Array, strength: float, glass: Array | tuple[float, ...] = WHITE
) -> Array:
    """Return `rgb` with every optical density multiplied by `strength`."""
    return convert_density_to_rgb(compute_density(rgb, glass) * strength, glass)


def compute_pink_fraction(densities: Array) -> float:
    """Return the fraction of stained pixels that absorb mainly green, as H&E does."""
    red, green, blue = densities.reshape(-1, 3).T
    stained = np.maximum(green, blue) > 0.04
    pink = stained & (green > 1.25 * red) & (green > 1.1 * blue)
    return int(pink.sum()) / max(int(stained.sum()), 1)
