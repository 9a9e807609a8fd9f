"""Export of a slide's results as AnnData and SpatialData."""

import json
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import shapely

from wsi.errors import UsageError, format_missing_extra_message
from wsi.io import parquet
from wsi.results.slide import SlideResults
from wsi.types import Json

FORMATS = ("anndata", "spatialdata")
_NON_MEASUREMENT_COLUMNS = ("x", "y", "id")


def check_installed(library: str) -> None:
    """Raise `UsageError` with the install command if `library` cannot be imported."""
    try:
        import_module(library)
    except ImportError as error:
        raise UsageError(
            f"{format_missing_extra_message(f'the format {library}', 'scverse')} ({error})"
        ) from None


def write_anndata(slide: SlideResults, output_directory: Path) -> None:
    """Write an .h5ad file to `output_directory` for each table that has x and y columns."""
    for name, table, provenance in _read_spatial_tables(slide):
        _build_anndata(slide, table, provenance).write_h5ad(output_directory / f"{name}.h5ad")


def write_spatialdata(slide: SlideResults, output_directory: Path) -> None:
    """Write spatialdata.zarr with shapes in full-resolution pixels and their annotation tables."""
    from spatialdata import SpatialData, sanitize_name, sanitize_table
    from spatialdata.models import TableModel

    shapes, tables = {}, {}
    for table_name, table, provenance in _read_spatial_tables(slide):
        # SpatialData rejects an empty shapes element.
        if len(table):
            name = sanitize_name(table_name)
            shapes[name] = _build_shapes(table, provenance)
            adata = _build_anndata(slide, table, provenance)
            # `sanitize_table` numbers the later of two equal names, so the keys come first.
            adata.obs = adata.obs.rename(columns={"shapes": "own_shapes"})
            codes = np.zeros(len(table), int)
            adata.obs.insert(
                1, "shapes", pd.Categorical.from_codes(codes, _to_object_index([name]))
            )
            sanitize_table(adata)
            tables[f"{name}_table"] = TableModel.parse(
                adata, region=name, region_key="shapes", instance_key="id"
            )
    SpatialData(shapes=shapes, tables=tables).write(output_directory / "spatialdata.zarr")


def _read_spatial_tables(slide: SlideResults) -> Iterator[tuple[str, pd.DataFrame, Json]]:
    """Yield (name, table, provenance) for tables with x and y. Missing ids are numbered from 1."""
    for name, url in slide.list_urls(".parquet").items():
        if {"x", "y"} <= set(parquet.read_schema(url).names):
            table = slide.table(name).dropna(subset=["x", "y"])
            ids = table.get("id")
            if ids is None or ids.dtype.kind not in "iu" or not ids.is_unique:
                table = table.rename(columns={"id": "own_id"}).assign(id=np.arange(len(table)) + 1)
            yield name, table.sort_values("id"), parquet.read_provenance(url)


def _to_object_index(values: Any) -> pd.Index:
    """Return `values` as an object index. By default, AnnData cannot write pandas strings."""
    return pd.Index(list(values), dtype=object)


def _to_categorical(column: pd.Series) -> pd.Categorical:
    codes, names = pd.factorize(column, sort=True)
    return pd.Categorical.from_codes(codes, _to_object_index(names))


def _build_anndata(slide: SlideResults, table: pd.DataFrame, provenance: Json) -> Any:
    """Build an AnnData with numeric columns in X, and text and boolean columns in obs.

    Columns that are entirely null are dropped.
    """
    from anndata import AnnData

    nonempty_table = table.dropna(axis=1, how="all") if len(table) else table
    measurement_columns = [
        name
        for name in nonempty_table.select_dtypes("number")
        if name not in _NON_MEASUREMENT_COLUMNS
    ]
    # The index is unique in the cohort, so that slides can be concatenated.
    obs = pd.DataFrame(
        index=_to_object_index(f"{slide.name}:{number}" for number in table["id"].tolist())
    )
    obs["id"] = table["id"].to_numpy()
    for name, column in nonempty_table.assign(
        slide=slide.name, **_get_patient_column(slide, nonempty_table)
    ).items():
        # A slash would start a subgroup in HDF5 and Zarr.
        name, inferred_type = str(name).replace("/", "_"), pd.api.types.infer_dtype(column)
        if inferred_type == "string":
            obs[name] = _to_categorical(column)
        elif inferred_type == "boolean":
            obs[name] = column.astype("boolean" if column.hasnans else bool).array
    return AnnData(
        nonempty_table[measurement_columns].to_numpy(np.float32),
        obs=obs,
        var=pd.DataFrame(index=_to_object_index(measurement_columns)),
        obsm={"spatial": table[["x", "y"]].to_numpy(np.float64)},
        uns={"mpp": provenance["source_mpp"], "wsi": json.dumps(provenance)},
    )


def _get_patient_column(slide: SlideResults, table: pd.DataFrame) -> Json:
    """Return the patient column to add to `table`. On a TMA, it is that of each row's core."""
    if "patient" in table:
        return {}
    rows = (row for record in slide.records for row in record.rows)
    patient_by_core = {
        row["core"]: row["patient"] for row in rows if row.get("core") and row.get("patient")
    }
    if patient_by_core and "core" in table:
        return {"patient": table["core"].map(patient_by_core)}
    return {"patient": slide.slide_record.patient} if slide.slide_record.patient else {}


def _build_shapes(table: pd.DataFrame, provenance: Json) -> Any:
    """Build a shapes element of outlines, or else of circles with a default radius of 1 px."""
    from geopandas import GeoDataFrame
    from spatialdata.models import ShapesModel

    if "geometry" in table and (shapely.get_dimensions(table["geometry"].to_numpy()) == 2).all():
        columns = {"geometry": table["geometry"].to_numpy()}
    else:
        mpp = provenance["source_mpp"]
        radius = table["radius_um"].to_numpy() / mpp if "radius_um" in table else 1.0
        columns = {"geometry": shapely.points(table[["x", "y"]].to_numpy()), "radius": radius}
    return ShapesModel.parse(GeoDataFrame(columns, index=table["id"].to_numpy()))
