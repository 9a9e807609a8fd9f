"""Figures and methods text that the report pages of several analyses share."""

from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi.imaging.boxes import Box
from wsi.io import parquet
from wsi.report import figures
from wsi.report.figures import Figure
from wsi.report.slide import Page
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.tissue.mask import Mask
from wsi.study.records import Record
from wsi.types import Array, Json

if TYPE_CHECKING:
    from wsi.pipeline.microarray import Microarray
    from wsi.pipeline.work import Work

FIELD_PX = 480
_OVERVIEW_PX = 1000
_CORE_PX = 300
_CORE_MARGIN = 1.12


def build_overview_figure(work: Work) -> Figure:
    """Return a figure of the whole slide, with the outlines of its tissue and regions."""
    figure = figures.read_figure("Overview", work.slide, work.slide.overview(_OVERVIEW_PX))
    if scope := work.plan.scope:
        mask = scope.tissue.mask
        figure.layers.append(
            figures.build_mask_layer(
                "tissue", "#30343c", mask.cells, scope.get_cell_size_px(mask.cell_um)
            )
        )
        for name, color, shape in scope.list_outlines(figure.width / _OVERVIEW_PX):
            figure.layers.append(figures.build_shape_layer(name, color, [shape]))
    return figure


def build_field_figure(title: str, work: Work, box: Box) -> Figure:
    """Return a figure of `box`, which is in pixels at `ANALYSIS_MPP`."""
    return figures.read_figure(title, work.slide, work.slide.plane(ANALYSIS_MPP), box)


def build_sample_fields(work: Work, title: str, values: Array, axes: Json) -> list[Figure]:
    """Return a field named `title` at the maximum of the map `values`, then sample fields.

    `axes` holds the map's ``y`` and ``x`` coordinates in µm.
    """
    scope = work.scope
    mask = scope.compute_mask()
    # Erosion keeps fields away from the tissue edge, unless it removes 90% of the tissue.
    side = round(FIELD_PX * ANALYSIS_MPP / mask.cell_um)
    eroded = cv2.erode(mask.cells.view(np.uint8), np.ones((side, side), np.uint8)).view(np.bool_)
    mask = Mask(eroded, mask.cell_um) if eroded.sum() > mask.cells.sum() / 10 else mask
    plane = work.slide.plane(ANALYSIS_MPP)
    is_small_slide = max(plane.shape) < 2 * FIELD_PX
    if not mask.cells.any():
        return []
    boxes = scope.sample_boxes(mask, 1 if is_small_slide else 2, FIELD_PX, ANALYSIS_MPP)
    fields = [
        build_field_figure(f"Sample field {index}", work, box) for index, box in enumerate(boxes, 1)
    ]
    if is_small_slide or np.isnan(values).all():
        return fields
    # Smoothing prevents one outlier cell at the tissue edge from being the maximum.
    smoothed = np.where(np.isnan(values), -1, cv2.blur(np.nan_to_num(values), (3, 3)))
    row, column = np.unravel_index(smoothed.argmax(), smoothed.shape)
    top, left = (int(um / ANALYSIS_MPP) for um in (axes["y"][row], axes["x"][column]))
    maximum_box = Box(top, left, top, left).expand(FIELD_PX // 2) & plane.box
    return [build_field_figure(title, work, maximum_box), *fields]


def build_core_close_ups(work: Work, microarray: Microarray | None) -> list[Figure]:
    """Return a figure of each core of `microarray` that has tissue, all at the same scale."""
    if microarray is None:
        return []
    cores = microarray.cores[~microarray.cores["missing"]]
    downsample = max(_CORE_MARGIN * cores["diameter_px"].median() / _CORE_PX, 1)
    plane, core_figures = work.slide.downsample_plane(downsample), []
    for core in cores.to_dict("records"):
        top, left = int(core["y"] / downsample), int(core["x"] / downsample)
        box = Box(top, left, top, left).expand(
            int(_CORE_MARGIN * core["diameter_px"] / downsample / 2)
        )
        names = core["core"], "control" if core["control"] else core["patient"]
        core_figures.append(
            figures.read_figure(", ".join(filter(None, names)), work.slide, plane, box.expand(1))
        )
    return core_figures


def read_objects_near(
    url: str, fields: list[Figure], extra_columns: list[str], margin_px: float
) -> pd.DataFrame:
    """Return `read_rows_near` as a DataFrame whose geometry is parsed."""
    objects = read_rows_near(url, fields, extra_columns, margin_px).to_pandas()
    objects["geometry"] = shapely.from_wkb(objects["geometry"].to_numpy())
    return objects


def read_rows_near(
    url: str, fields: list[Figure], extra_columns: list[str], margin_px: float
) -> pa.Table:
    """Read the objects within `margin_px` of `fields` from the Parquet table at `url`."""
    squares = [
        (
            figure.left + figure.width / 2,
            figure.top + figure.height / 2,
            max(figure.width, figure.height) / 2 + margin_px,
        )
        for figure in fields
    ]
    return parquet.read_rows(url, ["geometry", "x", "y", *extra_columns], squares)


def build_slide_page(
    work: Work, base: Figure, *other_figures: Figure, methods: str, **page_fields: Any
) -> Page:
    """Return a page of `base` and `other_figures`, with the cores and the map for a TMA."""
    microarray = work.plan.scope and work.plan.scope.tma
    if not microarray:
        return Page([base, *other_figures], methods, **page_fields)
    cores = figures.build_core_figure(base, microarray.cores)
    return Page(
        [base, *other_figures, cores],
        methods,
        cells=microarray.map_cells,
        close_ups=build_core_close_ups(work, microarray),
        **page_fields,
    )


def describe_common_methods(record: Record, mpp: float = ANALYSIS_MPP) -> str:
    """Return the methods text on resampling, tissue detection and core detection."""
    recipe = record.recipe
    return (
        f"Slides were analysed with wsi {record.package_version}. They were resampled to "
        f"{recipe.get('mpp', mpp)} µm per pixel. Tissue was separated from glass by "
        "optical density and texture; "
        f"gaps under {recipe['tissue_gap_um']:g} µm and enclosed "
        f"holes under {recipe['tissue_hole_mm2']} mm² counted as tissue."
        f"{describe_core_methods(record)}"
    )


def describe_core_methods(record: Record) -> str:
    """Return the methods sentence on TMA cores, or an empty string if `record` has none."""
    if not record.measures.get("n_cores"):
        return ""
    method = (
        "found by matching discs of their common size and labelled along the local bend of the grid"
    )
    return f" TMA cores were {'given by the user' if 'cores' in record.inputs else method}."
