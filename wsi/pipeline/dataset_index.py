"""Find the slides of a `TileDataset`, and list the tiles of each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import joblib
import numpy as np
import pandas as pd

from wsi import storage
from wsi.errors import SlideError, UsageError
from wsi.imaging.normalization import Method
from wsi.io import cohort
from wsi.io.cohort import SlideInput
from wsi.pipeline import tile_selection
from wsi.pipeline.options import RegionParameters
from wsi.slides.plane import Plane
from wsi.slides.sampling import fit_slide_normalizer
from wsi.slides.slide import make_detached_plane
from wsi.study.slide_names import predict_names
from wsi.types import Array, Location, SlideLike

type SlideInputs = (
    Location | SlideLike | pd.DataFrame | Iterable[Location | SlideLike | pd.DataFrame]
)

POSITION_COLUMNS = ("x", "y", "tile_x", "tile_y")
_ITEM_KEYS = {"image", "slide", *POSITION_COLUMNS, "tissue_fraction", "region"}
# For this many slides, threads finish before worker processes would have started.
_MAX_THREADED_SLIDES = 16


@dataclass(frozen=True)
class SlideTiles:
    """The tiles of one slide, in 18 bytes or fewer per tile. It holds no mask or open file."""

    plane: Plane
    is_remote: bool
    origins: Array
    tissue_fractions: Array
    regions: pd.Categorical
    warnings: list[str]

    def compute_positions(self, origins: Array, size: int) -> Array:
        """Return `POSITION_COLUMNS` along the last axis, for the (..., 2) core `origins`."""
        corners, scale = origins[..., ::-1], self.plane.scale[::-1]
        return np.concatenate([(corners + size / 2) * scale, corners * scale], -1)


def find_entries(inputs: SlideInputs, source_mpp: float | None) -> list[SlideInput]:
    """Return the slides in `inputs`, with the names that they would have in a study."""
    items = inputs if isinstance(inputs, list | tuple) else [inputs]
    if any(isinstance(item, Mapping) or getattr(item, "ndim", 0) > 2 for item in items):
        raise UsageError("TileDataset reads files; save in-memory images as TIFF or PNG first")
    entries = cohort.find_slides(inputs)
    return [
        replace(entry, url=storage.bind_credentials(entry.url), default_mpp=source_mpp, name=name)
        for entry, name in zip(entries, predict_names(entries), strict=True)
    ]


def build_slide_rows(entries: list[SlideInput], label: str | None) -> list[dict[str, str]]:
    """Return the name and manifest columns of each entry. Raise if any lacks the column `label`."""
    reserved_keys = _ITEM_KEYS | ({"label"} if label not in (None, "label") else set())
    rows = [
        {"slide": entry.name}
        | ({} if entry.patient is None else {"patient": entry.patient})
        | {
            f"manifest_{name}" if name in reserved_keys else name: value
            for name, value in entry.metadata.items()
        }
        for entry in entries
    ]
    # A DataLoader can collate only items with equal keys and no None.
    blank_row = {name: "" for row in rows for name in row}
    if label not in (None, "region", *blank_row):
        raise UsageError(f"label={label!r} is not one of region, {', '.join(blank_row)}")
    for entry, row in zip(entries, rows, strict=True):
        has_regions = entry.roi or entry.sources
        if label and not (has_regions if label == "region" else row.get(label)):
            remedy = "pass roi" if label == "region" else "fill it in or remove the row"
            raise UsageError(f"label={label!r} has no value for the slide {entry.name}; {remedy}")
    return [blank_row | row for row in rows]


def index_slides(
    function: Callable[[SlideInput], SlideTiles],
    entries: list[SlideInput],
    workers: int | None,
    skip_errors: bool,
) -> list[SlideTiles | SlideError]:
    """Call `function` on `entries` in parallel. With `skip_errors`, errors are returned."""
    options = storage.get_storage_options()

    def run_task(entry: SlideInput) -> SlideTiles | SlideError:
        try:
            with storage.use_storage_options(options):
                return function(entry)
        except SlideError as error:
            if skip_errors:
                return error
            raise

    parallel = joblib.Parallel(
        min(workers or joblib.cpu_count(), len(entries)),
        prefer="threads" if len(entries) <= _MAX_THREADED_SLIDES else "processes",
    )
    return parallel(map(joblib.delayed(run_task), entries))


def index_slide(
    parameters: RegionParameters,
    size: int,
    mpp: float,
    min_tissue: float,
    normalize: Method | None,
    entry: SlideInput,
) -> SlideTiles:
    """Detect the tissue of `entry`, select its tiles, and fit its stain normalization."""
    slide = entry.open_slide()
    tile_selection.check_tile_count(slide, size, mpp)
    scope = tile_selection.find_tile_scope(entry, slide, parameters)
    origins, columns = tile_selection.select_tiles(scope, size, mpp, min_tissue)
    normalizer = fit_slide_normalizer(slide, normalize, scope.tissue)
    return SlideTiles(
        replace(make_detached_plane(slide, mpp), normalizer=normalizer),
        not storage.is_local(slide.url),
        origins.astype(np.int32),
        columns["tissue_fraction"].to_numpy(),
        pd.Categorical(pd.array(columns["region"].fill_null(""), "str")),
        scope.warnings + ["no tile is selected"] * (not len(origins)),
    )
