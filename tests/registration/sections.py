"""Synthetic serial sections with known correspondences."""

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.phantoms import canvas

SIDE_PX = 500
DISK = [(250, 250, 190)]
FRAGMENTS = [(130, 140, 95), (350, 150, 80), (240, 360, 105)]
TISSUE_POINTS = np.array([(130.0, 160), (340, 170), (240, 360), (200, 330)])


def create_section(seed, disks=DISK, stain="he"):
    """Return `disks` of (x, y, radius) with a texture that depends on `seed` alone."""
    random, shape = np.random.default_rng(seed), (SIDE_PX, SIDE_PX)
    texture = sum(canvas.generate_smooth_noise(shape, scale, random) for scale in (3, 8, 20))
    y, x = np.indices(shape)
    tissue = np.any([np.hypot(x - cx, y - cy) < radius for cx, cy, radius in disks], 0)
    hematoxylin = tissue * np.exp(0.5 * texture / texture.std())
    if stain == "he":
        layers = [(0.3 * hematoxylin, stains.HEMATOXYLIN), (0.3 * tissue, stains.EOSIN)]
    else:
        dab = tissue * (canvas.generate_smooth_noise(shape, 15, random) > 1)
        layers = [(0.12 * hematoxylin, stains.HEMATOXYLIN), (0.5 * dab, stains.DAB)]
    return canvas.render_rgb(layers, random)


def move_section(rgb, angle, scale=1.0, *, flip=False, padding=255):
    """Return `rgb` turned counterclockwise and then mirrored, and a function that maps x, y."""
    side = round(1.2 * SIDE_PX * scale)
    matrix = cv2.getRotationMatrix2D((0, 0), angle, scale)
    matrix[0] *= -1 if flip else 1
    matrix[:, 2] = (side - 1) / 2 - matrix[:, :2].sum(1) * (SIDE_PX - 1) / 2
    moved_rgb = cv2.warpAffine(rgb, matrix, (side, side), borderValue=(padding,) * 3)
    return moved_rgb, lambda xy: (xy - 0.5) @ matrix[:, :2].T + matrix[:, 2] + 0.5
