"""The order of points along a Hilbert curve, in which consecutive points are near each other."""

import numpy as np

from wsi.jit import compile_kernel
from wsi.types import Array

_BITS = 16


def compute_hilbert_order(points: Array) -> Array:
    """Return the indices that sort the (n, 2) `points` along a curve over their bounding square."""
    return _compute_keys(np.ascontiguousarray(points, np.float64)).argsort()


@compile_kernel("i8[::1](f8[:, ::1])")
def _compute_keys(points: Array) -> Array:
    keys = np.zeros(len(points), np.int64)
    if len(points) == 0:
        return keys
    low = points.min()
    scale = (2**_BITS - 1) / max(points.max() - low, 1e-9)
    for index in range(len(points)):
        x, y = int((points[index, 0] - low) * scale), int((points[index, 1] - low) * scale)
        for bit in range(_BITS - 1, -1, -1):
            x_bit, y_bit = (x >> bit) & 1, (y >> bit) & 1
            keys[index] = 4 * keys[index] + ((3 * x_bit) ^ y_bit)
            if not y_bit:
                x, y = (~y, ~x) if x_bit else (y, x)
    return keys
