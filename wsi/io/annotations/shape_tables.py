"""Tables with a geometry and a class per row: GeoParquet files, and the tables of results."""

import json
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import shapely

from wsi import limits
from wsi.declarations import Classes
from wsi.io.annotations.annotation import UNCLASSIFIED, Annotation, check_points
from wsi.io.annotations.qupath_geojson import format_classification
from wsi.types import Array, Json

CLASS_COLUMNS = ("classification", "class", "class_name", "region", "label", "name")
"""The columns that may hold the class of a row, in order of preference."""


def infer_classes(column_names: Collection[str]) -> Classes:
    """Return the class column of a table that declares none."""
    # In a result, `region` and `regions` give the location of a row, not its class.
    ignored_name = "region" if "regions" in column_names else None
    names = [name for name in CLASS_COLUMNS if name in column_names and name != ignored_name]
    return Classes(tuple(names[:1]))


def read_class_names(rows: pa.Table, classes: Classes, default: str) -> pa.Array:
    """Return the class of each of `rows`, which is null for a row that `classes` omits."""
    names = pa.repeat(default, len(rows))
    is_omitted = pa.repeat(False, len(rows))
    for column in reversed([name for name in classes.columns if name in rows.column_names]):
        values, indices = _encode_values(rows[column].combine_chunks())
        labels = [_get_class_name(value, classes) for value in values]
        names = pc.coalesce(pa.array(labels, pa.string()).take(indices), names)
        omissions = pa.array([label is None for label in labels], pa.bool_()).take(indices)
        is_omitted = pc.coalesce(omissions, is_omitted)
    return pc.if_else(is_omitted, None, names)


def _encode_values(column: pa.Array) -> tuple[list[Any], pa.Array]:
    """Return values and, for each row, the index of its value or null."""
    if pa.types.is_nested(column.type) or pa.types.is_null(column.type):
        indices = pa.array(np.arange(len(column)), mask=np.asarray(column.is_null()))
        return column.to_pylist(), indices
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices


def _get_class_name(value: Any, classes: Classes) -> str | None:
    if classes.names and value in classes.names:
        return classes.names[value]
    return format_classification(decode_class(value))


def decode_class(value: Any) -> Json | str:
    """Return the cell `value` of a class column as QuPath's classification, or else as text."""
    # GeoPandas reads QuPath's classification as a dict or as a JSON string.
    if isinstance(value, str) and value.startswith("{"):
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, dict) else str(value)


def create_annotations(geometries: Array, names: pa.Array) -> list[Annotation]:
    """Return an annotation for each of `geometries` that has a class in `names`, made valid."""
    geometries = geometries.copy()
    is_invalid = ~shapely.is_valid(geometries)
    geometries[is_invalid] = shapely.make_valid(geometries[is_invalid], method="structure")
    return [
        Annotation(geometry, name)
        for geometry, name in zip(geometries, names.to_pylist(), strict=True)
        if geometry is not None and name is not None
    ]


def parse_geoparquet(content: bytes) -> list[Annotation]:
    """Parse a Parquet file that has a WKB column, which is `geometry` unless it is GeoParquet."""
    file = pq.ParquetFile(pa.BufferReader(content))
    schema = file.schema_arrow
    metadata = json.loads((schema.metadata or {}).get(b"geo", "{}"))
    column = metadata.get("primary_column", "geometry")
    if column not in schema.names:
        raise ValueError(f"it has no column {column!r}")
    if (encoding := metadata.get("columns", {}).get(column, {}).get("encoding", "WKB")) != "WKB":
        raise ValueError(f"its geometry encoding is {encoding}; write it as WKB")
    classes = infer_classes(schema.names)
    batches, byte_count = [], 0
    for batch in file.iter_batches(1024, columns=[column, *classes.columns], use_threads=False):
        if (byte_count := byte_count + batch.nbytes) > limits.REGION_FILE_BYTES:
            raise OSError(f"its shapes exceed the limit of {limits.REGION_FILE_BYTES // 2**20} MB")
        batches.append(batch)
    if not batches:
        return []
    rows = pa.Table.from_batches(batches)
    geometries = shapely.force_2d(shapely.from_wkb(rows[column].to_numpy()))
    check_points(shapely.get_coordinates(geometries), limits.RESULT_REGION_VERTICES)
    return create_annotations(geometries, read_class_names(rows, classes, UNCLASSIFIED))
