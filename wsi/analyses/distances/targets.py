"""The shapes to which distances are measured, in µm on the slide of the measured objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely

from wsi.analyses.distances.objects import Block, ObjectTable
from wsi.engine.steps import Step
from wsi.errors import SlideError
from wsi.imaging import raster
from wsi.imaging.nearest_shapes import NO_ID, NearestShapes, ShapeTree, could_improve
from wsi.imaging.polygon_index import PolygonIndex
from wsi.imaging.polygons import extract_polygons
from wsi.imaging.shape_paths import ShapePaths
from wsi.io.annotations import regions
from wsi.io.sources import Source
from wsi.pipeline.sources import shapes
from wsi.registration.transform import Transform
from wsi.types import Array

# The outlines of this many nuclei take about 30 MB.
_BLOCK_ROWS = 50_000


@dataclass(frozen=True)
class RegionTargets:
    """The union of polygons. The depth of a point in it is its distance to the union's outline."""

    tree: ShapeTree
    polygon: PolygonIndex
    warnings: list[str]

    @classmethod
    def from_source(cls, source: Source, classes: Sequence[str], pixel_um: Array) -> Self:
        """Read the polygons of `classes`. `pixel_um` is the (x, y) pixel size of the slide."""
        areas = shapes.read_result_areas(source)
        if len(labels := sorted({area.label for area in areas})) > 1 and not classes:
            raise SlideError(f"to_class must name the targets among {', '.join(labels[:20])}")
        warnings = regions.check_class_names(areas, list(classes))
        selected_shapes = [a.geometry for a in areas if not regions.is_unselected(a, classes)]
        union = extract_polygons(regions.merge_polygons(selected_shapes))
        union = shapely.transform(union, lambda points: points * pixel_um)
        edges = raster.extract_edges(np.array([union]))[0]
        paths = ShapePaths.from_points(edges.reshape(-1, 2), points_per_shape=2)
        return cls(
            ShapeTree.from_shapes(paths, np.arange(len(edges))), PolygonIndex(union), warnings
        )

    def find_nearest(self, points: Array, excluded_rows: Array) -> NearestShapes:
        nearest = NearestShapes.create_empty(len(points))
        self.tree.update_nearest(points, np.full(len(points), NO_ID), nearest)
        is_inside = self.polygon.contains_points(*points.T) & (nearest.distances > 0)
        nearest.distances[is_inside] *= -1
        nearest.ids[:] = NO_ID
        return nearest


@dataclass(frozen=True)
class _BlockReader:
    table: ObjectTable
    transforms: list[Transform]
    pixel_um: Array

    def read_paths(self, block: Block) -> tuple[ShapePaths, Any, set[str]]:
        """Return the shapes of `block` in µm, their rows, and the names of all its classes."""
        rows, class_names = self.table.read_block(block, ["geometry"])
        if "geometry" in rows.column_names:
            paths = ShapePaths.from_wkb(rows["geometry"])
        else:
            paths = ShapePaths.from_points(np.c_[rows["x"], rows["y"]].astype(np.float64))
        points = paths.points
        for transform in self.transforms:
            points = transform.transform_points(points)
        return paths._replace(points=points * self.pixel_um), rows, class_names

    def scan_block(self, block: Block) -> tuple[Block, Array, set[str]]:
        """Return `block` with the bounding box of its shapes and the names of its classes."""
        paths, _, class_names = self.read_paths(block)
        bounds = paths.compute_bounds()
        box = np.r_[bounds[:, :2].min(0, initial=np.inf), bounds[:, 2:].max(0, initial=-np.inf)]
        return block, box, class_names


@dataclass(frozen=True)
class ObjectTargets:
    """Objects, of which only one block is in memory at a time."""

    reader: _BlockReader
    scanned_blocks: list[tuple[Block, Array, set[str]]]

    @property
    def warnings(self) -> list[str]:
        class_names = {name for _, _, names in self.scanned_blocks for name in names}
        return self.reader.table.describe_absent_classes(class_names)

    def find_nearest(self, points: Array, excluded_rows: Array) -> NearestShapes:
        """Match each of `points` to an object other than that in its row of `excluded_rows`."""
        nearest, ids = NearestShapes.create_empty(len(points)), np.full(len(points), NO_ID)
        if not len(points):
            return nearest
        center, max_distance = np.median(points, 0), np.inf
        low, high = points.min(0), points.max(0)
        # Once the near blocks have given each point a match, the far ones need not be read.
        blocks = sorted(
            self.scanned_blocks,
            key=lambda item: np.maximum(item[1][:2] - center, center - item[1][2:]).max(),
        )
        for block, box, _ in blocks:
            # Testing every point against every block would take quadratic time.
            is_far = np.maximum(box[:2] - high, low - box[2:]).max() > max_distance
            if not is_far and could_improve(box, points, nearest.distances):
                paths, rows, _ = self.reader.read_paths(block)
                row_numbers, previous_rows = rows["row"].to_numpy(), nearest.ids.copy()
                ShapeTree.from_shapes(paths, row_numbers).update_nearest(
                    points, excluded_rows, nearest
                )
                is_new = nearest.ids != previous_rows
                ids[is_new] = rows["id"].to_numpy()[row_numbers.searchsorted(nearest.ids[is_new])]
                max_distance = max(nearest.distances.max(), 0)
        return nearest._replace(ids=ids)


type Targets = RegionTargets | ObjectTargets


def open_object_targets(
    source: Source, classes: Sequence[str], *, is_self: bool
) -> ObjectTable | None:
    """Return the table of `source` if its rows are separate objects, or None if it has regions.

    `is_self` is true if it is also the table of the measured objects.
    """
    if source.is_map:
        return None
    table = ObjectTable.from_source(source, classes)
    has_areas = "geometry" in table.column_names or "tile_x" in table.column_names
    return table if is_self or "id" in table.column_names or not has_areas else None


def build_target_step(
    source: Source, table: ObjectTable | None, classes: Sequence[str], pixel_um: Array
) -> Step:
    """Return the step whose value is the `Targets` of `source`."""
    if table is None:
        return Step(RegionTargets.from_source, source, classes, pixel_um)
    reader = Step(_create_reader, table, pixel_um)
    scans = [
        Step(_BlockReader.scan_block, reader, block) for block in table.list_blocks(_BLOCK_ROWS)
    ]
    return Step(ObjectTargets, reader, scans)


def _create_reader(table: ObjectTable, pixel_um: Array) -> _BlockReader:
    return _BlockReader(table, shapes.load_transforms(table.source), pixel_um)
