"""Decision rules that give a specimen a grade or a review reason."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np

from wsi.grading import isup
from wsi.grading.parameters import ScoreParameters
from wsi.grading.specimen import Specimen
from wsi.models import Model
from wsi.types import Array

# Windows of 172 µm cannot rank two patterns whose areas are closer than about 55 to 45.
_NEAR_TIE_RATIO = 0.8
MIN_PATTERN_ODDS = 1.5


class Thresholds(NamedTuple):
    """Decision thresholds of a model. The defaults apply to models that store none."""

    benign_below: float = 0.25
    """Upper bound on `Specimen.compute_field_probability`; 0 disables benign results."""
    cancer_above: float = 0.7
    """Lower bound on `Specimen.compute_extent_probability`; 1 disables cancer results."""
    pattern_odds: float | None = MIN_PATTERN_ODDS
    """Lower bound on `Specimen.compute_median_odds`; None sends every cancer to review."""
    field_side: int = 1
    """The side, in windows, of the fields that `benign_below` applies to."""

    @classmethod
    def from_model(cls, model: Model) -> Self:
        return cls(**model.card.settings["thresholds"])


class GradePrediction(NamedTuple):
    patterns: Array
    """The predicted index into `PATTERNS` of each window."""
    review_reason: str | None
    highest_group: int
    """The highest grade group that a review could plausibly assign."""


def predict_grade(
    specimen: Specimen, thresholds: Thresholds, rule: isup.Rule, parameters: ScoreParameters
) -> GradePrediction:
    odds = thresholds.pattern_odds or MIN_PATTERN_ODDS
    extent_probability = specimen.compute_extent_probability(parameters)
    benign = np.zeros(len(specimen.areas_mm2), np.intp)
    if (
        specimen.peak_probability <= thresholds.cancer_above
        and specimen.compute_field_probability(thresholds.field_side) < thresholds.benign_below
    ):
        return GradePrediction(benign, None, 0)
    tumor_threshold = min(
        (thresholds.benign_below + thresholds.cancer_above) / 2, thresholds.cancer_above
    )
    is_tumor = specimen.cancer_probabilities > tumor_threshold
    patterns = (
        specimen.assign_patterns(is_tumor, odds) if extent_probability > tumor_threshold else benign
    )
    if extent_probability > thresholds.cancer_above:
        review_reason = _describe_score_ambiguity(specimen, patterns, thresholds, rule, parameters)
    elif specimen.peak_probability > thresholds.cancer_above:
        review_reason = "a small part looks like cancer"
    else:
        review_reason = "it could be benign or cancer"
    return GradePrediction(
        patterns, review_reason, _compute_highest_group(specimen, thresholds, rule, parameters)
    )


def _describe_score_ambiguity(
    specimen: Specimen,
    patterns: Array,
    thresholds: Thresholds,
    rule: isup.Rule,
    parameters: ScoreParameters,
) -> str | None:
    """Return a review reason if the score changes under stricter thresholds or a near tie."""
    if thresholds.pattern_odds is None:
        return "it is cancer, but this model cannot tell the patterns apart"
    if specimen.compute_median_odds(patterns > 0) < thresholds.pattern_odds:
        low, high = np.sort(specimen.probabilities[patterns > 0, 1:].mean(0).argsort()[1:] + 3)
        return f"it is cancer, between patterns {low} and {high}"
    areas = specimen.sum_pattern_areas(patterns)[1:]
    confident_patterns = specimen.assign_patterns(
        specimen.cancer_probabilities > thresholds.cancer_above, thresholds.pattern_odds**2
    )
    swapped = areas.copy()
    swapped[areas.argmax()] *= _NEAR_TIE_RATIO
    alternatives = (areas, specimen.sum_pattern_areas(confident_patterns)[1:], swapped)
    scores = sorted(
        {
            str(isup.compute_score(alternative, rule, parameters.min_second_share))
            for alternative in alternatives
        }
    )
    return f"it is cancer, between {' and '.join(scores)}" if len(scores) > 1 else None


def _compute_highest_group(
    specimen: Specimen, thresholds: Thresholds, rule: isup.Rule, parameters: ScoreParameters
) -> int:
    """Return the grade group if all uncertain windows are tumor and near ties round up."""
    if thresholds.pattern_odds is None:
        return 5
    bias = np.r_[1, thresholds.pattern_odds ** (2 * np.arange(3))]
    biased = replace(specimen, probabilities=specimen.probabilities * bias)
    levels = np.minimum(
        (thresholds.benign_below, thresholds.cancer_above), specimen.peak_probability
    )
    alternatives = (
        biased.sum_pattern_areas(biased.assign_patterns(specimen.cancer_probabilities >= level, 1))
        for level in levels
    )
    return max(
        isup.compute_score(areas[1:], rule, parameters.min_second_share).group
        for areas in alternatives
    )
