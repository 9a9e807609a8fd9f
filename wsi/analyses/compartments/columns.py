"""The output columns of `wsi compartments`, and their pooling by patient."""

import re
from collections.abc import Sequence

from wsi.declarations import Column, Columns, Row, ratio_over, total
from wsi.study.columns import AREA, OUTLINE

TUMOR_NAMES, STROMA_NAMES = ("Tumor", "Tumour"), ("Stroma",)
_NAMED_COLORS = {"tumor": (200, 0, 0), "stroma": (150, 200, 150), "necrosis": (50, 50, 50)}
# By position among the classes that have no color of their own.
_OTHER_COLORS = (
    *((0, 114, 178), (230, 159, 0), (0, 200, 200), (160, 90, 220), (240, 228, 66), (0, 128, 64)),
    *((255, 120, 200), (140, 86, 75), (86, 180, 233), (128, 128, 0), (0, 0, 128), (255, 255, 255)),
)


def format_class_key(name: str) -> str:
    """Return the class `name` as the start of a column name; CD8+ and CD8- stay distinct."""
    words = re.sub(r"-(?!\w)", " neg ", name.casefold().replace("+", " pos "))
    return re.sub(r"[\W_]+", "_", words).strip("_")


def get_class_colors(classes: Sequence[str]) -> dict[str, tuple[int, int, int]]:
    """Return the RGB color of each of `classes`."""
    keys = {name: format_class_key(name).replace("tumour", "tumor") for name in classes}
    others = [name for name in classes if keys[name] not in _NAMED_COLORS]
    return {
        name: _NAMED_COLORS.get(key) or _OTHER_COLORS[others.index(name) % len(_OTHER_COLORS)]
        for name, key in keys.items()
    }


def build_class_columns(keys: Sequence[str]) -> Columns:
    """Return the area and fraction columns of the classes with the given `keys`."""
    columns = {}
    for key in keys:
        columns[f"{key}_mm2"] = Column("double", f"Area of the compartment {key}.", total)
        columns[f"{key}_fraction"] = Column(
            "double", "Its fraction of the tissue.", ratio_over("tissue_mm2")
        )
    return columns


_COMMON_MEASURES = {
    **AREA,
    "tumor_and_stroma_mm2": Column("double", "Area of tumour and stroma together.", total),
    "tumor_stroma_ratio": Column(
        "double",
        "Tumour over tumour and stroma, by area. 1 minus it is the stromal fraction.",
        ratio_over("tumor_and_stroma_mm2"),
        "Tumour-stroma ratio",
    ),
    "suggested_tumor_stroma_ratio": Column(
        "double", "The ratio, if the compartments need review.", label="Suggested ratio"
    ),
    "uncertain_fraction": Column(
        "double", "Tissue whose class is less than twice as probable as another."
    ),
    "unfamiliar_fraction": Column("double", "Tissue that is unlike the training slides."),
}
RESERVED_KEYS = {"", "area", "tissue", "tumor_and_stroma", "uncertain", "unfamiliar"}
MEASURES = {**build_class_columns(["tumor", "stroma"]), **_COMMON_MEASURES}
SLIDE_MEASURES = {
    "annotation_priority": Column(
        "double",
        "The fraction of the tissue that is uncertain or unfamiliar, and not annotated. "
        "Annotate the slides with the highest next.",
    )
}
COMPARTMENTS = {
    **OUTLINE,
    "class_name": Column("string", "The class, as the training annotations spell it."),
    "area_mm2": Column("double", "Area of the polygon."),
}


def pool_class_areas(rows: Sequence[Row], recipe: Row, rows_to_review: Sequence[Row]) -> Row:
    """Pool the areas and fractions of all classes. A row that lacks a class has none of it."""
    names = (name for row in rows for name in row if name.endswith("_fraction"))
    keys = sorted({name.removesuffix("_fraction") for name in names} - RESERVED_KEYS)
    columns = build_class_columns(keys)
    rows = [dict.fromkeys(columns, 0.0) | row for row in rows]
    return {name: column.pool(rows, name) for name, column in columns.items() if column.pool}
