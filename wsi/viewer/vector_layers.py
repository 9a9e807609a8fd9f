"""GET handlers for vector layers with few shapes, as QuPath-compatible GeoJSON features."""

from contextlib import suppress
from functools import lru_cache

import shapely

from wsi.declarations import REGION_EDIT_KINDS
from wsi.errors import SlideError, UsageError
from wsi.io import edits, geojson, parquet
from wsi.io.annotations.annotation import IGNORE, Annotation
from wsi.io.annotations.annotation_files import read_annotations
from wsi.report import figures, html
from wsi.results.analyzed_area import read_derived_regions
from wsi.results.exports.formats import get_feature_builder
from wsi.slides.slide import Slide
from wsi.slides.tissue.parameters import TissueParameters
from wsi.study import input_copies
from wsi.types import Json
from wsi.viewer import object_tables
from wsi.viewer.workspace import Workspace

_EXCLUSION_CLASS, _TOLERANCE_PX = "Excluded", 1
# The name, label prefix and color of each stored `kind`. The kind "weidner" gives the hot-spot MVD,
# and "unsplit" gives the Weidner MVD.
_HOTSPOT_CLASSES = {
    "weidner": ("Hot spot", "", (224, 32, 32)),
    "unsplit": ("Weidner field", "W", (122, 63, 208)),
    "chalkley": ("Chalkley field", "C", (0, 130, 150)),
}


def get_tissue_features(workspace: Workspace, slide: str) -> list[Json]:
    """Return the tissue outline, recomputed with the parameters of the slide's first analysis."""
    recipe = next((record.recipe for record in workspace.get_slide_results(slide).records), {})
    parameters = TissueParameters.from_recipe(recipe)
    return _compute_tissue_outline(workspace.open_reader(slide), parameters)


@lru_cache(maxsize=8)
def _compute_tissue_outline(reader: Slide, parameters: TissueParameters) -> list[Json]:
    from wsi.slides.tissue.detection import find_tissue

    mask, (size_y, size_x) = find_tissue(reader, parameters).mask, reader.require_pixel_size()
    rings = figures.trace_mask_rings(mask.cells, (mask.cell_um / size_y, mask.cell_um / size_x))
    lines = {"type": "MultiLineString", "coordinates": [[*ring, ring[0]] for ring in rings]}
    return [geojson.create_feature(lines, "annotation", "Tissue", {}, {"Tissue": (48, 52, 60)})]


def get_region_features(workspace: Workspace, slide: str) -> list[Json]:
    """Return the regions of `slide` from region files, other results and drawings."""
    slide_results = workspace.get_slide_results(slide)
    urls: set[str | None] = set()
    derived_areas: dict[tuple[str, float], Annotation] = {}
    for record in slide_results.records:
        if (areas := read_derived_regions(slide_results, record)) is not None:
            derived_areas |= {(area.label, area.geometry.area): area for area in areas}
        # With a source, the file may be in the coordinates of the reference slide.
        elif "roi_source" not in record.inputs:
            urls.add(input_copies.get_input_urls(slide_results.store, record).get("roi"))
    drawings = edits.to_annotations(
        workspace.results.study.correction_log.get_active_edits(
            slide_results.slide_record, REGION_EDIT_KINDS
        )
    )
    reader = None
    # The regions of an unreachable slide are still shown.
    with suppress(SlideError):
        reader = workspace.open_reader(slide)
    areas = [
        area
        for url in sorted(filter(None, urls))
        for area in read_annotations(url, reader)
        if area.has_area
    ]
    return [
        geojson.create_feature(
            shapely.geometry.mapping(area.geometry.simplify(_TOLERANCE_PX)),
            "annotation",
            _EXCLUSION_CLASS if area.label == IGNORE else area.label,
            {},
            {_EXCLUSION_CLASS: (90, 90, 90)},
        )
        for area in [*areas, *derived_areas.values(), *drawings]
    ]


def get_table_features(workspace: Workspace, slide: str, table: str) -> list[Json]:
    """Return the features of the GeoJSON export of `table`, with their values as labeled text."""
    slide_results = workspace.get_slide_results(slide)
    url = slide_results.get_url(f"{table}.parquet")
    if (to_features := get_feature_builder(table, slide_results.read_schema(table).names)) is None:
        raise UsageError(f"the table {table} has no GeoJSON representation")
    provenance, features = parquet.read_provenance(url), []
    for rows in slide_results.stream_table(table):
        group_features = to_features(rows, provenance)
        if table == "hotspots":
            for feature, row in zip(group_features, rows.to_pylist(), strict=True):
                feature["properties"] |= _describe_hotspot(row)
        features += group_features
    for properties in (feature["properties"] for feature in features):
        values = properties.pop("metadata", {}) | properties.pop("measurements")
        properties["values"] = object_tables.describe_values(table, values)
    return features


def _describe_hotspot(row: Json) -> Json:
    """Return the feature properties that name the hot spot `row` after the measure it gives."""
    class_name, prefix, color = _HOTSPOT_CLASSES[row["kind"]]
    number = "" if row["kind"] == "unsplit" else str(row["rank"])
    location = ", ".join(filter(None, (row.get("core"), row.get("region"))))
    value = (
        f"{row['chalkley']} points"
        if row["kind"] == "chalkley"
        else f"{html.format_value(row['mvd_per_mm2'])}/mm²"
    )
    name = f"{class_name} {number}".strip() + (f" ({location})" if location else "")
    return {
        "name": name,
        "classification": {"name": class_name, "color": color},
        "landmark": {"label": prefix + number, "value": value},
    }
