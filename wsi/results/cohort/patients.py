"""Aggregation of results by patient and region class, with the rules of each analysis."""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import NamedTuple

from wsi.declarations import Analysis
from wsi.io.annotations import class_names
from wsi.results.cohort import user_columns
from wsi.results.cohort.merging import ValuesByAnalysis
from wsi.study.records import Record, SlideRecord
from wsi.types import Json

type _AnalysisRows = tuple[list[Json], Json, list[Json]]
"""The arguments of `Analysis.aggregate_patient_rows`: rows, recipe and rows to review."""


class _Measurement(NamedTuple):
    """The result row of one analysis for a slide, a region or a core."""

    slide_identity: tuple[str, str | None]
    record: Record
    row: Json
    is_included: bool


@dataclass
class _Patient:
    measurements: dict[str, list[_Measurement]] = field(default_factory=lambda: defaultdict(list))
    """The measurements by region class."""
    unfinished_slides: set[str] = field(default_factory=set)
    metadata_rows: list[Mapping[str, str]] = field(default_factory=list)


def get_constant_columns(rows: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Return the columns that have exactly one distinct non-empty value in `rows`."""
    values: dict[str, str | None] = {}
    for row in rows:
        for name, text in row.items():
            if values.get(name, "") == "":
                values[name] = text
            elif text and text != values[name]:
                values[name] = None
    return {name: text for name, text in values.items() if text}


def aggregate_patients(
    slides: Sequence[tuple[SlideRecord, list[Record]]],
    analyses: Mapping[str, Analysis],
    duplicates: Container[tuple[str, str]],
    mixed_analyses: Collection[str],
) -> list[tuple[Json, ValuesByAnalysis, Json]]:
    """Return the counts, the aggregates by analysis and the metadata of each patient row.

    `duplicates` contains the (slide, analysis) pairs to exclude. The analyses in `mixed_analyses`
    get one row per method.
    """
    patients: dict[str, _Patient] = defaultdict(_Patient)
    rows = (row for _, records in slides for record in records for row in record.rows)
    spellings = class_names.find_common_spellings(
        row["region"] for row in rows if row.get("region")
    )
    for slide, records in slides:
        if slide_patient := slide.patient:
            patients[slide_patient].metadata_rows.append(slide.metadata)
            if not records:
                patients[slide_patient].unfinished_slides.add(slide.name)
        for record in records:
            if record.status != "done":
                for name in record.patients or ([slide.patient] if slide.patient else []):
                    patients[name].unfinished_slides.add(slide.name)
            elif (slide.name, record.analysis) not in duplicates:
                _add_measurements(patients, slide, record, analyses.get(record.analysis), spellings)
    pooled_analyses = {name for name, analysis in analyses.items() if analysis.pooled_columns}
    return [
        _build_patient_row(name, region, measurements, patient, analyses, mixed_analyses)
        for name, patient in sorted(patients.items())
        for region, region_measurements in _group_by_region(patient, pooled_analyses)
        for measurements in _split_by_method(region_measurements, mixed_analyses)
    ]


def get_version_columns(
    records: Iterable[Record], mixed_analyses: Container[str]
) -> dict[str, str]:
    """Return the column ``ANALYSIS_version`` for the finished `records` of `mixed_analyses`."""
    versions = defaultdict(set)
    for record in records:
        if record.analysis in mixed_analyses and record.status == "done":
            versions[f"{record.analysis}_version"].add(record.package_version)
    return {column: "; ".join(sorted(values)) for column, values in versions.items()}


def _split_by_method(
    measurements: list[_Measurement], mixed_analyses: Collection[str]
) -> list[list[_Measurement]]:
    """Split `measurements` into groups with one method per analysis, most recent first."""
    if not mixed_analyses or not measurements:
        return [measurements]
    groups: dict[str, dict[str, list[_Measurement]]] = defaultdict(lambda: defaultdict(list))
    for measurement in measurements:
        groups[measurement.record.analysis][measurement.record.method_key].append(measurement)
    by_analysis = (
        sorted(methods.values(), key=lambda group: -(group[0].record.finished or 0))
        for methods in groups.values()
    )
    return [list(chain(*row)) for row in zip_longest(*by_analysis, fillvalue=())]


def _add_measurements(
    patients: dict[str, _Patient],
    slide: SlideRecord,
    record: Record,
    analysis: Analysis | None,
    spellings: Mapping[str, str],
) -> None:
    """Add the rows of `record` to the `patients` to whom they belong."""
    rows, slide_patient = record.rows or [record.measures], slide.patient
    if record.pooling_values:
        rows = [row | values for row, values in zip(rows, record.pooling_values, strict=True)]
    included_status = analysis.counted_status if analysis else "done"
    for row in rows:
        if name := row.get("patient", slide_patient):
            slide_identity = slide.content or slide.name, slide.scene
            status = row.get("status", included_status)
            is_included = status == included_status and not row.get("needs_review")
            measurement = _Measurement(slide_identity, record, row, is_included)
            region = spellings.get(row.get("region") or "", "")
            patients[name].measurements[region].append(measurement)
            if tma_map_rows := record.patient_details.get(name):
                patients[name].metadata_rows += [slide.metadata | row for row in tma_map_rows]
            elif name != slide_patient:
                patients[name].metadata_rows.append(slide.metadata)


def _group_by_region(
    patient: _Patient, pooled_analyses: Container[str]
) -> list[tuple[str, list[_Measurement]]]:
    """Return the measurements of `patient` by region class.

    Measurements with nothing to pool are included only if the patient has no others.
    """

    def is_poolable(item: _Measurement) -> bool:
        if item.record.declared:
            return item.record.analysis in pooled_analyses
        return bool(user_columns.get_user_columns(item.row))

    groups = {
        region: poolable
        for region, measurements in patient.measurements.items()
        if (poolable := list(filter(is_poolable, measurements)))
    }
    return sorted((groups or patient.measurements or {"": []}).items())


def _build_patient_row(
    name: str,
    region: str,
    measurements: list[_Measurement],
    patient: _Patient,
    analyses: Mapping[str, Analysis],
    mixed_analyses: Container[str],
) -> tuple[Json, ValuesByAnalysis, Json]:
    included_slides, cores, included_cores = set(), set(), set()
    unreviewed, reviewed, rejected = set(), set(), set()
    results: dict[str, _AnalysisRows] = {}
    for identity, record, row, is_included in measurements:
        specimen = identity, row.get("core")
        if specimen[1]:
            cores.add(specimen)
        if row.get("reviewed"):
            reviewed.add(specimen)
        if row.get("status") == "rejected":
            rejected.add(specimen)
        if is_included:
            included_slides.add(identity)
            included_cores.add(specimen)
            results.setdefault(record.analysis, ([], record.recipe, []))[0].append(row)
        elif row.get("needs_review"):
            unreviewed.add(specimen)
            results.setdefault(record.analysis, ([], record.recipe, []))[2].append(row)
    counts = {
        "patient": name,
        "region": region or None,
        "n_slides": len(included_slides),
        "n_slides_failed": len(patient.unfinished_slides),
        "n_cores": len(cores & included_cores),
        "n_cores_failed": len(cores - included_cores - unreviewed - rejected),
        "n_needs_review": len(unreviewed),
        "n_reviewed": len(reviewed),
        "n_rejected": len(rejected),
    }
    if mixed_analyses:
        counts |= get_version_columns((item.record for item in measurements), mixed_analyses)
    aggregates = {
        analysis: analyses[analysis].aggregate_patient_rows(*arguments)
        for analysis, arguments in results.items()
        if analysis in analyses
    }
    for analysis in dict.fromkeys(m.record.analysis for m in measurements if not m.record.declared):
        if analysis in results:
            aggregates[analysis] = user_columns.aggregate_user_rows(*results[analysis][:2])
    return counts, aggregates, get_constant_columns(patient.metadata_rows)
