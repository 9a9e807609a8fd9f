"""The per-nucleus values of a slide from which its counts, maps and hot spots are computed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wsi.engine.parts import Part, Parts
from wsi.nuclei import positivity
from wsi.nuclei.staining import Stain
from wsi.pipeline.scope import Scope
from wsi.types import Array, Json

_MAP_CELL_UM = 64
_MIN_TISSUE_FRACTION = 0.25


def build_index_tables(
    nuclei: pa.Table, members_by_region: dict[int, Array], classes: Sequence[str], stain: Stain
) -> Part:
    """Return the tables of one task from which `NucleusIndex` is built."""
    columns = {name: nuclei[name] for name in _list_columns(classes, stain)}
    if classes:
        columns["cell_type"] = pc.index_in(columns["cell_type"], pa.array(classes)).cast(pa.int16())
    if stain == "dab":
        columns["dab_level"] = columns["dab_level"].cast(pa.int8())
    order = _sort_points(nuclei["x"].to_numpy(), nuclei["y"].to_numpy())
    members = {
        "region": pa.array(list(members_by_region), pa.int32()),
        "rows": pa.array(list(members_by_region.values()), pa.list_(pa.int32())),
    }
    return {
        "index": pa.table(columns).take(order).append_column("row", pa.array(order, pa.int32())),
        "members": pa.table(members),
    }


def _list_columns(classes: Sequence[str], stain: Stain) -> list[str]:
    names = ["x", "y", "orientation_deg"]
    return names + ["cell_type"] * bool(classes) + ["dab_level"] * (stain == "dab")


def _sort_points(x: Array, y: Array) -> Array:
    """Return the order by `y` and then `x`. Runs that are already sorted are only merged."""
    keys = np.empty(len(x), np.complex128)
    keys.real, keys.imag = y, x
    return np.argsort(keys, kind="stable")


@dataclass(frozen=True)
class NucleusIndex:
    """The nuclei of a slide, sorted by y and then x, which is independent of tiling."""

    scope: Scope
    indices_by_part: list[Array]
    """For each part, the index in the sorted order of each of its rows."""
    region_members: list[Array]
    """The ascending indices of the nuclei in the scope's extent, then in each of its regions."""
    x: Array
    y: Array
    orientation_deg: Array
    type_masks: dict[str, Array]
    """A boolean mask for each cell type."""
    dab_level: Array | None

    @classmethod
    def from_parts(cls, parts: Parts, scope: Scope, classes: Sequence[str], stain: Stain) -> Self:
        """Build the index from the tables that `build_index_tables` returned for each task."""
        names = _list_columns(classes, stain)
        chunks: dict[str, list[Array]] = {name: [np.zeros(0, np.uint8)] for name in names}
        rows, member_tables, row_counts = [np.zeros(0, np.intp)], [], [0]
        for part in parts.select("index", "members"):
            for name in names:
                # Copy the column, so that the rest of the part can be freed.
                chunks[name].append(np.array(part["index"][name]))
            start = row_counts[-1]
            rows.append(part["index"]["row"].to_numpy().astype(np.intp) + start)
            member_tables += [
                (region["region"].as_py(), region["rows"].values.to_numpy() + np.int64(start))
                for region in part["members"].to_struct_array()
            ]
            row_counts.append(start + len(part["index"]))
        columns = {name: np.concatenate(chunks.pop(name)) for name in names}
        order = _sort_points(columns["x"], columns["y"])
        columns = {name: values[order] for name, values in columns.items()}
        sorted_indices = np.empty_like(order)
        sorted_indices[np.concatenate(rows)[order]] = np.arange(len(order))
        members: list[list[Array]] = [[order[:0]] for _ in scope.regions]
        for region_index, member_rows in member_tables:
            members[region_index].append(sorted_indices[member_rows])
        region_members = [np.arange(len(order)), *(np.sort(np.concatenate(m)) for m in members)]
        return cls(
            scope,
            np.split(sorted_indices, row_counts[1:])[:-1],
            region_members,
            columns["x"],
            columns["y"],
            columns["orientation_deg"],
            {name: columns["cell_type"] == index for index, name in enumerate(classes)},
            columns.get("dab_level"),
        )

    def __sizeof__(self) -> int:
        """Let the scheduler keep the steps that read this index on its worker."""
        return 4 * self.x.nbytes

    @property
    def class_masks(self) -> dict[str, Array]:
        """Return a boolean mask for each cell type, and for DAB positivity."""
        return self.type_masks | (
            {} if self.dab_level is None else {"dab_positive": self.dab_level > 0}
        )

    def get_points_um(self, indices: Array | slice = slice(None)) -> Array:
        """Return the (x, y) centroids in µm of the nuclei at `indices`."""
        return np.column_stack(self.scope.to_um(self.x[indices], self.y[indices]))

    def compute_measures(self, indices: Array, area_mm2: float) -> Json:
        """Return the counts, densities and DAB scores of the nuclei at `indices`."""
        row: Json = {"tissue_mm2": area_mm2}
        counts = {
            name: int(class_mask[indices].sum()) for name, class_mask in self.type_masks.items()
        }
        for name, count in ({"nuclei": len(indices)} | counts).items():
            row |= {f"n_{name}": count, f"{name}_per_mm2": count / area_mm2 if area_mm2 else None}
        if self.dab_level is not None:
            levels = self.dab_level[indices]
            row["n_dab_positive"] = int(np.count_nonzero(levels))
            if len(levels):
                row["positive_share"] = row["n_dab_positive"] / len(levels)
                row["h_score"] = positivity.compute_h_score(levels)
        return row

    def find_hot_spot(self, indices: Array, nucleus_count: int) -> positivity.HotSpot | None:
        """Return the hot spot, in µm, of the nuclei at `indices`, or None if there is none."""
        if self.dab_level is None:
            return None
        return positivity.find_hot_spot(
            self.get_points_um(indices), self.dab_level[indices] > 0, nucleus_count
        )

    def compute_maps(self) -> tuple[dict[str, Array], Array, Array]:
        """Return the density layers on a square grid, and the y and x of the cell centers in µm."""
        mask = self.scope.compute_mask()
        step = max(round(_MAP_CELL_UM / mask.cell_um), 1)
        area = self.scope.tissue.compute_cell_areas_um2() * mask.cells
        for axis in (1, 0):
            area = np.add.reduceat(area, np.arange(0, area.shape[axis], step), axis)
        side_um = step * mask.cell_um
        cell_indices = np.ravel_multi_index(
            tuple((self.get_points_um()[:, ::-1].T / side_um).astype(np.intp)),
            area.shape,
            mode="clip",
        )
        divisor = np.where(area >= _MIN_TISSUE_FRACTION * side_um**2, area / 1e6, np.nan)
        layers = {
            f"{name}_per_mm2": np.bincount(cell_indices, class_mask, area.size).reshape(area.shape)
            / divisor
            for name, class_mask in {"nuclei": None, **self.class_masks}.items()
        }
        y, x = ((np.arange(count) + 0.5) * side_um for count in area.shape)
        return layers | {"tissue_mm2": area / 1e6}, y, x
