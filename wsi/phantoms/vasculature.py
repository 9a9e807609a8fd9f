"""Synthetic vessels as DAB amounts with instance labels, for training the vessel network.

Each scene samples its own style, from uniform and sparse to uneven and crowded. Sizes are in pixels
of 0.5 µm, and a typical wall has the amount 1.
"""

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.phantoms import canvas, vessel_shapes
from wsi.phantoms.vessel_shapes import sample_angle, sample_log_uniform
from wsi.types import Array

# Connected stain without separate lumina is one vessel, so solid vessels need this clearance.
_CLEARANCE = 6
_NOISE_SCALES = {"fine": 4, "patch": 12, "broad": 36}


class Vasculature:
    """A scene. `labels` holds vessel labels, and `cleared` the fraction of tissue they displace."""

    def __init__(self, side: int, rng: np.random.Generator) -> None:
        self.rng, self.box = rng, Box.from_shape((side, side))
        self.labels = np.zeros((side, side), np.int32)
        self.dab, self.cleared, self.blood, self._depth = np.zeros((4, side, side), np.float32)
        self._solid = np.zeros((side, side), np.bool_)
        self._noise = {
            key: canvas.generate_smooth_noise((side, side), scale_px, rng)
            for key, scale_px in _NOISE_SCALES.items()
        }
        self.count = 0
        self.unevenness = rng.choice([0, 0.5, 1, 1.3]) * rng.uniform(0.7, 1)
        self.irregularity = 0.02 + 0.16 * self.unevenness * rng.uniform(0.5, 1)
        self.thickness = sample_log_uniform(rng, 2.5, 6.5)
        self.caliber = sample_log_uniform(rng, 7, 22)
        self.solid_fraction = rng.choice([0.05, 0.3, 0.5, 0.85])
        self.empty_fraction = float(rng.choice([0, 0, 0.3, 0.7, 1]))

    def add_vessels(self) -> None:
        rng, area_mm2 = self.rng, self.labels.size * canvas.MPP**2 / 1e6
        if rng.random() < 0.04:
            self._add_capillary_network()
        if rng.random() < 0.08:
            self._add_crowded_vessels()
        for _ in range(rng.poisson(0.9)):
            self._add_vein()
        for _ in range(rng.poisson(0.6)):
            self._add_ring_cluster()
        for _ in range(round(sample_log_uniform(rng, 150, 2000) * area_mm2)):
            if rng.random() < self.solid_fraction:
                self._add_solid_vessel(self._sample_position())
            else:
                self._add_hollow_vessel(self._sample_position())

    def _add_hollow_vessel(self, center: Array) -> None:
        rng = self.rng
        radius = max(self.caliber * sample_log_uniform(rng, 0.5, 2), 6)
        if rng.random() < 0.25:
            mask = vessel_shapes.generate_tube(
                rng, radius * 0.65, sample_log_uniform(rng, 50, 320), self.irregularity
            )
        else:
            mask = vessel_shapes.generate_oval(
                rng, radius, sample_log_uniform(rng, 1, 1.8 + self.unevenness), self.irregularity
            )
        placed = self._place_vessel(mask, center, min(self._sample_wall_thickness(), radius / 2))
        # Vessels often occur in pairs and bundles.
        if placed and rng.random() < 0.3:
            offset = 2.1 * radius * np.exp(1j * sample_angle(rng))
            self._add_hollow_vessel(center + np.array([offset.real, offset.imag]))

    def _add_solid_vessel(self, center: Array) -> None:
        """Add a collapsed capillary, a single endothelial cell, or a tangentially cut wall."""
        rng = self.rng
        if (kind := rng.random()) < 0.5:
            mask = vessel_shapes.generate_tube(
                rng,
                sample_log_uniform(rng, 1.6, 7),
                sample_log_uniform(rng, 8, 220),
                self.irregularity,
            )
        else:
            radius = (
                sample_log_uniform(rng, 10, 20) if kind > 0.97 else sample_log_uniform(rng, 2.6, 10)
            )
            mask = vessel_shapes.generate_oval(
                rng, radius, sample_log_uniform(rng, 1, 3), self.irregularity * 1.4
            )
        self._place_vessel(mask, center, None)

    def _add_vein(self) -> None:
        rng = self.rng
        radius = sample_log_uniform(rng, 28, 130)
        if rng.random() < 0.3:
            mask = vessel_shapes.generate_tube(
                rng, radius / 2, sample_log_uniform(rng, 150, 500), self.irregularity
            )
        else:
            mask = vessel_shapes.generate_oval(
                rng, radius, sample_log_uniform(rng, 1, 2), self.irregularity
            )
        self._place_vessel(
            mask,
            self._sample_position(),
            self._sample_wall_thickness() * rng.uniform(1, 1.6),
            vein=True,
        )

    def _add_ring_cluster(self) -> None:
        """Add a lattice of rings, spaced from nearly touching to sharing their walls."""
        rng = self.rng
        radius = sample_log_uniform(rng, 8, 34)
        count = rng.integers(2, 11)
        wall = self._sample_wall_thickness()
        pitch = 2 * radius + rng.uniform(-1.5 * wall, 2)
        rows, columns = np.mgrid[:count, :count].reshape(2, -1) - count // 2
        square, hexagonal = columns + 1j * rows, columns + rows % 2 / 2 + 0.87j * rows
        positions = square if rng.random() < 0.5 else hexagonal
        positions = pitch * positions * np.exp(1j * sample_angle(rng) * rng.integers(2))
        disorder, origin = self.unevenness * rng.random(), self._sample_position()
        for position in rng.permutation(positions):
            size = radius * np.exp(rng.normal(0, 0.2 * disorder))
            mask = vessel_shapes.generate_oval(
                rng, size, 1 + 0.4 * disorder, self.irregularity * disorder
            )
            jitter = rng.normal(0, 0.2 * radius * disorder, 2)
            center = np.add(origin, (position.real, position.imag)) + jitter
            self._place_vessel(mask, center, min(wall, radius / 2.5), max_overlap=wall)

    def _add_crowded_vessels(self) -> None:
        """Add tightly packed vessels with polygonal outlines."""
        rng = self.rng
        wall = self._sample_wall_thickness() + 1
        corner = self._sample_position() - 150
        cells = np.pad(
            vessel_shapes.generate_voronoi_labels(rng, 320, sample_log_uniform(rng, 30, 72)), 8
        )
        for label in range(1, cells.max() + 1):
            cell = morphology.dilate_mask(cells == label, wall / 2)
            if not (box := Box.from_mask(cell).expand(2)).is_empty:
                center = corner + np.add(box[1::-1], np.divide(box.shape[::-1], 2))
                self._place_vessel(
                    cell[box.slices].astype(np.uint8), np.floor(center), wall, max_overlap=2 * wall
                )

    def _add_capillary_network(self) -> None:
        rng = self.rng
        mask = vessel_shapes.generate_network(
            rng,
            int(rng.integers(300, 600)),
            sample_log_uniform(rng, 100, 200),
            sample_log_uniform(rng, 4, 12),
        )
        self._place_vessel(mask, self._sample_position(), None)

    def _sample_position(self) -> Array:
        return self.rng.uniform(0, self.box.shape)

    def _sample_wall_thickness(self) -> float:
        return self.thickness * float(np.exp(self.rng.normal(0, 0.1 + 0.15 * self.unevenness)))

    def _place_vessel(
        self,
        mask: Array,
        center: Array,
        wall: float | None,
        max_overlap: float = 0,
        vein: bool = False,
    ) -> bool:
        """Draw the vessel `mask` if it fits, and return whether it did. `wall=None` is solid."""
        top, left = np.rint(center[::-1] - np.divide(mask.shape, 2)).astype(int)
        frame = Box.from_shape(mask.shape).translate(top, left)
        overlap = frame & self.box
        if overlap.is_empty or not mask[overlap.get_relative_slices(frame)].any():
            return False
        if not self._fit_mask(mask, frame, wall, max_overlap or self.rng.uniform(0, wall or 0)):
            return False
        depth = cv2.distanceTransform(mask, cv2.DIST_L2, 5)[overlap.get_relative_slices(frame)]
        window = overlap.slices
        self.count += 1
        self.labels[window][depth > self._depth[window]] = self.count
        np.maximum(self._depth[window], depth, out=self._depth[window])
        self._solid[window] |= (depth > 0) & (wall is None)
        amounts = (
            self._generate_solid_stain(depth, overlap)
            if wall is None
            else self._generate_wall_stain(depth, overlap, wall, vein)
        )
        # Some vessels are much fainter than the others, most often solid ones.
        is_faint = self.rng.random() < (0.1 if wall else 0.25) * self.unevenness
        faint = self.rng.uniform(0.35, 0.65) if is_faint else 1
        strength = faint * np.exp(self.rng.normal(0, 0.12 + 0.1 * self.unevenness))
        np.maximum(self.dab[window], amounts * strength, out=self.dab[window])
        return True

    def _fit_mask(self, mask: Array, frame: Box, wall: float | None, max_overlap: float) -> bool:
        """Remove occupied pixels from `mask`, and return whether a valid vessel remains."""
        around = frame.expand(_CLEARANCE) & self.box
        overlap = frame & self.box
        obstacles = self.labels[around.slices] > 0 if wall is None else self._solid[around.slices]
        dilated = cv2.dilate(obstacles.view(np.uint8), np.ones((2 * _CLEARANCE + 1,) * 2, np.uint8))
        visible_mask = mask[overlap.get_relative_slices(frame)]
        occupied = visible_mask & (self._depth[overlap.slices] > max_overlap)
        if (
            dilated[overlap.get_relative_slices(around)] & visible_mask
        ).any() or occupied.sum() > 0.25 * visible_mask.sum():
            return False
        visible_mask -= occupied
        return bool(cv2.connectedComponents(mask)[0] == 2)

    def _sample_noise(self, box: Box) -> tuple[Array, ...]:
        """Return fine, medium and coarse noise at random offsets, so that neighbors differ."""
        offset_limits = np.subtract(self.box.shape, box.shape) + 1
        corners = (np.asarray(self.rng.integers(0, offset_limits)) for _ in self._noise)
        boxes = (Box.from_shape(box.shape).translate(*corner) for corner in corners)
        return tuple(
            noise[window.slices] for noise, window in zip(self._noise.values(), boxes, strict=True)
        )

    def _generate_solid_stain(self, depth: Array, box: Box) -> Array:
        fine, patch, broad = self._sample_noise(box)
        amounts = np.exp(self.unevenness * (0.18 * fine + 0.28 * patch + 0.2 * broad))
        if self.rng.random() < 0.5 * self.unevenness:
            # A pale nucleus or a slit-like lumen, which does not split the vessel.
            amounts *= np.where((depth > 2.5) & (patch > self.rng.uniform(-1, 0.7)), 0.35, 1)
        elif self.rng.random() < 0.6 * self.unevenness:
            # Beaded stain: between its nuclei, endothelium is too thin to stain strongly.
            amounts *= np.where(patch < -0.7, self.rng.uniform(0.25, 0.5), 1)
        self.cleared[box.slices][depth > 0] = self.rng.uniform(0.3, 1)
        return amounts * (depth > 0)

    def _generate_wall_stain(self, depth: Array, box: Box, wall: float, vein: bool) -> Array:
        rng, unevenness = self.rng, self.unevenness
        fine, patch, broad = self._sample_noise(box)
        thickness = wall * np.exp(unevenness * (0.3 * patch + 0.2 * broad))
        amounts = (thickness + 1 - depth).clip(0, 1) * np.exp(
            unevenness * (0.2 * fine + 0.3 * patch)
        )
        is_empty = rng.random() < max(self.empty_fraction, 0.6 * vein)
        has_blood = is_empty and rng.random() < 0.2 + 0.5 * vein
        if rng.random() < 0.3 + 0.45 * vein:
            if vein and is_empty:
                # Wide gaps need an empty lumen, or one with blood, to be recognizable as one
                # vessel.
                min_offset = 0 if has_blood else 0.5
                amounts *= (4 * (broad + rng.uniform(min_offset, 1.2))).clip(
                    rng.uniform(0, 0.12), 1
                )
            else:
                amounts *= self._generate_wall_gaps(depth, 14 if vein else 7)
        if rng.random() < 0.45 * unevenness:
            # A tangentially cut wall appears as a broad, paler sheet.
            tangential = (depth < 14 * (broad - rng.uniform(-0.6, 0.6))) * np.exp(0.25 * fine)
            amounts = np.maximum(amounts, tangential * rng.uniform(0.3, 0.8))
        if rng.random() < 0.3 * unevenness:
            debris = (patch + 0.6 * fine - rng.uniform(1.2, 2.2)).clip(0, 0.8)
            amounts = np.maximum(amounts, debris)
        self.cleared[box.slices][depth > 0] = 1 if is_empty else max(rng.uniform(-0.5, 0.5), 0)
        if has_blood:
            self.blood[box.slices][(depth > thickness + 1) & (broad > -1)] = rng.uniform(0.4, 1)
        return amounts * (depth > 0)

    def _generate_wall_gaps(self, depth: Array, max_radius: int) -> Array:
        """Return a multiplier for the wall stain that is 1 except in a few random gaps."""
        retained = np.ones(depth.shape, np.float32)
        rim = np.argwhere((depth > 1) & (depth < 3))
        positions = self.rng.permutation(rim)
        gaps = min(self.rng.integers(1, 5), len(rim) // 50)
        for y, x in positions[:gaps].tolist():
            radius = int(self.rng.integers(3, max_radius))
            cv2.circle(retained, (x, y), radius, (self.rng.uniform(0, 0.2),), cv2.FILLED)
        return retained
