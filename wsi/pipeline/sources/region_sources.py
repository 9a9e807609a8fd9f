"""Connect the slides of a call to the results and reference slides that provide their regions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

from wsi import storage
from wsi.errors import SlideError
from wsi.io import references
from wsi.io.cohort import SlideInput
from wsi.io.sources import REFERENCE_PREFIX, Source
from wsi.pipeline.sources.region_option import RegionOption
from wsi.pipeline.sources.resolution import Section, SourceResolver
from wsi.results import registration
from wsi.results.reader import Results
from wsi.study import input_copies, migration
from wsi.study.index import Collection
from wsi.study.records import SlideRecord
from wsi.study.state import Study


def has_sources(study: Study, entries: Sequence[SlideInput]) -> bool:
    """Return whether any of `entries` may take its regions from `study`."""
    return registration.ANALYSIS_NAME in study.recipes or any(e.roi_source for e in entries)


def attach_region_sources(
    study: Study,
    consumer: str,
    entries: Sequence[SlideInput],
    option: RegionOption | None = None,
    rows: Sequence[SlideInput] = (),
) -> list[SlideInput]:
    """Return `entries`, which have their names in `study`, with the source "roi" if they need one.

    `consumer` is the analysis to run, and `rows` are the entries of all shards of its call.
    """
    if not has_sources(study, entries):
        return list(entries)
    resolver = SourceResolver(Results(_include_references(study, entries)), consumer)
    entries = [_attach_result(resolver, entry) for entry in entries]
    return _attach_drawn_regions(resolver, entries, option, rows)


def remove_region_sources(entries: Sequence[SlideInput]) -> list[SlideInput]:
    """Return `entries` without the results that their manifest names, for a job without regions."""
    return [replace(entry, roi_source=None) if entry.roi_source else entry for entry in entries]


def _include_references(study: Study, entries: Sequence[SlideInput]) -> Study:
    """Return `study` with the references of `entries`, which may belong to other shards."""
    names = {entry.name for entry in entries}
    slides_by_content: dict[str | None, list[str]] = {}
    while (is_excluded := study.is_excluded) and names:
        records = (study.finished_records.get((name, registration.ANALYSIS_NAME)) for name in names)
        inputs = [r.inputs["reference"] for r in records if r and "reference" in r.inputs]
        if inputs and not slides_by_content:
            slides = Collection(study.store, "slides", SlideRecord).refresh_documents().documents
            for slide in filter(None, slides.values()):
                slides_by_content.setdefault(slide.content, []).append(slide.name)
        names = {name for item in inputs for name in slides_by_content.get(item["content"], ())}
        if names := {name for name in names if is_excluded(name.casefold())}:
            study = _include_slides(study, {name.casefold() for name in names})
    return study


def _include_slides(study: Study, keys: set[str]) -> Study:
    is_excluded = study.is_excluded
    assert is_excluded is not None
    return migration.load_study(
        study.store, study.collections, lambda key: key not in keys and is_excluded(key)
    )


def _attach_result(resolver: SourceResolver, entry: SlideInput) -> SlideInput:
    """Return `entry` with the result that its `roi_source` names, if it names one."""
    if not entry.roi_source or entry.roi_source == REFERENCE_PREFIX:
        return entry
    name = entry.roi_source.partition(":")[2]
    is_own = not entry.roi_source.startswith(REFERENCE_PREFIX)
    source = resolver.find_result(entry.name, name, own=is_own)
    subject = (
        "neither it nor a registered reference has" if is_own else "no registered reference has"
    )
    problem = f"{subject} a result named {name!r}; run that analysis with the same output directory"
    return replace(entry, sources={"roi": source or Source(problem=problem)})


def _attach_drawn_regions(
    resolver: SourceResolver,
    entries: list[SlideInput],
    option: RegionOption | None,
    rows: Sequence[SlideInput],
) -> list[SlideInput]:
    """Give each registered section without regions of its own those drawn on its reference."""
    sections: dict[int, Section] = {}
    errors: dict[int, str] = {}
    for index, entry in enumerate(entries):
        is_requested = entry.roi_source == REFERENCE_PREFIX
        has_own_regions = entry.roi_source or (entry.roi and not entry.sources)
        if is_requested or (not has_own_regions and resolver.get_registration(entry.name)):
            try:
                _, *ancestors = islice(resolver.iterate_sections(entry.name), 2)
                sections[index] = ancestors[0]
            except IndexError:
                errors[index] = "it is not registered to a reference; run wsi register first"
            except SlideError as error:
                errors[index] = str(error)
    names = {section.name for section in sections.values()}
    fixed_entries = _build_fixed_entries(resolver.results, names, option, rows)
    for index, section in sections.items():
        entries[index] = _inherit_regions(
            resolver, entries[index], section, fixed_entries[section.name]
        )
    expecting_urls = _find_rows_with_annotated_reference(rows) if errors else set()
    for index, problem in errors.items():
        if (entry := entries[index]).roi_source or entry.sources or entry.url in expecting_urls:
            entries[index] = replace(entry, roi=None, sources={"roi": Source(problem=problem)})
    return entries


def _find_rows_with_annotated_reference(rows: Sequence[SlideInput]) -> set[str]:
    """Return the URLs of the `rows` whose `reference` cell names a row with a region file."""
    linked_rows = references.attach_references(rows)
    return {row.url for row in linked_rows if row.reference and row.reference.roi}


def _build_fixed_entries(
    results: Results, names: set[str], option: RegionOption | None, rows: Sequence[SlideInput]
) -> dict[str, SlideInput]:
    """Return an entry for each of the slides `names`, with the region file that the call has."""
    rows_by_key = {(storage.compute_url_digest(row.url), row.scene): row for row in rows if names}
    entries = {}
    for name in sorted(names):
        slide = results[name].slide_record
        row = rows_by_key.get((slide.place.address, slide.scene))
        has_file = row and not row.sources
        entries[name] = SlideInput(
            row.url if row else results[name].find_source_url(),
            mpp=slide.mpp,
            scene=slide.scene,
            roi=row.roi if row and has_file else None,
        )
    unassigned = [name for name, entry in entries.items() if not entry.roi]
    urls = option.find_files([entries[name] for name in unassigned]) if option else []
    return entries | {
        name: replace(entries[name], roi=url) for name, url in zip(unassigned, urls, strict=False)
    }


def _inherit_regions(
    resolver: SourceResolver, entry: SlideInput, section: Section, fixed_entry: SlideInput
) -> SlideInput:
    """Return `entry` with the regions of `fixed_entry`, if it has any or they are requested."""
    url = fixed_entry.roi
    if entry.roi_source:
        url = entry.roi or url or _find_stored_region_file(resolver.results, section.name)
    elif not url:
        return entry
    return replace(
        entry,
        roi=url and storage.bind_credentials(url),
        roi_source=REFERENCE_PREFIX,
        sources={"roi": resolver.create_drawn_source(section, fixed_entry)},
    )


def _find_stored_region_file(results: Results, slide: str) -> str | None:
    """Return the copy of the region file that the manifest of `wsi register` had for `slide`."""
    record = results.study.finished_records.get((slide, registration.ANALYSIS_NAME))
    return input_copies.get_input_urls(results.store, record).get("roi") if record else None
