"""Fitting and validation of the color tree and the subimage classifier."""

import joblib
import numpy as np
from sklearn.calibration import CalibratedClassifierCV
from sklearn.metrics import precision_recall_fscore_support
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    StratifiedGroupKFold,
    cross_val_predict,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

from wsi.errors import UsageError
from wsi.types import Array, Json
from wsi.vessels import colors
from wsi.vessels.subimages import FEATURES

_GRID = {"svc__C": 2.0 ** np.arange(-1, 13), "svc__gamma": 2.0 ** np.arange(-6, 0)}


def compute_color_features(levels: Array) -> Array:
    """Return RGB `levels` with hue and density features for the decision tree.

    The extra features have no cost at inference, since the tree is compiled to a table.
    """
    density = colors.compute_level_densities(levels)
    fractions = (density.clip(0) + 0.01) / (density.clip(0) + 0.01).sum(1, keepdims=True)
    return np.c_[
        levels,
        fractions,
        fractions - np.roll(fractions, 1, 1),
        density.max(1),
        np.ptp(density, axis=1),
    ]


def fit_color_tree(levels: Array, classes: Array) -> DecisionTreeClassifier:
    tree = DecisionTreeClassifier(
        criterion="entropy",
        max_depth=12,
        min_samples_leaf=30,
        class_weight="balanced",
        random_state=0,
    )
    return tree.fit(compute_color_features(levels), classes)


def predict_out_of_fold(
    tree: DecisionTreeClassifier, levels: Array, classes: Array, groups: Array, threads: int | None
) -> Array:
    folds = GroupKFold(min(5, len(set(groups))))
    with joblib.parallel_config("threading", n_jobs=threads or -1):
        features = compute_color_features(levels)
        return cross_val_predict(tree, features, classes, groups=groups, cv=folds)


def compile_tree(tree: DecisionTreeClassifier) -> Array:
    table: Array = tree.predict(compute_color_features(colors.enumerate_levels()))
    return table.astype(np.uint8).reshape((colors.LEVELS,) * 3)


def _split_folds(labels: Array, groups: Array, count: int, seed: int) -> list[tuple[Array, Array]]:
    """Return (train, test) indices, grouped by slide if there are several, else by subimage."""
    if len(set(groups)) == 1:
        groups = np.arange(len(labels))
    count = min(count, len(set(groups)), int(np.bincount(labels).min()))
    folds = StratifiedGroupKFold(count, shuffle=True, random_state=seed).split(
        labels, labels, groups
    )
    valid_folds = [
        (train, test) for train, test in folds if len(test) and len(set(labels[train])) == 2
    ]
    if len(valid_folds) < 2 or sum(len(test) for _, test in valid_folds) < len(labels):
        raise UsageError(
            "all samples of one class are on one slide; label both classes on at least two slides"
        )
    return valid_folds


def _tune_svm(features: Array, labels: Array, groups: Array) -> Pipeline:
    scaled_svm = make_pipeline(MinMaxScaler((-1, 1)), SVC())
    try:
        folds = _split_folds(labels, groups, 3, 0)
    except UsageError:
        # Folds by subimage are sufficient for selecting C and gamma.
        folds = _split_folds(labels, np.zeros(len(labels)), 3, 0)
    best_pipeline: Pipeline = (
        GridSearchCV(scaled_svm, _GRID, cv=folds).fit(features, labels).best_estimator_
    )
    return best_pipeline


def fit_svm(features: Array, labels: Array, groups: Array) -> CalibratedClassifierCV:
    """Fit an SVM with the scaling and grid search of Mete et al., and Platt calibration."""
    svm = _tune_svm(features, labels, groups)
    return CalibratedClassifierCV(svm, cv=_split_folds(labels, groups, 5, 0), ensemble=False).fit(
        features, labels
    )


def export_svm_arrays(fitted: CalibratedClassifierCV) -> dict[str, Array]:
    (calibrated,) = fitted.calibrated_classifiers_
    scaler, svm = calibrated.estimator
    (sigmoid,) = calibrated.calibrators
    return {
        "scale": scaler.scale_,
        "offset": scaler.min_,
        "vectors": svm.support_vectors_,
        "weights": svm.dual_coef_[0],
        "constants": np.array([svm.gamma, svm.intercept_[0], sigmoid.a_, sigmoid.b_]),
    }


def validate_svm(features: Array, labels: Array, groups: Array, folds: int, repeats: int) -> Json:
    """Run one grid search, then repeated cross-validation of its result, as in Mete et al."""
    svm = _tune_svm(features, labels, groups)
    scores = [
        precision_recall_fscore_support(
            labels,
            cross_val_predict(svm, features, labels, cv=_split_folds(labels, groups, folds, seed)),
            average="binary",
            zero_division=0,
        )[:3]
        for seed in range(repeats)
    ]
    gains = {
        name: compute_information_gain(column, labels)
        for name, column in zip(FEATURES, features.T, strict=True)
    }
    return {
        **dict(zip(("precision", "recall", "f"), np.mean(scores, 0).tolist(), strict=True)),
        "folds_by": "slide" if len(set(groups)) > 1 else "subimage",
        "C": float(svm[-1].C),
        "gamma": float(svm[-1].gamma),
        "information_gain_bits": dict(sorted(gains.items(), key=lambda item: -item[1])),
    }


def compute_information_gain(values: Array, labels: Array) -> float:
    """Return the information gain, in bits, of splitting `values` into four intervals."""
    stump = DecisionTreeClassifier(criterion="entropy", max_leaf_nodes=4, random_state=0)
    tree = stump.fit(values[:, None], labels).tree_
    leaves = tree.children_left < 0
    return float(
        tree.impurity[0] - np.average(tree.impurity[leaves], weights=tree.n_node_samples[leaves])
    )
