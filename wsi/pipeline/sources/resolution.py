"""Find the stored result that a name such as ``result:compartments`` denotes for a slide."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from wsi.errors import SlideError
from wsi.io.cohort import SlideInput
from wsi.io.sources import Source, TransformFile
from wsi.results import registration
from wsi.results.analyzed_area import format_regions_file_name
from wsi.results.reader import Results
from wsi.study import dependencies
from wsi.study.records import Record, SlideRecord

_SPECIMEN_COLUMNS = ("region", "core", "patient", "status")


@dataclass(frozen=True)
class Section:
    """A slide of the study, with the registrations that map it to the slide `origin`."""

    origin: str
    name: str
    transforms: tuple[TransformFile, ...] = ()
    dependencies: dict[str, str] = field(default_factory=dict)


class SourceResolver:
    """Looks up sources in the snapshot `results` for the analysis `consumer`, without reading."""

    def __init__(self, results: Results, consumer: str) -> None:
        self.results, self._consumer = results, consumer
        self._records = {(record.slide, record.analysis): record for record in results.records}
        self._graph = dependencies.DependencyGraph(results.study.records)
        self._stored_records = results.study.finished_records

    def find_analysis(self, name: str) -> tuple[str, str]:
        """Return the analysis and the table or map for `name`, which is the name of either."""
        for analysis in self.results.analyses.values():
            if name in analysis.tables and name not in ("cores", analysis.name):
                return analysis.name, name
        tables = self.results.analyses[name].tables if name in self.results.analyses else {}
        shape_tables = (key for key, table in tables.items() if table.classes or table.objects)
        return name, name if name in tables else next(shape_tables, name)

    def find_result(
        self, slide: str, name: str, *, own: bool = True, siblings: bool = False
    ) -> Source | None:
        """Return the result `name` for `slide`, or None if no section of its block has one.

        The slide itself is searched if `own` is true, then its references, and then with `siblings`
        the other sections of those.
        """
        analysis, table = self.find_analysis(name)
        try:
            for section in self.iterate_sections(slide):
                if (section.name, analysis) in self._records and (own or section.name != slide):
                    return self._create_source(section, analysis, table)
            if siblings and (sibling := self._find_sibling(slide, analysis)):
                return self._create_source(sibling, analysis, table)
        except SlideError as error:
            return Source(problem=str(error))
        return None

    def find_own_result(self, slide: str, name: str) -> Source | None:
        """Return the result `name` of `slide` itself, or None if it has none."""
        has_result = (slide, self.find_analysis(name)[0]) in self._records
        return self.find_result(slide, name) if has_result else None

    def iterate_sections(self, slide: str) -> Iterator[Section]:
        """Yield `slide`, its reference, and so on. Raise at a registration that is unusable."""
        section, visited_names = Section(slide, slide), {slide}
        yield section
        while record := self.get_registration(section.name):
            section = self._extend_section(section, record, self.find_reference(record).name)
            if section.name in visited_names:
                return
            visited_names.add(section.name)
            yield section

    def get_registration(self, slide: str) -> Record | None:
        """Return the registration record of `slide`, unless it has none or is a fixed slide."""
        record = self._records.get((slide, registration.ANALYSIS_NAME))
        is_fixed = record and record.status == "done" and "reference" not in record.inputs
        return None if is_fixed else record

    def find_reference(self, record: Record) -> SlideRecord:
        """Return the fixed slide of the registration `record`. Raise if it must not be used."""
        if problem := registration.find_registration_problem(record):
            raise SlideError(f"{record.slide} takes nothing from its reference, because {problem}")
        if not (slides := self._slides_by_content.get(_get_reference_key(record))):
            raise SlideError(
                f"the reference of {record.slide} is not in the study, or has changed since it was "
                "registered; run wsi register with a manifest that has a row for each"
            )
        name = registration.get_reference_name(record)
        return min(slides, key=lambda slide: slide.name != name)

    @cached_property
    def _slides_by_content(self) -> dict[object, list[SlideRecord]]:
        slides: dict[object, list[SlideRecord]] = defaultdict(list)
        for slide in self.results.study.slides.values():
            slides[slide.content, slide.scene].append(slide)
        return dict(slides)

    @cached_property
    def _registrations_by_reference(self) -> dict[object, list[Record]]:
        records = defaultdict(list)
        for (slide, analysis), record in self._stored_records.items():
            if "reference" in record.inputs and (slide, analysis) in self._records:
                records[_get_reference_key(record)].append(self._records[slide, analysis])
        return dict(records)

    def _extend_section(self, section: Section, record: Record, name: str) -> Section:
        """Return the section `name`, which the registration `record` links to `section`."""
        url = registration.get_transform_url(self.results.store, record)
        return Section(
            section.origin,
            name,
            (TransformFile(url, is_inverse=record.slide == section.name), *section.transforms),
            section.dependencies
            | _format_dependency(section.origin, record, registration.TRANSFORM_FILE_NAME),
        )

    def _find_sibling(self, slide: str, analysis: str) -> Section | None:
        """Return the section with `analysis` that is registered to `slide` or to its reference."""
        for section in self.iterate_sections(slide):
            fixed = self.results.study.slides[section.name]
            records = [
                record
                for record in self._registrations_by_reference.get((fixed.content, fixed.scene), ())
                if (record.slide, analysis) in self._records
            ]
            if len(records) > 1:
                names = " and ".join(record.slide for record in records)
                raise SlideError(f"{names} are registered sections that each have {analysis}")
            if records:
                self.find_reference(records[0])
                return self._extend_section(section, records[0], records[0].slide)
        return None

    def _create_source(self, section: Section, analysis: str, table: str) -> Source:
        record = self._records[section.name, analysis]
        if self._uses_consumer(record, section.origin):
            raise SlideError(f"{analysis} cannot be an input of {self._consumer}: it depends on it")
        if record.status != "done":
            state = "has failed" if record.status == "failed" else "is not finished"
            raise SlideError(
                f"its input {analysis} of {section.name} {state}; run {analysis} first"
            )
        file_names = [n for n in (f"{table}.parquet", f"{table}.zarr") if n in record.files]
        if not file_names:
            raise SlideError(f"{analysis} of {section.name} has no table or map named {table}")
        stored_record = self._stored_records[section.name, analysis]
        declaration = self.results.analyses.get(analysis)
        declared_table = declaration and declaration.tables.get(table)
        extent_file = record.files.get(format_regions_file_name(analysis))
        store = self.results.store
        return Source(
            name=table,
            url=store.get_file_url(section.name, record.files[file_names[0]].path),
            classes=declared_table.classes if declared_table else None,
            transforms=section.transforms,
            extent_url=store.get_file_url(section.name, extent_file.path) if extent_file else None,
            specimens=tuple(
                {column: row[column] for column in _SPECIMEN_COLUMNS if column in row}
                for row in stored_record.tables.get("regions", ())
            ),
            cores=record.cores,
            review_reason=self.results.review.describe_source(record, section.origin, {}),
            dependencies=section.dependencies
            | _format_dependency(section.origin, record, file_names[0])
            | _format_dependency(section.origin, record, "cores.parquet"),
        )

    def _uses_consumer(self, record: Record, slide: str) -> bool:
        """Return whether `record` is the consumer's result of `slide`, or depends on it."""
        return (record.slide, record.analysis) == (slide, self._consumer) or any(
            self._uses_consumer(source, slide) for source in self._graph.find_sources(record)
        )

    def create_drawn_source(self, section: Section, reference: SlideInput) -> Source:
        """Return the source of the regions drawn on `reference`, which is `section`."""
        study = self.results.study
        key = dependencies.format_key(section.origin, section.name, dependencies.DRAWINGS_NAME)
        digest = dependencies.compute_drawings_digest(study, section.name)
        return Source(
            reference=replace(reference, edits=dependencies.get_drawings(study, section.name)),
            transforms=section.transforms,
            dependencies=section.dependencies | {key: digest},
        )


def _get_reference_key(record: Record) -> object:
    """Return the content digest and the scene of the fixed slide of the registration `record`."""
    return record.inputs["reference"]["content"], record.inputs["reference"]["scene"]


def _format_dependency(slide: str, record: Record, file_name: str) -> dict[str, str]:
    """Return the entry of `Record.uses` of a result of `slide` for a file that `record` has."""
    file = record.files.get(file_name)
    return (
        {dependencies.format_key(slide, record.slide, file_name): file.digest or ""} if file else {}
    )
