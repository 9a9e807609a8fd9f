"""Tile selection for `map_tiles`, `embed`, `TileDataset` and `Slide.tiles`."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from wsi import limits, storage
from wsi.errors import UsageError
from wsi.io.cohort import SlideInput
from wsi.pipeline.entry_regions import read_entry_regions
from wsi.pipeline.options import RegionParameters
from wsi.pipeline.scope import Scope, build_scope
from wsi.pipeline.sources.region_option import RegionOption
from wsi.pipeline.sources.region_sources import attach_region_sources
from wsi.pipeline.sources.slide_matching import match_registered_slides
from wsi.pipeline.tile_columns import build_tile_columns
from wsi.slides.slide import Slide
from wsi.slides.tiles import find_core_origins
from wsi.slides.tissue.detection import find_tissue
from wsi.study import dependencies
from wsi.study.state import Study
from wsi.types import Array, RegionSource


@contextmanager
def attach_regions(
    entries: list[SlideInput], roi: RegionSource | None, study: Study | None = None
) -> Iterator[list[SlideInput]]:
    """Yield `entries` with the regions of `roi`, and with their sources in `study`.

    Shapes are saved in a temporary file.
    """
    with tempfile.TemporaryDirectory() as directory:
        option = RegionOption(roi, directory)
        entries = option.assign_regions(entries)
        if study:
            entries = _attach_trusted_sources(study, entries, option)
        elif name := next((entry.roi_source for entry in entries if entry.roi_source), None):
            raise UsageError(
                f"roi={name!r} needs a study: use TileDataset with results=OUT, or pass the "
                'shapes, such as wsi.open_results(OUT)[SLIDE].table("compartments")'
            )
        # The URL of a file in a directory has no credentials in another process unless it is bound.
        yield [replace(e, roi=e.roi and storage.bind_credentials(e.roi)) for e in entries]


def _attach_trusted_sources(
    study: Study, entries: list[SlideInput], option: RegionOption
) -> list[SlideInput]:
    """Return `entries` with their sources and drawings. A tile cannot carry a review flag."""
    matches = match_registered_slides(study, entries)
    matches = attach_region_sources(study, "", matches, option, entries)

    def complete_entry(entry: SlideInput, match: SlideInput) -> SlideInput:
        sources = {
            role: replace(source, problem=source.problem or source.review_reason)
            for role, source in match.sources.items()
        }
        drawings = dependencies.get_drawings(study, match.name) if match.name else {}
        return replace(match, name=entry.name, sources=sources, edits=drawings)

    return list(map(complete_entry, entries, matches, strict=True))


def check_tile_inputs(entry: SlideInput, slide: Slide, parameters: RegionParameters) -> None:
    """Validate the pixel size and the regions without reading pixels."""
    slide.require_pixel_size()
    read_entry_regions(entry, slide, parameters)


def check_tile_count(slide: Slide, size: int, mpp: float) -> None:
    """Raise `SlideError` if too many tiles of `size` pixels at `mpp` would cover `slide`."""
    tile_count = math.prod(slide.plane(mpp).box.to_grid_cells(size).shape)
    if tile_count > limits.SLIDE_TILES:
        raise slide.make_error(
            f"{tile_count:,} tiles of {size} px at {mpp:g} µm per pixel would cover it, and the "
            f"limit is {limits.SLIDE_TILES:,}; use larger tiles"
        )


def find_tile_scope(entry: SlideInput, slide: Slide, parameters: RegionParameters) -> Scope:
    """Detect the tissue of `slide` in its regions. Any pixel size and image type is accepted."""
    regions = read_entry_regions(entry, slide, parameters)
    scope = build_scope(slide, find_tissue(slide, parameters), regions, parameters, None)
    if scope.tissue.rejection_reason:
        scope.warnings.append("it is not colour brightfield, so its tissue mask is unreliable")
    return scope


def load_slide_scope(
    slide: Slide,
    roi: RegionSource | None,
    roi_class: str | Sequence[str],
    exclude_class: str | Sequence[str],
) -> Scope:
    """Return the scope of the open `slide`, with its cached tissue mask."""
    parameters = RegionParameters.parse({"roi_class": roi_class, "exclude_class": exclude_class})
    with (
        storage.use_storage_options(slide.storage_options),
        attach_regions([SlideInput(slide.url, scene=slide.scene)], roi) as (entry,),
    ):
        regions = read_entry_regions(entry, slide, parameters)
    return build_scope(slide, slide.tissue, regions, parameters, None)


def select_tiles(
    scope: Scope, size: int, mpp: float, min_tissue: float
) -> tuple[Array, dict[str, pa.Array]]:
    """Return the (n, 2) row and column of each core in the plane at `mpp`, and its columns."""
    mask = scope.compute_mask()
    origins = find_core_origins(mask, mpp, scope.slide.plane(mpp).shape, size, min_tissue)
    return origins, build_tile_columns(scope, mask, mpp, origins, size)
