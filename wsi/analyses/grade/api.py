"""The public function `wsi.grade`."""

from typing import Any

from wsi.analyses.grade.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def grade(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Assign a Gleason score to each prostate TMA core or single specimen.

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
    >>> results = wsi.grade("slides", "results", layout="single")
    >>> scores = results.grades[["slide", "status", "gleason_score"]]
    """
    return analyse(ANALYSIS, inputs, out, options)
