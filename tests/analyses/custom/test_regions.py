"""Tile columns, `min_tissue`, and the results of `reduce` by region class and by patient."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import write_regions, write_small_slide

pytestmark = pytest.mark.usefixtures("working_directory")
map_tiles = partial(wsi.map_tiles, out="out", name="f", size=64, no_report=True)
REGIONS = ("Tumor", shapely.box(0, 0, 100, 200)), ("Stroma", shapely.box(50, 0, 200, 100))


@pytest.fixture
def roi(working_directory):
    write_small_slide("a.tif", side=200)
    return write_regions(Path("roi.geojson"), *REGIONS)


def measure_tissue(tile):
    return {"fraction": tile.tissue[tile.core].mean(), "left": tile.core_box.left * 2 * tile.mpp}


def test_tile_rows_have_the_origin_center_and_tissue_fraction(he_slide):
    options = {"inputs": he_slide, "mpp": 2, "overlap": 5}
    table = map_tiles(measure_tissue, **options)["he"].table("f")
    np.testing.assert_array_equal(table["tissue_fraction"], table["fraction"])
    np.testing.assert_array_equal(table["tile_x"], table["left"])
    assert set(table["x"] - table["tile_x"]) == set(table["y"] - table["tile_y"]) == {128}
    selected = map_tiles(measure_tissue, name="g", min_tissue=0.5, **options)["he"].table("g")
    assert sorted(selected["fraction"]) == sorted(table.query("fraction >= 0.5")["fraction"])
    assert 0 < len(selected) < len(table)
    with pytest.raises(wsi.UsageError, match="min_tissue=50"):
        map_tiles(measure_tissue, min_tissue=50, **options)


def test_returned_column_replaces_the_tile_column_of_the_same_name(roi):
    table = map_tiles(lambda tile: {"region": 3}, "a.tif", roi=roi)["a"].table("f")
    assert set(table["region"]) == {3}


def list_lattice_points(tile):
    y, x = np.mgrid[1:64:2, 1:64:2].reshape(2, -1)
    return pd.DataFrame({"x": x, "y": y})


def count_rows(parts):
    return {"row_count": len(pd.concat(parts))}


def test_object_table_reproduces_the_counts_of_overlapping_regions(roi):
    results = map_tiles(list_lattice_points, "a.tif", roi=roi, reduce=count_rows)
    counts = results.regions.set_index("region")["row_count"].to_dict()
    assert counts == {name: shape.area / 4 for name, shape in REGIONS}
    assert results["a"].table("f")["regions"].str.get_dummies().sum().to_dict() == counts
    assert results.summary["row_count"][0] == shapely.union_all([s for _, s in REGIONS]).area / 4


def test_reduce_receives_the_tiles_of_each_region(roi):
    results = map_tiles(lambda tile: 1, "a.tif", roi=roi, reduce=count_rows)
    table = results["a"].table("f")
    assert table["region"].notna().all()
    counts = results.regions.set_index("region")["row_count"].to_dict()
    assert counts == table["regions"].str.get_dummies().sum().to_dict()


@pytest.mark.parametrize("step", [1, 2])
def test_reduce_receives_arrays_that_are_masked_outside_the_region(roi, step):
    def measure_arrays(parts):
        parts = list(parts)
        area = sum(map(np.count_nonzero, parts)) * step**2 // 3
        return {"area": area, "mean": np.mean([part.mean() for part in parts])}

    results = map_tiles(
        lambda tile: np.ones((64 // step, 64 // step, 3)), "a.tif", roi=roi, reduce=measure_arrays
    )
    regions = results.regions.set_index("region")
    assert regions["area"].to_dict() == {name: shape.area for name, shape in REGIONS}
    assert regions["mean"].tolist() == [1, 1]


def test_dataframes_of_reduce_are_stored_by_region(roi):
    result = map_tiles(
        list_lattice_points,
        "a.tif",
        roi=roi,
        reduce=lambda parts: pd.DataFrame([count_rows(parts)]),
    )["a"]
    assert result.table("f_reduced")["row_count"].tolist() == [7500]
    by_region = result.table("f_reduced_regions").set_index("region")["row_count"]
    assert by_region.to_dict() == {"Tumor": 5000, "Stroma": 3750}


def test_region_without_results_does_not_fail_the_slide(roi):
    def find_point(tile):
        return pd.DataFrame({"x": [5.0], "y": [5.0]}) if tile.origin == (0, 0) else None

    results = map_tiles(
        find_point, "a.tif", roi=roi, reduce=lambda parts: {"right": max(pd.concat(parts)["x"])}
    )
    assert results.regions.set_index("region")["right"].dropna().to_dict() == {"Tumor": 5}
    assert "region Stroma has no results" in results.summary["warnings"][0]


def test_patient_rows_pool_the_results_of_reduce(roi):
    write_small_slide("b.tif", seed=1, side=200)
    write_regions(Path("b.geojson"), ("Tumor", shapely.box(0, 0, 100, 100)))
    Path("cohort.csv").write_text("slide,patient,roi\na.tif,P,roi.geojson\nb.tif,P,b.geojson\n")

    def summarize(parts):
        y = pd.concat(parts)["y"]
        return {"n": len(y), "mean_y": y.mean(), "max_y": y.max(), "unit": "px"}

    results = map_tiles(list_lattice_points, "cohort.csv", reduce=summarize, pool={"max_y": "max"})
    tumor = results.patients.set_index("region").loc["Tumor"]
    assert tumor[["n_slides", "n", "max_y", "unit"]].tolist() == [2, 7500, 199, "px"]
    assert tumor["mean_y"] == pytest.approx((100 * 5000 + 50 * 2500) / 7500, rel=0.01)
    with pytest.raises(wsi.UsageError, match="pool="):
        map_tiles(list_lattice_points, "cohort.csv", pool={"n": "median"})
