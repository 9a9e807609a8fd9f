"""Discovery of DICOM whole-slide series on a local disk. OpenSlide decodes their pixels.

Files are identified by content, because a PACS writes arbitrary names without an extension.
"""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from wsi.errors import SlideError
from wsi.slides.readers.levels import Shape

INDEX_NAME = "DICOMDIR"
PREFIX_BYTES = 132
"""The length of the preamble and the magic number that follows it."""

# Files with these extensions are not probed. A dual-personality DICOM-TIFF is read as TIFF.
_OTHER_SUFFIXES = (".tif", ".tiff", ".svs", ".ndpi", ".png", ".jpg", ".jpeg")
_WHOLE_SLIDE_CLASS_UID = "1.2.840.10008.5.1.4.1.1.77.1.6"
_SHARED_FUNCTIONAL_GROUPS_TAG = 0x52009229


class Instance(NamedTuple):
    """One file of a whole-slide series.

    `shape` is (0, 0) for a label, overview or thumbnail. `spacing_mm` is the pixel spacing along
    x, or 0 if it is unknown.
    """

    path: str
    series_uid: str
    shape: Shape
    spacing_mm: float


class DirectoryContents(NamedTuple):
    """The files of each series, largest level first, and the files with a corrupt header."""

    series: list[list[Instance]]
    corrupt_paths: list[str]

    def group_paths(self) -> list[list[str]]:
        """Return the paths of each series, then each corrupt path as a group of its own."""
        groups = [[instance.path for instance in instances] for instances in self.series]
        return groups + [[path] for path in self.corrupt_paths]


def has_magic_number(prefix: bytes) -> bool:
    """Return whether `prefix`, the first bytes of a file, marks it as DICOM."""
    return prefix[128:PREFIX_BYTES] == b"DICM"


def is_index(path: str) -> bool:
    """Return whether `path` names a DICOMDIR file."""
    return Path(path).name.upper() == INDEX_NAME


def scan_directory(directory: str) -> DirectoryContents:
    """Group the whole-slide files in `directory` by series, recursively if it has a DICOMDIR."""
    instances_by_series = defaultdict(list)
    corrupt_paths = []
    for path in _list_files(directory):
        try:
            if instance := read_instance(path):
                instances_by_series[instance.series_uid].append(instance)
        except SlideError:
            corrupt_paths.append(path)
    series = [
        sorted(instances, key=lambda instance: -instance.shape[1])
        for instances in instances_by_series.values()
        if any(all(instance.shape) for instance in instances)
    ]
    return DirectoryContents(series, corrupt_paths)


def _list_files(directory: str) -> Iterator[str]:
    is_recursive = False
    for parent, directory_names, file_names in os.walk(directory):
        is_recursive = is_recursive or any(map(is_index, file_names))
        visible_names = sorted(name for name in directory_names if not name.startswith("."))
        directory_names[:] = visible_names if is_recursive else []
        for name in sorted(file_names):
            if not name.startswith(".") and not name.lower().endswith(_OTHER_SUFFIXES):
                yield Path(parent, name).as_posix()


def find_series(path: str) -> list[Instance]:
    """Return the files of the slide that `path` names: a directory, a DICOMDIR or any instance.

    The list is empty if there is no whole-slide series.
    """
    is_directory = os.path.isdir(path)
    contents = scan_directory(path if is_directory else os.path.dirname(path))
    series = contents.series
    if not (is_directory or is_index(path)):
        instance = read_instance(path)
        series = [
            files for files in series if instance and files[0].series_uid == instance.series_uid
        ]
    # OpenSlide skips a corrupt file, and would present a reduced level as full resolution.
    if contents.corrupt_paths and len(contents.series) <= 1:
        raise _make_corruption_error(contents.corrupt_paths[0])
    if len(series) > 1:
        names = ", ".join(os.path.basename(files[0].path) for files in series)
        raise SlideError(f"it contains {len(series)} DICOM slides; open one of the files {names}")
    return series[0] if series else []


def group_spacings(instances: Sequence[Instance]) -> dict[Shape, set[float]]:
    """Return the pixel spacings, in mm, that `instances` declare for each level shape."""
    spacings = defaultdict(set)
    for instance in instances:
        if instance.spacing_mm:
            spacings[instance.shape].add(instance.spacing_mm)
    return dict(spacings)


def read_instance(path: str) -> Instance | None:
    """Return the header of `path`, or None if it is not a DICOM whole-slide file."""
    is_readable = os.path.isfile(path) and os.access(path, os.R_OK)
    if not is_readable or not (status := os.stat(path)).st_size:
        if path.lower().endswith(".dcm"):
            raise _make_corruption_error(path)
        return None
    try:
        return _parse_header(path, status.st_size, status.st_ctime_ns)
    except ImportError:
        raise
    except Exception:
        raise _make_corruption_error(path) from None


@lru_cache(maxsize=2**14)
def _parse_header(path: str, size: int, change_time_ns: int) -> Instance | None:
    """Parse the header of `path`. `size` and `change_time_ns` invalidate the cache entry."""
    with open(path, "rb") as file:
        if not has_magic_number(file.read(PREFIX_BYTES)):
            return None
        from pydicom.filereader import read_partial

        file.seek(0)
        # The per-frame groups that follow have an item for every tile.
        dataset = read_partial(file, lambda tag, *_: tag > _SHARED_FUNCTIONAL_GROUPS_TAG)
    if dataset.file_meta.MediaStorageSOPClassUID != _WHOLE_SLIDE_CLASS_UID:
        return None
    series_uid = str(dataset.SeriesInstanceUID)
    if dataset.ImageType[2] != "VOLUME":
        return Instance(path, series_uid, (0, 0), 0)
    spacings = (
        float(measures.PixelSpacing[1])
        for group in dataset.get("SharedFunctionalGroupsSequence", ())
        for measures in group.get("PixelMeasuresSequence", ())
        if measures.get("PixelSpacing")
    )
    shape = int(dataset.TotalPixelMatrixRows), int(dataset.TotalPixelMatrixColumns)
    return Instance(path, series_uid, shape, next(spacings, 0))


def _make_corruption_error(path: str) -> SlideError:
    return SlideError(
        f"the DICOM file {os.path.basename(path)} is unreadable or has a corrupt header; "
        "copy it again or remove it"
    )
