"""The steps of `wsi mvd` on the cell grid: tissue and stain areas, artifacts and glomeruli."""

from operator import attrgetter
from typing import NamedTuple

import numpy as np

from wsi.engine.parts import Parts, decode_patches
from wsi.engine.steps import Step
from wsi.imaging.boxes import Box
from wsi.pipeline.scope import Scope
from wsi.slides.tissue.mask import Mask
from wsi.types import Array
from wsi.vessels import classification, folds, hotspots
from wsi.vessels.cell_statistics import CELL_UM, CellAreas, CellMaps, CellStatistics
from wsi.vessels.parameters import VesselParameters


class CellSteps(NamedTuple):
    tuft_labels: Step | None
    """Its value is a `Mask`. None unless `exclude_glomeruli` is set."""
    areas: Step
    """Its value is a `CellAreas`."""
    excluded: Step
    """Its value is the `Mask` of the artifacts."""


class _Cells(NamedTuple):
    maps: CellMaps
    fold_searches: list[folds.FoldSearch]
    tuft_labels: Mask | None


def get_cell_size(scope: Scope) -> int:
    return max(CELL_UM, int(scope.tissue.mask.cell_um))


def build_cell_steps(parts: Parts, scope: Scope, parameters: VesselParameters) -> CellSteps:
    """Return the steps. Each search for folds is extracted first, so only its rows are copied."""
    cells = Step(_analyze_cells, parts, scope, parameters)
    shape = Box.from_shape(scope.tissue.mask.cells.shape).to_grid_cells(_get_factor(scope)).shape
    votes = [
        Step(folds.collect_votes, Step(_get_fold_search, cells, index))
        for index in range(folds.count_searches(shape))
    ]
    areas = Step(_exclude_artifacts, cells, votes)
    return CellSteps(
        Step(attrgetter("tuft_labels"), cells) if parameters.exclude_glomeruli else None,
        areas,
        Step(attrgetter("excluded"), areas),
    )


def _get_factor(scope: Scope) -> int:
    """Return the number of cells of the tissue mask along the side of one cell."""
    return round(get_cell_size(scope) / scope.tissue.mask.cell_um)


def _analyze_cells(parts: Parts, scope: Scope, parameters: VesselParameters) -> _Cells:
    tissue_um2 = hotspots.sum_blocks(scope.tissue.compute_cell_areas_um2(), _get_factor(scope))
    statistics = CellStatistics(tissue_um2.astype(np.float32), get_cell_size(scope))
    for part in parts.select("cells"):
        for box, sums in decode_patches(part["cells"]):
            statistics.add_sums(box, sums)
    glass_red = float(scope.tissue.glass[0])
    maps = statistics.compute_maps(glass_red, exclude_artefacts=parameters.exclude_artefacts)
    tuft_labels = None
    if parameters.exclude_glomeruli:
        walls, edges = statistics.compute_wall_fractions()
        tuft_labels = classification.label_tufts(walls, edges, statistics.cell_um, parameters)
    return _Cells(maps, statistics.prepare_fold_searches(maps.evaluated, glass_red), tuft_labels)


def _get_fold_search(cells: _Cells, index: int) -> folds.FoldSearch:
    return cells.fold_searches[index]


def _exclude_artifacts(cells: _Cells, votes: list[tuple[Array, Array]]) -> CellAreas:
    return cells.maps.exclude_artifacts(votes)
