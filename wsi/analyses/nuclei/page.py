"""The report page of a slide's nuclei, and its methods text."""

import numpy as np
import shapely

from wsi.analyses.nuclei import exports
from wsi.analyses.nuclei.columns import COLORS
from wsi.imaging.boxes import Box
from wsi.io import maps, parquet
from wsi.models import Card
from wsi.pipeline.work import Work
from wsi.report import figures, slide_figures
from wsi.report.figures import Figure
from wsi.report.slide import Page
from wsi.slides.plane import ANALYSIS_MPP
from wsi.study.records import Record
from wsi.types import Json

_NUCLEUS_MARGIN_PX = 60
_PRIOR_DESCRIPTIONS = {
    "adaptive": "with a shape prior and coupled level sets for blobs with two or more concavities",
    "always": "with a shape prior on every nucleus",
    "never": "without a shape prior",
}


def build_page(work: Work, record: Record, card: Card | None) -> Page:
    """Return the report page: density maps, sample fields with outlines, and the methods text."""
    overview = slide_figures.build_overview_figure(work)
    layers = maps.read_maps(work.file("nuclei.zarr"))
    heat_maps = [
        figures.build_heatmap_figure(
            overview, _format_title(name), values, layers["y"], layers["x"], work.slide
        )
        for name, values in sorted(layers.items(), key=lambda layer: layer[0] != "nuclei_per_mm2")
        if name.endswith("_per_mm2")
    ]
    is_dab = record.measures["nuclei_stain"] == "dab"
    fields = _build_hot_spot_fields(work, heat_maps[0]) if is_dab else []
    fields += slide_figures.build_sample_fields(
        work, "Densest nuclei", layers["nuclei_per_mm2"], layers
    )
    _add_outlines(work, fields)
    text = f"{slide_figures.describe_common_methods(record)} {describe_methods(record.recipe)}"
    if len(heat_maps) > 1 + is_dab:
        text += " The same network gave each nucleus a type."
    text += _describe_dab_methods(record.recipe) if is_dab else ""
    return slide_figures.build_slide_page(
        work, overview, *heat_maps, methods=text, fields=fields, card=card
    )


def _format_title(layer: str) -> str:
    kind = layer.removesuffix("_per_mm2").replace("dab_", "").replace("_", " ")
    return f"{kind if kind == 'nuclei' else kind + ' nuclei'} per mm²".capitalize()


def _build_hot_spot_fields(work: Work, heat_map: Figure) -> list[Figure]:
    """Draw all hot spots on `heat_map`, and return a figure of the most positive one."""
    spots = parquet.read_table(work.file("dab_hotspots.parquet"))
    radii = spots["radius_um"].to_numpy() / (work.slide.mpp or 1)
    circles = shapely.buffer(shapely.points(spots[["x", "y"]].to_numpy()), radii)
    heat_map.layers.append(figures.build_shape_layer("hot spots", "#e02020", circles))
    scale_y, scale_x = work.slide.plane(ANALYSIS_MPP).scale
    square = Box(0, 0, 0, 0).expand(slide_figures.FIELD_PX // 2)
    return [
        slide_figures.build_field_figure(
            f"Centre of the hot spot: {spot.positive_share:.0%} positive",
            work,
            square.translate(int(spot.y / scale_y), int(spot.x / scale_x)),
        )
        for spot in spots.nlargest(1, "positive_share").itertuples()
    ]


def _add_outlines(work: Work, fields: list[Figure]) -> None:
    """Add to each of `fields` one layer of outlines per nucleus label."""
    url, class_columns = work.file("nuclei.parquet"), ["cell_type", "dab_positive"]
    nuclei = slide_figures.read_rows_near(url, fields, class_columns, _NUCLEUS_MARGIN_PX)
    labels = np.array(exports.build_labels(nuclei))
    outlines = shapely.from_wkb(nuclei["geometry"].to_numpy())
    class_names = {label: label.rpartition(": ")[2] for label in sorted(set(labels.tolist()))}
    # Only the colors of a user's classes depend on the table's columns.
    has_custom_classes = not COLORS.keys() >= set(class_names.values())
    colors = exports.assign_label_colors(
        parquet.read_schema(url).names if has_custom_classes else ()
    )
    for field in fields:
        for label, class_name in class_names.items():
            shapes = field.select_visible_shapes(outlines[labels == label])
            color = bytes(colors[class_name]).hex()
            field.layers.append(figures.build_shape_layer(label.lower(), f"#{color}", shapes))


def _describe_dab_methods(parameters: Json) -> str:
    weak, moderate, strong = (parameters[f"dab_{n}_od"] for n in ("weak", "moderate", "strong"))
    return (
        " DAB was unmixed from the slide's own haematoxylin colour. A nucleus was positive at a "
        f"mean optical density of {weak:g}, and counted twice in the H-score from {moderate:g} and "
        f"three times from {strong:g}. All nuclei in the area counted, whatever their type; stain "
        "in cytoplasm or membranes was not scored. The hot spot is the circle of "
        f"{parameters['hotspot_cells']} nuclei with the most positive ones."
    )


def describe_methods(parameters: Json) -> str:
    """Return the methods sentence for segmentation with `parameters`."""
    if "segmenter" in parameters:
        return "Nuclei were segmented by a function that the user supplied."
    evidence = (
        "the output of a small U-Net"
        if parameters["evidence"] == "net"
        else "the haematoxylin channel"
    )
    return (
        f"Nuclei of at least {parameters['min_area_um2']:g} µm² were outlined with an adaptive "
        "active contour model (after Ali et al., Comput Med Imaging Graph 2015) that followed "
        f"{evidence}, from a watershed start, {_PRIOR_DESCRIPTIONS[parameters['prior']]}."
    )
