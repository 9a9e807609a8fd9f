"""Make the data files that a user's code reads, such as weights, part of the recipe.

The files are known only once the code has run on a worker. Workers therefore store the digest of
each file under the recipe before they store any result that depends on it. A later run compares
the digests with the files. If one differs, the run gets a new `data_files` value in its recipe,
which makes the stored results and partial results those of another recipe.
"""

import functools
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import CodeType
from typing import Any

from wsi import storage
from wsi.engine import file_access
from wsi.engine.file_access import FileAccesses
from wsi.errors import RunStopped
from wsi.pipeline.job import Job
from wsi.study.store import Store
from wsi.types import Json

_RECIPE_KEY = "data_files"
# Every run rewrites these, so a run that depended on them could never resume.
_COHORT_TABLES = ("summary.csv", "patients.csv")


def update_recipe(job: Job, store: Store, stored_recipe: Json, overwrite: bool) -> list[str]:
    """Set `data_files` in `job.recipe`, and return the paths of the files that have changed.

    A file that only the workers can read counts as changed if `overwrite` is set.
    """
    if not _runs_user_code(job):
        return []
    if _RECIPE_KEY in stored_recipe:
        job.recipe[_RECIPE_KEY] = stored_recipe[_RECIPE_KEY]
    changed_paths: list[str] = []
    while changes := _find_changes(_get_directory(job, store), overwrite):
        changed_paths += changes
        job.recipe[_RECIPE_KEY] = storage.compute_digest(
            json.dumps([job.recipe.get(_RECIPE_KEY), changes])
        )
    return changed_paths


def _find_changes(directory: str, include_missing: bool) -> dict[str, str | None]:
    """Return the current digest of each file that differs from its entry in `directory`."""
    with storage.convert_storage_errors(directory):
        urls = [
            f"{directory}/{n}" for n in sorted(storage.list_directory(directory)) if n[0] != "."
        ]
    changes = {}
    for entry in storage.map_concurrently(_read_entry, urls):
        if entry and entry["digest"]:
            digest = file_access.compute_file_digest(entry["path"])
            if digest != entry["digest"] and (digest or include_missing):
                changes[entry["path"]] = digest
    return changes


def _read_entry(url: str) -> Json | None:
    """Return the `path` and `digest` stored at `url`, or None if they are missing or corrupt."""
    with (
        storage.convert_storage_errors(url),
        suppress(FileNotFoundError, ValueError, KeyError, TypeError),
    ):
        entry = json.loads(storage.read_file(url))
        return {"path": entry["path"], "digest": entry["digest"]}
    return None


def _get_directory(job: Job, store: Store) -> str:
    recipe_digest = storage.compute_digest(
        json.dumps([job.recipe, job.analysis.revision], sort_keys=True)
    )
    return store.get_state_url("data-files", job.analysis.name, recipe_digest)


def _list_user_classes(job: Job) -> list[type]:
    excluded_packages = ("wsi", "abc", "builtins")
    return [c for c in type(job).__mro__ if c.__module__.partition(".")[0] not in excluded_packages]


def _runs_user_code(job: Job) -> bool:
    return bool(job.user_code or _list_user_classes(job))


class DataFileTracker:
    """Stores the digests of the files that the user's code reads in one worker process."""

    def __init__(self, job: Job, store: Store) -> None:
        self._job, self._store = job, store
        self._digests: dict[str, str | None] = {}

    @contextmanager
    def track_accesses(
        self, slide_url: str | None = None, *, rescan: bool = True
    ) -> Iterator[None]:
        """Register the files that the block reads, except the slide at `slide_url`."""
        if not _runs_user_code(self._job):
            yield
            return
        callables = [*self._job.user_code.values(), *_list_user_classes(self._job)]
        entry_points = {code for value in callables for code in _list_entry_points(value)}
        with file_access.record_accesses(entry_points, rescan=rescan) as accesses:
            yield
        # A partial of a native function has no Python frame to inspect.
        for value in callables:
            if isinstance(value, functools.partial) and inspect.isbuiltin(value.func):
                for argument in (*value.args, *value.keywords.values()):
                    accesses.add_read(argument, is_native=True)
        self.register_accesses(accesses, slide_url)

    def register_accesses(self, accesses: FileAccesses, slide_url: str | None = None) -> None:
        """Store the digests of `accesses`. Raise `RunStopped` if one differs from the stored."""
        excluded_paths = {slide_url, *(f"{self._store.url}/{name}" for name in _COHORT_TABLES)}
        for path in list(accesses.read_versions):
            if Path(path).absolute().as_posix() in excluded_paths:
                del accesses.read_versions[path]
        for path, digest in accesses.compute_digests().items():
            if digest is None and path not in accesses.read_versions and path not in self._digests:
                # An output needs an entry only if it is also read.
                self._digests[path] = None
            elif self._digests.get(path, "") != digest:
                is_output = self._digests.get(path, "") is None
                self._digests[path] = self._store_digest(path, None if is_output else digest)

    def _store_digest(self, path: str, digest: str | None) -> str | None:
        """Store `digest`, which is None for an output file, and return the stored value."""
        url = f"{_get_directory(self._job, self._store)}/{storage.compute_digest(path)}.json"
        entry = _read_entry(url)
        if entry is None or (digest is None and entry["digest"]):
            storage.write_file(url, json.dumps({"path": path, "digest": digest}).encode())
            return digest
        if entry["digest"] not in (None, digest):
            raise RunStopped(
                f"{path}, which your code reads, differs from the file that other results in "
                f"{self._store.url} were computed with; restore the file, or pass "
                "overwrite=True"
            )
        return digest if entry["digest"] else None


def _list_entry_points(value: Any) -> list[CodeType]:
    """Return the code objects that can run first when the callable or job class `value` is used."""
    while isinstance(value, functools.partial):
        value = value.func
    functions: list[Any]
    if inspect.isroutine(value):
        functions = [value]
    elif inspect.isclass(value):
        functions = list(vars(value).values())
    else:
        functions = [type(value).__call__]
    return [function.__code__ for function in functions if hasattr(function, "__code__")]
