"""The report page of a slide's distances, and its methods text."""

import pyarrow as pa

from wsi.io import parquet
from wsi.pipeline.work import Work
from wsi.report import charts, slide_figures
from wsi.report.slide import Page
from wsi.study.records import Record

_MAX_CHARTS = 12


def build_page(work: Work, record: Record) -> Page:
    """Return a page with a histogram for each of the largest classes."""
    url = work.file(f"{record.analysis}.parquet")
    groups = [
        rows.drop_null()
        .group_by("class_name", use_threads=False)
        .aggregate([("distance_um", "list")])
        for rows in parquet.stream_row_groups(url, ["class_name", "distance_um"])
    ]
    arrays_by_class: dict[str, list[pa.Array]] = {}
    for table in groups:
        for name, values in zip(
            table["class_name"].to_pylist(), table["distance_um_list"], strict=True
        ):
            arrays_by_class.setdefault(name, []).append(values.values)
    distances = {name: pa.chunked_array(arrays) for name, arrays in arrays_by_class.items()}
    names = sorted(distances, key=lambda name: (-len(distances[name]), name))[:_MAX_CHARTS]
    target = _describe_selection(record.recipe["to"], record.recipe["to_class"])
    histograms = [
        charts.render_histogram(f"Distance to {target} (µm)", name, distances[name].to_numpy())
        for name in names
    ]
    overview = slide_figures.build_overview_figure(work)
    return Page([overview], _describe_methods(work, record, target), charts=histograms)


def _describe_selection(name: str, classes: list[str]) -> str:
    return f"{name} ({', '.join(classes)})" if classes else name


def _describe_methods(work: Work, record: Record, target: str) -> str:
    objects = _describe_selection(record.recipe["from_"], record.recipe["from_class"])
    text = (
        f"Distances were measured with wsi {record.package_version}, from the centre of each "
        f"object of {objects} to the nearest outline of {target}. They are Euclidean, and negative "
        "inside an outline."
    )
    is_registered = bool(work.entry.sources["to"].transforms)
    return text + " The outlines were mapped from a registered serial section." * is_registered
