"""Read the shapes of a source, and map them to the slide that uses them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import shapely

from wsi import limits
from wsi.errors import SlideError
from wsi.imaging.polygons import extract_polygons
from wsi.io import edits, parquet
from wsi.io.annotations import regions, shape_tables
from wsi.io.annotations.annotation import Annotation
from wsi.io.annotations.annotation_files import read_annotations
from wsi.io.sources import Source
from wsi.pipeline.sources.maps import read_map_regions
from wsi.registration.transform import Transform
from wsi.results import registration
from wsi.results.analyzed_area import read_regions_file
from wsi.slides.readers import formats
from wsi.types import Array

_TILE_COLUMNS = ["x", "y", "tile_x", "tile_y"]
_WKB_BYTES_PER_VERTEX = 16


def load_transforms(source: Source) -> list[Transform]:
    """Return the transforms that map the shapes of `source` to its slide, in order."""
    transforms = []
    for url, is_inverse in source.transforms:
        with formats.convert_read_errors(url):
            transform = registration.read_transform(url)
        transforms.append(transform.inverse if is_inverse else transform)
    return transforms


def transform_areas(areas: list[Annotation], source: Source) -> list[Annotation]:
    """Return the `areas` of `source` in the full-resolution pixels of the slide that uses them."""
    geometries = np.array([area.geometry for area in areas], object)
    for transform in load_transforms(source):
        geometries = transform.transform_geometries(geometries)
    return [replace(area, geometry=shape) for area, shape in zip(areas, geometries, strict=True)]


def read_drawn_areas(
    source: Source, url: str | None, include: Sequence[str], exclude: Sequence[str]
) -> list[Annotation]:
    """Return the areas of the region file `url` and of the drawings of ``source.reference``."""
    assert source.reference is not None
    reference = source.reference.open_slide()
    drawings = edits.to_annotations(source.reference.edits)
    # The scale of the coordinates can be checked only against the slide on which they were drawn.
    if not regions.read_regions(url, reference, include, exclude, drawings).classes:
        raise SlideError(f"no region is drawn on its reference {source.reference.stem}")
    areas = read_annotations(url, reference) if url else []
    return transform_areas([area for area in (*areas, *drawings) if area.has_area], source)


def read_extent(source: Source) -> shapely.Geometry | None:
    """Return the regions to which the analysis of `source` was restricted, or None."""
    if not source.extent_url:
        return None
    with formats.convert_read_errors(source.extent_url):
        areas = transform_areas(read_regions_file(source.extent_url), source)
    return extract_polygons(regions.merge_polygons([area.geometry for area in areas]))


def read_result_areas(source: Source) -> list[Annotation]:
    """Return the polygons of the table or map of `source`."""
    assert source.url is not None
    with formats.convert_read_errors(source.url):
        areas = (
            read_map_regions(source.url, source.name)
            if source.is_map
            else _read_table(source, source.url)
        )
    return transform_areas([area for area in areas if area.has_area], source)


def _read_table(source: Source, url: str) -> list[Annotation]:
    """Return the polygons of a table, or the tile cores of a table with a class per tile."""
    names = parquet.read_schema(url).names
    classes = source.classes or shape_tables.infer_classes(names)
    class_columns = [name for name in classes.columns if name in names]
    has_polygons = "geometry" in names
    if not (has_polygons or ("tile_x" in names and class_columns)):
        raise SlideError("it has neither polygons nor a column `class` with a class for each tile")
    areas, byte_count = [], 0
    columns = [*(["geometry"] if has_polygons else _TILE_COLUMNS), *class_columns]
    for rows in parquet.stream_row_groups(url, columns):
        byte_count += rows.nbytes
        if byte_count > _WKB_BYTES_PER_VERTEX * limits.RESULT_REGION_VERTICES:
            raise SlideError(f"it exceeds the limit of {limits.RESULT_REGION_VERTICES:,} vertices")
        shapes = shapely.from_wkb(rows["geometry"]) if has_polygons else _create_tile_boxes(rows)
        class_names = shape_tables.read_class_names(rows, classes, source.name)
        areas += shape_tables.create_annotations(shapes, class_names)
    return areas


def _create_tile_boxes(rows: pa.Table) -> Array:
    x, y, left, top = (rows[name].to_numpy() for name in _TILE_COLUMNS)
    # Without rounding, adjacent tiles would be separated by rounding errors.
    boxes: Array = shapely.box(*np.round([left, top, 2 * x - left, 2 * y - top], 4))
    return boxes
