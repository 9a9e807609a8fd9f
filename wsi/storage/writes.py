"""Atomic writes and deletion of files."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from wsi.storage import temporary_files
from wsi.storage.access import call_with_retries, convert_storage_errors, map_concurrently
from wsi.storage.reads import list_files_recursively, path_exists
from wsi.storage.urls import is_local


@contextmanager
def write_atomically(url: str, *, overwrite: bool = True) -> Iterator[Path]:
    """Yield a local temporary path, and move the file written there to `url` atomically."""
    directory = Path(url).parent if is_local(url) else Path(tempfile.gettempdir())
    temporary_path = directory / temporary_files.generate_temporary_name()
    try:
        with convert_storage_errors(url):
            directory.mkdir(parents=True, exist_ok=True)
        try:
            yield temporary_path
        except OSError:
            with convert_storage_errors(url):
                raise
        with convert_storage_errors(url):
            _publish_file(temporary_path, url, overwrite)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def _publish_file(temporary_path: Path, url: str, overwrite: bool) -> None:
    """Upload or rename the local file `temporary_path` to `url`."""
    if not is_local(url):
        mode = "overwrite" if overwrite else "create"
        try:
            call_with_retries(
                url,
                lambda file_system, path: file_system.put_file(
                    str(temporary_path), path, mode=mode
                ),
            )
        except OSError:
            # Servers report a failed precondition with different errors.
            if not overwrite and path_exists(url):
                raise FileExistsError(url) from None
            raise
        return
    # A file in a staging directory is flushed by `commit_path`.
    if not temporary_files.is_temporary(Path(url).parent):
        with temporary_path.open("r+b") as file:
            os.fsync(file)
    if not overwrite:
        # Without support for hard links, the existence check and the rename are not atomic.
        with suppress(OSError):
            return os.link(temporary_path, url)
        if os.path.exists(url):
            raise FileExistsError(url)
    os.replace(temporary_path, url)


def write_file(url: str, content: bytes | str, *, overwrite: bool = True) -> None:
    """Write `content` to `url` atomically.

    If the file exists and `overwrite` is false, raise FileExistsError.
    """
    with write_atomically(url, overwrite=overwrite) as temporary_path:
        data = content.encode(errors="replace") if isinstance(content, str) else content
        temporary_path.write_bytes(data)


def remove_file(url: str) -> None:
    """Delete the file at `url`, if it exists, with one request."""
    with convert_storage_errors(url), suppress(FileNotFoundError):
        call_with_retries(url, lambda file_system, path: file_system.rm_file(path))


def remove_path(url: str) -> None:
    """Delete the file or directory at `url`, if it exists. Symbolic links are not followed."""
    with convert_storage_errors(url), suppress(FileNotFoundError):
        if not is_local(url):
            call_with_retries(url, _remove_objects)
        elif os.path.isdir(url) and not os.path.islink(url):
            shutil.rmtree(url)
        else:
            os.remove(url)


def _remove_objects(file_system: Any, path: str) -> None:
    # `rm` would interpret brackets in a slide name as a glob pattern.
    map_concurrently(file_system.rm_file, file_system.find(path))


@contextmanager
def create_staging_directory(url: str) -> Iterator[Path]:
    """Yield a local temporary directory for files that `commit_path` will move below `url`."""
    directory = Path(
        url if is_local(url) else tempfile.gettempdir(), temporary_files.generate_temporary_name()
    )
    with convert_storage_errors(url):
        directory.mkdir(parents=True)
    try:
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def commit_path(temporary_path: Path, url: str, *, may_exist: bool = True) -> None:
    """Replace `url` with `temporary_path`, a file or directory in a staging directory."""
    with convert_storage_errors(url):
        if is_local(url):
            Path(url).parent.mkdir(parents=True, exist_ok=True)
        if temporary_path.is_file():
            _publish_file(temporary_path, url, overwrite=True)
        elif is_local(url):
            with suppress(FileNotFoundError):
                os.rename(url, temporary_path.with_name(temporary_files.generate_temporary_name()))
            try:
                os.rename(temporary_path, url)
            except OSError:
                # A concurrent run of the same job may have committed the directory first.
                if not os.path.isdir(url):
                    raise
        else:
            if may_exist:
                remove_path(url)
            names = list_files_recursively(temporary_path.as_posix())
            map_concurrently(
                lambda name: _publish_file(temporary_path / name, f"{url}/{name}", True), names
            )


def create_file(url: str, content: bytes) -> None:
    """Write `content` to `url`, and create its parent directories.

    Unlike `write_file`, it is neither atomic nor flushed on a disk. It is for files that count only
    once they are committed, or once a later file is written.
    """
    with convert_storage_errors(url):
        if not is_local(url):
            call_with_retries(url, lambda file_system, path: file_system.pipe_file(path, content))
            return
        if not os.path.isdir(directory := os.path.dirname(url)):
            os.makedirs(directory, exist_ok=True)
        with open(url, "wb") as file:
            file.write(content)


def create_empty_file(url: str) -> None:
    """Create an empty file at `url`, and its parent directories."""
    create_file(url, b"")


def remove_stale_files(directory: str) -> None:
    """Delete temporary files of terminated processes from `directory`. Remote URLs are skipped."""
    if not is_local(directory):
        return
    with suppress(OSError):
        for name in os.listdir(directory):
            if name.startswith(".") and temporary_files.is_stale(Path(directory, name)):
                remove_path(f"{directory}/{name}")
