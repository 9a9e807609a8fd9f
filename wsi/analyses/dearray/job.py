"""The de-arraying job, which does all its work in the planning step and has no tiles."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from wsi.declarations import Analysis
from wsi.engine.parts import Part
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput
from wsi.pipeline import microarray
from wsi.pipeline.job import Job
from wsi.pipeline.sources.region_sources import remove_region_sources
from wsi.pipeline.work import Plan, Work
from wsi.slides.slide import Slide
from wsi.study.records import Outcome, Record
from wsi.study.state import Study

if TYPE_CHECKING:
    from wsi.report.slide import Page


class DearrayJob(Job):
    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        if options.roi is not None or parameters.layout == "single":
            raise UsageError(
                "dearray processes each whole slide as a TMA; remove --roi and --layout single"
            )

    def attach_sources(
        self, study: Study, entries: Sequence[SlideInput], *_: Any
    ) -> list[SlideInput]:
        return remove_region_sources(entries)

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        microarray.read_tma_inputs(entry, slide, self.p)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        return Plan(None, None, microarray.find_microarray(entry, slide, self.p, None))

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        array, slide = work.plan.context, work.slide
        array.write_files(work.staging_directory, work.provenance)
        pixel_size = {"mpp": slide.mpp, "mpp_source": slide.mpp_source} if slide.mpp else {}
        return Outcome(
            measures=pixel_size | array.measures,
            warnings=[*slide.warnings, *array.warnings],
            cores=array.outcome_fields["cores"],
            unapplied=array.unapplied_edits,
        )

    def page(self, work: Work, record: Record) -> Page:
        from wsi.report import figures, slide_figures
        from wsi.report.slide import Page

        array = work.plan.context
        cores = figures.build_core_figure(slide_figures.build_overview_figure(work), array.cores)
        methods = f"Slides were analysed with wsi {record.package_version}."
        methods += slide_figures.describe_core_methods(record)
        return Page(
            [cores],
            methods,
            cells=array.map_cells,
            close_ups=slide_figures.build_core_close_ups(work, array),
        )
