"""The position, tissue fraction and region of each tile."""

import numpy as np
import pyarrow as pa
import shapely
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import write_regions, write_small_slide
from wsi.imaging.boxes import Box
from wsi.io.cohort import SlideInput
from wsi.pipeline.options import RegionParameters
from wsi.pipeline.scope import find_scope
from wsi.pipeline.tile_column_types import TILE_COLUMNS
from wsi.pipeline.tile_columns import build_tile_columns
from wsi.slides import tiles
from wsi.slides.tissue.mask import Mask


@given(st.integers(0, 99), st.integers(8, 90), st.sampled_from([0.3, 0.5, 2.0, 7.0]))
def test_tissue_fractions_equal_the_mean_of_the_sampled_mask(seed, size, mpp):
    mask = Mask(np.random.default_rng(seed).random((23, 31)) < 0.5, 4.0)
    shape = round(92 / mpp), round(124 / mpp)
    pixels = mask.sample_box(Box.from_shape(shape), mpp)
    origins = tiles.find_core_origins(mask, mpp, shape, size)
    expected = np.array([pixels[y : y + size, x : x + size].sum() / size**2 for y, x in origins])
    np.testing.assert_array_equal(
        tiles.compute_tissue_fractions(mask, mpp, shape, origins[::-2], size), expected[::-2]
    )
    np.testing.assert_array_equal(
        tiles.find_core_origins(mask, mpp, shape, size, 0.5), origins[expected >= 0.5]
    )


def test_tile_has_the_region_of_its_center_or_else_of_its_largest_part(tmp_path):
    roi = write_regions(
        tmp_path / "roi.geojson",
        ("Tumor", shapely.box(0, 0, 110, 300)),
        ("Stroma", shapely.box(170, 0, 220, 300)),
    )
    entry = SlideInput(str(write_small_slide(tmp_path / "a.tif")), roi=str(roi))
    scope = find_scope(entry, entry.open_slide(), RegionParameters())
    origins = np.array([[0, 0], [100, 100], [200, 240], [0, 221]])
    table = pa.table(build_tile_columns(scope, scope.compute_mask(), 0.5, origins, 100))
    assert table.column_names == list(TILE_COLUMNS)
    assert table["region"].to_pylist() == ["Tumor", "Stroma", None, "Stroma"]
    assert table["tile_x"].to_pylist() == [0, 100, 240, 221]
    assert table["x"].to_pylist() == [50, 150, 290, 271]
    np.testing.assert_allclose(table["tissue_fraction"], [1, 0.4, 0, 0], atol=0.05)
