"""Simulated immunostain pixels, labeled by the amount of each stain."""

import numpy as np

from wsi.imaging import stains
from wsi.types import Array

# The endpoints of each stain's color range: gray-blue to violet, and scarlet to magenta.
HEMATOXYLIN_RANGE = (0.66, 0.61, 0.44), (0.62, 0.73, 0.29)
RED_RANGE = (0.18, 0.78, 0.60), (0.27, 0.87, 0.42)
# Yellow-brown to dark brown.
_DAB_RANGE = stains.DAB, (0.40, 0.60, 0.69)
DUST = np.array([0.58, 0.58, 0.57])


def generate_stain_mixtures(count: int, seed: int) -> tuple[Array, Array]:
    """Return (`count`, 3) RGB values on a white background, and the class name of each."""
    rng = np.random.default_rng(seed)

    def sample_amounts(probability: float, mean: float) -> Array:
        return (rng.random(count) < probability) * rng.exponential(mean, count)

    blue = sample_amounts(0.9, 0.3)
    brown = sample_amounts(0.45, 0.7)
    red = sample_amounts(0.35, 0.55)
    dust = sample_amounts(0.05, 0.7)
    # Dark dust is indistinguishable from saturated DAB unless it is black, so make it black.
    dust[dust > 0.9] += 1
    blue, brown, red = (amount * (dust == 0) for amount in (blue, brown, red))
    densities = dust[:, None] * DUST
    for amount, (first, last) in ((blue, HEMATOXYLIN_RANGE), (brown, _DAB_RANGE), (red, RED_RANGE)):
        color = first + rng.random((count, 1)) * np.subtract(last, first)
        densities = densities + amount[:, None] * (color + rng.normal(0, 0.02, (count, 3)))
    # Stray light keeps the darkest stains above zero intensity.
    flare = 0.17 * rng.random((count, 1)) ** 1.5 * rng.uniform(0.9, (1.2, 1.1, 1.3), (count, 3))
    flare[dust > 0] /= 4
    rgb = 255 * (flare + (1 - flare) * 10.0**-densities) + rng.normal(0, 1.5, (count, 3))
    names = np.select(
        [
            (brown > 0.14) & (brown > 0.55 * red) & (brown > 0.55 * blue),
            (red > 0.2) & (red > 0.8 * blue),
            blue + dust + brown + red > 0.14,
        ],
        ["brown", "red", "blue"],
        "white",
    )
    return rgb.clip(0, 255).astype(np.uint8), names
