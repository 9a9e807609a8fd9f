"""Inputs of `wsi train vessels`: annotated fields, and patches of other slides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product

import numpy as np
import shapely

from wsi import storage
from wsi.errors import UsageError
from wsi.imaging import raster, stains
from wsi.imaging.boxes import Box
from wsi.imaging.polygons import extract_polygons
from wsi.io import tables
from wsi.io.annotations import annotation_files
from wsi.io.cohort import SlideInput
from wsi.pipeline.options import RegionParameters
from wsi.pipeline.scope import find_scope
from wsi.results.analyzed_area import compute_analyzed_area
from wsi.results.reader import Results, open_results
from wsi.results.slide import SlideResults
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.labels import LabeledImage, is_study, read_labeled_images
from wsi.types import Array
from wsi.vessels import staining
from wsi.vessels.evaluation import MarkedField
from wsi.vessels.parameters import VesselParameters

_COLUMNS = {"x": ("x",), "y": ("y",)}
_MAX_FIELD_UM2, _CONTEXT_UM = 4e6, 48
# All vessels within this distance of a correction are assumed to have been reviewed.
_REVIEWED_RADIUS_UM, _MAX_FIELD_SIDE_UM = 80, 1000
_PATCH_COUNT, _PATCH_PX = 120, 384
_MAX_UNSTAINED_FRACTION, _MIN_STAINED_FRACTION = 0.02, 0.005


class StainedSlide:
    """A slide with its staining estimated as in `wsi mvd`."""

    def __init__(self, entry: SlideInput, classes: Array) -> None:
        self.scope = scope = find_scope(
            replace(entry, roi=None), entry.open_slide(), RegionParameters.parse({})
        )
        self.plane, self.glass = scope.slide.plane(ANALYSIS_MPP), scope.tissue.glass
        sample = scope.sample_tissue(ANALYSIS_MPP)
        self.staining = staining.estimate_staining(
            sample, self.glass, classes, VesselParameters.parse({})
        )

    def compute_amounts(self, rgb: Array) -> Array:
        return self.staining.compute_amounts(staining.downsample_by_two(rgb))

    def sample_stained_patches(self) -> list[Array]:
        """Return the stain amounts of sampled patches that contain DAB."""
        return [
            self.compute_amounts(rgb)
            for rgb, fraction in self._sample_patches()
            if fraction > _MIN_STAINED_FRACTION
        ]

    def sample_unstained_patches(self) -> list[Array]:
        """Return the counterstain of sampled patches with almost no DAB, with nuclei at about 1."""
        red_channels = [
            rgb[..., 0]
            for rgb, fraction in self._sample_patches()
            if fraction < _MAX_UNSTAINED_FRACTION
        ]
        densities = [stains.compute_density(red, self.glass[:1]).clip(0) for red in red_channels]
        return [
            density / max(float(np.percentile(density, 93)), 0.06)
            for density in densities
            if density.mean() > 0.015
        ]

    def _sample_patches(self) -> Iterator[tuple[Array, float]]:
        """Yield the RGB of each sampled patch, and its stained fraction."""
        for box in self.scope.sample_boxes(
            self.scope.tissue.mask, _PATCH_COUNT, _PATCH_PX, ANALYSIS_MPP
        ):
            rgb = self.plane.read(box)
            yield (
                rgb,
                float((self.compute_amounts(rgb)[..., 0] > staining.encode_amount(0.4)).mean()),
            )


@dataclass(frozen=True)
class _Marks:
    """The annotations of one slide, in full-resolution pixels."""

    vessels: Array
    fields: list[shapely.Geometry]
    ignored: list[shapely.Geometry]


def read_fields(
    sources: Sequence[str], points: Sequence[str], mpp: float | None, classes: Array
) -> Iterator[tuple[MarkedField, str | None]]:
    """Yield each annotated field with its patient. With `points`, `sources` are the slides."""
    studies = [] if points else list(filter(is_study, sources))
    sources = [source for source in sources if source not in studies]
    for study in studies:
        yield from _read_corrected_fields(open_results(study), classes)
    if points and len(points) != len(sources):
        raise UsageError("points must list one file for each slide, in the same order")
    if points:
        items = [
            LabeledImage(
                SlideInput(url, default_mpp=mpp),
                file,
                None,
                tables.Row(storage.redact_urls(file), {}, {}),
            )
            for url, file in zip(
                map(storage.resolve_location, sources),
                map(storage.resolve_location, points),
                strict=True,
            )
        ]
    else:
        items = sorted(read_labeled_images(sources, mpp, _COLUMNS), key=lambda item: item.image_key)
    for _, rows in groupby(items, lambda item: item.image_key):
        first, *others = rows
        slide, marks = StainedSlide(first.entry, classes), _read_marks([first, *others])
        slide_box = shapely.box(0, 0, slide.scope.slide.width, slide.scope.slide.height)
        if len(outside := marks.vessels[~shapely.intersects(slide_box, marks.vessels)]):
            x, y = shapely.get_coordinates(outside)[0]
            raise first.row.create_error(f"the point x={x:g}, y={y:g} lies off the image")
        for outline in marks.fields or [slide_box]:
            yield _read_field(slide, outline & slide_box, marks, first.row), first.group


def _read_corrected_fields(
    results: Results, classes: Array
) -> Iterator[tuple[MarkedField, str | None]]:
    """Yield the fields around manual vessel corrections, marked with the corrected vessels."""
    corrections = results.corrections
    is_vessel_edit = corrections["correction"].str.startswith("vessel", na=False)
    if (is_vessel_edit & (corrections["state"] == "waiting")).any():
        raise UsageError("corrected vessels wait to be measured; run wsi review OUT")
    applied = corrections[is_vessel_edit & (corrections["state"] == "applied")]
    if applied.empty:
        raise UsageError(
            f"{results.store.url} has no corrected vessel; add or remove some in wsi view"
        )
    for name, edits in applied.groupby("slide"):
        slide_results, row = results[str(name)], tables.Row(str(name), {}, {})
        scan = slide_results.slide
        slide = StainedSlide(
            SlideInput(scan.url, mpp=scan.mpp, scene=slide_results.slide_record.scene), classes
        )
        radius_px = _REVIEWED_RADIUS_UM / (scan.mpp or 1)
        neighborhoods = shapely.buffer(
            shapely.points(edits[["x", "y"]]), radius_px, cap_style="square"
        )
        reviewed_area = shapely.union_all(neighborhoods) & compute_analyzed_area(
            results, slide_results, "vessels"
        )
        for field in _split_area(reviewed_area, radius_px):
            marks = _Marks(_read_vessel_points(slide_results, field), [field], [])
            yield _read_field(slide, field, marks, row), slide_results.slide_record.patient


def _split_area(area: shapely.Geometry, radius_px: float) -> Iterator[shapely.Geometry]:
    """Yield the parts of `area`, cut on a grid so that no field exceeds the size limit."""
    side = _MAX_FIELD_SIDE_UM / _REVIEWED_RADIUS_UM * radius_px
    for part in shapely.get_parts(extract_polygons(area)):
        left, top, right, bottom = part.bounds
        for x, y in product(np.arange(left, right, side), np.arange(top, bottom, side)):
            if (piece := extract_polygons(part & shapely.box(x, y, x + side, y + side))).area:
                yield piece


def _read_vessel_points(slide: SlideResults, field: shapely.Geometry) -> Array:
    """Return a point on each vessel of `slide` that intersects `field`."""
    margin_px = _MAX_FIELD_SIDE_UM / (slide.slide.mpp or 1)
    low, high = np.subtract(field.bounds[:2], margin_px), np.add(field.bounds[2:], margin_px)
    rows = (
        slide.open_spatial_table("vessels").query_box(low, high, ["geometry", "kind"]).to_pandas()
    )
    outlines = shapely.from_wkb(rows["geometry"][rows["kind"] != "removed"].to_numpy())
    parts = shapely.intersection(outlines, field)
    return shapely.point_on_surface(parts[shapely.area(parts) > 0])


def _read_marks(items: list[LabeledImage]) -> _Marks:
    vessels = [shapely.Point(point) for item in items if (point := item.get_point())]
    fields: list[shapely.Geometry] = []
    ignored: list[shapely.Geometry] = []
    files = [item.get_labels_file() for item in items if item.labels or not item.row.get_text("x")]
    for file in dict.fromkeys(files):
        for annotation in annotation_files.read_annotations(file, items[0].entry.open_slide()):
            if annotation.has_area:
                is_ignored = annotation.label.casefold().startswith("ignore")
                (ignored if is_ignored else fields).append(annotation.geometry)
            else:
                vessels.extend(shapely.get_parts(annotation.geometry))
    return _Marks(np.array(list(dict.fromkeys(vessels)), object), fields, ignored)


def _read_field(
    slide: StainedSlide, outline: shapely.Geometry, marks: _Marks, row: tables.Row
) -> MarkedField:
    scale = 2 * slide.plane.scale[0], 2 * slide.plane.scale[1]
    box = Box(0, 0, 0, 0) if outline.is_empty else raster.compute_bounding_box(outline, scale)
    if box.is_empty or np.prod(box.shape) > _MAX_FIELD_UM2:
        raise row.create_error(
            "draw a rectangle around each field in which every vessel has a point; "
            f"it must lie on the image and cover at most {_MAX_FIELD_UM2 / 1e6:g} mm²"
        )
    box, area = box.expand(_CONTEXT_UM), outline - shapely.union_all(marks.ignored)
    field_marks = marks.vessels[shapely.intersects(area, marks.vessels)]
    return MarkedField(
        slide.compute_amounts(slide.plane.read(box.scale(2))),
        shapely.transform(field_marks, lambda xy: xy / scale[::-1] - (box.left, box.top)),
        np.zeros(box.shape, np.bool_)
        if area.is_empty
        else raster.rasterize_geometry(area, box, scale),
    )
