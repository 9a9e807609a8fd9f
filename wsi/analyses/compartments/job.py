"""The plan and map steps of `wsi compartments`."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from wsi import limits
from wsi.analyses.compartments import reduce
from wsi.analyses.compartments.features import CellFeatureExtractor
from wsi.analyses.grade.encoder import add_encoder_to_recipe, load_matching_encoder
from wsi.compartments import encoder
from wsi.compartments.classifier import CONTEXT_UM, CellClassifier
from wsi.declarations import Analysis
from wsi.engine.parts import Part, Parts, encode_patch
from wsi.imaging.boxes import Box
from wsi.io import edits
from wsi.io.cohort import SlideInput
from wsi.models.cells import CELL_PX, compute_cell_fractions
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Scope, find_scope
from wsi.pipeline.work import Plan, Work
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.study.records import Outcome, Record
from wsi.types import Array

if TYPE_CHECKING:
    from wsi.report.slide import Page

# A tile at 1 µm covers four times the stored pixels of one at the usual 0.5 µm.
_MAX_TILE_PX = 1024
# The support of the smoothing filter, in standard deviations.
_SMOOTHING_RADIUS = 4


class CompartmentJob(Job):
    stages = ("compartments",)
    step, mpp, square_px = encoder.BLOCK_PX, encoder.MPP, _MAX_TILE_PX

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        self.size, self.model = min(self.size, _MAX_TILE_PX), self.models["compartments"]
        self.classifier = CellClassifier.from_model(self.model)
        self.extractor = CellFeatureExtractor(
            self.model.extract_submodel("network"),
            load_matching_encoder(self.model, options.encoder),
            self.model.card.settings["ignores_dab"],
        )
        add_encoder_to_recipe(self, options.encoder, self.extractor.user_encoder)

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        super().validate_inputs(entry, slide)
        self._check_slide_area(slide)

    def _check_slide_area(self, slide: Slide) -> None:
        """Raise `SlideError` if the planes of the reduce, which include glass, are too large."""
        area_mm2 = slide.width * slide.height * math.prod(slide.require_pixel_size()) / 1e6
        class_count = len(self.model.card.settings["classes"])
        if area_mm2 > (max_mm2 := limits.COMPARTMENT_CLASS_MM2 / class_count):
            raise slide.make_error(
                f"its scanned area is {area_mm2:,.0f} mm², and the limit for a model of "
                f"{class_count} classes is {max_mm2:,.0f} mm²"
            )

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        self._check_slide_area(slide)
        # A region that is drawn for another analysis must not remove the rest of the slide.
        region_ids = set(_get_region_edit_ids(entry))
        other_edits = {key: edit for key, edit in entry.edits.items() if key not in region_ids}
        scope = find_scope(replace(entry, edits=other_edits), slide, self.p)
        sigma_um = max(self.p.smoothing_um, CONTEXT_UM)
        margin_um = _SMOOTHING_RADIUS * sigma_um + 2 * encoder.CELL_UM
        return Plan(scope, scope.compute_mask(around_region_um=margin_um), scope)

    def map(self, tile: Tile) -> Part:
        scope: Scope = tile.context
        box_by_block = {
            block: box
            for block in (tile.core_box & tile.plane.box).iterate_blocks(encoder.BLOCK_PX)
            if not tile.mask.compute_bounding_box(block, self.mpp).is_empty
            and not (box := encoder.crop_block(block, scope.tissue.mask, tile.plane.box)).is_empty
        }
        if not box_by_block:
            return {}
        frame = Box.from_boxes(list(box_by_block.values()))
        rgb, patches = tile.read(frame), []
        for block, box in box_by_block.items():
            planes = self._classify_cells(scope, box, rgb[box.get_relative_slices(frame)])
            cells, own_cells = (b.to_grid_cells(CELL_PX) for b in (box, box & block))
            own_planes = planes[own_cells.get_relative_slices(cells)]
            patches.append(encode_patch(own_cells.top, own_cells.left, own_planes))
        return {"cells": pa.concat_tables(patches)}

    def _classify_cells(self, scope: Scope, box: Box, rgb: Array) -> Array:
        """Return the tissue fraction, the novelty and the logit terms of each cell of `box`."""
        features = self.extractor.compute_features(scope, box, rgb)
        tissue = compute_cell_fractions(scope.tissue.mask.sample_box(box, self.mpp))
        novelty = self.classifier.compute_novelty(features.reshape(tissue.size, -1))
        terms = self.classifier.compute_logit_terms(features)
        return np.dstack([tissue, novelty.reshape(tissue.shape), terms]).astype(np.float32)

    def reduce(self, work: Work, parts: Parts) -> Outcome:
        outcome = reduce.write_results(work, parts, self.model.card, self.p)
        reason = "compartments covers the whole slide; draw a compartment to correct it"
        return outcome.with_changes(
            unapplied=dict.fromkeys(_get_region_edit_ids(work.entry), reason)
        )

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.compartments.page import build_page

        return build_page(work, record, self.model.card)


def _get_region_edit_ids(entry: SlideInput) -> list[str]:
    """Return the ids of the drawn regions of `entry`, without its exclusions."""
    drawings = edits.filter_by_type(entry.edits, edits.Drawing)
    return [key for key, drawing in drawings.items() if drawing.label]
