"""Systematic uniform random sampling of counting frames over the analysed tissue."""

from collections.abc import Iterator, Sequence

import numpy as np

from wsi.errors import UsageError
from wsi.imaging.hilbert import compute_hilbert_order
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study.corrections.log import CountingFrame, ValidationSample
from wsi.types import Array
from wsi.validation.sampling_area import SamplingArea, get_countable_tables

MAX_FRAMES, SIDE_RANGE_UM = 500, (20, 1000)
# Grid offsets are compared until they have this many points in total.
_MAX_OFFSETS, _MAX_COMPARED_POINTS = 16, 100_000


def draw_sample(
    results: Results,
    table: str,
    count: int,
    side_um: float,
    slides: Sequence[str],
    rng: np.random.Generator,
) -> ValidationSample:
    """Draw `count` square frames of width `side_um`, or fewer if no more fit in the tissue.

    Frames are allocated to `slides` in proportion to their tissue area.
    """
    if table not in get_countable_tables():
        raise UsageError(
            f"{table!r} cannot be validated; choose from {', '.join(get_countable_tables())}"
        )
    if not (1 <= count <= MAX_FRAMES and SIDE_RANGE_UM[0] <= side_um <= SIDE_RANGE_UM[1]):
        raise UsageError(
            f"the field count must be 1 to {MAX_FRAMES} and the side {SIDE_RANGE_UM[0]} to "
            f"{SIDE_RANGE_UM[1]} µm; got {count} fields of {side_um:g} µm"
        )
    duplicates = set(results.summary.dropna(subset="duplicate_of")["slide"])
    areas = {
        name: _get_tissue_area_mm2(results[name], table)
        for name in slides
        if name not in duplicates
    }
    if not (total_area := sum(areas.values())):
        raise UsageError(f"none of these slides has finished {table}")
    positions = (np.arange(count) + rng.random()) * total_area / count
    slide_indices = np.searchsorted(np.cumsum(list(areas.values())), positions, "right")
    frames = [
        frame
        for name, frame_count in zip(
            areas, np.bincount(slide_indices, minlength=len(areas)), strict=True
        )
        if frame_count
        for frame in _sample_slide_frames(
            SamplingArea(results, results[name], table), int(frame_count), side_um, rng
        )
    ]
    if not frames:
        raise UsageError(f"no field of {side_um:g} µm is on tissue; choose a smaller side")
    return ValidationSample(table=table, side_um=side_um, frames=tuple(frames))


def _get_tissue_area_mm2(slide: SlideResults, table: str) -> float:
    if f"{table}.parquet" not in slide.files:
        return 0
    record = slide.get_record(f"{table}.parquet")
    rows = (r for r in record.rows or [record.measures] if r.get("status") != "rejected")
    return float(sum(row.get("tissue_mm2") or 0 for row in rows))


def _sample_slide_frames(
    area: SamplingArea, count: int, side_um: float, rng: np.random.Generator
) -> Iterator[CountingFrame]:
    """Yield up to `count` disjoint frames, whose centers are uniform over the tissue of `area`."""
    centers_um = _draw_grid_points(area, side_um, rng)
    if len(centers_um) > count:
        # Equal steps along this curve are spread evenly in x and y, unlike those along rows.
        order = compute_hilbert_order(centers_um)
        steps = (np.arange(count) + rng.random()) * len(order) / count
        centers_um = centers_um[order[steps.astype(np.intp)]]
    for center_um in centers_um:
        yield area.create_frame(center_um, side_um)


def _draw_grid_points(area: SamplingArea, spacing_um: float, rng: np.random.Generator) -> Array:
    """Return the points on tissue of a square grid with a random offset.

    A fixed-size subsample favors the points of an offset that has few. To cancel that bias, an
    offset is drawn with a probability proportional to its point count.
    """
    grids: list[Array] = []
    while len(grids) < _MAX_OFFSETS and sum(map(len, grids)) < _MAX_COMPARED_POINTS:
        x, y = (np.arange(rng.random() * spacing_um, end, spacing_um) for end in area.extent_um)
        points = np.stack(np.meshgrid(x, y), -1).reshape(-1, 2)
        grids.append(points[rng.random(len(points)) < area.get_tissue_fractions(points)])
    sizes = np.array(list(map(len, grids)))
    return grids[rng.choice(len(grids), p=sizes / sizes.sum())] if sizes.any() else grids[0]
