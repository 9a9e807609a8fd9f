"""Measurement of vessel outlines and shapes from runs of the evidence image."""

import numpy as np
import pyarrow as pa

from wsi.imaging.contours import Outlines, trace_label_outlines
from wsi.types import Array
from wsi.vessels import clusters, instance_labels, label_sums
from wsi.vessels.evidence import WALL
from wsi.vessels.parameters import VesselParameters

# Minimum area of strong stain or confident core, which rejects faint stromal fibers.
_MIN_CONFIDENT_UM2 = 3
# Minimum stained area, and minimum stained area per length of outline.
_MIN_STAIN_UM2, _MIN_WALL_THICKNESS_UM = 7, 0.25
# A larger stained area is unresolved, unless it is thin enough to be one strand or the wall of one
# wide lumen.
_MAX_STAIN_UM2, _MAX_WALL_THICKNESS_UM = 5000, 15


def find_vessels(
    runs: clusters.Runs, scale: tuple[float, float], parameters: VesselParameters
) -> pa.Table:
    """Return one row per vessel in `runs`. `scale` is full-resolution pixels per µm, as (y, x)."""
    # With no clusters, a blank atlas provides the table's schema.
    origin = np.zeros((1, 2), np.int64)
    blank = clusters.ClusterAtlas(np.zeros((3, 3), np.uint8), frames=origin, shifts=origin)
    tables = [_measure_atlas(atlas, scale, parameters) for atlas in clusters.pack_atlases(runs)]
    return pa.concat_tables(tables or [_measure_atlas(blank, scale, parameters)])


def _measure_atlas(
    atlas: clusters.ClusterAtlas, scale: tuple[float, float], parameters: VesselParameters
) -> pa.Table:
    labels, coreless = instance_labels.label_vessels(atlas.image)
    rows, boxes, depth = label_sums.measure_labels(labels, atlas.image, len(coreless))
    outlines = trace_label_outlines(labels, boxes)
    sums = dict(zip(label_sums.SUMS, rows[1:].T, strict=True))
    is_vessel = (
        (sums["area"] >= parameters.min_vessel_um2) & _is_stained(sums) & (outlines.lengths >= 3)
    )
    sums = {name: values[is_vessel] for name, values in sums.items()}
    boxes = boxes[1:][is_vessel]
    caliber = 2 * depth[1:][is_vessel] - 0.5
    outlines = outlines.select_polygons(is_vessel)

    cluster = atlas.find_clusters(boxes[:, 0], boxes[:, 1])
    shift = atlas.shifts[cluster]
    points = (outlines.points + shift[:, ::-1].repeat(outlines.lengths, 0)) * scale[::-1]
    x, y, elongation = _compute_moments(sums, boxes)
    center_flags = atlas.image[boxes[:, 0] + y.astype(int), boxes[:, 1] + x.astype(int)]

    lumen, perimeter = sums["lumen"], outlines.compute_perimeters()
    lumen_caliber = caliber * np.sqrt(lumen / sums["area"])
    large = lumen_caliber > parameters.max_calibre_um
    length = np.where(large, perimeter, np.hypot(*(boxes[:, 2:] - boxes[:, :2]).T))
    is_single_wall = sums["wall"] < _MAX_WALL_THICKNESS_UM * length
    meshes = large & (np.bincount(cluster, large)[cluster] > instance_labels.MAX_MESHES)
    return pa.table(
        {
            "geometry": Outlines(points, outlines.offsets).to_wkb(),
            "x": (x + (boxes[:, 1] + shift[:, 1])) * scale[1],
            "y": (y + (boxes[:, 0] + shift[:, 0])) * scale[0],
            "kind": pa.array(np.where(large, "large", "microvessel"), pa.string()),
            "area_um2": sums["area"].astype(np.float64),
            "lumen_area_um2": lumen.astype(np.float64),
            "stain_area_um2": sums["wall"].astype(np.float64),
            "perimeter_um": perimeter,
            "calibre_um": caliber,
            "elongation": elongation,
            "pericyte_contact": sums["near_red"] / sums["rim"],
            "unsplit_share": 1 / np.maximum(np.bincount(cluster, ~large)[cluster], 1),
            "unresolved": ((sums["wall"] > _MAX_STAIN_UM2) & ~is_single_wall) | meshes,
            "hollow": (center_flags & WALL) == 0,
            "coreless_um2": coreless[1:][is_vessel],
        }
    )


def _is_stained(sums: dict[str, Array]) -> Array:
    enough_wall = sums["wall"] >= np.maximum(_MIN_STAIN_UM2, _MIN_WALL_THICKNESS_UM * sums["rim"])
    return enough_wall & (sums["confident"] >= _MIN_CONFIDENT_UM2)


def _compute_moments(sums: dict[str, Array], boxes: Array) -> tuple[Array, Array, Array]:
    """Return each label's centroid (x, y) relative to its box, and its elongation.

    Sums are translated to the box in integer arithmetic, so the result is independent of the
    position in the atlas.
    """
    top, left, area = boxes[:, 0].astype(np.int64), boxes[:, 1].astype(np.int64), sums["area"]
    sum_x, sum_y = sums["x"] - left * area, sums["y"] - top * area
    x, y = sum_x / area, sum_y / area
    xx = (sums["xx"] - left * (sums["x"] + sum_x)) / area - x * x + 1 / 12
    yy = (sums["yy"] - top * (sums["y"] + sum_y)) / area - y * y + 1 / 12
    xy = (sums["xy"] - left * sums["y"] - top * sum_x) / area - x * y
    mean, spread = (xx + yy) / 2, np.hypot((xx - yy) / 2, xy)
    return x + 0.5, y + 0.5, np.sqrt((mean + spread) / (mean - spread))
