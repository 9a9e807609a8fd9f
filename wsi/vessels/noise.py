"""DBSCAN (ε 2 px, 3 points) on all color classes in one pass.

On a pixel grid, a core point is found by counting over a 13-pixel disk. A pixel is noise if that
disk contains no core point of its class.
"""

import cv2
import numpy as np

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array

MARGIN_PX = 4
_MIN_POINTS = 3


def remove_noise(classes: Array) -> Array:
    """Return `classes` with the DBSCAN noise pixels set to 0."""
    padded = cv2.copyMakeBorder(classes, *[MARGIN_PX] * 4, cv2.BORDER_CONSTANT)
    return remove_inner_noise(padded)[MARGIN_PX:-MARGIN_PX, MARGIN_PX:-MARGIN_PX]


def remove_inner_noise(classes: Array) -> Array:
    """Set noise pixels to 0, without padding. Pixels within `MARGIN_PX` of the edge are invalid."""
    core, output = np.empty(classes.size, np.uint8), np.empty(classes.size, np.uint8)
    _run_dbscan(classes.ravel(), classes.shape[1], core, output)
    return output.reshape(classes.shape)


@compile_step
def _keep_supported(classes: Array, support: Array, width: int, min_count: int, out: Array) -> None:
    """Copy to `out` the pixels that have `min_count` pixels of their class nearby in `support`."""
    start, length = 2 * width + 2, len(classes) - 4 * width - 4
    center, output, one = classes[start:], out[start:], np.uint8(1)
    far_above, above, same_row = support[2:], support[width + 1 :], support[2 * width :]
    below, far_below = support[3 * width + 1 :], support[4 * width + 2 :]
    out[:start], out[start + length :] = 0, 0
    # An 8-bit count maximizes the number of pixels per SIMD vector.
    for i in range(length):
        count = np.uint8((far_above[i] == center[i]) + (far_below[i] == center[i]))
        for k in range(3):
            pair_count = (above[i + k] == center[i]) * one + (below[i + k] == center[i]) * one
            count = np.uint8(count + pair_count)
        for k in range(5):
            count = np.uint8(count + (same_row[i + k] == center[i]) * one)
        output[i] = center[i] if count >= np.uint8(min_count) else np.uint8(0)


@compile_kernel("void(u1[::1], i8, u1[::1], u1[::1])")
def _run_dbscan(classes: Array, width: int, core: Array, output: Array) -> None:
    _keep_supported(classes, classes, width, np.int64(_MIN_POINTS), core)
    _keep_supported(classes, core, width, np.int64(1), output)
