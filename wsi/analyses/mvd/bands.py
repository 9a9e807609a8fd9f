"""The steps of `wsi mvd` that assemble the vessels of each horizontal band of a slide.

A band's outlines are in memory only during its steps, so memory scales with the slide's width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from wsi.analyses.mvd import columns
from wsi.analyses.mvd.cells import CellSteps
from wsi.analyses.mvd.edits import VesselEditor
from wsi.engine.parts import Part, Parts, decode_patches
from wsi.engine.steps import Step
from wsi.io import parquet, parquet_assembly
from wsi.io.edits import VesselEdit
from wsi.pipeline.scope import Scope
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.tissue.mask import Mask
from wsi.types import Array
from wsi.vessels import classification, clusters, profiles
from wsi.vessels.parameters import VesselParameters
from wsi.vessels.staining import Staining

# A band has tiles of at least this area (25 mm²), which contain about 10,000 vessels.
_BAND_PX = 1e8
_RETAINED_COLUMNS = [
    *("x", "y", "kind", "stain_area_um2", "mature", "unsplit_share"),
    *("unresolved", "coreless_um2", "reviewed"),
]
_KINDS = pd.CategoricalDtype(list(columns.KIND_COLORS))
VESSEL_SCHEMA, SUBIMAGE_SCHEMA = map(parquet.build_schema, (columns.VESSELS, columns.SUBIMAGES))


class Band(NamedTuple):
    """The tasks between two rows of the slide. No tile of another task is between them."""

    part_indices: range
    top_um: float
    bottom_um: float


class BandResult(NamedTuple):
    load_tables: Callable[[], Part]
    """Returns the packed rows of the band, named ``vessels.N`` and ``subimages.N``."""
    vessels: pd.DataFrame
    """The few columns from which the measures are computed."""
    subimages: pd.DataFrame
    unapplied_edits: dict[str, str]


def divide_into_bands(tile_origins: Sequence[Array], tile_size: int) -> list[Band]:
    """Group consecutive tasks, whose tiles are at `tile_origins`, into bands."""
    tops = [int(origins[:, 0].min()) for origins in tile_origins]
    min_later_tops = np.minimum.accumulate(tops[::-1])[::-1]
    boundaries, bottom, area = [(0, -np.inf)], 0, 0
    for index, origins in enumerate(tile_origins):
        if area >= _BAND_PX and bottom <= min_later_tops[index]:
            boundaries.append((index, min_later_tops[index] * ANALYSIS_MPP))
            area = 0
        bottom = max(bottom, int(origins[:, 0].max()) + tile_size)
        area += len(origins) * tile_size**2
    return [
        Band(range(start, stop), top_um, bottom_um)
        for (start, top_um), (stop, bottom_um) in pairwise([*boundaries, (len(tops), np.inf)])
    ]


@dataclass(frozen=True)
class VesselAssembler:
    """Turns the parts of a slide into its classified, edited and encoded vessels."""

    parts: Parts
    scope: Scope
    staining: Staining
    parameters: VesselParameters
    edits: dict[str, VesselEdit]

    def build_steps(self, bands: list[Band], cells: CellSteps) -> list[Step]:
        """Return for each of `bands` a step whose value is its `BandResult`."""
        merges = [Step(self._merge_within_band, band) for band in bands]
        spanning = []
        if len(bands) > 1:
            spanning = [Step(self._merge_runs, [Step(itemgetter(1), merge) for merge in merges])]
        inputs = [(band, merge, spanning) for band, merge in zip(bands, merges, strict=True)]
        tufts = None
        if cells.tuft_labels:
            members = [Step(self._find_tuft_members, *band, cells.tuft_labels) for band in inputs]
            tufts = Step(self._merge_tufts, members, cells.tuft_labels)
        return [
            Step(
                self._finish_band,
                f"band-{index}" if len(bands) > 1 else None,
                Step(self._classify_band, *band, cells.tuft_labels, tufts),
                cells.excluded,
            )
            for index, band in enumerate(inputs)
        ]

    def create_editor(self) -> VesselEditor:
        return VesselEditor(self.edits, self.scope.slide.mpp or 1)

    def _merge_runs(self, run_sets: list[clusters.Runs]) -> pa.Table:
        runs = clusters.concatenate_runs(run_sets)
        return profiles.find_vessels(runs, self.scope.get_cell_size_px(1), self.parameters)

    def _merge_within_band(self, band: Band) -> tuple[pa.Table, clusters.Runs]:
        """Return the vessels that cross tiles of `band`, and the runs that may leave it."""
        run_sets = [
            clusters.Runs(
                np.concatenate([spans for _, spans in decode_patches(part["spans"])]),
                part["values"]["values"].to_numpy(),
            )
            for part in self.parts.take(band.part_indices).select("spans", "values")
        ]
        closed_runs, open_runs = clusters.split_at_rows(
            clusters.concatenate_runs(run_sets), band.top_um, band.bottom_um
        )
        return self._merge_runs([closed_runs]), open_runs

    def _read_band(
        self, band: Band, merged: tuple[pa.Table, clusters.Runs], spanning: list[pa.Table]
    ) -> tuple[pd.DataFrame, pd.DataFrame]:
        """Return the vessels, without debris, and the subimages whose centers are in `band`."""
        parts = list(self.parts.take(band.part_indices).select("vessels", "subimages"))
        neighbors = pa.concat_tables(
            [*(part["vessels"] for part in parts), merged[0], *spanning]
        ).to_pandas()
        vessels = self._select_rows(neighbors, band)
        subimages = [part["subimages"] for part in parts] or [SUBIMAGE_SCHEMA.empty_table()]
        return (
            vessels[~classification.is_debris(vessels, classification.select_hosts(neighbors))],
            pa.concat_tables(subimages).to_pandas(),
        )

    def _select_rows(self, vessels: pd.DataFrame, band: Band) -> pd.DataFrame:
        px_per_um = self.scope.get_cell_size_px(1)[0]
        return vessels[
            vessels["y"].between(band.top_um * px_per_um, band.bottom_um * px_per_um, "left")
        ]

    def _sample_labels(self, vessels: pd.DataFrame, tuft_labels: Mask) -> Array:
        scale_y, scale_x = self.scope.get_cell_size_px(1)
        return tuft_labels.sample_points(
            vessels["x"].to_numpy() / scale_x, vessels["y"].to_numpy() / scale_y
        )

    def _find_tuft_members(
        self,
        band: Band,
        merged: tuple[pa.Table, clusters.Runs],
        spanning: list[pa.Table],
        tuft_labels: Mask,
    ) -> pd.DataFrame:
        vessels, _ = self._read_band(band, merged, spanning)
        return vessels[self._sample_labels(vessels, tuft_labels) > 0]

    def _merge_tufts(self, band_members: list[pd.DataFrame], tuft_labels: Mask) -> pd.DataFrame:
        members = pd.concat(band_members)
        px_per_um = float(np.sqrt(np.prod(self.scope.get_cell_size_px(1))))
        labels = self._sample_labels(members, tuft_labels)
        return classification.merge_tufts(members, labels, px_per_um)

    def _classify_band(
        self,
        band: Band,
        merged: tuple[pa.Table, clusters.Runs],
        spanning: list[pa.Table],
        tuft_labels: Mask | None,
        tufts: pd.DataFrame,
    ) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, str]]:
        """Return the sorted vessels and subimages of `band`, and the edits that it leaves."""
        vessels, subimages = self._read_band(band, merged, spanning)
        if tuft_labels is not None:
            is_member = self._sample_labels(vessels, tuft_labels) > 0
            vessels = pd.concat([vessels[~is_member], self._select_rows(tufts, band)])
        editor = self.create_editor()
        vessels = editor.mark_removed(vessels.sort_values(["y", "x"]))
        return vessels, subimages.sort_values(["y", "x"]), editor.unapplied

    def _finish_band(
        self,
        spill_name: str | None,
        classified: tuple[pd.DataFrame, pd.DataFrame, dict[str, str]],
        excluded: Mask,
    ) -> BandResult:
        vessels, subimages, unapplied_edits = classified
        tables, retained_vessels = self.pack_vessels(vessels[self.is_counted(vessels, excluded)])
        tables |= self._pack_table("subimages", subimages, SUBIMAGE_SCHEMA)
        return BandResult(
            self.parts.spill(spill_name, tables) if spill_name else partial(dict, tables),
            retained_vessels,
            subimages[["x", "y", "p_angiogenesis"]].copy(),
            unapplied_edits,
        )

    def is_counted(self, vessels: pd.DataFrame, excluded: Mask) -> Array:
        """Return the mask of `vessels` that are in the regions and not on an artifact."""
        x, y = vessels["x"].to_numpy(), vessels["y"].to_numpy()
        is_counted: Array = self.scope.extent.holds(x, y)
        return is_counted & ~excluded.sample_points(*self.scope.to_um(x, y))

    def pack_vessels(self, vessels: pd.DataFrame) -> tuple[Part, pd.DataFrame]:
        """Return the packed rows of `vessels`, and the columns that the measures need."""
        if self.staining.double:
            mature = vessels["pericyte_contact"] >= self.parameters.mature_contact
            vessels = vessels.assign(mature=mature)
        else:
            vessels = vessels.assign(mature=None, pericyte_contact=np.nan)
        retained_vessels = vessels[_RETAINED_COLUMNS].astype({"kind": _KINDS}).copy()
        return (
            self._pack_table("vessels", vessels, VESSEL_SCHEMA),
            retained_vessels.assign(nuclear=classification.is_nucleus_like(vessels)),
        )

    def _pack_table(self, name: str, rows: pd.DataFrame, schema: pa.Schema) -> Part:
        table = parquet.cast_to_schema(rows, schema)
        locations = self.scope.locate_points(table["x"].to_numpy(), table["y"].to_numpy())
        for column, values in locations.items():
            table = table.set_column(schema.get_field_index(column), column, values)
        return {
            f"{name}.{index}": parquet_assembly.pack_rows(group, schema, ["id"])
            for index, group in enumerate(parquet.split_into_groups(table))
        }


def generate_packed_rows(
    name: str, table_loaders: Sequence[Callable[[], Part]]
) -> Iterator[pa.Table]:
    """Yield the packed rows of table `name` from each of `table_loaders`, in order."""
    for load_tables in table_loaders:
        tables = load_tables()
        group_count = sum(key.startswith(f"{name}.") for key in tables)
        yield from (tables[f"{name}.{index}"] for index in range(group_count))
