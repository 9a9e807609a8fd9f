"""The reduce of `wsi mvd`. Outlines are streamed; a few values per vessel stay in memory."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from wsi.analyses.mvd import bands
from wsi.analyses.mvd.bands import BandResult, VesselAssembler
from wsi.analyses.mvd.cells import build_cell_steps
from wsi.analyses.mvd.measures import VesselMeasures
from wsi.engine.steps import Step
from wsi.io import parquet_assembly
from wsi.io.maps import write_maps
from wsi.io.parquet_assembly import Piece
from wsi.pipeline.work import Work
from wsi.study.records import Outcome
from wsi.types import Json
from wsi.vessels import maps, quality_checks
from wsi.vessels.cell_statistics import CellAreas
from wsi.vessels.defocus import Defocus
from wsi.vessels.parameters import VesselParameters
from wsi.vessels.staining import Staining


class Combined(NamedTuple):
    """The value of the steps that precede `reduce_slide`."""

    cell_areas: CellAreas
    band_results: list[BandResult]


def build_steps(assembler: VesselAssembler, slide_bands: list[bands.Band]) -> Step:
    """Return the step whose value is the slide's `Combined`."""
    cells = build_cell_steps(assembler.parts, assembler.scope, assembler.parameters)
    return Step(Combined, cells.areas, assembler.build_steps(slide_bands, cells))


def reduce_slide(work: Work, assembler: VesselAssembler, defocus: Defocus) -> Outcome:
    """Write the slide's outputs from `work.combined`, and return its measures."""
    scope, staining, parameters = work.scope, assembler.staining, assembler.parameters
    cell_areas, band_results = work.combined
    table_loaders = [result.load_tables for result in band_results]
    vessel_tables = [result.vessels for result in band_results]
    editor = assembler.create_editor()
    for result in band_results:
        editor.merge_unapplied(result.unapplied_edits)
    if (added_vessels := editor.create_added_rows()) is not None:
        is_counted = assembler.is_counted(added_vessels, cell_areas.excluded)
        editor.record_uncounted(added_vessels[~is_counted])
        added_tables, retained_vessels = assembler.pack_vessels(added_vessels[is_counted])
        table_loaders.append(partial(dict, added_tables))
        vessel_tables.append(retained_vessels)

    vessels_url = work.file("vessels.parquet")
    pieces = _number_rows(bands.generate_packed_rows("vessels", table_loaders))
    parquet_assembly.assemble_table(vessels_url, bands.VESSEL_SCHEMA, pieces, work.provenance)
    pieces = map(Piece, bands.generate_packed_rows("subimages", table_loaders))
    parquet_assembly.assemble_table(
        work.file("subimages.parquet"), bands.SUBIMAGE_SCHEMA, pieces, work.provenance
    )
    measures = VesselMeasures(
        scope,
        cell_areas,
        pd.concat(vessel_tables, ignore_index=True),
        pd.concat([result.subimages for result in band_results], ignore_index=True),
        staining,
        defocus,
        parameters,
    )
    y_um, x_um = ((np.arange(n) + 0.5) * maps.CELL_UM for n in measures.maps["mvd_per_mm2"].shape)
    write_maps(work.file("mvd.zarr"), measures.maps, y_um, x_um, work.provenance)

    # A slide-level field on a TMA would mix patients, and a single region duplicates the slide's
    # row.
    is_single_region = len(scope.regions) == 1 and not scope.tma
    slide_row = measures.measure_region(
        scope.extent, hot_spots=scope.is_pooled and not (scope.tma or is_single_region)
    )
    rows = [
        measures.measure_region(region, hot_spots=True) if region.status != "missing" else {}
        for region in scope.regions
    ]
    measures.compute_chalkley_counts(vessels_url)
    work.write_table(
        "hotspots", [pd.DataFrame(measures.hotspot_rows).drop(columns="row", errors="ignore")]
    )
    slide_row = rows[0] if is_single_region else slide_row
    return Outcome(
        measures=scope.build_slide_row(slide_row)
        | {"stain": "double" if staining.double else "single"},
        tables={"regions": scope.build_region_rows(rows)},
        warnings=scope.warnings + _collect_warnings(slide_row, staining, parameters),
        unapplied=editor.unapplied,
    )


def _number_rows(packed_tables: Iterable[pa.Table]) -> Iterator[Piece]:
    next_id = 1
    for packed_rows in packed_tables:
        row_count = parquet_assembly.count_rows(packed_rows)
        yield Piece(packed_rows, pa.table({"id": next_id + np.arange(row_count)}))
        next_id += row_count


def _collect_warnings(
    slide_row: Json, staining: Staining, parameters: VesselParameters
) -> list[str]:
    area, excluded_mm2 = slide_row["tissue_mm2"], slide_row["fold_mm2"] + slide_row["blur_mm2"]
    warnings = []
    if area and staining.negative:
        warnings.append(quality_checks.NO_STAIN_REASON)
    if excluded_mm2 > 0.05 * (excluded_mm2 + area):
        warnings.append(f"{excluded_mm2:.2f} mm² of folded or blurred tissue was left out")
    if (
        area
        and (field_count := slide_row.get("n_hotspots", parameters.hotspots)) < parameters.hotspots
    ):
        requested = parameters.hotspots
        message = f"the tissue has room for only {field_count} of the {requested} hot-spot fields"
        warnings.append(message if field_count else "the tissue has no room for a hot-spot field")
    return warnings
