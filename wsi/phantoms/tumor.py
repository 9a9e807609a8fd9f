"""Schematic sections with a tumor in stroma, suitable only for testing the pipeline."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import shapely

from wsi.imaging import raster, stains
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas
from wsi.types import Array

_GLASS_MARGIN_PX = 60
_VESSEL_RADIUS_PX = 9
# The nuclei per mm², their semi-axes in pixels and their density, and the density of cytoplasm.
_APPEARANCE = {"Tumor": (3800, (11, 8), 0.45, 0.13), "Stroma": (900, (11, 3), 0.55, 0.07)}


@dataclass(frozen=True)
class TumorPhantom:
    rgb: Array
    compartments: dict[str, shapely.Geometry]
    """The true areas of "Tumor" and "Stroma", in pixels of 0.5 µm."""
    vessels: Array
    """The (x, y) center of each vessel."""


def generate_tumor_phantom(
    seed: int,
    shape: tuple[int, int] = (1600, 2000),
    *,
    stain: Literal["he", "cd31"] = "cd31",
    vessels_per_mm2: tuple[float, float] = (200, 60),
) -> TumorPhantom:
    """Generate a rectangle of tissue with a tumor that reaches its left edge.

    `vessels_per_mm2` is for the tumor and the stroma. It changes nothing but the vessels, which
    show only in "cd31"; so does `stain`.
    """
    rng = np.random.default_rng(seed)
    height, width = shape
    tissue = shapely.box(0, 0, width, height).buffer(-_GLASS_MARGIN_PX, join_style="mitre")
    tumor = _sample_tumor(shape, rng) & tissue
    compartments = {"Tumor": tumor, "Stroma": tissue - tumor}
    hematoxylin, eosin, dab = np.zeros((3, *shape), np.float32)
    for name, area in compartments.items():
        is_inside = raster.rasterize_geometry(area, Box.from_shape(shape))
        count, axes, density, cytoplasm = _APPEARANCE[name]
        hematoxylin[is_inside], eosin[is_inside] = cytoplasm, 0.5 - 2 * cytoplasm
        for center in _sample_points(area, count, rng):
            outline = canvas.create_ellipse(
                center, tuple(axes * rng.uniform(0.7, 1.1, 2)), rng.uniform(0, np.pi)
            )
            canvas.fill_polygon(hematoxylin, outline, density * rng.uniform(0.7, 1.3))
    texture = 1 + 0.2 * canvas.generate_smooth_noise(shape, 12, rng)
    vessels = _sample_vessels(compartments, vessels_per_mm2, np.random.default_rng([seed, 1]))
    for center in vessels:
        canvas.draw_polyline(
            dab, canvas.create_ellipse(center, (_VESSEL_RADIUS_PX,) * 2, 0), 0.9, 4
        )
    second_stain = (eosin * texture, stains.EOSIN) if stain == "he" else (dab, stains.DAB)
    rgb = canvas.render_rgb([(hematoxylin * texture, stains.HEMATOXYLIN), second_stain], rng)
    return TumorPhantom(rgb, compartments, vessels)


def _sample_tumor(shape: tuple[int, int], rng: np.random.Generator) -> shapely.Geometry:
    angles = np.linspace(0, 2 * np.pi, 120, endpoint=False)
    radii = 1 + sum(0.06 * np.cos(n * angles + rng.uniform(0, 2 * np.pi)) for n in (2, 3, 5))
    center = rng.uniform((0.25, 0.45), (0.3, 0.55))
    directions = np.c_[np.cos(angles), np.sin(angles)]
    return shapely.Polygon((center + 0.36 * np.c_[radii] * directions) * shape[::-1])


def _sample_points(area: shapely.Geometry, per_mm2: float, rng: np.random.Generator) -> Array:
    count = round(area.envelope.area * canvas.MPP**2 / 1e6 * per_mm2)
    points = rng.uniform(area.bounds[:2], area.bounds[2:], (count, 2))
    return points[shapely.contains_xy(area, *points.T)]


def _sample_vessels(
    compartments: dict[str, shapely.Geometry],
    per_mm2: tuple[float, float],
    rng: np.random.Generator,
) -> Array:
    """Return centers of vessels that touch neither each other nor the border of a compartment."""
    clearance = 2 * _VESSEL_RADIUS_PX
    centers = np.zeros((0, 2))
    for area, density in zip(compartments.values(), per_mm2, strict=True):
        stop = len(centers) + round(area.area * canvas.MPP**2 / 1e6 * density)
        for point in _sample_points(area.buffer(-clearance), 10 * density, rng):
            if len(centers) < stop and (np.hypot(*(centers - point).T) > 2 * clearance).all():
                centers = np.vstack([centers, point])
    return centers
