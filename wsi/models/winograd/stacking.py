"""Several small images as one, so that a layer reads its weights once for all of them."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from wsi.models.winograd import layers
from wsi.models.winograd.kernels import MARGIN, TILE_SIDE
from wsi.models.winograd.layers import INTERIOR, Shape
from wsi.types import Array


class ImageStack:
    """A vertical arrangement of images of `shapes`, whose sides are multiples of `stride`.

    At every scale, each image starts at a tile and is surrounded by zeros, as if it were alone.
    """

    def __init__(self, shapes: Sequence[Shape], stride: int) -> None:
        if np.any(np.mod(shapes, stride)):
            raise ValueError(f"the sides of {shapes} must be multiples of the stride {stride}")
        step = TILE_SIDE * stride
        slot_heights = ((height // step + 1) * step for height, _ in shapes)
        *self._tops, height = accumulate(slot_heights, initial=0)
        self._shapes = shapes
        self.shape = height, max(width for _, width in shapes)

    def list_slices(self, scaled_height: int) -> list[tuple[slice, slice]]:
        """Return the slices of each image in the stack, when that has `scaled_height` rows."""
        scale = self.shape[0] // scaled_height
        return [
            (slice(top // scale, (top + height) // scale), slice(width // scale))
            for top, (height, width) in zip(self._tops, self._shapes, strict=True)
        ]

    def create_mask(self, scaled_shape: Shape) -> Array:
        """Return the uint8 mask of the images' pixels, at the scale of `scaled_shape`."""
        mask = np.zeros(scaled_shape, np.uint8)
        for slices in self.list_slices(len(mask)):
            mask[slices] = 1
        return mask

    def join_images(self, images: Sequence[Array]) -> Array:
        """Return the stacked `images`, with a margin."""
        stacked = layers.clear_margin(layers.allocate_padded(*self.shape, images[0].shape[2]))
        for image, slices in zip(images, self.list_slices(self.shape[0]), strict=True):
            stacked[INTERIOR][slices] = image
        return self.clear_gaps(stacked)

    def clear_gaps(self, stacked: Array) -> Array:
        """Set the pixels of `stacked` that belong to no image to 0 in place, and return it."""
        interior, previous_bottom = stacked[INTERIOR], 0
        for rows, columns in self.list_slices(len(stacked) - 2 * MARGIN):
            interior[previous_bottom : rows.start] = interior[rows, columns.stop :] = 0
            previous_bottom = rows.stop
        interior[previous_bottom:] = 0
        return stacked
