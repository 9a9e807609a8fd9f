"""Store one vector per tile: as a list column in parts, and as a column per element in results."""

import numpy as np
import pyarrow as pa

from wsi.types import Array


def append_vectors(table: pa.Table, vectors: Array) -> pa.Table:
    """Return `table` with the rows of the 2-D array `vectors` as the list column `vector`."""
    column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
    return table.append_column("vector", column)


def expand_vectors(table: pa.Table) -> pa.Table:
    """Replace the list column `vector` with the columns `value_0`, `value_1` and so on."""
    vectors = table["vector"].combine_chunks()
    matrix = vectors.flatten().to_numpy().reshape(len(table), vectors.type.list_size)
    columns = {name: table[name] for name in table.column_names if name != "vector"}
    values = {f"value_{i}": column for i, column in enumerate(np.ascontiguousarray(matrix.T))}
    return pa.table(columns | values)
