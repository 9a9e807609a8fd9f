"""The area of a slide that a result covers."""

from collections.abc import Mapping

import orjson
import shapely

from wsi import storage
from wsi.io import edits, geojson
from wsi.io.annotations.annotation import IGNORE, Annotation
from wsi.io.annotations.regions import read_regions
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study import dependencies, input_copies
from wsi.study.records import Record


def format_regions_file_name(analysis: str) -> str:
    """Return the name of the file with the regions that `analysis` measured, if it had any."""
    return f"{analysis}.regions.geojson"


def serialize_regions(classes: Mapping[str, shapely.Geometry]) -> bytes:
    """Return the content of a regions file, which has one QuPath annotation per class."""
    features = [
        geojson.create_feature({}, "annotation", name, {})
        | {"geometry": orjson.Fragment(shapely.to_geojson(shape))}
        for name, shape in classes.items()
    ]
    return geojson.serialize_collection(features)


def read_regions_file(url: str) -> list[Annotation]:
    """Read a file of `serialize_regions`. Unlike a user's file, it needs no checks or repairs."""
    return [
        Annotation(
            shapely.from_geojson(orjson.dumps(feature["geometry"])),
            feature["properties"]["classification"]["name"],
        )
        for feature in orjson.loads(storage.read_file(url))["features"]
    ]


def read_derived_regions(slide: SlideResults, record: Record) -> list[Annotation] | None:
    """Return the regions of `record` if they have a source or a margin, and otherwise None."""
    file_name = format_regions_file_name(record.analysis)
    is_derived = "roi_source" in record.inputs or "margin_um" in record.recipe
    return (
        read_regions_file(slide.get_url(file_name))
        if is_derived and file_name in record.files
        else None
    )


def compute_analyzed_area(results: Results, slide: SlideResults, table: str) -> shapely.Geometry:
    """Return the area analyzed for `table`, in full-resolution pixels.

    It is the regions of `slide` minus its exclusions, or the whole image if it has neither.
    """
    record, image = slide.get_record(f"{table}.parquet"), slide.slide
    drawings = edits.to_annotations(dependencies.get_drawings(results.study, slide.name))
    if areas := read_derived_regions(slide, record):
        exclusions = [area.geometry for area in drawings if area.label == IGNORE]
        return shapely.union_all([area.geometry for area in areas]) - shapely.union_all(exclusions)
    regions = read_regions(
        input_copies.get_input_urls(slide.store, record).get("roi"),
        image,
        record.recipe["roi_class"],
        record.recipe["exclude_class"],
        drawings,
    )
    return regions.extent or shapely.box(0, 0, image.width, image.height)
