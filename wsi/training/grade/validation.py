"""Cross-validation by patient, with selection and tuning inside the folds."""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np
import pandas as pd
from sklearn.metrics import cohen_kappa_score, confusion_matrix, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold

from wsi.errors import UsageError
from wsi.grading import features
from wsi.grading.classifier import Classifier
from wsi.grading.parameters import ANY_CANCER, PATTERNS
from wsi.training.grade import fitting
from wsi.training.grade.fitting import ClassifierParameters, WindowDataset
from wsi.types import Array, Json

_FEATURE_COUNTS = (1, 2, 4, 8, 16, 28, 48)
_RESAMPLES = 1000


def iterate_folds(windows: WindowDataset, fold_count: int) -> Iterator[Array]:
    """Yield the mask of held-out windows for each of up to `fold_count` folds, by patient."""
    specimens, first = np.unique(windows.specimen, return_index=True)
    groups, labels = windows.group[first], windows.primary[first]
    fold_count = min(fold_count, len(set(groups)))
    if fold_count < 2:
        raise UsageError("all labels belong to one patient; cross-validation needs at least two")
    stratify = np.unique(labels, return_counts=True)[1].min() >= fold_count
    splitter = (StratifiedGroupKFold if stratify else GroupKFold)(
        fold_count, shuffle=True, random_state=0
    )
    for _, held_out in splitter.split(first, labels, groups):
        if len(held_out):
            yield np.isin(windows.specimen, specimens[held_out])


def predict_out_of_fold(
    windows: WindowDataset,
    fold_count: int,
    fit: Callable[[WindowDataset], Classifier],
    *,
    adapting: bool = False,
) -> Array:
    probabilities = np.zeros((len(windows.values), len(PATTERNS)))
    for held_out in iterate_folds(windows, fold_count):
        training_set = windows.select_rows(~held_out)
        if len(training_set.patterns) < 2 <= len(windows.patterns) and not adapting:
            raise UsageError(
                f"without the patient {', '.join(sorted(set(windows.group[held_out])))} only one "
                "pattern remains; cross-validation needs each pattern in at least two patients"
            )
        probabilities[held_out] = windows.select_rows(held_out).predict(fit(training_set))
    return probabilities


def _compute_accuracy(windows: WindowDataset, probabilities: Array) -> float:
    rows, mean = windows.average_by_specimen(probabilities)
    predicted, truth = mean.argmax(1), windows.primary[rows]
    return float(np.where(truth == ANY_CANCER, predicted > 0, predicted == truth).mean())


def tune_hyperparameter(windows: WindowDataset, parameters: ClassifierParameters) -> float:
    """Return the candidate with the best validation accuracy, or the first if too few patients."""
    with suppress(UsageError):
        if len(parameters.candidates) > 1:
            return max(
                parameters.candidates,
                key=lambda candidate: _compute_accuracy(
                    windows,
                    predict_out_of_fold(
                        windows,
                        3,
                        lambda subset: fitting.fit_classifier(subset, parameters, candidate),
                    ),
                ),
            )
    return parameters.candidates[0]


def fit_tuned_classifier(windows: WindowDataset, parameters: ClassifierParameters) -> Classifier:
    return fitting.fit_classifier(windows, parameters, tune_hyperparameter(windows, parameters))


def bootstrap_interval(statistic: Callable[[Array], float], groups: Array) -> list[float]:
    """Return a 95% bootstrap interval over `groups`. `statistic` takes row indices."""
    group_rows = list(pd.Series(groups).groupby(groups).indices.values())
    draws = np.random.default_rng(0).integers(len(group_rows), size=(_RESAMPLES, len(group_rows)))
    values = [statistic(np.concatenate([group_rows[i] for i in draw])) for draw in draws]
    return [float(value) for value in np.nanpercentile(values, [2.5, 97.5])]


def compute_auc_3_against_4(truth: Array, probabilities: Array) -> float:
    """Return the AUC of the log odds of pattern 4 against 3, over those two patterns."""
    log_odds = np.log(probabilities[:, 2] + 1e-300) - np.log(probabilities[:, 1] + 1e-300)
    negatives, positives = np.sort(log_odds[truth == 1]), log_odds[truth == 2]
    if not (len(negatives) and len(positives)):
        return np.nan
    # `roc_auc_score` validates its input for too long to be called for each resample.
    ranks = [np.searchsorted(negatives, positives, side) for side in ("left", "right")]
    return float(np.mean(ranks) / len(negatives))


def compute_scores(windows: WindowDataset, probabilities: Array) -> Json:
    """Score each specimen's most probable pattern against its primary pattern, where known."""
    rows, mean = windows.average_by_specimen(probabilities)
    rows, mean = (values[windows.primary[rows] != ANY_CANCER] for values in (rows, mean))
    if not len(rows):
        return {"specimens": 0}
    truth, groups, predicted = windows.primary[rows], windows.group[rows], mean.argmax(1)
    present, order = np.unique(truth), list(range(len(PATTERNS)))
    metrics: Json = {
        "specimens": len(rows),
        "patients": len(set(groups)),
        "accuracy": float((predicted == truth).mean()),
        "accuracy_95": bootstrap_interval(
            lambda i: float((predicted[i] == truth[i]).mean()), groups
        ),
        "confusion_true_by_predicted": dict(
            zip(PATTERNS, confusion_matrix(truth, predicted, labels=order).tolist(), strict=True)
        ),
    }
    if len(present) > 1:
        metrics["auc"] = float(np.mean([roc_auc_score(truth == k, mean[:, k]) for k in present]))
        metrics["quadratic_kappa"] = float(
            cohen_kappa_score(truth, predicted, labels=order, weights="quadratic")
        )
    if len(present) > 1 and 0 in present:
        metrics["auc_cancer"] = float(roc_auc_score(truth > 0, -mean[:, 0]))
    if {1, 2} <= set(present):
        is_3_or_4 = np.isin(truth, (1, 2))
        metrics["accuracy_3_against_4"] = float(
            ((mean[is_3_or_4, 2] > mean[is_3_or_4, 1]) == (truth[is_3_or_4] == 2)).mean()
        )
        metrics["auc_3_against_4"] = compute_auc_3_against_4(truth, mean)
        metrics["auc_3_against_4_95"] = bootstrap_interval(
            lambda i: compute_auc_3_against_4(truth[is_3_or_4][i], mean[is_3_or_4][i]),
            groups[is_3_or_4],
        )
    return metrics


def evaluate_features(windows: WindowDataset, parameters: ClassifierParameters) -> Json:
    """Compute the accuracy per feature count and per family, without hyperparameter tuning."""
    hyperparameter = (
        max(_FEATURE_COUNTS) if parameters.classifier == "qda" else parameters.candidates[0]
    )
    curve = np.zeros((len(_FEATURE_COUNTS), len(windows.values), len(PATTERNS)))
    for held_out in iterate_folds(windows, parameters.folds):
        training_set = windows.select_rows(~held_out)
        ranked = fitting.rank_features(training_set, max(_FEATURE_COUNTS), parameters)
        for i, count in enumerate(_FEATURE_COUNTS):
            curve[i, held_out] = windows.select_rows(held_out).predict(
                fitting.fit_classifier(
                    training_set.select_columns(ranked[:count]), parameters, hyperparameter
                )
            )
    families = np.array([features.get_family(name) for name in windows.names])
    by_family = {}
    for family in dict.fromkeys(families.tolist()):
        family_windows = windows.select_columns(families == family)
        by_family[family] = _compute_accuracy(
            family_windows,
            predict_out_of_fold(
                family_windows,
                parameters.folds,
                lambda subset: fitting.fit_classifier(subset, parameters, parameters.candidates[0]),
            ),
        )
    return {
        "accuracy_by_number_of_features": {
            str(n): _compute_accuracy(windows, probabilities)
            for n, probabilities in zip(_FEATURE_COUNTS, curve, strict=True)
        },
        "accuracy_by_family": by_family,
        "mrmr_ranking": windows.names[fitting.rank_features(windows, 28, parameters)].tolist(),
    }
