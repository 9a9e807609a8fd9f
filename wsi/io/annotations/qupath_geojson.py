"""Parser of QuPath's GeoJSON dialect."""

import json
from typing import Any

import numpy as np
import shapely
from shapely.geometry import shape

from wsi.io.annotations.annotation import (
    UNCLASSIFIED,
    Annotation,
    check_points,
    check_vertex_estimate,
)
from wsi.types import Json

_TMA_CORE_TYPES = ("tmaCore", "tma_core", "TMACoreObject")
_DETECTION_TYPES = (
    "detection",
    "cell",
    "tile",
    "PathDetectionObject",
    "PathCellObject",
    "PathTileObject",
)


def parse_geojson(content: bytes, *, detections: bool) -> list[Annotation]:
    """Parse every feature that has a geometry, including nested ones.

    If `detections` is true, QuPath's detections are included, and a cell is read as its nucleus.
    """
    check_vertex_estimate(content.count(b"["))
    features = [
        (feature, is_child)
        for feature, is_child in _flatten_hierarchy(_list_features(json.loads(content)))
        if feature.get("geometry") and (detections or not _has_type(feature, _DETECTION_TYPES))
    ]
    geometries = np.array(
        [shape(feature.get("nucleusGeometry") or feature["geometry"]) for feature, _ in features],
        object,
    )
    check_points(shapely.get_coordinates(geometries))
    valid_geometries = shapely.make_valid(geometries, method="structure")
    return [
        _create_annotation(feature, geometry, is_child)
        for (feature, is_child), geometry in zip(features, valid_geometries, strict=True)
    ]


def _list_features(document: Any) -> list[Json]:
    """Return the top-level features of a GeoJSON object, a list, or a QuPath hierarchy."""
    if isinstance(document, list):
        return [feature for item in document for feature in _list_features(item)]
    if "root" in document and "type" not in document:
        return _list_features(document["root"])
    if document["type"] == "FeatureCollection":
        return _list_features(document["features"])
    return [document if document["type"] == "Feature" else {"geometry": document}]


def _flatten_hierarchy(features: list[Json]) -> list[tuple[Json, bool]]:
    """Return `features` and their descendants, each with whether it is nested in a geometry."""
    children = [child for feature in features for child in _get_children(feature)]
    if not children:
        return [(feature, False) for feature in features]
    descendants = [
        (descendant, is_child or bool(feature.get("geometry")))
        for feature in features
        for descendant, is_child in _flatten_hierarchy(_get_children(feature))
    ]
    # An export of all objects with their children lists a child both nested and at the top level.
    unique_features: dict[object, tuple[Json, bool]] = {}
    for feature, is_child in [*((feature, False) for feature in features), *descendants]:
        key = str(feature.get("id")), json.dumps(feature.get("geometry")), _get_class_name(feature)
        unique_features[key] = feature, is_child
    return list(unique_features.values())


def _get_children(feature: Json) -> list[Json]:
    properties = feature.get("properties") or {}
    children = properties.get("childObjects", properties.get("children"))
    return (
        [child for child in children if isinstance(child, dict)]
        if isinstance(children, list)
        else []
    )


def _has_type(feature: Json, object_types: tuple[str, ...]) -> bool:
    properties = feature.get("properties") or {}
    # The key that holds the object type depends on the QuPath version.
    values = properties.get("objectType"), properties.get("object_type"), feature.get("id")
    return any(value in object_types for value in values)


def _create_annotation(feature: Json, geometry: shapely.Geometry, is_child: bool) -> Annotation:
    properties = feature.get("properties") or {}
    name = properties.get("name")
    return Annotation(
        geometry,
        _get_class_name(feature),
        name and str(name),
        bool(properties.get("isMissing")),
        is_child=is_child and not _has_type(feature, _TMA_CORE_TYPES),
    )


def _get_class_name(feature: Json) -> str:
    return format_classification((feature.get("properties") or {}).get("classification"))


def format_classification(classification: Any) -> str:
    """Return the class name of QuPath's `classification`, which is a dict, a string or None."""
    if isinstance(classification, dict):
        classification = classification.get("name") or ": ".join(classification.get("names", ()))
    return str(classification or UNCLASSIFIED).strip()
