"""Construction of the cohort tables from the slide registry and the corrected records."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from wsi.declarations import Analysis, Columns
from wsi.results.cohort import patients
from wsi.results.cohort.merging import (
    ColumnValues,
    ValuesByAnalysis,
    merge_analysis_columns,
    transpose_rows,
)
from wsi.results.cohort.warnings import (
    find_inconsistent_slides,
    find_mixed_analyses,
    list_slide_warnings,
)
from wsi.study import columns
from wsi.study.corrections.overlay import CorrectionOverlay
from wsi.study.records import Record, SlideRecord
from wsi.study.state import Study
from wsi.types import Json

_DTYPES = {"double": "float64", "float": "float64", "int64": "Int64", "bool": "boolean"}
_STATUS_PRECEDENCE = ("failed", "running", "waiting", "done")
type _RowParts = tuple[Json, ValuesByAnalysis, Json]
"""The study's columns, the columns by analysis, and the user's metadata of one row."""


class CohortTables(Mapping[str, pd.DataFrame]):
    """The cohort tables of `overlay` by name. Each is built when it is first used."""

    def __init__(self, overlay: CorrectionOverlay) -> None:
        self._overlay, self._analyses = overlay, overlay.analyses
        self._schemas = columns.get_cohort_columns(self._analyses.values())
        self._names = [*self._schemas, *["corrections"] * bool(overlay.correction_rows)]
        self._tables: dict[str, pd.DataFrame] = {}
        self._slides = _group_records_by_slide(overlay)
        self._duplicates = _find_duplicates(overlay.study)
        self._mixed_analyses = find_mixed_analyses(overlay.records)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> pd.DataFrame:
        if name not in self._names:
            raise KeyError(name)
        if name not in self._tables:
            self._tables[name] = self._build_table(name)
        return self._tables[name]

    def _build_table(self, name: str) -> pd.DataFrame:
        if name == "corrections":
            return build_corrections_table(self._overlay)
        used_names = {record.analysis for record in self._overlay.records}
        status_columns = [f"{analysis}_status" for analysis in sorted(used_names)]
        leading_columns = ["slide", "status", *status_columns] if name == "summary" else []
        rows, schema = self._build_rows(name), self._schemas[name]
        values = _merge_rows(rows, [*leading_columns, *schema], self._analyses, name)
        # The columns of analyses that the study has not used are reserved, but omitted.
        used_analyses = [item for item in self._analyses.values() if item.name in used_names]
        used_schema = columns.get_cohort_columns(used_analyses).get(name, schema)
        names = [*leading_columns, *used_schema, *values]
        if "needs_review" in schema:
            reason_columns = [f"{analysis}_needs_review" for analysis in sorted(used_names)]
            reason_columns = [column for column in reason_columns if column in values]
            schema = {**schema, **dict.fromkeys(reason_columns, schema["needs_review"])}
        return _build_typed_frame(values, len(rows), names, schema)

    def _build_rows(self, name: str) -> list[_RowParts]:
        slides, duplicates, mixed_analyses = self._slides, self._duplicates, self._mixed_analyses
        if name == "patients":
            return patients.aggregate_patients(slides, self._analyses, duplicates, mixed_analyses)
        if name != "summary":
            return [
                row
                for slide, records in slides
                for row in _build_region_rows(slide, records, name, mixed_analyses)
            ]
        warnings = find_inconsistent_slides(self._overlay.records, self._analyses)
        return [
            _build_summary_row(
                slide, records, duplicates, warnings.get(slide.name, []), mixed_analyses
            )
            for slide, records in slides
        ]


def _group_records_by_slide(overlay: CorrectionOverlay) -> list[tuple[SlideRecord, list[Record]]]:
    """Return each slide with its records, in the order of the analyses."""
    slides, order = overlay.study.slides, {name: i for i, name in enumerate(overlay.analyses)}
    records_by_slide: dict[str, list[Record]] = {name: [] for name in slides}
    for record in sorted(overlay.records, key=lambda r: order.get(r.analysis, len(order))):
        records_by_slide[record.slide].append(record)
    return [(slides[name], records) for name, records in records_by_slide.items()]


def build_corrections_table(overlay: CorrectionOverlay) -> pd.DataFrame:
    rows, schema = overlay.correction_rows, columns.CORRECTION_COLUMNS
    return _build_typed_frame(transpose_rows(rows), len(rows), schema, schema)


def _find_duplicates(study: Study) -> dict[tuple[str, str], str]:
    """Return the original slide of each duplicate result, by (slide, analysis).

    Among duplicates, the original is a slide with a patient, then one with corrections.
    """

    def get_sort_key(record: Record) -> tuple[bool, bool]:
        slide = study.slides[record.slide]
        return not slide.patient, not study.correction_log.get_active_corrections(slide)

    originals: dict[str, list[Record]] = defaultdict(list)
    duplicates = {}
    content_counts = Counter(slide.content for slide in study.slides.values())
    records = [r for r in study.records if content_counts[study.slides[r.slide].content] > 1]
    for record in sorted(records, key=get_sort_key):
        slide = study.slides[record.slide]
        if record.status == "done" and slide.content:
            inputs = record.inputs | {"file": [slide.content, slide.scene], "corrections": None}
            candidates = originals[json.dumps([record.analysis, inputs], sort_keys=True)]
            for other in candidates:
                if other.measures == record.measures or other.edit_ids or record.edit_ids:
                    duplicates[slide.name, record.analysis] = other.slide
                    break
            else:
                candidates.append(record)
    return duplicates


def _build_summary_row(
    slide: SlideRecord,
    records: list[Record],
    duplicates: Mapping[tuple[str, str], str],
    cohort_warnings: list[str],
    mixed_analyses: Collection[str],
) -> _RowParts:
    study_values: Json = {"slide": slide.name, "source": slide.place.source}
    study_values["patient"] = slide.patient
    status = "done" if records else "waiting"
    errors, original, measures = [], None, {}
    for record in records:
        study_values[f"{record.analysis}_status"] = record.status
        if record.status != status:
            status = min(status, record.status, key=_STATUS_PRECEDENCE.index)
        if record.error:
            errors.append(record.error)
        original = original or duplicates.get((slide.name, record.analysis))
        measures[record.analysis] = record.measures
        if "status" in record.measures:
            measures[record.analysis] = {n: v for n, v in record.measures.items() if n != "status"}
    if qualities := [record for record in records if record.quality]:
        # All analyses measure the same values, unless the slide's pixel size changed between them.
        study_values |= max(qualities, key=lambda record: record.finished or 0).quality
    warnings = list_slide_warnings(records) + cohort_warnings
    study_values["status"] = status
    if original:
        study_values["duplicate_of"] = original
        warnings.append(f"it is a copy of {original}, so it is not pooled")
    if errors:
        study_values["error"] = "; ".join(dict.fromkeys(errors))
    if warnings:
        study_values["warnings"] = "; ".join(dict.fromkeys(warnings))
    if mixed_analyses:
        study_values |= patients.get_version_columns(records, mixed_analyses)
    return study_values, measures, slide.metadata


def _build_region_rows(
    slide: SlideRecord, records: list[Record], table: str, mixed_analyses: Collection[str]
) -> list[_RowParts]:
    """Return one row of `table` per region or core of `slide`, with the values of all `records`."""
    rows: dict[tuple[Any, Any], _RowParts] = {}
    for record in records:
        for row in record.tables.get(table, ()):
            location = {name: row.get(name) for name in columns.LOCATION_COLUMNS}
            key_columns, measures, metadata = rows.setdefault(
                (location["core"], location["region"]),
                ({"slide": slide.name, **location}, {}, slide.metadata),
            )
            key_columns |= patients.get_version_columns([record], mixed_analyses)
            values = {name: value for name, value in row.items() if name not in location}
            measures[record.analysis] = {"patient": slide.patient} | values
            metadata |= patients.get_constant_columns(
                record.patient_details.get(row.get("patient") or "", ())
            )
    return list(rows.values())


def _get_column_owners(
    column_names: Collection[str], analyses: Mapping[str, Analysis], table: str
) -> dict[str, str | None]:
    """Return the analysis that declares each column of `table`, or None for study columns."""
    owners: dict[str, str | None] = dict.fromkeys(column_names)
    study_columns = columns.get_cohort_columns([]).get(table, {})
    for analysis in reversed(list(analyses.values())):
        analysis_columns = (
            columns.get_cohort_columns([analysis]).get(table, {}).keys() - study_columns.keys()
        )
        owners |= dict.fromkeys(analysis_columns, analysis.name)
    return owners


def _merge_rows(
    rows: Sequence[_RowParts],
    column_names: Sequence[str],
    analyses: Mapping[str, Analysis],
    table: str,
) -> ColumnValues:
    """Return the columns of `rows`. Reserved metadata names get the prefix ``meta_``."""
    values = merge_analysis_columns(
        [row[1] for row in rows], _get_column_owners(column_names, analyses, table), analyses
    )
    schemas = columns.get_cohort_columns(analyses.values()).values()
    reserved_names = {
        name.casefold() for names in (column_names, values, *schemas) for name in names
    }
    values |= transpose_rows([row[0] for row in rows])
    for name, texts in transpose_rows([row[2] for row in rows]).items():
        while name.casefold() in reserved_names or name in values:
            name = f"meta_{name}"
        values[name] = [text or None for text in texts]
    return values


def _build_typed_frame(
    values: ColumnValues, row_count: int, names: Iterable[str], declared_columns: Columns
) -> pd.DataFrame:
    """Return the columns `names` of `values` as a DataFrame. Missing columns are empty."""
    table = {}
    for name in dict.fromkeys(names):
        column = declared_columns.get(name)
        table[name] = _build_column(
            values.get(name), row_count, column and _DTYPES.get(column.type, "object")
        )
    return pd.DataFrame(table, copy=False)


def _build_column(values: list[Any] | None, row_count: int, dtype: str | None) -> Any:
    if dtype in (None, "object"):
        return pd.Series(values or [None] * row_count, dtype=dtype)
    return pd.array(values or np.full(row_count, np.nan), dtype)
