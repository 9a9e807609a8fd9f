"""Selection of the slides in a directory listing, with one URL per multi-file slide."""

import logging
from contextlib import suppress
from functools import cache

from wsi import storage
from wsi.errors import SlideError
from wsi.slides.readers import dicom, formats

_log = logging.getLogger("wsi")


def select_slides(types_by_url: dict[str, str]) -> list[str]:
    """Return the slides among the files and directories of a listing, and log the others."""
    slide_by_file: dict[str, str] = {}

    @cache
    def map_dicom_files(directory: str) -> dict[str, str]:
        # A DICOMDIR in a parent directory has already assigned the files below it.
        pairs = _map_dicom_files(directory).items()
        return {path: slide_by_file.setdefault(path, slide_url) for path, slide_url in pairs}

    slide_urls: dict[str, None] = {}
    skipped_names = []
    for url, file_type in types_by_url.items():
        directory, _, name = url.rpartition("/")
        dicom_slides = map_dicom_files(directory)
        if name.startswith("."):
            urls = []
        elif file_type == "directory" and not name.lower().endswith(formats.SUFFIXES):
            urls = list(map_dicom_files(url).values())
        elif dicom.is_index(url):
            urls = list(dicom_slides.values())
        elif url in slide_by_file:
            urls = [slide_by_file[url]]
        elif directory in dicom_slides.values() or name.lower().endswith(".dcm"):
            urls = []  # Other DICOM objects, or snapshots saved beside the pyramid.
        else:
            urls = [url] if name.lower().endswith(formats.SUFFIXES) else []
        slide_urls |= dict.fromkeys(urls)
        if not urls:
            format_name = formats.get_unsupported_format(url)
            reason = f" ({format_name} is not supported)" if format_name else ""
            skipped_names.append(name + "/" * (file_type == "directory") + reason)
    if skipped_names:
        _log.warning("Skipped files that are not slides: %s", ", ".join(skipped_names))
    return list(map(storage.bind_credentials, _remove_companions(list(slide_urls))))


def _map_dicom_files(directory: str) -> dict[str, str]:
    """Map each DICOM file of a slide in `directory` to the URL of that slide.

    The URL is `directory` if it contains no other slide, and otherwise the full-resolution file.
    """
    names = [name for name in storage.list_directory(directory) if not name.startswith(".")]
    if not storage.is_local(directory):
        urls = [f"{directory}/{name}" for name in names if name.lower().endswith(".dcm")]
        return dict.fromkeys(urls, urls[0]) if urls else {}
    contents = dicom.scan_directory(directory)
    slide_by_file = {path: paths[0] for paths in contents.group_paths() for path in paths}
    has_other_slides = any(
        name.endswith(formats.SUFFIXES) and not name.endswith((".dcm", *formats.IMAGE_SUFFIXES))
        for name in map(str.lower, names)
    )
    if len(contents.series) != 1 or has_other_slides:
        return slide_by_file
    return dict.fromkeys(slide_by_file, directory)


def _remove_companions(urls: list[str]) -> list[str]:
    """Keep one URL per multi-file slide: the first file of an OME-TIFF, or the index of a VMS."""

    def find_companions(url: str) -> list[str]:
        name = storage.get_file_name(url).lower()
        with suppress(SlideError):
            if ".ome." in name or name.endswith((".vms", ".vmu")):
                return formats.list_companions(url)
        return []

    excluded_urls: set[str] = set()
    for url, companions in zip(urls, storage.map_concurrently(find_companions, urls), strict=True):
        if url not in excluded_urls:
            excluded_urls.update(companions)
    return [url for url in urls if url not in excluded_urls]
