"""Binary morphology and filters for boolean arrays, implemented with OpenCV."""

from functools import cache

import cv2
import numpy as np

from wsi.types import Array


@cache
def make_disk(radius: float) -> Array:
    """Return a circular uint8 structuring element of `radius` pixels."""
    offsets = np.arange(-int(radius), int(radius) + 1)
    return (np.hypot(*np.meshgrid(offsets, offsets)) <= radius).astype(np.uint8)


def dilate_mask(mask: Array, radius: float) -> Array:
    """Dilate `mask` with a disk of `radius` pixels."""
    return cv2.dilate(mask.view(np.uint8), make_disk(radius)).view(np.bool_)


def erode_mask(mask: Array, radius: float) -> Array:
    """Erode `mask` with a disk of `radius` pixels."""
    return cv2.erode(mask.view(np.uint8), make_disk(radius)).view(np.bool_)


def close_mask(mask: Array, radius: float) -> Array:
    """Apply a morphological closing with a disk of `radius` pixels to `mask`."""
    return erode_mask(dilate_mask(mask, radius), radius)


def open_mask(mask: Array, radius: float) -> Array:
    """Apply a morphological opening with a disk of `radius` pixels to `mask`."""
    return dilate_mask(erode_mask(mask, radius), radius)


def pool_mask(mask: Array, side: int) -> Array:
    """Return which cells of `side` pixels intersect the boolean or uint8 `mask`, in its type.

    `side` is 1, 2, 4 or 8, so that a row of a cell is one integer.
    """
    bottom, right = (-length % side for length in mask.shape)
    padded = cv2.copyMakeBorder(mask.view(np.uint8), 0, bottom, 0, right, cv2.BORDER_CONSTANT)
    rows = np.bitwise_or.reduce(padded.reshape(-1, side, padded.shape[1]), 1)
    pooled: Array = rows.view(f"u{side}") != 0
    return pooled.view(mask.dtype)


def remove_small_objects(mask: Array, min_area: float, connectivity: int = 8) -> Array:
    """Return `mask` without its connected components of fewer than `min_area` pixels.

    Using scikit-image's function makes a command on one small image 10% slower.
    """
    # OpenCV's component statistics take several times as long as its labels.
    labels = cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)[1][mask]
    large_mask = np.zeros(mask.shape, np.bool_)
    large_mask[mask] = (np.bincount(labels) >= min_area)[labels]
    return large_mask


def compute_distance_transform(mask: Array) -> Array:
    """Return the float32 Euclidean distance from each pixel to the nearest one outside `mask`."""
    distance = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    # OpenCV's least significant bit varies between calls, but the squared distance is an integer.
    return np.sqrt(np.rint(np.square(distance, dtype=np.float64))).astype(np.float32)


def apply_gaussian_filter(image: Array, sigma: float) -> Array:
    """Return `image` as float32 after a Gaussian filter of `sigma` pixels."""
    return cv2.GaussianBlur(np.asarray(image, np.float32), (0, 0), sigma)
