"""The engine workload of `wsi export`. Tables are converted to text in chunks of row groups."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

import wsi
from wsi import storage
from wsi.engine.parts import Part
from wsi.engine.workload import TaskPlan, WorkItem, Workload
from wsi.io import parquet
from wsi.results import corrected_tables
from wsi.results.exports import formats, scverse
from wsi.results.exports.formats import Format
from wsi.results.slide import SlideResults
from wsi.storage.streamed_writes import save_digest, write_chunks
from wsi.study.output_directory import OutputDirectory, list_staged_paths
from wsi.study.store import Store
from wsi.types import Json, OmeVersion

# Row groups of this total size take about 0.2 s to convert.
_CHUNK_BYTES = 2 * 2**20


@dataclass(frozen=True)
class ExportItem(WorkItem):
    slide: SlideResults


class TableChunk(NamedTuple):
    table: str
    groups: range
    """Indices of row groups in the table's Parquet file."""


@dataclass(frozen=True)
class ExportPlan(TaskPlan):
    slide: SlideResults
    columns: dict[str, list[str]]
    """The columns to export, by table name."""
    provenance: dict[str, Json]
    footers: dict[str, pq.FileMetaData]
    """Parsing the footer of a large table takes as long as reading several row groups."""
    chunks: list[TableChunk]


class ExportWorkload(Workload[ExportItem, ExportPlan]):
    title, preload, resources, runs_user_code = "export", __name__, None, False

    def __init__(self, store: Store, format: Format, gzip: bool, version: OmeVersion) -> None:
        self.shared_file, self.module_digests = store.get_state_url("records"), {}
        text_formats = {"geojson": formats.GeoJson(gzip), "csv": formats.Csv()}
        slide_writers: dict[str, Callable[[SlideResults, Path], None]] = {
            "ome-zarr": partial(formats.write_ome_zarr, version=version),
            "anndata": scverse.write_anndata,
            "spatialdata": scverse.write_spatialdata,
        }
        self._text_format, self._write_slide = text_formats.get(format), slide_writers.get(format)

    def plan_item(self, item: ExportItem) -> ExportPlan:
        slide, columns, provenance, footers, chunks = item.slide, {}, {}, {}, []
        if not self._text_format:
            return ExportPlan(0, "", slide, {}, {}, {}, [])
        for name, url in slide.list_urls(".parquet").items():
            with storage.convert_storage_errors(url):
                footer, schema = parquet.read_footer(url)
            if column_names := self._text_format.select_columns(
                name, corrected_tables.extend_schema(schema, name)
            ):
                columns[name], footers[name] = column_names, footer
                provenance[name] = parquet.parse_provenance(schema)
                sizes = [footer.row_group(i).total_byte_size for i in range(footer.num_row_groups)]
                ranges = parquet.split_row_groups(sizes, _CHUNK_BYTES)
                chunks += [TableChunk(name, groups) for groups in ranges]
        # The records include file digests and corrections, so a change of either changes the key.
        key = storage.compute_digest(
            repr([wsi.__version__, self._text_format.suffix, chunks, slide.records])
        )
        parts_url = f"{self._get_parts_url(slide)}/{key}"
        return ExportPlan(len(chunks), parts_url, slide, columns, provenance, footers, chunks)

    def compute_part(self, task_plan: ExportPlan, index: int) -> Part:
        assert self._text_format
        name, groups = task_plan.chunks[index]
        url, columns = task_plan.slide.get_url(f"{name}.parquet"), task_plan.columns[name]
        with storage.convert_storage_errors(url):
            if corrected_tables.has_cohort_rows(name):
                tables = list(task_plan.slide.stream_table(name, columns, groups))
            else:
                footer = task_plan.footers[name]
                tables = [parquet.read_group(url, group, columns, footer) for group in groups]
        texts = [
            self._text_format.serialize_rows(name, rows, task_plan.provenance[name])
            for rows in tables
        ]
        metadata = {"compression": "none"} if self._text_format.suffix.endswith(".gz") else None
        return {"text": pa.table({"text": pa.array(texts, pa.large_binary())}, metadata=metadata)}

    def reduce_parts(self, task_plan: ExportPlan, parts: Iterable[Part]) -> list[str]:
        """Write the export files of one slide and return their URLs."""
        slide = task_plan.slide
        directory = OutputDirectory.from_exports(slide.store, slide.name)
        storage.remove_stale_files(directory.url)
        with storage.create_staging_directory(slide.store.url) as staging_directory:
            with storage.convert_storage_errors(directory.url):
                if self._write_slide:
                    self._write_slide(slide, staging_directory)
                else:
                    self._write_text_files(task_plan, iter(parts), staging_directory)
            stored_files = directory.publish_files(list_staged_paths(staging_directory))
        if task_plan.part_count > 1:
            storage.remove_path(self._get_parts_url(slide))
        return [f"{directory.url}/{file.path}" for file in stored_files.values()]

    def _write_text_files(
        self, task_plan: ExportPlan, parts: Iterator[Part], staging_directory: Path
    ) -> None:
        assert self._text_format
        for name, columns in task_plan.columns.items():
            table_parts = islice(parts, sum(chunk.table == name for chunk in task_plan.chunks))
            texts = (text.as_buffer() for part in table_parts for text in part["text"]["text"])
            path = staging_directory / f"{name}{self._text_format.suffix}"
            save_digest(path, write_chunks(path, self._text_format.stream_file(columns, texts)))

    @staticmethod
    def _get_parts_url(slide: SlideResults) -> str:
        """Return the URL of the export parts of `slide`; "-export" is no valid analysis name."""
        return slide.store.get_state_url("parts", slide.name, "-export")

    def describe_part(self, task_plan: ExportPlan, index: int) -> str:
        return f" in table {task_plan.chunks[index].table}"
