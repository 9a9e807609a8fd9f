"""The table of all slides, when their columns differ."""

import pytest

import wsi
from tests.helpers import write_small_slide


def map_slides(function, directory, client):
    slides = [
        write_small_slide(directory / "a.tif"),
        write_small_slide(directory / "b.tif", side=400),
    ]
    return wsi.map_tiles(
        function, slides, directory / "out", name="rows", no_report=True, client=client
    )


def test_table_has_the_columns_of_every_slide(tmp_path, client):
    def measure_tile(tile):
        return {"count": 1} if tile.plane.shape[0] == 300 else {"count": 2.5, "extra": 7}

    table = map_slides(measure_tile, tmp_path, client).table("rows")
    rows = table.compute().groupby("slide").first()
    assert rows["count"].to_dict() == {"a": 1, "b": 2.5}
    assert rows["extra"].dropna().to_dict() == {"b": 7}
    assert len(table["extra"].compute()) == len(table["slide"].compute()) == len(table.compute())


def test_table_rejects_incompatible_column_types(tmp_path, client):
    def label_tile(tile):
        return {"label": 1 if tile.plane.shape[0] == 300 else "tumor"}

    results = map_slides(label_tile, tmp_path, client)
    with pytest.raises(wsi.UsageError, match=r"incompatible types.*label"):
        results.table("rows")
