"""The nuclei of a user's segmenter do not depend on the tiling, whatever their size."""

import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from scipy import ndimage

import wsi
from wsi.phantoms.prostate import generate_prostate_phantom

pytestmark = pytest.mark.usefixtures("working_directory")


def label_even_red(rgb):
    return ndimage.label(rgb[..., 0] % 2 == 0)[0]


def test_objects_wider_than_the_overlap_are_measured_whole():
    rgb, (y, x) = generate_prostate_phantom("5", (520, 520), 0).copy(), np.mgrid[:520, :520]
    rgb[..., 0] |= 1
    discs = [(256, 256, 170), (128, 40, 9), (60, 384, 30), (450, 450, 12)]
    for center_x, center_y, radius in discs:
        rgb[(x - center_x) ** 2 + (y - center_y) ** 2 < radius**2, 0] &= 254
    tifffile.imwrite("a.tif", rgb, tile=(256, 256))
    options = {"mpp": 0.5, "stain": "he", "chromatin": True, "no_report": True}
    tiled, whole = (
        wsi.segment_nuclei("a.tif", str(tile), segmenter=label_even_red, tile=tile, **options)["a"]
        .table("nuclei")
        .sort_values("id", ignore_index=True)
        for tile in (128, 1024)
    )
    expected_areas = sorted(np.pi * radius**2 / 4 for *_, radius in discs)
    np.testing.assert_allclose(sorted(tiled["area_um2"]), expected_areas, rtol=0.05)
    assert shapely.equals_exact(tiled.pop("geometry"), whole.pop("geometry")).all()
    pd.testing.assert_frame_equal(tiled, whole, rtol=1e-4)
