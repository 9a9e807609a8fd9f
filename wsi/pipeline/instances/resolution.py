"""The reduce step: group views into objects, and choose how each object is represented."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import scipy

from wsi.engine.parts import Part, Parts
from wsi.imaging.object_spans import ObjectSpans, find_run_starts
from wsi.pipeline.instances.matching import SeamMatcher
from wsi.pipeline.instances.views import VIEW_TABLE, WINDOW_TABLE, TileGrid, get_origins
from wsi.types import Array

# A view and the pieces show the same object if the smaller has this fraction of the other's area.
_MIN_AREA_RATIO = 0.8


class _Views(NamedTuple):
    """One value per view of a slide, in the order of the parts."""

    part_indices: Array
    tile_keys: Array
    areas: Array
    core_areas: Array
    is_whole: Array
    is_owned: Array
    is_tile_shaped: Array
    corner_tile_keys: Array


class ResolvedPart(NamedTuple):
    """The objects on seams that are complete after `part`, with their index in ``.object``."""

    part: Part
    whole_views: pa.Table
    """The views of `part` that are objects as they are."""
    pieces: pa.Table
    """The views to clip to their cores and unite, sorted by object with the largest piece first."""


@dataclass(frozen=True)
class Resolution:
    """The role of each view of a slide. An object's index is that of one of its views."""

    object_indices: Array
    """-1 for a view that is discarded."""
    is_piece: Array
    last_part_indices: Array
    """The index of the last part that has a view of the same object."""

    def iterate_parts(self, parts: Iterable[Part]) -> Iterator[ResolvedPart]:
        """Yield each of `parts`. Pieces are held in memory until their object is complete."""
        pending_pieces: dict[int, list[pa.Table]] = defaultdict(list)
        start = 0
        for part_index, part in enumerate(parts):
            views = part.get(VIEW_TABLE, pa.table({".core_area": np.zeros(0, np.int64)}))
            indices = slice(start, start := start + len(views))
            object_indices, is_piece = self.object_indices[indices], self.is_piece[indices]
            views = views.append_column(".object", pa.array(object_indices))
            last_parts = self.last_part_indices[indices]
            for last_part in np.unique(last_parts[is_piece]).tolist():
                pending_pieces[last_part].append(views.filter(is_piece & (last_parts == last_part)))
            pieces = pending_pieces.pop(part_index, [views.slice(0, 0)])
            yield ResolvedPart(
                part,
                views.filter((object_indices >= 0) & ~is_piece),
                _sort_pieces(pa.concat_tables(pieces, promote_options="permissive")),
            )


def merge_piece_spans(pieces: pa.Table, grid: TileGrid) -> tuple[ObjectSpans, Array]:
    """Return the pixels of the objects in `ResolvedPart.pieces`, and their object indices."""
    object_indices = pieces[".object"].to_numpy()
    clipped = ObjectSpans.from_arrow(pieces[".spans"]).clip(grid.get_cores(get_origins(pieces)))
    return clipped.merge(object_indices), np.unique(object_indices)


def resolve_views(parts: Parts, grid: TileGrid, tile_origins: Array | None = None) -> Resolution:
    """Match the views in `parts`, and decide which of them represent each object.

    An object that one tile sees whole is that tile's view, which preserves its measurements. Given
    the `tile_origins` of all tiles, it is instead assembled from pieces unless a tile is missing
    or contradicts another, so that each pixel is decided by the tile whose core contains it.
    """
    matcher, chunks, view_count = SeamMatcher(grid.overlap > 0), [], 0
    for part_index, part in enumerate(parts.select(VIEW_TABLE, WINDOW_TABLE)):
        if VIEW_TABLE in part:
            matcher.add_windows(part[WINDOW_TABLE], view_count)
            chunks.append(_read_views(part[VIEW_TABLE], part_index, grid))
            view_count += len(part[VIEW_TABLE])
    if not view_count:
        return Resolution(np.zeros(0, np.int32), np.zeros(0, np.bool_), np.zeros(0, np.int32))
    views = _Views(*map(np.concatenate, zip(*chunks, strict=True)))
    del chunks
    groups = _group_views(matcher.get_links(), views.is_tile_shaped)
    segmented_tiles = None if tile_origins is None else grid.compute_tile_keys(tile_origins)
    is_in_best_tile, is_whole = _choose_tiles(views, groups, segmented_tiles)
    is_confirmed = _find_confirmed_groups(views, groups)[groups]
    is_piece = is_confirmed & ~is_whole
    view_indices = np.arange(view_count, dtype=np.int32)
    object_indices = np.where(is_confirmed & is_in_best_tile, view_indices, np.int32(-1))
    object_indices[is_piece] = _compute_maxima(view_indices, groups)[groups[is_piece]]
    return Resolution(object_indices, is_piece, _compute_maxima(views.part_indices, groups)[groups])


def _read_views(views: pa.Table, part_index: int, grid: TileGrid) -> _Views:
    boxes = views[".box"].combine_chunks().flatten().to_numpy().reshape(-1, 4) - [0, 0, 1, 1]
    corners = boxes[:, [0, 1, 0, 3, 2, 1, 2, 3]].reshape(-1, 2)
    has_shape_column = ".is_tile_shaped" in views.column_names
    return _Views(
        np.full(len(views), part_index, np.int32),
        grid.compute_tile_keys(get_origins(views)),
        # The columns are copied, so that the part can be freed.
        np.array(views[".area"]),
        np.array(views[".core_area"]),
        np.array(views[".is_whole"]),
        np.array(views[".is_owned"]),
        np.array(views[".is_tile_shaped"]) if has_shape_column else np.zeros(len(views), np.bool_),
        grid.compute_tile_keys(corners).reshape(-1, 4),
    )


def _group_views(links: Array, is_tile_shaped: Array) -> Array:
    """Return the group index of each view, from the connected components of `links`.

    Views that all have the shape of their tiles describe those tiles, and are not grouped.
    """

    def label_components(links: Array) -> Array:
        shape = (len(is_tile_shaped),) * 2
        graph = scipy.sparse.coo_array((np.ones(len(links), np.bool_), tuple(links.T)), shape)
        return scipy.sparse.csgraph.connected_components(graph, directed=False)[1]

    groups = label_components(links)
    is_object = np.bincount(groups, ~is_tile_shaped) > 0
    return groups if is_object.all() else label_components(links[is_object[groups[links[:, 0]]]])


def _find_confirmed_groups(views: _Views, groups: Array) -> Array:
    """Return which groups are objects.

    A tile is the authority on its core. A view that lies mostly in the core of a tile that does
    not report it is therefore discarded; keeping it would raise the counts along every seam.
    """
    has_majority = 2 * np.bincount(groups, views.core_areas) >= _compute_maxima(views.areas, groups)
    is_owned = np.bincount(groups, views.is_owned) > 0
    is_confirmed: Array = is_owned | (has_majority & (np.bincount(groups) > 1))
    return is_confirmed


def _choose_tiles(
    views: _Views, groups: Array, segmented_tiles: Array | None
) -> tuple[Array, Array]:
    """Return for each view whether it is in its group's best tile, and if that tile suffices.

    A candidate is all views that one tile has in a group. With `segmented_tiles`, a candidate
    suffices only where the pieces would misrepresent the object.
    """
    order = np.lexsort((views.tile_keys, groups))
    starts = np.union1d(find_run_starts(groups[order]), find_run_starts(views.tile_keys[order]))
    view_counts, candidate_groups = np.diff(starts, append=len(order)), groups[order[starts]]

    def reduce_candidates(function: np.ufunc, values: Array) -> Array:
        return function.reduceat(values[order], starts)

    areas = reduce_candidates(np.add, views.areas)
    piece_areas = np.bincount(groups, views.core_areas)[candidate_groups]
    covers_pieces = areas >= piece_areas
    is_whole = reduce_candidates(np.logical_and, views.is_whole)
    is_whole &= areas >= _MIN_AREA_RATIO * piece_areas
    if segmented_tiles is not None:
        is_split = (_compute_maxima(view_counts, candidate_groups) > 1)[candidate_groups]
        is_whole &= is_split | (piece_areas < _MIN_AREA_RATIO * areas)
        is_segmented = np.isin(views.corner_tile_keys, segmented_tiles).all(1)
        covers_pieces &= ~reduce_candidates(np.logical_and, is_segmented)
    suffices = is_whole | covers_pieces
    core_areas = reduce_candidates(np.add, views.core_areas)
    is_owned = reduce_candidates(np.logical_or, views.is_owned)
    ranking = np.lexsort((-core_areas, ~is_owned, ~suffices, candidate_groups))
    best_candidates = ranking[find_run_starts(candidate_groups[ranking])]
    best_tiles = views.tile_keys[order[starts[best_candidates]]]
    return views.tile_keys == best_tiles[groups], suffices[best_candidates][groups]


def _compute_maxima(values: Array, groups: Array) -> Array:
    """Return the maximum of the non-negative `values` in each of `groups`."""
    maxima = np.zeros(groups.max() + 1, values.dtype)
    np.maximum.at(maxima, groups, values)
    return maxima


def _sort_pieces(pieces: pa.Table) -> pa.Table:
    if not len(pieces):
        return pieces
    tops, lefts = get_origins(pieces).T
    core_areas, object_indices = pieces[".core_area"].to_numpy(), pieces[".object"].to_numpy()
    return pieces.take(np.lexsort((lefts, tops, -core_areas, object_indices)))
