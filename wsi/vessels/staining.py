"""Estimation of a slide's stain type and intensity from a sample of its pixels.

The network's input is DAB and counterstain, each relative to the slide's reference density, so it
is independent of a laboratory's hues and staining times.
"""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.types import Array
from wsi.vessels import colors, defocus
from wsi.vessels.colors import BLUE, BROWN, RED, Palette
from wsi.vessels.parameters import VesselParameters

# Ratio of DAB's red to blue optical density: typical, and maximum.
_DAB_RED_PER_BLUE, _MAX_DAB_RED_PER_BLUE = 0.45, 0.75
_HEMATOXYLIN_BLUE_PER_RED = 0.3, 0.75
# Maximum DAB density of a color that is not classified as brown, which may be dust.
_MAX_TRACE_DAB = 0.1
_MIN_COUNTERSTAIN_OD = 0.06
# Maximum counterstain under a wall, as a fraction of the slide's nuclear density.
_MAX_COUNTERSTAIN_UNDER_WALL = 0.5
# Upper bound of the reference wall density, so that thin walls are detected beside dense ones.
_MAX_WALL_OD = 1.0
# A slide is negative if its wall density is below this fraction of `min_wall_density`.
_NEGATIVE_FRACTION = 0.65
# Minimum area of a second stain, relative to the sample area and to the brown area.
_MIN_RED_FRACTION, _MIN_RED_TO_BROWN = 0.001, 0.015
# A red component with a larger brown fraction of its border is the dense center of DAB.
_MAX_BROWN_BORDER = 0.65
# Minimum green density of a red chromogen that the other stains do not explain: absolute, and
# relative.
_MIN_RED_EXCESS, _MIN_RED_EXCESS_FRACTION = 0.06, 0.2
_MIN_DAB_BLUE_PER_GREEN = 0.92
_LEVEL_DENSITIES = colors.compute_level_densities(np.arange(colors.LEVELS)[:, None])[:, 0]


@dataclass(frozen=True)
class Staining:
    palette: Palette
    """The color tree's unmodified classes, from which subimage features are computed."""
    double: bool
    """Whether a red chromogen is present."""
    negative: bool
    """Whether DAB is almost absent."""
    amounts_table: Array

    def compute_amounts(self, rgb: Array) -> Array:
        """Return (y, x, 2): DAB and counterstain, as encoded multiples of the reference density."""
        return colors.look_up_pairs(rgb, self.palette.gains, self.amounts_table)


def encode_amount(multiple: Array | float) -> Array:
    """Encode a `multiple` of the reference density as a byte, with 1 mapped to 128.

    The encoding has the highest resolution for faint stain and never saturates.
    """
    return np.rint(255 * np.divide(multiple, np.add(multiple, 1))).astype(np.uint8)


def decode_amount(byte: Array) -> Array:
    return byte / np.maximum(255 - byte.astype(np.float32), 0.5)


def downsample_by_two(image: Array, out: Array | None = None) -> Array:
    """Return the mean of each 2 x 2 block of `image`. A trailing odd row or column is dropped.

    If `out` is given, the result is written to it.
    """
    size = image.shape[1] // 2, image.shape[0] // 2
    if 0 in size:
        return image[: size[1], : size[0]]
    return cv2.resize(image[: 2 * size[1], : 2 * size[0]], size, out, interpolation=cv2.INTER_AREA)


def estimate_staining(
    sample: Array,
    glass: Array,
    classes: Array,
    parameters: VesselParameters,
    excess_blur_um: float = 0,
) -> Staining:
    """Estimate the staining of `sample` (RGB at 0.5 µm) with the color table `classes`.

    `excess_blur_um` is removed first, since blur lowers the density of thin walls.
    """
    sample = defocus.restore_focus(downsample_by_two(sample), excess_blur_um)
    densities = stains.compute_density(sample, glass)
    palette = colors.create_palette(classes, glass)
    has_red = parameters.stain == "double" or _has_red_chromogen(
        colors.classify_pixels(sample, palette), densities
    )
    classes = _reclassify_dense_dab(classes, has_red)
    pixel_classes = colors.classify_pixels(sample, palette._replace(table=classes.ravel()))

    red, blue = densities[..., 0], densities[..., 2]
    blue_per_red = _estimate_blue_per_red(red[pixel_classes == BLUE], blue[pixel_classes == BLUE])
    nuclear_density = _estimate_nuclear_density(
        _compute_counterstain(red, blue, blue_per_red)[pixel_classes != BROWN]
    )
    dab = _compute_dab(red, blue, pixel_classes, blue_per_red, nuclear_density)
    wall_density = _estimate_wall_density(
        dab[pixel_classes == BROWN], pixel_classes.size, parameters.min_wall_density
    )

    # Repeat the computation for every color of the lookup table.
    red, blue = _LEVEL_DENSITIES[:, None, None], _LEVEL_DENSITIES
    dab = _compute_dab(red, blue, classes, blue_per_red, nuclear_density)
    counterstain = np.broadcast_to(_compute_counterstain(red, blue, blue_per_red), dab.shape)
    multiples = (
        dab / max(min(wall_density, _MAX_WALL_OD), parameters.min_wall_density),
        counterstain / nuclear_density,
    )
    return Staining(
        palette,
        double=has_red and parameters.stain != "single",
        negative=wall_density < _NEGATIVE_FRACTION * parameters.min_wall_density,
        amounts_table=encode_amount(np.stack(multiples, -1)),
    )


def _has_red_chromogen(classes: Array, densities: Array) -> bool:
    """Return whether the red pixels of `classes` are a second chromogen.

    DAB appears red where it is densest, and mauve where its edge overlaps hematoxylin. A second
    chromogen is not enclosed by brown, not confined to its edge, and not a violet counterstain.
    """
    red, brown = classes == RED, classes == BROWN
    if not red.any():
        return False
    count, patches = cv2.connectedComponents(red.view(np.uint8))
    border = morphology.dilate_mask(red, 1) & ~red
    adjacent_labels = cv2.dilate(patches.astype(np.float32), morphology.make_disk(1))[
        border
    ].astype(np.intp)
    enclosed = np.bincount(adjacent_labels, brown[border] - _MAX_BROWN_BORDER, count) > 0
    chromogen = red & ~enclosed[patches] & ~morphology.dilate_mask(brown, 1)
    chromogen &= _has_excess_red(densities[brown | (classes == BLUE)], densities)
    area = morphology.remove_small_objects(chromogen, 4).sum()
    return bool(area > max(_MIN_RED_FRACTION * red.size, _MIN_RED_TO_BROWN * brown.sum()))


def _has_excess_red(reference_densities: Array, densities: Array) -> Array:
    """Return where the green density exceeds a linear fit to the slide's blue and brown pixels."""
    references = np.vstack([reference_densities[::5], stains.HEMATOXYLIN, stains.DAB])
    weights = np.linalg.lstsq(references[:, ::2], references[:, 1])[0]
    excess = densities[..., 1] - densities[..., ::2] @ weights
    return excess > np.maximum(_MIN_RED_EXCESS, _MIN_RED_EXCESS_FRACTION * densities[..., 1])


def _reclassify_dense_dab(classes: Array, has_red: bool) -> Array:
    """Return `classes` with reddish DAB as brown. Unlike red, DAB absorbs as much blue as green."""
    green, blue = _LEVEL_DENSITIES[:, None], _LEVEL_DENSITIES
    like_dab = blue >= _MIN_DAB_BLUE_PER_GREEN * green
    return np.where((classes == RED) & (like_dab | (not has_red)), np.uint8(BROWN), classes)


def _estimate_nuclear_density(counterstain: Array) -> float:
    tissue = counterstain[counterstain > 0.01]
    return max(float(np.percentile(tissue, 92)) if tissue.size else 0, _MIN_COUNTERSTAIN_OD)


def _estimate_blue_per_red(red: Array, blue: Array) -> float:
    """Return the hematoxylin's ratio of `blue` to `red` density, from its denser, purer pixels."""
    if red.size < 100:
        return float(stains.HEMATOXYLIN[2] / stains.HEMATOXYLIN[0])
    dense = red >= np.median(red)
    ratios = blue[dense] / np.maximum(red[dense], 0.01)
    return float(np.clip(np.percentile(ratios, 35), *_HEMATOXYLIN_BLUE_PER_RED))


def _unmix_dab(red: Array, blue: Array, blue_per_red: float) -> Array:
    return np.maximum(blue - blue_per_red * red, 0) / (1 - blue_per_red * _DAB_RED_PER_BLUE)


def _compute_counterstain(red: Array, blue: Array, blue_per_red: float) -> Array:
    """Return the counterstain as an optical density of the red channel."""
    # Underestimate the counterstain under walls, so that the hue of DAB does not leak into it.
    return np.maximum(red - _MAX_DAB_RED_PER_BLUE * _unmix_dab(red, blue, blue_per_red), 0)


def _compute_dab(
    red: Array, blue: Array, classes: Array, blue_per_red: float, nuclear_density: float
) -> Array:
    """Return DAB as an optical density of the blue channel.

    JPEG blurs hue, especially in thin, dark walls. The counterstain under a wall is therefore
    capped, and the remaining density is attributed to DAB.
    """
    dab = _unmix_dab(red, blue, blue_per_red)
    min_dab = (red + blue - (1 + blue_per_red) * _MAX_COUNTERSTAIN_UNDER_WALL * nuclear_density) / (
        1 + _DAB_RED_PER_BLUE
    )
    brown, non_brown = np.maximum(dab, min_dab), np.minimum(dab, _MAX_TRACE_DAB) * (classes != RED)
    return np.where(classes == BROWN, brown, non_brown)


def _estimate_wall_density(brown: Array, sample_count: int, min_density: float) -> float:
    """Return the 85th percentile of the `brown` densities, excluding the background.

    The background threshold is relative to the result, so the result scales with stain intensity.
    """
    brown = np.sort(brown)
    if (brown > min_density / 2).sum() <= 1e-4 * sample_count:
        return 0.0
    level = min_density
    for _ in range(8):
        above_background = brown[np.searchsorted(brown, 0.35 * level) :]
        level = float(above_background[int(0.85 * len(above_background))])
    return level
