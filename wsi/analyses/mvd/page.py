"""The report page of a slide's vessels, and its methods text."""

import pandas as pd
import shapely

from wsi.analyses.mvd.columns import KIND_COLORS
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

_VESSEL_MARGIN_PX = 500
_MAP_TITLES = {
    "mvd_per_mm2": "Microvessels per mm²",
    "area_fraction": "Stained share of the tissue",
    "p_angiogenesis": "Probability of angiogenesis",
}


def build_page(work: Work, record: Record, card: Card) -> Page:
    overview = slide_figures.build_overview_figure(work)
    layers = maps.read_maps(work.file("mvd.zarr"))
    heatmaps = [
        figures.build_heatmap_figure(
            overview, title, layers[name], layers["y"], layers["x"], work.slide
        )
        for name, title in _MAP_TITLES.items()
        if name in layers
    ]
    spots = parquet.read_table(work.file("hotspots.parquet"))
    spots = spots[spots["kind"] == "weidner"].nlargest(3, "mvd_per_mm2")
    radii = spots["radius_um"].to_numpy() / (work.slide.mpp or 1)
    circles = shapely.buffer(shapely.points(spots[["x", "y"]].to_numpy()), radii)
    heatmaps[0].layers.append(figures.build_shape_layer("hot spots", "#e02020", circles))
    double = record.measures["stain"] == "double"
    common_methods = slide_figures.describe_common_methods(record)
    text = f"{common_methods} {_describe_methods(record.recipe, double)}"
    fields = _create_field_figures(work, spots, layers)
    return slide_figures.build_slide_page(
        work, overview, *heatmaps, methods=text, fields=fields, card=card if double else None
    )


def _create_field_figures(work: Work, spots: pd.DataFrame, layers: Json) -> list[Figure]:
    scale_y, scale_x = work.slide.plane(ANALYSIS_MPP).scale
    square = Box(0, 0, 0, 0).expand(slide_figures.FIELD_PX * 3 // 4)
    fields = [
        slide_figures.build_field_figure(
            f"Centre of a hot spot: {density:.0f} per mm²",
            work,
            square.translate(int(y / scale_y), int(x / scale_x)),
        )
        for x, y, density in spots[["x", "y", "mvd_per_mm2"]].to_numpy()
    ] + slide_figures.build_sample_fields(work, "Densest stain", layers["area_fraction"], layers)
    vessels = slide_figures.read_objects_near(
        work.file("vessels.parquet"), fields, ["kind"], _VESSEL_MARGIN_PX
    )
    for field in fields:
        for kind, rgb in KIND_COLORS.items():
            shapes = field.select_visible_shapes(
                vessels["geometry"][vessels["kind"] == kind].to_numpy()
            )
            field.layers.append(figures.build_shape_layer(kind, f"#{bytes(rgb).hex()}", shapes))
    return fields


def _describe_methods(recipe: Json, double: bool) -> str:
    artifact_clause = ", and folded or blurred tissue was left out of both count and area"
    glomeruli = " and glomeruli" if recipe["exclude_glomeruli"] else ""
    maturity = (
        " A vessel was mature if red stain adjoined at least "
        f"{100 * recipe['mature_contact']:g}% of its outline. A support vector machine gave each "
        "150 µm subimage a probability of angiogenesis; MVD does not depend on it."
    )
    return (
        f"Pixels of this {'double' if double else 'single'} stain were classed as white, blue, "
        "brown or red by a decision tree (after Mete et al., BMC Bioinformatics 2009). A small "
        "neural network outlined the vessels from the amounts of DAB and counterstain, after any "
        "mild defocus had been removed by deconvolution. A vessel "
        f"was a stained profile of at least {recipe['min_vessel_um2']:g} µm², with or without a "
        "lumen; touching profiles with lumina of their own were counted separately. Vessels with "
        f"a lumen wider than {recipe['max_calibre_um']:g} µm{glomeruli} were not "
        f"counted{artifact_clause if recipe['exclude_artefacts'] else ''}. MVD is "
        f"microvessels per mm² of tissue. Hot-spot MVD is the mean of up to {recipe['hotspots']} "
        "non-overlapping fields that together held the most vessels, each with "
        f"{recipe['hotspot_mm2']} mm² of tissue; it rises "
        "with the area searched, so compare it only between sections of like size. Weidner's "
        "figure is the single densest such field, with connected stain counted once. The "
        "Chalkley-style count is the most hits of 25 points in a "
        f"{recipe['chalkley_mm2']} mm² circle over rotations, averaged over the densest such "
        f"fields.{maturity if double else ''}"
    )
