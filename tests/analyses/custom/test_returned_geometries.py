"""Geometries that a function returns without a DataFrame, and non-integer tile options."""

import numpy as np
import pandas as pd
import pytest
import shapely

import wsi
from tests.helpers import write_small_slide

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize("container", ["list", "series", "array", "single"])
def test_geometries_are_merged_across_tiles(container, client):
    disc = shapely.Point(300, 300).buffer(120)

    def clip_disc(tile):
        local_disc = shapely.transform(disc, lambda xy: xy - tile.origin[::-1])
        piece = local_disc & shapely.box(0, 0, *tile.box.shape)
        pieces = [piece] if piece.area else []
        return {
            "list": pieces,
            "series": pd.Series(pieces),
            "array": np.array(pieces, object),
            "single": piece,
        }[container]

    path = write_small_slide("a.tif", side=600)
    results = wsi.map_tiles(clip_disc, path, "out", size=128, client=client, no_report=True)
    (geometry,) = results["a"].table("clip_disc")["geometry"]
    assert (geometry ^ disc).area < 0.001 * disc.area


@pytest.mark.parametrize(
    "options", [{"size": 224.0}, {"size": (224, 224)}, {"overlap": 0.25}, {"batch_size": 2.5}]
)
def test_non_integer_option_is_rejected(options):
    with pytest.raises(wsi.UsageError, match="integer"):
        wsi.map_tiles(len, "a.tif", "out", **options)
