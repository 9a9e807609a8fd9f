"""Tile embeddings as the HDF5 feature files of TRIDENT, CLAM and STAMP."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from wsi.declarations import TileVectors
from wsi.io import parquet
from wsi.types import Array

# TRIDENT converts between magnification and µm per pixel with this product.
_MAGNIFICATION_TIMES_MPP = 10
# STAMP rejects a file of a later version than its own. This version introduced `tile_size_um`.
_STAMP_FORMAT_VERSION = "2.1.0"
# STAMP's slide encoders check the extractor's name. These are its names for the same models with
# the same pooling; its "virchow" and "virchow2" are the class token alone.
_STAMP_EXTRACTORS = {
    "hf:mahmoodlab/uni": "uni",
    "hf:mahmoodlab/uni2-h": "uni2",
    "hf:paige-ai/virchow": "virchow-full",
    "hf:bioptimus/h-optimus-0": "h-optimus-0",
    "hf:bioptimus/h-optimus-1": "h-optimus-1",
    "hf:prov-gigapath/prov-gigapath": "gigapath",
}


@dataclass(frozen=True)
class VectorTable:
    """A stored table with one vector per tile, and the geometry of its tiles."""

    slide_name: str
    url: str
    row_count: int
    vector_columns: list[str]
    encoder: str
    tile_size_px: int
    tile_mpp: float
    source_pixel_um: tuple[float, float]
    """The (y, x) size of a full-resolution pixel."""
    source_shape: tuple[int, int]

    @classmethod
    def from_url(cls, slide_name: str, url: str, keys: TileVectors) -> Self:
        """Read the footer of `url`, whose provenance has the tile geometry under `keys`."""
        footer, schema = parquet.read_footer(url)
        provenance = parquet.parse_provenance(schema)
        return cls(
            slide_name=slide_name,
            url=url,
            row_count=footer.num_rows,
            vector_columns=parquet.list_vector_columns(schema),
            encoder=provenance[keys.encoder],
            tile_size_px=provenance["recipe"][keys.size],
            tile_mpp=provenance["recipe"][keys.mpp],
            source_pixel_um=tuple(provenance["source_pixel_um"]),
            source_shape=tuple(provenance["source_shape"]),
        )

    @property
    def source_mpp(self) -> float:
        """The longer side of a pixel, so that the tile size is at most the stride on both axes."""
        return max(self.source_pixel_um)

    @property
    def tile_size_um(self) -> float:
        return self.tile_size_px * self.tile_mpp


def write_trident(table: VectorTable, path: Path) -> None:
    """Write `features`, and `coords` in full-resolution pixels, for TRIDENT and CLAM."""
    import h5py

    with h5py.File(path, "w") as file:
        origins = _copy_vectors(table, file, "features")
        file["features"].attrs.update(name=table.slide_name, encoder=table.encoder)
        file["coords"] = np.rint(origins).astype(np.int64)
        file["coords"].attrs.update(
            name=table.slide_name,
            patch_size=table.tile_size_px,
            # Slide encoders divide `coords` by this size. Rounding up would merge two grid cells.
            patch_size_level0=math.floor(round(table.tile_size_um / table.source_mpp, 6)),
            # TRIDENT reads patches at the ratio of these two, so they are not nominal values.
            level0_magnification=_compute_magnification(table.source_mpp),
            target_magnification=_compute_magnification(table.tile_mpp),
            overlap=0,
            level0_height=table.source_shape[0],
            level0_width=table.source_shape[1],
        )


def write_stamp(table: VectorTable, path: Path) -> None:
    """Write `feats`, and `coords` in µm, for STAMP. It has no file for a slide without tiles."""
    import h5py

    if not table.row_count:
        return
    with h5py.File(path, "w") as file:
        origins = _copy_vectors(table, file, "feats")
        file["coords"] = (origins * table.source_pixel_um[::-1]).astype(np.float32)
        file.attrs.update(
            stamp_version=_STAMP_FORMAT_VERSION,
            extractor=_STAMP_EXTRACTORS.get(table.encoder.casefold(), table.encoder),
            feat_type="tile",
            unit="um",
            tile_size_um=table.tile_size_um,
            tile_size_px=table.tile_size_px,
        )


WRITERS: dict[str, Callable[[VectorTable, Path], None]] = {
    "trident": write_trident,
    "stamp": write_stamp,
}


def _copy_vectors(table: VectorTable, file: Any, dataset_name: str) -> Array:
    """Stream the vectors of `table` to a new dataset of `file`; return each tile's x, y origin."""
    shape = table.row_count, len(table.vector_columns)
    dataset = file.create_dataset(dataset_name, shape, np.float32)
    origins, start = np.empty((table.row_count, 2)), 0
    for group in parquet.stream_row_groups(table.url, ["tile_x", "tile_y", *table.vector_columns]):
        columns, rows = group.columns, slice(start, start + len(group))
        origins[rows] = np.column_stack(columns[:2])
        dataset[rows] = np.array([column.to_numpy() for column in columns[2:]]).T
        start = rows.stop
    return origins


def _compute_magnification(mpp: float) -> float:
    magnification = round(_MAGNIFICATION_TIMES_MPP / mpp, 6)
    return int(magnification) if magnification.is_integer() else magnification
