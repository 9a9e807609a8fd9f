"""Digests of output files, and the distinction between a corrupt file and an edited one."""

import codecs
from collections.abc import Collection
from pathlib import Path

from wsi import storage
from wsi.io import maps, parquet
from wsi.storage.digests import compute_content_digest


def compute_output_digest(url: str) -> str | None:
    """Return the content digest of `url`, or None if it does not exist.

    The digest of a directory has the form ``DIGEST-FILE_COUNT``.
    """
    try:
        if storage.get_file_info(url)["type"] != "directory":
            return compute_content_digest(url)
        names = [
            name for name in storage.list_files_recursively(url) if not name.endswith(".DS_Store")
        ]
        if not names and not storage.is_local(url):
            # Some object stores, such as SeaweedFS, still list a directory after its deletion.
            return None
        digests = [compute_content_digest(f"{url}/{name}") for name in names]
        return f"{storage.compute_digest(repr([names, digests]))}-{len(names)}"
    except FileNotFoundError:
        return None


def has_missing_files(digest: str, versions: Collection[str]) -> bool:
    """Return whether the directory with `digest` has fewer files than one of `versions`."""
    file_counts = [
        int(number) for version in versions if (number := version.partition("-")[2]).isdecimal()
    ]
    return "-" in digest and int(digest.partition("-")[2]) < max(file_counts, default=0)


def is_corrupt(url: str, replacement: Path | None) -> bool:
    """Return whether the modified output file or Zarr store at `url` is corrupt, not edited.

    `replacement` is the newly generated version, with which truncation is detected.
    """
    if url.endswith(".parquet"):
        return not parquet.is_readable(url)
    if url.endswith(".zarr"):
        return not maps.is_readable(url)
    content = storage.read_file(url)
    is_text = not url.endswith((".jpg", ".gz")) and not content.startswith(codecs.BOM_UTF16)
    if is_text and b"\0" in content:
        return True
    if replacement is None or not replacement.is_file():
        return False
    # Truncation at a line end counts as an edit; truncation within a line is corruption.
    expected = replacement.read_bytes()
    at_line_end = is_text and bool(
        set(expected[len(content) - 1 : len(content) + 1]) & set(b"\r\n")
    )
    return expected.startswith(content) and not at_line_end
