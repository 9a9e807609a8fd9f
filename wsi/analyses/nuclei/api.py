"""The public function `wsi.segment_nuclei`."""

from typing import Any

from wsi.analyses.nuclei.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def segment_nuclei(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Segment and measure the nuclei of slides.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory. A dict maps names to images.
    out : path or URL
        The output directory. Finished results in it are reused.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> results = wsi.segment_nuclei("slides", "results", min_area_um2=8)
    >>> nuclei = results["a"].table("nuclei")
    """
    return analyse(ANALYSIS, inputs, out, options)
