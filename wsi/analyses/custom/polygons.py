"""Merge the polygons of returned DataFrames that tile borders cut."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi.engine.parts import Part, Parts
from wsi.imaging import raster
from wsi.imaging.object_spans import ObjectSpans, find_run_starts
from wsi.imaging.polygons import extract_polygons
from wsi.pipeline.instances import resolution, views
from wsi.pipeline.instances.views import TileGrid
from wsi.pipeline.scope import Scope
from wsi.slides.plane import Plane
from wsi.slides.tiles import Tile
from wsi.types import Array

PIECE_COUNT_COLUMN = "piece_count"
# Contour tracers follow pixel edges, centers or indices. A cut outline thus ends at one of these
# offsets from the first edge of the tile, or from the last.
_FIRST_BORDER_OFFSETS, _LAST_BORDER_OFFSETS = (-0.5, 0, 0.5), (-1, -0.5, 0)


class PolygonSplitter:
    """Separates the rows that one tile decides from the polygons that cross a seam, in one task."""

    def __init__(self, grid: TileGrid, is_enabled: bool) -> None:
        self._grid, self._is_enabled = grid, is_enabled
        self._seam_views: list[pa.Table] = []
        # The geometries are kept alive, so that their ids are not reused.
        self._upstream_geometries: dict[int, shapely.Geometry] = {}

    def track_upstream_objects(self, tile: Tile) -> Tile:
        """Return `tile`, recording the outlines that `tile.objects` returns: no tile cut those."""

        def read_objects(*arguments: Any) -> pd.DataFrame:
            assert tile.read_objects is not None
            rows: pd.DataFrame = tile.read_objects(*arguments)
            self._upstream_geometries |= {id(shape): shape for shape in rows.get("geometry", ())}
            return rows

        return replace(tile, read_objects=read_objects)

    def remove_seam_rows(self, table: pd.DataFrame, tile: Tile) -> pd.DataFrame:
        """Store the polygons of `table` that cross a seam, and return the other rows."""
        if not self._is_enabled or "geometry" not in table:
            return table
        table = table.assign(**{PIECE_COUNT_COLUMN: table.get(PIECE_COUNT_COLUMN, 1)})
        geometries = table["geometry"].to_numpy()
        indices = np.flatnonzero(self._find_candidates(geometries, tile))
        if not len(indices):
            return table
        outlines = shapely.transform(
            _extend_to_border(geometries[indices], tile.box.shape[0]),
            lambda points: points + tile.origin[::-1],
        )
        objects = raster.rasterize_spans(outlines, tile.plane.box)
        origins = np.tile(tile.core_box[:2], (len(indices), 1))
        is_interior, is_on_seam = views.classify_objects(objects, origins, self._grid)
        if is_on_seam.any():
            rows = table.iloc[indices[is_on_seam]]
            self._add_views(rows, outlines[is_on_seam], objects.select(is_on_seam), tile)
        # A shape that bends around the core can have its center there, but belongs to other tiles.
        is_outside = ~is_interior & ~is_on_seam & (objects.span_counts > 0)
        corners = objects.select(is_outside).compute_boxes() - [0, 0, 1, 1]
        corner_tiles = corners // self._grid.size
        is_outside[is_outside] = (corner_tiles[:, :2] != corner_tiles[:, 2:]).any(1)
        return table.iloc[np.delete(np.arange(len(table)), indices[is_on_seam | is_outside])]

    def build_part(self) -> Part:
        """Return the tables of the stored polygons."""
        if not self._seam_views:
            return {}
        seam_views = pa.concat_tables(self._seam_views, promote_options="permissive")
        part = views.describe_views(seam_views, self._grid, may_be_nested=True)
        return part | {views.VIEW_TABLE: part[views.VIEW_TABLE].drop_columns(".spans")}

    def _find_candidates(self, geometries: Array, tile: Tile) -> Array:
        """Return which `geometries` are polygons whose bounds reach a seam of `tile`."""
        bounds, side = shapely.bounds(geometries), tile.box.shape[0]
        start, stop = tile.overlap, side - tile.overlap
        is_candidate: Array = _find_cut_sides(geometries, side).any(1)
        if tile.overlap:
            is_candidate |= ((bounds[:, :2] < start) | (bounds[:, 2:] > stop)).any(1)
        is_candidate &= ((bounds[:, :2] < stop) & (bounds[:, 2:] > start)).all(1)
        is_candidate &= np.isfinite(bounds).all(1) & (shapely.get_dimensions(geometries) == 2)
        is_candidate[is_candidate] = [
            id(shape) not in self._upstream_geometries for shape in geometries[is_candidate]
        ]
        return is_candidate

    def _add_views(
        self, rows: pd.DataFrame, outlines: Array, objects: ObjectSpans, tile: Tile
    ) -> None:
        points, geometries = rows[["x", "y"]].to_numpy(np.float64), rows["geometry"].to_numpy()
        x, y = tile.to_slide_coordinates(points).T
        wkb = shapely.to_wkb(shapely.transform(geometries, tile.to_slide_coordinates))
        table = pa.Table.from_pandas(
            pd.DataFrame(rows).assign(x=x, y=y, geometry=wkb), preserve_index=False
        )
        top, left, bottom, right = tile.box
        is_tile_shaped = (shapely.bounds(outlines) == (left, top, right, bottom)).all(1)
        is_tile_shaped &= shapely.area(outlines) == (bottom - top) * (right - left)
        columns = views.build_view_columns(objects, np.array(tile.core_box[:2])) | {
            ".outline": shapely.to_wkb(outlines),
            ".is_owned": tile.contains_in_core(*points.T),
            ".is_tile_shaped": is_tile_shaped,
        }
        self._seam_views.append(views.append_columns(table, columns))


def _find_cut_sides(geometries: Array, side: int) -> Array:
    """Return which of the four bounds of `geometries` are on the border of a tile of `side`."""
    offsets = (shapely.bounds(geometries) - [0, 0, side, side]).round(6)
    is_first_cut = np.isin(offsets[:, :2], _FIRST_BORDER_OFFSETS)
    is_last_cut = np.isin(offsets[:, 2:], _LAST_BORDER_OFFSETS)
    # An outline along pixel edges that ends at the last pixel index is one pixel from the border.
    is_ambiguous = (offsets[:, 2:] == -1).any(1)
    is_ambiguous[is_ambiguous] = _find_staircases(geometries[is_ambiguous])
    is_last_cut[is_ambiguous] &= offsets[is_ambiguous, 2:] != -1
    return np.hstack([is_first_cut, is_last_cut])


def _find_staircases(polygons: Array) -> Array:
    """Return which `polygons` follow pixel edges. Other tracers cut concave corners diagonally."""
    edges, indices = raster.extract_edges(polygons)
    is_diagonal = (edges[:, :2] != edges[:, 2:]).all(1)
    is_rectilinear = np.bincount(indices, is_diagonal, len(polygons)) == 0
    return is_rectilinear & (shapely.area(polygons) < shapely.area(shapely.envelope(polygons)))


def _extend_to_border(polygons: Array, side: int) -> Array:
    """Move the cut vertices of `polygons` to the tile's edge, so that adjacent pieces meet."""
    bounds = shapely.bounds(polygons)
    points, indices = shapely.get_coordinates(polygons, return_index=True)
    is_cut = (np.tile(points, 2) == bounds[indices]) & _find_cut_sides(polygons, side)[indices]
    points[is_cut[:, :2]], points[is_cut[:, 2:]] = 0, side
    extended_polygons: Array = shapely.set_coordinates(polygons.copy(), points)
    return extended_polygons


def iterate_seam_rows(
    parts: Parts, scope: Scope, plane: Plane, grid: TileGrid
) -> Iterator[tuple[Part, list[pa.Table]]]:
    """Yield each of `parts`, with the rows of the polygons on seams that it completes."""
    for resolved in resolution.resolve_views(parts, grid).iterate_parts(parts):
        tables = [views.get_row_columns(resolved.whole_views)] if len(resolved.whole_views) else []
        tables += [_merge_pieces(resolved.pieces, plane, grid)] if len(resolved.pieces) else []
        yield (
            resolved.part,
            [t.filter(scope.extent.holds(t["x"].to_numpy(), t["y"].to_numpy())) for t in tables],
        )


def _merge_pieces(pieces: pa.Table, plane: Plane, grid: TileGrid) -> pa.Table:
    """Return one row per object: the union of its `pieces`, with the columns of the largest."""
    tops, lefts, bottoms, rights = grid.get_cores(views.get_origins(pieces)).T
    cores = shapely.box(lefts, tops, rights, bottoms)
    outlines = shapely.make_valid(shapely.from_wkb(pieces[".outline"]), method="structure")
    starts = find_run_starts(pieces[".object"].to_numpy())
    unions = [
        _unite_polygons(group)
        for group in np.split(shapely.intersection(outlines, cores), starts[1:])
    ]
    slide_size = plane.header.shapes[0][::-1]
    geometries = shapely.transform(
        unions, lambda xy: np.minimum(xy * plane.scale[::-1], slide_size)
    )
    x, y = shapely.get_coordinates(shapely.centroid(geometries)).T
    merged_columns = {
        "x": x,
        "y": y,
        "geometry": shapely.to_wkb(geometries),
        PIECE_COUNT_COLUMN: np.diff(starts, append=len(pieces)),
    }
    return views.append_columns(views.get_row_columns(pieces).take(starts), merged_columns)


def _unite_polygons(pieces: Array) -> shapely.Geometry:
    union = shapely.union_all(pieces)
    if union.geom_type == "Polygon":
        return union
    polygons = extract_polygons(union)
    return polygons.geoms[0] if len(polygons.geoms) == 1 else polygons
