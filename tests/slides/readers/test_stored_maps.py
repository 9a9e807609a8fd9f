import numpy as np
import pytest

import wsi


def test_stored_rgb_map_opens_as_a_slide(he_slide, working_directory):
    def halve_tile(tile):
        return tile.rgb[::2, ::2]

    result = wsi.map_tiles(halve_tile, he_slide, "out", size=128)["he"]
    stored = result.map("halve_tile")["halve_tile"].to_numpy()
    slide = wsi.open_slide("out/he/halve_tile.zarr")
    assert (slide.mpp, slide.height, slide.width) == (1, 650, 750)
    is_unwritten = ~stored.any(2, keepdims=True)
    assert 0 < is_unwritten.mean() < 0.5
    np.testing.assert_array_equal(slide.array(), np.where(is_unwritten, 255, stored))


def test_other_map_is_rejected(study_directory):
    with pytest.raises(wsi.SlideError, match="not uint8 RGB"):
        wsi.open_slide(study_directory / "ihc/mvd.zarr")
