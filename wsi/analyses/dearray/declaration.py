"""The parameters, options and output table of `wsi dearray`."""

from wsi.declarations import Analysis
from wsi.pipeline import core_table
from wsi.pipeline.options import TmaOptions, TmaParameters

ANALYSIS = Analysis(
    name="dearray",
    summary="Find and name the cores of TMAs. It needs no pixel size.",
    job=f"{__package__}.job:DearrayJob",
    parameters=TmaParameters,
    options=TmaOptions,
    revision=2,
    edits=("core",),
    tables={"cores": core_table.TABLE},
    order=4,
)
