import json

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import save_corrections, write_regions
from wsi.io.edits import VesselEdit
from wsi.pipeline.scope import Region, Scope

REGIONS = [
    ("Stroma", shapely.box(0, 0, 700, 900)),
    ("Tumor", shapely.box(300, 0, 1000, 900)),
    ("Tumor bed", shapely.box(500, 200, 600, 1000)),
]


def count_by_class(table):
    return table["regions"].str.get_dummies().sum().to_dict()


def get_expected_counts(results, column):
    return results.regions.set_index("region")[column].to_dict()


def locate_points(regions, x, y):
    scope = Scope(None, None, Region(None), regions, False, None, [])
    return {name: values.to_pylist() for name, values in scope.locate_points(x, y).items()}


def test_locate_points_matches_a_test_of_each_point():
    rng = np.random.default_rng(0)
    circles = shapely.buffer(shapely.points(rng.uniform(20, 80, (70, 2))), 12)
    x, y = rng.uniform(0, 100, (2, 500))
    regions = [Region(circle, {"region": f"c{index}"}) for index, circle in enumerate(circles)]
    expected = [
        [f"c{index}" for index in np.flatnonzero(shapely.intersects_xy(circles, *point))]
        for point in zip(x, y, strict=True)
    ]
    assert locate_points(regions, x, y) == {
        "region": [names[0] if names else None for names in expected],
        "regions": ["|".join(names) or None for names in expected],
        "core": [None] * 500,
    }


def test_locate_points_skips_missing_cores_and_escapes_the_separator():
    square = shapely.box(0, 0, 2, 2)
    regions = [
        Region(square, {"core": "A1", "region": "a|b"}, "missing"),
        Region(square, {"core": "A2", "region": "a|b"}),
    ]
    assert locate_points(regions, np.ones(1), np.ones(1)) == {
        "region": ["a|b"],
        "regions": ["a%7Cb"],
        "core": ["A2"],
    }


def test_vessel_table_reproduces_counts_after_a_correction(ihc_slide, tmp_path, client):
    roi, out = write_regions(tmp_path / "roi.geojson", *REGIONS), tmp_path / "out"
    options = {"roi": roi, "client": client, "no_report": True}
    results = wsi.measure_mvd(ihc_slide, out, **options)
    original_counts = get_expected_counts(results, "n_vessels")
    vessels = results["ihc"].table("vessels").query("kind == 'microvessel'")
    assert count_by_class(vessels) == original_counts
    assert (vessels["region"] == "Tumor").sum() < original_counts["Tumor"]
    assert count_by_class(results["ihc"].table("subimages")) == get_expected_counts(
        results, "n_subimages"
    )

    point = vessels.query("regions == 'Stroma|Tumor'")["geometry"].iloc[0].representative_point()
    save_corrections(out, "ihc", VesselEdit(at=(point.x, point.y), add=False))
    results = wsi.measure_mvd(ihc_slide, out, **options)
    vessels = results["ihc"].table("vessels").query("kind == 'microvessel'")
    assert count_by_class(vessels) == get_expected_counts(results, "n_vessels")
    assert count_by_class(vessels)["Tumor"] == original_counts["Tumor"] - 1


@pytest.mark.parametrize("export_format", ["csv", "geojson"])
def test_exported_nuclei_reproduce_counts(he_slide, tmp_path, client, export_format):
    roi, out = write_regions(tmp_path / "roi.geojson", *REGIONS), tmp_path / "out"
    results = wsi.segment_nuclei(he_slide, out, roi=roi, client=client, no_report=True)
    wsi.export(out, format=export_format, gzip=False, client=client)
    (path,) = out.rglob(f"nuclei.{export_format}")
    if export_format == "csv":
        table = pd.read_csv(path)
    else:
        features = json.loads(path.read_bytes())["features"]
        table = pd.DataFrame(feature["properties"]["metadata"] for feature in features)
    assert count_by_class(table) == get_expected_counts(results, "n_nuclei")
    assert (table["regions"] == "Stroma|Tumor").any()
