"""Conversion of compartment polygons to QuPath annotations."""

import pyarrow as pa
import shapely

from wsi.analyses.compartments.columns import get_class_colors
from wsi.io import geojson
from wsi.types import Json


def export_compartments(table: pa.Table, provenance: Json) -> list[Json]:
    colors = get_class_colors(provenance["classes"])
    return [
        geojson.create_feature(
            shapely.geometry.mapping(shapely.from_wkb(row["geometry"])),
            "annotation",
            row["class_name"],
            {"area_mm2": row["area_mm2"]},
            colors,
        )
        for row in table.to_pylist()
    ]
