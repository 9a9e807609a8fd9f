"""The reduce step: from the nuclei of tiles to a slide's table, maps, hot spots and measures."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import pandas as pd
import pyarrow as pa

from wsi.analyses.nuclei.declaration import NucleiJobParameters
from wsi.analyses.nuclei.neighborhoods import build_neighborhood_step
from wsi.analyses.nuclei.nucleus_index import NucleusIndex, build_index_tables
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.io import maps, parquet_assembly
from wsi.io.parquet_assembly import Piece
from wsi.nuclei.staining import Stain, Staining
from wsi.pipeline.scope import Region, Scope
from wsi.pipeline.work import Work
from wsi.study.records import Outcome
from wsi.types import Array, Json


def pack_part(
    nuclei: pa.Table, scope: Scope, schema: pa.Schema, classes: Sequence[str], stain: Stain
) -> Part:
    """Return the part of a task's `nuclei`. It does all the work that needs no other nuclei."""
    members_by_region = scope.find_members(nuclei["x"].to_numpy(), nuclei["y"].to_numpy())
    for name, values in scope.build_location_columns(len(nuclei), members_by_region).items():
        nuclei = nuclei.append_column(name, values)
    return {
        "nuclei": parquet_assembly.pack_rows(nuclei, schema, _list_deferred_columns(schema)),
        **build_index_tables(nuclei, members_by_region, classes, stain),
    }


def _list_deferred_columns(schema: pa.Schema) -> list[str]:
    """Return the columns of `schema` that depend on the whole slide."""
    prefixes = ("neighbour_", "nearest_neighbour_", "n_neighbours")
    return ["id", *(name for name in schema.names if name.startswith(prefixes))]


class Combined(NamedTuple):
    """The value of the steps that precede `reduce_slide`."""

    nucleus_index: NucleusIndex
    neighborhood_columns: dict[str, Array]


def build_steps(
    parts: Parts,
    scope: Scope,
    classes: Sequence[str],
    stain: Stain,
    parameters: NucleiJobParameters,
) -> Step:
    """Return the step whose value is the slide's `Combined`."""
    nucleus_index = Step(NucleusIndex.from_parts, parts, scope, classes, stain)
    if not parameters.neighbourhood:
        return Step(Combined, nucleus_index, {})
    radius_um = parameters.neighbour_radius_um
    return Step(
        Combined, nucleus_index, build_neighborhood_step(nucleus_index, len(parts), radius_um)
    )


def reduce_slide(
    work: Work,
    parts: Parts,
    combined: Combined,
    schema: pa.Schema,
    staining: Staining,
    parameters: NucleiJobParameters,
) -> Outcome:
    """Write the slide's outputs, and return its measures."""
    scope, nucleus_index = work.scope, combined.nucleus_index
    indices_by_region = dict(
        zip([scope.extent, *scope.regions], nucleus_index.region_members, strict=True)
    )
    pieces = _generate_pieces(parts, combined)
    parquet_assembly.assemble_table(work.file("nuclei.parquet"), schema, pieces, work.provenance)
    maps.write_maps(work.file("nuclei.zarr"), *nucleus_index.compute_maps(), work.provenance)
    hot_spot_fractions = (
        _write_hot_spots(work, nucleus_index, indices_by_region, parameters.hotspot_cells)
        if staining.kind == "dab"
        else {}
    )
    review_columns = {"needs_review": staining.review_reason} if staining.review_reason else {}

    def measure_region(region: Region) -> Json:
        if region.status == "missing":
            return {"tissue_mm2": 0.0}
        row = (
            nucleus_index.compute_measures(indices_by_region[region], scope.area_mm2(region))
            | review_columns
        )
        return row | (
            {"hotspot_positive_share": hot_spot_fractions[region]}
            if region in hot_spot_fractions
            else {}
        )

    outcome = work.outcome(measure_region)
    outcome.measures.update({"nuclei_stain": staining.kind} | review_columns)
    return outcome


def _generate_pieces(parts: Parts, combined: Combined) -> Iterator[Piece]:
    """Yield the rows of each of `parts`, with the columns that depend on the whole slide."""
    nucleus_index, neighborhood_columns = combined
    for part, indices in zip(parts.select("nuclei"), nucleus_index.indices_by_part, strict=True):
        columns = {
            name: pa.array(values[indices], from_pandas=True)
            for name, values in neighborhood_columns.items()
        }
        yield Piece(part["nuclei"], pa.table({"id": indices + 1, **columns}))


def _write_hot_spots(
    work: Work,
    nucleus_index: NucleusIndex,
    indices_by_region: Mapping[Region, Array],
    nucleus_count: int,
) -> dict[Region, float]:
    """Write the hot spot of each region, and return their positive fractions."""
    scope, rows = work.scope, {}
    size_y, size_x = work.slide.require_pixel_size()
    for region, indices in indices_by_region.items():
        # A hot spot across a whole TMA would mix patients.
        mixes_patients = region is scope.extent and (scope.tma or not scope.is_pooled)
        if not mixes_patients and (hot_spot := nucleus_index.find_hot_spot(indices, nucleus_count)):
            rows[region] = region.identity | {
                "x": hot_spot.x / size_x,
                "y": hot_spot.y / size_y,
                "radius_um": hot_spot.radius,
                "positive_share": hot_spot.positive_fraction,
            }
    work.write_table("dab_hotspots", [pd.DataFrame(rows.values())])
    return {region: row["positive_share"] for region, row in rows.items()}
