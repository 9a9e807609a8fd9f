"""Simulation of hematoxylin with nuclear, cytoplasmic or membranous DAB from H&E crops."""

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.types import Array

_UNMIXING = stains.build_unmixing_matrix(stains.HEMATOXYLIN, stains.EOSIN)
# Without eosin, the hue of hematoxylin ranges from light blue to gray.
_COUNTERSTAIN_COLORS = np.array([stains.HEMATOXYLIN, [0.85, 0.5, 0.12], [0.66, 0.61, 0.44]])
_DAB_COLORS = np.array([stains.DAB, [0.2, 0.58, 0.8], [0.47, 0.57, 0.68]])


def generate_smooth_noise(
    shape: tuple[int, ...], grid_size: int, rng: np.random.Generator
) -> Array:
    """Return a `grid_size` x `grid_size` standard normal field, interpolated to `shape`."""
    coarse = rng.standard_normal((grid_size, grid_size), np.float32)
    return cv2.resize(coarse, shape[1::-1], interpolation=cv2.INTER_CUBIC)


def simulate_immunostain(
    densities: Array, foreground: Array, labels: Array, rng: np.random.Generator
) -> Array:
    """Convert the H&E optical `densities` to those of an immunostain of the same tissue.

    `labels` is the instance label image, and `foreground` the nuclear mask, from 0 to 1.
    """
    hematoxylin, eosin, _ = cv2.split(np.maximum(cv2.transform(densities, _UNMIXING.T), 0))
    # The blur prevents the annotated outline from leaking into the image.
    nuclear = cv2.GaussianBlur(foreground, (0, 0), rng.uniform(0.6, 1.5))
    nuclear_mean = max(float((hematoxylin * foreground).sum() / (foreground.sum() + 1)), 0.25)
    chromatin = hematoxylin / nuclear_mean
    tissue = np.minimum((hematoxylin + eosin) / max(float((hematoxylin + eosin).mean()), 0.15), 2)
    counterstain = chromatin * (nuclear + (1 - nuclear) * rng.uniform(0.2, 1))
    counterstain = counterstain ** rng.uniform(1, 1.5) * np.exp(rng.uniform(-2.1, -0.1))

    is_positive = rng.random(labels.max() + 1) < rng.uniform(0.05, 1.1)
    log_strength = rng.uniform(-1.2, 1) + rng.normal(0, rng.uniform(0.1, 0.7), len(is_positive))
    nearest_label, distance = _find_nearest_nuclei(labels)
    amount = (is_positive * np.exp(log_strength)).astype(np.float32)[nearest_label]
    noise = generate_smooth_noise(labels.shape, int(rng.integers(32, 90)), rng)
    # Ki-67 is often confined to nucleoli and granules, which the high contrast simulates.
    texture = np.exp(np.minimum(noise * rng.uniform(0, 1.1 if rng.random() < 0.3 else 0.45), 1.2))
    color = rng.dirichlet([0.7] * 3) @ _DAB_COLORS
    draw = rng.random()
    if draw < 0.6:
        amount = cv2.blur(amount * (distance < 3), (3, 3))
        dab = amount * nuclear * chromatin ** rng.uniform(0.2, 1.2)
        counterstain *= 1 - np.minimum(3 * amount, 1) * nuclear * rng.uniform(0, 1)
    else:
        extranuclear = 1 - nuclear * rng.uniform(0.75, 1)
        dab = _simulate_extranuclear_stain(nearest_label, distance, amount, eosin, rng)
        dab = dab * tissue * extranuclear
        color = stains.FAST_RED if draw > 0.95 else color
    colors = [
        rng.dirichlet([0.7] * 3) @ _COUNTERSTAIN_COLORS + rng.normal(0, 0.02, 3),
        color + rng.normal(0, 0.02, 3),
        (0.5 + rng.normal(0, 0.1, 3)) * rng.uniform(0, 0.3) ** 2,
    ]
    amounts = np.dstack([counterstain, dab * texture, tissue]).astype(np.float32)
    return cv2.transform(amounts, np.transpose(colors))


def _find_nearest_nuclei(labels: Array) -> tuple[Array, Array]:
    """Return the label of the nearest nucleus, and the distance to it in px, for each pixel."""
    distance, nearest_pixel = cv2.distanceTransformWithLabels(
        (labels == 0).view(np.uint8), cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL
    )
    return np.r_[0, labels[labels > 0]][nearest_pixel], np.minimum(distance, 100)


def _simulate_extranuclear_stain(
    nearest_label: Array, distance: Array, amount: Array, eosin: Array, rng: np.random.Generator
) -> Array:
    """Return the chromogen amount of a random cytoplasmic, membranous or stromal pattern."""
    radius = np.exp(rng.uniform(0.7, 2.7))
    distance = distance + generate_smooth_noise(distance.shape, 20, rng) * (0.2 * radius)
    draw = rng.random()
    if draw < 0.4:
        stain = 0.6 * amount * (distance < radius)
    elif draw < 0.8:
        cells = np.where(distance < radius, nearest_label + 1, 0).astype(np.float32)
        membranes = cv2.morphologyEx(cells, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0
        stain = amount * (1.3 * membranes + rng.uniform(0, 0.3) * (cells > 0))
    else:
        noise = generate_smooth_noise(distance.shape, int(rng.integers(4, 24)), rng)
        relative_eosin = np.minimum(eosin / (eosin.mean() + 0.02), 2)
        stain = np.clip(noise * 3 - 2, 0, 1) * relative_eosin * rng.uniform(0.3, 1.2)
    return cv2.GaussianBlur(stain.astype(np.float32), (0, 0), rng.uniform(0.6, 1.3))
