"""The job that runs the callables of `map_tiles`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from wsi.analyses.custom import instance_files, result_conversion, stitching
from wsi.analyses.custom.label_images import LabelAccumulator, ObjectMeasurer
from wsi.analyses.custom.polygons import PolygonSplitter
from wsi.analyses.custom.reduction import SlideReducer
from wsi.declarations import Analysis
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.errors import wrap_user_exceptions
from wsi.imaging.normalization import Normalizer
from wsi.io import parquet
from wsi.io.cohort import SlideInput
from wsi.pipeline import batching, tile_selection
from wsi.pipeline.instances.views import TileGrid
from wsi.pipeline.job import Job
from wsi.pipeline.scope import Scope
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.slides.sampling import fit_slide_normalizer
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile, TileBatch
from wsi.study.records import Outcome


class FunctionSpec(NamedTuple):
    """The arguments of `map_tiles` that determine its results.

    Those with defaults are in the recipe only if they have other values.
    """

    map: Callable[[Any], object]
    prepare: Callable[[Slide], object] | None
    setup: Callable[[], object] | None
    reduce: Callable[[Iterable[Any]], Any] | None
    size: int
    overlap: int
    mpp: float
    batch_size: int | None
    version: object
    covers: str | None = None
    min_tissue: float = 0
    normalize: str | None = None
    instances: bool = False
    merge: bool = True
    pool: Mapping[str, str] | None = None


class _Context(NamedTuple):
    scope: Scope
    normalizer: Normalizer | None
    user_context: Any


class FunctionJob(Job):
    """Calls a user's function on each tile, and stores its results as a table or a map."""

    def __init__(
        self,
        analysis: Analysis,
        parameters: Any,
        function: FunctionSpec,
        resources: Mapping[str, float] | None,
    ) -> None:
        super().__init__(analysis, None, parameters)
        self.function, self.resources = function, resources
        self.size, self.overlap, self.mpp = function.size, function.overlap, function.mpp
        self.batch_size, self.min_tissue = function.batch_size, function.min_tissue
        self.grid = TileGrid(self.size, self.overlap)
        self.add_user_code("function", function.map)
        self.add_user_code("prepare", function.prepare)
        self.add_user_code("setup", function.setup)
        self.add_user_code("reduce", function.reduce)
        version = None if function.version is None else str(function.version)
        self.recipe |= {
            "size": self.size,
            "overlap": self.overlap,
            "mpp": self.mpp,
            "version": version,
        }
        self.recipe |= {
            name: value
            for name, default in function._field_defaults.items()
            if (value := getattr(function, name)) != default
        }

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        tile_selection.check_tile_inputs(entry, slide, self.p)
        self._check_tile_count(slide)

    def _check_tile_count(self, slide: Slide) -> None:
        if self.function.instances:
            tile_selection.check_tile_count(slide, self.size, self.mpp)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        self._check_tile_count(slide)
        scope = tile_selection.find_tile_scope(entry, slide, self.p)
        normalizer = fit_slide_normalizer(slide, self.function.normalize, scope.tissue)
        with wrap_user_exceptions():
            user_context = self.function.prepare(slide) if self.function.prepare else None
        return Plan(scope, scope.compute_mask(), _Context(scope, normalizer, user_context))

    def setup(self) -> Any:
        setup = self.function.setup
        with wrap_user_exceptions():
            return batching.call_function(self.resources, setup) if setup else None

    def map_task(self, tiles: Iterable[Tile]) -> Part:
        first_tile = next(tiles := iter(tiles))
        scope, splitter = first_tile.context.scope, PolygonSplitter(self.grid, self.function.merge)
        accumulator = (
            LabelAccumulator(ObjectMeasurer(scope, self.mpp), self.grid)
            if self.function.instances
            else result_conversion.ResultAccumulator(scope, self.function.covers, splitter)
        )

        def process(argument: Tile | TileBatch) -> None:
            with wrap_user_exceptions():
                result = self.function.map(argument)
                for tile, tile_result in result_conversion.split_result(result, argument):
                    accumulator.add_result(tile_result, tile)

        user_tiles = map(
            splitter.track_upstream_objects, _convert_tiles(chain([first_tile], tiles))
        )
        batching.feed_function(process, user_tiles, self.batch_size, self.resources)
        with wrap_user_exceptions():
            return accumulator.build_part()

    def combine(self, output: MapOutput) -> Step | None:
        if not self.function.instances:
            return None
        measurer = ObjectMeasurer(output.plan.context.scope, self.mpp)
        return instance_files.build_steps(output.parts, output.tile_origins, measurer, self.grid)

    def reduce(self, work: Work, parts: Parts) -> Outcome:
        has_table, has_arrays = True, False
        if self.function.instances:
            instance_files.write_files(work, parts, ObjectMeasurer(work.scope, self.mpp), self.grid)
        else:
            with wrap_user_exceptions():
                schema, layout = result_conversion.infer_output_types(parts)
            has_table, has_arrays = bool(schema), bool(layout)
            if schema:
                tables = result_conversion.iterate_tables(parts, work.scope, self.mpp, self.grid)
                url = work.file(f"{self.analysis.name}.parquet")
                parquet.write_table(url, schema, tables, work.provenance)
            if layout:
                stitching.stitch_arrays(parts, layout, work, self.size, self.mpp)
        reducer = SlideReducer(work, parts if has_arrays else (), has_table, self.size, self.mpp)
        return reducer.build_outcome(self.function.reduce, count_rows=self.function.instances)


def _convert_tiles(tiles: Iterable[Tile]) -> Iterator[Tile]:
    """Yield `tiles` as the user's function receives them: normalized, with the user's context."""
    for tile in tiles:
        _, normalizer, user_context = tile.context
        user_tile = tile.replace_context(user_context)
        yield _normalize_tile(user_tile, normalizer) if normalizer else user_tile


def _normalize_tile(tile: Tile, normalizer: Normalizer) -> Tile:
    return replace(tile, read=lambda box: normalizer.apply(tile.read(box)))
