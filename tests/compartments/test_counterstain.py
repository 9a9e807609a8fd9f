import numpy as np

from wsi.compartments import counterstain
from wsi.imaging import stains
from wsi.phantoms.canvas import GLASS
from wsi.phantoms.tumor import generate_tumor_phantom


def test_counterstain_keeps_hematoxylin_and_hides_vessels():
    stained, unstained = (
        generate_tumor_phantom(0, (600, 600), vessels_per_mm2=(0, count)) for count in (900, 0)
    )
    stained_gray, unstained_gray = (
        counterstain.extract_counterstain(phantom.rgb[::2, ::2], np.array(GLASS)).mean(-1)
        for phantom in (stained, unstained)
    )
    is_wall = (unstained.rgb.astype(int) - stained.rgb)[::2, ::2, 2] > 60
    assert is_wall.sum() > 1000
    assert abs(np.median(stained_gray[is_wall] - unstained_gray[is_wall])) < 2
    expected = stains.compute_density(unstained.rgb[::2, ::2], GLASS)[..., 0]
    assert np.corrcoef(expected.ravel(), -unstained_gray.ravel())[0, 1] > 0.98
