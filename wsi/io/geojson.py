"""Writer of QuPath's GeoJSON dialect."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import shapely

from wsi.types import Array, Json

type ClassColors = Mapping[str, tuple[int, int, int]]
_DEFAULT_COLOR = (240, 160, 0)
# QuPath's measurements are numbers, and its metadata are strings.
_METADATA_COLUMNS = ("region", "regions", "core")


def serialize_collection(features: list[Json]) -> bytes:
    """Serialize `features` as one FeatureCollection."""
    return b"".join(stream_collection([serialize_features(features)]))


def serialize_features(features: list[Json]) -> bytes:
    """Serialize `features` as comma-separated JSON objects, without the enclosing brackets."""
    return orjson.dumps(features, option=orjson.OPT_SERIALIZE_NUMPY)[1:-1]


def stream_collection(
    chunks: Iterable[bytes], compress: Callable[[bytes], bytes] = bytes
) -> Iterator[bytes]:
    """Yield one FeatureCollection from `chunks`, to which `compress` has already been applied."""
    yield compress(b'{"type":"FeatureCollection","features":[')
    for index, features in enumerate(filter(None, chunks)):
        if index:
            yield compress(b",\n")
        yield features
    yield compress(b"]}\n")


def create_feature(
    geometry: Json,
    object_type: str,
    label: str,
    measured_values: Json,
    colors: ClassColors | None = None,
    **extra_properties: Any,
) -> Json:
    """Return a QuPath feature of `object_type` with the class `label`."""
    classification = {"name": label, "color": (colors or {}).get(label, _DEFAULT_COLOR)}
    properties = {
        "objectType": object_type,
        "classification": classification,
        "measurements": measured_values,
    }
    return {"type": "Feature", "geometry": geometry, "properties": properties | extra_properties}


def extract_measurements(table: pa.Table) -> Iterator[Json]:
    """Yield the finite numeric values of each row of `table`, except x and y."""
    type_predicates = (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean)
    names = [
        field.name
        for field in table.schema
        if field.name not in ("x", "y") and any(is_type(field.type) for is_type in type_predicates)
    ]
    values = np.array([table[name].cast(pa.float64(), safe=False).to_numpy() for name in names])
    values = values.reshape(len(names), len(table)).T.round(4)
    for row, is_complete in zip(values.tolist(), np.isfinite(values).all(1).tolist(), strict=True):
        pairs = zip(names, row, strict=True)
        yield (
            dict(pairs)
            if is_complete
            else {name: value for name, value in pairs if np.isfinite(value)}
        )


def create_detections(
    table: pa.Table, labels: Sequence[str], colors: ClassColors | None = None
) -> list[Json]:
    """Return one detection per row of `table`, from its geometry, or else its x and y."""
    if "geometry" in table.column_names:
        shapes = shapely.from_wkb(table["geometry"].to_numpy())
    else:
        shapes = shapely.points(table["x"].to_numpy(), table["y"].to_numpy())
    features = [
        create_feature(geometry, "detection", label, measured_values, colors)
        for geometry, label, measured_values in zip(
            _convert_geometries(shapes), labels, extract_measurements(table), strict=True
        )
    ]
    for name in _METADATA_COLUMNS:
        if name in table.column_names and table[name].null_count < len(table):
            for feature, value in zip(features, table[name].to_pylist(), strict=True):
                if isinstance(value, str):
                    feature["properties"].setdefault("metadata", {})[name] = value
    return features


def _convert_geometries(shapes: Array) -> Iterator[Any]:
    """Yield a GeoJSON geometry per shape. Polygons without holes are slices of one array."""
    simple_mask = (shapely.get_type_id(shapes) == shapely.GeometryType.POLYGON) & (
        shapely.get_num_interior_rings(shapes) == 0
    )
    points = shapely.get_coordinates(shapes).round(2)
    ends = shapely.get_num_coordinates(shapes).cumsum().tolist()
    for shape, is_simple, start, end in zip(
        shapes, simple_mask.tolist(), [0, *ends], ends, strict=False
    ):
        if is_simple:
            yield {"type": "Polygon", "coordinates": [points[start:end]]}
        else:
            yield shape and shapely.geometry.mapping(shape)


def create_circle(x: float, y: float, radius: float) -> Json:
    """Return a GeoJSON polygon that approximates the circle of `radius` around (x, y)."""
    ring = shapely.get_coordinates(shapely.Point(x, y).buffer(radius)).round(2)
    return {"type": "Polygon", "coordinates": [ring]}
