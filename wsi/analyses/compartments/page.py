"""The report page of a slide's compartments, and its methods text."""

import numpy as np
import shapely

from wsi.analyses.compartments import columns
from wsi.compartments.encoder import CELL_UM, MPP
from wsi.io import maps, parquet
from wsi.models import Card
from wsi.pipeline.work import Work
from wsi.report import figures, slide_figures
from wsi.report.slide import Page
from wsi.study.records import Record


def build_page(work: Work, record: Record, card: Card) -> Page:
    overview = slide_figures.build_overview_figure(work)
    layers = maps.read_maps(work.file("compartments.zarr"))
    url = work.file("compartments.parquet")
    colors = columns.get_class_colors(parquet.read_provenance(url)["classes"])
    legend = [(name, f"#{bytes(rgb).hex()}") for name, rgb in colors.items()]
    probabilities = np.stack([layers[f"p_{columns.format_class_key(name)}"] for name in colors])
    uncertainty = 1 - probabilities.max(0)
    class_map = np.where(np.isnan(uncertainty), np.nan, probabilities.argmax(0))
    axes = layers["y"], layers["x"], work.slide
    heatmaps = [
        figures.build_heatmap_figure(
            overview, "Compartments", class_map, *axes, classes=dict(enumerate(legend))
        ),
        figures.build_heatmap_figure(overview, "Probability of another class", uncertainty, *axes),
    ]
    fields = slide_figures.build_sample_fields(work, "Least certain", uncertainty, layers)
    table = parquet.read_table(url, ["geometry", "class_name"])
    for name, color in legend:
        polygons = shapely.from_wkb(table["geometry"][table["class_name"] == name].to_numpy())
        for field in fields:
            field.layers.append(
                figures.build_shape_layer(name, color, _clip_shapes(polygons, field))
            )
    methods = f"{slide_figures.describe_common_methods(record, MPP)} {_describe_methods(card)}"
    return slide_figures.build_slide_page(
        work, overview, *heatmaps, methods=methods, fields=fields, card=card
    )


def _clip_shapes(polygons: np.ndarray, field: figures.Figure) -> np.ndarray:
    """Clip `polygons` just outside `field`, and inset them so that both sides of a border show."""
    inset = field.width / 300
    bounds = np.add([field.left, field.top] * 2, [0, 0, field.width, field.height])
    frame = shapely.box(*bounds).buffer(4 * inset, join_style="mitre")
    return shapely.buffer(
        shapely.intersection(field.select_visible_shapes(polygons), frame), -inset
    )


def _describe_methods(card: Card) -> str:
    settings = card.settings
    counterstain = " DAB was removed first, so only the counterstain was seen."
    return (
        f"A convolutional network described each {CELL_UM:g} µm square of tissue"
        f"{', together with a second image encoder' if settings['has_user_encoder'] else ''}."
        f"{counterstain if settings['ignores_dab'] else ''} Logistic regression, trained on "
        f"annotated slides (n = {settings['slide_count']}), classed the squares as "
        f"{', '.join(settings['classes'])}; its scores were smoothed and outlined. Drawn "
        "corrections replaced the prediction. The tumour-stroma ratio is the area of tumour over "
        "that of tumour and stroma."
    )
