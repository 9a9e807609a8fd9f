"""The base class that an analysis implements: plan, map and reduce, which run on workers."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from wsi import models
from wsi.declarations import Analysis
from wsi.engine import parts
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.io.annotations import class_names
from wsi.io.cohort import SlideInput
from wsi.pipeline import fingerprint, quality
from wsi.pipeline.options import AnalysisOptions, RegionOptions
from wsi.pipeline.scope import check_scope, find_scope
from wsi.pipeline.sources.region_option import RegionOption
from wsi.pipeline.sources.region_sources import attach_region_sources, remove_region_sources
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.study.records import Outcome, RecipeRecord, Record
from wsi.study.state import Study
from wsi.types import Json

if TYPE_CHECKING:
    from wsi.report.slide import Page


class Job(ABC):
    """An analysis with its parameters, `p`, and its loaded models."""

    stages: ClassVar[tuple[models.Stage, ...]] = ()
    """The stages whose models the job loads."""
    has_heavy_reduce: ClassVar[bool] = False
    """Whether the steps of `combine` should run on several workers even without tiles."""
    step: ClassVar[int] = 8
    """The tile size is rounded to a multiple of this many pixels."""
    overlap = 0
    square_px = 2048
    """The maximum side of a square block of tiles that are decoded together."""
    mpp = ANALYSIS_MPP
    min_tissue = 0.0
    """Tiles whose core has a smaller fraction of the plan's mask are skipped."""
    batch_size: int | None = None
    """The number of tiles in a task is a multiple of this."""
    resources: Mapping[str, float] | None = None
    state_bytes = 0
    """The size of the result of `setup`, if it is large and several threads may use it at once."""

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        self.analysis, self.p = analysis, parameters
        if not isinstance(options, AnalysisOptions):
            options = AnalysisOptions.parse({})
        self.model_files = [models.resolve_model_url(name) for name in options.model]
        self.models = models.select_models(self.stages, options.model)
        self.size = max(round(options.tile / self.step), 1) * self.step
        model_digests = {f"{stage}_model": model.digest for stage, model in self.models.items()}
        self.recipe: Json = parameters.model_dump(mode="json") | model_digests
        """All settings that affect the result, apart from the inputs of the slide."""
        custom_model_keys = {
            f"{stage}_model" for stage, model in self.models.items() if not models.is_bundled(model)
        }
        explicit_keys = custom_model_keys | set(parameters.model_dump(exclude_defaults=True))
        self._default_keys = sorted(self.recipe.keys() - explicit_keys)
        self.user_code: dict[str, Any] = {}
        self.user_modules: dict[str, str] = {}

    @property
    def recipe_record(self) -> RecipeRecord:
        """The recipe, with the keys that the user left at their defaults."""
        return RecipeRecord(recipe=self.recipe, default_keys=self._default_keys)

    def add_user_code(self, role: str, code: Any) -> None:
        """Add the key of the callable `code` to `recipe` as `role`, and use worker processes."""
        if code is not None:
            key, module_digests = fingerprint.compute_fingerprint(code)
            self.user_code[role], self.recipe[role] = code, key
            self.user_modules |= module_digests

    def adopt_class_names(self, recipe: Json) -> None:
        """Copy the spelling and order of class names from `recipe` if the classes are equal."""
        for key in {"roi_class", "exclude_class"} & recipe.keys() & self.recipe.keys():
            stored, requested = (
                set(map(class_names.normalize_name, r[key])) for r in (recipe, self.recipe)
            )
            if stored == requested:
                self.recipe[key] = recipe[key]
                self.p = self.p.model_copy(update={key: tuple(recipe[key])})

    def prepare_entries(self, entries: list[SlideInput]) -> list[SlideInput]:
        """Return the `entries` of all shards of a call, completed before they are registered."""
        return entries

    def attach_sources(
        self,
        study: Study,
        entries: Sequence[SlideInput],
        region_option: RegionOption | None = None,
        rows: Sequence[SlideInput] = (),
    ) -> list[SlideInput]:
        """Return `entries`, which have their names in `study`, with their `sources`.

        `rows` are the entries of all shards of the call.
        """
        if not issubclass(self.analysis.options, RegionOptions):
            return remove_region_sources(entries)
        return attach_region_sources(study, self.analysis.name, entries, region_option, rows)

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        """Raise an error for any problem that a dry run can detect from headers and tables."""
        check_scope(entry, slide, self.p)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        """Select the tiles. The default is all tissue in the regions, with the scope as context."""
        scope = find_scope(entry, slide, self.p)
        return Plan(scope, scope.compute_mask(), scope)

    def setup(self) -> Any:
        """Return the value of `tile.state`. It is called once per process."""
        return None

    def map(self, tile: Tile) -> Part:
        """Return the tables of `tile` by name. `reduce` receives those of all tiles."""
        return {}

    def map_task(self, tiles: Iterable[Tile]) -> Part:
        """Return the merged tables of the `tiles` of one task."""
        return parts.merge_parts(map(self.map, tiles))

    def combine(self, output: MapOutput) -> Step | None:
        """Return the last of a graph of steps that precede `reduce`, and may run in parallel.

        It must not read `output.parts` itself. The value of the step is `work.combined`.
        """
        return None

    @abstractmethod
    def reduce(self, work: Work, parts: Parts) -> Outcome:
        """Write the slide's result files. `parts` may be iterated more than once."""

    def measure_quality(self, work: Work) -> Json:
        """Return the quality columns of the slide. This detects its tissue if the plan has none."""
        scope = work.plan.scope
        return quality.measure_quality(work.slide, scope.sample if scope else None, self.p)

    def plan_page(self, entry: SlideInput, slide: Slide) -> Plan:
        """Return the plan of a finished result that lacks its page, with what `page` needs."""
        return self.plan(entry, slide)

    def page(self, work: Work, record: Record) -> Page:
        """Return the figures and the methods text of the slide's report page."""
        from wsi.report import slide_figures

        methods = f"{slide_figures.describe_common_methods(record)} {self.analysis.summary}"
        return slide_figures.build_slide_page(
            work, slide_figures.build_overview_figure(work), methods=methods
        )
