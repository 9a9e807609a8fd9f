"""Analysis runs with degenerate extents and with region classes."""

from functools import partial

import numpy as np
import pytest
import tifffile
from shapely import box

import wsi
from tests.helpers import write_regions, write_small_slide
from wsi.imaging import stains


@pytest.mark.parametrize("shape", [(3000, 1), (1, 3000)])
def test_one_pixel_wide_image_has_no_vessels(tmp_path, client, shape):
    amounts = np.random.default_rng(0).exponential(0.2, (*shape, 2))
    rgb = stains.convert_density_to_rgb(amounts @ [stains.HEMATOXYLIN, stains.DAB])
    tifffile.imwrite(tmp_path / "a.tif", rgb, photometric="rgb")
    results = wsi.measure_mvd(
        tmp_path / "a.tif", tmp_path / "out", mpp=0.5, client=client, no_report=True
    )
    assert results.summary[["status", "n_vessels"]].to_numpy().tolist() == [["done", 0]]


def test_rerun_ignores_class_case_and_order(working_directory):
    bounds_by_class = {
        "Tumor": (0, 0, 150, 300),
        "Stroma": (150, 0, 300, 300),
        "Fold": (0, 0, 300, 50),
    }
    roi = write_regions(
        working_directory / "roi.geojson",
        *((name, box(*bounds)) for name, bounds in bounds_by_class.items()),
    )
    run_nuclei = partial(
        wsi.segment_nuclei, write_small_slide("a.tif"), "out", roi=roi, no_report=True
    )
    first_results = run_nuclei(roi_class=["tumor", "stroma"], exclude_class="fold")
    assert (
        run_nuclei(roi_class=["Stroma", "Tumor"], exclude_class="FOLD").records
        == first_results.records
    )
    with pytest.raises(wsi.UsageError, match="roi_class was"):
        run_nuclei(roi_class="Tumor", exclude_class="fold")
