import pickle

import numpy as np
import pytest
import tifffile

import wsi
from tests.slides.slide_files import drop_tiles, make_icc_profile, make_resolution_options
from wsi.imaging.boxes import Box
from wsi.phantoms.prostate import generate_prostate_phantom
from wsi.slides.readers import formats
from wsi.slides.slide import make_detached_plane

RGB = generate_prostate_phantom("3", (500, 620), 0)
BOXES = [Box(-9, -9, 40, 50), Box(100, 170, 231, 333), Box(380, 480, 450, 560)]


@pytest.mark.parametrize(
    ("options", "missing_tiles"),
    [
        ({"compression": "jpeg"}, []),
        ({"compression": "jpeg", "bigtiff": True, "byteorder": ">"}, [0, *range(320, 340)]),
        ({"compression": "jpeg2000"}, []),
        ({"compression": "jpeg", "iccprofile": make_icc_profile(1.8)}, []),
    ],
)
def test_detached_tiff_is_small_and_is_not_opened_again(
    tmp_path, monkeypatch, options, missing_tiles
):
    path = tmp_path / "a.tif"
    tifffile.imwrite(path, RGB, tile=(16, 16), **make_resolution_options(0.5), **options)
    if missing_tiles:
        drop_tiles(path, 0, missing_tiles)
    slide = wsi.open_slide(path)
    expected = [slide.plane(0.6).read(box) for box in BOXES]
    serialized = pickle.dumps(make_detached_plane(slide, 0.6))
    # The offsets and lengths of its 1,248 tiles would take 20 kB.
    assert len(serialized) < 6000
    monkeypatch.delattr(formats, "open_source")
    for box, rgb in zip(BOXES, expected, strict=True):
        np.testing.assert_array_equal(pickle.loads(serialized).read(box), rgb)


def test_detached_plane_of_another_layout_opens_its_file(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", RGB, compression="lzw", **make_resolution_options(0.5))
    plane = pickle.loads(pickle.dumps(make_detached_plane(wsi.open_slide(tmp_path / "a.tif"), 0.5)))
    np.testing.assert_array_equal(plane.read(), RGB)
