"""The columns that describe each tile in a table with one row per tile."""

from functools import lru_cache

import numpy as np
import pyarrow as pa
import shapely

from wsi.pipeline.scope import Region, Scope
from wsi.slides.tiles import compute_tissue_fractions
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

_BLOCK_TILES = 16


def build_tile_columns(
    scope: Scope, mask: Mask, mpp: float, origins: Array, size: int
) -> dict[str, pa.Array]:
    """Return the `TILE_COLUMNS`, and `core` on a TMA, for cores of `size` pixels at `mpp`.

    `origins` has the (row, column) of each core in the plane at `mpp`.
    """
    plane = scope.slide.plane(mpp)
    tile_y, tile_x = (origins * plane.scale).T
    y, x = ((origins + size / 2) * plane.scale).T
    fractions = compute_tissue_fractions(mask, mpp, plane.shape, origins, size)
    values = {"x": x, "y": y, "tile_x": tile_x, "tile_y": tile_y, "tissue_fraction": fractions}
    locations = scope.locate_points(*_find_representative_points(scope, mpp, origins, size))
    if not scope.tma:
        del locations["core"]
    return {name: pa.array(column, pa.float64()) for name, column in values.items()} | locations


def find_region_tiles(scope: Scope, mpp: float, origins: Array, size: int) -> dict[Region, Array]:
    """Return for each region of `scope` the mask of its tiles among those at `origins`."""
    x, y = _find_representative_points(scope, mpp, origins, size)
    return {region: region.holds(x, y) for region in scope.regions}


def _find_representative_points(
    scope: Scope, mpp: float, origins: Array, size: int
) -> tuple[Array, Array]:
    """Return the full-resolution x and y of the point that determines the regions of each core.

    It is the center, unless no region contains that. Then it is a point in the region that covers
    the largest part of the core.
    """
    scale = scope.slide.plane(mpp).scale
    y, x = ((origins + size / 2) * scale).T
    if not scope.regions:
        return x, y
    geometries = [region.geometry for region in scope.regions]
    cell_px = max(scope.get_cell_size_px(scope.tissue.mask.cell_um))

    @lru_cache(maxsize=64)
    def clip_to_block(row: int, column: int) -> Array:
        """Return the regions near a block of tiles. Clipping costs time for every vertex."""
        corners = np.array([[row, column], [row + 1, column + 1]]) * _BLOCK_TILES * size * scale
        (top, left), (bottom, right) = corners + np.array([[-2], [2]]) * cell_px
        clipped: Array = shapely.clip_by_rect(geometries, left, top, right, bottom)
        return clipped

    for index in np.flatnonzero(~np.any([region.holds(x, y) for region in scope.regions], 0)):
        (top, left), (bottom, right) = origins[index] * scale, (origins[index] + size) * scale
        nearby_geometries = clip_to_block(*(origins[index] // (_BLOCK_TILES * size)).tolist())
        # The mask has whole cells, so it can select a core up to one cell beyond a region.
        for margin in 0, cell_px:
            bounds = left - margin, top - margin, right + margin, bottom + margin
            clipped = shapely.clip_by_rect(nearby_geometries, *bounds)
            if (areas := shapely.area(clipped)).any():
                x[index], y[index] = clipped[areas.argmax()].point_on_surface().coords[0]
                break
    return x, y
