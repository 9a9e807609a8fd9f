"""The job that computes engineered features per window, and their means per specimen."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from wsi.analyses.grade.windows import WindowFeatureExtractor, WindowJob
from wsi.declarations import Analysis
from wsi.engine.parts import Part
from wsi.grading import features
from wsi.io import parquet
from wsi.nuclei.detector import Detector
from wsi.pipeline.scope import Region
from wsi.pipeline.work import Work
from wsi.study.records import Outcome
from wsi.types import Json


class FeaturesJob(WindowJob):
    stages = ("nuclei",)

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        detector = Detector(parameters, self.models["nuclei"], options.segmenter)
        self.windows = WindowFeatureExtractor(detector, set(features.NAMES))

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        scope = work.scope
        windows_by_region = dict(
            zip(
                scope.regions or [scope.extent],
                self.windows.collect_windows(scope, parts),
                strict=True,
            )
        )
        means = [
            region.identity | _compute_feature_means(windows)
            for region, windows in windows_by_region.items()
        ]
        tables = {
            "window_features": windows_by_region.values(),
            "specimen_features": [pd.DataFrame(means)],
        }
        for name, frames in tables.items():
            schema = self.windows.build_schema(self.analysis.tables[name].columns)
            parquet.write_table(work.file(f"{name}.parquet"), schema, frames, work.provenance)

        def measure_region(region: Region) -> Json:
            region_frames = (
                [windows_by_region[region]]
                if region in windows_by_region
                else windows_by_region.values()
            )
            return {"tissue_mm2": scope.area_mm2(region), "n_windows": sum(map(len, region_frames))}

        return work.outcome(measure_region)


def _compute_feature_means(windows: pd.DataFrame) -> Json:
    """Average the features of `windows`, weighted by tissue fraction and skipping NaN."""
    values = windows[list(features.NAMES)].astype(np.float64)
    weights = values.notna().mul(windows["tissue_fraction"], axis=0)
    return {"n_windows": len(windows), **((values * weights).sum() / weights.sum())}
