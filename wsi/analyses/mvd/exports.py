"""Conversion of vessels and hot spots to GeoJSON features for QuPath."""

import pyarrow as pa

from wsi.analyses.mvd.columns import KIND_COLORS
from wsi.io import geojson
from wsi.types import Json


def export_vessels(table: pa.Table, provenance: Json) -> list[Json]:
    return geojson.create_detections(table, table["kind"].to_pylist(), KIND_COLORS)


def export_hotspots(table: pa.Table, provenance: Json) -> list[Json]:
    return [
        geojson.create_feature(
            geojson.create_circle(row["x"], row["y"], row["radius_um"] / provenance["source_mpp"]),
            "annotation",
            f"Hot spot ({row['kind']})",
            measurements,
        )
        for row, measurements in zip(
            table.to_pylist(), geojson.extract_measurements(table), strict=True
        )
    ]
