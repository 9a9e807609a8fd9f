"""The options, parameters and outputs of `wsi nuclei`."""

from typing import Annotated, Any

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from wsi.analyses.nuclei import columns
from wsi.declarations import Analysis, Classes, Objects, Table
from wsi.nuclei.parameters import NucleiParameters, StainParameters
from wsi.parameters import TypeHint
from wsi.pipeline import core_table
from wsi.pipeline.options import AnalysisOptions, TmaOptions, TmaParameters


class NucleiOptions(AnalysisOptions):
    segmenter: Annotated[Any, SkipJsonSchema(), TypeHint("Callable[[Array], Array] | None")] = (
        Field(
            None,
            description="Replaces AdACM: from uint8 RGB at 0.5 µm per pixel to integer labels.",
        )
    )


class NucleiJobOptions(NucleiOptions, TmaOptions):
    pass


class NucleiJobParameters(StainParameters, NucleiParameters, TmaParameters):
    hotspot_cells: int = Field(
        500, ge=10, le=5000, description="Number of nuclei in a DAB hot spot."
    )
    chromatin: bool = Field(False, description="Measure each nucleus's chromatin texture.")
    neighbourhood: bool = Field(False, description="Describe the nuclei around each nucleus.")
    neighbour_radius_um: float = Field(25.0, gt=0, le=100, description="Radius of a neighbourhood.")


_NUCLEI = Objects(
    classed_by=("cell_type", "dab_positive"),
    colours=columns.COLORS
    | {"true": columns.COLORS["Positive"], "false": columns.COLORS["Negative"]},
    reach_um=32,
    frame_um=80,
    density=("nuclei", "nuclei_per_mm2"),
    counting_rule="Mark each nucleus once, whatever its type or stain.",
)
ANALYSIS = Analysis(
    name="nuclei",
    summary="Segment and measure nuclei: their types on H&E, their positivity on DAB.",
    job=f"{__package__}.job:NucleiJob",
    parameters=NucleiJobParameters,
    options=NucleiJobOptions,
    flags=("evidence", "stain", "chromatin", "neighbourhood"),
    revision=4,
    measures=columns.MEASURES,
    slide_measures=columns.SLIDE_MEASURES,
    pool=f"{__package__}.columns:pool_custom_types",
    tables={
        "nuclei": Table(
            columns.build_nucleus_columns(
                columns.BUNDLED_CLASSES, chromatin=True, neighbourhood=True
            ),
            f"{__package__}.exports:export_nuclei",
            _NUCLEI,
            classes=Classes(_NUCLEI.classed_by, {True: "Positive", False: "Negative"}),
        ),
        "dab_hotspots": Table(columns.HOTSPOTS, f"{__package__}.exports:export_hotspots"),
        "cores": core_table.TABLE,
    },
    maps=("nuclei",),
    headline=("n_nuclei", "nuclei_per_mm2", "positive_share", "h_score"),
    charted=("nuclei_per_mm2", "positive_share"),
    order=1,
)
