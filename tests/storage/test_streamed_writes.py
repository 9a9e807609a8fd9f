import hashlib

import numpy as np
import pytest

from wsi import storage
from wsi.storage import streamed_writes
from wsi.study.output_directory import list_staged_paths


@pytest.fixture
def chunks(monkeypatch):
    monkeypatch.setattr(streamed_writes, "_BATCH_BYTES", 1000)
    return [np.random.default_rng(size).bytes(size) for size in range(0, 900, 7)]


def test_saved_digest_survives_a_rename_but_not_a_write(tmp_path, chunks):
    with storage.create_staging_directory(str(tmp_path)) as directory:
        digest = streamed_writes.write_chunks(directory / "a", chunks)
        streamed_writes.save_digest(directory / "a", digest)
        path = (directory / "a").rename(directory / "b")
        assert path.read_bytes() == b"".join(chunks)
        expected_digest = hashlib.sha256(path.read_bytes()).hexdigest()[:16]
        assert streamed_writes.load_digest(path) == expected_digest
        assert list_staged_paths(directory) == [path]
        path.write_bytes(b"other content")
        assert streamed_writes.load_digest(path) is None
