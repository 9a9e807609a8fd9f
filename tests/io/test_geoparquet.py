"""GeoParquet region files, as GeoPandas writes them."""

import geopandas
import pandas as pd
import pytest
import shapely

from wsi.errors import SlideError
from wsi.io.annotations.annotation_files import read_annotations

SQUARE = shapely.box(0, 0, 10, 10)
BOW_TIE = shapely.Polygon([(0, 0), (10, 10), (10, 0), (0, 10)])


@pytest.mark.parametrize(
    ("columns", "expected_labels"),
    [
        ({}, ["Unclassified"] * 2),
        ({"class_name": ["Tumor ", None], "name": ["a", "b"]}, ["Tumor", "Unclassified"]),
        ({"class": pd.Categorical(["B", "A"])}, ["B", "A"]),
        ({"class": [None, None]}, ["Unclassified"] * 2),
        ({"label": [0, 3]}, ["0", "3"]),
        ({"classification": [{"name": "Tumor"}, None]}, ["Tumor", "Unclassified"]),
        ({"classification": ['{"name": "Tumor"}', "{x}"]}, ["Tumor", "{x}"]),
    ],
)
def test_classes_are_read_and_outlines_are_repaired(tmp_path, columns, expected_labels):
    table = geopandas.GeoDataFrame(columns, geometry=[shapely.force_3d(SQUARE), BOW_TIE])
    table.rename_geometry("outline").to_parquet(path := tmp_path / "a.parquet")
    areas = read_annotations(str(path))
    assert [area.label for area in areas] == expected_labels
    assert [area.geometry.area for area in areas] == [100, 50]


@pytest.mark.parametrize(
    ("write_file", "message"),
    [
        (lambda path: path.write_text("x,y"), "not valid GeoParquet"),
        (pd.DataFrame({"x": [1]}).to_parquet, "no column 'geometry'"),
        (pd.DataFrame({"geometry": [b"\x01\x03"]}).to_parquet, "not valid GeoParquet"),
        (
            lambda path: geopandas.GeoDataFrame(geometry=[SQUARE]).to_parquet(
                path, geometry_encoding="geoarrow"
            ),
            "write it as WKB",
        ),
    ],
)
def test_invalid_file_is_an_error_that_names_the_cause(tmp_path, write_file, message):
    write_file(path := tmp_path / "a.parquet")
    with pytest.raises(SlideError, match=message):
        read_annotations(str(path))
