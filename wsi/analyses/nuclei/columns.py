"""The output columns of `wsi nuclei`, and their pooling by patient."""

from collections.abc import Sequence

from wsi.declarations import Column, Columns, Row, highest, ratio_over, total
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.study.columns import AREA, CENTRE, LOCATION_COLUMNS, OUTLINE

BUNDLED_CLASSES = ("epithelial", "inflammatory", "stromal")
COLORS = {
    "Nucleus": (0, 160, 80),
    "Negative": (0, 200, 255),
    "Positive": (255, 40, 40),
    "epithelial": (255, 208, 0),
    "inflammatory": (0, 200, 255),
    "stromal": (0, 224, 112),
}

_BASE_COLUMNS = {
    **OUTLINE,
    "id": Column("int64", "From 1, in order of y and then x. It is unique within the slide."),
    **OBJECT_LOCATION_COLUMNS,
    "area_um2": Column("float", "Area of the outline."),
    "perimeter_um": Column("float", "Length of the outline."),
    "diameter_um": Column("float", "Diameter of the circle of equal area."),
    "area_overlap_ratio": Column(
        "float", "Area over that of the circle of the largest radius from the centroid."
    ),
    "radial_ratio": Column("float", "Mean over largest distance from the centroid to the outline."),
    "compactness": Column("float", "4π area / perimeter²; 1 for a circle."),
    "convexity": Column("float", "Area over that of the convex hull."),
    "major_axis_um": Column("float", "Long axis of the ellipse with the same second moments."),
    "minor_axis_um": Column("float", "Short axis of that ellipse."),
    "orientation_deg": Column(
        "float", "Angle of the long axis from +x toward +y (clockwise on screen), -90 to 90."
    ),
    "haematoxylin_mean_od": Column(
        "float", "Mean optical density of haematoxylin, unmixed from eosin or DAB."
    ),
    "haematoxylin_std_od": Column("float", "Its standard deviation."),
    "haematoxylin_min_od": Column("float", "Its minimum."),
    "haematoxylin_max_od": Column("float", "Its maximum."),
    "overlap_fraction": Column(
        "float", "Fraction of its pixels that also belong to another nucleus."
    ),
    "overlaps": Column("bool", "It shares at least one pixel with another nucleus."),
    "used_prior": Column("bool", "It was segmented with the shape prior and coupled level sets."),
    "dab_mean": Column("float", "Mean optical density of DAB, on DAB slides."),
    "dab_level": Column("int64", "0 (negative) to 3 (strong), by the dab_*_od parameters."),
    "dab_positive": Column("bool", "Its level is at least 1."),
    "cell_type": Column("string", "The most probable of the model's classes, on H&E."),
}
CHROMATIN = {
    f"chromatin_{name}": Column("float", f"With chromatin: Haralick's {meaning}.")
    for name, meaning in {
        "contrast_energy": "contrast, the mean squared step in haematoxylin between pixels",
        "contrast_inverse_moment": "inverse difference moment, or homogeneity",
        "contrast_average": "difference average",
        "contrast_variance": "difference variance",
        "contrast_entropy": "difference entropy",
        "intensity_average": "sum average",
        "intensity_variance": "sum variance",
        "intensity_entropy": "sum entropy",
        "energy": "angular second moment",
        "correlation": "correlation",
        "entropy": "entropy",
        "information_1": "first information measure of correlation",
        "information_2": "second information measure of correlation",
    }.items()
}
_NEIGHBORHOOD = {
    "nearest_neighbour_um": ("float", "distance to the nearest other centre"),
    "n_neighbours": ("int64", "other centres within neighbour_radius_um"),
    "neighbour_distance_um": ("float", "their mean distance"),
    "neighbour_alignment": ("float", "1 if their long axes are parallel to its own, -1 if across"),
    "neighbour_dab_positive_share": ("float", "the fraction of them that are DAB-positive"),
}


def build_nucleus_columns(
    classes: Sequence[str], *, chromatin: bool, neighbourhood: bool
) -> Columns:
    """Return the columns of nuclei.parquet for a model with the cell types `classes`."""
    neighbor_columns = _NEIGHBORHOOD | {
        f"neighbour_{name}_share": ("float", f"the fraction of them that are {name}")
        for name in classes
    }
    return {
        **_BASE_COLUMNS,
        **{f"p_{name}": Column("float", f"Probability that it is {name}.") for name in classes},
        **(CHROMATIN if chromatin else {}),
        **{
            name: Column(dtype, f"With neighbourhood: {description}.")  # type: ignore[arg-type]
            for name, (dtype, description) in (neighbor_columns.items() if neighbourhood else ())
        },
    }


def build_type_columns(classes: Sequence[str]) -> Columns:
    """Return the count and density columns of each of `classes`."""
    columns = {}
    for name in classes:
        columns[f"n_{name}"] = Column("int64", f"Nuclei of the type {name}.", total)
        columns[f"{name}_per_mm2"] = Column(
            "double", f"Nuclei of the type {name} per tissue area.", ratio_over("tissue_mm2")
        )
    return columns


MEASURES = {
    **AREA,
    "n_nuclei": Column("int64", "Nuclei.", total),
    "nuclei_per_mm2": Column("double", "Nuclei per tissue area.", ratio_over("tissue_mm2")),
    "model_nuclei_per_mm2": Column("double", "The model's density, if the row was reviewed."),
    **build_type_columns(BUNDLED_CLASSES),
    "n_dab_positive": Column("int64", "DAB-positive nuclei.", total, "DAB-positive nuclei"),
    "positive_share": Column(
        "double", "Their fraction of all nuclei, on DAB slides.", ratio_over("n_nuclei")
    ),
    "h_score": Column(
        "double", "100 times the mean dab_level: 0 to 300.", ratio_over("n_nuclei"), "H-score"
    ),
    "hotspot_positive_share": Column(
        "double", "The highest positive fraction in a circle of hotspot_cells nuclei.", highest
    ),
}
SLIDE_MEASURES = {
    "nuclei_stain": Column("string", "The stain that wsi nuclei used: he, dab or other.")
}
HOTSPOTS = {
    **LOCATION_COLUMNS,
    **CENTRE,
    "radius_um": Column("double", "Radius of the circle that contains hotspot_cells nuclei."),
    "positive_share": Column("double", "The fraction of them that are DAB-positive."),
}


def pool_custom_types(rows: Sequence[Row], recipe: Row, awaiting: Sequence[Row]) -> Row:
    """Pool the counts and densities of the cell types of a custom model, which are undeclared."""
    undeclared = (name for row in rows for name in row if name not in MEASURES)
    classes = [name.removesuffix("_per_mm2") for name in undeclared if name.endswith("_per_mm2")]
    return {
        name: column.pool(rows, name)
        for name, column in build_type_columns(classes).items()
        if column.pool
    }
