"""Run a user's segmenter on tiles, and merge the nuclei that tile borders cut."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from wsi import limits
from wsi.engine.parts import Part, Parts, merge_parts
from wsi.imaging.boxes import Box
from wsi.imaging.object_spans import ObjectSpans
from wsi.imaging.spans import fill_spans
from wsi.nuclei import detector
from wsi.pipeline.instances import resolution, views
from wsi.pipeline.instances.views import TileGrid
from wsi.pipeline.scope import Region
from wsi.pipeline.work import Work
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.tiles import Tile
from wsi.types import Array

SEAM_TABLES = views.VIEW_TABLE, views.WINDOW_TABLE


@dataclass(frozen=True)
class TiledSegmenter:
    """A user's segmenter on the tiles of one slide."""

    segmenter: detector.Segmenter
    grid: TileGrid
    extent: Region
    appearance: detector.Appearance
    build_table: Callable[[detector.Nuclei, Tile], pa.Table]
    """Converts the nuclei of a tile to rows in full-resolution pixels."""

    def segment_tiles(self, tiles: Iterable[Tile]) -> tuple[pa.Table, Part]:
        """Return the nuclei within the cores of one task's `tiles`, and its `SEAM_TABLES`."""
        part = merge_parts(map(self._segment_tile, tiles))
        seam_tables = views.describe_views(part[views.VIEW_TABLE], self.grid)
        return self._select_in_extent(part["nuclei"]), seam_tables

    def merge_seam_nuclei(self, work: Work, parts: Parts) -> pa.Table | None:
        """Return the nuclei that cross seams, from the `SEAM_TABLES` of `parts`, if there are any.

        A nucleus that no tile saw whole is measured here, from its merged pixels.
        """
        tables = []
        for resolved in resolution.resolve_views(parts, self.grid).iterate_parts(parts):
            tables.append(views.get_row_columns(resolved.whole_views))
            objects, _ = resolution.merge_piece_spans(resolved.pieces, self.grid)
            spans_by_object = np.split(objects.spans, objects.offsets[1:])[:-1]
            for spans, box in zip(spans_by_object, objects.compute_boxes().tolist(), strict=True):
                tables.append(self._measure_object(work, spans, Box(*box)))
        tables = list(filter(len, map(self._select_in_extent, tables)))
        return pa.concat_tables(tables) if tables else None

    def _segment_tile(self, tile: Tile) -> Part:
        origin, tile = np.array(tile.core_box[:2]), tile.crop_to_mask(detector.ALIGNMENT)
        labels = detector.run_segmenter(self.segmenter, tile.rgb, tile.tissue)
        nuclei, has_outline = detector.measure_labels(labels, tile.rgb, self.appearance)
        objects = ObjectSpans.from_labels(labels, *tile.origin).select(has_outline)
        origins = np.tile(origin, (len(objects), 1))
        is_interior, is_on_seam = views.classify_objects(objects, origins, self.grid)
        view_columns = views.build_label_views(
            objects.select(is_on_seam), origins[is_on_seam], self.grid
        )
        seam_rows = self.build_table(nuclei.select(is_on_seam), tile)
        return {
            "nuclei": self.build_table(nuclei.select(is_interior), tile),
            views.VIEW_TABLE: views.append_columns(seam_rows, view_columns),
        }

    def _measure_object(self, work: Work, spans: Array, box: Box) -> pa.Table:
        """Return the row of the nucleus that has `spans` and the bounding `box`."""
        if max(box.shape) > limits.TILE_SIDE_PX:
            raise work.slide.make_error(
                f"the segmenter returned an object of {max(box.shape) * ANALYSIS_MPP:.0f} µm; the "
                f"limit for a nucleus is {limits.TILE_SIDE_PX * ANALYSIS_MPP:.0f} µm. "
                "Use map_tiles(instances=True) for larger objects"
            )
        plane, plan = work.slide.plane(ANALYSIS_MPP), work.plan
        assert plan.mask is not None
        tile = Tile(
            box, self.grid.overlap, ANALYSIS_MPP, plane, plan.mask, plane.read, plan.context
        )
        labels, (top, left) = np.zeros(tile.box.shape, np.int32), tile.origin
        fill_spans(
            spans - np.array([top, left, left], np.int32), np.ones(len(spans), np.int32), labels
        )
        return self.build_table(detector.measure_labels(labels, tile.rgb, self.appearance)[0], tile)

    def _select_in_extent(self, nuclei: pa.Table) -> pa.Table:
        return nuclei.filter(self.extent.holds(nuclei["x"].to_numpy(), nuclei["y"].to_numpy()))
