"""Classification of profiles that may not be microvessels: debris, nuclei and glomeruli."""

import cv2
import numpy as np
import pandas as pd
import shapely

from wsi.imaging import morphology
from wsi.slides.tissue.mask import Mask
from wsi.types import Array
from wsi.vessels.parameters import VesselParameters

_TUFT_SMOOTHING_UM = 22.0
# Minimum fraction of a tuft's core that is wall edge.
_TUFT_EDGE_FRACTION = 0.23
# The rim needs only this fraction of the core's score, within this distance of the core.
_TUFT_RIM_SCORE, _TUFT_RIM_UM = 0.58, 50
_MIN_TUFT_UM2 = 5000.0
# Distinguishes a capillary network from one thick wall of the same density.
_MIN_TUFT_VESSELS = 4
# Area range and minimum width of a nucleus. Its blurred edge is measured as a small lumen.
_NUCLEUS_UM2, _MIN_NUCLEUS_WIDTH_UM, _MAX_NUCLEAR_LUMEN_FRACTION = (20, 160), 4, 0.2
_MAX_DEBRIS_LUMEN_FRACTION = 0.2
_MIN_HOST_LUMEN_UM2 = 100


def label_tufts(walls: Array, edges: Array, cell_um: float, parameters: VesselParameters) -> Mask:
    """Return a label for each glomerulus on the cell grid, with 0 as background.

    `walls` and `edges` are fractions of each cell. Thick walls have as much stain as a glomerulus,
    but far fewer edge pixels.
    """
    walls, edges = (
        morphology.apply_gaussian_filter(plane, _TUFT_SMOOTHING_UM / cell_um)
        for plane in (walls, edges)
    )
    score = np.minimum(walls / parameters.tuft_stain_fraction, edges / _TUFT_EDGE_FRACTION)
    cores = morphology.remove_small_objects(score > 1, _MIN_TUFT_UM2 / 4 / cell_um**2)
    near_core = morphology.dilate_mask(cores, _TUFT_RIM_UM / cell_um)
    tuft_mask = morphology.open_mask((score > _TUFT_RIM_SCORE) & near_core, 1.5)
    tuft_mask = morphology.remove_small_objects(tuft_mask, _MIN_TUFT_UM2 / cell_um**2)
    return Mask(cv2.connectedComponents(tuft_mask.view(np.uint8))[1], cell_um)


def select_hosts(vessels: pd.DataFrame) -> pd.DataFrame:
    """Return the `vessels` whose lumen can contain debris."""
    return vessels[vessels["lumen_area_um2"] > _MIN_HOST_LUMEN_UM2]


def is_debris(vessels: pd.DataFrame, hosts: pd.DataFrame) -> Array:
    """Return the mask of solid `vessels` that lie in the lumen of one of `hosts`."""
    host_areas = hosts["area_um2"].to_numpy()
    area = vessels["area_um2"].to_numpy()
    solid = np.flatnonzero(vessels["lumen_area_um2"].to_numpy() < _MAX_DEBRIS_LUMEN_FRACTION * area)
    centers = shapely.points(vessels[["x", "y"]].to_numpy()[solid])
    outlines = shapely.STRtree(shapely.from_wkb(hosts["geometry"].to_numpy()))
    inner, host = outlines.query(centers)
    # The costly exact test is last. Every vessel lies within its own outline, so a host must have
    # over twice its area.
    is_larger = host_areas[host] > 2 * area[solid[inner]]
    inner, host = inner[is_larger], host[is_larger]
    inner = inner[shapely.within(centers[inner], outlines.geometries[host])]
    debris = np.zeros(len(vessels), np.bool_)
    debris[solid[inner]] = True
    return debris


def is_nucleus_like(vessels: pd.DataFrame) -> Array:
    """Return the mask of `vessels` that are round, solid and of nuclear size.

    Some capillaries match, but never the majority of a section's.
    """
    area = vessels["area_um2"]
    solid = vessels["lumen_area_um2"] < _MAX_NUCLEAR_LUMEN_FRACTION * area
    solid &= ~vessels["hollow"]
    is_round = (vessels["elongation"] < 2) & (vessels["calibre_um"] > _MIN_NUCLEUS_WIDTH_UM)
    return (solid & is_round & area.between(*_NUCLEUS_UM2)).to_numpy()


def merge_tufts(vessels: pd.DataFrame, tuft_labels: Array, px_per_um: float) -> pd.DataFrame:
    """Merge the `vessels` of each tuft into one row. `px_per_um` is at full resolution."""
    merged = [vessels.iloc[:0]]
    for _, members in vessels.groupby(tuft_labels):
        members = members.sort_values(["y", "x"])
        if len(members) < _MIN_TUFT_VESSELS and not members["unresolved"].any():
            merged.append(members)
        else:
            merged.append(_create_tuft_row(members, px_per_um))
    return pd.concat(merged, ignore_index=True)


def _create_tuft_row(members: pd.DataFrame, px_per_um: float) -> pd.DataFrame:
    hull = shapely.GeometryCollection(list(shapely.from_wkb(members["geometry"]))).convex_hull
    means = {
        name: np.average(members[name], weights=members["area_um2"])
        for name in ("x", "y", "pericyte_contact")
    }
    tuft = {
        **members[["lumen_area_um2", "stain_area_um2"]].sum(),
        **means,
        "geometry": hull.wkb,
        "area_um2": hull.area / px_per_um**2,
        "perimeter_um": hull.length / px_per_um,
        "unsplit_share": 1.0,
        "kind": "tuft",
        "unresolved": False,
        "hollow": False,
        "coreless_um2": 0,
    }
    return pd.DataFrame([tuft])
