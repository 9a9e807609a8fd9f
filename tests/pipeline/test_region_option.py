"""Assignment of the items of a dict `roi` to slides."""

import json

import pandas as pd
import pytest
from shapely import box

import wsi
from wsi.io.cohort import SlideInput
from wsi.pipeline.sources.region_option import RegionOption


def assign_regions(roi, *urls, directory="/unused"):
    entries = RegionOption(roi, str(directory)).assign_regions(list(map(SlideInput, urls)))
    return [entry.roi for entry in entries]


def test_path_takes_precedence_over_the_stem():
    roi = {"A": "/first.geojson", "/y/a.svs": "/second.geojson"}
    urls = assign_regions(roi, "/x/a.svs", "/y/a.svs", "/y/b.svs")
    assert urls == ["/first.geojson", "/second.geojson", None]


@pytest.mark.parametrize(
    ("keys", "urls"), [(["a"], ["/x/a.svs", "/y/a.svs"]), (["a", "A"], ["/x/a.svs"])]
)
def test_ambiguous_key_is_rejected(keys, urls):
    with pytest.raises(wsi.UsageError, match="'a' of the dict roi matches several"):
        assign_regions({key: f"/{key}.geojson" for key in keys}, *urls)


def test_class_name_that_starts_with_a_brace_is_text(tmp_path):
    classes = ["{tumor}", '{"name": "Stroma"}', None]
    table = pd.DataFrame({"geometry": [box(0, 0, 9, 9)] * 3, "class": classes})
    assign_regions(table, "/a.svs", directory=tmp_path)
    features = json.loads(next(tmp_path.iterdir()).read_text())["features"]
    labels = [feature["properties"]["classification"] for feature in features]
    assert labels == ["{tumor}", {"name": "Stroma"}, None]
