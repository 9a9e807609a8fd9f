"""The built-in analyses, one subpackage each, and the public names for defining a new one."""

from typing import TYPE_CHECKING

from wsi.declarations import Analysis, Classes, Column, Objects, Table, highest, ratio_over, total
from wsi.pipeline.options import AnalysisOptions, RegionParameters, TmaOptions, TmaParameters
from wsi.study.columns import AREA, CENTRE, OUTLINE

if TYPE_CHECKING:
    from wsi.engine.steps import Step
    from wsi.pipeline.job import Job
    from wsi.pipeline.launch import analyse
    from wsi.pipeline.work import Plan, Work
else:
    import lazy_loader

    # These modules import the numerical libraries, which a declaration does not need. They are
    # outside this package, so their paths are relative to `wsi`.
    __getattr__, _, _ = lazy_loader.attach(
        "wsi",
        submod_attrs={
            "engine.steps": ["Step"],
            "pipeline.job": ["Job"],
            "pipeline.launch": ["analyse"],
            "pipeline.work": ["Plan", "Work"],
        },
    )

__all__ = [
    "AREA",
    "CENTRE",
    "OUTLINE",
    "Analysis",
    "AnalysisOptions",
    "Classes",
    "Column",
    "Job",
    "Objects",
    "Plan",
    "RegionParameters",
    "Step",
    "Table",
    "TmaOptions",
    "TmaParameters",
    "Work",
    "analyse",
    "highest",
    "ratio_over",
    "total",
]
