"""The public function `wsi.register`."""

from typing import Any

from threadpoolctl import threadpool_limits

from wsi.analyses.registration.declaration import ANALYSIS
from wsi.analyses.registration.pair import Registration, register_slides
from wsi.errors import UsageError
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.launch import analyse
from wsi.results.reader import Results
from wsi.slides.slide import Slide
from wsi.types import Inputs, Location


@expand_keywords(collect_fields(ANALYSIS.options, ANALYSIS.parameters))
def register(inputs: Inputs = (), out: Location = "", **options: Any) -> Results:
    """Align serial sections, given as a manifest or as two open slides.

    ``register(fixed, moving)``, with two slides from `open_slide`, takes no options, writes no
    file and returns a `Registration`.

    Parameters
    ----------
    inputs : path, URL, DataFrame, or a list of them
        Manifests. The `reference` column of a row names the slide that it is aligned to.
    out : path or URL
        The output directory. Completed results in it are reused.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> fixed, moving = wsi.open_slide("slides/a.tif"), wsi.open_slide("slides/a.tif")
    >>> points = wsi.register(fixed, moving).transform_points([[400, 300]])
    >>> results = wsi.register("sections.csv", "results")  # doctest: +SKIP
    """
    if isinstance(out, Slide) or options.keys() & {"fixed", "moving"}:
        fixed, moving = options.pop("fixed", inputs), options.pop("moving", out)
        return _register_pair(fixed, moving, options)  # type: ignore[return-value]
    if not out:
        raise UsageError("register needs a manifest and out, or two slides from open_slide")
    return analyse(ANALYSIS, inputs, out, options)


def _register_pair(fixed: object, moving: object, options: dict[str, Any]) -> Registration:
    if not (isinstance(fixed, Slide) and isinstance(moving, Slide)):
        raise UsageError(
            "fixed and moving must be slides from open_slide, not "
            f"{type(fixed).__name__} and {type(moving).__name__}"
        )
    if options:
        raise UsageError(f"register(fixed, moving) takes no options; remove {', '.join(options)}")
    # The matrices are small, so more BLAS threads would only spin.
    with threadpool_limits(1, "blas"):
        return register_slides(fixed, moving)
