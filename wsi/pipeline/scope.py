"""The analyzed extent of a slide: its tissue, partitioned by region class and TMA core."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi import limits
from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.imaging.polygon_index import PolygonIndex
from wsi.imaging.polygons import extract_polygons
from wsi.io.annotations.regions import Regions
from wsi.io.cohort import SlideInput
from wsi.pipeline import margins, microarray
from wsi.pipeline.entry_regions import read_entry_regions
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.pipeline.options import RegionParameters, TmaParameters
from wsi.pipeline.quality import TissueSample, is_too_coarse
from wsi.slides import sampling
from wsi.slides.slide import Slide
from wsi.slides.tiles import Tile
from wsi.slides.tissue.detection import Tissue, find_tissue
from wsi.slides.tissue.mask import Mask
from wsi.types import Array, Json

_SUPERSAMPLING = 8
_SMOOTH_WARNING_FRACTION = 0.05


@dataclass(frozen=True, eq=False)
class Region:
    """An area in full-resolution pixels. A `geometry` of None represents the entire slide."""

    geometry: shapely.Geometry | None
    identity: Json = field(default_factory=dict)
    """The values of `region`, `core`, `patient` and `needs_review` that apply to it."""
    status: str = "done"

    @cached_property
    def polygon_index(self) -> PolygonIndex:
        return PolygonIndex(self.geometry)

    def get_review_fields(self, analysis_reason: str | None) -> Json:
        """Return the `needs_review` field with `analysis_reason` appended, or {} for no reason."""
        reasons = [
            reason for reason in (self.identity.get("needs_review"), analysis_reason) if reason
        ]
        return {"needs_review": "; ".join(reasons)} if reasons else {}

    def holds(self, x: Array, y: Array) -> Array:
        """Return whether each full-resolution point (`x`, `y`) is in the region."""
        if self.geometry is None:
            return np.ones(len(x), np.bool_)
        return self.polygon_index.contains_points(x, y)


@dataclass(frozen=True)
class Scope:
    """A slide with its tissue mask and the regions to measure."""

    slide: Slide
    tissue: Tissue
    extent: Region
    regions: list[Region]
    """One region per class, core or pair of both. Empty without classes and cores."""
    is_pooled: bool
    """Whether the regions' measurements may be pooled into the slide's row."""
    tma: microarray.Microarray | None
    warnings: list[str]
    classes: dict[str, shapely.Geometry] = field(default_factory=dict)
    """The area of each class, before it is divided among cores."""
    tumor_class: str | None = None
    """With a margin, the class that it surrounds, whose measurements are those of the slide."""

    def list_outlines(self, tolerance_px: float) -> list[tuple[str, str, shapely.Geometry]]:
        """Return the name, color and simplified shape of each layer of a figure of the regions."""
        margin = self.classes.get(margins.format_margin_name(self.tumor_class or ""))
        layers = [
            ("regions", "#e08000", self.classes.get(self.tumor_class or "", self.extent.geometry)),
            ("margin", "#1860d0", margin),
        ]
        return [
            (
                name,
                color,
                extract_polygons(shape.simplify(tolerance_px / 2, preserve_topology=False)),
            )
            for name, color, shape in layers
            if shape
        ]

    def to_um(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Convert `x` and `y` from full-resolution pixels to µm."""
        size_y, size_x = self.slide.require_pixel_size()
        return x * size_x, y * size_y

    def get_cell_size_px(self, cell_um: float) -> tuple[float, float]:
        """Return the (height, width) of a cell of `cell_um` in full-resolution pixels."""
        size_y, size_x = self.slide.require_pixel_size()
        return cell_um / size_y, cell_um / size_x

    def compute_mask(self, around_region_um: float = 0) -> Mask:
        """Return the tissue mask within the regions.

        If `around_region_um` is nonzero, the regions are dilated by it, and the tissue includes
        its margin.
        """
        mask = self.tissue.dilated_mask if around_region_um else self.tissue.mask
        if self.extent.geometry is None:
            return mask
        is_inside = np.zeros_like(mask.cells)
        box, fraction = self.compute_coverage(self.extent, mask.cell_um, is_inside.shape)
        is_inside[box.slices] = fraction > (0 if around_region_um else 0.5)
        region = Mask(is_inside, mask.cell_um)
        return Mask(
            mask.cells & (region.dilate(around_region_um) if around_region_um else region).cells,
            mask.cell_um,
        )

    def compute_coverage(
        self, region: Region, cell_um: float, shape: tuple[int, ...]
    ) -> tuple[Box, Array]:
        """Return the box of grid cells around `region`, and the covered fraction of each cell."""
        if region.geometry is None:
            return Box.from_shape(shape), np.ones(shape, np.float32)
        height, width = self.get_cell_size_px(cell_um)
        box = raster.compute_bounding_box(region.geometry, (height, width)) & Box.from_shape(shape)
        fraction = np.zeros(box.shape, np.float32)
        supersampling = _SUPERSAMPLING if fraction.size < 1e6 else 2
        for block in box.iterate_blocks(512):
            is_inside = region.polygon_index.rasterize(
                block.scale(supersampling),
                (height / supersampling, width / supersampling),
            )
            fraction[block.get_relative_slices(box)] = (
                cv2.resize(
                    is_inside * np.uint8(255), block.shape[::-1], interpolation=cv2.INTER_AREA
                )
                / 255
            )
        return box, fraction

    def area_mm2(self, region: Region) -> float:
        """Return the tissue area within `region`, in mm²."""
        if region.geometry is None:
            return self.tissue.area_mm2
        mask = self.tissue.mask
        box, fraction = self.compute_coverage(region, mask.cell_um, mask.cells.shape)
        return (
            float((self.tissue.compute_cell_areas_um2(box) * fraction).sum(dtype=np.float64)) / 1e6
        )

    @cached_property
    def sample(self) -> TissueSample:
        """The pixels from which slide-wide statistics are computed."""
        return TissueSample(self.slide, self.tissue)

    def sample_tissue(self, mpp: float) -> Array:
        """Return a deterministic tissue sample at `mpp` as one RGB image, for slide statistics."""
        return sampling.sample_tissue_image(self.slide, self.tissue.mask, mpp)

    def sample_boxes(self, mask: Mask, count: int, side: int, mpp: float) -> list[Box]:
        """Return `count` boxes of `side` pixels at `mpp`, stratified over `mask`, on the slide."""
        return sampling.sample_boxes(mask, self.slide.plane(mpp), mpp, count, side)

    def owned_rows(self, objects: pd.DataFrame, tile: Tile) -> pa.Table:
        """Return the rows of `objects` that are in the core of `tile` and in the regions.

        `x`, `y` and `geometry` are converted from tile pixels to full-resolution pixels.
        """
        points = objects[["x", "y"]].to_numpy(np.float64)
        x, y = tile.to_slide_coordinates(points).T
        core_objects = pd.DataFrame(objects).assign(x=x, y=y)[
            tile.contains_in_core(*points.T) & self.extent.holds(x, y)
        ]
        if "geometry" in core_objects:
            slide_geometries = shapely.transform(
                core_objects["geometry"].to_numpy(), tile.to_slide_coordinates
            )
            core_objects["geometry"] = shapely.to_wkb(slide_geometries)
        return pa.Table.from_pandas(core_objects, preserve_index=False)

    def find_members(self, x: Array, y: Array) -> dict[int, Array]:
        """Return the indices of the full-resolution points in each region that has any.

        The keys index `regions`. A missing core has no members.
        """
        if not (len(x) and self.regions):
            return {}
        left, top, right, bottom = shapely.bounds([region.geometry for region in self.regions]).T
        is_distant = (left > x.max()) | (right < x.min()) | (top > y.max()) | (bottom < y.min())
        return {
            index: members
            for index in np.flatnonzero(~is_distant).tolist()
            if self.regions[index].status != "missing"
            and len(members := np.flatnonzero(self.regions[index].holds(x, y)))
        }

    def locate_points(self, x: Array, y: Array) -> dict[str, pa.Array]:
        """Return the `region`, `regions` and `core` columns of the full-resolution points.

        `region` is the first class that contains a point, and `regions` lists all of them. The
        values are null for a point in no region.
        """
        return self.build_location_columns(len(x), self.find_members(x, y))

    def build_location_columns(
        self, point_count: int, members_by_region: dict[int, Array]
    ) -> dict[str, pa.Array]:
        """Return the columns of `locate_points` from the result of `find_members`."""
        # Points that are in the same regions share a combination, so strings are built once each.
        combinations: list[tuple[Region, ...]] = [()]
        combination_indices = np.zeros(point_count, np.intp)
        for region_index, members in members_by_region.items():
            extended, inverse = np.unique(combination_indices[members], return_inverse=True)
            combination_indices[members] = len(combinations) + inverse
            region = self.regions[region_index]
            combinations += [(*combinations[index], region) for index in extended]
        locations = [_describe_location(regions) for regions in combinations]
        return {
            column: pa.array([row.get(column) for row in locations], pa.string()).take(
                combination_indices
            )
            for column in OBJECT_LOCATION_COLUMNS
        }

    def build_region_rows(self, measures: list[Json]) -> list[Json]:
        """Return a table row for each region, from its identity and its entry in `measures`."""
        rows = []
        for region, row in zip(self.regions, measures, strict=True):
            status = (
                "no_tissue" if region.status == "done" and not row["tissue_mm2"] else region.status
            )
            review_fields = region.get_review_fields(row.get("needs_review"))
            rows.append(region.identity | {"status": status} | row | review_fields)
        return rows

    def build_slide_row(self, measures: Json) -> Json:
        """Return the slide's row. It includes `measures` only if the regions may be pooled."""
        pixel_size_fields = {"mpp": self.slide.mpp, "mpp_source": self.slide.mpp_source}
        return (
            pixel_size_fields
            | (self.tma.measures if self.tma else {})
            | (measures if self.is_pooled else {})
        )


def _describe_location(regions: tuple[Region, ...]) -> Json:
    """Return the location columns of a point that is in each of `regions`."""
    if not regions:
        return {}
    classes = dict.fromkeys(filter(None, (region.identity.get("region") for region in regions)))
    joined_classes = "|".join(name.replace("|", "%7C") for name in classes)
    return regions[0].identity | {"regions": joined_classes or None}


def check_scope(entry: SlideInput, slide: Slide, parameters: RegionParameters) -> Regions:
    """Validate the pixel size and the input files without reading pixels. Return the regions."""
    if is_too_coarse(slide):
        raise slide.make_error(
            f"at {slide.mpp:.3g} µm per pixel the scan is too coarse; the analyses need "
            f"{limits.COARSEST_ANALYSIS_MPP} µm or finer (10x and up)"
        )
    if isinstance(parameters, TmaParameters):
        microarray.read_tma_inputs(entry, slide, parameters)
    return read_entry_regions(entry, slide, parameters)


def find_scope(entry: SlideInput, slide: Slide, parameters: RegionParameters) -> Scope:
    """Detect the tissue and the TMA cores of `slide`, and return its scope."""
    regions = check_scope(entry, slide, parameters)
    tissue = find_tissue(slide, parameters)
    if tissue.rejection_reason:
        raise slide.make_error(tissue.rejection_reason)
    tma = (
        microarray.find_microarray(entry, slide, parameters, tissue)
        if isinstance(parameters, TmaParameters)
        else None
    )
    return build_scope(slide, tissue, regions, parameters, tma)


def build_scope(
    slide: Slide,
    tissue: Tissue,
    regions: Regions,
    parameters: RegionParameters,
    tma: microarray.Microarray | None,
) -> Scope:
    """Intersect `regions` with the cores of `tma`. Raise if the result has no tissue."""
    if regions.absent_class:
        return _build_empty_scope(slide, tissue, regions)
    classes, extent, tumor_class = regions.classes, Region(regions.extent), None
    warnings = [*slide.warnings, *regions.warnings, *(tma.warnings if tma else ())]
    scope = Scope(slide, tissue, extent, [], False, tma, warnings)
    if regions.remaining_area is not None and not (
        regions.remaining_area.area and scope.area_mm2(extent)
    ):
        raise slide.make_error("the exclusions cover all its tissue; reject the slide instead")
    if classes and not scope.area_mm2(extent):
        raise slide.make_error(
            "its regions contain no tissue; check that they belong to this slide"
        )
    if parameters.margin_um:
        zones = margins.divide_tumor(regions, extent.geometry, slide, tissue.mask, parameters)
        classes, extent, tumor_class = zones.classes, Region(zones.extent), zones.tumor_class
        warnings += zones.warnings
    measured_regions = [Region(shape, {"region": name}) for name, shape in classes.items()]
    if tma:
        measured_regions = [
            Region(shape, core | region.identity, status)
            for circle, core, status in tma.generate_outlines()
            for region in measured_regions
            or [Region(circle if regions.remaining_area is None else regions.remaining_area)]
            if (shape := extract_polygons(circle.intersection(region.geometry))).area
        ]
    is_pooled = not tumor_class and (len(classes) < 2 or bool(parameters.roi_class))
    if not (is_pooled or tumor_class):
        warnings.append("its regions are of several classes, which are not pooled: see regions.csv")
    if tissue.excluded_mm2 and tissue.excluded_mm2 > _SMOOTH_WARNING_FRACTION * tissue.area_mm2:
        warnings.append(
            f"{tissue.excluded_mm2:.2f} mm² was excluded "
            "as ink, a smudge or tissue far out of focus"
        )
    if not tissue.mask.cells.any():
        warnings.append("no tissue was found: the slide looks blank")
    return Scope(
        slide, tissue, extent, measured_regions, is_pooled, tma, warnings, classes, tumor_class
    )


def _build_empty_scope(slide: Slide, tissue: Tissue, regions: Regions) -> Scope:
    """Return the scope of a slide without the requested class, which is that of a blank slide."""
    no_tissue = replace(tissue, mask=Mask(np.zeros_like(tissue.mask.cells), tissue.mask.cell_um))
    region = Region(shapely.box(0, 0, slide.width, slide.height), {"region": regions.absent_class})
    warnings = [*slide.warnings, *regions.warnings]
    return Scope(slide, no_tissue, Region(None), [region], True, None, warnings)
