"""Declaration of the cores table, which every analysis of a TMA writes."""

from typing import Any

from wsi.declarations import Column, Table
from wsi.study.columns import CENTRE, LOCATION_COLUMNS, PATIENT_COLUMNS

COLUMNS = {
    "core": LOCATION_COLUMNS["core"],
    "row": Column("int64", "Grid row, from 1 at the top of the scan."),
    "col": Column("int64", "Grid column, from 1 at the left of the scan."),
    **CENTRE,
    "diameter_px": Column("double", "Core diameter in full-resolution pixels."),
    "missing": Column("bool", "Whether this grid position has no tissue."),
    "detached": Column("bool", "Whether the core is outside the grid, as orientation cores are."),
    **PATIENT_COLUMNS,
    "control": Column("bool", "Whether the map lists the core as a control or marker."),
    "needs_review": Column(
        "string", "Why the core's name is uncertain. Its results are not pooled."
    ),
}
TABLE = Table(COLUMNS, f"{__name__}:to_geojson")


def to_geojson(table: Any, provenance: Any) -> list[dict[str, Any]]:
    """Return a QuPath annotation for each present core. --cores reads them after editing."""
    from wsi.io import geojson

    return [
        geojson.create_feature(
            geojson.create_circle(row["x"], row["y"], row["diameter_px"] / 2),
            "annotation",
            "Detached" if row["detached"] else "Core",
            {"row": row["row"], "col": row["col"]},
            name=row["core"],
            metadata={"patient": row["patient"]} if row.get("patient") else {},
        )
        for row in table.to_pylist()
        if not row["missing"]
    ]
