"""Convert the label images of `instances=True` to measured objects, in the map tasks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from wsi.engine.parts import Part
from wsi.imaging.object_spans import ObjectSpans
from wsi.imaging.pixel_outlines import trace_pixel_outlines
from wsi.io import parquet_assembly
from wsi.pipeline.instances import views
from wsi.pipeline.instances.views import TileGrid
from wsi.pipeline.scope import Scope
from wsi.slides.tiles import Tile
from wsi.types import Array

SCHEMA = pa.schema(
    {
        "id": pa.int64(),
        **dict.fromkeys(["x", "y", "area_um2"], pa.float64()),
        "geometry": pa.binary(),
        **dict.fromkeys(["region", "regions"], pa.string()),
    }
)
# The objects that lie within one core: their sort keys, their encoded rows and their pixels.
KEY_TABLE, ROW_TABLE, SPAN_TABLE = "interior_keys", "interior_rows", "interior_spans"


@dataclass(frozen=True)
class ObjectMeasurer:
    """Converts objects in the plane at `mpp` to the rows of `SCHEMA`."""

    scope: Scope
    mpp: float

    def select_in_extent(self, objects: ObjectSpans) -> tuple[ObjectSpans, dict[str, Array], Array]:
        """Return the `objects` whose centroids are in the regions, their keys, and their mask.

        The keys are the full-resolution centroid and the area, which determine the order of ids.
        """
        x, y = (objects.compute_centroids() * self.scope.slide.plane(self.mpp).scale[::-1]).T
        is_inside = self.scope.extent.holds(x, y)
        objects = objects.select(is_inside)
        areas_um2 = objects.compute_areas() * float(self.mpp) ** 2
        return objects, {"x": x[is_inside], "y": y[is_inside], "area_um2": areas_um2}, is_inside

    def pack_rows(self, objects: ObjectSpans, keys: dict[str, Array]) -> pa.Table:
        """Return the rows of `objects` without their ids, for `assemble_table`."""
        plane = self.scope.slide.plane(self.mpp)
        # The last pixel of the plane may extend slightly beyond the slide.
        axes = zip(plane.shape, plane.scale, plane.header.shapes[0], strict=True)
        y_edges, x_edges = (np.minimum(np.arange(n + 1.0) * scale, end) for n, scale, end in axes)
        geometry = trace_pixel_outlines(objects, x_edges, y_edges)
        locations = self.scope.locate_points(keys["x"], keys["y"])
        rows = pa.table({**keys, "geometry": geometry, **locations})
        return parquet_assembly.pack_rows(rows, SCHEMA, ["id"])


class LabelAccumulator:
    """Collects the label images of one task as spans, and measures them together."""

    def __init__(self, measurer: ObjectMeasurer, grid: TileGrid) -> None:
        self._measurer, self._grid = measurer, grid
        self._objects: list[ObjectSpans] = []
        self._origins: list[tuple[int, int]] = []

    def add_result(self, result: Any, tile: Tile) -> None:
        """Add the label image `result` of `tile`. None means that it has no objects."""
        labels, box = np.zeros((0, 0), np.int32), tile.box & tile.plane.box
        if result is not None:
            labels = _validate_labels(result, tile)[box.get_relative_slices(tile.box)]
        self._objects.append(ObjectSpans.from_labels(labels, box.top, box.left))
        self._origins.append(tile.core_box[:2])

    def build_part(self) -> Part:
        """Return the tables of the interior objects, and of the views that cross a seam."""
        objects = ObjectSpans.concatenate(self._objects)
        origins = np.repeat(self._origins, list(map(len, self._objects)), 0)
        is_interior, is_on_seam = views.classify_objects(objects, origins, self._grid)
        seam_views = views.build_label_views(
            objects.select(is_on_seam), origins[is_on_seam], self._grid
        )
        interior_objects, keys, _ = self._measurer.select_in_extent(objects.select(is_interior))
        return views.describe_views(pa.table(seam_views), self._grid) | {
            KEY_TABLE: pa.table(keys),
            ROW_TABLE: self._measurer.pack_rows(interior_objects, keys),
            SPAN_TABLE: pa.table({"spans": interior_objects.to_arrow()}),
        }


def _validate_labels(result: Any, tile: Tile) -> Array:
    """Return `result` as a two-dimensional array of whole numbers that covers `tile`."""
    if isinstance(result, tuple | dict):
        raise TypeError(
            f"instances=True needs a label image, not a {type(result).__name__}; "
            "return only the element with the labels, such as result[0]"
        )
    labels = np.squeeze(np.asarray(result))
    if labels.shape != tile.box.shape:
        raise TypeError(
            f"instances=True needs one label image of shape {tile.box.shape}, which includes the "
            f"overlap, not {np.shape(result)}"
        )
    is_whole_float = labels.dtype.kind == "f" and (labels % 1 == 0).all()
    if labels.dtype.kind not in "iu" and not is_whole_float:
        raise TypeError(
            f"instances=True needs integer labels, not {labels.dtype} values; "
            "label a mask with scipy.ndimage.label(mask)[0]"
        )
    return labels
