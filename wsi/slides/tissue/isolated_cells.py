"""Detection of isolated cells, as in cytology, among the small objects on a slide's overview.

A cell has a nucleus: a sharp density peak in the color of a nuclear stain. Dust is sharp but
unstained, and ink or dirt on the coverslip is not sharp.
"""

import cv2
import numpy as np

from wsi.types import Array

# A peak is measured against the background within this radius.
_BACKGROUND_RADIUS_UM = 12
# The minimum contrast, as optical density, applies to grid cells up to this size. It decreases with
# the area of larger grid cells, which average the nucleus with its surroundings.
_MIN_CONTRAST, _NUCLEUS_UM = 0.05, 5
# The contrast also exceeds this fraction of the total density, and the quantization noise in steps.
_MIN_CONTRAST_FRACTION, _NOISE_STEPS = 0.25, 2
# A darker background is opaque ink, in which noise forms peaks.
_MAX_BACKGROUND_DENSITY = 0.4

# A population has peaks in this many blocks of a square window of blocks.
_BLOCK_UM, _WINDOW_BLOCKS, _MIN_OCCUPIED_BLOCKS = 96, 13, 20


def find_isolated_nuclei(
    densities: Array, steps_per_density: int, cell_um: float, candidates: Array, marks: Array
) -> Array:
    """Return the mask of grid cells, among `candidates`, that contain a nucleus.

    `densities` is the uint8 RGB optical density of the overview, in steps of
    1 / `steps_per_density`, with one pixel per grid cell of `cell_um`. Within `marks`,
    whose mottling has peaks too, only a distinct hematoxylin peak is a nucleus.
    """
    side = 2 * max(int(_BACKGROUND_RADIUS_UM / cell_um), 1) + 1
    # The top-hat transform subtracts the background: cytoplasm, a smudge or uneven illumination.
    contrasts = cv2.morphologyEx(densities, cv2.MORPH_TOPHAT, np.ones((side, side), np.uint8))
    # Every nuclear stain absorbs green.
    contrast = cv2.extractChannel(contrasts, 1)
    dilution = max(cell_um / _NUCLEUS_UM, 1) ** 2
    min_contrast = max(_MIN_CONTRAST * steps_per_density / dilution, _NOISE_STEPS)
    is_peak = contrast == cv2.dilate(contrast, np.ones((3, 3), np.uint8))
    indices = np.flatnonzero(candidates & is_peak & (contrast > min_contrast))
    peak_densities = densities.reshape(-1, 3)[indices]
    is_sharp = contrast.flat[indices] > _MIN_CONTRAST_FRACTION * peak_densities[:, 1]
    background = (peak_densities - contrasts.reshape(-1, 3)[indices]).max(1) / steps_per_density
    indices = indices[is_sharp & (background < _MAX_BACKGROUND_DENSITY)]
    points = np.stack(np.unravel_index(indices, candidates.shape), 1)

    hematoxylin, other_stain = _classify_colors(_sum_neighborhoods(contrasts, points))
    # Chromogen precipitate and stained debris resemble cells, but are sparse.
    distinct = hematoxylin & (contrast.flat[indices] > 3 * min_contrast)
    stained = distinct | ((hematoxylin | other_stain) & ~marks.flat[indices])
    points = points[stained]
    in_population = _is_in_population(points * cell_um, np.multiply(candidates.shape, cell_um))
    nuclei = np.zeros_like(candidates)
    nuclei[*points.T] = distinct[stained] | in_population
    return nuclei


def _sum_neighborhoods(image: Array, points: Array) -> Array:
    """Return the channel sums of the 3 x 3 pixels around each (row, column) of `points`.

    The sum cancels chromatic aberration and chroma subsampling.
    """
    sums = np.zeros((len(points), 3), np.float32)
    for offset in np.ndindex(3, 3):
        sums += image[*(points + offset - 1).clip(0, np.subtract(image.shape[:2], 1)).T]
    return sums


def _classify_colors(densities: Array) -> tuple[Array, Array]:
    """Return which rows of the (n, 3) RGB `densities` are hematoxylin, and which another stain."""
    red, green, blue = densities.T
    # Eosin and red ink transmit more red, and blue or green ink more blue or green.
    is_nuclear = (red > 0.3 * green) & (green > 0.6 * red) & (blue > 0.3 * red)
    hematoxylin = (blue < 0.87 * green) & (red > 0.65 * green)
    brown = (red < 0.8 * blue) & (red < 0.9 * green)
    blue_counterstain = (blue < 0.8 * red) & (blue < green)
    # Romanowsky dyes and mixtures of hematoxylin with a chromogen have their maximum in green.
    mixture = green > 0.53 * (red + blue)
    return is_nuclear & hematoxylin, is_nuclear & (brown | blue_counterstain | mixture)


def _is_in_population(points_um: Array, extent_um: Array) -> Array:
    """Return whether each of the (n, 2) `points_um` has many separate neighbors."""
    blocks = (points_um // _BLOCK_UM).astype(np.intp)
    occupied = np.zeros(np.ceil(extent_um / _BLOCK_UM).astype(np.intp), np.uint8)
    occupied[*blocks.T] = 1
    window = (_WINDOW_BLOCKS, _WINDOW_BLOCKS)
    counts = cv2.boxFilter(occupied, -1, window, normalize=False)
    # The dilation includes the margin of a population, where the window is partly empty.
    return cv2.dilate(counts, np.ones(window, np.uint8))[*blocks.T] >= _MIN_OCCUPIED_BLOCKS
