"""The report page and methods text of a graded slide."""

from typing import Any

from wsi.analyses.grade import columns
from wsi.analyses.grade.grader import Grader
from wsi.analyses.nuclei.page import describe_methods as nuclei_methods
from wsi.grading import features
from wsi.io import maps
from wsi.models import Card
from wsi.pipeline.work import Work
from wsi.report import figures, slide_figures
from wsi.report.figures import Figure
from wsi.report.slide import Page
from wsi.study.records import Record
from wsi.types import Json

GRADE_COLORS = ("#4daf6a", "#c5dc5a", "#f2d43d", "#f0a424", "#e86424", "#c8202c")
_UNGRADED_COLOR = "#9aa3ad"
_FAMILY_DESCRIPTIONS = {
    "network": "a convolutional network's features of the stain-normalised image",
    "histology": "the features of a network trained on many organs",
    "encoder": "the features of the laboratory's own encoder",
    "shape": "nuclear shape",
    "graph": "nuclear graphs",
    "texture": "stain-normalised texture",
    "gabor": "Gabor energies",
    "gland": "the shape of glands",
}
_RULE_DESCRIPTIONS = {
    "auto": "needle biopsies where the tissue had their shape, else for resections",
    "biopsy": "needle biopsies",
    "resection": "resections",
}


def build_page(work: Work, record: Record, card: Card, grader: Grader) -> Page:
    overview = slide_figures.build_overview_figure(work)
    layers = maps.read_maps(work.file("patterns.zarr"))
    patterns = figures.build_heatmap_figure(
        overview,
        "Pattern of each window",
        layers["pattern"],
        layers["y"],
        layers["x"],
        work.slide,
        columns.PATTERN_COLORS,
    )
    microarray, recipe = work.scope.tma, record.recipe
    cores = (
        [_draw_graded_cores(overview, microarray.cores, record.tables["grades"])]
        if microarray
        else []
    )
    nuclei = [nuclei_methods(recipe)] if grader.classifier.uses_nuclei else []
    cancer = 1 - layers["p_benign"]
    return Page(
        [*cores, overview, patterns],
        " ".join(
            [
                slide_figures.describe_common_methods(record),
                *nuclei,
                _describe_methods(recipe, card, grader),
            ]
        ),
        slide_figures.build_sample_fields(work, "Most like cancer", cancer, layers),
        card,
        microarray.map_cells if microarray else None,
        slide_figures.build_core_close_ups(work, microarray),
    )


def _draw_graded_cores(overview: Figure, cores: Any, grades: list[Json]) -> Figure:
    core_styles = {
        row["core"]: {
            "color": GRADE_COLORS[row["grade_group"]] if "grade_group" in row else _UNGRADED_COLOR,
            "text": f"{row['suggested_score']}?"
            if "suggested_score" in row
            else row.get("gleason_score"),
            "status": row["status"],
        }
        for row in grades
    }
    figure = figures.build_core_figure(overview, cores, core_styles)
    figure.title = "Cores, with the model's own grades"
    names = ["benign", *(f"group {group}" for group in range(1, 6)), "no grade"]
    figure.legend = list(zip(names, (*GRADE_COLORS, _UNGRADED_COLOR), strict=True))
    return figure


def _describe_methods(recipe: Json, card: Card, grader: Grader) -> str:
    families = dict.fromkeys(map(features.get_family, grader.classifier.features))
    thresholds = grader.thresholds
    rule = _RULE_DESCRIPTIONS[recipe["rule"]]
    field_um = card.settings["window_um"] * (thresholds.field_side + 1) / 2
    return (
        f"Half-overlapping windows of {card.settings['window_um']:g} µm were described by "
        f"{', '.join(_FAMILY_DESCRIPTIONS[family] for family in families)}, and classed as "
        f"benign or pattern 3, 4 or 5 by {card.method}. Probabilities were averaged over "
        "neighbouring windows. A specimen was benign if the probability of cancer was below "
        f"{thresholds.benign_below:.2f} in every field of {field_um:g} µm and at most "
        f"{thresholds.cancer_above:.2f} in every window. It was cancer if that was exceeded "
        f"on {100 * recipe['min_tumour_share']:g}% of the tissue or in one focus of "
        f"{recipe['min_tumour_mm2']} mm². "
        f"Scores followed ISUP's rules for {rule}. Specimens between these limits, and those "
        "whose score depended on near ties between patterns, were not graded but marked for review."
    )
