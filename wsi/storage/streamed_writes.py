"""Writing a large local file while computing its digest, so that it need not be read again."""

import hashlib
from collections.abc import Buffer, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from wsi.storage.temporary_files import is_temporary

_BATCH_BYTES = 8 * 2**20


def write_chunks(path: Path, chunks: Iterable[Buffer]) -> str:
    """Write `chunks` to `path`, and return its digest. Producing, writing and hashing overlap."""
    hasher = hashlib.sha256()

    def hash_batch(batch: list[Buffer]) -> None:
        for block in batch:
            hasher.update(block)

    futures: list[Future[None]] = []
    with path.open("wb") as file, ThreadPoolExecutor(2) as pool:
        for batch in _batch_chunks(chunks):
            for future in futures:
                future.result()
            futures = [pool.submit(file.writelines, batch), pool.submit(hash_batch, batch)]
        for future in futures:
            future.result()
    return hasher.hexdigest()[:16]


def save_digest(path: Path, digest: str) -> None:
    """Store the `digest` of a large file in a staging directory, in a hidden file beside it."""
    if is_temporary(path.parent) and path.stat().st_size >= _BATCH_BYTES:
        _get_digest_path(path).write_text(digest)


def load_digest(path: Path) -> str | None:
    """Return the saved digest of `path`, or None if there is none or the file has changed since."""
    digest_path = _get_digest_path(path)
    return digest_path.read_text() if digest_path.exists() else None


def _get_digest_path(path: Path) -> Path:
    status = path.stat()
    return path.with_name(f".{status.st_ino}-{status.st_size}-{status.st_mtime_ns}.sha256")


def _batch_chunks(chunks: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """Yield batches of blocks. Small chunks are joined, since each call waits for the GIL."""
    batch: list[Buffer] = []
    byte_count = 0
    for chunk in chunks:
        view = memoryview(chunk)
        byte_count += view.nbytes
        if view.nbytes >= _BATCH_BYTES // 16:
            batch.append(view)
        elif batch and isinstance(batch[-1], bytearray):
            batch[-1].extend(view)
        else:
            batch.append(bytearray(view))
        if byte_count >= _BATCH_BYTES:
            yield batch
            batch, byte_count = [], 0
    yield batch
