"""Spatial queries on Parquet tables that read only the intersecting row groups."""

import threading
from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from wsi.io import parquet
from wsi.types import Array, Json


class SpatialTable:
    """A Parquet table that is queried by bounding box, with cached row groups."""

    def __init__(self, url: str) -> None:
        self.url = url
        self.footer, self.schema = parquet.read_footer(url)
        self.has_coordinates = {"x", "y"} <= set(self.schema.names)
        # Tiles are requested concurrently. A lock per row group makes them share one read.
        self._group_locks = [threading.Lock() for _ in range(self.footer.num_row_groups)]

    @cached_property
    def extents(self) -> Array:
        return parquet.get_group_extents(self.footer)

    @cached_property
    def provenance(self) -> Json:
        return parquet.parse_provenance(self.schema)

    def query_box(
        self,
        min_xy: Sequence[float] | Array,
        max_xy: Sequence[float] | Array,
        columns: Sequence[str] | None,
    ) -> pa.Table:
        """Return x, y and `columns` of the rows whose (x, y) is in [`min_xy`, `max_xy`]."""
        selected_columns = tuple(dict.fromkeys(["x", "y", *columns])) if columns else None
        empty_table = self.schema.empty_table()
        tables = [empty_table.select(selected_columns) if selected_columns else empty_table]
        intersects = ((self.extents[:, :2] <= max_xy) & (self.extents[:, 2:] >= min_xy)).all(1)
        for index in np.flatnonzero(intersects).tolist():
            with self._group_locks[index]:
                x, y = _read_group_centers(self, index)
            # A group that covers two rows of tiles spans the slide's width, and may have no match.
            is_inside = (x >= min_xy[0]) & (x <= max_xy[0]) & (y >= min_xy[1]) & (y <= max_xy[1])
            if is_inside.any():
                with self._group_locks[index]:
                    rows = _read_cached_group(self, index, selected_columns)
                tables.append(rows.filter(is_inside))
        return pa.concat_tables(tables)

    def read_group(self, index: int, columns: Sequence[str] | None) -> pa.Table:
        """Read `columns` of row group `index`, without caching."""
        return parquet.read_group(self.url, index, columns and list(columns), self.footer)


@lru_cache(maxsize=16)
def open_table(url: str, version: Hashable) -> SpatialTable:
    """Return the cached table of `url`. `version` must change whenever the file changes."""
    return SpatialTable(url)


@lru_cache(maxsize=32)
def _read_group_centers(table: SpatialTable, index: int) -> list[Array]:
    return [axis.to_numpy() for axis in table.read_group(index, ["x", "y"]).columns]


@lru_cache(maxsize=16)
def _read_cached_group(
    table: SpatialTable, index: int, columns: tuple[str, ...] | None
) -> pa.Table:
    """Read row group `index` through a cache, since adjacent tiles need the same rows."""
    return table.read_group(index, columns)
