"""Type aliases shared by every package."""

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Protocol

from numpy.typing import NDArray

if TYPE_CHECKING:
    import pandas as pd
    import shapely
    import zarr

type Array = NDArray[Any]
type Location = str | os.PathLike[str]
# Plain aliases: a `type` statement would add a $ref to the JSON Schemas, and hide the choices
# from `get_args`.
Json = dict[str, Any]
OmeVersion = Literal["0.4", "0.5"]


class ImageArray(Protocol):
    """RGB pixels as a NumPy, Dask, xarray or Zarr array."""

    @property
    def shape(self) -> tuple[Any, ...]: ...


class SlideLike(Protocol):
    """The structural type of `wsi.Slide`, for modules that cannot import that class."""

    @property
    def url(self) -> str: ...


type Input = Location | SlideLike | pd.DataFrame | ImageArray | zarr.Group
type Inputs = Input | Iterable[Input] | Mapping[str, ImageArray]
type SlideRegions = Location | shapely.Geometry | Iterable[shapely.Geometry] | pd.DataFrame
type RegionSource = SlideRegions | Mapping[str, SlideRegions]
