"""The plan, map and reduce steps of the MVD analysis."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from wsi.analyses.mvd import reduce as mvd_reduce
from wsi.analyses.mvd.bands import VesselAssembler, divide_into_bands
from wsi.analyses.mvd.cells import get_cell_size
from wsi.engine import parts as part_files
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.errors import SlideError
from wsi.imaging import focus
from wsi.imaging.boxes import Box
from wsi.io.cohort import SlideInput
from wsi.io.edits import VesselEdit, filter_by_type
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Scope, find_scope
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.slides.readers.source import GLASS
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.study.records import Outcome, Record
from wsi.types import Array
from wsi.vessels import (
    cell_statistics,
    clusters,
    colors,
    defocus,
    evidence,
    noise,
    profiles,
    subimages,
)
from wsi.vessels.staining import Staining, downsample_by_two, estimate_staining

if TYPE_CHECKING:
    from wsi.report.slide import Page

# A vessel is assigned by its center, so it must be segmented completely beyond a region's edge.
_REGION_MARGIN_UM = 150
# Pixels are read in strips that are small enough for the allocator to reuse their memory.
_STRIP_AREA_PX = 3072**2
# The evidence in a tile's core depends on that within this distance, at 1 µm per pixel.
_EVIDENCE_MARGIN_PX = 4


@dataclass(frozen=True)
class _Context:
    scope: Scope
    staining: Staining
    defocus: defocus.Defocus


class MvdJob(Job):
    stages = ("colors", "angiogenesis", "vessels")
    step = subimages.STRIDE
    overlap = subimages.STRIDE + 2 * noise.MARGIN_PX
    # With this overlap, reading tiles individually would decode the slide 1.6 times.
    square_px = 28 * step

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        scope = find_scope(entry, slide, self.p)
        sample = scope.sample.pixels
        if self.p.stain != "double" and sample.is_certainly_he:
            raise SlideError(
                "the slide appears to be H&E (eosin, no DAB); MVD requires a CD31 or CD34 stain"
            )
        blur = defocus.estimate_defocus(scope.sample.blurs_um)
        classes = self.models["colors"].arrays["classes"]
        staining = estimate_staining(sample.rgb, sample.glass, classes, self.p, blur.excess_um)
        return Plan(scope, scope.compute_mask(_REGION_MARGIN_UM), _Context(scope, staining, blur))

    def map_task(self, tiles: Iterable[Tile]) -> Part:
        """Process `tiles` as one merged tile if that gives the network fewer input pixels."""
        tiles = [tile.crop_to_mask(self.step) for tile in tiles]
        cores = np.array([tile.core_box for tile in tiles])
        square = Box.from_boxes(cores)
        merged = replace(tiles[0], core_box=square, read=tiles[0].plane.read)
        if _count_network_pixels(merged) < sum(map(_count_network_pixels, tiles)):
            tiles = [merged]
        return super().map_task(tiles)

    def map(self, tile: Tile) -> Part:
        """Compute the subimage features, vessels and cell sums of `tile`.

        A subimage belongs to the tile that contains its center, so it extends above and left of the
        core.
        """
        network_box = _compute_network_box(tile)
        filter_radius = defocus.FILTER_RADIUS_PX if tile.context.defocus.excess_um else 0
        frame = Box(*tile.box[:2], *network_box.expand(filter_radius).scale(2)[2:])
        classes, coarse_rgb, blur_by_patch = _read_colors(tile, frame)
        classes = noise.remove_inner_noise(classes)
        network_slices = network_box.scale(2).get_relative_slices(frame)
        return {
            "subimages": self._measure_subimages(tile, classes, frame),
            **self._detect_vessels(
                tile,
                coarse_rgb[network_box.get_relative_slices(frame.to_grid_cells(2))],
                classes[network_slices],
                network_box,
                blur_by_patch,
            ),
        }

    def _measure_subimages(self, tile: Tile, classes: Array, frame: Box) -> pa.Table:
        scope, double = tile.context.scope, tile.context.staining.double
        complete = tile.core_box & Box(
            self.step, self.step, *(side - self.step + 1 for side in tile.plane.shape)
        )
        lattice = (
            np.indices(Box.from_shape(complete.shape).to_grid_cells(self.step).shape)
            .reshape(2, -1)
            .T
        )
        centers = lattice * self.step + complete[:2]
        y, x = (centers * tile.plane.scale).T
        on_tissue = scope.tissue.mask.sample_points(*(centers[:, ::-1].T + 0.5) * self.mpp)
        included = on_tissue & scope.extent.holds(x, y)
        features = subimages.compute_subimage_features(
            classes, centers[included] - self.step - frame[:2], red=double
        )
        table = {
            "x": x[included],
            "y": y[included],
            **dict(zip(subimages.FEATURES, features.T, strict=True)),
        }
        table["p_angiogenesis"] = (
            subimages.predict_angiogenesis(self.models["angiogenesis"].arrays, features)
            if double
            else np.full(len(features), np.nan)
        )
        return pa.table(table)

    def _detect_vessels(
        self, tile: Tile, rgb: Array, classes: Array, frame: Box, blur_by_patch: dict[Box, float]
    ) -> Part:
        """Return the vessels and cell sums of `tile`.

        `rgb` and `frame` are at 1 µm per pixel, and `classes` at 0.5 µm.
        """
        context: _Context = tile.context
        core = tile.core_box.to_grid_cells(2)
        analysis_mask = np.zeros(frame.shape, np.bool_)
        on_slide = core.expand(_EVIDENCE_MARGIN_PX) & _get_coarse_plane_box(tile)
        if not on_slide.is_empty:
            analysis_mask[on_slide.get_relative_slices(frame)] = tile.mask.sample_box(
                on_slide.scale(2), self.mpp, 2
            )
        image = self._compute_evidence(context.staining.compute_amounts(rgb), analysis_mask)
        image *= analysis_mask
        if context.staining.double:
            evidence.mark_red_neighbors(image, classes)
        cell_px = get_cell_size(context.scope)
        sums = cell_statistics.compute_cell_sums(rgb, image, analysis_mask, frame, core, cell_px)
        for patch, blur_um in blur_by_patch.items():
            center = np.add(patch[:2], patch[2:]) // 4 // cell_px - core.to_grid_cells(cell_px)[:2]
            sums[*center, cell_statistics.BLUR_NM] = round(1000 * blur_um)
        bodies = clusters.encode_runs(image[core.get_relative_slices(frame)], *core[:2])
        interior, crossing = clusters.split_at_edges(bodies, core)
        return {
            "vessels": profiles.find_vessels(interior, context.scope.get_cell_size_px(1), self.p),
            "spans": part_files.encode_patch(0, 0, crossing.spans),
            "values": pa.table({"values": crossing.values}),
            "cells": part_files.encode_patch(
                *core.to_grid_cells(cell_px)[:2], sums.astype(np.uint32)
            ),
        }

    def _compute_evidence(self, amounts: Array, mask: Array) -> Array:
        logits = evidence.predict_logits(amounts, self.models["vessels"], mask)
        return evidence.compute_evidence(amounts, logits, self.p)

    def combine(self, output: MapOutput) -> Step:
        assembler = self._create_assembler(output.entry, output.plan, output.parts)
        return mvd_reduce.build_steps(assembler, divide_into_bands(output.tile_origins, self.size))

    def reduce(self, work: Work, parts: Parts) -> Outcome:
        return mvd_reduce.reduce_slide(
            work, self._create_assembler(work.entry, work.plan, parts), work.plan.context.defocus
        )

    def _create_assembler(self, entry: SlideInput, plan: Plan, parts: Parts) -> VesselAssembler:
        edits = filter_by_type(entry.edits, VesselEdit)
        return VesselAssembler(parts, plan.context.scope, plan.context.staining, self.p, edits)

    def plan_page(self, entry: SlideInput, slide: Slide) -> Plan:
        return Plan(find_scope(entry, slide, self.p), None)

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.mvd.page import build_page

        return build_page(work, record, self.models["angiogenesis"].card)


def _compute_network_box(tile: Tile) -> Box:
    return evidence.compute_input_box(tile.core_box.to_grid_cells(2))


def _get_coarse_plane_box(tile: Tile) -> Box:
    """Return the box of the slide's whole pixels at 1 µm."""
    return Box.from_shape(tuple(side // 2 for side in tile.plane.shape))


def _count_network_pixels(tile: Tile) -> int:
    return math.prod(_compute_network_box(tile).shape)


def _divide_into_strips(box: Box) -> list[Box]:
    """Return the fewest strips of `box` whose borders cross no focus patch."""
    pitch = defocus.PATCH_PITCH_PX
    height = max(_STRIP_AREA_PX // box.shape[1] // pitch, 1) * pitch
    tops = range(box.top - box.top % pitch, box.bottom, height)
    return [box & box._replace(top=top, bottom=top + height) for top in tops]


def _read_colors(tile: Tile, frame: Box) -> tuple[Array, Array, dict[Box, float]]:
    """Return the color classes of `frame`, its RGB at 1 µm, and the blur of each focus patch.

    The classes are 0 outside the slide. The RGB has its focus restored.
    """
    patches, blur_by_patch = defocus.list_focus_patches(tile.core_box, tile.plane.box), {}
    classes = np.empty(frame.shape, np.uint8)
    coarse_rgb = np.empty((*frame.to_grid_cells(2).shape, 3), np.uint8)
    if (inside := frame & tile.plane.box) != frame:
        classes[:], coarse_rgb[:] = 0, GLASS

    def add_strip(strip: Box) -> None:
        rgb = tile.read(aligned_strip := strip.align_to_grid(2))
        coarse_slices = aligned_strip.to_grid_cells(2).get_relative_slices(frame.to_grid_cells(2))
        downsample_by_two(rgb, coarse_rgb[coarse_slices])
        # Strips start at even coordinates, so alignment only adds a last row or column.
        palette = tile.context.staining.palette
        colors.write_classes(rgb, palette, classes, strip.translate(-frame.top, -frame.left))
        for patch in (patch for patch in patches if patch & strip == patch):
            if (
                blur_um := focus.estimate_blur_um(rgb[patch.get_relative_slices(aligned_strip)])
            ) > 0:
                blur_by_patch[patch] = blur_um

    for strip in _divide_into_strips(inside):
        add_strip(strip)
    # The filter reflects the image at the slide's border, where a step to white would ring.
    on_slide = frame.to_grid_cells(2) & _get_coarse_plane_box(tile)
    if (excess_um := tile.context.defocus.excess_um) and not on_slide.is_empty:
        slices = on_slide.get_relative_slices(frame.to_grid_cells(2))
        coarse_rgb[slices] = defocus.restore_focus(coarse_rgb[slices], excess_um)
    return classes, coarse_rgb, blur_by_patch
