import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from wsi.slides import resample

STEPS = st.sampled_from([0.1, 0.5, 0.95, 1, 1.05, 1.5, 2, 3.7])


def blend_rows(rgb, taps):
    indices = taps.first_sources[:, None] + np.arange(taps.weights.shape[1])
    totals = np.einsum("rt,rtxc->rxc", taps.weights.astype(int), rgb.take(indices, 0, mode="clip"))
    return ((totals + 32) // 64).clip(0, 255)


@given(st.integers(1, 40), st.integers(1, 40), STEPS, STEPS, st.data())
def test_kernel_equals_integer_convolution(height, width, step_y, step_x, data):
    def draw_taps(length, step):
        first = data.draw(st.integers(0, int(length / step)))
        return resample.compute_taps(first, first + data.draw(st.integers(1, 30)), step, length)

    rows, columns = draw_taps(height, step_y), draw_taps(width, step_x)
    rgb = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    rgb = rgb[rows.start : rows.stop, columns.start : columns.stop]
    expected = blend_rows(blend_rows(rgb.swapaxes(0, 1), columns).swapaxes(0, 1), rows)
    np.testing.assert_array_equal(resample.resample_image(rgb, rows, columns), expected)
