"""Object colors: a palette for categorical columns and a colormap for numeric columns."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import cycle

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wsi.io.spatial_table import SpatialTable
from wsi.types import Array
from wsi.viewer import grid_tiles
from wsi.viewer.object_tables import get_object_declaration, is_categorical, to_float_array

_SAMPLED_ROW_GROUPS, _MAX_CLASSES = 5, 24
UNKNOWN_CLASS_COLOR = (150, 150, 150)
_PALETTE = (
    (0, 200, 255),
    (255, 208, 0),
    (0, 224, 112),
    (255, 120, 0),
    (255, 80, 200),
    (90, 130, 255),
)


@dataclass(frozen=True)
class ColorScale:
    """Mapping from the column `by` to colors: RGB per class, or the numeric range `limits`."""

    by: str
    classes: dict[str, tuple[int, int, int]]
    limits: tuple[float, float] | None = None

    def compute_color_indices(self, rows: pa.Table) -> Array:
        """Return each row's index into `classes` or the colormap, or -1 for a missing value."""
        if not self.by:
            return np.zeros(len(rows), np.int16)
        if self.limits:
            return grid_tiles.compute_colormap_indices(to_float_array(rows[self.by]), *self.limits)
        class_indices = pc.index_in(
            rows[self.by].cast(pa.string()), pa.array(self.classes, pa.string())
        )
        return np.asarray(class_indices.fill_null(-1), np.int16)


def _read_sample_rows(table: SpatialTable, columns: list[str]) -> pa.Table:
    last_index = table.footer.num_row_groups - 1
    indices = np.unique(np.linspace(0, last_index, _SAMPLED_ROW_GROUPS).round().astype(int))
    return pa.concat_tables(table.read_group(index, columns) for index in indices.tolist())


@lru_cache(maxsize=64)
def get_color_scale(table: SpatialTable, name: str, by: str) -> ColorScale:
    """Return the color scale of the column `by`, which defaults to the declared class column."""
    declaration = get_object_declaration(name)
    for column in [by] if by else [c for c in declaration.classed_by if c in table.schema.names]:
        values = _read_sample_rows(table, [column])[column]
        if not is_categorical(values.type):
            return ColorScale(column, {}, grid_tiles.compute_color_range(to_float_array(values)))
        names = sorted(values.drop_null().cast(pa.string()).unique().to_pylist())[:_MAX_CLASSES]
        if names or by:
            default_colors = zip(names, cycle(_PALETTE))
            return ColorScale(
                column, {n: declaration.colours.get(n, rgb) for n, rgb in default_colors}
            )
    return ColorScale("", {name: _PALETTE[2]})
