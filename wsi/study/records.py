"""The stored documents that describe a study's slides, configurations and results."""

import json
import os
from typing import Any, ClassVar, Literal, Self

import msgspec
from pydantic import BaseModel

from wsi import storage
from wsi.storage.digests import get_prefix
from wsi.types import Json

FORMAT_VERSION = 3
LEGACY_CODE_PREFIX = "legacy:"
"""Marks a digest of user code that cannot be compared with the digests of this release."""


class Document(msgspec.Struct, gc=False):
    """The base class of stored JSON documents. Field names are stored keys.

    Loaded documents share their values, so they are never modified in place. They contain no
    reference cycles, so the garbage collector need not scan them.
    """

    shared_fields: ClassVar[tuple[str, ...]] = ()
    """Large fields that most documents have in common. The index stores each value once."""

    def with_changes(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)

    def to_dict(self) -> Json:
        """Return the fields by name, without converting nested documents."""
        return msgspec.structs.asdict(self)

    @classmethod
    def from_json(cls, value: object) -> Self:
        """Convert the parsed JSON `value`. Raise `ValueError` if it is invalid."""
        return msgspec.convert(value, cls, strict=False, dec_hook=decode_model)

    def to_json(self) -> str:
        # Unlike msgspec's encoder, json preserves NaN and infinity.
        return json.dumps(self, default=encode_model)


def encode_model(model: Document | BaseModel) -> Json:
    """Return the fields of a nested document, or of a pydantic model such as a correction."""
    return model.to_dict() if isinstance(model, Document) else model.model_dump()


def decode_model(model_type: type[BaseModel], value: object) -> BaseModel:
    """Validate `value` as the pydantic model `model_type`."""
    return model_type.model_validate(value)


class FileLocation(Document, kw_only=True):
    """The last known location of an input file."""

    source: str
    """The path or URL, without credentials."""
    address: str
    """A digest of the URL, which distinguishes URLs that differ only in their query."""
    relative: str | None = None
    """The path relative to the output directory, which stays valid if both move together."""

    @classmethod
    def from_url(cls, url: str, output_url: str) -> Self:
        """Return the location of `url` for the study at `output_url`."""
        is_local = storage.is_local(url) and storage.is_local(output_url)
        is_same_drive = is_local and os.path.splitdrive(url)[0] == os.path.splitdrive(output_url)[0]
        relative = os.path.relpath(url, output_url) if is_same_drive else None
        return cls(
            source=storage.redact_urls(url),
            address=storage.compute_url_digest(url),
            relative=relative,
        )

    def is_missing(self) -> bool:
        """Return whether the store is reachable and reports that the file does not exist."""
        try:
            return not storage.path_exists(self.source)
        except Exception:
            return False


class ManifestRow(Document, kw_only=True):
    """A slide's row in one manifest. `manifest` is None if the slide was passed directly."""

    manifest: FileLocation | None = None
    patient: str | None = None
    """Empty if the manifest leaves it blank, and None if it has no such column."""
    mpp: float | None = None
    metadata: dict[str, str] = {}


class SlideRecord(Document, kw_only=True):
    """A slide's entry in the registry, and the only copy of its patient and metadata."""

    format_version: int = FORMAT_VERSION
    name: str
    place: FileLocation
    scene: str | None = None
    stamp: str | None = None
    """A digest of the sizes and timestamps of the slide's files."""
    content: str | None = None
    """A content digest, which is equal for all copies of the slide."""
    is_exhaustive: bool = False
    """`content` covers every byte of the files."""
    initial_content: str | None = None
    """The `content` that results and corrections of formats 1 and 2 refer to."""
    version: str | None = None
    """An identifier that changes whenever the pixels may have changed."""
    listings: list[ManifestRow] = []
    """Manifest rows, oldest first. If empty, the slide is unregistered but keeps its results."""

    def has_content(self, content: str | None) -> bool:
        """Return whether `content` identifies the slide's current pixels.

        Format 1 stored no `content`, and format 2 only its prefix.
        """
        if self.content in (None, content):
            return True
        is_unchanged = self.initial_content in (None, self.content)
        return is_unchanged and content in (None, get_prefix(self.content))

    def matches_digest(self, content: str) -> bool:
        """Return whether the newly computed digest `content` matches the stored digest."""
        return self.content in (None, content, get_prefix(content))

    def can_verify_result(self, result: Record) -> bool:
        """Return whether equal versions prove that `result` was made from the current pixels."""
        is_same_file = self.stamp and get_prefix(self.stamp) == get_prefix(result.file_stamp)
        return self.is_exhaustive or bool(is_same_file)

    @property
    def patient(self) -> str | None:
        for row in reversed(self.listings):
            if row.patient is not None:
                return row.patient or None
        return None

    @property
    def mpp(self) -> float | None:
        """The pixel size in µm that overrides the value in the file."""
        for row in reversed(self.listings):
            if row.mpp:
                return row.mpp
        return None

    @property
    def metadata(self) -> dict[str, str]:
        return {key: value for row in self.listings for key, value in row.metadata.items()}


class StoredFile(Document, kw_only=True):
    """A published output file, with the digests of its content and its metadata."""

    path: str
    """The name in the output directory. It has a ``.new`` infix if a user's file conflicts."""
    digest: str | None = None
    stamp: str | None = None


class Outcome(Document, kw_only=True):
    """The values that a reduce step returns for the cohort tables."""

    measures: Json = {}
    tables: dict[str, list[Json]] = {}
    warnings: list[str] = []
    row_warnings: list[str] = []
    """Those `warnings` that summarize rows, and are computed again after corrections."""
    patient_details: dict[str, list[dict[str, str]]] = {}
    """The additional columns of the TMA map, by patient."""
    cores: dict[str, Json] = {}
    """The `x`, `y`, `diameter_px`, `missing` and `needs_review` of each TMA core, by name."""
    unapplied: dict[str, str] = {}
    """The reason for each inapplicable correction, by correction id."""
    quality: dict[str, float] = {}
    """The slide's focus and stain columns, which are the same for every analysis."""
    pooling_values: list[Json] = []
    """Values that only `Analysis.pool` receives: one dict per row, or one for `measures`."""


class RecipeRecord(Document, kw_only=True):
    """The parameters and models that an output directory requires for one analysis."""

    format_version: int = FORMAT_VERSION
    recipe: Json
    default_keys: list[str] = []
    """The keys of `recipe` that the user did not set. Their values may differ between releases."""

    def find_conflicting_keys(self, other: RecipeRecord) -> list[str]:
        """Return the recipe keys that differ from `other` by a user's choice, not by release."""
        if self.recipe == other.recipe:
            return []
        explicit_keys = (self.recipe.keys() - self.default_keys) | (
            other.recipe.keys() - other.default_keys
        )
        return [
            key
            for key in sorted(explicit_keys)
            if _values_conflict(self.recipe.get(key), other.recipe.get(key))
        ]


def _values_conflict(first: object, second: object) -> bool:
    legacy_count = sum(str(value).startswith(LEGACY_CODE_PREFIX) for value in (first, second))
    is_comparable = legacy_count != 1 or None in (first, second)
    return is_comparable and first != second


class Record(Outcome, kw_only=True):
    """The finished result or the unfinished run (attempt) of one analysis on one slide."""

    shared_fields: ClassVar = ("recipe", "default_keys", "methods")

    format_version: int = FORMAT_VERSION
    slide: str
    analysis: str
    declared: bool = False
    """True for a registered analysis, False for a user function."""
    status: Literal["waiting", "running", "done", "failed"] = "waiting"
    error: str | None = None
    error_code: Literal["not_found", "unavailable"] | None = None
    package_version: str
    revision: int = 0
    recipe: Json
    """Parameters and model hashes."""
    default_keys: list[str] = []
    file_stamp: str | None = None
    """The slide's `stamp` when it was analyzed."""
    inputs: Json = {}
    """The slide version, pixel size, digests of the region and TMA map, and correction ids."""
    given: dict[str, str] = {}
    """The names of the stored copies of the region, TMA map and core files, by role."""
    uses: dict[str, str] = {}
    """The digests of the upstream result files that the analysis read; see `dependencies`."""
    files: dict[str, StoredFile] = {}
    has_page: bool = False
    methods: str = ""
    """The methods text of the HTML page."""
    replaces: float | None = None
    """Attempts only: the `finished` time of the result that this attempt replaces."""
    corrects: bool = False
    """Attempts only: True if only corrections or upstream results changed."""
    interrupted: bool = False
    """Attempts only: True if the run was stopped. The partial results are preserved."""
    rerun: str | None = None
    """Attempts only: a unique key that prevents the reuse of earlier partial results."""
    patients: list[str] = []
    """Attempts only: the patients in the slide's TMA map."""
    parts: str | None = None
    n_parts: int = 0
    queued: float = 0
    started: float | None = None
    finished: float | None = None

    @property
    def recipe_record(self) -> RecipeRecord:
        return RecipeRecord(recipe=self.recipe, default_keys=self.default_keys)

    @property
    def method_key(self) -> str:
        """A key that is equal for the results of one analysis that may be pooled."""
        return json.dumps([self.revision, self.recipe], sort_keys=True)

    @property
    def rows(self) -> list[Json]:
        """The rows of all tables, one per core, region or specimen."""
        return [row for table in self.tables.values() for row in table]

    @property
    def edit_ids(self) -> list[str]:
        """The ids of the corrections with which the result was computed."""
        return list(self.inputs.get("corrections", ()))

    def supersedes(self, result: Record | None) -> bool:
        """Return whether this attempt is newer than `result`, the slide's finished record."""
        return result is None or self.replaces == result.finished

    def to_unfinished(self) -> Record:
        """Return a copy with the status ``waiting`` and without results."""
        cleared_fields: Json = Outcome().to_dict() | {
            "files": {},
            "has_page": False,
            "error": None,
            "error_code": None,
            "interrupted": False,
        }
        patients = {row.get("patient") for row in self.rows}
        return self.with_changes(
            **cleared_fields,
            status="waiting",
            patients=self.patients or sorted(filter(None, patients)),
        )
