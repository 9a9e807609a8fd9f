"""The public function `wsi.measure_features`."""

from typing import Any

from wsi.analyses.features.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def measure_features(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Measure nuclear shape, graphs and texture for each window and each specimen, in any organ.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        H&E slides, directories, globs, manifests, or RGB images in memory.
    out : path or URL
        The output directory. Completed results in it are reused.

    Returns
    -------
    Results
        With the tables ``window_features`` and ``specimen_features``.

    Examples
    --------
    >>> results = wsi.measure_features("slides", "results")
    >>> disorder = results["a"].table("specimen_features")["graph_voronoi_area_disorder"]
    """
    return analyse(ANALYSIS, inputs, out, options)
