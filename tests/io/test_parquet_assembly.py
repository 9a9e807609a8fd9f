import gc
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from wsi.engine import parts
from wsi.io import parquet, parquet_assembly

SCHEMA = pa.schema(
    {
        "geometry": pa.binary(),
        "x": pa.float64(),
        "y": pa.float64(),
        "id": pa.int64(),
        "kind": pa.string(),
        "absent": pa.string(),
        "flag": pa.bool_(),
        "absent_deferred": pa.float32(),
    }
)


def generate_rows(rng, row_count):
    return pa.table(
        {
            "geometry": pa.array([rng.bytes(40) for _ in range(row_count)], pa.binary()),
            "x": rng.random(row_count),
            "y": rng.random(row_count),
            "id": rng.permutation(row_count),
            "kind": pa.array(rng.choice(["a", "é", None], row_count), pa.string()),
            "flag": rng.random(row_count) < 0.5,
        }
    )


@pytest.mark.parametrize(
    "row_counts", [[], [0], [3], [200], [3, 0, 200, 0, 200, 5, 5], [200] * 20, [40_000, 1]]
)
def test_assembled_table_equals_table_written_at_once(tmp_path, monkeypatch, row_counts):
    monkeypatch.setattr(parquet_assembly, "_MIN_ENCODED_BYTES", 5000)
    rng = np.random.default_rng(0)
    batches = [generate_rows(rng, row_count) for row_count in row_counts]
    pieces = [
        parquet_assembly.Piece(
            parquet_assembly.pack_rows(batch, SCHEMA, ["id", "absent_deferred"]),
            batch.select(["id"]),
        )
        for batch in batches
    ]
    assert [parquet_assembly.count_rows(piece.packed_rows) for piece in pieces] == row_counts
    actual, expected = str(tmp_path / "actual"), str(tmp_path / "expected")
    parquet_assembly.assemble_table(actual, SCHEMA, pieces, {"analysis": "a"})
    parquet.write_table(expected, SCHEMA, batches, {"analysis": "a"})

    assert pq.read_table(actual).equals(pq.read_table(expected), check_metadata=True)
    assert parquet.is_readable(actual)
    footer = pq.read_metadata(actual)
    assert footer.num_rows == sum(row_counts)
    for group, extent in zip(
        parquet.stream_row_groups(actual), parquet.get_group_extents(footer), strict=True
    ):
        points = np.c_[group["x"], group["y"]]
        assert extent.tolist() == [*points.min(0), *points.max(0)]


def test_deferred_column_of_another_length_is_an_error(tmp_path):
    rows = generate_rows(np.random.default_rng(0), 20_000)
    piece = parquet_assembly.Piece(
        parquet_assembly.pack_rows(rows, SCHEMA, ["id"]), rows.select(["id"])[1:]
    )
    with pytest.raises(ValueError, match=r"row counts \[19999, 20000\]"):
        parquet_assembly.assemble_table(str(tmp_path / "a"), SCHEMA, [piece], {})
    assert not list(tmp_path.iterdir())


def test_packing_storing_and_assembling_release_their_memory(tmp_path):
    rows, part_url = generate_rows(np.random.default_rng(0), 20_000), str(tmp_path / "part")

    def count_retained_bytes():
        parts.write_part(part_url, {"rows": parquet_assembly.pack_rows(rows, SCHEMA)})
        piece = parquet_assembly.Piece(parts.read_part(part_url)["rows"])
        parquet_assembly.assemble_table(str(tmp_path / "a"), SCHEMA, [piece], {})
        del piece
        gc.collect()
        return pa.total_allocated_bytes() + tracemalloc.get_traced_memory()[0]

    count_retained_bytes()
    tracemalloc.start()
    try:
        first_count, *_, last_count = (count_retained_bytes() for _ in range(4))
    finally:
        tracemalloc.stop()
    assert last_count - first_count < rows.nbytes
