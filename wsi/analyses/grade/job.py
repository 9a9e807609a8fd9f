"""The plan, map and reduce steps of `wsi grade`."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from wsi import storage
from wsi.analyses.grade import encoder, outlines, scoring
from wsi.analyses.grade.grader import PROBABILITIES, Grader, migrate_model
from wsi.analyses.grade.windows import WindowFeatureExtractor, WindowJob
from wsi.declarations import Analysis
from wsi.engine.parts import Part
from wsi.errors import UsageError
from wsi.grading import features, isup, specimen, windows
from wsi.io import parquet
from wsi.io.maps import write_maps
from wsi.nuclei.detector import Detector
from wsi.pipeline.fingerprint import is_comparable_key
from wsi.pipeline.scope import Scope
from wsi.pipeline.work import Work
from wsi.storage.digests import compute_boundary_digest
from wsi.study.records import Outcome, Record
from wsi.types import Json

if TYPE_CHECKING:
    from wsi.report.slide import Page


class GradeJob(WindowJob):
    stages = ("nuclei", "grade")

    def __init__(self, analysis: Analysis, options: Any, parameters: Any) -> None:
        super().__init__(analysis, options, parameters)
        model = migrate_model(self.models["grade"])
        self.grader = Grader.from_model(model, parameters)
        used = set(self.grader.classifier.features.tolist())
        self.windows = WindowFeatureExtractor(
            Detector(parameters, self.models["nuclei"], options.segmenter),
            set(features.NAMES) if parameters.all_features else used & set(features.NAMES),
            self.grader.network,
            encoder.load_matching_encoder(model, options.encoder),
            model.card.settings["min_tissue"],
        )
        encoder.add_encoder_to_recipe(self, options.encoder, self.windows.encoder)
        if unknown := used - set(self.windows.names):
            raise UsageError(
                f"the grade model lacks its feature {min(unknown)}; upgrade wsi, or train it again"
            )

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        scope, rule = work.scope, self._select_rule(work.scope)
        content_digest = compute_boundary_digest(work.entry.url)
        training_digests = self.models["grade"].arrays["seen"]
        edges = outlines.compute_cell_edges(work.slide.plane(self.mpp))
        grades, specimens = [], []
        outline_rows: dict[str, list[Json]] = {"scores": [], "pattern_regions": []}
        for region, window_table in zip(
            scope.regions or [scope.extent], self.windows.collect_windows(scope, parts), strict=True
        ):
            row, window_table = self.grader.grade_specimen(
                region, window_table, scope.area_mm2(region), rule
            )
            row["seen_in_training"] = bool(
                compute_specimen_digest(content_digest, row.get("core")) in training_digests
            )
            grades.append(row)
            specimens.append(window_table)
            outline_rows["scores"] += outlines.build_specimen_rows(row, window_table, region, edges)
            outline_rows["pattern_regions"] += outlines.iterate_pattern_rows(
                row, window_table, region, edges
            )
        all_windows = pd.concat(specimens)
        parquet.write_table(
            work.file("features.parquet"),
            self.windows.build_schema(),
            [all_windows],
            work.provenance,
        )
        for name, rows in outline_rows.items():
            work.write_table(name, [pd.DataFrame(rows)])
        self._write_map(work, all_windows)
        measures = {"tissue_mm2": scope.area_mm2(scope.extent)} | scoring.get_slide_measures(grades)
        row_warnings = scoring.build_warnings(grades)
        return Outcome(
            row_warnings=row_warnings,
            measures=scope.build_slide_row(measures) | {"n_graded": scoring.count_graded(grades)},
            tables={"grades": grades},
            warnings=scope.warnings + row_warnings + self._describe_nuclei_mismatches(),
        )

    def _select_rule(self, scope: Scope) -> isup.Rule:
        rule: isup.Rule = self.p.rule
        if self.p.rule != "auto":
            return rule
        mask = scope.tissue.mask
        is_biopsy = not scope.tma and specimen.is_needle_biopsy(mask.cells, mask.cell_um)
        return "biopsy" if is_biopsy else "resection"

    def _write_map(self, work: Work, window_table: pd.DataFrame) -> None:
        y, x = (
            windows.compute_centers(side) * self.mpp for side in work.slide.plane(self.mpp).shape
        )
        names = [*PROBABILITIES, "pattern"]
        window_table = window_table.loc[window_table["pattern"].notna(), ["row", "col", *names]]
        layers = np.full((len(names), len(y), len(x)), np.nan)
        layers[:, window_table["row"], window_table["col"]] = (
            window_table[names].to_numpy(np.float64).T
        )
        layers_by_name = dict(zip(names, layers, strict=True))
        write_maps(work.file("patterns.zarr"), layers_by_name, y, x, work.provenance)

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.grade.page import build_page

        return build_page(work, record, self.models["grade"].card, self.grader)

    def _describe_nuclei_mismatches(self) -> list[str]:
        """Return a warning if nuclei detection differs from that used to train the model."""
        trained, evidence = self.models["grade"].card.settings, self.p.evidence
        if not self.grader.classifier.uses_nuclei:
            return []
        trained_key, key = trained.get("segmenter"), self.recipe.get("segmenter")
        if trained_key != key and (not trained_key or not key or is_comparable_key(trained_key)):
            return ["the grade model was trained with another segmenter"]
        if trained["evidence"] != evidence:
            return [
                f"the grade model was trained with {trained['evidence']} evidence, not {evidence}"
            ]
        if evidence == "net" and trained["nuclei_model"] != self.recipe["nuclei_model"]:
            return ["the grade model was trained with another nuclei model"]
        return []


def compute_specimen_digest(content_digest: str, core: str | None) -> str:
    """Return an anonymous identifier by which a model recognizes its training specimens."""
    return storage.compute_digest(f"{content_digest}:{core or ''}")
