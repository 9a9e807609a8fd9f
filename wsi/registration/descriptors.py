"""Per-pixel descriptors of structure, whose inner product measures similarity across stains."""

from functools import lru_cache

import cv2
import numpy as np

from wsi.imaging.morphology import apply_gaussian_filter
from wsi.registration.section import DENSITY, HEMATOXYLIN
from wsi.types import Array

_FINE_SIGMA_PX, _COARSE_SIGMA_PX = 1.0, 4.0
# Contrast well below this is noise, and is not amplified.
_CONTRAST_FLOOR, _GRADIENT_FLOOR = 0.05, 0.016


@lru_cache(maxsize=4)
def get_pixel_positions(shape: tuple[int, int], cell_px: int) -> Array:
    """Return the (y, x, 2) grid position of each pixel. Nodes are at the centers of cells."""
    axes = ((np.arange(count * cell_px, dtype=np.float32) + 0.5) / cell_px - 0.5 for count in shape)
    return cv2.merge(np.meshgrid(*list(axes)[::-1]))


def compute_descriptors(samples: Array) -> Array:
    """Return the (4, y, x) descriptors of the result of `Section.sample_channels`.

    Two are the band-passed stain channels. The others encode the direction of edges modulo 180°,
    so they also match where a structure is dark in one stain and pale in the other.
    """
    *channels, is_inside = cv2.split(samples)
    bands = []
    edge_x, edge_y, edge_energy = np.zeros((3, *is_inside.shape), np.float32)
    for index in (DENSITY, HEMATOXYLIN):
        smoothed = apply_gaussian_filter(channels[index], _FINE_SIGMA_PX)
        band = smoothed - _compute_local_mean(smoothed)
        bands.append(band / np.sqrt(_compute_local_mean(band * band) + _CONTRAST_FLOOR**2))
        x, y = (cv2.Sobel(smoothed, -1, *order, scale=1 / 8) for order in ((1, 0), (0, 1)))
        edge_x += x * x - y * y
        edge_y += 2 * x * y
        edge_energy += x * x + y * y
    edge_norm = (edge_energy + _compute_local_mean(edge_energy)) / 2 + _GRADIENT_FLOOR**2
    return np.stack([*bands, edge_x / edge_norm, edge_y / edge_norm]) * is_inside


def _compute_local_mean(image: Array) -> Array:
    """Approximate a Gaussian filter of `_COARSE_SIGMA_PX` with two box filters."""
    size = (int(_COARSE_SIGMA_PX * 6**0.5) | 1,) * 2
    return cv2.blur(cv2.blur(image, size), size)
