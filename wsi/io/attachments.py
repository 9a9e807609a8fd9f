"""Assignment of region, TMA map and core files to the slides of a cohort."""

from collections import Counter
from dataclasses import replace

from wsi import storage
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput, is_directory
from wsi.types import Json, Location


def attach_files(
    entries: list[SlideInput], field_name: str, location: Location | None, suffixes: tuple[str, ...]
) -> list[SlideInput]:
    """Return `entries` with `field_name` set from `location` wherever it is None.

    `location` is one file for one slide, or a directory whose files are matched by stem. A slide
    without a match receives the expected file name, so that its error names the missing file.
    """
    if location is None:
        return entries
    url, option = storage.resolve_location(location), _format_option(field_name)
    unassigned_entries = [entry for entry in entries if getattr(entry, field_name) is None]
    if is_directory(url):
        matches = list_attachments(unassigned_entries, field_name, url, suffixes)
        file_urls = iter([file_url for file_url, _ in matches])
    elif len(unassigned_entries) > 1:
        raise UsageError(
            f"{option} {url} is not a directory, but there are "
            f"{len(unassigned_entries)} slides; pass a directory of files with the slides' stems, "
            f"or a manifest with a {field_name} column"
        )
    else:
        file_urls = iter([url])

    def attach_file(entry: SlideInput) -> SlideInput:
        changes: Json = {field_name: getattr(entry, field_name) or next(file_urls)}
        return replace(entry, **changes)

    return list(map(attach_file, entries))


def list_attachments(
    entries: list[SlideInput], field_name: str, directory: Location, suffixes: tuple[str, ...]
) -> list[tuple[str, bool]]:
    """Return the URL in `directory` of the file of each of `entries`, and whether it exists."""
    url, option = storage.resolve_location(directory), _format_option(field_name)
    stem_counts = Counter(entry.stem.casefold() for entry in entries)
    if duplicate_stems := [stem for stem, count in stem_counts.items() if count > 1]:
        raise UsageError(
            f"{option}: two slides are named {duplicate_stems[0]}; "
            f"use a manifest with a {field_name} column"
        )
    file_names = {name.casefold(): name for name in storage.list_directory(url)}
    if not any(name.endswith(suffixes) for name in file_names):
        raise UsageError(f"{option} {url} contains no file that ends in {', '.join(suffixes)}")
    names = (_match_file_name(entry, suffixes, file_names) for entry in entries)
    return [(f"{url}/{name}", name.casefold() in file_names) for name in names]


def _format_option(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def _match_file_name(
    entry: SlideInput, suffixes: tuple[str, ...], file_names: dict[str, str]
) -> str:
    """Return the name for `entry` in `file_names` (keyed in lower case), or the expected name."""
    stems = [entry.stem] if entry.scene else [entry.stem, storage.get_file_name(entry.url)]
    candidates = [stem + suffix for stem in stems for suffix in suffixes]
    matches = (file_names[name.casefold()] for name in candidates if name.casefold() in file_names)
    return next(matches, candidates[0])
