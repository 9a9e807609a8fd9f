"""Parsers of ASAP XML (used by CAMELYON) and of Aperio ImageScope XML."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from xml.etree.ElementTree import Element, fromstring

import numpy as np
import shapely

from wsi.io.annotations import strokes
from wsi.io.annotations.annotation import (
    IGNORE,
    UNCLASSIFIED,
    Annotation,
    check_points,
    check_vertex_estimate,
)
from wsi.types import Array

# The default names of both programs.
_DEFAULT_NAME = re.compile(r"None|(Annotation |Layer |_)?\d*")
# CAMELYON16 and CAMELYON17 annotate tumor, and non-tumor areas inside it as separate groups.
_CAMELYON_GROUPS = (
    {"_0": "Tumor", "_1": "Tumor", "_2": IGNORE},
    {"metastases": "metastases", "normal": IGNORE},
)
# Element paths that identify other programs' XML.
_UNSUPPORTED_PROGRAMS = {"Annotation/Regions/Region/Vertices/V": "HALO", "ndpviewstate": "NDP.view"}
_ASAP_SHAPES = {
    "Polygon": "polygon",
    "Spline": "polygon",
    "Rectangle": "rectangle",
    "Dot": "points",
    "PointSet": "points",
    "Measurement": "line",
}
# The pen, rectangle, ellipse, arrow, ruler and counter tools.
_IMAGESCOPE_SHAPES = {
    "0": "polygon",
    "1": "rectangle",
    "2": "ellipse",
    "3": "line",
    "4": "line",
    "5": "points",
}


class UnsupportedFormatError(ValueError):
    """The XML belongs to another program. The message is the program's name."""


def parse_xml(content: bytes, origin: tuple[int, int]) -> list[Annotation]:
    """Parse ASAP or ImageScope XML. `origin` is the slide's (y, x) on the scanner's canvas."""
    check_vertex_estimate(content.count(b"<"))
    root = fromstring(content)
    for path, program in _UNSUPPORTED_PROGRAMS.items():
        if root.find(path) is not None:
            raise UnsupportedFormatError(program)
    check_points(_parse_points([*root.iter("Coordinate"), *root.iter("Vertex")]))
    if root.tag == "ASAP_Annotations":
        return list(_parse_asap(root, origin))
    if root.tag == "Annotations":
        return _parse_imagescope(root)
    raise ValueError(f"its root element is <{root.tag}>")


def _parse_asap(root: Element, origin: tuple[int, int]) -> Iterator[Annotation]:
    """Yield the annotations under `root`. The class is the group, or else the annotation's name."""
    parents = {group.get("Name", ""): _get_group(group) for group in root.iter("Group")}
    used_groups = {_get_group(element) for element in root.iter("Annotation")} - {""}
    label_by_group = {"Exclusion": IGNORE}
    for groups in _CAMELYON_GROUPS:
        if used_groups <= groups.keys() and any(groups[group] != IGNORE for group in used_groups):
            label_by_group |= groups
    for element in root.iter("Annotation"):
        coordinates = sorted(
            element.iter("Coordinate"), key=lambda vertex: int(vertex.get("Order", "0"))
        )
        # ASAP ignores OpenSlide's bounds, so its coordinates are relative to the canvas.
        points = _parse_points(coordinates) - origin[::-1]
        geometry = _build_geometry(_get_shape_type(element, _ASAP_SHAPES, "Polygon"), points)
        labels = [
            *_list_group_ancestry(_get_group(element), parents),
            *_filter_custom_names(element.get("Name")),
        ]
        label = label_by_group.get(labels[0], labels[0]) if labels else UNCLASSIFIED
        yield Annotation(geometry, label, element.get("Name"), other_labels=tuple(labels))


def _get_group(element: Element) -> str:
    group = element.get("PartOfGroup", "").strip()
    return "" if group == "None" else group


def _list_group_ancestry(group: str, parents: dict[str, str]) -> list[str]:
    groups: list[str] = []
    while group and group not in groups:
        groups.append(group)
        group = parents.get(group, "")
    return groups


def _parse_imagescope(root: Element) -> list[Annotation]:
    """Parse all layers. If several have unclassified areas, each of those is a class."""
    layers = list(root.iter("Annotation"))
    layer_annotations = [list(_parse_imagescope_layer(layer)) for layer in layers]
    unclassified_layer_count = sum(
        any(
            layer_object.label == UNCLASSIFIED and layer_object.has_area
            for layer_object in layer_objects
        )
        for layer_objects in layer_annotations
    )
    labeled_annotations = []
    for name, layer_objects in zip(_generate_layer_names(layers), layer_annotations, strict=True):
        label = name if unclassified_layer_count > 1 else UNCLASSIFIED
        labeled_annotations += [
            replace(layer_object, label=label, other_labels=(name, UNCLASSIFIED))
            if layer_object.label == UNCLASSIFIED
            else layer_object
            for layer_object in layer_objects
        ]
    return labeled_annotations


def _generate_layer_names(layers: list[Element]) -> list[str]:
    """Return ``Layer N`` for each layer. N is its Id, or its position if Ids are not unique."""
    ids = [layer.get("Id") for layer in layers]
    has_unique_ids = all(ids) and len(set(ids)) == len(ids)
    names = [f"Layer {number}" for number in (ids if has_unique_ids else range(1, len(layers) + 1))]
    explicit_names = {layer.get("Name", "").strip() for layer in layers}
    return [f"{name} (unnamed)" if name in explicit_names else name for name in names]


def _parse_imagescope_layer(layer: Element) -> Iterator[Annotation]:
    """Yield the regions of `layer`. The class is the layer's name, or else the region's text."""
    positive_regions, holes = [], []
    for region, points in _join_layer_strokes(layer).items():
        geometry = _build_geometry(_get_shape_type(region, _IMAGESCOPE_SHAPES, "0"), points)
        if region.get("NegativeROA") == "1":
            holes.append(geometry)
        else:
            positive_regions.append((region, geometry))
    if not any(geometry.area for _, geometry in positive_regions):
        # In a layer without positive areas, negative regions apply to the other layers.
        yield from (Annotation(hole, IGNORE) for hole in holes)
    layer_name = layer.get("Name", "").strip()
    for region, geometry in positive_regions:
        # A negative region does not apply to a region that it contains entirely.
        overlapping_holes = [
            hole for hole in holes if hole.intersects(geometry) and not hole.covers(geometry)
        ]
        labels = _filter_custom_names(
            layer_name,
            region.get("Text"),
            *_get_attribute_values(region),
            *_get_attribute_values(layer),
        )
        labels += [layer_name] if layer_name else []
        yield Annotation(
            geometry.difference(shapely.union_all(overlapping_holes))
            if overlapping_holes
            else geometry,
            labels[0] if labels else UNCLASSIFIED,
            region.get("Text") or None,
            other_labels=tuple(labels),
        )


def _join_layer_strokes(layer: Element) -> dict[Element, Array]:
    """Map each region of `layer` to its vertices. Joined strokes are keyed by the first one."""
    points = {region: _parse_points(region.iter("Vertex")) for region in layer.iter("Region")}
    regions_by_label = defaultdict(list)
    for region, vertices in points.items():
        if _get_shape_type(region, _IMAGESCOPE_SHAPES, "0") == "polygon" and len(vertices) > 1:
            names = _filter_custom_names(region.get("Text"), *_get_attribute_values(region))
            regions_by_label[region.get("NegativeROA") == "1", *names].append(region)
    for regions in regions_by_label.values():
        outline_by_index = strokes.join_strokes([points[region] for region in regions])
        for index, region in enumerate(regions):
            if index in outline_by_index:
                points[region] = outline_by_index[index]
            else:
                del points[region]
    return points


def _get_attribute_values(element: Element) -> list[str | None]:
    return [attribute.get("Value") for attribute in element.findall("Attributes/Attribute")]


def _filter_custom_names(*names: str | None) -> list[str]:
    """Return the `names` that are neither empty nor a program's default."""
    return [name.strip() for name in names if name and not _DEFAULT_NAME.fullmatch(name.strip())]


def _get_shape_type(element: Element, shape_types: dict[str, str], default: str) -> str:
    if (type_attribute := element.get("Type", default)) not in shape_types:
        raise ValueError(f"a shape has the unknown type {type_attribute!r}")
    return shape_types[type_attribute]


def _parse_points(elements: Iterable[Element]) -> Array:
    """Return the (n, 2) x, y of `elements`. Both programs may write decimal commas."""
    values = [
        float(element.attrib[axis].replace(",", ".")) for element in elements for axis in "XY"
    ]
    return np.reshape(values, (-1, 2))


def _build_geometry(shape_type: str, points: Array) -> shapely.Geometry:
    if shape_type == "ellipse" and len(points) == 2:
        # The two points are opposite corners of the ellipse's bounding box.
        circle = shapely.Point(0, 0).buffer(0.5, quad_segs=64)
        return shapely.transform(circle, lambda xy: points.mean(0) + xy * np.ptp(points, axis=0))
    # Some files give the rectangle type to freehand outlines, which need not be convex.
    if shape_type == "rectangle" and len(np.unique(points, axis=0)) <= 4:
        corners = shapely.MultiPoint(points)
        return corners.envelope if len(points) == 2 else corners.convex_hull
    if shape_type == "line" and len(points) > 1:
        return shapely.LineString(points)
    if shape_type == "points" or len(points) < 3:
        return shapely.Point(points[0]) if len(points) == 1 else shapely.MultiPoint(points)
    return shapely.make_valid(shapely.Polygon(points), method="structure")
