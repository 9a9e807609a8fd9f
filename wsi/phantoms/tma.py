"""Overview images of distorted tissue microarrays, with each core's true row and column."""

from dataclasses import dataclass

import numpy as np

from wsi.imaging import stains
from wsi.phantoms import canvas
from wsi.types import Array

_MARGIN_PITCHES = 1.5


@dataclass(frozen=True)
class TmaPhantom:
    rgb: Array
    centers: Array
    labels: Array
    """The zero-based (row, column) of each core that is present."""
    pitch: float


def generate_tma_phantom(seed: int) -> TmaPhantom:
    """Generate a rotated, sheared and curved array, with missing, torn and pale cores, and dust.

    A whole row or column may be missing.
    """
    rng = np.random.default_rng(seed)
    rows, columns, pitch = int(rng.integers(5, 13)), int(rng.integers(5, 15)), rng.uniform(32, 56)
    labels = np.argwhere(_sample_occupancy(rows, columns, rng))
    centers = _distort_grid(labels, rows, columns, pitch, rng)
    return TmaPhantom(_render_cores(centers, pitch, rng), centers, labels - labels.min(0), pitch)


def _sample_occupancy(rows: int, columns: int, rng: np.random.Generator) -> Array:
    present = rng.random((rows, columns)) > rng.uniform(0, 0.25)
    if rng.random() < 0.3:
        present[rng.integers(1, rows - 1)] = False
    if rng.random() < 0.15:
        present[:, rng.integers(1, columns - 1)] = False
    return present


def _distort_grid(
    labels: Array, rows: int, columns: int, pitch: float, rng: np.random.Generator
) -> Array:
    """Return the (x, y) center of each core, in pixels."""
    y, x = (labels - (rows / 2, columns / 2)).T
    bend, shear = rng.uniform(-0.6, 0.6, 2), rng.uniform(-0.06, 0.06)
    distorted_x = x + shear * y + bend[0] * (2 * y / rows) ** 2 / 2
    distorted_y = y * rng.uniform(1, 1.15) + bend[1] * (2 * x / columns) ** 2 / 2
    rotated = (
        (distorted_x + 1j * distorted_y) * np.exp(1j * np.radians(rng.uniform(-14, 14))) * pitch
    )
    jitter = rng.normal(0, rng.uniform(0.01, 0.06) * pitch, labels.shape)
    centers = np.c_[rotated.real, rotated.imag] + jitter
    return centers + (_MARGIN_PITCHES * pitch - centers.min(0))


def _render_cores(centers: Array, pitch: float, rng: np.random.Generator) -> Array:
    width, height = (centers.max(0) + _MARGIN_PITCHES * pitch).astype(int).tolist()
    hematoxylin, radius = np.zeros((height, width), np.float32), pitch * rng.uniform(0.28, 0.47)
    for center in centers:
        arc = (0, rng.uniform(0.55, 0.8)) if rng.random() < 0.1 else (0, 1)
        axes = radius, radius * rng.uniform(0.9, 1)
        outline = canvas.create_ellipse(center, axes, rng.uniform(0, 7), arc)
        canvas.fill_polygon(hematoxylin, outline, rng.uniform(0.04, 0.4))
    for dust in rng.uniform(0, (width, height), (12, 2)):
        canvas.fill_polygon(
            hematoxylin, canvas.create_ellipse(dust, (rng.uniform(0.5, 2.5),) * 2, 0), 0.5
        )
    return canvas.render_rgb([(hematoxylin, stains.HEMATOXYLIN)], rng)
