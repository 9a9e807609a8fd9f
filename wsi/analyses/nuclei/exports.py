"""GeoJSON export of nuclei and hot spots for QuPath."""

from collections.abc import Iterable
from itertools import cycle

import pyarrow as pa

from wsi.analyses.nuclei.columns import COLORS
from wsi.io import geojson
from wsi.types import Json

_POSITIVITY_LABELS = {True: "Positive", False: "Negative", None: None}
_CUSTOM_CLASS_COLORS = (
    (255, 120, 0),
    (0, 255, 220),
    (255, 255, 255),
    (150, 255, 0),
    (90, 130, 255),
)


def assign_label_colors(columns: Iterable[str]) -> geojson.ClassColors:
    """Return a color for every label that a table with `columns` can have."""
    classes = (name.removeprefix("p_") for name in columns if name.startswith("p_"))
    return dict(zip(classes, cycle(_CUSTOM_CLASS_COLORS))) | COLORS


def build_labels(table: pa.Table) -> list[str]:
    """Return the QuPath class of each row: its cell type, its positivity, or both."""
    types, positives = (
        table[name].to_pylist() if name in table.column_names else [None] * len(table)
        for name in ("cell_type", "dab_positive")
    )
    positivity_labels = (_POSITIVITY_LABELS[positive] for positive in positives)
    return [
        ": ".join(filter(None, components)) or "Nucleus"
        for components in zip(types, positivity_labels, strict=True)
    ]


def export_nuclei(table: pa.Table, provenance: Json) -> list[Json]:
    """Return a GeoJSON detection for each row of `table`."""
    non_null_columns = [name for name in table.column_names if table[name].null_count < len(table)]
    return geojson.create_detections(
        table.select(non_null_columns or table.column_names),
        build_labels(table),
        assign_label_colors(table.column_names),
    )


def export_hotspots(table: pa.Table, provenance: Json) -> list[Json]:
    """Return a circular GeoJSON annotation for each row of `table`."""
    return [
        geojson.create_feature(
            geojson.create_circle(row["x"], row["y"], row["radius_um"] / provenance["source_mpp"]),
            "annotation",
            "Hot spot (DAB)",
            measurements,
        )
        for row, measurements in zip(
            table.to_pylist(), geojson.extract_measurements(table), strict=True
        )
    ]
