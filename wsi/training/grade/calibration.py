"""Calibration of a model's decision thresholds on held-out specimens."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

from wsi.grading import decision
from wsi.grading.decision import MIN_PATTERN_ODDS, Thresholds
from wsi.grading.parameters import ScoreParameters
from wsi.grading.specimen import Specimen
from wsi.types import Array, Json

MAX_FALSE_POSITIVE_RATE, MAX_FALSE_NEGATIVE_RATE, MAX_PATTERN_ERROR_RATE = 0.05, 0.03, 0.2
# Probability that a threshold exceeds its maximum error rate, given enough specimens.
_VIOLATION_PROBABILITY = 0.2
# A decision is disabled unless its p-value against chance is below this level.
_SIGNIFICANCE_LEVEL = 0.01
# Fields of 0.34 mm. In one as large as a TMA core, benign windows can outweigh a third of cancer.
FIELD_SIDE = 3
# A small or well-separated calibration set must not shrink the review interval below this.
_MIN_REVIEW_INTERVAL = Thresholds(0.4, 0.6, field_side=FIELD_SIDE)
_DEFAULTS = ScoreParameters.parse({})


def fit_cancer_thresholds(specimens: Sequence[Specimen], is_cancer: Array) -> Thresholds:
    if is_cancer.all():
        return Thresholds()
    if not is_cancer.any():
        return Thresholds(0.0, 1.0)
    field, extent = _compute_probabilities(specimens, FIELD_SIDE)
    thresholds = _widen_interval(_MIN_REVIEW_INTERVAL, field, extent, is_cancer)
    if not _is_significant(field < thresholds.benign_below, ~is_cancer):
        thresholds = thresholds._replace(benign_below=0.0)
    if not _is_significant(extent > thresholds.cancer_above, is_cancer):
        thresholds = thresholds._replace(cancer_above=1.0)
    return thresholds


def tighten_thresholds(
    base: Thresholds, specimens: Sequence[Specimen], is_cancer: Array
) -> Thresholds:
    """Return `base` with its review interval widened as far as `specimens` require."""
    return _widen_interval(base, *_compute_probabilities(specimens, base.field_side), is_cancer)


def _widen_interval(base: Thresholds, field: Array, extent: Array, is_cancer: Array) -> Thresholds:
    benign_below = _compute_lower_bound(field[is_cancer], MAX_FALSE_NEGATIVE_RATE)
    cancer_above = -_compute_lower_bound(-extent[~is_cancer], MAX_FALSE_POSITIVE_RATE)
    return base._replace(
        benign_below=min(base.benign_below, benign_below),
        cancer_above=max(base.cancer_above, cancer_above),
    )


def _compute_probabilities(specimens: Sequence[Specimen], field_side: int) -> tuple[Array, Array]:
    """Return the values that are compared with `benign_below`, and with `cancer_above`."""
    return (
        np.array([specimen.compute_field_probability(field_side) for specimen in specimens]),
        np.array([specimen.compute_extent_probability(_DEFAULTS) for specimen in specimens]),
    )


def _compute_lower_bound(values: Array, rate: float) -> float:
    """Return an order statistic of `values` that at most `rate` of new values fall below."""
    if not len(values):
        return np.inf
    rank = max(int(stats.binom.ppf(_VIOLATION_PROBABILITY, len(values), rate)) - 1, 0)
    # The margin keeps the specimen at the bound on its side, despite rounding.
    return float(np.sort(values)[rank]) - 1e-4


def _is_significant(predicted: Array, truth: Array) -> bool:
    """Test whether `predicted` is positively associated with `truth` (Fisher's exact test)."""
    true_positives = (predicted & truth).sum()
    return bool(
        stats.hypergeom.sf(true_positives - 1, len(truth), truth.sum(), predicted.sum())
        < _SIGNIFICANCE_LEVEL
    )


def fit_pattern_odds(
    specimens: Sequence[Specimen], primary: Array, secondary: Array
) -> float | None:
    """Return the lowest odds ratio above which the predicted pattern is rarely wrong.

    Return None if no ratio meets `MAX_PATTERN_ERROR_RATE`, or if predictions are at chance level.
    """
    if len({*primary, *secondary}) <= 1:
        return MIN_PATTERN_ODDS
    means = np.array(
        [np.average(specimen.probabilities[:, 1:], 0, specimen.areas_mm2) for specimen in specimens]
    )
    predicted = 1 + means.argmax(1)
    if not stats.kendalltau(predicted, primary, alternative="greater").pvalue < _SIGNIFICANCE_LEVEL:
        return None
    odds_ratios = np.array(
        [
            specimen.compute_median_odds(np.ones(len(specimen.areas_mm2), np.bool_))
            for specimen in specimens
        ]
    )
    is_wrong = (predicted != primary) & (predicted != secondary)
    candidates = (MIN_PATTERN_ODDS, *np.sort(odds_ratios[odds_ratios > MIN_PATTERN_ODDS]).tolist())
    valid_odds = (
        odds
        for odds in candidates
        if (is_decided := odds_ratios >= odds).mean() >= 0.25
        and is_wrong[is_decided].mean() <= MAX_PATTERN_ERROR_RATE
    )
    return next(valid_odds, None)


def count_outcomes(specimens: Sequence[Specimen], is_cancer: Array, thresholds: Thresholds) -> Json:
    """Count the errors and the decided fraction of `specimens` under `thresholds`."""
    predictions = [
        decision.predict_grade(specimen, thresholds, "resection", _DEFAULTS)
        for specimen in specimens
    ]
    is_decided = np.array([not prediction.review_reason for prediction in predictions])
    predicted_cancer = np.array([prediction.patterns.any() for prediction in predictions])
    return {
        "benign": int((~is_cancer).sum()),
        "cancer": int(is_cancer.sum()),
        "benign_called_cancer": int((is_decided & predicted_cancer & ~is_cancer).sum()),
        "cancer_called_benign": int((is_decided & ~predicted_cancer & is_cancer).sum()),
        "decided": float(is_decided.mean()),
    }
