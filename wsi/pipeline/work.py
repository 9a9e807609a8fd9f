"""The per-slide inputs of a job: the tile plan and the slide context."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from wsi.declarations import Analysis
from wsi.engine.parts import Parts
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.pipeline.scope import Region, Scope
from wsi.slides.slide import Slide
from wsi.slides.tissue.mask import Mask
from wsi.study.records import Outcome
from wsi.types import Array, Json


class Plan(NamedTuple):
    """The tile plan of a slide. `Job.plan` must compute it deterministically."""

    scope: Scope | None
    """The analysis extent, or None for an analysis that does not detect tissue."""
    mask: Mask | None
    """The area to cover with tiles."""
    context: Any = None
    """The value of `tile.context` for every tile."""


class MapOutput(NamedTuple):
    """The inputs of `Job.combine`."""

    entry: SlideInput
    plan: Plan
    parts: Parts
    tile_origins: Sequence[Array]
    """For each part, the (row, column) origins of its tiles' cores, at the job's pixel size."""


@dataclass(frozen=True)
class Work:
    """The slide context that `Job.reduce` and `Job.page` receive."""

    analysis: Analysis
    entry: SlideInput
    slide: Slide
    plan: Plan
    provenance: Json
    """The metadata that is stored in every table and map."""
    staging_directory: str
    """A local directory whose files are published as the result when all are written."""
    stored_urls: Mapping[str, str]
    """The URL of each file of a finished result that lacks only its page, by file name."""
    combined: Any = None
    """The value of the step that `Job.combine` returned."""

    @property
    def scope(self) -> Scope:
        """The analysis extent of the plan."""
        assert self.plan.scope is not None
        return self.plan.scope

    def file(self, name: str) -> str:
        """Return the path for writing or reading the result file `name`."""
        return self.stored_urls.get(name) or f"{self.staging_directory}/{name}"

    def write_table(self, name: str, chunks: Iterable[pa.Table | pd.DataFrame]) -> str:
        """Stream `chunks` to the declared table `name`, and return the path of its file."""
        url = self.file(f"{name}.parquet")
        schema = parquet.build_schema(self.analysis.tables[name].columns)
        parquet.write_table(url, schema, chunks, self.provenance)
        return url

    def outcome(self, measure: Callable[[Region], Json]) -> Outcome:
        """Apply `measure` to the whole slide and to each region or core, and return the rows."""
        scope = self.scope
        return Outcome(
            measures=scope.build_slide_row(measure(scope.extent)),
            tables={
                "regions": scope.build_region_rows([measure(region) for region in scope.regions])
            },
            warnings=scope.warnings,
        )
