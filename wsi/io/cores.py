"""Reader of user-corrected TMA cores, from an annotation file or a table."""

import numpy as np
import pandas as pd
import shapely

from wsi import storage
from wsi.errors import UsageError
from wsi.io import tables
from wsi.io.annotations import annotation_files
from wsi.io.tma_map import POSITION_COLUMNS, parse_core_position
from wsi.slides.slide import Slide
from wsi.tma import dearray
from wsi.tma.layout import parse_core_name

SUFFIXES = (*annotation_files.SUFFIXES, *tables.SUFFIXES)
_COLUMNS = {
    **POSITION_COLUMNS,
    **{name: (name,) for name in ("x", "y", "missing", "detached")},
    "diameter_px": ("diameter_px", "diameter"),
}
_TRUE_VALUES = ("true", "yes", "1", "y", "x", "wahr", "vrai")
_FALSE_VALUES = ("false", "no", "0", "n", "", "falsch", "faux")


def read_cores(url: str, slide: Slide) -> pd.DataFrame:
    """Read the columns row, col, x, y, diameter_px, missing, detached and coverage from `url`.

    If no annotation has a core name, row and col are assigned by fitting a grid.
    """
    is_annotation_file = storage.get_file_name(url).lower().endswith(annotation_files.SUFFIXES)
    cores = _read_core_annotations(url, slide) if is_annotation_file else _read_core_table(url)
    present_cores = cores[~cores["missing"]]
    is_on_slide = present_cores["x"].between(0, slide.width)
    is_on_slide &= present_cores["y"].between(0, slide.height)
    has_error_by_message = {
        "the file contains no core": present_cores.empty,
        "two cores have the same row and column": cores.duplicated(["row", "col"]).any(),
        f"a core is outside the slide of {slide.width} x {slide.height} px": not is_on_slide.all(),
        "diameter_px must be positive": (cores["diameter_px"] <= 0).any(),
    }
    for message, has_error in has_error_by_message.items():
        if has_error:
            raise UsageError(f"{url}: {message}")
    return cores.assign(coverage=1.0 - cores["missing"])


def _parse_boolean(row: tables.Row, column: str) -> bool:
    text = (row.get_text(column) or "").casefold()
    if text not in _TRUE_VALUES + _FALSE_VALUES:
        raise row.create_error(f"{column} is {text!r}; expected true or false")
    return text in _TRUE_VALUES


def _read_core_table(url: str) -> pd.DataFrame:
    records = []
    for row in tables.read_rows(url, _COLUMNS, ["x", "y", "diameter_px"]):
        circle = {
            name: row.require_text(name) and row.parse_pixels(name)
            for name in ("x", "y", "diameter_px")
        }
        flags = {name: _parse_boolean(row, name) for name in ("missing", "detached")}
        records.append(
            dict(zip(("row", "col"), parse_core_position(row), strict=True)) | circle | flags
        )
    return pd.DataFrame(records)


def _read_core_annotations(url: str, slide: Slide) -> pd.DataFrame:
    circles = [
        circle
        for circle in annotation_files.read_annotations(url, slide)
        if circle.has_area and not circle.is_child
    ]
    if not circles:
        raise UsageError(f"{url}: the file contains no core")
    geometries = [circle.geometry for circle in circles]
    centers = shapely.get_coordinates(shapely.centroid(geometries))
    diameters = 2 * np.sqrt(shapely.area(geometries) / np.pi)
    positions = [parse_core_name(circle.name or "") for circle in circles]
    is_missing = np.array([circle.is_missing for circle in circles])
    if not any(positions):
        return dearray.label_points(centers[~is_missing], float(np.median(diameters)))
    if not all(positions):
        x, y = centers[positions.index(None)]
        raise UsageError(
            f"{url}: the core at x={x:.0f}, y={y:.0f} "
            "has no name such as B7; name all cores or none"
        )
    return pd.DataFrame(positions, columns=["row", "col"]).assign(
        x=centers[:, 0],
        y=centers[:, 1],
        diameter_px=diameters,
        missing=is_missing,
        detached=[circle.label == "Detached" for circle in circles],
    )
