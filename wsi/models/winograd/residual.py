"""The layers that a residual network has in addition to its convolutions."""

from dataclasses import dataclass

import cv2
import numpy as np

from wsi.jit import compile_kernel
from wsi.models.winograd import simd
from wsi.models.winograd.kernels import MARGIN
from wsi.models.winograd.layers import INTERIOR, Shape, allocate_padded, clear_margin
from wsi.models.winograd.simd import WIDTH, load_vector, store_vector
from wsi.types import Array


@dataclass(frozen=True)
class ResidualSum:
    """The weighted sum of two images of one shape, and of `offset`."""

    sources: list[int]
    weights: Array
    offset: Array

    def compute_shape(self, first: Shape, second: Shape) -> Shape:
        """Return the height and width of the output for sources of those shapes."""
        return first

    def find_required_pixels(self, mask: Array, first: Shape, second: Shape) -> list[Array]:
        """Return the masks of the source pixels on which the output pixels in `mask` depend."""
        return [mask, mask]

    def __call__(self, mask: Array, first: Array, second: Array) -> Array:
        """Return the sum of `first` and `second`."""
        if first.shape != second.shape or first.shape[2] % WIDTH:
            raise ValueError(f"a network layer cannot add {first.shape} and {second.shape} values")
        target = allocate_padded(*first[INTERIOR].shape)
        first_weight, second_weight = self.weights
        _add_images(first, first_weight, second, second_weight, float(self.offset), target)
        return clear_margin(target)


@dataclass(frozen=True)
class MaxPool:
    """The maximum of 3 x 3 pixels, with a stride of 2 and a padding of 1."""

    sources: list[int]

    def compute_shape(self, source: Shape) -> Shape:
        """Return the height and width of the output for a `source` of that shape."""
        return (source[0] + 1) // 2, (source[1] + 1) // 2

    def find_required_pixels(self, mask: Array, source: Shape) -> list[Array]:
        """Return the mask of the source pixels on which the output pixels in `mask` depend."""
        centers = np.zeros(source, np.uint8)
        centers[::2, ::2] = mask
        return [cv2.dilate(centers, np.ones((3, 3), np.uint8))]

    def __call__(self, mask: Array, source: Array) -> Array:
        """Return the pooled `source`."""
        height, width = self.compute_shape(source[INTERIOR].shape[:2])
        target = allocate_padded(height, width, source.shape[2])
        starts = MARGIN - 1, MARGIN, MARGIN + 1
        above, center, below = (source[start::2][:height] for start in starts)
        rows = np.maximum(np.maximum(above, center), below)
        # Neighbors are compared along whole rows, because a strided operand is much slower.
        left, middle, right = (rows[:, start : start + 2 * width - 1] for start in starts)
        target[INTERIOR] = np.maximum(np.maximum(left, middle), right)[:, ::2]
        return clear_margin(target)


@compile_kernel(
    "void(u1[:, :, ::1], f4, u1[:, :, ::1], f4, f4, u1[:, :, ::1])", cpu_features=simd.CPU_FEATURES
)
def _add_images(
    first: Array,
    first_weight: float,
    second: Array,
    second_weight: float,
    offset: float,
    target: Array,
) -> None:
    """Write the weighted sum to `target`, with the order of roundings that onnxruntime has."""
    offsets = simd.to_float(simd.create_zeros()) + offset
    for i in range(0, target.size, WIDTH):
        total = simd.multiply_add(simd.to_float(load_vector(second, i)), second_weight, offsets)
        total = simd.multiply_add(simd.to_float(load_vector(first, i)), first_weight, total)
        store_vector(target, i, simd.to_uint8(simd.round_to_int(total)))
