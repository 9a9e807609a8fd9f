"""The public function `wsi.measure_mvd`."""

from typing import Any

from wsi.analyses.mvd.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def measure_mvd(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Measure microvessel density on CD31 or CD34 stains.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory. A dict names its images.
    out : path or URL
        The output directory. Finished results in it are reused.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> results = wsi.measure_mvd("cd31.tif", "results", hotspots=1)
    >>> density = results.summary["mvd_per_mm2"]
    """
    return analyse(ANALYSIS, inputs, out, options)
