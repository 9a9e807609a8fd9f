import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import wsi
from tests.helpers import write_small_slide

TILES = pd.DataFrame({"tile_x": [200.0, 0, 200], "tile_y": [100.0, 100, 200]}).assign(
    x=lambda table: table["tile_x"] + 50,
    y=lambda table: table["tile_y"] + 50,
    tissue_fraction=1.0,
    region=["Tumor", None, "Stroma"],
    score=[1.0, 2, 3],
)


@pytest.fixture
def slide(tmp_path):
    yield wsi.open_slide(write_small_slide(tmp_path / "a.tif"))
    pyplot.close("all")


def get_cells(ax):
    """Return the value of each drawn cell by its (left, top, right, bottom)."""
    corners, values = ax.collections[0].get_coordinates(), ax.collections[0].get_array()
    return {
        (*corners[row, column].tolist(), *corners[row + 1, column + 1].tolist()): values[
            row, column
        ]
        for row, column in np.argwhere(~np.ma.getmaskarray(values))
    }


@pytest.mark.parametrize("column", [None, "score", [1, 2, 3]])
def test_heatmap_draws_each_row_on_its_tile(slide, column):
    assert get_cells(wsi.plot.heatmap(slide, TILES.set_axis([7, 3, 5]), column)) == {
        (200, 100, 300, 200): 1,
        (0, 100, 100, 200): 2,
        (200, 200, 300, 300): 3,
    }


def test_heatmap_draws_a_single_tile_and_a_table_of_centers(slide):
    assert get_cells(wsi.plot.heatmap(slide, TILES[:1])) == {(200, 100, 300, 200): 1}
    assert get_cells(wsi.plot.heatmap(slide, TILES.loc[[0, 2], ["x", "y", "score"]])) == {
        (200, 100, 300, 200): 1,
        (200, 200, 300, 300): 3,
    }


def test_heatmap_draws_text_as_classes(slide):
    ax = wsi.plot.heatmap(slide, TILES, "region")
    assert get_cells(ax) == {(200, 100, 300, 200): 1, (200, 200, 300, 300): 0}
    labels = ax.collections[0].colorbar.ax.get_yticklabels()
    assert [label.get_text() for label in labels] == ["Stroma", "Tumor"]


@pytest.mark.parametrize(
    ("table", "column", "message"),
    [
        (TILES.assign(other=1), None, "pass column"),
        (TILES, "scores", "not one of"),
        (TILES, [1, 2], "one scalar for each"),
        (TILES.assign(vector=list(np.eye(3))), "vector", "one scalar for each"),
        (TILES[:0], "score", "at least one row"),
        (pd.concat([TILES, TILES]), "score", "one row per tile of one slide"),
        (pd.DataFrame({"x": [1, 3.3, 9], "y": [2, 7.1, 9], "area": 1}), None, "overlay"),
    ],
)
def test_heatmap_rejects_invalid_tables(slide, table, column, message):
    with pytest.raises(wsi.UsageError, match=message):
        wsi.plot.heatmap(slide, table, column)
