"""Synthetic immunostained tissue with vessels and with structures that resemble them."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import shapely

from wsi.imaging import morphology, stains
from wsi.phantoms import canvas
from wsi.types import Array

_MARGIN_PX = 40
_CLEARANCE_PX = 16


@dataclass(frozen=True)
class VesselPhantom:
    rgb: Array
    centers: Array
    """An (x, y) point on each vessel."""
    mature: Array
    mature_walls: Array
    """The mask of the walls of mature vessels."""
    tissue_mm2: float

    def label_subimages(self, corners: Array, size: int) -> Array:
        """Label each subimage: 1 with a mature vessel, 0 with none, -1 with under 100 px of one."""
        wall_pixels = np.array(
            [self.mature_walls[r : r + size, c : c + size].sum() for r, c in corners]
        )
        return np.select([wall_pixels >= 100, wall_pixels == 0], [1, 0], -1)


class _Scene:
    def __init__(self, shape: tuple[int, int], seed: int) -> None:
        self.rng, self.shape = np.random.default_rng(seed), shape
        self.dab, self.red = (np.zeros(shape, np.float32) for _ in range(2))
        self.lumen, self.mature_walls, self.occupied = np.zeros((3, *shape), np.uint8)
        self.centers: list[Array] = []
        self.mature: list[bool] = []

    def add_structures(self, per_mm2: float, area_mm2: float, coverage: float) -> None:
        """Add one very long vessel, then as many others as fit, then nonvascular structures."""
        target_count = round(per_mm2 * area_mm2)
        for _ in range(12 * target_count):
            if len(self.centers) >= target_count:
                break
            mature = bool(self.rng.random() < coverage)
            if not self.centers:
                self.add_strand(0.7 * min(self.shape), mature)
            elif self.rng.random() < 0.2:
                self.add_strand(self.rng.uniform(15, 120), mature)
            else:
                self.add_rings(mature)
        for _ in range(round(100 * area_mm2)):
            self.add_speck()
            self.add_myofibroblast()

    def reserve_path(self, points: Array, width: float) -> bool:
        """Reserve the area along `points` if it is unoccupied, and return whether it was."""
        densified = shapely.LineString(points).segmentize(4)
        columns, rows = shapely.get_coordinates(densified).astype(int).T
        bottom, right = self.shape
        edge_distance = min(rows.min(), columns.min(), bottom - rows.max(), right - columns.max())
        if edge_distance < _MARGIN_PX + width or self.occupied[rows, columns].any():
            return False
        canvas.draw_polyline(self.occupied, points, 1, width + 2 * _CLEARANCE_PX + 16)
        return True

    def sample_position(self) -> Array:
        return self.rng.uniform(0, self.shape[::-1])

    def add_vessel(
        self, center: Array, wall: list[Array], pericyte_path: Array, width: float, mature: bool
    ) -> None:
        if mature:
            canvas.draw_polyline(self.red, pericyte_path, self.rng.uniform(0.6, 1.0), width + 9)
        amount = self.rng.uniform(0.75, 1.2)
        for piece in wall:
            canvas.draw_polyline(self.dab, piece, amount, width)
            if mature:
                canvas.draw_polyline(self.mature_walls, piece, 1, width)
        self.centers.append(center)
        self.mature.append(mature)

    def add_rings(self, mature: bool) -> None:
        """Add one ring or two touching rings, whose walls may have gaps."""
        rng = self.rng
        center, angle, width = self.sample_position(), rng.uniform(0, np.pi), rng.uniform(3, 5)
        minor = rng.uniform(8, 22)
        major = minor * rng.uniform(1, 1.7)
        shapes = [(center, (major, minor))]
        if rng.random() < 0.2:
            second_radius = rng.uniform(9, 20)
            center_distance = major + second_radius + width * rng.uniform(0.3, 1)
            shapes.append(
                (
                    center + center_distance * np.array([np.cos(angle), np.sin(angle)]),
                    (second_radius, second_radius),
                )
            )
        if not self.reserve_path(
            np.vstack([canvas.create_ellipse(c, axes, angle) for c, axes in shapes]), width
        ):
            return
        for ring_center, axes in shapes:
            breaks, start = rng.choice([0, 1, 2, 3], p=[0.65, 0.15, 0.15, 0.05]), rng.random()
            gap = (width + rng.uniform(2, 7)) / (np.pi * sum(axes)) * (breaks > 0)
            cuts = start + np.linspace(0, 1, max(int(breaks), 1) + 1)
            wall = [
                canvas.create_ellipse(ring_center, axes, angle, (a + gap, b))
                for a, b in pairwise(cuts)
            ]
            outline = canvas.create_ellipse(ring_center, axes, angle)
            canvas.fill_polygon(self.lumen, outline, 1)
            canvas.fill_polygon(self.occupied, outline, 1)
            pericyte_path = canvas.create_ellipse(
                ring_center, axes, angle, (0, rng.uniform(0.6, 1))
            )
            self.add_vessel(ring_center, wall, pericyte_path, width, mature)

    def sample_path(self, length: float, bend: float) -> Array:
        headings = (
            self.rng.uniform(0, 2 * np.pi) + self.rng.normal(0, bend, int(length / 10) + 2).cumsum()
        )
        return self.sample_position() + 10 * np.c_[np.cos(headings), np.sin(headings)].cumsum(0)

    def add_strand(self, length: float, mature: bool) -> None:
        """Add a longitudinally cut or collapsed vessel, with no lumen."""
        path = self.sample_path(length, 0.03 if length > 200 else 0.15)
        width = self.rng.uniform(6, 10)
        if self.reserve_path(path, width):
            self.add_vessel(path[len(path) // 2], [path], path, width, mature)

    def add_myofibroblast(self) -> None:
        if self.reserve_path(path := self.sample_path(self.rng.uniform(20, 70), 0.15), 6):
            canvas.draw_polyline(self.red, path, self.rng.uniform(0.6, 1.0), self.rng.uniform(3, 7))

    def add_speck(self) -> None:
        outline = canvas.create_ellipse(self.sample_position(), (self.rng.uniform(0.5, 2),) * 2, 0)
        if self.reserve_path(outline, 1):
            canvas.fill_polygon(self.dab if self.rng.random() < 0.7 else self.red, outline, 0.9)


def generate_vessel_phantom(
    seed: int,
    shape: tuple[int, int] = (2000, 2400),
    *,
    per_mm2: float = 150,
    coverage: float | None = 0.5,
) -> VesselPhantom:
    """Generate tissue with about `per_mm2` vessels per mm².

    `coverage` is the fraction of vessels with pericytes; None generates a single stain.
    """
    scene = _Scene(shape, seed)
    rng, inner = scene.rng, (shape[0] - 2 * _MARGIN_PX, shape[1] - 2 * _MARGIN_PX)
    area_mm2 = inner[0] * inner[1] * canvas.MPP**2 / 1e6
    scene.add_structures(per_mm2, area_mm2, coverage or 0)
    hematoxylin = 0.09 * (1 + 0.25 * canvas.generate_smooth_noise(shape, 14, rng))
    canvas.scatter_nuclei(hematoxylin, 2500, 0.5, rng)
    stroma = np.pad(np.ones(inner, np.bool_), _MARGIN_PX) & (scene.lumen == 0) & (scene.dab == 0)
    scene.dab += 0.05 * canvas.generate_smooth_noise(shape, 40, rng).clip(0) * stroma
    scene.red = morphology.apply_gaussian_filter(scene.red, 0.4) * (stroma & (coverage is not None))
    hematoxylin *= stroma & (scene.red < 0.1)
    layers: list[tuple[Array, Array]] = [
        (hematoxylin, stains.HEMATOXYLIN),
        (scene.dab, stains.DAB),
        (scene.red, stains.FAST_RED),
    ]
    centers = np.array(scene.centers).reshape(-1, 2)
    return VesselPhantom(
        canvas.render_rgb(layers, rng, overwrite=True),
        centers,
        np.array(scene.mature),
        scene.mature_walls > 0,
        area_mm2,
    )


def generate_ring_phantom(
    centers: Array, shape: tuple[int, int], diameter_um: float = 20
) -> VesselPhantom:
    """Generate equal rings, which may touch, at the (x, y) `centers` on a fixed background."""
    rng, radius = np.random.default_rng(0), diameter_um / canvas.MPP / 2 - 2
    hematoxylin = np.full(shape, 0.1, np.float32)
    canvas.scatter_nuclei(hematoxylin, 2500, 0.5, rng)
    dab = np.zeros(shape, np.float32)
    for center in centers:
        outline = canvas.create_ellipse(center, (radius, radius), 0)
        canvas.fill_polygon(hematoxylin, outline, 0)
        canvas.draw_polyline(dab, outline, 0.9, 4)
    rgb = canvas.render_rgb([(hematoxylin, stains.HEMATOXYLIN), (dab, stains.DAB)], rng)
    empty_maturity = np.zeros(len(centers), np.bool_), np.zeros(shape, np.bool_)
    return VesselPhantom(rgb, centers, *empty_maturity, hematoxylin.size * canvas.MPP**2 / 1e6)
