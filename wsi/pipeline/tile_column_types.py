"""Declaration of the columns that `build_tile_columns` computes for tables of tiles."""

from wsi.declarations import Column
from wsi.pipeline.object_columns import OBJECT_LOCATION_COLUMNS
from wsi.study.columns import CENTRE

TILE_COLUMNS = {
    **CENTRE,
    "tile_x": Column("double", "Left edge of the tile's core, in full-resolution pixels."),
    "tile_y": Column("double", "Top edge of the tile's core, in full-resolution pixels."),
    "tissue_fraction": Column("double", "Fraction of the core that is tissue within the regions."),
    **{name: OBJECT_LOCATION_COLUMNS[name] for name in ("region", "regions")},
}
