"""`wsi export`: convert results to the file formats of other programs."""

# With string annotations, `inspect.signature` works despite the imports under TYPE_CHECKING.
from __future__ import annotations

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, get_args

from wsi import storage
from wsi.engine.parts import Parts
from wsi.engine.workload import AnyWorkload
from wsi.errors import RunStopped, UsageError, WsiError, check_worker_count
from wsi.results.exports import hdf5, scverse
from wsi.results.exports.formats import Format
from wsi.results.exports.hdf5_workload import Hdf5Workload, find_vector_tables
from wsi.results.exports.workload import ExportItem, ExportWorkload
from wsi.results.reader import open_results
from wsi.types import Location, OmeVersion

if TYPE_CHECKING:
    from distributed import Client

# Up to these limits, converting in this process is faster than starting workers.
_MAX_IN_PROCESS_BYTES = 100 * 2**20
_MAX_IN_PROCESS_SLIDES = {
    "geojson": 1000,
    "csv": 1000,
    "ome-zarr": 1000,
    "anndata": 200,
    "spatialdata": 50,
    "trident": 1000,
    "stamp": 1000,
}
# Conversion holds the GIL, so a second thread only overlaps compression and uploads with it.
_THREAD_COUNT = 2
# The report depends on this package, so its writer is referenced by name.
_REPORT_WRITER = "wsi.pipeline.cohort_files:write_standalone_report"


def export(
    out: Location,
    format: Format = "geojson",
    *,
    gzip: bool = True,
    ome_version: OmeVersion = "0.4",
    workers: int | None = None,
    scheduler: str | None = None,
    client: Client | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Export results to each slide's ``export`` directory, for QuPath and other programs.

    Parameters
    ----------
    out : path or URL
        The output directory of the study.
    format : {"geojson", "csv", "ome-zarr", "anndata", "spatialdata", "trident", "stamp", "html"}
        The file format. "anndata" and "spatialdata" need the "scverse" extra. "trident" and
        "stamp" write one HDF5 file of embeddings per slide, into a directory in ``OUT/export``.
        "html" writes the report as one self-contained file, ``OUT/report-standalone.html``.
    gzip : bool
        Compress GeoJSON.
    ome_version : {"0.4", "0.5"}
        The OME-Zarr version. QuPath reads 0.4.
    workers : int, optional
        Number of CPU cores to use on this machine.
    scheduler : str, optional
        Address of a Dask scheduler to run on.
    client : distributed.Client, optional
        A Dask client to run on.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    list of str
        The paths or URLs of the exported files.

    Examples
    --------
    >>> _ = wsi.segment_nuclei("slides", "results")
    >>> len(wsi.export("results", "csv"))
    1
    """
    _check_choice("format", format, get_args(Format))
    _check_choice("ome_version", ome_version, get_args(OmeVersion))
    check_worker_count(workers)
    if format in scverse.FORMATS:
        scverse.check_installed(format)
    results = open_results(out, storage_options=storage_options)
    if format == "html":
        with storage.use_storage_options(storage_options):
            return [resolve_name(_REPORT_WRITER)(results)]
    items = [ExportItem(name, name, slide) for name, slide in results.slides.items()]
    if format in hdf5.WRITERS:
        items = [item for item in items if find_vector_tables(item.slide)]
        if not items:
            raise UsageError(
                f"{results.store.url} has no embeddings for the format {format}; "
                "run wsi embed first"
            )
    if not items:
        return []
    with storage.use_storage_options(storage_options):
        workload: AnyWorkload = (
            Hdf5Workload(results.store, format)
            if format in hdf5.WRITERS
            else ExportWorkload(results.store, format, gzip, ome_version)
        )
        if client or scheduler or (workers != 1 and _needs_workers(items, format)):
            from wsi.engine import execution

            urls_by_slide = execution.run_workload(
                workload, items, execution.ClusterOptions(client, scheduler, workers), _abort_export
            )
            return [url for item in items for url in urls_by_slide[item.name]]
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        return [
            url for urls in pool.map(partial(_export_in_process, workload), items) for url in urls
        ]


def _check_choice(parameter: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise UsageError(f"invalid {parameter} {value!r}; expected one of {', '.join(choices)}")


def _needs_workers(items: list[ExportItem], format: Format) -> bool:
    if len(items) > _MAX_IN_PROCESS_SLIDES[format]:
        return True
    table_urls = [url for item in items for url in item.slide.list_urls(".parquet").values()]
    with storage.convert_storage_errors(items[0].slide.store.url):
        sizes = [
            file_info["size"]
            for file_info in storage.map_concurrently(storage.get_file_info, table_urls)
        ]
    return bool(sum(sizes) > _MAX_IN_PROCESS_BYTES)


def _export_in_process(workload: AnyWorkload, item: ExportItem) -> list[str]:
    with storage.use_storage_options(item.slide.storage_options):
        export_plan = workload.plan_item(item)
        assert export_plan
        parts = Parts(
            range(export_plan.part_count),
            lambda index, _: workload.compute_part(export_plan, index),
        )
        return workload.reduce_parts(export_plan, parts)


def _abort_export(_: ExportItem, error: WsiError) -> None:
    raise RunStopped(f"cannot export {error}")
