"""The public function `wsi.segment_compartments`."""

from typing import Any

from wsi.analyses.compartments.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def segment_compartments(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Divide the tissue of each slide into the classes of a model, such as tumour and stroma.

    `model` is required: a file from ``wsi.train("compartments", ...)``.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory. Dict keys name the images.
    out : path or URL
        The output directory. Completed results in it are reused.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> results = wsi.segment_compartments("slides", "results", model="a.model")  # doctest: +SKIP
    >>> polygons = results["a"].table("compartments")  # doctest: +SKIP
    """
    return analyse(ANALYSIS, inputs, out, options)
