"""Assignment of the option `roi` to slides: a path, shapes, a result, or a dict of these."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from wsi import storage
from wsi.errors import UsageError
from wsi.io.annotations import annotation_files
from wsi.io.attachments import attach_files, list_attachments
from wsi.io.cohort import SlideInput, is_directory
from wsi.io.sources import Source, is_source_name
from wsi.pipeline import in_memory_inputs

_log = logging.getLogger("wsi")


class RegionOption:
    """The value of `roi`. Shapes in memory are saved in `directory` when they are assigned."""

    def __init__(self, value: Any, directory: str) -> None:
        self._directory = directory
        is_dict = isinstance(value, Mapping)
        self._value: Any = value if is_dict else in_memory_inputs.save_region(value, directory)
        self._is_by_slide = is_dict or (
            value is not None
            and not is_source_name(value)
            and is_directory(storage.resolve_location(self._value))
        )

    def assign_regions(self, entries: Sequence[SlideInput]) -> list[SlideInput]:
        """Return `entries` with regions for those whose manifest rows name none.

        If a directory or dict has none for a slide, its source "roi" has a problem.
        """
        indices = [index for index, e in enumerate(entries) if not (e.roi or e.roi_source)]
        if is_source_name(self._value) and len(indices) < len(entries):
            _log.warning(
                "%d slides take their regions from the manifest's roi column, not from %s",
                len(entries) - len(indices),
                self._value,
            )
        assigned = dict(zip(indices, self._assign_all([entries[i] for i in indices]), strict=True))
        return [assigned.get(index, entry) for index, entry in enumerate(entries)]

    def find_files(self, entries: Sequence[SlideInput]) -> list[str | None]:
        """Return the file that a directory or dict has for each of `entries`, or None."""
        if not (self._is_by_slide and entries):
            return [None] * len(entries)
        return [None if entry.sources else entry.roi for entry in self._assign_all(list(entries))]

    def _assign_all(self, entries: list[SlideInput]) -> list[SlideInput]:
        if isinstance(self._value, Mapping):
            values = _find_dict_values(entries, self._value)
            return list(map(self._assign_value, entries, values, strict=True))
        if is_source_name(self._value):
            return [replace(entry, roi_source=self._value) for entry in entries]
        if not self._is_by_slide:
            return attach_files(entries, "roi", self._value, annotation_files.SUFFIXES)
        matches = list_attachments(entries, "roi", self._value, annotation_files.SUFFIXES)
        return [
            replace(entry, roi=url)
            if exists
            else _add_problem(replace(entry, roi=url), f"{url}: no such file")
            for entry, (url, exists) in zip(entries, matches, strict=True)
        ]

    def _assign_value(self, entry: SlideInput, value: Any) -> SlideInput:
        if value is None:
            return _add_problem(entry, f"the dict roi has no item for {entry.stem!r}")
        if is_source_name(value):
            return replace(entry, roi_source=value)
        location = in_memory_inputs.save_region(value, self._directory)
        return replace(entry, roi=storage.resolve_location(location))


def _find_dict_values(entries: Sequence[SlideInput], items: Mapping[Any, Any]) -> list[Any]:
    """Return the value in `items` for the path, stem or file name of each entry, or None."""
    value_by_key = {_normalize_key(key): value for key, value in items.items() if value is not None}
    keys = [next((k for k in _list_keys(entry) if k in value_by_key), "") for entry in entries]
    for counts in Counter(map(_normalize_key, items)), Counter(filter(None, keys)):
        if repeated_keys := [key for key, count in counts.items() if count > 1]:
            raise UsageError(
                f"the key {repeated_keys[0]!r} of the dict roi matches several slides or items, "
                "ignoring case; use the slides' paths as keys, or a manifest with a roi column"
            )
    return [value_by_key.get(key) for key in keys]


def _list_keys(entry: SlideInput) -> list[str]:
    """Return the keys that select `entry`, in order of precedence."""
    file_name = storage.get_file_name(entry.url)
    keys = [entry.stem] if entry.scene else [entry.url, entry.stem, file_name]
    return [key.casefold() for key in keys]


def _normalize_key(key: Any) -> str:
    if not isinstance(key, str | os.PathLike):
        raise UsageError(f"the keys of the dict roi must be slide names or paths, not {key!r}")
    text = os.fspath(key)
    is_path = "/" in text or os.sep in text
    return (storage.resolve_location(text) if is_path else text).casefold()


def _add_problem(entry: SlideInput, problem: str) -> SlideInput:
    return replace(entry, sources={"roi": Source(problem=problem)})
