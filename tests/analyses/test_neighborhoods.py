from types import SimpleNamespace

import numpy as np
import pytest

from wsi.analyses.nuclei.neighborhoods import build_neighborhood_step
from wsi.analyses.nuclei.nucleus_index import NucleusIndex
from wsi.engine.steps import Step, run_steps
from wsi.nuclei.neighbors import NeighborhoodIndex

SCOPE = SimpleNamespace(
    to_um=lambda x, y: (x / 2, y / 2), get_cell_size_px=lambda um: (2 * um, 2 * um)
)


@pytest.mark.parametrize("count", [0, 1, 2, 30, 3000])
def test_columns_from_bands_equal_those_of_one_tree(count):
    rng = np.random.default_rng(count)
    # Sparse nuclei have their nearest neighbor beyond the margin of a band.
    x, y = rng.uniform(0, 500, count), np.sort(rng.exponential(3000, count))
    angles, masks = rng.uniform(-90, 90, count), {"stromal": rng.random(count) < 0.5}
    index = NucleusIndex(SCOPE, [], [], x, y, angles, masks, None)
    actual = run_steps(build_neighborhood_step(Step(lambda: index), 200, 100))
    expected = NeighborhoodIndex(index.get_points_um(), angles, masks, 100).compute_columns(
        np.arange(count)
    )
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values.astype(np.float32))
