"""Nuclei segmentation, microvessel density and Gleason grading of whole-slide images, on CPUs."""

from typing import TYPE_CHECKING

from wsi.errors import FunctionError, RunStopped, SlideError, UsageError, WsiError

__version__ = "0.3.0"

if TYPE_CHECKING:
    from wsi import nuclei, plot
    from wsi.analyses.registration.pair import Registration
    from wsi.cli.demo import demo
    from wsi.grading.mrmr import MRMR
    from wsi.io.conversion import convert
    from wsi.jit.precompilation import precompile
    from wsi.models import load_model
    from wsi.pipeline.corrections.spreadsheet import review
    from wsi.pipeline.dataset import TileDataset
    from wsi.pipeline.progress import status
    from wsi.pipeline.removal import forget
    from wsi.registration.transform import Transform
    from wsi.results.exports.api import export
    from wsi.results.reader import Results, open_results
    from wsi.signatures import (
        dearray,
        embed,
        grade,
        map_tiles,
        measure_distances,
        measure_features,
        measure_mvd,
        register,
        run,
        segment_compartments,
        segment_nuclei,
        train,
    )
    from wsi.slides.slide import Slide, open_slide
    from wsi.slides.tiles import Tile, TileBatch
    from wsi.viewer.api import view
else:
    import lazy_loader

    from wsi.startup import pause_garbage_collection as _pause_garbage_collection

    # Import each name on first access, to keep `import wsi` fast.
    _import_name, _, _ = lazy_loader.attach(
        __name__,
        submodules=["nuclei", "plot"],
        submod_attrs={
            "analyses.compartments.api": ["segment_compartments"],
            "analyses.custom.api": ["map_tiles"],
            "analyses.dearray.api": ["dearray"],
            "analyses.distances.api": ["measure_distances"],
            "analyses.embeddings.api": ["embed"],
            "analyses.features.api": ["measure_features"],
            "analyses.grade.api": ["grade"],
            "analyses.mvd.api": ["measure_mvd"],
            "analyses.nuclei.api": ["segment_nuclei"],
            "analyses.registration.api": ["register"],
            "analyses.registration.pair": ["Registration"],
            "io.conversion": ["convert"],
            "jit.precompilation": ["precompile"],
            "cli.demo": ["demo"],
            "cli.job_file": ["run"],
            "pipeline.corrections.spreadsheet": ["review"],
            "pipeline.dataset": ["TileDataset"],
            "grading.mrmr": ["MRMR"],
            "models": ["load_model"],
            "registration.transform": ["Transform"],
            "results.exports.api": ["export"],
            "pipeline.removal": ["forget"],
            "results.reader": ["Results", "open_results"],
            "pipeline.progress": ["status"],
            "slides.slide": ["Slide", "open_slide"],
            "slides.tiles": ["Tile", "TileBatch"],
            "training.api": ["train"],
            "viewer.api": ["view"],
        },
    )
    __getattr__ = _pause_garbage_collection()(_import_name)

__all__ = [
    "MRMR",
    "FunctionError",
    "Registration",
    "Results",
    "RunStopped",
    "Slide",
    "SlideError",
    "Tile",
    "TileBatch",
    "TileDataset",
    "Transform",
    "UsageError",
    "WsiError",
    "convert",
    "dearray",
    "demo",
    "embed",
    "export",
    "forget",
    "grade",
    "load_model",
    "map_tiles",
    "measure_distances",
    "measure_features",
    "measure_mvd",
    "nuclei",
    "open_results",
    "open_slide",
    "plot",
    "precompile",
    "register",
    "review",
    "run",
    "segment_compartments",
    "segment_nuclei",
    "status",
    "train",
    "view",
]


def __dir__() -> list[str]:
    return __all__
