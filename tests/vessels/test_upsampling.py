import cv2
import numpy as np
import pytest

from wsi.vessels.evidence import upsample_by_two


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (56, 72)])
def test_upsampling_agrees_with_opencv(shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    exact = cv2.resize(image.astype(np.float32), None, fx=2, fy=2)
    np.testing.assert_allclose(upsample_by_two(image), exact, atol=0.875)
