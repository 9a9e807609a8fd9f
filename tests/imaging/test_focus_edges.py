import cv2
import numpy as np
import pytest

from wsi.imaging import focus


@pytest.mark.parametrize(
    ("shape", "contrast"), [((128, 128), 255), ((40, 75), 255), ((90, 33), 20)]
)
def test_edges_agree_with_canny(shape, contrast):
    noise = np.random.default_rng(0).integers(0, 2, shape) * np.float32(contrast)
    image = cv2.GaussianBlur(noise.astype(np.float32), (0, 0), 1.6)
    gradient = np.stack([cv2.Sobel(image, -1, x, 1 - x, ksize=1)[6:-6, 6:-6] for x in (1, 0)])
    is_edge = cv2.Canny(*(gradient * 30).astype(np.int16), 21, 21, L2gradient=True) > 0
    pixels, slopes = focus.find_edges(image)
    assert is_edge.any()
    np.testing.assert_array_equal(pixels, np.flatnonzero(np.pad(is_edge, 6)))
    np.testing.assert_allclose(slopes, np.hypot(*gradient[:, is_edge]), rtol=1e-6)
