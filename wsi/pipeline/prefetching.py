"""Fetch the compressed pixels of several parts from a remote slide, with few requests."""

import numpy as np

from wsi import storage
from wsi.imaging.boxes import Box
from wsi.pipeline.tiling import split_origins
from wsi.slides.readers import formats
from wsi.slides.readers.prefetch import Segments
from wsi.slides.readers.source import rescale_box
from wsi.slides.slide import Slide
from wsi.types import Array

# Resampling reads this many pixels beyond a box.
_KERNEL_MARGIN_PX = 4


def prefetch_tiles(
    slide: Slide, mpp: float, origins: Array, tile_size: int, overlap: int, block_size: int
) -> Segments:
    """Return the stored bytes of the tiles at `origins`, which are read in blocks at `mpp`."""
    plane = slide.plane(mpp)
    ratio = np.divide(plane.scale, slide.header.get_downsample(plane.level))
    level_box, boxes = Box.from_shape(slide.header.shapes[plane.level]), []
    is_boundary = np.diff(origins // block_size, axis=0).any(1)
    for _, box in split_origins(origins, is_boundary, tile_size):
        boxes.append(rescale_box(box.expand(overlap + _KERNEL_MARGIN_PX), ratio) & level_box)
    with storage.use_storage_options(slide.storage_options):
        source = formats.open_source(slide.url, slide.identity, slide.scene)
        return source.prefetch_segments(plane.level, boxes)
