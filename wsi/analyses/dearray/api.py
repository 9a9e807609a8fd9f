"""The public function `wsi.dearray`."""

from typing import Any

from wsi.analyses.dearray.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def dearray(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Find and name the cores of tissue microarrays.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory. A dict names its images.
    out : path or URL
        The output directory. Completed results in it are reused.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> results = wsi.dearray("array.tif", "results")
    >>> cores = results["array"].table("cores")
    """
    return analyse(ANALYSIS, inputs, out, options)
