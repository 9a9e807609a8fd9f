from pathlib import Path

import numpy as np
import pytest
import shapely

from tests.pipeline.sources import analyses
from wsi import registry


@pytest.fixture(autouse=True)
def study_inputs(working_directory, monkeypatch):
    """The slide a.tif, with the analyses of the tests installed as plug-ins."""
    installed_analyses = analyses.ANALYSES | registry.get_analyses()
    monkeypatch.setattr(registry, "get_analyses", lambda: installed_analyses)
    analyses.write_slide("a.tif")


@pytest.fixture
def sections():
    """The manifest of a.tif and of its section b.tif."""
    shifted_tissue = shapely.transform(
        analyses.TISSUE, lambda xy: np.add(xy, (analyses.SHIFT_PX, 0))
    )
    analyses.write_slide("b.tif", 1, [shifted_tissue])
    Path("cohort.csv").write_text("image,patient,reference\na.tif,P1,\nb.tif,P1,a.tif\n")
    return "cohort.csv"
