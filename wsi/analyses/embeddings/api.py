"""The public function `wsi.embed`."""

from typing import Any

from wsi.analyses.embeddings.declaration import ANALYSIS
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def embed(inputs: Inputs, out: Location, **options: Any) -> Results:
    """Compute a vector for each tile that contains tissue, with the image encoder `encoder`.

    Parameters
    ----------
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory.
    out : path or URL
        The output directory. Completed results in it are reused.

    Returns
    -------
    Results
        With the table ``embeddings``, which has one row per tile.

    Examples
    --------
    >>> results = wsi.embed("slides", "results", encoder="hf:timm/resnet18.a1_in1k")
    >>> results["a"].vectors("embeddings").shape[1]
    512
    """
    return analyse(ANALYSIS, inputs, out, options)
