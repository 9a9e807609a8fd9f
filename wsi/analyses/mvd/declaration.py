"""The declaration of `wsi mvd`: its parameters, tables and maps."""

from wsi.analyses.mvd import columns
from wsi.declarations import Analysis, Classes, Objects, Table
from wsi.pipeline import core_table
from wsi.pipeline.options import TmaOptions, TmaParameters
from wsi.vessels.parameters import VesselParameters


class MvdParameters(VesselParameters, TmaParameters):
    pass


_VESSELS = Objects(
    classed_by=("kind",),
    colours=columns.KIND_COLORS,
    reach_um=1000,
    frame_um=300,
    density=("mvd", "mvd_per_mm2"),
    counted=f"{__package__}.edits:is_counted_by_model",
    counting_rule="Mark each stained cell, cluster or ring once, unless its lumen is over 50 µm "
    "wide. Touching vessels count apart only if each has a lumen.",
)
ANALYSIS = Analysis(
    name="mvd",
    summary="Measure microvessel density on CD31 or CD34 stains.",
    job=f"{__package__}.job:MvdJob",
    parameters=MvdParameters,
    options=TmaOptions,
    flags=("stain", "accept_stain", "exclude_glomeruli"),
    revision=5,
    measures=columns.MEASURES,
    slide_measures=columns.SLIDE_MEASURES,
    alike=("stain",),
    edits=("region", "core", "vessel"),
    tables={
        "vessels": Table(
            columns.VESSELS,
            f"{__package__}.exports:export_vessels",
            _VESSELS,
            classes=Classes(("kind",), {"removed": None}),
        ),
        "hotspots": Table(columns.HOTSPOTS, f"{__package__}.exports:export_hotspots"),
        "subimages": Table(columns.SUBIMAGES),
        "cores": core_table.TABLE,
    },
    maps=("mvd",),
    headline=(
        "stain",
        "n_vessels",
        "mvd_per_mm2",
        "suggested_mvd_per_mm2",
        "hotspot_mvd_per_mm2",
        "weidner_mvd_per_mm2",
        "area_fraction",
        "chalkley",
        "pericyte_coverage",
    ),
    charted=("mvd_per_mm2", "hotspot_mvd_per_mm2", "pericyte_coverage"),
    order=2,
)
