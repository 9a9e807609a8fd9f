"""The Slide class and `open_slide`."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from wsi import limits, storage
from wsi.errors import SlideError, UsageError
from wsi.imaging.boxes import Box
from wsi.imaging.normalization import check_method
from wsi.slides import level_validation
from wsi.slides.plane import ANALYSIS_MPP, Plane, accept_level
from wsi.slides.readers import formats
from wsi.slides.readers.levels import Pair
from wsi.slides.readers.source import Header, Source
from wsi.types import Array, Json, Location, RegionSource

if TYPE_CHECKING:
    import xarray
    import zarr

    from wsi.imaging.normalization import Method, Normalizer
    from wsi.slides.tissue.detection import Tissue

_log = logging.getLogger("wsi")
# Nominal and calibrated pixel sizes, such as 0.5 and 0.504, differ by less than this fraction.
_MPP_TOLERANCE = 0.02


@dataclass(frozen=True)
class Slide:
    """The URL and header of a slide, as returned by `open_slide`.

    It can be pickled; each process opens the file separately.

    Attributes
    ----------
    pixel_size : tuple of float or None
        µm per full-resolution pixel along y and x, if known.
    mpp_source : {"file", "override", "option"} or None
        The source of the pixel size.
    scene : str or None
        The name of the scan, if the file has several.
    storage_options : dict
        The fsspec options with which it is read.
    warnings : tuple of str
        Problems that do not prevent reading, such as a `default_mpp` that contradicts the file.
    """

    url: str = field(repr=False)
    identity: str = field(repr=False)
    header: Header
    pixel_size: tuple[float, float] | None
    mpp_source: str | None
    scene: str | None = None
    storage_options: Json = field(
        default_factory=storage.get_storage_options, repr=False, compare=False
    )
    warnings: tuple[str, ...] = field(default=(), repr=False, compare=False)
    _source: Source | None = field(default=None, repr=False, compare=False)

    @property
    def name(self) -> str:
        """The file name without its extension, followed by the scene name if there is one."""
        return formats.get_slide_stem(self.url) + (f"-{self.scene}" if self.scene else "")

    @property
    def height(self) -> int:
        """The height in full-resolution pixels."""
        return self.header.shapes[0][0]

    @property
    def width(self) -> int:
        """The width in full-resolution pixels."""
        return self.header.shapes[0][1]

    @property
    def mpp(self) -> float | None:
        """The pixel size in µm; the geometric mean of y and x if the pixels are not square."""
        if self.pixel_size is None:
            return None
        y, x = self.pixel_size
        return x if x == y else float((x * y) ** 0.5)

    def info(self) -> Json:
        """Describe the slide, as ``wsi info`` does.

        Returns
        -------
        dict
            The size, levels, pixel size and format. ``bounds_x`` and ``bounds_y`` are the position
            of the slide's first pixel on the scanner's canvas.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").info()["level_sizes"]
        [[800, 800]]
        """
        mpp_y, mpp_x = self.pixel_size or (None, None)
        return {
            "width": self.width,
            "height": self.height,
            "levels": len(self.header.shapes),
            "mpp": self.mpp,
            "format": self.header.format,
            "mpp_x": mpp_x,
            "mpp_y": mpp_y,
            "level_sizes": [[width, height] for height, width in self.header.shapes],
            "bounds_x": self.header.origin[1],
            "bounds_y": self.header.origin[0],
        }

    def require_pixel_size(self) -> tuple[float, float]:
        """Return the pixel size, or raise if it is unknown.

        Returns
        -------
        tuple of float
            µm per full-resolution pixel along y and x.

        Raises
        ------
        SlideError
            If it is unknown. The message explains how to set it.

        Examples
        --------
        >>> wsi.open_slide("field.png", source_mpp=0.25).require_pixel_size()
        (0.25, 0.25)
        """
        if self.pixel_size is None:
            declared_mpp = self.header.declared_mpp
            reason = (
                f"its pixel size of {declared_mpp[1]:.3g} µm is implausible"
                if declared_mpp
                else None
            )
            raise self.make_error(
                f"{reason or 'the file does not give its pixel size'}; pass --mpp with the µm per "
                "pixel, or give mpp in a manifest (source_mpp= for open_slide and map_tiles)"
            )
        return self.pixel_size

    def make_error(self, reason: str) -> SlideError:
        """Create an error that fails only this slide.

        Parameters
        ----------
        reason : str
            The cause and the remedy, in one line.

        Returns
        -------
        SlideError
            Its message starts with the redacted URL of the file.

        Examples
        --------
        >>> error = slide.make_error("it is out of focus; scan it again")
        """
        scene = f" (scene {self.scene})" if self.scene else ""
        return SlideError(f"{self.url}{scene}: {reason}")

    def plane(self, mpp: float | None = None, *, normalize: Method | None = None) -> Plane:
        """Return the slide at the pixel size `mpp`, for reading into NumPy arrays.

        Parameters
        ----------
        mpp : float, optional
            µm per pixel. The default is the scanned resolution.
        normalize : {"macenko", "reinhard"}, optional
            The method of H&E stain normalization. It is fitted once, on the slide's tissue.

        Returns
        -------
        Plane
            Its ``read()`` returns uint8 (y, x, 3) of the whole plane, or of a box.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").plane(4.0).read().shape
        (100, 100, 3)
        """
        if normalize is not None:
            return replace(self.plane(mpp), normalizer=self._get_normalizer(normalize))
        if mpp is None:
            return self._make_plane((1.0, 1.0))
        if not mpp >= limits.PLAUSIBLE_MPP[0]:
            raise UsageError(f"mpp must be at least {limits.PLAUSIBLE_MPP[0]} µm, not {mpp}")
        y, x = self.require_pixel_size()
        return self._make_plane((mpp / y, mpp / x))

    def overview(self, side: int = 1024) -> Plane:
        """Return the slide reduced to at most `side` pixels. No pixel size is required.

        Parameters
        ----------
        side : int
            The maximum number of pixels along either axis.

        Returns
        -------
        Plane
            See `plane`.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").overview(500).read().shape
        (500, 500, 3)
        """
        y, x = self.pixel_size or (1, 1)
        mpp = max(max(self.height * y, self.width * x) / side, x, y)
        return self._make_plane((mpp / y, mpp / x))

    def downsample_plane(self, factor: float) -> Plane:
        """Return the slide downsampled by `factor`. No pixel size is required.

        Parameters
        ----------
        factor : float
            The number of full-resolution pixels per pixel of the plane, along each axis.

        Returns
        -------
        Plane
            See `plane`.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").downsample_plane(8).shape
        (100, 100)
        """
        return self._make_plane((factor, factor))

    def _make_plane(self, scale: tuple[float, float]) -> Plane:
        return Plane(self.header, self._read_box, scale, is_level_valid=self._is_level_valid)

    @contextmanager
    def _open_source(self) -> Iterator[Source]:
        with (
            storage.use_storage_options(self.storage_options),
            formats.convert_read_errors(self.url),
        ):
            yield self._source or formats.open_source(self.url, self.identity, self.scene)

    def _read_box(self, level: int, box: Box, shrink: int) -> Array:
        with self._open_source() as source:
            return source.to_srgb(source.read_downsampled(level, box, shrink))

    def _is_level_valid(self, level: int, overview: Array | None) -> bool:
        with self._open_source() as source:
            is_unreported = overview is not None or level not in source.level_validity
            is_valid = level_validation.is_level_valid(source, level, overview)
        if is_unreported and not is_valid:
            _log.warning(
                "%s: level %d of its pyramid differs from full resolution; reading a finer one",
                self.name,
                level,
            )
        return is_valid

    @cached_property
    def tissue(self) -> Tissue:
        """The tissue mask, computed with the default parameters on first use."""
        from wsi.slides.tissue.detection import find_tissue

        return find_tissue(self)

    @cached_property
    def _normalizers(self) -> dict[str, Normalizer | None]:
        return {}

    def _get_normalizer(self, method: Method) -> Normalizer | None:
        from wsi.slides.sampling import fit_slide_normalizer

        check_method(method)
        if method not in self._normalizers:
            self._normalizers[method] = fit_slide_normalizer(self, method)
        return self._normalizers[method]

    def zarr(self) -> zarr.Group:
        """Return the slide as a lazy, read-only OME-Zarr image, without converting the file.

        Returns
        -------
        zarr.Group
            An OME-Zarr 0.5 multiscale with a uint8 (c, y, x) array for each level of the file.
            ``"0"`` is full resolution. The group and its arrays can be pickled.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").zarr()["0"][:, 100:356, 200:456].shape
        (3, 256, 256)
        """
        from wsi.slides import zarr_view

        planes = [
            replace(self._make_plane(self.header.get_downsample(level)), stored_shape=shape)
            for level, shape in enumerate(self.header.shapes)
        ]
        return zarr_view.make_multiscale_group(planes, self.pixel_size)

    def array(
        self, mpp: float | None = None, *, normalize: Method | None = None
    ) -> xarray.DataArray:
        """Return the slide as one lazy array.

        Parameters
        ----------
        mpp : float, optional
            µm per pixel. The default is the scanned resolution.
        normalize : {"macenko", "reinhard"}, optional
            The method of H&E stain normalization. It is fitted once, on the slide's tissue.

        Returns
        -------
        xarray.DataArray
            uint8 (y, x, c), backed by Dask. If the pixel size is known, its coordinates are the
            pixel centers in µm.

        Examples
        --------
        >>> slide = wsi.open_slide("slides/a.tif")
        >>> slide.array(mpp=2.0).sel(y=slice(100, 300), x=slice(0, 200)).to_numpy().shape
        (100, 100, 3)
        """
        from wsi.slides import dask_arrays

        pixel_size = (mpp, mpp) if mpp else self.pixel_size
        return dask_arrays.make_plane_data_array(
            self.plane(mpp, normalize=normalize),
            pixel_size,
            mpp or self.mpp,
            (self._cache_key, normalize),
        )

    def tiles(
        self,
        size: int = 2048,
        overlap: int = 64,
        mpp: float = ANALYSIS_MPP,
        *,
        min_tissue: float = 0,
        roi: RegionSource | None = None,
        roi_class: str | Sequence[str] = (),
        exclude_class: str | Sequence[str] = (),
        normalize: Method | None = None,
    ) -> xarray.DataArray:
        """Return the tiles that contain tissue as one lazy array, in row-major order.

        Parameters
        ----------
        size : int
            The side of a tile's core, in pixels.
        overlap : int
            The pixels added on each side of the core.
        mpp : float
            µm per pixel.
        min_tissue : float
            The minimum fraction of a core that is tissue within the regions.
        roi : path, shapes or GeoDataFrame, optional
            The regions to select: a file, a directory of files named after slides, or shapes in
            full-resolution pixels.
        roi_class, exclude_class : str or list of str
            The region classes to select, and to exclude.
        normalize : {"macenko", "reinhard"}, optional
            The method of H&E stain normalization. It is fitted once, on the slide's tissue.

        Returns
        -------
        xarray.DataArray
            uint8 (tile, y, x, c) with one chunk per tile. ``origin_y`` and ``origin_x`` are the
            position of each tile's first pixel, in pixels at `mpp`. ``tile_x``, ``tile_y``,
            ``tissue_fraction`` and ``region`` are as in the per-tile tables of `map_tiles`.

        Examples
        --------
        >>> wsi.open_slide("slides/a.tif").tiles(size=224, overlap=16)[0].shape
        (256, 256, 3)
        """
        # Region files belong to a higher layer, which is imported only by this call.
        from wsi.pipeline import tile_selection
        from wsi.slides import dask_arrays, tiles

        tiles.check_tile_size(size, overlap)
        tiles.check_min_tissue(min_tissue)
        plane = self.plane(mpp, normalize=normalize)
        scope = tile_selection.load_slide_scope(self, roi, roi_class, exclude_class)
        origins, columns = tile_selection.select_tiles(scope, size, mpp, min_tissue)
        return dask_arrays.make_tile_data_array(
            plane, origins, size, overlap, mpp, (self._cache_key, normalize)
        ).assign_coords(
            {
                name: ("tile", columns[name].to_numpy(zero_copy_only=False))
                for name in ("tile_x", "tile_y", "tissue_fraction", "region")
            }
        )

    @property
    def _cache_key(self) -> object:
        return self.url, self.identity, self.scene, self.pixel_size

    def _repr_png_(self) -> bytes:
        import imagecodecs

        return bytes(imagecodecs.png_encode(self.overview(640).read()))


def open_slide(
    location: Location,
    *,
    scene: str | None = None,
    source_mpp: float | None = None,
    default_mpp: float | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Slide:
    """Open a slide or a plain image. Its pixels are read on demand.

    Parameters
    ----------
    location : str or path
        A path or an fsspec URL.
    scene : str, optional
        Which scan to open, in a file that has several.
    source_mpp : float, optional
        µm per pixel, overriding the value in the file.
    default_mpp : float, optional
        µm per pixel, used only if the file has no plausible size. A warning is logged if the
        file has a different one.
    storage_options : mapping, optional
        fsspec options for the store, such as ``{"anon": True}``. The slide keeps them.

    Returns
    -------
    Slide

    Raises
    ------
    SlideError
        If the file cannot be read correctly, or has several scenes and none is named. The message
        states the cause, or lists the scenes.

    Examples
    --------
    >>> slide = wsi.open_slide("slides/a.tif")
    >>> slide.width, slide.height, slide.mpp
    (800, 800, 0.5)
    """
    with storage.use_storage_options(storage_options):
        slide = load_slide(storage.resolve_location(location), scene, source_mpp, default_mpp)
    for warning in slide.warnings:
        _log.warning("%s: %s", slide.name, warning)
    return slide


def load_slide(
    url: str, scene: str | None, source_mpp: float | None, default_mpp: float | None
) -> Slide:
    """Open `url` as `open_slide` does, but leave reporting `Slide.warnings` to the caller."""
    for mpp in (source_mpp, default_mpp):
        if mpp is not None:
            check_mpp(mpp)
    with formats.convert_read_errors(url):
        identity = formats.get_slide_version(url)
        source = formats.open_source(url, identity, scene)
        if companion_versions := [
            formats.get_slide_version(companion)
            for companion in source.companions
            if storage.path_exists(companion)
        ]:
            identity = storage.compute_digest(" ".join([identity, *companion_versions]))
            source = formats.open_source(url, identity, scene)
        options = storage.get_storage_options()
    pixel_size, mpp_source = _resolve_pixel_size(
        source.header.declared_mpp, source_mpp, default_mpp
    )
    warnings = list(source.warnings)
    if pixel_size and mpp_source == "file":
        warnings += describe_mpp_conflict(math.sqrt(pixel_size[0] * pixel_size[1]), default_mpp)
    slide = Slide(
        url, identity, source.header, pixel_size, mpp_source, scene, options, tuple(warnings)
    )
    if (
        pixel_size
        and max(slide.height * pixel_size[0], slide.width * pixel_size[1])
        > limits.SLIDE_SIDE_MM * 1000
    ):
        raise slide.make_error(
            f"it would be over {limits.SLIDE_SIDE_MM} mm long; check the pixel size"
        )
    return slide


def describe_mpp_conflict(file_mpp: float, default_mpp: float | None) -> list[str]:
    """Return one warning if `default_mpp` contradicts `file_mpp`, and none otherwise."""
    if default_mpp is None or math.isclose(file_mpp, default_mpp, rel_tol=_MPP_TOLERANCE):
        return []
    return [
        f"the file's pixel size of {file_mpp:.4g} µm is used, not the {default_mpp:.4g} µm of "
        "--mpp, which applies only to files without one; to override the file, set mpp in a "
        "manifest or use wsi.open_slide(path, source_mpp=...)"
    ]


def _resolve_pixel_size(
    declared_mpp: Pair | None, source_mpp: float | None, default_mpp: float | None
) -> tuple[Pair | None, str | None]:
    """Return the effective (y, x) pixel size and its `mpp_source`."""
    if source_mpp:
        return (source_mpp, source_mpp), "override"
    if declared_mpp and all(map(_is_plausible_mpp, declared_mpp)):
        return declared_mpp, "file"
    if default_mpp:
        return (default_mpp, default_mpp), "option"
    return None, None


def check_mpp(mpp: float, make_error: Callable[[str], Exception] = UsageError) -> float:
    """Return `mpp`, or raise the exception that `make_error` creates if it is implausible."""
    if not _is_plausible_mpp(mpp):
        low, high = limits.PLAUSIBLE_MPP
        raise make_error(
            f"a pixel size of {mpp:g} µm is implausible; use a value from {low} to {high}"
        )
    return mpp


def _is_plausible_mpp(mpp: float) -> bool:
    return limits.PLAUSIBLE_MPP[0] <= mpp <= limits.PLAUSIBLE_MPP[1]


def make_detached_plane(slide: Slide, mpp: float) -> Plane:
    """Return the plane of `slide` at `mpp`, for scattered reads among many slides.

    The plane is small, and does not validate its pyramid level again in another process. If the
    format allows it, the plane has its own reader, so that it never opens the file again.
    """
    level = slide.plane(mpp).level
    with slide._open_source() as source:
        _ = source.to_srgb  # The copy then includes the ICC profile.
        detached_slide = replace(slide, _source=deepcopy(source) if source.is_picklable else None)
    return replace(detached_slide.plane(mpp), level_count=level + 1, is_level_valid=accept_level)


def make_array_plane(rgb: Array, source_mpp: float, mpp: float) -> Plane:
    """Return `rgb`, whose pixel size is `source_mpp`, as a plane at `mpp` µm per pixel."""
    from wsi.slides.readers.images import ArraySource

    source = ArraySource(rgb)
    return Plane(source.header, source.read_downsampled, (mpp / check_mpp(source_mpp),) * 2)
