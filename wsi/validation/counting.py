"""Matching of detected objects with a reviewer's marks in counting frames."""

import math
from collections.abc import Mapping
from functools import cache
from pkgutil import resolve_name
from typing import NamedTuple

import numpy as np
import shapely

from wsi.errors import SlideError, UsageError
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study.corrections.log import CountingFrame, ManualCount, ValidationSample
from wsi.types import Array, Json
from wsi.validation.sampling_area import (
    SamplingArea,
    get_countable_tables,
    get_markable_area,
    get_unanalyzed_area,
)
from wsi.vessels.evaluation import match_outlines

MATCH_TOLERANCE_UM = 3
"""The maximum distance between a mark and the outline that it matches."""
_LINE_EXTENSION_PX = 1e7


def is_counted_in_frame(outlines: Array, box: tuple[float, float, float, float]) -> Array:
    """Return a mask of the `outlines` that Gundersen's rule counts in the frame `box`.

    An outline counts if it intersects the frame but not its left or bottom edge or their
    extensions. Frames that tile the plane therefore count each object once, regardless of size.
    """
    left, top, right, bottom = box
    forbidden = shapely.LineString(
        [
            (left, top - _LINE_EXTENSION_PX),
            (left, bottom),
            (right, bottom),
            (right, bottom + _LINE_EXTENSION_PX),
        ]
    )
    return shapely.intersects(outlines, shapely.box(*box)) & ~shapely.intersects(
        outlines, forbidden
    )


class SampleCounts(NamedTuple):
    """The comparison of one reviewer's marks with the current results."""

    rows: list[Json]
    omitted_fields: dict[int, str]
    """The reason why a field has no row, by field number."""


def count_fields(
    results: Results, sample: ValidationSample, marks_by_frame: Mapping[int, ManualCount]
) -> SampleCounts:
    """Return a row of counts for each marked frame that the current results cover."""
    counts = SampleCounts([], {})
    get_area = cache(lambda name: SamplingArea(results, results[name], sample.table))
    for index, frame in enumerate(sample.frames):
        slide = results.slides.get(frame.slide)
        try:
            if index not in marks_by_frame:
                raise UsageError("not marked")
            if slide is None or not slide.slide_record.has_content(frame.content):
                raise UsageError("the slide was removed or has different pixels")
            if not get_area(frame.slide).covers_frame(frame):
                raise UsageError("no longer within the analysed area")
        except (UsageError, SlideError) as error:
            counts.omitted_fields[index + 1] = str(error)
            continue
        marks = marks_by_frame[index]
        bounds = dict(zip(("left", "top", "right", "bottom"), frame.box, strict=True))
        row = {"field": index + 1, "slide": frame.slide, "patient": slide.slide_record.patient}
        row |= {"core": _find_nearest_core(slide, sample.table, frame), **bounds}
        row |= _match_marks(slide, sample, frame, marks)
        counts.rows.append(row | {"is_blind": bool(marks.is_blind)})
    return counts


def _find_nearest_core(slide: SlideResults, table: str, frame: CountingFrame) -> str | None:
    """Return the name of the core nearest to `frame`, or None if `slide` is not a TMA."""
    cores = slide.get_record(f"{table}.parquet").cores
    center = np.reshape(frame.box, (2, 2)).mean(0)
    distances = {name: math.dist(center, (core["x"], core["y"])) for name, core in cores.items()}
    return min(distances, key=distances.__getitem__, default=None)


def _match_marks(
    slide: SlideResults, sample: ValidationSample, frame: CountingFrame, marks: ManualCount
) -> Json:
    """Count the marks, the detections and their matches in `frame`.

    A mark may match an object that the counting rule excludes; that is not a detection error.
    """
    table, objects = slide.open_spatial_table(sample.table), get_countable_tables()[sample.table]
    mpp = table.provenance["source_mpp"]
    low, high = np.reshape(frame.box, (2, 2)) + np.c_[[-1, 1]] * objects.reach_um / mpp
    candidates = table.query_box(low, high, None).to_pandas()
    if objects.counted:
        candidates = candidates[resolve_name(objects.counted)(candidates)]
    # The analyzed area may have grown into the part that the reviewer was told to ignore.
    candidates = candidates[
        ~shapely.intersects_xy(get_unanalyzed_area(frame), candidates["x"], candidates["y"])
    ]
    markable_area, tolerance_px = get_markable_area(sample, frame), MATCH_TOLERANCE_UM / mpp
    outlines = shapely.from_wkb(candidates["geometry"].to_numpy())
    outlines = outlines[shapely.dwithin(outlines, markable_area, tolerance_px)]
    is_counted = is_counted_in_frame(outlines, frame.box)
    points = shapely.points(np.reshape(marks.points, (-1, 2)))
    # Release 0.2.0 stored marks at any position. Those that can denote no counted object are void.
    points = points[
        shapely.dwithin(points, markable_area, tolerance_px)
        | shapely.dwithin(points, shapely.geometrycollections(outlines[is_counted]), tolerance_px)
    ]
    is_matched = match_outlines(outlines, points, tolerance_px)
    return {
        "n_marked": len(points),
        "n_found": int(is_counted.sum()),
        "n_marked_and_found": int(is_matched.sum()),
        "n_found_and_marked": int((is_matched & is_counted).sum()),
    }
