"""The options, parameters and outputs of `wsi distances`.

Each pair of results is a variant of the analysis, with its own name, tables and columns, so that a
study can hold several.
"""

from dataclasses import replace
from typing import Annotated

from pydantic import ConfigDict, Field

from wsi.declarations import Analysis, Column, Columns, Table
from wsi.parameters import Parameters, TypeHint
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.pipeline.options import Names, RunOptions
from wsi.study.columns import CENTRE, LOCATION_COLUMNS

NAME_PREFIX = "distances_"
COUNT_SUFFIX, MEDIAN_SUFFIX, INSIDE_SUFFIX = "_count", "_median_distance_um", "_fraction_inside"

DISTANCES = {
    "id": Column("int64", "The object's id, or else its row number from 1."),
    **CENTRE,
    "class_name": Column("string", "The object's class, or else the name of its table."),
    **OBJECT_LOCATION_COLUMNS,
    "distance_um": Column(
        "double", "From the centre to the nearest outline; negative inside it. Empty if unknown."
    ),
    "nearest_id": Column("int64", "The id of the nearest object; empty for regions."),
}
HISTOGRAM = {
    **LOCATION_COLUMNS,
    "class_name": DISTANCES["class_name"],
    "lower_um": Column("double", "The lower edge of the bin, inclusive."),
    "upper_um": Column("double", "The upper edge of the bin, exclusive."),
    "count": Column("int64", "Objects in the bin. Empty bins have no row."),
}


class DistanceOptions(RunOptions):
    name: Annotated[str | None, TypeHint("str | None", "NAME")] = Field(
        None,
        pattern=r"^[\w-]{1,60}$",
        description="The label of the tables and columns. The default is FROM_to_TO.",
    )
    slides: Names = Field((), description="Slides to measure. The default is all.")


class DistanceParameters(Parameters):
    model_config = ConfigDict(validate_by_name=True)

    from_: Annotated[str, TypeHint("str", "NAME")] = Field(
        "nuclei", alias="from", description="The result whose objects are measured."
    )
    to: Annotated[str, TypeHint("str", "NAME")] = Field(
        "vessels", description="The result whose objects or regions are the targets."
    )
    from_class: Names = Field((), description="Classes of the objects. The default is all.")
    to_class: Names = Field((), description="Classes of the targets. The default is all.")
    bin_um: float = Field(10.0, ge=0.1, description="Width of the bins of the histograms.")


ANALYSIS = Analysis(
    name="pair_distances",
    command="distances",
    summary="Measure each object's signed distance to the nearest shape of another result.",
    job=f"{__package__}.job:DistanceJob",
    parameters=DistanceParameters,
    options=DistanceOptions,
    edits=(),
    variants=f"{__name__}:build_variant",
    pool=f"{__package__}.statistics:pool_statistics",
    order=50,
)


def get_label(analysis: Analysis) -> str:
    """Return the label of the variant `analysis`, such as ``nuclei_to_vessels``."""
    return analysis.name.removeprefix(NAME_PREFIX)


def format_histogram_name(label: str) -> str:
    return f"{label}_histogram"


def build_variant(name: str) -> Analysis | None:
    """Return the analysis named ``distances_LABEL``, or None for any other `name`."""
    if (label := name.removeprefix(NAME_PREFIX)) == name:
        return None
    measures: Columns = {
        label + COUNT_SUFFIX: Column("int64", "Objects that have a distance."),
        label + MEDIAN_SUFFIX: Column("double", "Their median signed distance."),
        label + INSIDE_SUFFIX: Column("double", "The fraction of them that is inside a target."),
    }
    return replace(
        ANALYSIS,
        name=name,
        variants=None,
        measures=measures,
        patient_measures=measures,
        tables={name: Table(DISTANCES), format_histogram_name(label): Table(HISTOGRAM)},
        headline=(label + MEDIAN_SUFFIX,),
        charted=(label + MEDIAN_SUFFIX,),
    )
