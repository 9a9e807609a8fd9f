"""Synthetic immunostained fields with ground truth and randomized laboratory conditions."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.phantoms import canvas
from wsi.phantoms.stain_mixtures import DUST, HEMATOXYLIN_RANGE, RED_RANGE
from wsi.phantoms.vasculature import Vasculature
from wsi.phantoms.vessel_shapes import sample_log_uniform
from wsi.types import Array

SIDE = 640
_SHAPE = SIDE, SIDE
# Extends to a grayer brown than the color tree's training data.
_DAB_RANGE = stains.DAB, (0.42, 0.61, 0.67)
_ERYTHROCYTE_COLOR = np.array([0.5, 0.52, 0.69])


class Immunostain(NamedTuple):
    rgb: Array
    labels: Array | None
    """The label of each vessel, including its lumen; None if the stain is nonvascular."""


def generate_vessel_field(rng: np.random.Generator, tissues: Sequence[Array] = ()) -> Immunostain:
    """Generate a field of vessels.

    `tissues` are optional real counterstain images for the background, with nuclei at about 1.
    """
    scene = Vasculature(SIDE, rng)
    negative = rng.random() < 0.04
    if not negative:
        scene.add_vessels()
    outside = scene.labels == 0
    hematoxylin = _generate_counterstain(rng, tissues) * (1 - scene.cleared)
    dab = np.maximum(
        scene.dab,
        _generate_background_dab(rng, scene, hematoxylin) * (1 - scene.cleared * ~outside),
    )
    layers = (
        [(0.12 * scene.blood * _generate_erythrocytes(rng), _ERYTHROCYTE_COLOR)]
        if scene.blood.any()
        else []
    )
    if rng.random() < 0.15:
        layers.append((_generate_pericytes(rng, scene.labels), _sample_color(rng, RED_RANGE)))
    strength = rng.uniform(0.1, 0.3) if negative else sample_log_uniform(rng, 0.25, 1.7)
    return Immunostain(_simulate_scan(rng, hematoxylin, dab * strength, layers), scene.labels)


def generate_cell_field(rng: np.random.Generator, tissues: Sequence[Array] = ()) -> Immunostain:
    """Generate a field with a nuclear, membranous or cytoplasmic marker, in cells or in sheets."""
    hematoxylin, dab = _generate_counterstain(rng, tissues), np.zeros(_SHAPE, np.float32)
    positive_area = canvas.generate_smooth_noise(
        _SHAPE, sample_log_uniform(rng, 40, 200), rng
    ) > rng.uniform(-1.2, 0.9)
    kind = rng.choice(
        ["real nuclei", "nuclei", "membranes", "cytoplasm"], p=[0.15, 0.25, 0.35, 0.25]
    )
    if kind == "real nuclei":
        positive = positive_area & (
            canvas.generate_smooth_noise(_SHAPE, 25, rng) > rng.uniform(-1, 0.7)
        )
        dab = (3 * morphology.apply_gaussian_filter(hematoxylin, 1) - 1.6).clip(0, 1.3) * positive
    else:
        pitch = sample_log_uniform(rng, 15, 32)
        lattice = np.mgrid[0:SIDE:pitch, 0:SIDE:pitch].reshape(2, -1).T
        jittered = lattice + rng.normal(0, 0.2 * pitch, lattice.shape)
        centers = jittered.clip(0, SIDE - 1).astype(int)
        positive = positive_area[*centers.T] & (
            rng.random(len(centers)) < sample_log_uniform(rng, 0.15, 2.5)
        )
        hematoxylin, dab = _draw_cells(rng, hematoxylin, centers[positive], pitch, str(kind))
    dab = dab * np.exp(rng.uniform(0, 0.3) * canvas.generate_smooth_noise(_SHAPE, 5, rng))
    return Immunostain(
        _simulate_scan(rng, hematoxylin, dab * sample_log_uniform(rng, 0.35, 1.7), []), None
    )


def _draw_cells(
    rng: np.random.Generator, hematoxylin: Array, centers: Array, pitch: float, kind: str
) -> tuple[Array, Array]:
    cells, nuclei, strength = np.zeros((3, *_SHAPE), np.float32)
    for label, center in enumerate(centers[:, ::-1], 1):
        radius, angle = pitch * rng.uniform(0.5, 0.75), rng.uniform(0, np.pi)
        outline = canvas.create_ellipse(center, (radius, radius * rng.uniform(0.7, 1)), angle)
        canvas.fill_polygon(cells, outline, label)
        canvas.fill_polygon(strength, outline, sample_log_uniform(rng, 0.5, 1.3))
    for center in centers[:, ::-1]:
        radius = min(0.36 * pitch, 10) * rng.uniform(0.8, 1.25)
        outline = canvas.create_ellipse(
            center, (radius, radius * rng.uniform(0.65, 1)), rng.uniform(0, np.pi)
        )
        canvas.fill_polygon(nuclei, outline, rng.uniform(0.6, 1.2))
    if kind == "nuclei":
        return hematoxylin * np.where(nuclei > 0, 0.4, 1).astype(np.float32), nuclei
    dab = strength * (nuclei == 0)
    if kind == "membranes":
        membrane = cv2.morphologyEx(
            cells, cv2.MORPH_GRADIENT, morphology.make_disk(rng.uniform(1, 2.3))
        )
        dab = np.maximum(dab * rng.uniform(0, 0.5), strength * (membrane > 0))
    return np.where(cells > 0, 0.15 + nuclei * rng.uniform(0.5, 1), hematoxylin), dab


def _generate_counterstain(rng: np.random.Generator, tissues: Sequence[Array]) -> Array:
    if rng.random() < 0.06:
        # A counterstain with no visible nuclei.
        return 0.4 + 0.04 * canvas.generate_smooth_noise(_SHAPE, 2, rng)
    if len(tissues) and rng.random() < 0.8:
        template = np.rot90(tissues[int(rng.integers(len(tissues)))], int(rng.integers(4)))
        hematoxylin = np.pad(
            template, [(0, max(SIDE - side, 0)) for side in template.shape], "reflect"
        )
        hematoxylin = hematoxylin[:SIDE, :SIDE].astype(np.float32) ** rng.uniform(0.7, 1.3)
    else:
        hematoxylin = rng.uniform(0.1, 0.35) * (
            1 + rng.uniform(0, 0.3) * canvas.generate_smooth_noise(_SHAPE, 14, rng)
        )
        canvas.scatter_nuclei(hematoxylin, sample_log_uniform(rng, 500, 6000), 1, rng)
    # Glands, fat and tears are empty like a lumen, but have no wall.
    holes = canvas.generate_smooth_noise(
        _SHAPE, sample_log_uniform(rng, 30, 120), rng
    ) > rng.uniform(1, 3)
    return hematoxylin.clip(0) * ~holes


def _generate_background_dab(
    rng: np.random.Generator, scene: Vasculature, hematoxylin: Array
) -> Array:
    """Generate nonvascular DAB: background, stromal fibers, diffusion around walls, and specks."""
    patch_noise = canvas.generate_smooth_noise(_SHAPE, sample_log_uniform(rng, 8, 80), rng).clip(0)
    dab = sample_log_uniform(rng, 0.01, 0.12) * (
        patch_noise + rng.random() * np.minimum(3 * hematoxylin, 1)
    )
    if rng.random() < 0.5 * scene.unevenness:
        fiber_weight = (canvas.generate_smooth_noise(_SHAPE, 110, rng) + rng.uniform(-0.5, 1)).clip(
            0, 1
        )
        fibers = np.exp(
            -(
                (canvas.generate_smooth_noise(_SHAPE, sample_log_uniform(rng, 10, 30), rng) / 0.22)
                ** 2
            )
        )
        texture = (
            0.5
            + 0.4 * canvas.generate_smooth_noise(_SHAPE, 5, rng)
            + 0.4 * canvas.generate_smooth_noise(_SHAPE, 20, rng)
        ).clip(0)
        diffusion = morphology.apply_gaussian_filter(
            scene.labels > 0, rng.uniform(2, 8)
        ) * rng.uniform(0, 2.5)
        dab += (
            sample_log_uniform(rng, 0.12, 0.45)
            * texture
            * (fiber_weight * fibers + diffusion * (scene.labels == 0))
        )
    for center in rng.uniform(0, SIDE, (rng.poisson(sample_log_uniform(rng, 2, 30)), 2)):
        speck = canvas.create_ellipse(center, (rng.uniform(0.5, 2),) * 2, 0)
        canvas.fill_polygon(dab, speck, rng.uniform(0.3, 1))
    return dab


def _generate_erythrocytes(rng: np.random.Generator) -> Array:
    """Generate the refractile rims by which unstained erythrocytes are visible."""
    return np.exp(-((canvas.generate_smooth_noise(_SHAPE, 7, rng) / 0.45) ** 2)) * rng.uniform(
        0.8, 3
    )


def _generate_pericytes(rng: np.random.Generator, labels: Array) -> Array:
    mature = (rng.random(labels.max() + 1) < rng.random())[labels] & (labels > 0)
    pericyte_mask = morphology.dilate_mask(mature, rng.uniform(3, 7)) & (
        canvas.generate_smooth_noise(_SHAPE, 30, rng) > -0.8
    )
    red = pericyte_mask.astype(np.float32)
    for center in rng.uniform(0, SIDE, (20, 2)):
        canvas.fill_polygon(
            red, canvas.create_ellipse(center, (rng.uniform(8, 35), 3), rng.uniform(0, np.pi)), 1
        )
    return red * (labels == 0) * np.float32(rng.uniform(0.5, 1))


def _sample_color(
    rng: np.random.Generator, endpoints: tuple[Sequence[float] | Array, ...]
) -> Array:
    first, last = np.array(endpoints)
    return first + rng.random() * (last - first) + rng.normal(0, 0.015, 3)


def _simulate_scan(
    rng: np.random.Generator,
    hematoxylin: Array,
    dab: Array,
    extra_layers: list[tuple[Array, Array]],
) -> Array:
    """Render to RGB with random stain colors, optics and JPEG quality."""
    layers = [
        (hematoxylin * sample_log_uniform(rng, 0.12, 0.9), _sample_color(rng, HEMATOXYLIN_RANGE)),
        (dab, _sample_color(rng, _DAB_RANGE)),
        *extra_layers,
    ]
    if rng.random() < 0.2:
        dust = np.zeros(_SHAPE, np.float32)
        for center in rng.uniform(0, SIDE, (5, 2)):
            grain = canvas.create_ellipse(center, tuple(rng.uniform(2, 10, 2)), 0)
            canvas.fill_polygon(dust, grain, rng.uniform(0.5, 2))
        layers.append((morphology.apply_gaussian_filter(dust, rng.uniform(0.5, 3)), DUST))
    rgb = canvas.render_rgb([(amounts.astype(np.float32), color) for amounts, color in layers], rng)
    flare = 0.12 * rng.random() ** 2
    rgb = cv2.convertScaleAbs(rgb, alpha=1 - flare, beta=flare * canvas.GLASS[0])
    rgb = cv2.GaussianBlur(rgb, (0, 0), sample_log_uniform(rng, 0.3, 1.3))
    jpeg = cv2.imencode(
        ".jpg", rgb[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 96))]
    )
    return np.ascontiguousarray(cv2.imdecode(jpeg[1], cv2.IMREAD_COLOR)[..., ::-1])
