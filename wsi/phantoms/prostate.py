"""Schematic H&E images of each Gleason pattern, suitable only for testing the pipeline."""

import numpy as np

from wsi.imaging import stains
from wsi.phantoms import canvas
from wsi.types import Array

# Gland spacing, lumen radius and epithelium thickness in pixels, and the scale of nuclei.
_GLANDS = {
    "benign": (230, 60, 34, 1.0),
    "3": (105, 17, 24, 1.15),
    "4": (62, 8, 30, 1.25),
    "5": (70, 0, 52, 1.4),
}


def generate_prostate_phantom(
    pattern: str, shape: tuple[int, int], seed: int, *, round_core: bool = False
) -> Array:
    rng = np.random.default_rng(seed)
    spacing, lumen, wall, size = _GLANDS[pattern]
    eosin = (0.42 + 0.09 * canvas.generate_smooth_noise(shape, 7, rng)).astype(np.float32)
    hematoxylin = np.full(shape, 0.06, np.float32)
    canvas.scatter_nuclei(hematoxylin, 700, 0.7, rng)
    lattice = np.mgrid[0 : shape[1] + spacing : spacing, 0 : shape[0] + spacing : spacing]
    lattice = lattice.reshape(2, -1).T
    glands = [
        (center, lumen * rng.uniform(0.7, 1.2), rng.uniform(1, 1.3), rng.uniform(0, np.pi))
        for center in lattice + rng.normal(0, spacing / 9, lattice.shape)
    ]
    for center, radius, aspect_ratio, angle in glands:
        outline = canvas.create_ellipse(
            center, (radius * aspect_ratio + wall, radius + wall), angle
        )
        canvas.fill_polygon(eosin, outline, 0.24)
        canvas.fill_polygon(hematoxylin, outline, 0.13)
    for center, radius, aspect_ratio, angle in glands:
        count = int(2 * np.pi * (radius + 0.7 * wall) / (15 * size))
        for turn in (np.arange(count) + rng.normal(0, 0.1, count)) / count:
            depth = wall * (0.7 if lumen > 10 else np.sqrt(rng.uniform(0.1, 0.8)))
            ring_axes = radius * aspect_ratio + depth, radius + depth
            position = canvas.create_ellipse(center, ring_axes, angle, (turn, turn))[0]
            axes = size * rng.uniform(5.5, 7), size * rng.uniform(4.5, 5.5)
            nucleus = canvas.create_ellipse(position, axes, angle + 2 * np.pi * turn)
            canvas.fill_polygon(hematoxylin, nucleus, rng.uniform(0.6, 0.9))
        if lumen:
            outline = canvas.create_ellipse(center, (radius * aspect_ratio, radius), angle)
            canvas.fill_polygon(eosin, outline, 0)
            canvas.fill_polygon(hematoxylin, outline, 0)
    if round_core:
        rows, columns = np.ogrid[: shape[0], : shape[1]]
        outside = np.hypot(rows - shape[0] / 2, columns - shape[1] / 2) > min(shape) / 2 - 4
        eosin[outside] = hematoxylin[outside] = 0
    return canvas.render_rgb([(hematoxylin, stains.HEMATOXYLIN), (eosin, stains.EOSIN)], rng)


def assemble_tma(
    cores: list[list[Array | None]], pitch: int, glass: tuple[float, ...] = canvas.GLASS
) -> Array:
    """Arrange the images of `cores` on a grid of `pitch` pixels. None is an empty position."""
    margin = pitch // 4
    slide = np.empty((len(cores) * pitch + margin, len(cores[0]) * pitch + margin, 3), np.uint8)
    slide[:] = np.array(glass, np.uint8)
    for row, row_cores in enumerate(cores):
        for column, core in enumerate(row_cores):
            if core is not None:
                height, width = core.shape[:2]
                top = row * pitch + (pitch + margin - height) // 2
                left = column * pitch + (pitch + margin - width) // 2
                slide[top : top + height, left : left + width] = core
    return slide
