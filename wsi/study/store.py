"""Access to the documents in an output directory, which contains the state of every run.

OUT/NAME/...                          results, and in export/ the same in other formats
OUT/.wsi/slides/NAME.json             the slide registry
OUT/.wsi/recipes/ANALYSIS.json        the parameters and models that this directory requires
OUT/.wsi/records/NAME.ANALYSIS.json   a finished result; replaced only by another finished result
OUT/.wsi/attempts/NAME.ANALYSIS.json  work that is waiting, running or has failed
OUT/.wsi/corrections/                 review decisions and edits; append-only
OUT/.wsi/index/                       a compacted copy of each of the five collections above
OUT/.wsi/drafts/                      unsaved marks of validation fields
OUT/.wsi/leaders/                     which shard of an array job registers all of its slides
OUT/.wsi/given/NAME/, models/         copies of input files, for analyzing a slide again
OUT/.wsi/parts/NAME/ANALYSIS/KEY/     partial results of unfinished slides
OUT/.wsi/data-files/ANALYSIS/         paths and digests of the files that user code has read
OUT/.wsi/written/                     a marker for each version of each generated file
OUT/.wsi/inputs/                      images and regions that were passed in memory
OUT/.wsi/set-aside/                   backups of corrupt files that were replaced
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import batched
from typing import Literal, get_args

from wsi import storage
from wsi.errors import UsageError
from wsi.study.document_migration import migrate_document
from wsi.study.records import FORMAT_VERSION, Document, RecipeRecord, Record, SlideRecord
from wsi.types import Json

type CollectionName = Literal["slides", "recipes", "records", "attempts", "corrections"]
type RecordKey = tuple[str, str]
"""A slide name and an analysis name."""

_DOCUMENTS_PER_BATCH = 1024
COLLECTION_NAMES: tuple[CollectionName, ...] = get_args(CollectionName.__value__)


@dataclass(frozen=True)
class Store:
    """The document store at `url`. A corrupt document reads as missing, so a rerun repairs it."""

    url: str = field(repr=False)

    def get_file_url(self, slide: str, name: str) -> str:
        return f"{self.url}/{slide}/{name}"

    def get_state_url(self, *path: str) -> str:
        return "/".join([self.url, ".wsi", *path])

    def get_parts_url(self, record: Record) -> str:
        return self.get_state_url("parts", record.slide, record.analysis, record.parts or "-")

    def remove_parts(self, record: Record, *, keep_current: bool = False) -> None:
        """Delete the partial results of the slide and analysis of `record`.

        With `keep_current`, preserve those under the key `record.parts`.
        """
        directory = self.get_state_url("parts", record.slide, record.analysis)
        if not keep_current:
            return storage.remove_path(directory)
        with storage.convert_storage_errors(self.url):
            outdated_keys = storage.list_directory(directory).keys() - {record.parts}
        for key in outdated_keys:
            storage.remove_path(f"{directory}/{key}")

    def get_document_versions(self, collection: str) -> dict[str, str]:
        """Return a token that changes with each write, for each document of `collection`."""
        with storage.convert_storage_errors(self.url):
            try:
                versions = storage.list_file_versions(self.get_state_url(collection))
            except NotADirectoryError:
                raise UsageError(f"{self.url} is a file; expected an output directory") from None
        return {
            name.removesuffix(".json"): version
            for name, version in versions.items()
            if name.endswith(".json") and not name.startswith(".")
        }

    def read_content(self, collection: str, name: str) -> bytes:
        """Return the bytes of document `name`, which are empty if it is missing."""
        with storage.convert_storage_errors(self.url):
            try:
                return storage.read_file(self.get_state_url(collection, f"{name}.json"))
            except FileNotFoundError:
                return b""

    def read_document(self, collection: str, name: str) -> Json | None:
        """Return the JSON of document `name` without migration, or None if missing or corrupt."""
        return self._parse_json(self.read_content(collection, name))

    def _parse_json(self, content: bytes) -> Json | None:
        try:
            document = dict(json.loads(content))
            is_newer_format = document.get("format_version", 0) > FORMAT_VERSION
        except ValueError, TypeError:
            return None
        if is_newer_format:
            raise UsageError(
                f"{self.url} has format {document['format_version']}, "
                f"but this release reads formats up to {FORMAT_VERSION}; upgrade wsi"
            )
        return document

    def load_document[D: Document](
        self, document_type: type[D], collection: str, name: str
    ) -> D | None:
        """Return document `name`, migrated and validated, or None if it is missing or corrupt."""
        return self._parse_document(document_type, name, self.read_content(collection, name))

    def load_documents[D: Document](
        self, document_type: type[D], collection: str, names: Iterable[str]
    ) -> Iterator[tuple[str, D | None]]:
        """Yield each of `names` with the result of `load_document`."""
        for batch in batched(names, _DOCUMENTS_PER_BATCH, strict=False):
            # Parsing in the threads would make each of their system calls wait for the GIL.
            contents = storage.map_concurrently(partial(self.read_content, collection), batch)
            for name, content in zip(batch, contents, strict=True):
                yield name, self._parse_document(document_type, name, content)

    def _parse_document[D: Document](
        self, document_type: type[D], name: str, content: bytes
    ) -> D | None:
        document = self._parse_json(content)
        try:
            return document_type.from_json(document and migrate_document(document, name))
        except ValueError, TypeError, AttributeError:
            return None

    def write_document(
        self, collection: str, name: str, document: Document, *, overwrite: bool = True
    ) -> bool:
        """Write `document` atomically. Return False if it exists and `overwrite` is False."""
        content = document.to_json()
        # A plug-in's outcome with a value of the wrong type would be unreadable once stored.
        document.from_json(json.loads(content))
        try:
            storage.write_file(
                self.get_state_url(collection, f"{name}.json"), content, overwrite=overwrite
            )
        except FileExistsError:
            return False
        return True

    def remove_document(self, collection: str, name: str) -> None:
        storage.remove_file(self.get_state_url(collection, f"{name}.json"))

    def load_slide_record(self, name: str) -> SlideRecord | None:
        return self.load_document(SlideRecord, "slides", name.casefold())

    def has_document(self, collection: CollectionName, name: str) -> bool:
        """Return whether document `name` exists, even if it is corrupt."""
        with storage.convert_storage_errors(self.url):
            return storage.path_exists(self.get_state_url(collection, f"{name}.json"))

    def has_slide(self, name: str) -> bool:
        return self.has_document("slides", name.casefold())

    def save_slide_record(self, slide: SlideRecord, *, overwrite: bool = True) -> bool:
        return self.write_document("slides", slide.name.casefold(), slide, overwrite=overwrite)

    def load_recipe_record(self, analysis: str) -> RecipeRecord | None:
        return self.load_document(RecipeRecord, "recipes", analysis)

    def load_record(self, name: str, collection: CollectionName = "records") -> Record | None:
        return self.load_document(Record, collection, name)

    def load_finished_record(self, record: Record) -> Record | None:
        """Return the stored result with the same slide and analysis as `record`, or None."""
        return self.load_record(get_document_name(record))

    def save_record(self, record: Record, *, overwrite: bool = True) -> Record:
        collection = "records" if record.status == "done" else "attempts"
        self.write_document(collection, get_document_name(record), record, overwrite=overwrite)
        return record

    def load_finished_records(self, slide: str) -> list[Record]:
        """Return all finished records of `slide`, including outdated ones."""
        records = (
            self.load_record(f"{slide}.{analysis}")
            for analysis in self.get_document_versions("recipes")
        )
        return [record for record in records if record]


def get_document_name(record: Record) -> str:
    return f"{record.slide}.{record.analysis}"
