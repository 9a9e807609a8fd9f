import numpy as np
import pyarrow as pa
import pytest

from wsi.engine import parts


@pytest.fixture
def part():
    rng = np.random.default_rng(0)
    return {
        "large": pa.table({"value": rng.random(200_000)}, metadata={"compression": "none"}),
        "medium": pa.table({"value": rng.random(50_000)}),
        "empty": pa.table({"value": pa.array([], pa.string())}),
        ".hidden": pa.table({"value": [1]}),
    }


@pytest.mark.parametrize("names", [None, [], ["empty"], ["medium"], ["large", "absent"]])
def test_read_part_returns_the_requested_and_hidden_tables(tmp_path, part, names):
    parts.write_part(url := str(tmp_path / "0"), part)
    expected_names = part.keys() & {*(part if names is None else names), ".hidden"}
    assert parts.read_part(url, names) == {name: part[name] for name in expected_names}


def test_part_without_tables_is_not_corrupt(tmp_path):
    parts.write_part(url := str(tmp_path / "0"), {})
    assert parts.read_part(url) == {}


@pytest.mark.parametrize("names", [None, ["values"]])
def test_every_truncation_and_flipped_byte_is_detected(tmp_path, names):
    path = tmp_path / "0"
    assert parts.read_part(str(path), names) is None
    parts.write_part(str(path), {"values": pa.table({"value": [1, 2]})})
    content = path.read_bytes()
    for index, byte in enumerate(content):
        flipped = content[:index] + bytes([byte ^ 1]) + content[index + 1 :]
        for corrupt_content in (content[:index], flipped, bytes(index)):
            path.write_bytes(corrupt_content)
            assert parts.read_part(str(path), names) is None
