"""Call the user's `reduce` on the results of a slide, and on those of each region class."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from wsi.analyses.custom import stitching
from wsi.engine.parts import Part
from wsi.errors import FunctionError, wrap_user_exceptions
from wsi.imaging import raster
from wsi.io import parquet
from wsi.pipeline.scope import Region
from wsi.pipeline.tile_columns import find_region_tiles
from wsi.pipeline.work import Work
from wsi.results.cohort.user_columns import RESERVED_COLUMNS
from wsi.study.records import Outcome
from wsi.types import Array, Json

type Reduce = Callable[[Iterable[Any]], Any]


@dataclass
class SlideReducer:
    """Measures a slide and its regions from the table that was written, and the arrays."""

    work: Work
    array_parts: Iterable[Part]
    has_table: bool
    size: int
    mpp: float
    _warnings: list[str] = field(default_factory=list)

    def build_outcome(self, reduce: Reduce | None, *, count_rows: bool) -> Outcome:
        """Return the rows of the cohort tables, and write the DataFrames that `reduce` returns."""
        scope, name = self.work.scope, self.work.analysis.name
        results = {
            region: reduce and self._call_reduce(reduce, region)
            for region in [scope.extent, *scope.regions]
        }
        self._write_frames(results)

        def measure_region(region: Region) -> Json:
            row: Json = {"tissue_mm2": scope.area_mm2(region)}
            if count_rows:
                row[f"{name}_count"] = sum(map(len, self._iterate_tables(region, ["x", "y"])))
            return row | _convert_to_measures(name, results[region])

        outcome = self.work.outcome(measure_region)
        return outcome.with_changes(
            # The user's columns are in the slide's row even if its regions are not pooled.
            measures=outcome.measures | _convert_to_measures(name, results[scope.extent]),
            warnings=outcome.warnings + self._warnings,
        )

    @property
    def _table_url(self) -> str:
        return self.work.file(f"{self.work.analysis.name}.parquet")

    def _call_reduce(self, reduce: Reduce, region: Region) -> Any:
        """Return the result of `reduce` for `region`, or None if it fails on an empty region."""
        try:
            with wrap_user_exceptions():
                return reduce(self._iterate_results(region))
        except FunctionError:
            if region is self.work.scope.extent or any(map(len, self._iterate_results(region))):
                raise
        self._warnings.append(
            f"region {region.identity['region']} has no results, and reduce raised an error on it"
        )
        return None

    def _iterate_results(self, region: Region) -> Iterator[Any]:
        """Yield the DataFrames and arrays of `region`. An empty table is one empty DataFrame."""
        is_empty = True
        for table in filter(len, self._iterate_tables(region)):
            is_empty = False
            yield table.to_pandas()
        if self.has_table and is_empty:
            yield parquet.read_schema(self._table_url).empty_table().to_pandas()
        yield from self._iterate_arrays(region)

    def _iterate_tables(
        self, region: Region, columns: list[str] | None = None
    ) -> Iterator[pa.Table]:
        for table in parquet.stream_row_groups(self._table_url, columns) if self.has_table else ():
            is_extent = region is self.work.scope.extent
            yield table if is_extent else table.filter(self._find_members(table, region))

    def _find_members(self, table: pa.Table, region: Region) -> Array:
        """Return which rows of `table`, which are objects or tiles, belong to `region`."""
        x, y = table["x"].to_numpy(), table["y"].to_numpy()
        is_member = region.holds(x, y)
        # The center of an object is always in the extent, but that of a tile may not be.
        is_outside = ~self.work.scope.extent.holds(x, y)
        centers = np.c_[y, x][is_outside] / self.work.slide.plane(self.mpp).scale
        origins = np.rint(centers - self.size / 2)
        tiles_by_region = find_region_tiles(self.work.scope, self.mpp, origins, self.size)
        is_member[is_outside] = tiles_by_region[region]
        return is_member

    def _iterate_arrays(self, region: Region) -> Iterator[Array]:
        """Yield the arrays that intersect `region`, masked and set to zero outside it."""
        scale_y, scale_x = self.work.slide.plane(self.mpp).scale
        for box, step, values in stitching.iterate_patches(self.array_parts, self.size):
            if region.geometry is None:
                yield values
                continue
            pixel_size = step * scale_y, step * scale_x
            if (box & raster.compute_bounding_box(region.geometry, pixel_size)).is_empty:
                continue
            is_outside = ~region.polygon_index.rasterize(box, pixel_size)
            if not is_outside.all():
                masked_values = np.ma.masked_array(values)
                values[is_outside], masked_values[is_outside] = 0, np.ma.masked
                yield masked_values

    def _write_frames(self, results: Mapping[Region, Any]) -> None:
        """Write the DataFrames among `results`: one file for the slide and one for its regions."""
        frames = {region: r for region, r in results.items() if isinstance(r, pd.DataFrame)}
        frames_by_suffix = {"reduced": frames.pop(self.work.scope.extent, None)}
        if frames:
            frames_by_suffix["reduced_regions"] = pd.concat(
                frame.assign(region=region.identity["region"]) for region, frame in frames.items()
            )
        for suffix, frame in frames_by_suffix.items():
            if frame is not None:
                with wrap_user_exceptions():
                    table = pa.Table.from_pandas(frame)
                url = self.work.file(f"{self.work.analysis.name}_{suffix}.parquet")
                parquet.write_table(url, table.schema, [table], self.work.provenance)


def _convert_to_measures(name: str, result: Any) -> Json:
    """Convert `result` to JSON columns, prefixing reserved column names with `name`."""
    if result is None or isinstance(result, pd.DataFrame):
        return {}
    values = result if isinstance(result, Mapping | pd.Series) else {name: result}
    measures = {
        f"{name}_{key}" if key in RESERVED_COLUMNS else str(key): value
        for key, value in values.items()
    }
    with wrap_user_exceptions():
        return dict(json.loads(json.dumps(measures, default=lambda value: value.tolist())))
