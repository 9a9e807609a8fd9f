"""Read the objects of a result's table in blocks of row groups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wsi import limits
from wsi.declarations import Classes
from wsi.errors import SlideError
from wsi.io import parquet
from wsi.io.annotations import class_names, shape_tables
from wsi.io.sources import Source
from wsi.slides.readers import formats


class Block(NamedTuple):
    """Consecutive row groups of a table."""

    groups: range
    first_row: int


@dataclass(frozen=True)
class ObjectTable:
    """The rows of the table of `source` that are of `selected_classes`, or of any class."""

    source: Source
    url: str
    selected_classes: Sequence[str]
    column_names: list[str]
    group_sizes: list[int]

    @classmethod
    def from_source(cls, source: Source, selected_classes: Sequence[str]) -> Self:
        """Read the footer of the table. Raise `SlideError` if its rows have no position."""
        assert source.url is not None
        if source.is_map:
            raise SlideError(f"{source.name} is a map; expected a table with the columns x and y")
        with formats.convert_read_errors(source.url):
            footer, schema = parquet.read_footer(source.url)
            if not {"x", "y"} <= set(schema.names):
                raise SlideError("the table has no x and y columns")
            if footer.num_rows > limits.DISTANCE_OBJECTS:
                raise SlideError(
                    f"the table has {footer.num_rows:,} rows; the limit for distances is "
                    f"{limits.DISTANCE_OBJECTS:,}"
                )
        sizes = [footer.row_group(index).num_rows for index in range(footer.num_row_groups)]
        return cls(source, source.url, selected_classes, schema.names, sizes)

    @property
    def classes(self) -> Classes:
        return self.source.classes or shape_tables.infer_classes(self.column_names)

    def list_blocks(self, min_row_count: int) -> list[Block]:
        """Divide the table into blocks of at least `min_row_count` rows, except for the last."""
        first_rows = [0, *accumulate(self.group_sizes)]
        ranges = parquet.split_row_groups(self.group_sizes, min_row_count)
        return [Block(groups, first_rows[groups.start]) for groups in ranges]

    def read_block(self, block: Block, columns: Sequence[str]) -> tuple[pa.Table, set[str]]:
        """Return the selected rows of `block`, and the classes of all its rows.

        The rows have `id`, `x`, `y`, `class_name`, and those of `columns` that the table has.
        """
        requested_names = dict.fromkeys(["id", "x", "y", *columns, *self.classes.columns])
        names = [name for name in requested_names if name in self.column_names]
        with formats.convert_read_errors(self.url):
            rows = pa.concat_tables(parquet.stream_row_groups(self.url, names, block.groups))
        has_ids = (
            "id" in names and pa.types.is_integer(rows["id"].type) and not rows["id"].null_count
        )
        row_numbers = pa.array(np.arange(len(rows)) + block.first_row + 1)
        row_classes = shape_tables.read_class_names(rows, self.classes, self.source.name)
        present_names = set(row_classes.unique().drop_null().to_pylist())
        selected_names = [name for name in present_names if self._is_selected(name)]
        objects = pa.table(
            {name: rows[name] for name in names if name in ("x", "y", *columns)}
            | {"id": rows["id"].cast(pa.int64()) if has_ids else row_numbers}
            | {"class_name": row_classes, "row": row_numbers}
        )
        if len(selected_names) < len(present_names) or row_classes.null_count:
            objects = objects.filter(pc.is_in(row_classes, pa.array(selected_names, pa.string())))
        return objects, present_names

    def _is_selected(self, class_name: str) -> bool:
        selected_keys = set(map(class_names.normalize_name, self.selected_classes))
        keys = class_names.list_ancestry_keys(class_name)
        return not selected_keys or not selected_keys.isdisjoint(keys)

    def describe_absent_classes(self, present_names: set[str]) -> list[str]:
        """Return a warning for each selected class that is not among `present_names`."""
        keys = {key for name in present_names for key in class_names.list_ancestry_keys(name)}
        listing = ", ".join(sorted(present_names)[:20]) or "none"
        return [
            f"{self.source.name} has no class {name!r}; its classes are {listing}"
            for name in self.selected_classes
            if class_names.normalize_name(name) not in keys
        ]
