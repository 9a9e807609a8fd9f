"""The options, parameters and outputs of `wsi compartments`."""

from pydantic import Field

from wsi.analyses.compartments import columns
from wsi.analyses.grade.declaration import UserEncoderOptions
from wsi.declarations import Analysis, Table
from wsi.pipeline import core_table
from wsi.pipeline.options import Names, TmaOptions, TmaParameters

DEFAULT_SMOOTHING_UM = 10.0


class CompartmentOptions(UserEncoderOptions, TmaOptions):
    pass


class CompartmentParameters(TmaParameters):
    smoothing_um: float = Field(
        DEFAULT_SMOOTHING_UM,
        ge=5,
        le=200,
        description="Standard deviation of the smoothing of the class scores. "
        "More gives fewer, larger regions.",
    )
    tumor_class: Names = Field(
        columns.TUMOR_NAMES, description="The classes that are tumour in the tumour-stroma ratio."
    )
    stroma_class: Names = Field(
        columns.STROMA_NAMES, description="The classes that are stroma in that ratio."
    )
    max_uncertain_fraction: float = Field(
        1 / 3,
        ge=0,
        le=1,
        description="A result needs review above this fraction of uncertain tissue.",
    )
    max_unfamiliar_fraction: float = Field(
        0.5,
        ge=0,
        le=1,
        description="A result needs review above this fraction of unfamiliar tissue.",
    )


ANALYSIS = Analysis(
    name="compartments",
    summary="Divide the tissue into tumour, stroma or other classes, with a model of your own.",
    job=f"{__package__}.job:CompartmentJob",
    parameters=CompartmentParameters,
    options=CompartmentOptions,
    measures=columns.MEASURES,
    slide_measures=columns.SLIDE_MEASURES,
    pool=f"{__package__}.columns:pool_class_areas",
    edits=("region", "core", "compartment"),
    tables={
        "compartments": Table(columns.COMPARTMENTS, f"{__package__}.exports:export_compartments"),
        "cores": core_table.TABLE,
    },
    maps=("compartments",),
    headline=(
        "tumor_mm2",
        "tumor_stroma_ratio",
        "suggested_tumor_stroma_ratio",
        "annotation_priority",
    ),
    charted=("tumor_stroma_ratio",),
    ranking=("annotation_priority", "Annotate next"),
    order=4,
)
