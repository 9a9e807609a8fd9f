"""The reduce step of `wsi compartments`: polygons, the probability map and the measures."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from wsi.analyses.compartments import columns
from wsi.analyses.compartments.declaration import CompartmentParameters
from wsi.analyses.compartments.features import identify_stain
from wsi.compartments import classifier, encoder, partition
from wsi.engine.parts import Parts, decode_patches
from wsi.errors import SlideError
from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.pixel_outlines import trace_mask
from wsi.imaging.polygons import extract_polygons
from wsi.io import edits
from wsi.io.annotations import class_names
from wsi.io.maps import write_maps
from wsi.models import Card
from wsi.models.cells import CELL_PX
from wsi.pipeline.scope import Region, Scope
from wsi.pipeline.work import Work
from wsi.study.records import Outcome
from wsi.types import Array, Json

_STAIN_NAMES = {"he": "H&E", "dab": "an immunostain", "other": "neither H&E nor DAB"}


class _Cells(NamedTuple):
    """The planes of the slide's grid of cells."""

    tissue: Array
    probabilities: Array
    is_uncertain: Array
    is_unfamiliar: Array
    is_drawn: Array


class _CellWeights(NamedTuple):
    """The fraction of each cell of `box` that is tissue within a region."""

    box: Box
    values: Array

    def compute_fraction(self, mask: Array) -> float | None:
        """Return the fraction of that tissue in the cells of `mask`, or None if there is none."""
        total = self.values.sum(dtype=np.float64)
        selected = self.values[mask[self.box.slices]].sum(dtype=np.float64)
        return float(selected / total) if total else None


def write_results(
    work: Work, parts: Parts, card: Card, parameters: CompartmentParameters
) -> Outcome:
    """Write the polygons and the map of the slide, and return its measures."""
    scope, cell_px = work.scope, work.scope.get_cell_size_px(encoder.CELL_UM)
    classes, drawings = _index_drawings(card.settings["classes"], work.entry.edits)
    planes = _assemble_planes(work, parts, 2 + 2 * len(card.settings["classes"]))
    novelty, logits = _smooth_scores(planes, parameters.smoothing_um)
    cells = _describe_cells(planes[0], logits, novelty > card.settings["max_novelty"])
    cells = _override_cells(cells, len(classes), drawings, cell_px)
    tissue = _trace_analyzed_tissue(scope)
    areas = partition.partition_area(tissue, logits, cell_px)
    areas += [shapely.MultiPolygon()] * (len(classes) - len(areas))
    area_by_class = dict(
        zip(classes, partition.override_parts(tissue, areas, drawings), strict=True)
    )
    work = replace(work, provenance=work.provenance | {"classes": classes})
    _write_polygons(work, area_by_class)
    weights = _compute_weights(scope, scope.extent, cells.tissue)
    _write_map(work, classes, cells, weights)
    measurer = _Measurer(scope, area_by_class, cells, parameters, _describe_stain(scope, card))
    outcome = work.outcome(measurer.measure_region)
    is_informative = cells.is_uncertain | cells.is_unfamiliar | bool(measurer.stain_reason)
    priority = weights.compute_fraction(is_informative & ~cells.is_drawn)
    return outcome.with_changes(measures=outcome.measures | {"annotation_priority": priority})


def _index_drawings(
    model_classes: Sequence[str], slide_edits: edits.Edits
) -> tuple[list[str], list[tuple[int, shapely.Geometry]]]:
    """Return `model_classes` and any new drawn ones, and each drawing's class index and shape."""
    name_by_key = {columns.format_class_key(name): name for name in model_classes}
    drawings = []
    for drawing in edits.filter_by_type(slide_edits, edits.CompartmentDrawing).values():
        if (key := columns.format_class_key(drawing.label)) in columns.RESERVED_KEYS:
            raise SlideError(f"{drawing.label!r} cannot be a compartment; undo that drawing")
        name_by_key.setdefault(key, drawing.label)
        drawings.append((list(name_by_key).index(key), drawing.shape))
    return list(name_by_key.values()), drawings


def _assemble_planes(work: Work, parts: Parts, plane_count: int) -> Array:
    grid = work.slide.plane(encoder.MPP).box.to_grid_cells(CELL_PX)
    planes = np.zeros((plane_count, *grid.shape), np.float32)
    for part in parts:
        for box, values in decode_patches(part["cells"]) if part else ():
            planes[:, *box.slices] = values.transpose(2, 0, 1)
    return planes


def _smooth_scores(planes: Array, smoothing_um: float) -> tuple[Array, Array]:
    """Return the novelty and the logits, from the `planes` of tissue, novelty and logit terms."""
    tissue, local_planes, context_planes = np.split(planes, [1, len(planes) // 2 + 1])
    local, context = (
        partition.smooth_planes(values, tissue[0], sigma_um / encoder.CELL_UM)
        for values, sigma_um in (
            (local_planes, smoothing_um),
            (context_planes, max(smoothing_um, classifier.CONTEXT_UM)),
        )
    )
    return local[0], local[1:] + context


def _describe_cells(tissue: Array, logits: Array, is_unfamiliar: Array) -> _Cells:
    probabilities = classifier.compute_probabilities(logits)
    is_uncertain = classifier.find_uncertain_cells(logits)
    return _Cells(tissue, probabilities, is_uncertain, is_unfamiliar, np.zeros_like(is_uncertain))


def _override_cells(
    cells: _Cells,
    class_count: int,
    drawings: Sequence[tuple[int, shapely.Geometry]],
    cell_px: tuple[float, float],
) -> _Cells:
    """Make the cells within `drawings` certain and familiar, with the drawn class."""
    new_class_count = class_count - len(cells.probabilities)
    probabilities = np.pad(cells.probabilities, ((0, new_class_count), (0, 0), (0, 0)))
    is_drawn = cells.is_drawn.copy()
    for class_index, shape in drawings:
        box = raster.compute_bounding_box(shape, cell_px) & Box.from_shape(is_drawn.shape)
        is_inside = raster.rasterize_geometry(shape, box, cell_px)
        probabilities[:, *box.slices][:, is_inside] = np.eye(class_count)[:, [class_index]]
        is_drawn[box.slices] |= is_inside
    is_uncertain, is_unfamiliar = cells.is_uncertain & ~is_drawn, cells.is_unfamiliar & ~is_drawn
    return _Cells(cells.tissue, probabilities, is_uncertain, is_unfamiliar, is_drawn)


def _trace_analyzed_tissue(scope: Scope) -> shapely.Geometry:
    mask, slide = scope.tissue.mask, scope.slide
    tissue = trace_mask(mask.cells, scope.get_cell_size_px(mask.cell_um))
    extent = scope.extent.geometry or shapely.box(0, 0, slide.width, slide.height)
    return extract_polygons(tissue & extent)


def _write_polygons(work: Work, area_by_class: dict[str, shapely.Geometry]) -> None:
    pixel_mm2 = np.prod(work.slide.require_pixel_size()) / 1e6
    chunks = []
    for name, area in area_by_class.items():
        polygons = shapely.get_parts(extract_polygons(area))
        x, y = shapely.get_coordinates(shapely.centroid(polygons)).T
        rows = {"geometry": shapely.to_wkb(polygons), "x": x, "y": y, "class_name": name}
        chunks.append(pd.DataFrame(rows).assign(area_mm2=shapely.area(polygons) * pixel_mm2))
    work.write_table("compartments", [pd.concat(chunks)])


def _write_map(work: Work, classes: Sequence[str], cells: _Cells, weights: _CellWeights) -> None:
    is_analyzed = np.zeros(cells.tissue.shape, np.bool_)
    is_analyzed[weights.box.slices] = weights.values > 0
    # Rounded, so that the map compresses.
    values = np.where(is_analyzed, np.rint(cells.probabilities * 1024) / 1024, np.nan)
    names = [f"p_{columns.format_class_key(name)}" for name in classes]
    y, x = ((np.arange(count) + 0.5) * encoder.CELL_UM for count in is_analyzed.shape)
    layers = dict(zip(names, values, strict=True))
    write_maps(work.file("compartments.zarr"), layers, y, x, work.provenance)


def _describe_stain(scope: Scope, card: Card) -> str | None:
    """Return a reason for review if no training slide had the stain of this one."""
    if not scope.tissue.mask.cells.any():
        return None
    if (stain := identify_stain(scope)) in card.settings["stains"]:
        return None
    return f"its stain looks like {_STAIN_NAMES[stain]}, which the model was not trained on"


def _compute_weights(scope: Scope, region: Region, tissue: Array) -> _CellWeights:
    box, coverage = scope.compute_coverage(region, encoder.CELL_UM, tissue.shape)
    return _CellWeights(box, coverage * tissue[box.slices])


@dataclass(frozen=True)
class _Measurer:
    scope: Scope
    area_by_class: dict[str, shapely.Geometry]
    cells: _Cells
    parameters: CompartmentParameters
    stain_reason: str | None

    def measure_region(self, region: Region) -> Json:
        areas = self._measure_areas(region)
        total = sum(areas.values())
        row: Json = {"tissue_mm2": self.scope.area_mm2(region)}
        for name, area in areas.items():
            key = columns.format_class_key(name)
            row |= {f"{key}_mm2": area, f"{key}_fraction": area / total if total else None}
        weights = _compute_weights(self.scope, region, self.cells.tissue)
        row["uncertain_fraction"] = weights.compute_fraction(self.cells.is_uncertain)
        row["unfamiliar_fraction"] = weights.compute_fraction(self.cells.is_unfamiliar)
        reason = self._get_review_reason(weights, row)
        tumor, stroma = (
            _select_areas(areas, names)
            for names in (self.parameters.tumor_class, self.parameters.stroma_class)
        )
        if tumor and stroma:
            row["tumor_and_stroma_mm2"] = combined = sum(tumor + stroma)
            ratio_column = "suggested_tumor_stroma_ratio" if reason else "tumor_stroma_ratio"
            row["tumor_stroma_ratio"] = None
            row[ratio_column] = sum(tumor) / combined if combined else None
        return row | {"needs_review": reason}

    def _measure_areas(self, region: Region) -> dict[str, float]:
        pixel_mm2 = float(np.prod(self.scope.slide.require_pixel_size())) / 1e6
        if region is self.scope.extent:
            return {name: shape.area * pixel_mm2 for name, shape in self.area_by_class.items()}
        areas = {}
        # Intersecting whole classes would cost all their vertices for each core of a TMA.
        for name, tree in self._polygons_by_class.items():
            nearby_area = shapely.MultiPolygon(list(tree.geometries[tree.query(region.geometry)]))
            areas[name] = (nearby_area & region.geometry).area * pixel_mm2
        return areas

    @cached_property
    def _polygons_by_class(self) -> dict[str, shapely.STRtree]:
        return {
            name: shapely.STRtree(shapely.get_parts(extract_polygons(area)))
            for name, area in self.area_by_class.items()
        }

    def _get_review_reason(self, weights: _CellWeights, row: Json) -> str | None:
        if row["uncertain_fraction"] is None:
            return None
        max_unfamiliar = self.parameters.max_unfamiliar_fraction
        if self.stain_reason and (
            (weights.compute_fraction(~self.cells.is_drawn) or 0) > max_unfamiliar
        ):
            return self.stain_reason
        if (fraction := row["unfamiliar_fraction"]) > max_unfamiliar:
            return f"{fraction:.0%} of its tissue is unlike the training slides"
        if (fraction := row["uncertain_fraction"]) > self.parameters.max_uncertain_fraction:
            return f"the compartment of {fraction:.0%} of its tissue is uncertain"
        return None


def _select_areas(areas: dict[str, float], requested_names: Sequence[str]) -> list[float]:
    """Return the areas of the classes that are, or derive from, one of `requested_names`."""
    keys = set(map(class_names.normalize_name, requested_names))
    return [
        area
        for name, area in areas.items()
        if keys.intersection(class_names.list_ancestry_keys(name))
    ]
