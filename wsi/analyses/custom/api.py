"""The public function `wsi.map_tiles`."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal

import numpy as np

from wsi import registry
from wsi.analyses.custom.job import FunctionJob, FunctionSpec
from wsi.declarations import REGION_EDIT_KINDS, Analysis
from wsi.errors import UsageError
from wsi.imaging.normalization import Method, check_method
from wsi.parameters import collect_fields, expand_keywords
from wsi.pipeline.fingerprint import get_function_name
from wsi.pipeline.launch import run_job
from wsi.pipeline.options import RegionOptions, RegionParameters, parse_keywords
from wsi.results.cohort.user_columns import POOL_FUNCTIONS, PoolName
from wsi.results.reader import Results
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import Slide, check_mpp
from wsi.slides.tiles import check_min_tissue, check_tile_size
from wsi.types import Inputs, Location

_MAX_DEFAULT_INSTANCE_OVERLAP_PX = 64


@expand_keywords(collect_fields(RegionOptions, RegionParameters))
def map_tiles(
    func: Callable[[Any], object],
    inputs: Inputs,
    out: Location,
    *,
    size: int = 2048,
    overlap: int | None = None,
    mpp: float = ANALYSIS_MPP,
    source_mpp: float | None = None,
    min_tissue: float = 0,
    normalize: Method | None = None,
    instances: bool = False,
    merge: bool = True,
    batch_size: int | None = None,
    covers: Literal["tile", "core"] | None = None,
    prepare: Callable[[Slide], object] | None = None,
    setup: Callable[[], object] | None = None,
    reduce: Callable[[Iterable[Any]], object] | None = None,
    pool: Mapping[str, PoolName] | None = None,
    name: str | None = None,
    version: object = None,
    resources: Mapping[str, float] | None = None,
    **options: Any,
) -> Results:
    """Call a function on every tile that contains tissue, and store its results.

    Parameters
    ----------
    func : callable
        Takes a `Tile`. It returns a DataFrame with tile-local `x` and `y`, shapely geometries, an
        array over the tile, a dict, a vector, a number or None. With `batch_size` it takes a
        `TileBatch`, and returns one of these for each tile.
    inputs : path, URL, Slide, DataFrame, array, or a list of them
        Slides, directories, globs, manifests, or RGB images in memory. A dict names its images.
    out : path or URL
        The output directory. Finished results in it are reused.
    size : int
        Side of a tile's core, in pixels at `mpp`.
    overlap : int, optional
        Pixels added on each side of the core. The default is 0, or with `instances` a quarter of
        `size` and at most 64.
    mpp : float
        Resolution of the tiles, in µm per pixel.
    source_mpp : float, optional
        Pixel size in µm, for files that have no plausible one.
    min_tissue : float
        Skip tiles whose core has a smaller fraction of tissue, from 0 to 1.
    normalize : {"macenko", "reinhard"}, optional
        Normalize the H&E stain of `tile.rgb`, with one fit per slide.
    instances : bool
        `func` returns a label image of the tile. Its objects are merged across tiles, and stored
        as a table and a label map with the same slide-wide ids.
    merge : bool
        Merge the pieces of returned polygons that tile borders cut. If false, each tile keeps the
        rows whose `x` and `y` are in its core.
    batch_size : int, optional
        Number of tiles per call. The last batch of a slide may be smaller.
    covers : {"tile", "core"}, optional
        The extent of a returned array whose shape matches both.
    prepare : callable, optional
        Called once per slide with the `Slide`. Its result is `tile.context`.
    setup : callable, optional
        Called once per process. Its result is `tile.state`.
    reduce : callable, optional
        Takes an iterable of the DataFrames or arrays of a slide, and then of each region class. A
        dict that it returns becomes columns of summary.csv, regions.csv and patients.csv, and a
        DataFrame ``<name>_reduced.parquet``.
    pool : dict, optional
        How patients.csv combines each column of `reduce` over a patient's slides: "sum", "mean"
        (weighted by tissue area), "min" or "max". By default integers are summed, and other
        numbers are averaged.
    name : str, optional
        Name of the result, ``<name>.parquet`` or ``<name>.zarr``. Defaults to that of `func`.
    version : object, optional
        Part of the key. Change it after a change outside the code and the local files that it
        reads, such as a library upgrade or new weights at a URL.
    resources : dict, optional
        Dask resources that each task needs, such as ``{"GPU": 1}``.

    Returns
    -------
    Results
        With `dry_run`, a DataFrame of each slide's problems. With ``compute=False``, a Dask
        object whose value is the results.

    Examples
    --------
    >>> def measure_darkness(tile):
    ...     return {"mean": 255 - tile.rgb.mean()}
    >>> results = wsi.map_tiles(measure_darkness, "slides", "results", size=224)
    >>> list(results["a"].table("measure_darkness"))
    ['x', 'y', 'tile_x', 'tile_y', 'tissue_fraction', 'region', 'regions', 'mean']
    """
    if overlap is None:
        overlap = min(size // 4, _MAX_DEFAULT_INSTANCE_OVERLAP_PX) if instances else 0
    check_tile_size(size, overlap)
    check_min_tissue(min_tissue)
    check_method(normalize)
    if instances and (covers == "core" or not merge):
        raise UsageError('instances=True cannot be combined with merge=False or covers="core"')
    if pool and not (isinstance(pool, Mapping) and set(pool.values()) <= POOL_FUNCTIONS.keys()):
        raise UsageError(f"pool={pool!r} must map columns to one of {', '.join(POOL_FUNCTIONS)}")
    check_mpp(mpp)
    if unsupported_names := {"tile", "model"} & options.keys():
        raise UsageError(
            f"map_tiles does not accept {min(unsupported_names)}=; use size= or setup="
        )
    is_count = isinstance(batch_size, int | np.integer) and batch_size > 0
    if batch_size is not None and not is_count:
        raise UsageError(f"batch_size={batch_size} must be an integer of at least 1")
    if covers not in (None, "tile", "core"):
        raise UsageError(f'covers={covers!r} must be "tile" or "core"')
    run_options, parameters = parse_keywords(
        {**options, "mpp": source_mpp}, RegionOptions, RegionParameters
    )
    analysis = Analysis(
        name=_resolve_result_name(func, name),
        summary="A function that the user supplied was applied to each tile.",
        job="",
        parameters=RegionParameters,
        options=RegionOptions,
        revision=2,
        edits=REGION_EDIT_KINDS,
    )
    function = FunctionSpec(
        map=func,
        prepare=prepare,
        setup=setup,
        reduce=reduce,
        size=size,
        overlap=overlap,
        mpp=mpp,
        batch_size=batch_size,
        version=version,
        covers=covers,
        min_tissue=float(min_tissue),
        normalize=normalize,
        instances=bool(instances),
        merge=bool(merge),
        pool=dict(pool) if pool else None,
    )
    return run_job(FunctionJob(analysis, parameters, function, resources), inputs, out, run_options)


def _resolve_result_name(func: object, requested_name: str | None) -> str:
    """Return `requested_name` or the name of `func`, avoiding the names of built-in results."""
    reserved_names = {
        n for a in registry.get_analyses().values() for n in (a.name, *a.tables, *a.maps)
    }
    function_name = get_function_name(func).strip("_")
    name = requested_name or function_name + "_tiles" * (function_name in reserved_names)
    if name in reserved_names or not re.fullmatch(r"[\w-]+", name):
        raise UsageError(
            f"name={name!r} is reserved or has characters other than letters, digits, _ and -; "
            "pass another name="
        )
    return name
