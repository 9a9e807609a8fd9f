"""API usage for mypy to check. Each `type: ignore` is an expected error: an unused one fails."""

from pathlib import Path
from typing import assert_type

import numpy as np
import shapely
from dask.delayed import Delayed
from numpy.typing import NDArray

import wsi


def compute_mean_colors(batch: wsi.TileBatch) -> NDArray[np.float64]:
    return batch.rgb.mean((1, 2))


def run_study(slides: Path, out: str) -> None:
    results = wsi.measure_mvd(slides, out, hotspots=1, stain="single", roi_class=["Tumor"])
    assert_type(results, wsi.Results)
    assert_type(results.failed, dict[str, str])
    assert_type(results["a"].slide, wsi.Slide)
    assert_type(wsi.grade([slides, wsi.open_slide(slides)], out, compute=False), Delayed)
    assert_type(wsi.measure_mvd(slides, out, compute=False, hotspots=1, workers=2), Delayed)
    wsi.segment_nuclei(slides, out, dry_run=True).to_csv("problems.csv")
    wsi.segment_nuclei(np.zeros((9, 9, 3), np.uint8), out, mpp=0.5, roi=shapely.box(0, 0, 5, 5))
    assert_type(
        wsi.map_tiles(compute_mean_colors, slides, out, size=224, batch_size=64), wsi.Results
    )
    assert_type(wsi.export(out, "csv"), list[str])

    wsi.measure_mvd(slides, out, hotspot=1)  # type: ignore[call-overload]
    wsi.measure_mvd(slides, out, stain="triple")  # type: ignore[call-overload]
    wsi.grade(slides, out, dry_run=True, wrokers=2)  # type: ignore[call-overload]
    wsi.measure_mvd(slides, out, compute=False, stain="triple")  # type: ignore[call-overload]
    wsi.segment_nuclei(slides, out, min_area_um2="8")  # type: ignore[call-overload]
