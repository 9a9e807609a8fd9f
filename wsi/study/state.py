"""A snapshot of a study: its registered slides and the current record of each analysis."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import wsi
from wsi import storage
from wsi.study.corrections.log import CorrectionBatch, CorrectionLog
from wsi.study.dependencies import DRAWINGS_NAME, DependencyGraph
from wsi.study.index import Collection
from wsi.study.records import Document, RecipeRecord, Record, SlideRecord
from wsi.study.store import CollectionName, RecordKey, Store

# Attempts are read first, because a result is stored before its attempt is deleted.
_DOCUMENT_TYPES: dict[CollectionName, type[Document]] = {
    "attempts": Record,
    "records": Record,
    "slides": SlideRecord,
    "recipes": RecipeRecord,
    "corrections": CorrectionBatch,
}
_log = logging.getLogger("wsi")

type Collections = dict[CollectionName, Collection[Any]]


@dataclass
class Study:
    store: Store
    registry: dict[str, SlideRecord]
    """All slides by name, including unregistered ones."""
    finished_records: dict[RecordKey, Record]
    attempts: dict[RecordKey, Record]
    recipes: dict[str, RecipeRecord]
    correction_log: CorrectionLog = field(default_factory=lambda: CorrectionLog({}))
    collections: Collections = field(default_factory=dict)
    """The documents as they were loaded. A later load reads only those that have changed."""
    is_excluded: Callable[[str], bool] | None = None
    """Selects the slides that were not loaded, by casefolded name. None in a complete snapshot."""

    @classmethod
    def load(
        cls,
        store: Store,
        previous: Collections | None = None,
        is_excluded: Callable[[str], bool] | None = None,
    ) -> Self:
        """Load the study in `store`, reusing the unchanged documents of `previous`."""

        def is_record_excluded(name: str) -> bool:
            return bool(is_excluded and is_excluded(name.rpartition(".")[0].casefold()))

        filters = {"slides": is_excluded} | dict.fromkeys(
            ("attempts", "records"), is_excluded and is_record_excluded
        )
        collections: Collections = {}
        for name, document_type in _DOCUMENT_TYPES.items():
            cached = (previous or {}).get(name) or Collection(store, name, document_type)
            collections[name] = cached.refresh_documents(filters.get(name))
        records, recipes = collections["records"].documents, collections["recipes"].documents
        study = cls(
            store,
            {slide.name: slide for slide in collections["slides"].documents.values() if slide},
            _index_records(records),
            _index_records(collections["attempts"].documents),
            {analysis: recipe for analysis, recipe in recipes.items() if recipe},
            CorrectionLog(collections["corrections"].documents),
            collections,
            is_excluded,
        )
        all_records = [*study.finished_records.values(), *study.attempts.values()]
        unbound_records = [record for record in all_records if record.analysis not in study.recipes]
        for record in sorted(unbound_records, key=lambda record: -record.queued):
            study.recipes.setdefault(record.analysis, record.recipe_record)
        for corrupt_name in [key for key, record in records.items() if record is None]:
            study._add_corrupt_record(*corrupt_name.rpartition(".")[::2])
        return study

    def has_changed(self) -> bool:
        """Return whether a document was written or deleted after this snapshot was loaded."""
        return any(
            self.store.get_document_versions(name) != collection.versions
            for name, collection in self.collections.items()
        )

    def write_index(self) -> None:
        """Store the index of each collection that differs from it."""
        assert self.is_excluded is None
        self.collections = {name: item.write_index() for name, item in self.collections.items()}

    @cached_property
    def version(self) -> str:
        """A digest that changes whenever a document is written or deleted."""
        versions = [collection.versions for collection in self.collections.values()]
        return storage.compute_digest(repr(["".join(v) + "".join(v.values()) for v in versions]))

    def _add_corrupt_record(self, slide: str, analysis: str) -> None:
        """Add a failed attempt that reports the corrupt record of `slide` and `analysis`."""
        record_url = self.store.get_state_url("records", f"{slide}.{analysis}.json")
        failed_attempt = Record(
            slide=slide,
            analysis=analysis,
            status="failed",
            error=f"{record_url} is damaged; run the analysis again",
            package_version=wsi.__version__,
            recipe=self.recipes[analysis].recipe if analysis in self.recipes else {},
        )
        self.attempts.setdefault((slide, analysis), failed_attempt)

    @cached_property
    def slides(self) -> dict[str, SlideRecord]:
        """The currently registered slides, by name."""
        for name in sorted({slide for slide, _ in self.finished_records} - self.registry.keys()):
            _log.warning(
                "%s is missing from the slide registry; pass it as an input to restore it", name
            )
        return {
            name: slide_record
            for name, slide_record in sorted(self.registry.items())
            if slide_record.listings
        }

    @property
    def records(self) -> list[Record]:
        """The current result, or else the attempt, of each slide and analysis.

        Corrections are not applied; see `CorrectionOverlay`.
        """
        return self._current_and_outdated_records[0]

    @property
    def outdated_records(self) -> list[Record]:
        """The finished results that `records` omits because a result that they use has changed."""
        return self._current_and_outdated_records[1]

    @cached_property
    def _current_and_outdated_records(self) -> tuple[list[Record], list[Record]]:
        keys = sorted(key for key in self.finished_records | self.attempts if key[0] in self.slides)
        records = {key: self._select_current_record(key) for key in keys}
        outdated_records: list[Record] = []
        while True:
            graph = DependencyGraph(records.values())
            changes = [(r, k) for r in graph.dependents if (k := graph.find_changed_keys(r, self))]
            if not changes:
                return list(records.values()), outdated_records
            for result, changed_keys in changes:
                records[result.slide, result.analysis] = self._mark_outdated(result, changed_keys)
                outdated_records.append(result)

    def _mark_outdated(self, result: Record, changed_keys: list[str]) -> Record:
        """Return the attempt that replaces `result`, or else `result` as waiting."""
        attempt = self.attempts.get((result.slide, result.analysis))
        if attempt and attempt.supersedes(result):
            return attempt
        names = " and ".join(changed_keys).replace(f"/{DRAWINGS_NAME}", "'s drawings")
        warning = f"{result.analysis} is outdated, as {names} changed; run it again, or wsi review"
        return result.to_unfinished().with_changes(warnings=[warning])

    def _select_current_record(self, key: RecordKey) -> Record:
        result, attempt = self.finished_records.get(key), self.attempts.get(key)
        recipe_record = self.recipes.get(key[1]) or RecipeRecord(recipe={})
        recipe = recipe_record.recipe
        is_compatible = result and (
            result.recipe == recipe or not result.recipe_record.find_conflicting_keys(recipe_record)
        )
        needs_replacement = not is_compatible or (
            attempt and attempt.supersedes(result) and not attempt.corrects
        )
        if attempt and attempt.recipe == recipe and needs_replacement:
            return attempt
        if result and is_compatible and _matches_slide(result, self.registry[key[0]]):
            return result
        return (result or self.attempts[key]).to_unfinished()


def _matches_slide(result: Record, slide: SlideRecord) -> bool:
    """Return whether `result` was computed from the current version and pixel size of `slide`."""
    uses_default_mpp = result.measures.get("mpp_source") == "option"
    if not result.revision:
        # Format 1 stored neither a comparable file identity nor the manifest's pixel size.
        return slide.has_content(None)
    mpp = None if uses_default_mpp else result.inputs.get("mpp")
    return slide.version == result.inputs.get("file") and slide.mpp == mpp


def _index_records(records: Mapping[str, Record | None]) -> dict[RecordKey, Record]:
    """Index `records` by (slide, analysis), ignoring renamed copies from file synchronization."""
    return {
        (r.slide, r.analysis): r
        for name, r in records.items()
        if r and name == f"{r.slide}.{r.analysis}"
    }
