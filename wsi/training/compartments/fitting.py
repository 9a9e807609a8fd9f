"""Logistic regression on cells, with out-of-fold scores, probabilities and novelty threshold."""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

from wsi.compartments.classifier import CellClassifier
from wsi.compartments.encoder import FEATURE_COUNT
from wsi.models import novelty
from wsi.training.compartments.labels import UNLABELED
from wsi.training.compartments.samples import Cells
from wsi.types import Array, Json

_FOLD_COUNT, _MAX_FITTED_CELLS, _MAX_ITERATIONS = 5, 30_000, 100
# It is divided by the number of slides, not of cells, which are far from independent.
_PENALTY = 1.0
# The exponent by which classes of less annotated area get more weight; 1 would equalize them.
_CLASS_BALANCE = 0.25
_SCALE_RANGE = 0.01, 2.0
# A cell is unfamiliar if its novelty score exceeds this quantile of the held-out scores.
_NOVELTY_QUANTILE = 0.9


class FittedClassifier(NamedTuple):
    classifier: CellClassifier
    max_novelty: float
    held_out_logits: Array
    """(cell, class); NaN where the other folds lack a class."""


def fit_classifier(cells: Cells, class_count: int, fold_groups: Array) -> FittedClassifier:
    """Fit all `cells`, and calibrate the result on folds that do not split `fold_groups`."""
    logits = np.full((len(fold_groups), class_count), np.nan, np.float32)
    distances = np.zeros(len(fold_groups), np.float32)
    folds = GroupKFold(min(_FOLD_COUNT, len(np.unique(fold_groups))))
    for training_rows, held_out_rows in folds.split(fold_groups, groups=fold_groups):
        classifier = _fit_cells(cells, training_rows, class_count)
        distances[held_out_rows] = classifier.compute_novelty(
            cells.unsmoothed_features[held_out_rows]
        )
        logits[held_out_rows] = classifier.compute_logits(cells.features[held_out_rows])
    classifier = _fit_cells(cells, np.arange(len(fold_groups)), class_count)
    scale = _fit_logit_scale(logits, cells)
    scaled = classifier._replace(
        weights=classifier.weights * scale, intercepts=classifier.intercepts * scale
    )
    return FittedClassifier(scaled, float(np.quantile(distances, _NOVELTY_QUANTILE)), logits)


def _compute_weights(classes: Array, slide_indices: Array) -> Array:
    """Return a weight for each cell, with a sum of 1.

    How much of a class is annotated on a slide says little about its importance, so the weight of
    each such area grows only with its square root.
    """
    _, inverse, counts = np.unique(
        slide_indices * 256 + classes, return_inverse=True, return_counts=True
    )
    weights = counts[inverse] ** -0.5
    weights *= np.bincount(classes, weights)[classes] ** -_CLASS_BALANCE
    return weights / weights.sum()


def _fit_cells(cells: Cells, rows: Array, class_count: int) -> CellClassifier:
    """Fit a classifier to `rows` of `cells`. Its logits are NaN for classes that `rows` lack."""
    centered = cells.unsmoothed_features[rows]
    mean = centered.mean(0)
    centered -= mean
    whitening = novelty.fit_whitening(centered, ridge=0.01)
    weights = np.zeros((*cells.features.shape[1:], class_count), np.float32)
    intercepts = np.full(class_count, np.nan, np.float32)
    rows = rows[cells.classes[rows] != UNLABELED]
    if len(learned_classes := np.unique(cells.classes[rows])) > 1:
        weights[..., learned_classes], intercepts[learned_classes] = _fit_regression(cells, rows)
    return CellClassifier(weights, intercepts, mean, whitening)


def _fit_regression(cells: Cells, rows: Array) -> tuple[Array, Array]:
    """Return the (scale, feature, class) weights and the intercepts of the classes in `rows`."""
    classes, slide_indices = cells.classes[rows], cells.slide_indices[rows]
    weights = _compute_weights(classes, slide_indices)
    # Importance sampling bounds the time, and keeps all the cells of small annotations.
    probabilities = np.minimum(weights * _MAX_FITTED_CELLS, 1)
    is_sampled = np.random.default_rng(0).random(len(weights)) < probabilities
    scale = _compute_feature_scale(cells.training_features, rows).ravel()
    features = cells.training_features[rows[is_sampled]].reshape(-1, len(scale))
    mean = features.mean(0)
    regression = LogisticRegression(
        alpha=_PENALTY / len(np.unique(slide_indices)), max_iter=_MAX_ITERATIONS
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression.fit(
            (features - mean) * scale,
            classes[is_sampled],
            (weights / probabilities)[is_sampled],
        )
    coefficients, intercepts = regression.coef_.T * scale[:, None], regression.intercept_
    intercepts = intercepts - mean @ coefficients
    coefficients = coefficients.reshape(*cells.features.shape[1:], -1)
    if len(intercepts) == 1:
        return coefficients * [-0.5, 0.5], intercepts * [-0.5, 0.5]
    return coefficients, intercepts


def _compute_feature_scale(features: Array, rows: Array) -> Array:
    """Return factors that give a user's encoder the same total variance as the tissue encoder."""
    scale = np.ones(features.shape[1:], np.float32)
    if user_count := features.shape[-1] - FEATURE_COUNT:
        deviations = features[rows, 0, FEATURE_COUNT:].std(0)
        gain = np.sqrt(FEATURE_COUNT / user_count)
        scale[:, FEATURE_COUNT:] = gain / np.maximum(deviations, 1e-3 * deviations.mean() + 1e-12)
    return scale


def _select_scored_cells(logits: Array, classes: Array) -> Array:
    """Return the indices of the labeled cells whose class the other folds could learn."""
    rows = np.flatnonzero(classes != UNLABELED)
    return rows[np.isfinite(logits[rows, classes[rows]])]


def _fit_logit_scale(logits: Array, cells: Cells) -> float:
    """Return the factor of the held-out `logits` that gives the most probable labels.

    It is near 0 if the classes cannot be told apart on other slides, so all cells are uncertain.
    """
    if not len(rows := _select_scored_cells(logits, cells.classes)):
        return 1.0
    classes, held_out = cells.classes[rows], np.nan_to_num(logits[rows], nan=-1e4)
    weights = _compute_weights(classes, cells.slide_indices[rows])

    def compute_loss(scale: float) -> float:
        return -weights @ special.log_softmax(scale * held_out, 1)[np.arange(len(rows)), classes]

    return float(optimize.minimize_scalar(compute_loss, bounds=_SCALE_RANGE).x)


def compute_dice(logits: Array, classes: Array, names: Sequence[str]) -> Json:
    """Return the Dice coefficient of each class that has scored cells, by name."""
    rows = _select_scored_cells(logits, classes)
    expected, predicted = classes[rows], np.nan_to_num(logits[rows], nan=-np.inf).argmax(1)
    overlaps, expected_counts, predicted_counts = (
        np.bincount(values, minlength=len(names))
        for values in (expected[expected == predicted], expected, predicted)
    )
    dice = 2 * overlaps / np.maximum(expected_counts + predicted_counts, 1)
    return {name: round(float(dice[i]), 3) for i, name in enumerate(names) if expected_counts[i]}
