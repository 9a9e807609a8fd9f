"""Random vessel cross sections, as small masks at 0.5 µm per pixel. Sizes are in pixels."""

import cv2
import numpy as np

from wsi.types import Array

_PADDING = 3


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a log-uniform value between `low` and `high`, for sizes and stain intensities."""
    return float(low * (high / low) ** rng.random())


def sample_angle(rng: np.random.Generator) -> float:
    """Sample an angle between 0 and 7 radians, slightly more than a full turn."""
    return 7 * rng.random()


def generate_oval(
    rng: np.random.Generator, radius: float, aspect_ratio: float, irregularity: float
) -> Array:
    """Return the mask of a transversely or obliquely cut vessel, deformed by `irregularity`."""
    angles, orders = np.linspace(0, 2 * np.pi, 48, endpoint=False), np.arange(2, 7)[:, None]
    harmonics = (
        rng.normal(0, 2 * irregularity, (5, 1))
        / orders
        * np.cos(orders * angles + sample_angle(rng))
    )
    local_radius = radius * np.exp(harmonics.sum(0))
    x, y = aspect_ratio * local_radius * np.cos(angles), local_radius * np.sin(angles)
    y += rng.normal(0, irregularity) * x**2 / (aspect_ratio * radius)
    points, mask = _allocate_mask((x + 1j * y) * np.exp(1j * sample_angle(rng)), 0)
    cv2.fillPoly(mask, [np.rint(points * 16).astype(np.int32)], (1,), shift=4)
    return mask


def generate_tube(
    rng: np.random.Generator, radius: float, length: float, irregularity: float
) -> Array:
    """Return the mask of a longitudinally cut vessel, with curves, varying width and branches."""
    paths = [_generate_path(rng, length, 0)]
    while length > 40 and rng.random() < 0.3:
        paths.append(_generate_path(rng, length * rng.uniform(0.2, 0.6), rng.choice(paths[0])))
    centers = np.concatenate(paths)
    knots = rng.normal(0, 2.5 * irregularity, int(len(centers) / rng.uniform(5, 14)) + 2).clip(
        -0.9, 0.6
    )
    log_scale = np.interp(
        np.linspace(0, len(knots) - 1, len(centers)), np.arange(len(knots)), knots
    )
    radii = np.maximum(radius * np.exp(log_scale), 1.3)
    points, mask = _allocate_mask(centers, radii.max())
    for (x, y), local_radius in zip(np.rint(points * 16).astype(int).tolist(), radii, strict=True):
        cv2.circle(mask, (x, y), round(16 * local_radius), (1,), -1, shift=4)
    return mask


def generate_voronoi_labels(rng: np.random.Generator, side: int, pitch: float) -> Array:
    """Return the Voronoi labels of a randomly jittered lattice on a square of `side` pixels."""
    seeds = np.ones((side, side), np.uint8)
    lattice = np.mgrid[0:side:pitch, 0:side:pitch].reshape(2, -1)
    lattice += rng.normal(0, pitch * rng.choice([0, 0.15, 0.3]), lattice.shape)
    seeds[*lattice.clip(0, side - 1).astype(int)] = 0
    return cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5)[1].astype(np.uint16)


def generate_network(rng: np.random.Generator, side: int, pitch: float, width: float) -> Array:
    """Return the mask of collapsed capillaries that surround nests of cells."""
    square = np.ones((2, 2), np.uint8)
    borders = (
        cv2.morphologyEx(generate_voronoi_labels(rng, side, pitch), cv2.MORPH_GRADIENT, square) > 0
    )
    distance = cv2.distanceTransform((~borders).view(np.uint8), cv2.DIST_L2, 5)
    return np.pad((distance < width / 2).view(np.uint8), _PADDING)


def _generate_path(rng: np.random.Generator, length: float, start: complex) -> Array:
    steps = int(length / 2) + 2
    heading_changes = rng.normal(rng.normal(0, 0.012), sample_log_uniform(rng, 0.01, 0.12), steps)
    return start + 2 * np.exp(1j * (sample_angle(rng) + heading_changes.cumsum())).cumsum()


def _allocate_mask(points: Array, margin: float) -> tuple[Array, Array]:
    """Return complex `points` as (x, y) coordinates, and an empty mask that contains them."""
    xy = np.c_[points.real, points.imag]
    xy += margin + _PADDING - xy.min(0)
    width, height = (xy.max(0) + margin + _PADDING + 1).astype(int)
    return xy, np.zeros((height, width), np.uint8)
