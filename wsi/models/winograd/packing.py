"""The layouts in which the kernels read a convolution's int8 (output, input, y, x) weights."""

import math
from typing import NamedTuple

import numpy as np

from wsi.models.winograd import kernels
from wsi.models.winograd.simd import WIDTH
from wsi.types import Array

MAX_WEIGHT = 64
"""The bound on the magnitude of a weight, under which the sum of two products fits in 16 bits."""
_CACHE_LINE = 64


class DirectWeights(NamedTuple):
    """Weights whose products are summed in 16 bits, which doubles the SIMD width.

    A group is `WIDTH` outputs, and a quad is four consecutive inputs of a window. A run is a
    sequence of quads whose sums span fewer than 2**16 values for any input.
    """

    weights: Array
    """int8 (group, quad, output, input)."""
    initial_sums: Array
    """int32 (group, run, output): two int16 values that keep the sums of the run in range."""
    run_stops: Array
    """(group, run): the index of the quad after each run."""

    def compute_excess(self) -> Array:
        """Return the amount that `initial_sums` adds to each output."""
        halves = self.initial_sums[..., None].view(np.int16)
        return halves.sum((1, 3), dtype=np.int32).ravel()


def pack_winograd_weights(weights: Array) -> Array:
    """Return the int16 weights of `kernels.convolve_3x3`."""
    transform = np.kron(*[kernels.FILTER_TRANSFORM.astype(np.float32)] * 2)
    points = transform @ weights.reshape(-1, 9).T.astype(np.float32)
    pairs = points.reshape(len(points), len(weights) // WIDTH, WIDTH, -1, 2).swapaxes(2, 3)
    packed = allocate_aligned((*pairs.shape[:3], 2 * WIDTH), np.int16)
    packed.reshape(pairs.shape)[:] = pairs
    return packed


def pack_direct_weights(weights: Array) -> DirectWeights:
    """Return the weights of `kernels.convolve_direct`."""
    quads = (
        weights.transpose(0, 2, 3, 1).reshape(len(weights) // WIDTH, WIDTH, -1, 4).swapaxes(1, 2)
    )
    packed = allocate_aligned(quads.shape, np.int8)
    packed[:] = quads
    pairs = 255 * quads.reshape(*quads.shape[:2], 2 * WIDTH, 2).astype(np.int32)
    minima, spans = pairs.clip(max=0).sum(3), np.abs(pairs).sum(3)
    initial_sums, run_stops = np.zeros(minima.shape, np.int16), np.zeros(quads.shape[:2], np.int64)
    for group in range(len(quads)):
        bounds = _find_run_bounds(spans[group])
        run_minima = np.add.reduceat(minima[group], bounds[:-1])
        initial_sums[group, : len(run_minima)] = -(2**15) - run_minima
        run_stops[group, : len(run_minima)] = bounds[1:]
    return DirectWeights(packed, initial_sums.view(np.int32), run_stops)


def _find_run_bounds(spans: Array) -> list[int]:
    """Divide the rows of `spans` into the longest runs in which each column sums to under 2**16."""
    bounds = [0]
    while bounds[-1] < len(spans):
        bounds.append(bounds[-1] + int((spans[bounds[-1] :].cumsum(0).max(1) < 2**16).sum()))
    return bounds


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.integer]) -> Array:
    """Allocate an uninitialized array on a cache line boundary; a split vector needs two loads."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % _CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)
