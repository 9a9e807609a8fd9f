"""The distance job. It reads no pixels, and does its work in steps over blocks of objects."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from wsi.analyses.distances import declaration, measurement, statistics, targets
from wsi.analyses.distances.measurement import BlockMeasurer, BlockResult, GroupKey
from wsi.analyses.distances.objects import ObjectTable
from wsi.engine.parts import Parts
from wsi.engine.steps import Step
from wsi.io import parquet_assembly
from wsi.io.cohort import SlideInput
from wsi.io.sources import Source
from wsi.pipeline.job import Job
from wsi.pipeline.sources.resolution import SourceResolver
from wsi.pipeline.work import MapOutput, Plan, Work
from wsi.results.reader import Results
from wsi.slides.slide import Slide
from wsi.study.records import Outcome, Record
from wsi.study.state import Study
from wsi.types import Array, Json

if TYPE_CHECKING:
    from wsi.report.slide import Page

type _Group = tuple[GroupKey, Array]

_BLOCK_ROWS = 250_000
MAX_CLASS_COUNT = 32
"""With more classes, the cohort's tables have no columns per class."""


class _Context(NamedTuple):
    objects: ObjectTable
    target_table: ObjectTable | None
    """None if the targets are regions."""
    is_self: bool
    pixel_um: Array


class DistanceJob(Job):
    has_heavy_reduce = True

    def attach_sources(
        self, study: Study, entries: Sequence[SlideInput], *_: Any
    ) -> list[SlideInput]:
        resolver = SourceResolver(Results(study), self.analysis.name)
        missing = Source(problem=f"neither it nor a registered section has {self.p.to}")
        return [
            replace(entry, sources={"to": missing} | self.find_sources(resolver, entry.name))
            for entry in entries
        ]

    def find_sources(self, resolver: SourceResolver, slide: str) -> dict[str, Source]:
        """Return the sources "from" and "to" of `slide`, without "to" if no section has it."""
        objects = resolver.find_own_result(slide, self.p.from_)
        target = resolver.find_result(slide, self.p.to, siblings=True)
        return {"from": objects or Source(problem=f"it has no {self.p.from_}")} | (
            {"to": target} if target else {}
        )

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        entry.check_sources()
        self.plan(entry, slide)

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        source, target = entry.sources["from"], entry.sources["to"]
        is_self = source.url == target.url
        context = _Context(
            ObjectTable.from_source(source, self.p.from_class),
            targets.open_object_targets(target, self.p.to_class, is_self=is_self),
            is_self,
            np.array(slide.require_pixel_size()[::-1]),
        )
        return Plan(None, None, context)

    def combine(self, output: MapOutput) -> Step:
        objects, target_table, is_self, pixel_um = output.plan.context
        target = output.entry.sources["to"]
        target_step = targets.build_target_step(target, target_table, self.p.to_class, pixel_um)
        extent_step = Step(measurement.load_extent, target)
        measurer = BlockMeasurer(objects, pixel_um, is_self, output.parts)
        block_steps = [
            Step(measurer.measure_block, block, target_step, extent_step)
            for block in objects.list_blocks(_BLOCK_ROWS)
        ]
        return Step(_collect_results, block_steps, target_step)

    def reduce(self, work: Work, parts: Parts) -> Outcome:
        (results, target_warnings), objects = work.combined, work.plan.context.objects
        pieces = (
            parquet_assembly.Piece(rows)
            for result in results
            for _, rows in sorted(result.load_rows().items(), key=lambda item: int(item[0]))
        )
        url = work.file(f"{self.analysis.name}.parquet")
        parquet_assembly.assemble_table(url, measurement.SCHEMA, pieces, work.provenance)
        class_names = {name for result in results for name in result.class_names}
        has_classes = class_names != {objects.source.name} and len(class_names) <= MAX_CLASS_COUNT
        outcome = self._summarize_specimens(work, results, by_class=has_classes)
        warnings = [*objects.describe_absent_classes(class_names), *target_warnings]
        if unknown_count := sum(result.unknown_count for result in results):
            warnings.append(
                f"{unknown_count:,} {self.p.from_} have no distance: they are outside the regions "
                f"of {self.p.to}, or their slide or core has no target"
            )
        return outcome.with_changes(warnings=warnings, cores=objects.source.cores)

    def _summarize_specimens(
        self, work: Work, results: list[BlockResult], *, by_class: bool
    ) -> Outcome:
        """Write the histograms, and return the rows of the slide and of its regions and cores."""
        label, rows, pooling_values, histograms = declaration.get_label(self.analysis), [], [], []
        groups_by_core = _index_by_core(results)
        for specimen in ({}, *work.entry.sources["from"].specimens):
            distances = _select_distances(
                groups_by_core[specimen.get("core")], specimen.get("region")
            )
            row, values = statistics.summarize_distances(label, distances, by_class=by_class)
            rows.append(specimen | row)
            pooling_values.append(values)
            location = {name: specimen.get(name) for name in ("region", "core")}
            histograms += [
                pd.DataFrame(location | columns)
                for columns in statistics.iterate_histogram_rows(distances, self.p.bin_um)
            ]
        work.write_table(declaration.format_histogram_name(label), histograms)
        return Outcome(
            measures={"mpp": work.slide.mpp, "mpp_source": work.slide.mpp_source} | rows[0],
            tables={"regions": rows[1:]},
            pooling_values=pooling_values[1:] or pooling_values,
        )

    def measure_quality(self, work: Work) -> Json:
        return {}

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.distances.page import build_page

        return build_page(work, record)


def _collect_results(
    results: list[BlockResult], target: targets.Targets
) -> tuple[list[BlockResult], list[str]]:
    return results, target.warnings


def _index_by_core(results: list[BlockResult]) -> dict[str | None, list[_Group]]:
    """Return the groups of distances in each core, and all groups under None."""
    groups_by_core = defaultdict(list)
    for result in results:
        for group in result.distances_by_group:
            for core in {None, group[0].core}:
                groups_by_core[core].append(group)
    return groups_by_core


def _select_distances(groups: list[_Group], region: str | None) -> dict[str, Array]:
    """Return the distances of `groups` that are in `region`, or all for None, by class."""
    arrays_by_class = defaultdict(list)
    for key, distances in groups:
        if region in (None, *key.regions):
            arrays_by_class[key.class_name].append(distances)
    return {name: np.concatenate(arrays_by_class[name]) for name in sorted(arrays_by_class)}
