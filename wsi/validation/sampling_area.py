"""The tissue in which counting frames are sampled, and the part of a frame that can be marked."""

import numpy as np
import shapely

from wsi import registry
from wsi.declarations import Objects
from wsi.errors import UsageError
from wsi.io import maps
from wsi.io.edits import VesselEdit
from wsi.report.figures import compute_span
from wsi.results.analyzed_area import compute_analyzed_area
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study.corrections.log import CountingFrame, ValidationSample
from wsi.study.records import Record
from wsi.types import Array

# An object that crosses the top or right edge can be marked up to this far beyond that edge.
_MARK_MARGIN_UM = 10
# The unanalyzed area is stored up to this fraction of the side around a frame.
_SURROUNDINGS_FRACTION = 0.5
# Rounding of stored coordinates may leave this fraction of a frame uncovered.
_COVERAGE_TOLERANCE = 1e-3


def get_countable_tables() -> dict[str, Objects]:
    """Return the object declarations of the tables that support validation, by table name."""
    tables = registry.get_tables().items()
    return {
        name: table.objects for name, table in tables if table.objects and table.objects.frame_um
    }


def get_unanalyzed_area(frame: CountingFrame) -> shapely.Geometry:
    """Return the area in and around `frame` that was not analyzed when it was sampled."""
    return shapely.from_wkt(frame.unanalyzed_wkt or "POLYGON EMPTY")


def get_markable_area(sample: ValidationSample, frame: CountingFrame) -> shapely.Geometry:
    """Return the area of `frame` in which marks are valid, in full-resolution pixels.

    There is no margin at the left and bottom, where any object that crosses the edge is excluded.
    """
    left, top, right, bottom = frame.box
    margin_px = _MARK_MARGIN_UM * (right - left) / sample.side_um
    box = shapely.box(left, top - margin_px, right + margin_px, bottom)
    return box - get_unanalyzed_area(frame)


class SamplingArea:
    """The tissue of `slide` in which the objects of `table` were detected."""

    def __init__(self, results: Results, slide: SlideResults, table: str) -> None:
        map_name, layer = get_countable_tables()[table].density or ("", "")
        if not {f"{table}.parquet", f"{map_name}.zarr"} <= slide.files.keys():
            raise UsageError(f"{slide.name} has no finished {table} with a density map")
        record = slide.get_record(f"{table}.parquet")
        if _has_outdated_area(results, slide, record):
            raise UsageError(f"{slide.name} has not been measured with its current regions yet")
        layers = maps.read_maps(slide.get_url(f"{map_name}.zarr"))
        self._slide, self._pixel_um = slide, np.array(slide.slide.require_pixel_size()[::-1])
        self._fractions = np.where(np.isnan(layers[layer]), 0, _get_cell_fractions(layers))
        self._analyzed_area = compute_analyzed_area(results, slide, table) & shapely.box(
            0, 0, slide.slide.width, slide.slide.height
        )
        self._counted_area = self._analyzed_area - _get_rejected_cores(record)
        shapely.prepare(self._counted_area)
        self.extent_um = np.array([compute_span(layers[axis])[1] for axis in "xy"])

    def get_tissue_fractions(self, points_um: Array) -> Array:
        """Return the probability that each (x, y) of `points_um` is on tissue that is counted."""
        fractions = self._read_fractions(points_um)
        candidates = np.flatnonzero(fractions)
        points_px = points_um[candidates] / self._pixel_um
        fractions[candidates] *= shapely.intersects_xy(self._counted_area, *points_px.T)
        return fractions

    def _read_fractions(self, points_um: Array) -> Array:
        shape = np.array(self._fractions.shape[::-1])
        columns, rows = (points_um / self.extent_um * shape).astype(np.intp).clip(0, shape - 1).T
        return self._fractions[rows, columns]

    def create_frame(self, center_um: Array, side_um: float) -> CountingFrame:
        """Return the frame of `side_um` around `center_um`. It may cross the area's boundary."""
        corners = (center_um + np.c_[[-side_um, side_um]] / 2) / self._pixel_um
        box = corners.ravel().round(2).tolist()
        surroundings = shapely.box(*box).buffer(
            _SURROUNDINGS_FRACTION * (box[2] - box[0]), join_style="mitre"
        )
        unanalyzed_area = shapely.difference(surroundings, self._analyzed_area, grid_size=0.01)
        return CountingFrame(
            slide=self._slide.name,
            content=self._slide.slide_record.content,
            box=box,
            unanalyzed_wkt=unanalyzed_area.wkt if unanalyzed_area.area else None,
        )

    def covers_frame(self, frame: CountingFrame) -> bool:
        """Return whether all of `frame` that was analyzed when it was sampled still is."""
        box = shapely.box(*frame.box)
        uncovered_area = (box - get_unanalyzed_area(frame) - self._analyzed_area).area
        center_um = shapely.get_coordinates(box.centroid) * self._pixel_um
        is_on_tissue = bool(self._read_fractions(center_um)[0])
        return is_on_tissue and uncovered_area <= _COVERAGE_TOLERANCE * box.area


def _get_cell_fractions(layers: dict[str, Array]) -> Array | float:
    """Return the tissue fraction of each cell of the map `layers`, or 1 if it is not stored."""
    if "tissue_mm2" not in layers:
        return layers.get("tissue_fraction", 1)
    cell_um = compute_span(layers["x"])[1] / len(layers["x"])
    return layers["tissue_mm2"] * 1e6 / cell_um**2


def _has_outdated_area(results: Results, slide: SlideResults, record: Record) -> bool:
    """Return whether `record` is stale for a reason other than edits of single vessels."""
    stale_keys = {(stale.slide, stale.analysis) for stale in results.review.stale_records}
    if (record.slide, record.analysis) not in stale_keys:
        return False
    log = results.study.correction_log
    edit_ids = log.get_active_edits(slide.slide_record, results.analyses[record.analysis].edits)
    changed_ids = edit_ids.keys() ^ set(record.edit_ids)
    return not changed_ids or not all(
        key in log.entries and isinstance(log.entries[key].change, VesselEdit)
        for key in changed_ids
    )


def _get_rejected_cores(record: Record) -> shapely.Geometry:
    """Return the union of the cores of `record` that a reviewer rejected."""
    names = {row.get("core") for row in record.rows if row.get("status") == "rejected"}
    return shapely.union_all(
        [
            shapely.Point(core["x"], core["y"]).buffer(core["diameter_px"] / 2)
            for name, core in record.cores.items()
            if name in names
        ]
    )
