"""The engine workload of the HDF5 formats of `wsi export`: one task per slide."""

from collections.abc import Iterable
from dataclasses import dataclass

from wsi import registry, storage
from wsi.declarations import TileVectors
from wsi.engine.parts import Part
from wsi.engine.workload import TaskPlan, Workload
from wsi.results.exports import hdf5
from wsi.results.exports.workload import ExportItem
from wsi.results.slide import SlideResults
from wsi.study.shared_exports import SharedExportDirectory
from wsi.study.store import Store


def find_vector_tables(slide: SlideResults) -> dict[str, TileVectors]:
    """Return the declaration of each finished table of `slide` that has a vector per tile."""
    return {
        name: table.vectors
        for name, table in registry.get_tables().items()
        if table.vectors and (file := f"{name}.parquet") in slide.files
        if slide.get_record(file).declared
    }


@dataclass(frozen=True)
class _SlidePlan(TaskPlan):
    slide: SlideResults


class Hdf5Workload(Workload[ExportItem, _SlidePlan]):
    title, preload, resources, runs_user_code = "export", __name__, None, False

    def __init__(self, store: Store, format: str) -> None:
        self.shared_file, self.module_digests = store.get_state_url("records"), {}
        self._format = format

    def plan_item(self, item: ExportItem) -> _SlidePlan:
        return _SlidePlan(0, "", item.slide)

    def compute_part(self, task_plan: _SlidePlan, index: int) -> Part:
        raise IndexError(f"index is {index}, but the plan has no parts")

    def describe_part(self, task_plan: _SlidePlan, index: int) -> str:
        return ""

    def reduce_parts(self, task_plan: _SlidePlan, parts: Iterable[Part]) -> list[str]:
        """Write a file for each vector table of one slide, and return their URLs."""
        slide, urls = task_plan.slide, []
        for name, keys in find_vector_tables(slide).items():
            directory = SharedExportDirectory.from_name(
                slide.store, f"{name}.{self._format}", slide.name
            )
            table_url = slide.get_url(f"{name}.parquet")
            with storage.create_staging_directory(slide.store.url) as staging_directory:
                path = staging_directory / directory.file_name
                with storage.convert_storage_errors(table_url):
                    table = hdf5.VectorTable.from_url(slide.name, table_url, keys)
                    hdf5.WRITERS[self._format](table, path)
                if path.exists():
                    urls.append(directory.publish_file(path))
        return urls
