"""Format detection, and dispatch to the reader of each format."""

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import numpy as np

from wsi import limits, storage
from wsi.errors import SlideError, SlideNotFoundError, SlideUnavailableError, WsiError
from wsi.imaging.boxes import Box
from wsi.slides.readers import dicom
from wsi.slides.readers.scenes import check_no_scene
from wsi.slides.readers.source import Source
from wsi.storage.digests import compute_metadata_digest
from wsi.types import Json

_VENDOR_SUFFIXES = (".dcm", ".mrxs", ".vms", ".vmu", ".bif", ".svslide", ".czi")
_TIFF_SUFFIXES = (".tiff", ".tif", ".btf", ".tf2", ".tf8")
IMAGE_SUFFIXES = (".png", ".jpeg", ".jpg", ".bmp", ".webp")
# Compound extensions come first, so that all of ".ome.tif" is removed from a name.
SUFFIXES = (
    *(f".ome{suffix}" for suffix in (*_TIFF_SUFFIXES, ".zarr")),
    *(*_TIFF_SUFFIXES, ".zarr", ".svs", ".ndpi", ".qptiff", ".avs", ".scn"),
    *IMAGE_SUFFIXES,
    *_VENDOR_SUFFIXES,
)
# The TIFF or JPEG inside some of these is only a preview, so they are rejected by extension.
_UNSUPPORTED_FORMATS = {
    "Olympus VSI": (".vsi", ".ets"),
    "Olympus OIR": (".oir",),
    "Philips iSyntax": (".isyntax", ".i2syntax"),
    "KFBIO KFB": (".kfb",),
    "Sqray SDPC": (".sdpc",),
    "Motic MDS": (".mds", ".mdsx"),
    "Hamamatsu NDPIS": (".ndpis",),
    "Aperio AFI": (".afi",),
    "Nikon ND2": (".nd2",),
    "Leica LIF": (".lif",),
    "Zeiss LSM": (".lsm",),
    "Zeiss ZVI": (".zvi",),
    "Imaris IMS": (".ims",),
    "camera raw": (".dng", ".nef", ".nrw", ".cr2", ".arw", ".orf", ".rw2", ".pef"),
}
# A VSI has its own volume header (size 24, version 21321) directly after the TIFF header.
_VSI_SIGNATURE = re.compile(rb"II\*\0.{4}\x18\0IS", re.DOTALL)
_ZARR_METADATA = ("zarr.json", ".zgroup", ".zattrs")
_TIFF_SIGNATURES = (b"II", b"MM")
# With 14 of 16 bits used, no uint8 value exceeds 64. A patch at the level's center is sampled.
_MAX_VALUE_OF_14_BITS, _SAMPLE_RADIUS_PX = 64, 256
_OPEN_LOCK = threading.Lock()


def get_slide_stem(url: str) -> str:
    """Return the file name of `url` without its slide extension."""
    name = storage.get_file_name(url)
    suffix = next((suffix for suffix in SUFFIXES if name.lower().endswith(suffix)), "")
    return name[: len(name) - len(suffix)]


@contextmanager
def convert_read_errors(url: str) -> Iterator[None]:
    """Convert any decoder exception to a one-line SlideError that names `url`."""
    try:
        yield
    except SlideError as error:
        prefix = f"{url}: "
        raise type(error)(prefix + str(error).removeprefix(prefix)) from None
    except WsiError, MemoryError:
        raise
    except Exception as error:
        reason = storage.describe_error(error)
        if not isinstance(error, FileNotFoundError):
            reason = f"cannot be read ({reason}); check the file and your access to it"
        error_type = SlideError
        if storage.is_not_found(error):
            error_type = SlideNotFoundError
        elif storage.is_transient_error(error):
            error_type = SlideUnavailableError
        raise error_type(f"{url}: {reason}") from None


def list_scene_names(url: str) -> list[str]:
    """Return the scene names of `url`, or an empty list if it has only one scan."""
    names = []
    with convert_read_errors(url):
        if _has_suffix(url, ".zarr"):
            from wsi.slides.readers import omezarr

            _stat_zarr_metadata(url)
            names = omezarr.list_scene_names(url)
        elif _has_suffix(url, *_TIFF_SUFFIXES) and _is_tiff(url):
            from wsi.slides.readers import tiff

            names = tiff.list_scene_names(url)
        elif _has_suffix(url, ".czi"):
            from wsi.slides.readers import czi, openslide_formats

            openslide_formats.check_local(url)
            names = czi.list_scene_names(url)
    return names if len(names) > 1 else []


def list_companions(url: str) -> list[str]:
    """Return the other files and directories from which the slide at `url` is read."""
    from wsi.slides.readers import openslide_formats, tiff

    with convert_read_errors(url):
        if _has_suffix(url, *_TIFF_SUFFIXES) and _is_tiff(url):
            return tiff.list_companions(url)
        if is_dicom_file(url):
            return [instance.path for instance in dicom.find_series(url) if instance.path != url]
        return openslide_formats.list_companions(url)


def is_dicom_file(url: str) -> bool:
    """Return whether `url` is a local DICOM file whose extension names no other format."""
    if not storage.is_local(url) or (_has_suffix(url, *SUFFIXES) and not _has_suffix(url, ".dcm")):
        return False
    return os.path.isfile(url) and dicom.has_magic_number(_read_signature(url))


def get_unsupported_format(url: str) -> str | None:
    """Return the name of the unsupported format that the extension of `url` denotes, if any."""
    names = (name for name, suffixes in _UNSUPPORTED_FORMATS.items() if _has_suffix(url, *suffixes))
    return next(names, None)


def get_slide_version(url: str) -> str:
    """Return a cache key that changes when the file or directory at `url` changes."""
    if _has_suffix(url, ".zarr"):
        entries = _stat_zarr_metadata(url)
        # HTTP has no directory listing. In other stores, a chunk added later changes the key.
        if not storage.is_http(url):
            entries = list(storage.list_files_recursively(url).values())
    elif (entry := storage.get_file_info(url))["type"] == "directory":
        entries = list(storage.list_directory(url).values())
    else:
        entries = [entry]
    change_times = [entry.get("created") for entry in entries]
    return storage.compute_digest(f"{compute_metadata_digest(entries)}{change_times}")


def _stat_zarr_metadata(url: str) -> list[Json]:
    """Return the storage entries of the Zarr metadata files at `url`; raise if there are none."""
    files = [f"{url}/{name}" for name in _ZARR_METADATA]
    if entries := [storage.get_file_info(file) for file in files if storage.path_exists(file)]:
        return entries
    storage.get_file_info(url)
    raise SlideError("it has no Zarr metadata; check that it was copied completely")


def open_source(url: str, version: str, scene: str | None = None) -> Source:
    """Open `url` once per process and `version`, so a replaced file is not read by old offsets."""
    with _OPEN_LOCK:
        return _open_cached_source(url, version, scene, repr(storage.get_storage_options()))


@lru_cache(maxsize=16)
def _open_cached_source(url: str, version: str, scene: str | None, storage_options: str) -> Source:
    source = _dispatch_reader(url, scene)
    source.is_remote = not storage.is_local(url)
    if max(source.header.shapes[0]) > limits.SLIDE_SIDE_PX:
        raise SlideError(f"it is over the limit of {limits.SLIDE_SIDE_PX:,} pixels per side")
    if source.bits == 16:
        _check_bit_depth(source)
    return source


# A forked process must not share file positions or event loops with its parent.
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_open_cached_source.cache_clear)


def _dispatch_reader(url: str, scene: str | None) -> Source:
    """Open `url` with the reader that its extension and signature select."""
    from wsi.slides.readers import images, openslide_formats, tiff

    if _has_suffix(url, ".zarr"):
        from wsi.slides.readers import omezarr

        return omezarr.open_source(url, scene)
    is_directory = storage.get_file_info(url)["type"] == "directory"
    prefix = b"" if is_directory else _read_signature(url)
    if is_directory or _has_suffix(url, ".dcm") or is_dicom_file(url):
        return openslide_formats.open_dicom(url, scene)
    if name := "Olympus VSI" if _VSI_SIGNATURE.match(prefix) else get_unsupported_format(url):
        raise SlideError(f"the {name} format is not supported; convert it to OME-TIFF or OME-Zarr")
    if prefix.startswith(_TIFF_SIGNATURES) and not _has_suffix(url, *_VENDOR_SUFFIXES):
        return tiff.open_source(url, scene)
    if _has_suffix(url, ".czi"):
        from wsi.slides.readers import czi

        openslide_formats.check_local(url)
        return czi.open_source(url, scene)
    if _has_suffix(url, *_VENDOR_SUFFIXES):
        return openslide_formats.open_source(url, scene)
    check_no_scene(scene)
    for signature, reader in images.READERS.items():
        if prefix.startswith(signature):
            return images.ImageSource(url, reader)
    raise SlideError(
        f"the file is {'not a slide' if prefix else 'empty'}; use TIFF, SVS, NDPI, OME-Zarr, "
        "DICOM, PNG, JPEG or a format that OpenSlide reads"
    )


def _has_suffix(url: str, *suffixes: str) -> bool:
    return storage.get_file_name(url).lower().endswith(suffixes)


def _is_tiff(url: str) -> bool:
    return storage.get_file_info(url)["type"] != "directory" and _read_signature(url).startswith(
        _TIFF_SIGNATURES
    )


def _read_signature(url: str) -> bytes:
    """Return the first bytes of `url`, enough to contain any format's magic number."""
    return storage.read_ranges(url, [0], [dicom.PREFIX_BYTES])[0]


def _check_bit_depth(source: Source) -> None:
    """Raise if 16-bit brightfield samples use at most 14 bits, which would be read as dark."""
    level = len(source.header.shapes) - 1
    height, width = source.header.shapes[level]
    center_box = Box(0, 0, 1, 1).translate(height // 2, width // 2).expand(_SAMPLE_RADIUS_PX)
    rgb = source.read(level, center_box & Box(0, 0, height, width))
    # Unlike fluorescence, brightfield is bright in every channel relative to its maximum.
    if 0 < rgb.max() <= _MAX_VALUE_OF_14_BITS and np.median(rgb.min(2)) >= rgb.max() / 3:
        raise SlideError(
            "its 16-bit samples use 14 bits or fewer, and it does not declare how many are "
            "significant; save it with 8 bits, or as OME-TIFF with SignificantBits"
        )
