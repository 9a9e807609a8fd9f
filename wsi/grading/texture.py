"""First-order, co-occurrence and Gabor texture of hue, saturation and intensity, at 1 µm."""

from functools import cache

import cv2
import numpy as np

from wsi.grading import haralick
from wsi.imaging.texture_kernels import summarize_gabor, summarize_neighborhoods, summarize_rows
from wsi.types import Array

CHANNELS = ("hue", "saturation", "intensity")
_STATISTICS = ("mean", "std", "mode")
_FILTERS = {
    "sobel_x": [[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]],
    "sobel_y": [[-1, -2, -1], [0, 0, 0], [1, 2, 1]],
    "sobel_xy": [[-2, -1, 0], [-1, 0, 1], [0, 1, 2]],
    "sobel_yx": [[0, -1, -2], [1, 0, -1], [2, 1, 0]],
    "kirsch_x": [[-3, -3, 5], [-3, 0, 5], [-3, -3, 5]],
    "kirsch_y": [[5, 5, 5], [-3, 0, -3], [-3, -3, -3]],
    "kirsch_xy": [[-3, 5, 5], [-3, 0, 5], [-3, -3, -3]],
    "gradient_x": [[0, 0, 0], [-1, 0, 1], [0, 0, 0]],
    "gradient_y": [[0, -1, 0], [0, 0, 0], [0, 1, 0]],
    "gradient_difference": [[0, 1, 0], [-1, 0, 1], [0, -1, 0]],
    "diagonal": [[-1, 0, 0], [0, 0, 0], [0, 0, 1]],
}
_FILTER_WEIGHTS = np.array([*_FILTERS.values()], np.int16).reshape(-1, 9)
_WAVELENGTHS_UM, _GABOR_SIGMA_PX = (4, 8, 16, 32), 2


def _build_names(prefix: str, images: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(f"{prefix}_{image}_{statistic}" for image in images for statistic in _STATISTICS)


def get_first_order_names(channel: str) -> tuple[str, ...]:
    return _build_names(
        f"texture_{channel}", ("average", "median", "deviation", "range", *_FILTERS)
    )


def get_cooccurrence_names(channel: str) -> tuple[str, ...]:
    return _build_names(f"haralick_{channel}", haralick.NAMES)


GABOR_NAMES = tuple(
    f"gabor_{um}um_{s}" for um in _WAVELENGTHS_UM for s in ("mean", "std", "directionality")
)


def split_channels(rgb: Array) -> dict[str, Array]:
    """Return uint8 hue, saturation and intensity. Hue wraps at green, which H&E lacks."""
    hue, saturation, _ = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV_FULL))
    intensity = cv2.transform(rgb, np.full((1, 3), 1 / 3))
    return dict(zip(CHANNELS, (hue - np.uint8(85), saturation, intensity), strict=True))


def compute_first_order(channel: Array, tissue: Array) -> Array:
    """Compute the features in `get_first_order_names` for the pixels of `channel` in `tissue`."""
    median, mask = (_flatten_like_response(a, 2) for a in (cv2.medianBlur(channel, 5), tissue))
    return summarize_neighborhoods(_pad_image(channel, 2), median, _FILTER_WEIGHTS, mask).ravel()


def _pad_image(image: Array, radius: int) -> Array:
    return cv2.copyMakeBorder(image, *[radius] * 4, cv2.BORDER_REFLECT_101)


def _flatten_like_response(image: Array, radius: int) -> Array:
    """Return uint8 `image` in the layout of a response to a filter of `radius`, padded with 0."""
    padded = cv2.copyMakeBorder(image.view(np.uint8), 0, 0, 0, 2 * radius, cv2.BORDER_CONSTANT)
    return padded.ravel()[: -2 * radius]


def compute_cooccurrence(channel: Array, tissue: Array) -> Array:
    images = haralick.compute_sliding_features(channel)
    half, step = haralick.WINDOW // 2, haralick.STRIDE
    center_mask = tissue[half::step, half::step][: images.shape[1], : images.shape[2]]
    return summarize_rows(
        images.reshape(len(images), -1), center_mask.flatten().view(np.uint8)
    ).ravel()


@cache
def _build_gabor_taps() -> Array:
    """Return the one-dimensional factors of the filters, as `summarize_gabor` takes them."""
    taps = np.arange(-4, 5)
    axial = 2 * np.pi / _WAVELENGTHS_UM[0] * taps
    diagonal = axial / np.sqrt(2)
    waves = np.ones(len(taps)), np.cos(axial), np.sin(axial), np.cos(diagonal), np.sin(diagonal)
    return (np.exp(-((taps / _GABOR_SIGMA_PX) ** 2) / 2) * waves).astype(np.float32)


def compute_gabor(intensity: Array, tissue: Array) -> Array:
    """Compute Gabor energies with one 4 px filter bank on an image pyramid of `intensity`.

    Orientations are pooled for rotation invariance.
    """
    image, statistics = intensity.astype(np.float32), []
    for _ in _WAVELENGTHS_UM:
        mask = _flatten_like_response(tissue.copy() if tissue.any() else ~tissue, 4)
        mean, deviation, spread = summarize_gabor(_pad_image(image, 4), _build_gabor_taps(), mask)
        statistics += [mean, deviation, spread / (mean + 1e-6)]
        image, tissue = cv2.pyrDown(image), tissue[::2, ::2]
    return np.array(statistics)
