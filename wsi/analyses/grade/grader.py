"""Application of a grade model to the windows of one specimen."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from wsi.analyses.grade import columns
from wsi.analyses.grade.declaration import GradeParameters
from wsi.grading import decision, isup, network, organ
from wsi.grading.classifier import Classifier
from wsi.grading.decision import Thresholds
from wsi.grading.organ import OrganClassifier
from wsi.grading.parameters import PATTERNS
from wsi.grading.specimen import Specimen
from wsi.grading.windows import MIN_TISSUE
from wsi.models import Model, novelty
from wsi.pipeline.scope import Region
from wsi.types import Array, Json

PROBABILITIES = list(columns.PROBABILITIES)
# Nuclear features are meaningless in a window with fewer nuclei (fat, mucus or a lumen).
_MIN_NUCLEI = 8
# Above this fraction, the unreliable windows may contain the specimen's highest pattern.
_MAX_UNRELIABLE_FRACTION = 0.2


def migrate_model(model: Model) -> Model:
    """Return the grade `model` with defaults for the settings and arrays that 0.1.0 did not store.

    The identity whitening makes the novelty score treat the features as uncorrelated.
    """
    defaults = {"thresholds": Thresholds()._asdict(), "min_tissue": MIN_TISSUE}
    card = model.card.model_copy(update={"settings": defaults | model.card.settings})
    arrays = dict(model.arrays)
    if novelty.WHITENING_KEY not in arrays:
        arrays[novelty.WHITENING_KEY] = np.eye(
            len(Classifier.from_model(model).features), dtype=np.float32
        )
    return replace(model, card=card, arrays=arrays)


@dataclass(frozen=True)
class Grader:
    classifier: Classifier
    whitening: Array
    thresholds: Thresholds
    settings: Json
    """The settings from the model card."""
    parameters: GradeParameters
    network: Model | None
    organ_classifier: OrganClassifier | None

    @classmethod
    def from_model(cls, model: Model, parameters: GradeParameters) -> Self:
        thresholds = Thresholds.from_model(model)
        if parameters.sure_probability is not None:
            thresholds = thresholds._replace(cancer_above=parameters.sure_probability)
        backbone = network.extract_network(model)
        return cls(
            Classifier.from_model(model),
            novelty.get_whitening(model),
            thresholds,
            model.card.settings,
            parameters,
            backbone,
            OrganClassifier.from_network(backbone) if backbone else None,
        )

    def grade_specimen(
        self, region: Region, windows: pd.DataFrame, area_mm2: float, rule: isup.Rule
    ) -> tuple[Json, pd.DataFrame]:
        """Return the specimen's row, and `windows` with probability and pattern columns added."""
        values = windows[list(self.classifier.features)].to_numpy(np.float64)
        probabilities = self.classifier.predict_probabilities(values)
        pattern = np.full(len(windows), np.nan)
        is_stained = windows["pink_share"].to_numpy() >= self.settings["min_pink_share"]
        is_sharp = windows["sharpness"].to_numpy() >= self.parameters.min_sharpness
        is_usable = is_stained & is_sharp
        if self.classifier.uses_nuclei:
            is_usable &= windows["n_nuclei"].to_numpy() >= _MIN_NUCLEI
        status = self._get_status(region, area_mm2, is_usable, is_stained, is_sharp)
        row: Json = {**region.identity, "status": status, "n_windows": len(windows)}
        weights = windows["tissue_fraction"].to_numpy()
        if status == "graded":
            areas_mm2 = weights / weights.sum() * area_mm2
            grid_indices = windows[["row", "col"]].to_numpy()
            specimen = Specimen.from_windows(
                probabilities[is_usable], areas_mm2[is_usable], *grid_indices[is_usable].T
            )
            prediction = decision.predict_grade(specimen, self.thresholds, rule, self.parameters)
            review_reason = _describe_unreliable_windows(
                is_sharp, is_stained & self._is_in_distribution(values), weights
            )
            if review_reason := review_reason or self._check_organ(windows[is_usable]):
                prediction = prediction._replace(review_reason=review_reason, highest_group=5)
            row |= self._build_result_columns(region, specimen, prediction, rule)
            probabilities[is_usable], weights = specimen.probabilities, weights * is_usable
            pattern[is_usable] = np.take(columns.PATTERN_NUMBERS, prediction.patterns)
        if len(windows):
            means = np.average(probabilities, 0, weights).tolist()
            row |= dict(zip(PROBABILITIES, means, strict=True))
        predictions = pd.DataFrame(
            np.c_[probabilities, pattern], windows.index, [*PROBABILITIES, "pattern"]
        )
        return row, pd.concat([windows, predictions], axis=1)

    def _get_status(
        self, region: Region, area_mm2: float, is_usable: Array, is_stained: Array, is_sharp: Array
    ) -> str:
        if region.status != "done":
            return region.status
        if not len(is_usable) or area_mm2 < self.parameters.min_tissue_mm2:
            return "too_little_tissue"
        if is_stained.mean() < 0.5:
            return "unlike_training_data"
        if is_sharp.mean() < 0.5:
            return "out_of_focus"
        return "graded" if is_usable.any() else "unlike_training_data"

    def _check_organ(self, windows: pd.DataFrame) -> str | None:
        """Return a review reason if the network classifies `windows` as another organ."""
        if not (self.network and self.organ_classifier):
            return None
        names = network.get_feature_names(self.network, "histology")
        values = windows[list(names)].to_numpy(np.float64)
        if self.organ_classifier.is_prostate(values, windows["tissue_fraction"].to_numpy()):
            return None
        return organ.REVIEW_REASON

    def _is_in_distribution(self, values: Array) -> Array:
        novelty_scores = novelty.compute_novelty_score(
            self.classifier.standardize(values), self.whitening
        )
        return novelty_scores <= float(self.settings["max_strangeness"])

    def _build_result_columns(
        self,
        region: Region,
        specimen: Specimen,
        prediction: decision.GradePrediction,
        rule: isup.Rule,
    ) -> Json:
        areas = specimen.sum_pattern_areas(prediction.patterns)
        confident_mm2 = specimen.areas_mm2[
            specimen.cancer_probabilities > self.thresholds.cancer_above
        ].sum()
        fractions = zip(
            (*PATTERNS, "sure_tumour"), np.r_[areas, confident_mm2] / areas.sum(), strict=True
        )
        result: Json = {f"share_{name}": float(fraction) for name, fraction in fractions}
        result |= {"graded_mm2": float(areas.sum()), "rule": rule}
        score = isup.compute_score_columns(areas[1:], rule, self.parameters.min_second_share)
        if not (review_columns := region.get_review_fields(prediction.review_reason)):
            return result | score
        suggestions = {
            "suggested_score": score["gleason_score"],
            "highest_plausible_group": prediction.highest_group,
        }
        return result | review_columns | suggestions | {"status": "needs_review"}


def _describe_unreliable_windows(
    is_sharp: Array, is_in_distribution: Array, weights: Array
) -> str | None:
    """Return a review reason if too many windows are blurred or out of distribution."""
    fraction = np.average(~(is_sharp & is_in_distribution), weights=weights)
    if fraction <= _MAX_UNRELIABLE_FRACTION:
        return None
    causes = {
        "out of focus": ~is_sharp,
        "unlike the tissue that the model was trained on": is_sharp & ~is_in_distribution,
    }
    description = " or ".join(cause for cause, mask in causes.items() if mask.any())
    return f"{fraction:.0%} of it is {description}"
