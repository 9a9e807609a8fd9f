"""The tumor center and the invasive margin of a slide's regions, as polygons."""

from typing import NamedTuple

import shapely

from wsi.imaging import margins, raster
from wsi.imaging.boxes import Box
from wsi.imaging.pixel_outlines import trace_mask
from wsi.imaging.polygons import extract_polygons
from wsi.io.annotations import class_names
from wsi.io.annotations.regions import Regions, join_class_names
from wsi.pipeline.options import RegionParameters
from wsi.slides.slide import Slide
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

_DEFAULT_MIN_WIDTH_UM = 100
# It removes the steps of a traced outline.
_SIMPLIFICATION_TOLERANCE_CELLS = 0.75


class TumorZones(NamedTuple):
    """The regions of a slide with their center and margin."""

    classes: dict[str, shapely.Geometry]
    """The center and the margin are first, so that they are the `region` of an object."""
    tumor_class: str
    """The key of the union of the original classes."""
    extent: shapely.Geometry
    warnings: list[str]


def format_margin_name(tumor_class: str) -> str:
    return f"{tumor_class} margin"


def divide_tumor(
    regions: Regions,
    tumor: shapely.Geometry,
    slide: Slide,
    tissue: Mask,
    parameters: RegionParameters,
) -> TumorZones:
    """Add the center and the margin of `tumor`, the union of the classes of `regions`."""
    # The name must not depend on which of several classes the slide has.
    is_union = len(set(map(class_names.normalize_name, parameters.roi_class))) > 1
    name = join_class_names(parameters.roi_class) if is_union else next(iter(regions.classes))
    center, margin = _compute_zones(tumor, regions.exclusion, slide, tissue, parameters)
    zones = {f"{name} centre": center, format_margin_name(name): margin}
    warnings = []
    if not margin:
        warnings.append(
            f"{name} has no margin: it borders on no other tissue, or is only small islands"
        )
    if not center:
        warnings.append(f"{name} has no centre: it is all within its margin, or only small islands")
    classes = (
        {key: shape for key, shape in zones.items() if shape} | regions.classes | {name: tumor}
    )
    return TumorZones(classes, name, extract_polygons(tumor | margin), warnings)


def _compute_zones(
    tumor: shapely.Geometry,
    exclusion: shapely.Geometry | None,
    slide: Slide,
    tissue: Mask,
    parameters: RegionParameters,
) -> tuple[shapely.Geometry, shapely.Geometry]:
    """Return the center of `tumor`, and the band along its border with other `tissue`."""
    assert parameters.margin_um is not None
    size_y, size_x = slide.require_pixel_size()
    box = Box.from_shape(tissue.cells.shape)
    cell_px = tissue.cell_um / size_y, tissue.cell_um / size_x
    tumor_cells = raster.rasterize_geometry(tumor, box, cell_px)
    other_cells = tissue.cells & ~tumor_cells
    if exclusion:
        other_cells &= ~raster.rasterize_geometry(extract_polygons(exclusion), box, cell_px)
    if (min_width_um := parameters.margin_min_width_um) is None:
        min_width_um = min(parameters.margin_um / 2, _DEFAULT_MIN_WIDTH_UM)
    min_width = min_width_um / tissue.cell_um
    host = margins.find_host_tissue(tumor_cells, other_cells, min_width)
    bed = margins.find_tumor_bed(tumor_cells, other_cells & ~host, min_width)
    radius = parameters.margin_um / tissue.cell_um
    margin = _trace_smooth_outline(
        margins.compute_margin_mask(tumor_cells & bed, host, tissue.cells, radius), cell_px
    )
    margin &= shapely.box(0, 0, slide.width, slide.height)
    margin = extract_polygons(margin - exclusion if exclusion else margin)
    parts = shapely.get_parts(extract_polygons(tumor - margin))
    x, y = shapely.get_coordinates(shapely.point_on_surface(parts)).T
    is_in_bed = Mask(bed, tissue.cell_um).dilate(0).sample_points(x * size_x, y * size_y)
    return shapely.MultiPolygon(list(parts[is_in_bed])), margin


def _trace_smooth_outline(cells: Array, cell_px: tuple[float, float]) -> shapely.Geometry:
    """Return the outline of `cells`, whose (height, width) in pixels is `cell_px`."""
    polygon = trace_mask(cells, cell_px).simplify(_SIMPLIFICATION_TOLERANCE_CELLS * min(cell_px))
    return shapely.make_valid(polygon, method="structure")
