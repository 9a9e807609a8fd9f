"""Export of outlines and maps as OME-Zarr images that are aligned with the slide."""

import math

import numpy as np
import shapely

from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.io import maps, parquet
from wsi.io.omezarr import BLOCK_SIZE_PX, Pyramid
from wsi.types import Json, OmeVersion


def write_label_image(url: str, table_url: str, version: OmeVersion) -> None:
    """Rasterize the outlines in `table_url` at full resolution. Label n is row n, from 1."""
    provenance = parquet.read_provenance(table_url)
    pyramid = Pyramid(url, tuple(provenance["source_shape"]), "uint32", version=version)
    pyramid.create_arrays()
    label_count, written_blocks = 0, set()
    for table in parquet.stream_row_groups(table_url, ["geometry"]):
        shapes = shapely.from_wkb(table["geometry"].to_numpy())
        tree = shapely.STRtree(shapes)
        extent = (
            raster.compute_bounding_box(shapely.box(*shapely.total_bounds(shapes)))
            if len(shapes)
            else Box(0, 0, 0, 0)
        )
        for block in (
            extent.align_to_grid(BLOCK_SIZE_PX) & pyramid.get_level_box(0)
        ).iterate_blocks(BLOCK_SIZE_PX):
            block_polygon = shapely.box(block.left, block.top, block.right, block.bottom)
            if len(shape_indices := np.sort(tree.query(block_polygon))):
                new_labels = raster.rasterize_labels(
                    shapes[shape_indices], block, label_count + 1 + shape_indices
                )
                existing_labels = pyramid.read_block(0, block) if block in written_blocks else 0
                pyramid.write_block(
                    0, block, np.where(existing_labels, existing_labels, new_labels)
                )
                written_blocks.add(block)
        label_count += len(shapes)
    for level in range(1, pyramid.level_count):
        written_blocks = {
            block.to_grid_cells(2).align_to_grid(BLOCK_SIZE_PX) & pyramid.get_level_box(level)
            for block in written_blocks
        }
        for block in written_blocks:
            pyramid.downsample_block(level, block)
    colors = [{"label-value": 0, "rgba": [0, 0, 0, 0]}]
    label_metadata: Json = {"image-label": {"version": version, "colors": colors}}
    pyramid.write_metadata(provenance["source_pixel_um"], **label_metadata)


def write_map_image(url: str, maps_url: str, version: OmeVersion) -> None:
    """Write each map in `maps_url` as a channel, or as one for each index of its extra axes."""
    arrays, provenance = maps.open_maps(maps_url)
    cell_centers = [arrays.pop(axis)[()] for axis in "yx"]
    shape = len(cell_centers[0]), len(cell_centers[1])
    channel_counts = {name: math.prod(array.shape[2:]) for name, array in arrays.items()}
    channels = [
        name if channel_count == 1 else f"{name}_{i}"
        for name, channel_count in channel_counts.items()
        for i in range(channel_count)
    ]
    pyramid = Pyramid(url, shape, "float32", channels, version)
    pyramid.create_arrays()
    channel_maxima = np.zeros(len(channels))
    for block in pyramid.get_level_box(0).iterate_blocks(BLOCK_SIZE_PX):
        layer_blocks = (array[block.slices] for array in arrays.values())
        layers = np.dstack(
            [layer_block.reshape(*block.shape, -1) for layer_block in layer_blocks]
        ).astype(np.float32)
        pyramid.write_block(0, block, layers.transpose(2, 0, 1))
        channel_maxima = np.maximum(channel_maxima, np.nan_to_num(layers).max((0, 1)))
    for level in range(1, pyramid.level_count):
        for block in pyramid.get_level_box(level).iterate_blocks(BLOCK_SIZE_PX):
            pyramid.downsample_block(level, block)
    cell_size_um = [
        float(np.ptp(centers) / (len(centers) - 1) if len(centers) > 1 else 2 * centers[0])
        for centers in cell_centers
    ]
    # Map coordinates start at the slide's corner; OME-Zarr's at the center of its first pixel.
    origin_um = [
        centers[0] - pixel_um / 2
        for centers, pixel_um in zip(cell_centers, provenance["source_pixel_um"], strict=True)
    ]
    window_maxima = np.where(channel_maxima > 0, channel_maxima, 1.0).tolist()
    pyramid.write_metadata(
        cell_size_um,
        origin_um,
        omero=pyramid.build_omero_metadata(["FFFFFF"] * len(channels), window_maxima),
    )
