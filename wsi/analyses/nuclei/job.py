"""The plan, map and reduce steps of the nuclei analysis."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from wsi.analyses.nuclei import columns
from wsi.analyses.nuclei.reduce import build_steps, pack_part, reduce_slide
from wsi.analyses.nuclei.segmenter import SEAM_TABLES, TiledSegmenter
from wsi.declarations import Analysis
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step, run_steps
from wsi.grading import haralick
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.nuclei import measure
from wsi.nuclei.detector import (
    ALIGNMENT,
    HALO,
    Appearance,
    Detector,
    Nuclei,
    add_classifications,
    analyze_appearance,
)
from wsi.nuclei.network import get_classes
from wsi.pipeline.instances.views import TileGrid
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Scope, find_scope
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.study.records import Outcome, Record

if TYPE_CHECKING:
    from wsi.report.slide import Page

# The maximum extent beyond a region of a nucleus whose centroid is inside it.
_REGION_MARGIN_UM = 32


class _Context(NamedTuple):
    scope: Scope
    appearance: Appearance


class NucleiJob(Job):
    stages = ("nuclei",)
    overlap = HALO

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        self.detector = Detector(parameters, self.models["nuclei"], options.segmenter)
        self.add_user_code("segmenter", options.segmenter)
        # The columns of the model's classes exist on every stain, so all slides share a schema.
        self._schema = parquet.build_schema(
            columns.build_nucleus_columns(
                get_classes(self.detector.model),
                chromatin=parameters.chromatin,
                neighbourhood=parameters.neighbourhood,
            )
        )

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        scope = find_scope(entry, slide, self.p)
        appearance = analyze_appearance(self.detector, scope.sample.pixels, self.p)
        return Plan(scope, scope.compute_mask(_REGION_MARGIN_UM), _Context(scope, appearance))

    def map_task(self, tiles: Iterable[Tile]) -> Part:
        tiles = list(tiles)
        context = tiles[0].context
        if segmenter := self._create_segmenter(context):
            nuclei, seam_tables = segmenter.segment_tiles(tiles)
            return self._pack_nuclei(nuclei, context) | seam_tables
        return self._pack_nuclei(super().map_task(tiles)["nuclei"], context)

    def _create_segmenter(self, context: _Context) -> TiledSegmenter | None:
        if not self.detector.segmenter:
            return None
        grid, extent = TileGrid(self.size, self.overlap), context.scope.extent
        return TiledSegmenter(
            self.detector.segmenter, grid, extent, context.appearance, self._build_table
        )

    def _pack_nuclei(self, nuclei: pa.Table, context: _Context) -> Part:
        staining = context.appearance.staining
        classes = self.detector.get_classes(staining)
        return pack_part(nuclei, context.scope, self._schema, classes, staining.kind)

    def map(self, tile: Tile) -> Part:
        tile, (scope, appearance) = tile.crop_to_mask(ALIGNMENT), tile.context
        nuclei = self.detector.detect_nuclei(tile.rgb, tile.tissue, appearance)
        centers = np.c_[nuclei.columns["x"], nuclei.columns["y"]]
        nuclei = nuclei.select(
            tile.contains_in_core(*centers.T)
            & scope.extent.holds(*tile.to_slide_coordinates(centers).T)
        )
        return {"nuclei": self._build_table(nuclei, tile)}

    def _build_table(self, nuclei: Nuclei, tile: Tile) -> pa.Table:
        appearance = tile.context.appearance
        if self.p.chromatin:
            matrices = measure.compute_cooccurrences(
                nuclei.outlines, tile.rgb, appearance.glass, appearance.staining, haralick.LEVELS
            )
            texture = zip(haralick.NAMES, haralick.compute_matrix_features(matrices).T, strict=True)
            nuclei.columns.update({f"chromatin_{name}": values for name, values in texture})
        classes = self.detector.get_classes(appearance.staining)
        return add_classifications(nuclei.to_table(tile.to_slide_coordinates), classes, self.p)

    def combine(self, output: MapOutput) -> Step | None:
        # Only neighborhoods repay separate tasks. `reduce` completes a segmenter's nuclei first.
        if self.p.neighbourhood and not self.detector.segmenter:
            return self._build_steps(output.plan.context, output.parts)
        return None

    def reduce(self, work: Work, parts: Parts) -> Outcome:
        context = work.plan.context
        staining, segmenter = context.appearance.staining, self._create_segmenter(context)
        if segmenter and (nuclei := segmenter.merge_seam_nuclei(work, parts.select(*SEAM_TABLES))):
            parts = parts.append(self._pack_nuclei(nuclei, context))
        combined = work.combined or run_steps(self._build_steps(context, parts))
        return reduce_slide(work, parts, combined, self._schema, staining, self.p)

    def _build_steps(self, context: _Context, parts: Parts) -> Step:
        staining = context.appearance.staining
        classes = self.detector.get_classes(staining)
        return build_steps(parts, context.scope, classes, staining.kind, self.p)

    def plan_page(self, entry: SlideInput, slide: Slide) -> Plan:
        return Plan(find_scope(entry, slide, self.p), None)

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.nuclei.page import build_page

        return build_page(
            work, record, self.detector.model.card if self.detector.uses_network else None
        )
