"""Write the objects of `instances=True` as one table and one label map, with the same ids.

One step numbers the objects, from a few values each. Parallel steps then encode the chunks of the
map, and the reduce copies those and the rows that the map tasks encoded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from wsi import limits, storage
from wsi.analyses.custom import stitching
from wsi.analyses.custom.label_images import (
    KEY_TABLE,
    ROW_TABLE,
    SCHEMA,
    SPAN_TABLE,
    ObjectMeasurer,
)
from wsi.engine.parts import Part, Parts
from wsi.engine.steps import Step
from wsi.errors import SlideError
from wsi.imaging.object_spans import ObjectSpans, expand_ranges, find_run_starts
from wsi.imaging.spans import compute_row_major_keys, fill_spans
from wsi.io import parquet_assembly, zarr_arrays
from wsi.io.parquet_assembly import Piece
from wsi.pipeline.instances import resolution, views
from wsi.pipeline.instances.resolution import Resolution
from wsi.pipeline.instances.views import VIEW_TABLE, TileGrid
from wsi.pipeline.work import Work
from wsi.types import Array

_PARTS_PER_STEP = 8
_CHUNK_TABLE = "chunks"
_ID_DTYPE = np.dtype("<u4")

type _PatchesByTile = dict[tuple[int, int], list[tuple[Array, Array]]]
"""By (row, column) in the tile grid: spans in the coordinates of the core, and the id of each."""


class _Numbering(NamedTuple):
    """The ids of a slide's objects. Those that are discarded or outside the regions have 0."""

    resolution: Resolution
    ids_by_object: Array
    """By the object index of `resolution`. The last element, for the index -1, is 0."""
    interior_ids: list[Array]
    """For each part, the ids of its interior objects."""
    view_ids: list[Array]
    """For each part, the ids of its views."""
    whole_view_patches: _PatchesByTile
    """The pixels of the whole views, which extend into the cores of other tiles."""


def build_steps(
    parts: Parts, tile_origins: Sequence[Array], measurer: ObjectMeasurer, grid: TileGrid
) -> Step:
    """Return the step whose value `write_files` expects as `work.combined`."""
    all_origins = np.concatenate([np.zeros((0, 2), np.int64), *tile_origins])
    numbering = Step(_number_objects, parts, all_origins, measurer, grid)
    chunk_loaders = [
        Step(_encode_parts, numbering, parts, indices, grid)
        for indices in batched(range(len(parts)), _PARTS_PER_STEP, strict=False)
    ]
    return Step(lambda *values: values, numbering, chunk_loaders)


def write_files(work: Work, parts: Parts, measurer: ObjectMeasurer, grid: TileGrid) -> None:
    """Write ``<name>.parquet`` and ``<name>.zarr``."""
    (numbering, chunk_loaders), name = work.combined, work.analysis.name
    pieces = _generate_pieces(parts, numbering, measurer, grid)
    parquet_assembly.assemble_table(work.file(f"{name}.parquet"), SCHEMA, pieces, work.provenance)
    url, layout = work.file(f"{name}.zarr"), stitching.Layout((grid.size,) * 2, _ID_DTYPE)
    array = stitching.create_map(url, layout, work, grid.size, measurer.mpp)
    unwritten_patches = dict(numbering.whole_view_patches)

    def write_chunks(chunks: pa.Table) -> None:
        for chunk in chunks.to_pylist():
            index = chunk["row"], chunk["column"]
            storage.create_file(array.get_chunk_url(index), chunk["content"])
            unwritten_patches.pop(index, None)

    with storage.convert_storage_errors(url):
        for load_chunks in chunk_loaders:
            write_chunks(load_chunks()[_CHUNK_TABLE])
        write_chunks(_encode_chunks(unwritten_patches, grid.size))


def _collect_seam_objects(
    resolved: resolution.ResolvedPart, measurer: ObjectMeasurer, grid: TileGrid
) -> tuple[ObjectSpans, dict[str, Array], Array]:
    """Return the pixels, keys and indices of the objects in the regions that a part completes."""
    whole_views = ObjectSpans.from_arrow(resolved.whole_views[".spans"])
    merged, merged_indices = resolution.merge_piece_spans(resolved.pieces, grid)
    objects, keys, is_inside = measurer.select_in_extent(
        ObjectSpans.concatenate([whole_views, merged])
    )
    object_indices = np.r_[resolved.whole_views[".object"].to_numpy(), merged_indices]
    return objects, keys, object_indices[is_inside]


def _number_objects(
    parts: Parts, tile_origins: Array, measurer: ObjectMeasurer, grid: TileGrid
) -> _Numbering:
    """Number the objects from 1, by y, then x, then area."""
    resolved_views = resolution.resolve_views(parts, grid, tile_origins)
    keys = {name: [np.zeros(0)] for name in ("area_um2", "x", "y")}
    interior_counts, view_counts, seam_indices, whole_views = [], [], [], []
    object_count = 0
    for resolved in resolved_views.iterate_parts(parts.select(KEY_TABLE, VIEW_TABLE)):
        _, seam_keys, object_indices = _collect_seam_objects(resolved, measurer, grid)
        for name, chunks in keys.items():
            chunks.append(np.r_[resolved.part[KEY_TABLE][name].to_numpy(), seam_keys[name]])
        object_count += len(keys["x"][-1])
        _check_object_count(object_count)
        interior_counts.append(len(resolved.part[KEY_TABLE]))
        view_counts.append(len(resolved.part[VIEW_TABLE]))
        seam_indices.append(object_indices)
        whole_views.append(resolved.whole_views.select([".spans", ".object"]))
    part_ends = np.cumsum(list(map(len, keys["x"][1:])), dtype=np.int64)
    order = np.lexsort([np.concatenate(keys.pop(name)) for name in list(keys)])
    ids = np.empty(len(order), np.int32)
    ids[order] = np.arange(1, len(order) + 1, dtype=np.int32)
    ids_by_object, interior_ids = np.zeros(sum(view_counts) + 1, np.int32), []
    ids_by_part = np.split(ids, part_ends)[:-1]
    for part_ids, count, indices in zip(ids_by_part, interior_counts, seam_indices, strict=True):
        interior_ids.append(part_ids[:count])
        ids_by_object[indices] = part_ids[count:]
    view_ids = np.split(
        ids_by_object[resolved_views.object_indices], np.cumsum(view_counts, dtype=int)
    )
    patches: _PatchesByTile = defaultdict(list)
    for table in filter(len, whole_views):
        objects = ObjectSpans.from_arrow(table[".spans"])
        _add_patches(patches, objects, ids_by_object[table[".object"].to_numpy()], grid.size)
    return _Numbering(resolved_views, ids_by_object, interior_ids, view_ids, dict(patches))


def _check_object_count(object_count: int) -> None:
    if object_count > limits.INSTANCE_OBJECTS:
        raise SlideError(
            f"the function returned more than {limits.INSTANCE_OBJECTS:,} objects, the limit for "
            "a slide with instances=True; remove small objects in it, or pass roi"
        )


def _generate_pieces(
    parts: Parts, numbering: _Numbering, measurer: ObjectMeasurer, grid: TileGrid
) -> Iterator[Piece]:
    resolved_parts = numbering.resolution.iterate_parts(parts.select(ROW_TABLE, VIEW_TABLE))
    for resolved, interior_ids in zip(resolved_parts, numbering.interior_ids, strict=True):
        yield Piece(resolved.part[ROW_TABLE], pa.table({"id": interior_ids}))
        objects, keys, object_indices = _collect_seam_objects(resolved, measurer, grid)
        seam_ids = numbering.ids_by_object[object_indices]
        yield Piece(measurer.pack_rows(objects, keys), pa.table({"id": seam_ids}))


def _encode_parts(
    numbering: _Numbering, parts: Parts, indices: Sequence[int], grid: TileGrid
) -> Callable[[], Part]:
    """Store the chunks of the tiles of the parts at `indices`, and return their loader."""
    tables, size = [], grid.size
    for index, part in zip(
        indices, parts.take(indices).select(SPAN_TABLE, VIEW_TABLE), strict=True
    ):
        cores = grid.get_cores(views.get_origins(part[VIEW_TABLE]))
        pieces = ObjectSpans.from_arrow(part[VIEW_TABLE][".spans"]).clip(cores)
        interior_objects = ObjectSpans.from_arrow(part[SPAN_TABLE]["spans"])
        patches: _PatchesByTile = defaultdict(list)
        _add_patches(patches, pieces, numbering.view_ids[index], size)
        _add_patches(patches, interior_objects, numbering.interior_ids[index], size)
        # The objects of a tile are drawn over the views of other tiles.
        for tile_index, tile_patches in patches.items():
            tile_patches[:0] = numbering.whole_view_patches.get(tile_index, ())
        tables.append(_encode_chunks(patches, size))
    return parts.spill(f"chunks-{indices[0]}", {_CHUNK_TABLE: pa.concat_tables(tables)})


def _add_patches(patches: _PatchesByTile, objects: ObjectSpans, ids: Array, size: int) -> None:
    """Split `objects` at the borders of the cores of `size` pixels, and add them to `patches`."""
    rows, starts, stops = objects.spans.T
    tile_columns, indices = expand_ranges(starts // size, (stops - 1) // size + 1)
    tile_rows, span_ids = rows[indices] // size, ids[objects.object_indices[indices]]
    keys = compute_row_major_keys(tile_rows, tile_columns)
    order = np.argsort(keys, kind="stable")
    for group in np.split(order, find_run_starts(keys[order]))[1:]:
        row, column = int(tile_rows[group[0]]), int(tile_columns[group[0]])
        origin = np.array([row, column, column], np.int32) * size
        spans = (objects.spans.take(indices[group], 0) - origin).clip(0, size)
        patches[row, column].append((spans, span_ids[group]))


def _encode_chunks(patches: _PatchesByTile, size: int) -> pa.Table:
    """Return the Zarr chunk of each tile in `patches`."""
    chunks, labels = [], np.empty((size, size), np.int32)
    for (row, column), tile_patches in patches.items():
        labels.fill(0)
        for spans, ids in tile_patches:
            fill_spans(spans, ids, labels)
        content = zarr_arrays.encode_chunk(labels, stitching.ZARR_FORMAT)
        chunks.append({"row": row, "column": column, "content": content})
    schema = pa.schema({"row": pa.int64(), "column": pa.int64(), "content": pa.large_binary()})
    return pa.Table.from_pylist(chunks, schema)
