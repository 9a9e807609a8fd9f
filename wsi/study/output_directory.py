"""Publication of output files. Only generated, unedited files are replaced or deleted.

Before files are published, an empty marker file is created whose name lists their digests. Markers
are append-only, so they remain valid after a crash and with concurrent runs.
"""

import logging
import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import NamedTuple, Self

from wsi import storage
from wsi.storage.digests import compute_metadata_digest
from wsi.storage.streamed_writes import load_digest
from wsi.study.output_integrity import compute_output_digest, has_missing_files, is_corrupt
from wsi.study.records import StoredFile
from wsi.study.store import Store
from wsi.types import Json

_EMPTY_FILE_DIGEST = storage.compute_digest(b"")
_MAX_MARKER_NAME_BYTES = 250
_log = logging.getLogger("wsi")


class _Target(NamedTuple):
    """The name under which a staged file is published, and the content that it replaces."""

    staged_path: Path
    path: str
    digest: str
    existing_digest: str | None


@dataclass(frozen=True)
class OutputDirectory:
    """The root directory of a study, a slide's directory, or a slide's export directory."""

    store: Store
    url: str
    marker_directory: str
    recorded_files: Collection[StoredFile] = ()
    """Files that a record identifies as generated, in case their markers are lost."""
    inputs: Collection[str] = ()
    """The URLs of the call's input files, which are preserved even if they were generated."""

    @classmethod
    def from_cohort(
        cls, store: Store, recorded_files: Collection[StoredFile] = (), inputs: Collection[str] = ()
    ) -> Self:
        return cls(
            store, store.url, store.get_state_url("written", "cohort"), recorded_files, inputs
        )

    @classmethod
    def from_slide(
        cls,
        store: Store,
        slide: str,
        recorded_files: Collection[StoredFile] = (),
        inputs: Collection[str] = (),
    ) -> Self:
        marker_directory = store.get_state_url("written", "slides", slide)
        return cls(store, f"{store.url}/{slide}", marker_directory, recorded_files, inputs)

    @classmethod
    def from_exports(cls, store: Store, slide: str) -> Self:
        return cls(
            store,
            store.get_file_url(slide, "export"),
            store.get_state_url("written", "exports", slide),
        )

    def list_entries(self) -> dict[str, Json]:
        with storage.convert_storage_errors(self.url):
            return storage.list_directory(self.url)

    def publish_files(
        self, staged_paths: Iterable[Path], existing_names: Collection[str] | None = None
    ) -> dict[str, StoredFile]:
        """Move `staged_paths` into this directory, and return their descriptions by file name.

        If a user's file has the same name, the new file is stored as ``STEM.new.SUFFIX``.
        `existing_names` is a listing of this directory, if the caller has just made one.
        """
        with storage.convert_storage_errors(self.url):
            if existing_names is None:
                existing_names = storage.list_names(self.url)
            targets = [self._select_target(path, existing_names) for path in staged_paths]
            self._create_markers((target.path, target.digest) for target in targets)
            for target in targets:
                self._commit_file(target, existing_names)
            # Only a slide's files are verified by their stamps, and the root is slow to list.
            entries = {} if self.url == self.store.url else self.list_entries()
            return {
                name: StoredFile(path=path, digest=digest, stamp=self._compute_stamp(path, entries))
                for name, path, digest in ((t.staged_path.name, t.path, t.digest) for t in targets)
            }

    def _select_target(self, staged_path: Path, existing_names: Collection[str]) -> _Target:
        """Return the first name under which `staged_path` may be published."""
        digest = load_digest(staged_path) or compute_output_digest(staged_path.as_posix())
        assert digest is not None
        for path in generate_file_names(staged_path.name):
            existing_digest = (
                compute_output_digest(self._get_url(path)) if path in existing_names else None
            )
            if existing_digest in (None, digest) or self._can_replace_file(
                path, existing_digest, staged_path
            ):
                break
        return _Target(staged_path, path, digest, existing_digest)

    def _commit_file(self, target: _Target, existing_names: Collection[str]) -> None:
        name, path = target.staged_path.name, target.path
        if target.existing_digest != target.digest:
            storage.commit_path(
                target.staged_path, self._get_url(path), may_exist=path in existing_names
            )
        if path != name:
            _log.warning(
                "%s was created or edited by a user and is preserved; the current version is %s",
                self._get_url(name),
                path,
            )
        copies = {n for n in existing_names if ".new" in n and get_original_name(n) == name}
        self.remove_files(sorted(copies - {name, path}))

    def remove_files(self, paths: Iterable[str]) -> list[str]:
        """Delete the generated, unedited files among `paths`, and return the paths that remain."""
        remaining_paths = []
        with storage.convert_storage_errors(self.url):
            for path in paths:
                digest = compute_output_digest(self._get_url(path))
                if digest and not self._can_replace_file(path, digest):
                    remaining_paths.append(path)
                elif digest:
                    storage.remove_path(self._get_url(path))
        return remaining_paths

    def verify_file(
        self, name: str, file: StoredFile, entries: dict[str, Json]
    ) -> StoredFile | None:
        """Return `file` with its current stamp, or None if it is missing or modified.

        `name` is its default file name, and `entries` is the result of `list_entries`.
        """
        if file.path not in entries or name not in entries:
            return None
        with storage.convert_storage_errors(self.url):
            stamp = self._compute_stamp(file.path, entries)
            if (
                stamp == file.stamp
                or (digest := compute_output_digest(self._get_url(file.path))) == file.digest
            ):
                return file.with_changes(stamp=stamp)
            # An HTML page is rewritten with corrections after its record is stored.
            is_page = name.endswith(".html") and digest in self._list_marked_digests(file.path)
        return file if is_page else None

    def has_content(self, file: StoredFile) -> bool:
        """Return whether `file` exists with its recorded content."""
        with storage.convert_storage_errors(self.url):
            return compute_output_digest(self._get_url(file.path)) == file.digest

    def mark_file(self, path: str) -> None:
        """Record the current content of `path` as generated."""
        if digest := compute_output_digest(self._get_url(path)):
            self._create_markers([(path, digest)])

    def _create_markers(self, paths_and_digests: Iterable[tuple[str, str]]) -> None:
        """Create as few markers ``DIGEST.PATH,DIGEST.PATH`` as the file name limit allows."""
        names: list[str] = []
        for path, digest in paths_and_digests:
            name = f"{digest}.{path}"
            if names and len(f"{names[-1]},{name}".encode()) <= _MAX_MARKER_NAME_BYTES:
                name = f"{names.pop()},{name}"
            names.append(name)
        for name in names:
            storage.create_empty_file(f"{self.marker_directory}/{name}")

    def _list_marked_digests(self, path: str) -> set[str]:
        pattern = re.compile(rf"(?:^|,)([^.,]+)\.{re.escape(path)}(?=,|$)")
        markers = storage.list_names(self.marker_directory)
        return {digest for marker in markers for digest in pattern.findall(marker)}

    def _get_url(self, path: str) -> str:
        return f"{self.url}/{path}"

    def _can_replace_file(
        self, path: str, digest: str | None, replacement: Path | None = None
    ) -> bool:
        """Return whether `path`, whose content has `digest`, may be replaced or deleted.

        A corrupt file is backed up first, because it could be a user's edit.
        """
        if self._get_url(path) in self.inputs:
            return False
        recorded_digests = {file.digest for file in self.recorded_files if file.path == path}
        if digest in recorded_digests:
            return True
        generated_digests = {d for d in recorded_digests if d} | self._list_marked_digests(path)
        if digest in generated_digests:
            return True
        if not generated_digests or digest == _EMPTY_FILE_DIGEST:
            return bool(generated_digests)
        if has_missing_files(digest or "", generated_digests) or is_corrupt(
            self._get_url(path), replacement
        ):
            self._back_up_file(path)
            return True
        return False

    def _back_up_file(self, path: str) -> None:
        """Copy the file or directory `path` to ``.wsi/set-aside/``."""
        source = self._get_url(path)
        target = self.store.get_state_url("set-aside", f"{uuid.uuid4().hex[:8]}-{path}")
        is_directory = storage.get_file_info(source)["type"] == "directory"
        for subpath in (
            [f"/{name}" for name in storage.list_files_recursively(source)]
            if is_directory
            else [""]
        ):
            storage.write_file(target + subpath, storage.read_file(source + subpath))

    def _compute_stamp(self, path: str, entry_by_name: dict[str, Json]) -> str | None:
        if path not in entry_by_name:
            return None
        entry = entry_by_name[path]
        if entry["type"] != "directory":
            return compute_metadata_digest([entry])
        files = entry.get("files") or storage.list_files_recursively(self._get_url(path)).values()
        return compute_metadata_digest(files)


def list_staged_paths(staging_directory: Path) -> list[Path]:
    """Return the entries of `staging_directory` that are to be published."""
    return sorted(path for path in staging_directory.iterdir() if not path.name.startswith("."))


def list_slide_directories(store: Store) -> dict[str, dict[str, Json]]:
    """Return `OutputDirectory.list_entries` of every slide from one recursive listing.

    The entry of a subdirectory contains the entries of its files as ``files``.
    """
    entries_by_slide: dict[str, dict[str, Json]] = defaultdict(dict)
    with storage.convert_storage_errors(store.url):
        files = storage.list_files_recursively(store.url)
    for relative_path, entry in files.items():
        match relative_path.split("/", 2):
            case slide, name:
                entries_by_slide[slide][name] = entry
            case slide, name, _:
                directory = {"type": "directory", "files": []}
                entries_by_slide[slide].setdefault(name, directory).get("files", []).append(entry)
    return entries_by_slide


def generate_file_names(name: str) -> Iterator[str]:
    """Yield `name`, then ``STEM.new.SUFFIX``, ``STEM.new2.SUFFIX`` and so on."""
    stem, _, suffix = name.partition(".")
    yield name
    for attempt in count(1):
        yield f"{stem}.new{attempt if attempt > 1 else ''}.{suffix}"


def get_original_name(path: str) -> str:
    """Return `path` without its ``.new`` infix: ``grades.csv`` for ``grades.new.csv``."""
    stem, *suffixes = path.split(".")
    has_infix = len(suffixes) > 1 and suffixes[0].rstrip("0123456789") == "new"
    return ".".join([stem, *suffixes[has_infix:]])
