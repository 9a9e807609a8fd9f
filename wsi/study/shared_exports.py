"""Export directories with one file per slide: ``OUT/export/TABLE.FORMAT/SLIDE.h5``.

These directories grow with the study, so an operation on one slide never lists them.
"""

from collections.abc import Container
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path
from typing import Self

from wsi import storage
from wsi.study.output_directory import OutputDirectory, generate_file_names
from wsi.study.store import Store

_ROOT_NAME = "export"


@dataclass(frozen=True, kw_only=True)
class SharedExportDirectory(OutputDirectory):
    """One slide's view of a directory that contains a file for each slide."""

    file_name: str

    @classmethod
    def from_name(cls, store: Store, name: str, slide: str) -> Self:
        """Return the view of `slide` on the directory `name`, which is ``TABLE.FORMAT``."""
        marker_directory = OutputDirectory.from_exports(store, slide).marker_directory
        url = f"{store.url}/{_ROOT_NAME}/{name}"
        return cls(store, url, marker_directory, file_name=f"{slide}.h5")

    def publish_file(self, staged_path: Path) -> str:
        """Move `staged_path`, which is named `file_name`, into the directory; return its URL."""
        with storage.convert_storage_errors(self.url):
            existing_names = self.list_slide_files()
            target = self._select_target(staged_path, existing_names)
            self._create_markers([(target.path, target.digest)])
            self._commit_file(target, existing_names)
        return self._get_url(target.path)

    def list_slide_files(self) -> list[str]:
        """Return `file_name` if it exists, and the ``.new`` names that were used in its place."""
        with storage.convert_storage_errors(self.url):
            names = generate_file_names(self.file_name)
            return list(takewhile(lambda name: storage.path_exists(self._get_url(name)), names))


def remove_shared_exports(
    store: Store, slide: str, table_names: Container[str] | None = None
) -> list[str]:
    """Delete the files of `slide` that were exported from `table_names`, or from any table.

    Return the URLs of the files that remain because the user created or edited them.
    """
    with storage.convert_storage_errors(store.url):
        directory_names = storage.list_names(f"{store.url}/{_ROOT_NAME}")
    remaining_urls = []
    for name in sorted(directory_names):
        if table_names is None or name.partition(".")[0] in table_names:
            directory = SharedExportDirectory.from_name(store, name, slide)
            remaining_paths = directory.remove_files(directory.list_slide_files())
            remaining_urls += [f"{directory.url}/{path}" for path in remaining_paths]
    return remaining_urls
