"""Network layers, with their weights packed for the kernels."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import cv2
import numpy as np

from wsi.imaging.morphology import pool_mask
from wsi.models.winograd import kernels, packing
from wsi.models.winograd.kernels import MARGIN
from wsi.models.winograd.simd import WIDTH
from wsi.types import Array

type Shape = tuple[int, int]

INTERIOR = np.s_[MARGIN:-MARGIN, MARGIN:-MARGIN]


@dataclass(frozen=True)
class Convolution:
    sources: list[int]
    weights: Array
    """The int8 weights, of shape (output, input, y, x)."""
    bias: Array
    scales: Array
    """The factor from each output's int32 sum to its uint8 value."""
    zero: int
    stride: list[int]
    padding: list[int]

    def __post_init__(self) -> None:
        """Validate the fields, because the kernels check no bounds and a file may be corrupt."""
        outputs, inputs, _, _ = self.weights.shape
        has_valid_shape = inputs % 4 == 0 and self.bias.shape == self.scales.shape == (outputs,)
        # The windows of a tile at the right border continue into the next rows of the margin.
        has_valid_geometry = all(
            0 <= padding < MARGIN and 0 < stride <= MARGIN
            for stride, padding in zip(self.stride, self.padding, strict=True)
        )
        max_weight = self._magnitudes.max()
        if not (has_valid_shape and has_valid_geometry and max_weight <= packing.MAX_WEIGHT):
            raise ValueError(
                f"corrupt network layer: weights {self.weights.shape} of up to {max_weight}, "
                f"bias {self.bias.shape}, scales {self.scales.shape}, stride {self.stride}, "
                f"padding {self.padding}"
            )

    @property
    def _magnitudes(self) -> Array:
        return np.abs(self.weights, dtype=np.int32)

    @cached_property
    def _is_winograd(self) -> bool:
        _, inputs, *size = self.weights.shape
        is_standard_3x3 = (size, self.stride, self.padding) == ([3, 3], [1, 1], [1, 1])
        is_exact = 255 * self._magnitudes.sum((1, 2, 3)).max() < kernels.MAX_SUM
        return bool(is_standard_3x3 and is_exact and inputs % WIDTH == 0)

    @cached_property
    def _packed_arrays(self) -> tuple[Array, Array, Any]:
        """Return the bias, scales and weights, with outputs padded to a multiple of `WIDTH`."""
        output_padding = (0, -len(self.weights) % WIDTH)
        weights = np.pad(self.weights, (output_padding, *[(0, 0)] * 3))
        bias, scales = np.pad(self.bias, output_padding), np.pad(self.scales, output_padding)
        if self._is_winograd:
            return bias, scales, packing.pack_winograd_weights(weights)
        packed = packing.pack_direct_weights(weights)
        return bias - packed.compute_excess(), scales, packed

    def compute_shape(self, source: Shape) -> Shape:
        """Return the height and width of the output for a `source` of that shape."""
        extent = np.add(source, np.multiply(2, self.padding)) - self.weights.shape[2:]
        height, width = (extent // self.stride + 1).tolist()
        return height, width

    def find_required_pixels(self, mask: Array, source: Shape) -> list[Array]:
        """Return the mask of the source pixels on which the output pixels in `mask` depend."""
        size, (top, left) = self.weights.shape[2:], self.padding
        corners = np.zeros(np.add(source, np.multiply(2, self.padding)), np.uint8)
        corners[:: self.stride[0], :: self.stride[1]][: len(mask), : mask.shape[1]] = mask
        windows = cv2.dilate(corners, np.ones(size, np.uint8), anchor=(size[1] - 1, size[0] - 1))
        return [windows[top : top + source[0], left : left + source[1]]]

    def __call__(self, mask: Array, source: Array) -> Array:
        """Return the convolution of `source`, which is undefined outside `mask`."""
        inputs = self.weights.shape[1]
        if source.shape[2] != inputs:
            raise ValueError(f"a network layer expects {inputs} channels, not {source.shape[2]}")
        bias, scales, packed = self._packed_arrays
        target = allocate_padded(len(mask), mask.shape[1], len(bias))
        arguments = source, target, _list_tiles(mask), bias, scales, self.zero
        if self._is_winograd:
            kernels.convolve_3x3(*arguments, packed)
        else:
            weights, *runs = packed
            quad_offsets = self._compute_quad_offsets(source.shape[1])
            kernels.convolve_direct(*arguments, weights, quad_offsets, *runs, *self.stride)
        return clear_margin(target)

    def _compute_quad_offsets(self, padded_width: int) -> Array:
        """Return the offset of every fourth input of a window, from the window's position."""
        _, inputs, height, width = self.weights.shape
        rows = np.arange(height)[:, None] - self.padding[0]
        row_starts = (rows * padded_width - self.padding[1]) * inputs
        return (row_starts + np.arange(0, width * inputs, 4)).ravel()


@dataclass(frozen=True)
class UpsampledSum:
    """The weighted sum of an image and a second one that is upsampled by 2."""

    sources: list[int]
    weights: Array

    def compute_shape(self, fine: Shape, coarse: Shape) -> Shape:
        """Return the height and width of the output for sources of those shapes."""
        if fine != (2 * coarse[0], 2 * coarse[1]):
            raise ValueError(
                f"a network layer cannot add images of {fine} and {coarse} pixels; "
                "the image's sides must be multiples of the network's stride"
            )
        return fine

    def find_required_pixels(self, mask: Array, fine: Shape, coarse: Shape) -> list[Array]:
        """Return the masks of the source pixels on which the output pixels in `mask` depend."""
        return [mask, pool_mask(mask, 2)]

    def __call__(self, mask: Array, fine: Array, coarse: Array) -> Array:
        """Return the sum of `fine` and `coarse`, which is undefined outside `mask`."""
        if fine.shape[2] != coarse.shape[2]:
            raise ValueError(
                f"a network layer cannot add {fine.shape[2]} and {coarse.shape[2]} channels"
            )
        target, (fine_weight, coarse_weight) = allocate_padded(*fine[INTERIOR].shape), self.weights
        kernels.add_upsampled(fine, fine_weight, coarse, coarse_weight, target, _list_tiles(mask))
        return clear_margin(target)


def _list_tiles(mask: Array) -> Array:
    """Return the row-major indices of the tiles that intersect `mask`."""
    return np.flatnonzero(pool_mask(mask, kernels.TILE_SIDE))


def pad_input_channels(weights: Array) -> Array:
    """Add zero `weights` for the channels with which the previous layer pads its output."""
    return np.pad(weights, ((0, 0), (0, -weights.shape[1] % WIDTH), (0, 0), (0, 0)))


def allocate_padded(height: int, width: int, channels: int) -> Array:
    """Allocate an uninitialized uint8 image with `MARGIN` extra pixels on each side."""
    return packing.allocate_aligned((height + 2 * MARGIN, width + 2 * MARGIN, channels), np.uint8)


def clear_margin(image: Array) -> Array:
    """Set the margin of `image` to 0 in place, and return it."""
    image[:MARGIN] = image[-MARGIN:] = image[:, :MARGIN] = image[:, -MARGIN:] = 0
    return image


def remove_margin(image: Array, channels: int) -> Array:
    """Return a contiguous copy of the first `channels` of `image`, without the margin.

    Copying each pixel as one item is many times faster than copying bytes.
    """
    pixels = image[INTERIOR][..., :channels].view(f"V{channels}")
    return np.ascontiguousarray(pixels).view(np.uint8)
