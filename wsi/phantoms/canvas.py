"""Drawing on planes of stain amounts, rendering them to RGB, and saving the result as a slide."""

from functools import lru_cache

import cv2
import numpy as np
import tifffile

from wsi.imaging import stains
from wsi.types import Array, Location

MPP = 0.5
GLASS = (246.0, 245.0, 247.0)
_SUBPIXEL_BITS = 4
# Densities take 12 bytes per pixel, several times over, so they are rendered in bands.
_BAND_ROWS = 128


def create_ellipse(
    center: Array, axes: tuple[float, float], angle: float, arc: tuple[float, float] = (0, 1)
) -> Array:
    """Return (x, y) points on an ellipse, over the range `arc` in fractions of a turn."""
    cosines, sines = _sample_arc(arc)
    points = (axes[0] * cosines + 1j * axes[1] * sines) * np.exp(1j * angle)
    return points.view(np.float64).reshape(-1, 2) + center


@lru_cache(maxsize=16)
def _sample_arc(arc: tuple[float, float]) -> tuple[Array, Array]:
    angles = 2 * np.pi * np.linspace(*arc, 40)
    return np.cos(angles), np.sin(angles)


def _to_fixed_point(points: Array) -> list[Array]:
    return [np.rint((points - 0.5) * 2**_SUBPIXEL_BITS).astype(np.int32)]


def fill_polygon(plane: Array, points: Array, amount: float) -> None:
    cv2.fillPoly(plane, _to_fixed_point(points), (amount,), shift=_SUBPIXEL_BITS)


def draw_polyline(plane: Array, points: Array, amount: float, width: float) -> None:
    cv2.polylines(
        plane, _to_fixed_point(points), False, (amount,), round(width), shift=_SUBPIXEL_BITS
    )


def generate_smooth_noise(
    shape: tuple[int, ...], scale_px: float, rng: np.random.Generator
) -> Array:
    """Return smooth noise with a standard deviation near 1 and a feature size of `scale_px`."""
    coarse = rng.standard_normal(
        (int(shape[0] / scale_px) + 2, int(shape[1] / scale_px) + 2), np.float32
    )
    return cv2.resize(coarse, shape[1::-1], interpolation=cv2.INTER_CUBIC)


def scatter_nuclei(plane: Array, per_mm2: float, amount: float, rng: np.random.Generator) -> None:
    count = round(plane.size * MPP**2 / 1e6 * per_mm2)
    for center in rng.uniform(0, plane.shape[::-1], (count, 2)):
        axes = rng.uniform(5.5, 8.5), rng.uniform(4, 6)
        fill_polygon(
            plane,
            create_ellipse(center, axes, rng.uniform(0, np.pi)),
            amount * rng.uniform(0.7, 1.3),
        )


def render_rgb(
    layers: list[tuple[Array, Array]], rng: np.random.Generator, *, overwrite: bool = False
) -> Array:
    """Render (amounts, stain vector) `layers` to RGB, with texture, blur and noise.

    With `overwrite`, the float32 amounts are modified, which halves the memory.
    """
    shape = layers[0][0].shape
    layers = [(_add_texture(amounts, rng, overwrite), color) for amounts, color in layers]
    rgb = np.empty((*shape, 3), np.uint8)
    for top in range(0, shape[0], _BAND_ROWS):
        rows = slice(top, top + _BAND_ROWS)
        densities = np.zeros(rgb[rows].shape, np.float32)
        for amounts, color in layers:
            densities += cv2.merge([amounts[rows] * np.float32(factor) for factor in color])
        densities += 0.002 * rng.standard_normal((*densities.shape[:2], 1), np.float32)
        rgb[rows] = stains.convert_density_to_rgb(densities, GLASS)
    return rgb


def _add_texture(amounts: Array, rng: np.random.Generator, overwrite: bool) -> Array:
    textured = generate_smooth_noise(amounts.shape, 2.5, rng)
    textured *= 0.14
    textured += 1
    textured *= amounts
    return cv2.GaussianBlur(textured, (0, 0), 0.7, dst=amounts if overwrite else textured)


def save_slide(path: Location, rgb: Array, mpp: float = MPP, quality: int = 85) -> None:
    """Write `rgb` to `path` as a tiled, JPEG-compressed TIFF pyramid."""
    with tifffile.TiffWriter(path) as tiff:
        for level in range(3):
            tiff.write(
                rgb,
                tile=(256, 256),
                compression="jpeg",
                compressionargs={"level": quality},
                resolution=(1e4 / (mpp * 4**level),) * 2,
                resolutionunit="centimeter",
                subfiletype=int(level > 0),
                metadata=None,
            )
            if min(rgb.shape[:2]) < 512:
                break
            size = rgb.shape[1] // 4, rgb.shape[0] // 4
            rgb = cv2.resize(rgb[: 4 * size[1], : 4 * size[0]], size, interpolation=cv2.INTER_AREA)
