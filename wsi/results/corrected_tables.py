"""Apply corrections, at read time, to stored tables that duplicate rows of the cohort tables."""

import pyarrow as pa

from wsi import registry
from wsi.io import parquet
from wsi.study.columns import OUTLINE
from wsi.study.records import Record


def has_cohort_rows(name: str) -> bool:
    """Return whether the stored table `name` duplicates rows of a cohort table."""
    tables = (analysis.tables.get(name) for analysis in registry.get_builtin_analyses().values())
    return any(table and table.repeats_rows for table in tables)


def extend_schema(stored_schema: pa.Schema, name: str) -> pa.Schema:
    """Return `stored_schema` extended by the columns of table `name` that corrections can set."""
    if not has_cohort_rows(name):
        return stored_schema
    return pa.unify_schemas(
        [stored_schema, parquet.build_schema(registry.get_tables()[name].columns)]
    )


def apply_corrections(table: pa.Table, schema: pa.Schema, record: Record) -> pa.Table:
    """Replace the rows of `table` by the corrected rows of `record`, retaining their outlines."""
    corrected_rows = {(row.get("core"), row.get("region")): row for row in record.rows}
    rows = [
        {"reviewed": False}
        | corrected_rows[row["core"], row["region"]]
        | {name: row[name] for name in OUTLINE}
        for row in table.to_pylist()
    ]
    return pa.Table.from_pylist(rows, schema)
