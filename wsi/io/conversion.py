"""`wsi convert`: conversion of a slide to an OME-Zarr pyramid."""

# With string annotations, `inspect.signature` works although `Client` is not imported at runtime.
from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, get_args

import dask

from wsi import storage
from wsi.errors import UsageError, check_worker_count
from wsi.io import omezarr
from wsi.slides.slide import Slide, open_slide
from wsi.types import Json, Location, OmeVersion

if TYPE_CHECKING:
    from distributed import Client


def convert(
    slide: Location | Slide,
    out: Location,
    *,
    scene: str | None = None,
    mpp: float | None = None,
    ome_version: OmeVersion = "0.4",
    workers: int | None = None,
    client: Client | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> str:
    """Write a slide's pixels, losslessly, as OME-Zarr. Label and macro images are omitted.

    Parameters
    ----------
    slide : path, URL or Slide
        The slide to convert.
    out : path or URL
        The output location, which must end in ``.zarr``.
    scene : str, optional
        The scene to convert, if the file has several.
    mpp : float, optional
        µm per pixel, for a file with no plausible pixel size.
    ome_version : {"0.4", "0.5"}
        QuPath reads 0.4.
    workers : int, optional
        The number of CPU cores to use on this machine.
    client : distributed.Client, optional
        A Dask client to run on.
    overwrite : bool
        Replace an existing conversion.
    storage_options : dict, optional
        fsspec's options for object stores.

    Returns
    -------
    str
        The path or URL of the output.

    Examples
    --------
    >>> wsi.open_slide(wsi.convert("slides/a.tif", "a.ome.zarr")).mpp
    0.5
    """

    def run_tasks(tasks: list[Callable[[], None]]) -> None:
        options = storage.get_storage_options()
        delayed_tasks = [
            dask.delayed(partial(_run_with_storage_options, options, task))() for task in tasks
        ]
        dask.compute(
            *delayed_tasks,
            scheduler=client or "threads",
            **({} if client else {"num_workers": workers}),
        )

    check_worker_count(workers)
    with storage.use_storage_options(storage_options):
        url = storage.resolve_location(out)
        if not url.endswith(".zarr"):
            raise UsageError(f"{url}: out must end in .zarr")
        if ome_version not in get_args(OmeVersion):
            raise UsageError(f"ome_version must be '0.4' or '0.5', not {ome_version!r}")
        source = (
            slide if isinstance(slide, Slide) else open_slide(slide, scene=scene, default_mpp=mpp)
        )
        state = omezarr.get_pyramid_state(url)
        if state == "foreign" or _is_same_location(url, source.url):
            raise UsageError(
                f"{url} exists and is the input or was not written by wsi; use another name"
            )
        if state == "complete" and not overwrite:
            raise UsageError(f"{url} exists; pass --overwrite to replace it")
        plane = source.plane()
        pixel_um, origin = source.pixel_size, source.header.origin
        omezarr.write_rgb(url, plane.read, plane.shape, pixel_um, ome_version, run_tasks, origin)
    return url


def _is_same_location(first_url: str, second_url: str) -> bool:
    if storage.is_local(first_url) and storage.is_local(second_url):
        return os.path.exists(first_url) and os.path.samefile(first_url, second_url)
    return first_url == second_url


def _run_with_storage_options(options: Json, task: Callable[[], None]) -> None:
    with storage.use_storage_options(options):
        task()
