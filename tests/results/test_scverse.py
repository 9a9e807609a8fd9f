"""Column names in AnnData and SpatialData exports."""

import pytest

import wsi
from tests.helpers import write_small_slide


def test_scverse_exports_sanitize_column_names(working_directory):
    spatialdata = pytest.importorskip("spatialdata", reason='needs the "scverse" extra')
    anndata = pytest.importorskip("anndata")

    def classify_tile(tile):
        return {"tissue type": "tumor", "CD3+/CD8+": True, "Shapes": "round", "shapes": "oval"}

    wsi.map_tiles(classify_tile, write_small_slide("a.tif"), "out", size=256)
    (url,) = wsi.export("out", "spatialdata")
    row = spatialdata.read_zarr(url)["classify_tile_table"].obs.iloc[0]
    expected = {
        "tissue_type": "tumor",
        "CD3__CD8_": True,
        "Shapes_1": "round",
        "own_shapes": "oval",
    }
    assert row[list(expected)].to_dict() == expected
    (url,) = wsi.export("out", "anndata")
    assert {"tissue type", "CD3+_CD8+"} <= set(anndata.read_h5ad(url).obs)
