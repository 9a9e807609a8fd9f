"""Options, tables and columns of `wsi features`."""

from wsi.analyses.grade.columns import WINDOW_METADATA
from wsi.analyses.grade.declaration import WindowParameters
from wsi.analyses.nuclei.declaration import NucleiOptions
from wsi.declarations import Analysis, Column, Table, total
from wsi.pipeline import core_table
from wsi.pipeline.options import TmaOptions
from wsi.study.columns import LOCATION_COLUMNS, PATIENT_COLUMNS


class FeatureOptions(NucleiOptions, TmaOptions):
    pass


MEASURES = {"n_windows": Column("int64", "Windows whose features were measured.", total)}
ANALYSIS = Analysis(
    name="features",
    summary="Measure nuclear shape, graphs and texture for each window and core, in any organ.",
    job=f"{__package__}.job:FeaturesJob",
    parameters=WindowParameters,
    options=FeatureOptions,
    flags=("evidence",),
    revision=2,
    measures=MEASURES,
    tables={
        "window_features": Table(WINDOW_METADATA),
        "specimen_features": Table({**LOCATION_COLUMNS, **PATIENT_COLUMNS, **MEASURES}),
        "cores": core_table.TABLE,
    },
    headline=("n_windows",),
    order=5,
)
