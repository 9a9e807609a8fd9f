import numpy as np
import pandas as pd

import wsi
from wsi.grading.features import NAMES
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom


def test_window_and_specimen_features_are_independent_of_tiling(tmp_path, client):
    cores = [generate_prostate_phantom(pattern, (700, 700), 0, round_core=True) for pattern in "35"]
    canvas.save_slide(slide := tmp_path / "a.tif", assemble_tma([cores], 820))
    options = {"layout": "tma", "client": client}
    whole = wsi.measure_features(slide, tmp_path / "whole", tile=2048, **options)
    tiled = wsi.measure_features(slide, tmp_path / "tiled", tile=512, no_report=True, **options)
    windows, means = (whole["a"].table(f"{kind}_features") for kind in ("window", "specimen"))
    pd.testing.assert_frame_equal(windows, tiled["a"].table("window_features"))
    assert set(NAMES) <= set(windows) & set(means)
    assert means["n_windows"].tolist() == whole.regions["n_windows"].tolist()
    for core, core_windows in windows.groupby("core"):
        expected = np.average(
            core_windows["shape_area_um2"], weights=core_windows["tissue_fraction"]
        )
        assert np.isclose(means.set_index("core")["shape_area_um2"][core], expected)
    # The pattern 5 phantom has larger nuclei.
    assert means["shape_area_um2"][1] > 1.15 * means["shape_area_um2"][0]
