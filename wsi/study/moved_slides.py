"""Matching of files at unknown URLs to registered slides that were moved, copied or renamed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from typing import NamedTuple

from wsi import storage
from wsi.errors import WsiError
from wsi.io.cohort import SlideInput
from wsi.slides.fingerprint import Fingerprint, compute_fingerprint
from wsi.storage.digests import get_prefix
from wsi.study.records import FileLocation, SlideRecord
from wsi.study.slide_names import make_directory_name

type _Keys = Sequence[Hashable]


class NewFile(NamedTuple):
    """An input whose URL is not registered. `fingerprint` is None if it was not read."""

    entry: SlideInput
    location: FileLocation
    fingerprint: Fingerprint | None

    @property
    def content(self) -> str | None:
        return self.fingerprint.content if self.fingerprint else None


def match_moved_slides(
    files: Sequence[NewFile], absent_slides: Collection[SlideRecord]
) -> dict[int, SlideRecord]:
    """Return the slide of each matched file by its index, using the strongest evidence first."""
    if not files:
        return {}
    matcher = _Matcher(files, absent_slides)
    matcher.match_relative_paths()
    matcher.match_stems_and_contents()
    matcher.match_unread_slides()
    matcher.match_renamed_files()
    return matcher.slide_by_index


class _Matcher:
    """Each rule is a hash join, because all files of a cohort may have the same stem."""

    def __init__(self, files: Sequence[NewFile], slides: Collection[SlideRecord]) -> None:
        self.slide_by_index: dict[int, SlideRecord] = {}
        self._files = dict(enumerate(files))
        self._slides = {slide.name: slide for slide in slides}
        self._stems = {
            slide.name: make_directory_name(SlideInput(slide.place.source, scene=slide.scene))
            for slide in slides
        }

    def match_relative_paths(self) -> None:
        self._assign_slides(
            lambda slide, stem: [(stem, slide.place.relative)] if slide.place.relative else [],
            lambda file, stem: [(stem, file.location.relative)],
        )

    def match_stems_and_contents(self) -> None:
        stems = {make_directory_name(file.entry) for file in self._files.values() if file.content}
        unread_slides = [
            s for s in self._slides.values() if not s.content and self._stems[s.name] in stems
        ]
        contents = dict(storage.map_concurrently(_read_content, unread_slides))
        self._assign_slides(
            lambda slide, stem: [(stem, slide.content or contents.get(slide.name))],
            # Format 2 stored only the prefix.
            lambda file, stem: [(stem, c) for c in (file.content, get_prefix(file.content)) if c],
        )

    def match_unread_slides(self) -> None:
        """Match slides without a fingerprint by stem, unless their patients differ."""

        def get_slide_keys(slide: SlideRecord, stem: str) -> _Keys:
            return [] if slide.content else [stem, (stem, slide.patient)]

        def get_file_keys(file: NewFile, stem: str) -> _Keys:
            return [(stem, file.entry.patient), (stem, None)] if file.entry.patient else [stem]

        self._assign_slides(get_slide_keys, get_file_keys, must_be_missing=True)

    def match_renamed_files(self) -> None:
        # Equal format 2 samples do not prove identity, but renaming keeps the modification time.
        def get_slide_keys(slide: SlideRecord, _: str) -> _Keys:
            samples_key = slide.scene, get_prefix(slide.content), slide.stamp
            return [(slide.scene, slide.content), *[samples_key] * bool(slide.stamp)]

        def get_file_keys(file: NewFile, _: str) -> _Keys:
            if not (file.fingerprint and file.content):
                return []
            scene, stamp = file.entry.scene, get_prefix(file.fingerprint.stamp)
            return [(scene, file.content), (scene, get_prefix(file.content), stamp)]

        self._assign_slides(get_slide_keys, get_file_keys, must_be_missing=True)

    def _assign_slides(
        self,
        get_slide_keys: Callable[[SlideRecord, str], _Keys],
        get_file_keys: Callable[[NewFile, str], _Keys],
        *,
        must_be_missing: bool = False,
    ) -> None:
        """Assign to each unmatched file the first unmatched slide that shares a key with it."""
        if not self._files:
            return
        stacks: dict[Hashable, list[SlideRecord]] = defaultdict(list)
        for slide in reversed(self._slides.values()):
            for key in get_slide_keys(slide, self._stems[slide.name]):
                stacks[key].append(slide)
        for index, file in list(self._files.items()):
            for key in get_file_keys(file, make_directory_name(file.entry)):
                while index in self._files and stacks[key]:
                    slide = stacks[key].pop()
                    if slide.name in self._slides and (
                        not must_be_missing or slide.place.is_missing()
                    ):
                        self.slide_by_index[index] = self._slides.pop(slide.name)
                        del self._files[index]


def _read_content(slide: SlideRecord) -> tuple[str, str | None]:
    """Return the name of `slide` and the content digest of its file, or None if unreadable."""
    with suppress(WsiError):
        return slide.name, compute_fingerprint(slide.place.source).content
    return slide.name, None
