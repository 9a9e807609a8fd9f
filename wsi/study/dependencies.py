"""The dependencies between results, which `Record.uses` lists with their digests.

A key is a file name for a result of the same slide, and ``SLIDE/FILE`` for another slide.
"""

from collections.abc import Collection
from typing import TYPE_CHECKING

from wsi import storage
from wsi.declarations import REGION_EDIT_KINDS
from wsi.io.edits import Edits
from wsi.study.records import Record

if TYPE_CHECKING:
    from wsi.study.state import Study

DRAWINGS_NAME = ".drawings"
"""Stands for the regions drawn on a slide, as if they were a file."""


def format_key(slide: str, source_slide: str, file_name: str) -> str:
    """Return the key by which a result of `slide` refers to `file_name` of `source_slide`."""
    return file_name if source_slide == slide else f"{source_slide}/{file_name}"


def parse_key(slide: str, key: str) -> tuple[str, str]:
    """Return the slide name and the file name to which `key` of a result of `slide` refers."""
    source_slide, _, file_name = key.rpartition("/")
    return source_slide or slide, file_name


def get_drawings(study: Study, slide: str) -> Edits:
    """Return the regions and exclusions that were drawn on `slide` in the viewer."""
    return study.correction_log.get_active_edits(study.registry[slide], REGION_EDIT_KINDS)


def compute_drawings_digest(study: Study, slide: str) -> str:
    """Return the digest of `DRAWINGS_NAME` of `slide`."""
    return storage.compute_digest(repr(list(get_drawings(study, slide))))


class DependencyGraph:
    """The dependencies among `records`, which has at most one per slide and analysis."""

    def __init__(self, records: Collection[Record]) -> None:
        self.dependents = [record for record in records if record.uses and record.status == "done"]
        slides = {parse_key(r.slide, key)[0] for r in self.dependents for key in r.uses}
        self._writers: dict[tuple[str, str, str], Record] = {}
        for record in records if slides else ():
            for name, file in record.files.items() if record.slide in slides else ():
                self._writers[record.slide, name, file.digest or ""] = record

    def _find_writer(self, record: Record, key: str) -> Record | None:
        return self._writers.get((*parse_key(record.slide, key), record.uses[key]))

    def find_sources(self, record: Record) -> list[Record]:
        """Return the results whose files `record` uses."""
        writers = (self._find_writer(record, key) for key in record.uses)
        return list({id(writer): writer for writer in writers if writer}.values())

    def find_changed_keys(self, record: Record, study: Study) -> list[str]:
        """Return the keys of `record.uses` whose files have changed or are no longer current."""

        def is_current(key: str) -> bool:
            slide, file_name = parse_key(record.slide, key)
            if study.is_excluded and study.is_excluded(slide.casefold()):
                return True
            if file_name == DRAWINGS_NAME and slide in study.slides:
                return compute_drawings_digest(study, slide) == record.uses[key]
            return self._find_writer(record, key) is not None

        return [key for key in record.uses if not is_current(key)]
