"""Fingerprints that identify a slide's pixels at any location.

Compressed slides are identified by samples of their bytes and by the compressed size of every tile,
which depends on the tile's pixels. All other slides are read completely.
"""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import Any, NamedTuple

from wsi import storage
from wsi.slides.readers import formats
from wsi.storage.digests import compute_content_digest, compute_metadata_digest, has_validator
from wsi.types import Json

_SMALL_FILE_BYTES = 8 * 2**20
_SAMPLE_COUNT, _SAMPLE_BYTES = 16, 2**15
_ZARR_METADATA_FILES = ("zarr.json", ".zattrs", ".zarray", ".zgroup")
_ZARR_COMPRESSOR = re.compile(rb'"(blosc|zstd|gzip|zlib|lz4|bz2|lzma|imagecodecs\w+)"')
# A web server cannot list chunks, so each one costs a request.
_MAX_HTTP_CHUNKS_PER_LEVEL = 1024
# Chunks that a codec could not compress all have the same, maximum size.
_MAX_EQUAL_LARGEST_CHUNKS = 4
_DICOM_SEQUENCE_DELIMITER = b"\xfe\xff\xdd\xe0\0\0\0\0"
_FILE_MANAGER_FILE = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini")
_MIRAX_TILE_FILE = re.compile(r"Data\d+\.dat")


class Fingerprint(NamedTuple):
    """The identity of a slide's files.

    Both digests have the form ``PREFIX-SUFFIX``; format 2 stored only the prefix.
    """

    stamp: str | None
    """Sizes and modification times or ETags, then inode change times. None if unavailable."""
    content: str | None
    """Samples, then tile sizes or all bytes. None if `stamp` was known and nothing was read."""
    is_exhaustive: bool = False
    """`content` covers every byte."""


def compute_fingerprint(url: str, known_stamp: str | None = None) -> Fingerprint:
    """Return the fingerprint of the slide at `url`. If it has `known_stamp`, no pixels are read."""
    with formats.convert_read_errors(url):
        if _is_http_zarr(url):
            return _compute_http_zarr_fingerprint(url, known_stamp)
        files = _list_files(url)
        # The prefixes must equal those of format 2, which ignored the rest of a DICOM series.
        prefix_files = {url: files[url]} if formats.is_dicom_file(url) else files
        stamp = _compute_stamp(files, prefix_files)
        if stamp and stamp == known_stamp:
            return Fingerprint(stamp, None)
        sizes = _get_sizes(files)
        samples_digest = _compute_samples_digest(_get_sizes(prefix_files))
        if sum(sizes.values()) <= _SMALL_FILE_BYTES and prefix_files == files:
            return Fingerprint(stamp, samples_digest, is_exhaustive=True)
        digest, is_exhaustive = _compute_pixel_digest(url, sizes)
        return Fingerprint(stamp, f"{samples_digest}-{digest}", is_exhaustive)


def compute_file_stamp(url: str, file_info: Json) -> str | None:
    """Return the stamp that the slide at `url` has if it consists of only the file `file_info`."""
    # Another file can join a DICOM series without changing this one.
    if file_info["type"] != "file" or formats.is_dicom_file(url):
        return None
    return _compute_stamp({url: file_info}, {url: file_info})


def _list_files(url: str) -> dict[str, Json]:
    """Return the fsspec entry of every file of the slide, by URL."""
    files: dict[str, Json] = {}
    for part_url in (url, *formats.list_companions(url)):
        entry = storage.get_file_info(part_url)
        if entry["type"] == "directory":
            files |= {
                f"{part_url}/{name}": e
                for name, e in storage.list_files_recursively(part_url).items()
            }
        else:
            files[part_url] = entry
    return {
        file_url: entry
        for file_url, entry in files.items()
        if file_url == url or not _FILE_MANAGER_FILE.fullmatch(storage.get_file_name(file_url))
    }


def _get_sizes(files: dict[str, Json]) -> dict[str, int]:
    return {url: entry["size"] or 0 for url, entry in files.items()}


def _compute_stamp(files: dict[str, Json], prefix_files: dict[str, Json]) -> str | None:
    entries = prefix_files.values()
    if not all(map(has_validator, entries)):
        return None
    # A program can restore the modification time of a file, but not its inode change time.
    change_times = [entry.get("created") for url, entry in files.items() if storage.is_local(url)]
    return f"{compute_metadata_digest(entries)}-{storage.compute_digest(repr(change_times))}"


def _compute_samples_digest(sizes: dict[str, int], *extra_digests: str) -> str:
    """Return the digest of `sizes` and of evenly spaced samples. Stored studies depend on it."""
    urls = list(sizes)
    if sum(sizes.values()) > _SMALL_FILE_BYTES:
        urls = urls[:: math.ceil(len(urls) / _SAMPLE_COUNT)]
    samples = storage.map_concurrently(lambda url: _sample_file(url, sizes[url]), urls)
    return storage.compute_digest(repr([list(sizes.values()), [*samples, *extra_digests]]))


def _sample_file(url: str, size: int) -> str:
    if size <= _SMALL_FILE_BYTES:
        return storage.compute_digest(storage.read_file(url) if size else b"")
    starts = [(size - _SAMPLE_BYTES) * i // (_SAMPLE_COUNT - 1) for i in range(_SAMPLE_COUNT)]
    stops = [start + _SAMPLE_BYTES for start in starts]
    return storage.compute_digest(b"".join(storage.read_ranges(url, starts, stops)))


def _compute_pixel_digest(url: str, sizes: dict[str, int]) -> tuple[str, bool]:
    """Return a digest that depends on every tile, and whether it covers every byte."""
    metadata = [storage.read_file(file_url) for file_url in sizes if _is_zarr_metadata(file_url)]
    if _has_compressed_chunks(metadata, list(sizes.values())):
        paths = [file_url.removeprefix(url) for file_url in sizes]
        return storage.compute_digest(repr([metadata, paths])), False

    def compute_file_digest(file_url: str) -> tuple[str, bool]:
        size = sizes[file_url]
        if size <= _SMALL_FILE_BYTES:
            return _sample_file(file_url, size), True
        if digest := _compute_compressed_file_digest(file_url, size):
            return digest, False
        return compute_content_digest(file_url), True

    digests = storage.map_concurrently(compute_file_digest, sizes)
    return storage.compute_digest(repr(digests)), all(is_exhaustive for _, is_exhaustive in digests)


def _compute_compressed_file_digest(url: str, size: int) -> str | None:
    """Return a digest from a small part of the file, or None if its tiles are not compressed."""
    head, tail = storage.read_ranges(url, [0, size - 8], [132, size])
    if head.startswith((b"II", b"MM")) and head[128:] != b"DICM":
        return storage.call_with_retries(url, _compute_tiff_directory_digest)
    # DICOM frames follow each other without gaps, so another size moves all later samples, and
    # the standard requires new UIDs for new pixels. MIRAX has its tile sizes in Index.dat.
    is_encapsulated_dicom = head[128:] == b"DICM" and tail == _DICOM_SEQUENCE_DELIMITER
    if is_encapsulated_dicom or _MIRAX_TILE_FILE.fullmatch(storage.get_file_name(url)):
        return _sample_file(url, size)
    return None


def _compute_tiff_directory_digest(file_system: Any, path: str) -> str | None:
    """Return the digest of the stored tag values, which include each tile's offset and size."""
    import tifffile

    digests = []
    with file_system.open(path, block_size=2**16, cache_type="blockcache") as file:
        pages = tifffile.TiffFile(file, name=storage.get_file_name(path), is_ome=False).pages
        for page in (page.aspage() for page in pages):
            if not _has_compressed_tiles(page):
                return None
            for tag in page.tags.values():
                file.seek(tag.valueoffset)
                digests.append(storage.compute_digest(file.read(tag.valuebytecount)))
    return storage.compute_digest(repr(digests)) if digests else None


def _has_compressed_tiles(page: Any) -> bool:
    """Return whether the tile sizes of a TIFF `page` depend on its pixels."""
    decoded_tile_bytes = math.prod(page.chunks) * page.bitspersample // 8
    is_thumbnail = page.index > 0 and page.nbytes <= _SMALL_FILE_BYTES
    byte_counts = page.databytecounts
    return is_thumbnail or (
        page.compression != 1
        and len(set(byte_counts)) > 1
        and max(byte_counts) < decoded_tile_bytes
    )


def _is_zarr_metadata(url: str) -> bool:
    return storage.get_file_name(url) in _ZARR_METADATA_FILES


def _has_compressed_chunks(metadata: list[bytes], sizes: list[int]) -> bool:
    """Return whether the file `sizes` of a Zarr store with this `metadata` depend on its pixels."""
    arrays = [document for document in metadata if b'"shape"' in document]
    return (
        bool(arrays)
        and all(map(_ZARR_COMPRESSOR.search, arrays))
        and sizes.count(max(sizes)) <= _MAX_EQUAL_LARGEST_CHUNKS
    )


def _is_http_zarr(url: str) -> bool:
    return storage.is_http(url) and storage.get_file_name(url).lower().endswith(".zarr")


def _compute_http_zarr_fingerprint(url: str, known_stamp: str | None) -> Fingerprint:
    from wsi.slides.readers import omezarr

    root_files = _stat_files([f"{url}/{name}" for name in _ZARR_METADATA_FILES[:2]])
    urls, is_complete = [], True
    for array in storage.call_with_retries(url, lambda *_: omezarr.open_arrays(url)):
        keys = list(_list_chunk_keys(array))
        step = math.ceil(len(keys) / _MAX_HTTP_CHUNKS_PER_LEVEL)
        urls += [f"{url}/{array.path}/{key}" for key in ("zarr.json", ".zarray", *keys[::step])]
        is_complete &= step == 1
    files = root_files | _stat_files(urls)
    stamp = _compute_stamp(files, files) if is_complete else None
    if stamp and stamp == known_stamp:
        return Fingerprint(stamp, None)
    prefix = _compute_samples_digest(_get_sizes(root_files), storage.compute_url_digest(url))
    sizes = _get_sizes(files)
    digest, _ = _compute_pixel_digest(url, sizes)
    suffix = storage.compute_digest(digest + _compute_samples_digest(sizes))
    return Fingerprint(stamp, f"{prefix}-{suffix}")


def _list_chunk_keys(array: Any) -> Iterator[str]:
    file_shape = array.shards or array.chunks
    counts = (math.ceil(size / step) for size, step in zip(array.shape, file_shape, strict=True))
    return map(array.metadata.encode_chunk_key, product(*map(range, counts)))


def _stat_files(urls: list[str]) -> dict[str, Json]:
    """Return the fsspec entries of those `urls` that exist."""

    def stat_file(url: str) -> Json | None:
        with suppress(FileNotFoundError):
            return storage.get_file_info(url)
        return None

    entries = storage.map_concurrently(stat_file, urls)
    return {url: entry for url, entry in zip(urls, entries, strict=True) if entry}
