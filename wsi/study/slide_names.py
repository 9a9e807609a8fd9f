"""Assignment of directory names to slides, and lookup of slides by name or path."""

import difflib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import count

from wsi import storage
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput
from wsi.study.state import Study
from wsi.types import Location


def make_directory_name(entry: SlideInput) -> str:
    """Return a portable directory name for `entry` that differs from those of the cohort files."""
    stem = re.sub(r"[\x00-\x1f/\\?*\ud800-\udfff]", "_", entry.stem)
    stem = stem.strip(". ").encode()[:180].decode(errors="ignore") or "slide"
    return stem + "_" * stem.casefold().endswith((".csv", ".html"))


def find_ambiguous_stems(entries: Sequence[SlideInput]) -> set[str]:
    """Return the casefolded stems that several files of `entries` have.

    Scenes are ignored, because a shard does not list those of the other shards' files.
    """
    stem_by_url = {entry.url: get_file_stem(entry) for entry in entries}
    return {stem for stem, file_count in Counter(stem_by_url.values()).items() if file_count > 1}


def get_file_stem(entry: SlideInput) -> str:
    """Return the casefolded directory name of the file of `entry`, without its scene."""
    return make_directory_name(replace(entry, scene=None) if entry.scene else entry).casefold()


def generate_names(entry: SlideInput, ambiguous_stems: Collection[str]) -> Iterator[str]:
    """Yield the stem of `entry` unless it is ambiguous, then the stem with a digest of the path."""
    stem = make_directory_name(entry)
    if not ambiguous_stems or get_file_stem(entry) not in ambiguous_stems:
        yield stem
    for attempt in count():
        yield f"{stem}-{storage.compute_url_digest(entry.url)[:8]}{attempt or ''}"


def predict_names(entries: Sequence[SlideInput]) -> list[str]:
    """Return the name that each of `entries` would get in a new study."""
    ambiguous_stems = find_ambiguous_stems(entries)
    return [next(generate_names(entry, ambiguous_stems)) for entry in entries]


class SlideLookup:
    """Finds the slides of `study` in constant time per query."""

    def __init__(self, study: Study) -> None:
        self._study = study
        names = (*study.registry, *(name for name, _ in study.finished_records))
        # No two names of a study differ only in letter case.
        self._name_by_key = {name.casefold(): name for name in names}

    @cached_property
    def _names_by_location(self) -> dict[tuple[str, str], list[str]]:
        names = defaultdict(list)
        for slide in self._study.registry.values():
            names["address", slide.place.address].append(slide.name)
            names["file", storage.get_file_name(slide.place.source)].append(slide.name)
        return dict(names)

    def find_names(self, query: Location) -> list[str]:
        """Return the names of the slides whose name, path or unique file name is `query`."""
        text = os.fspath(query)
        if name := self._name_by_key.get(text.casefold()):
            return [name]
        address = storage.compute_url_digest(storage.resolve_location(text))
        by_path = self._names_by_location.get(("address", address), [])
        by_file = self._names_by_location.get(("file", text), [])
        if not by_path and len(by_file) != 1:
            names = self._name_by_key.values()
            suggestions = ", ".join(by_file or difflib.get_close_matches(text, names, 5, 0))
            raise UsageError(
                f"no slide is named {storage.redact_urls(text)!r}; the nearest are {suggestions}"
            )
        return by_path or by_file
