"""Group the tiles of a slide into tasks, and read the tiles of one task."""

from collections.abc import Callable, Iterator
from functools import lru_cache

import numpy as np

from wsi.imaging.boxes import Box
from wsi.slides import stored_tiles, tiles
from wsi.slides.plane import Plane
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

_TARGET_TASK_COUNT = 12
_BATCHES_PER_TASK = 8


def _compute_block_size(tile_count: int, tile_size: int, max_block_size: int) -> int:
    """Return the side in pixels of the square blocks of tiles that are decoded together.

    Blocks are smaller on small slides, so that there are enough tasks for all cores.
    """
    max_tiles_per_side = max(max_block_size // tile_size, 1)
    return int(np.clip(np.sqrt(tile_count / _TARGET_TASK_COUNT), 1, max_tiles_per_side)) * tile_size


def group_tiles(
    mask: Mask,
    plane: Plane,
    mpp: float,
    tile_size: int,
    batch_size: int | None,
    max_block_size: int,
    min_tissue: float = 0,
) -> tuple[list[Array], int]:
    """Group the tiles that intersect `mask`, by a fraction of at least `min_tissue`, into tasks.

    Return the (n, 2) row and column origins of each task's tile cores, and the block size.
    """
    origins = tiles.find_core_origins(mask, mpp, plane.shape, tile_size, min_tissue)
    if plane.header.has_slow_decoder:
        # Only tiles in the same process share decoded pixels.
        max_block_size = max(max_block_size, 2 * tile_size)
    block_size = _compute_block_size(len(origins), tile_size, max_block_size)
    if batch_size:
        # Tasks are split by tile count, so small slides need no smaller blocks.
        block_size = max(max_block_size // tile_size, 1) * tile_size
    block_ids = origins[:, 0] // block_size * plane.shape[1] + origins[:, 1] // block_size
    order = np.argsort(block_ids, kind="stable")
    split_indices = np.flatnonzero(np.diff(block_ids[order])) + 1
    if batch_size:
        # A task gets at least two batches, so that one is read while another is computed.
        batch_count = max(len(origins) // _TARGET_TASK_COUNT // batch_size, 2)
        max_batch_count = max(_BATCHES_PER_TASK, (block_size // tile_size) ** 2 // batch_size)
        tiles_per_task = batch_size * min(batch_count, max_batch_count)
        split_indices = np.arange(tiles_per_task, len(origins), tiles_per_task)
    return (np.split(origins[order], split_indices) if len(origins) else []), block_size


def split_origins(
    origins: Array, is_boundary: Array, tile_size: int
) -> Iterator[tuple[Array, Box]]:
    """Split `origins` after each index where `is_boundary`; yield each group and its cores' box."""
    for group in np.split(origins, np.flatnonzero(is_boundary) + 1):
        yield group, Box(*group.min(0).tolist(), *(group.max(0) + tile_size).tolist())


def create_tile_reader(
    plane: Plane,
    origins: Array,
    tile_size: int,
    overlap: int,
    block_size: int,
    is_local: bool = False,
) -> Callable[[Box], Array]:
    """Return a function that reads the tiles at `origins`, which `group_tiles` has ordered.

    A remote slide is read by blocks, which need few requests. If it `is_local`, it is read by runs
    of adjacent tiles, which skips the glass between them. A reader with a slow decoder has its own
    cache.
    """
    if block_size == tile_size or len(origins) == 1 or (is_local and plane.header.has_slow_decoder):
        return plane.read
    is_boundary = np.diff(origins // block_size, axis=0).any(1)
    if is_local and stored_tiles.has_tile_grid(plane):
        plane = stored_tiles.cache_stored_tiles(plane)
        is_boundary |= (np.diff(origins, axis=0) != (0, tile_size)).any(1)
    group_box_by_index: dict[tuple[int, ...], Box] = {}
    for group, group_box in split_origins(origins, is_boundary, tile_size):
        indices = map(tuple, (group // tile_size).tolist())
        group_box_by_index |= dict.fromkeys(indices, group_box.expand(overlap))
    read_group = lru_cache(maxsize=1)(plane.read)

    def read_tile(box: Box) -> Array:
        index = (box.top + overlap) // tile_size, (box.left + overlap) // tile_size
        group_box = group_box_by_index.get(index)
        if group_box and box & group_box == box:
            return read_group(group_box)[box.get_relative_slices(group_box)].copy()
        return plane.read(box)

    return read_tile
