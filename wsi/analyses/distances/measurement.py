"""Measure the distances of one block of objects."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wsi.analyses.distances.declaration import DISTANCES
from wsi.analyses.distances.objects import Block, ObjectTable
from wsi.analyses.distances.targets import Targets
from wsi.engine.parts import Part, Parts
from wsi.imaging.nearest_shapes import NO_ID, NearestShapes
from wsi.imaging.polygon_index import PolygonIndex
from wsi.io import parquet, parquet_assembly
from wsi.io.sources import Source
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.pipeline.sources import shapes
from wsi.types import Array

SCHEMA = parquet.build_schema(DISTANCES)
# The outline of a target in a TMA core can cross the core's circle by this factor of its radius.
_CORE_RADIUS_FACTOR = 1.1


class GroupKey(NamedTuple):
    """The location and class that a group of objects has in common."""

    regions: tuple[str, ...]
    core: str | None
    class_name: str


class BlockResult(NamedTuple):
    load_rows: Callable[[], Part]
    """Returns the packed rows of the table, by their index in the block."""
    distances_by_group: list[tuple[GroupKey, Array]]
    """The known distances."""
    unknown_count: int
    class_names: set[str]


def load_extent(source: Source) -> PolygonIndex | None:
    """Return the area in which the targets of `source` were searched for; None for everywhere."""
    extent = shapes.read_extent(source)
    return PolygonIndex(extent) if extent else None


@dataclass(frozen=True)
class BlockMeasurer:
    objects: ObjectTable
    pixel_um: Array
    """The (x, y) pixel size."""
    is_self: bool
    """Whether `objects` are also the targets. An object is never its own target."""
    parts: Parts

    def measure_block(
        self, block: Block, targets: Targets, extent: PolygonIndex | None
    ) -> BlockResult:
        """Measure the objects of `block`, and store their rows as an intermediate result."""
        rows, class_names = self.objects.read_block(block, list(OBJECT_LOCATION_COLUMNS))
        centers = np.c_[rows["x"], rows["y"]].astype(np.float64)
        excluded_rows = rows["row"].to_numpy() if self.is_self else np.full(len(rows), NO_ID)
        nearest = targets.find_nearest(centers * self.pixel_um, excluded_rows)
        is_unknown = ~np.isfinite(nearest.distances) | self._find_other_cores(rows, nearest)
        if extent:
            is_unknown |= ~extent.contains_points(*centers.T)
        rows = rows.append_column("distance_um", pa.array(nearest.distances, mask=is_unknown))
        nearest_ids = pa.array(nearest.ids, mask=is_unknown | (nearest.ids == NO_ID))
        rows = parquet.cast_to_schema(rows.append_column("nearest_id", nearest_ids), SCHEMA)
        packed_rows = {
            str(index): parquet_assembly.pack_rows(group, SCHEMA)
            for index, group in enumerate(parquet.split_into_groups(rows))
        }
        return BlockResult(
            self.parts.spill(f"rows-{block.groups.start}", packed_rows),
            _group_distances(rows.filter(~is_unknown)),
            int(is_unknown.sum()),
            class_names,
        )

    def _find_other_cores(self, rows: pa.Table, nearest: NearestShapes) -> Array:
        """Return whether each object's target is outside its TMA core, and so another patient's."""
        cores = self.objects.source.cores
        if not (cores and "core" in rows.column_names and len(rows)):
            return np.zeros(len(rows), np.bool_)
        encoded = rows["core"].combine_chunks().dictionary_encode(null_encoding="encode")
        circles = np.array(
            [
                (core["x"], core["y"], core["diameter_px"] / 2) if core else (0, 0, np.inf)
                for core in map(cores.get, encoded.dictionary.to_pylist())
            ]
        )[encoded.indices.to_numpy()]
        offsets = np.hypot(*(nearest.points / self.pixel_um - circles[:, :2]).T)
        is_outside: Array = (nearest.distances > 0) & (
            offsets > _CORE_RADIUS_FACTOR * circles[:, 2]
        )
        return is_outside


def _group_distances(rows: pa.Table) -> list[tuple[GroupKey, Array]]:
    key_columns = [*OBJECT_LOCATION_COLUMNS, "class_name"]
    groups = rows.group_by(key_columns, use_threads=False).aggregate([("distance_um", "list")])
    keys = (
        GroupKey(_parse_regions(row["regions"], row["region"]), row["core"], row["class_name"])
        for row in groups.select(key_columns).to_pylist()
    )
    return list(zip(keys, groups["distance_um_list"].to_numpy(), strict=True))


def _parse_regions(regions: str | None, region: str | None) -> tuple[str, ...]:
    """Return the classes of an object's regions. Tables of release 0.2.0 have only `region`."""
    if regions:
        return tuple(name.replace("%7C", "|") for name in regions.split("|"))
    return (region,) if region else ()
