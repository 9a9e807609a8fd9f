"""The job that computes features of labeled slides, and caches them for later training runs."""

import json
from collections.abc import Collection, Iterable
from copy import copy
from dataclasses import replace
from typing import Self

import numpy as np
import pyarrow as pa
from pydantic import Field

from wsi import storage
from wsi.analyses.grade.declaration import WindowParameters
from wsi.analyses.grade.encoder import Encoder
from wsi.analyses.grade.windows import WindowFeatureExtractor, WindowJob
from wsi.analyses.nuclei.declaration import NucleiOptions
from wsi.declarations import Analysis
from wsi.engine.parts import Part
from wsi.grading import features, windows
from wsi.io import parquet
from wsi.models import Model
from wsi.nuclei.detector import Detector
from wsi.nuclei.parameters import NucleiParameters
from wsi.pipeline.work import Work
from wsi.study.records import Outcome


class VariantParameters(WindowParameters):
    variants: int = Field(
        3,
        ge=0,
        le=20,
        description="Restained and rescanned copies of each window to train on. "
        "Adaptation uses none unless this is set.",
    )


_ANALYSIS = Analysis(
    name="training",
    summary="",
    job="",
    parameters=VariantParameters,
    options=NucleiOptions,
    revision=3,
)


class FeatureJob(WindowJob):
    stages = ("nuclei", "grade", "encoder")

    def __init__(
        self,
        options: NucleiOptions,
        parameters: VariantParameters,
        engineered: bool,
        network: Model | None,
        encoder: Encoder | None,
    ) -> None:
        """Configure the job. `engineered` computes all engineered families, for later reuse."""
        super().__init__(_ANALYSIS, options, parameters)
        if encoder:
            self.add_user_code("encoder", encoder.encode)
            self.recipe["probe"] = storage.compute_digest(
                encoder.probe.astype(np.float16).tobytes()
            )
        self.recipe |= {"designed": engineered, "network": network and network.digest}
        del self.recipe["grade_model"], self.recipe["encoder_model"]
        if not engineered:
            # Nuclei are not detected, so their parameters must not invalidate cached features.
            for key in ("nuclei_model", *NucleiParameters.model_fields):
                del self.recipe[key]
        self.windows = WindowFeatureExtractor(
            Detector(parameters, self.models["nuclei"], options.segmenter),
            set(features.NAMES if engineered else ()),
            network,
            encoder,
            windows.MIN_TISSUE if engineered else windows.MIN_TISSUE_FOR_NETWORKS,
            parameters.variants,
        )

    def copy_without_variants(self) -> Self:
        job = copy(self)
        job.windows = replace(self.windows, variants=0)
        job.recipe = self.recipe | {"variants": 0}
        return job

    def select_feature_names(self, families: Collection[str]) -> list[str]:
        """Return the names of the job's features that belong to `families`."""
        names = (name for name in self.windows.names if name not in features.QUALITY_METRICS)
        return [name for name in names if features.get_family(name) in families]

    @property
    def digest(self) -> str:
        return storage.compute_digest(json.dumps(self.recipe, sort_keys=True))[:8]

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        scope = work.scope
        specimens = zip(
            self.windows.collect_windows(scope, parts), scope.regions or [scope.extent], strict=True
        )
        frames = (
            window_table.assign(patient=region.identity.get("patient"))
            for window_table, region in specimens
        )
        schema = pa.schema(
            [*self.windows.build_schema(), ("variant", pa.int64()), ("patient", pa.string())]
        )
        parquet.write_table(work.file("features.parquet"), schema, frames, work.provenance)
        return Outcome(measures=scope.build_slide_row({}), warnings=scope.warnings)
