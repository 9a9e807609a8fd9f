"""Augmentations that simulate differences in sectioning, staining and scanning."""

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.types import Array


def augment_stain(rgb: Array, background: Array, rng: np.random.Generator) -> Array:
    basis = stains.build_stain_basis(stains.HEMATOXYLIN, stains.EOSIN)
    strength = np.exp(rng.uniform(-0.45, 0.4, 3))
    transform = np.linalg.inv(basis) * strength @ (basis + rng.uniform(-0.13, 0.13, (3, 3)))
    saturation = rng.uniform(0.6, 1.3) if rng.random() < 0.9 else 0
    transform = transform @ (saturation * np.eye(3) + (1 - saturation) / 3)
    densities = cv2.transform(cv2.LUT(rgb, stains.build_density_table(background)), transform.T)
    # Fixation and scanners also change the contrast.
    densities = 0.3 * (densities.clip(0) / 0.3) ** np.float32(np.exp(rng.uniform(-0.25, 0.3)))
    return stains.convert_density_to_rgb(densities, background)


def augment_scan(rgb: Array, rng: np.random.Generator) -> Array:
    if rng.random() < 0.6:
        scale = rng.uniform(0.33, 0.8)
        downsampled = cv2.resize(rgb, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
        jpeg = cv2.imencode(
            ".jpg", downsampled[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(70, 96))]
        )[1]
        downsampled = cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB)
        return cv2.resize(downsampled, rgb.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    amount = rng.uniform(0, 0.8)
    return cv2.addWeighted(rgb, 1 + amount, cv2.GaussianBlur(rgb, (0, 0), 1.5), -amount, 0)


def augment_geometry(
    rgb: Array, tissue: Array, background: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Randomly rotate, scale, translate and flip `rgb` and its mask `tissue`.

    A quarter of the outputs get a synthetic tissue edge, which slides have and patches lack.
    """
    size = rgb.shape[1::-1]
    center = np.divide(size, 2)
    affine = cv2.getRotationMatrix2D(center, rng.uniform(0, 360), np.exp(rng.uniform(-0.2, 0.2)))
    affine[:, 2] += rng.uniform(-40, 40, 2)
    stacked = np.dstack([rgb, tissue * np.uint8(255)])[:, :: rng.choice([-1, 1])]
    stacked = cv2.warpAffine(
        stacked, affine, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT
    )
    rgb, tissue = stacked[..., :3].copy(), stacked[..., 3] > 127
    if rng.random() < 0.25:
        y, x = np.ogrid[: size[1], : size[0]]
        angle, edge_noise = rng.uniform(0, 2 * np.pi), rng.normal(0, 12, (8, 8))
        edge_distance = (x - center[0]) * np.cos(angle) + (y - center[1]) * np.sin(angle)
        edge_distance = edge_distance + cv2.resize(edge_noise, size, interpolation=cv2.INTER_CUBIC)
        edge_distance -= rng.uniform(0, 0.7) * center.min()
        rgb[edge_distance > 0] = background
        tissue &= edge_distance < 0
    return rgb, tissue
