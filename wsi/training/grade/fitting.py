"""Fitting and adaptation of grade classifiers, including specimens with two patterns."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, PositiveFloat
from scipy import optimize, special
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.linear_model import LogisticRegression

from wsi.errors import UsageError
from wsi.grading import features
from wsi.grading.classifier import CLIP, Classifier
from wsi.grading.mrmr import MRMR
from wsi.grading.parameters import ANY_CANCER, PATTERNS, SPLIT_VALUES
from wsi.parameters import Parameters
from wsi.types import Array

# Assumed fraction of a mixed specimen's windows that show its primary pattern.
_PRIMARY_FRACTION = 0.65
_BAG_ROUNDS = 3
# Each family is scaled to the total variance of this many features, so that 252 texture features do
# not dominate 7 shape features.
_FAMILY_SIZE = 100


class ClassifierParameters(Parameters):
    classifier: Literal["logistic", "qda"] = Field(
        "logistic",
        description=(
            "Logistic regression on all features, or QDA on the features that mRMR selects."
        ),
    )
    criterion: Literal["MID", "MIQ"] = Field("MID", description="The mRMR selection criterion.")
    n_features: Annotated[tuple[int, ...], SPLIT_VALUES] = Field(
        (8, 16, 28), min_length=1, description="Numbers of features to try for QDA."
    )
    shrinkage: float = Field(0.4, gt=0, le=1, description="Shrinkage of the QDA covariances.")
    strengths: Annotated[tuple[float, ...], SPLIT_VALUES] = Field(
        (0.003, 0.001, 0.01, 0.03),
        min_length=1,
        description="Values of C to try for logistic regression.",
    )
    weights: Annotated[tuple[PositiveFloat, ...], SPLIT_VALUES] = Field(
        (),
        description="Weight of each of LABELS in logistic regression. Equal by default.",
    )
    histology_weight: float = Field(
        1,
        gt=0,
        description="Scale of the tissue encoder's features in logistic regression. Lower it if "
        "the encoder was trained with these labels.",
    )
    folds: int = Field(5, ge=2, description="Folds of cross-validation, by patient.")

    @property
    def candidates(self) -> Sequence[float]:
        return self.n_features if self.classifier == "qda" else self.strengths


@dataclass(frozen=True)
class WindowDataset:
    """Training data with one row per window.

    `primary` and `secondary` are indices into `PATTERNS`. `is_original` is false for augmented
    windows. `weight` is the weight of the window's whole specimen.
    """

    names: Array
    values: Array
    specimen: Array
    group: Array
    primary: Array
    secondary: Array
    is_original: Array
    weight: Array

    @property
    def patterns(self) -> set[int]:
        return {*self.primary.tolist(), *self.secondary.tolist()} - {ANY_CANCER}

    @property
    def window_weights(self) -> Array:
        """The specimen weight divided equally among its windows."""
        return self.weight / np.bincount(self.specimen)[self.specimen]

    def select_rows(self, selection: Array) -> WindowDataset:
        per_window = (field.name for field in fields(self) if field.name != "names")
        return replace(self, **{name: getattr(self, name)[selection] for name in per_window})

    def select_columns(self, selection: Array) -> WindowDataset:
        return replace(self, names=self.names[selection], values=self.values[:, selection])

    def get_feature_indices(self, model: Classifier) -> list[int]:
        """Return the column indices of the features of `model`."""
        index_by_name = {name: i for i, name in enumerate(self.names)}
        return [index_by_name[name] for name in model.features]

    def predict(self, model: Classifier) -> Array:
        return model.predict_probabilities(self.values[:, self.get_feature_indices(model)])

    def average_by_specimen(self, probabilities: Array) -> tuple[Array, Array]:
        """Return one row index per specimen, and the mean over its unaugmented windows."""
        rows = np.flatnonzero(self.is_original)
        _, first, inverse = np.unique(self.specimen[rows], return_index=True, return_inverse=True)
        sums = np.zeros((len(first), len(PATTERNS)))
        np.add.at(sums, inverse, probabilities[rows])
        return rows[first], sums / np.bincount(inverse)[:, None]


def fit_classifier(
    windows: WindowDataset,
    parameters: ClassifierParameters,
    hyperparameter: float,
    base: Classifier | None = None,
) -> Classifier:
    """Fit a classifier to `windows`. `hyperparameter` is C, or the number of QDA features.

    A mixed specimen is a bag of windows. They start unlabeled or, if pure specimens do not cover
    all patterns, with random labels in proportion. Each round assigns the primary pattern to the
    windows most similar to it, and the secondary to the rest. Windows of a cancer of unknown
    pattern also start unlabeled, and then get their most probable pattern.

    If `base` is given, it is adapted, and `hyperparameter` is ignored.
    """
    if base:
        return _adapt_classifier(windows, base)
    is_mixed, is_unspecified = windows.primary != windows.secondary, windows.primary == ANY_CANCER
    patterns = windows.patterns
    if len(patterns) < 2:
        raise UsageError(
            "the labels contain only one pattern; at least two of benign, 3, 4 and 5 are needed"
        )
    labels = _split_bags(windows, np.random.default_rng(0).random(len(is_mixed)))
    is_labeled = (
        ~is_unspecified & ~is_mixed
        if set(windows.primary[~is_unspecified & ~is_mixed]) == patterns
        else ~is_unspecified
    )
    model = _fit_labeled_windows(
        windows.select_rows(is_labeled), labels[is_labeled], parameters, hyperparameter
    )
    for _ in range(_BAG_ROUNDS if is_mixed.any() else int(is_unspecified.any())):
        model = _fit_labeled_windows(
            windows, _infer_labels(model, windows), parameters, hyperparameter
        )
    return model


def _adapt_classifier(windows: WindowDataset, base: Classifier) -> Classifier:
    if missing_patterns := windows.patterns - set(base.classes.tolist()):
        raise UsageError(
            f"the base model has no class {PATTERNS[min(missing_patterns)]}; set adapt=false"
        )
    values = windows.values[:, windows.get_feature_indices(base)]
    weights = windows.window_weights
    model = base
    for _ in range(_BAG_ROUNDS):
        model = refit_with_prior(base, values, _infer_labels(model, windows), weights)
    return model


def _infer_labels(model: Classifier, windows: WindowDataset) -> Array:
    """Return each window's pattern as predicted by `model`, constrained by its specimen label."""
    probabilities, is_unspecified = windows.predict(model), windows.primary == ANY_CANCER
    rows = np.arange(len(probabilities))
    # `ANY_CANCER` has no probability column; those windows are relabeled below.
    first = probabilities[rows, np.where(is_unspecified, 0, windows.primary)]
    second = probabilities[rows, np.where(is_unspecified, 0, windows.secondary)]
    labels = _split_bags(windows, first / (first + second + 1e-300))
    cancer_classes = model.classes[model.classes > 0]
    labels[is_unspecified] = cancer_classes[
        probabilities[is_unspecified][:, cancer_classes].argmax(1)
    ]
    return labels


def _split_bags(windows: WindowDataset, similarity: Array) -> Array:
    order = np.lexsort((-similarity, windows.specimen))
    _, first, inverse, sizes = np.unique(
        windows.specimen[order], return_index=True, return_inverse=True, return_counts=True
    )
    is_primary = np.empty(len(order), np.bool_)
    is_primary[order] = np.arange(len(order)) - first[inverse] < _PRIMARY_FRACTION * sizes[inverse]
    return np.where(is_primary, windows.primary, windows.secondary)


def _standardize_features(values: Array) -> tuple[Array, Array, Array]:
    is_finite = np.isfinite(values)
    count, finite_values = is_finite.sum(0).clip(1), np.where(is_finite, values, 0)
    mean = finite_values.sum(0, np.float64) / count
    deviation = np.sqrt(np.square((finite_values - mean) * is_finite).sum(0) / count)
    deviation = np.where(deviation > 1e-9, deviation, np.inf)
    return np.nan_to_num((values - mean) / deviation).clip(-CLIP, CLIP), mean, deviation


def rank_features(windows: WindowDataset, count: int, parameters: ClassifierParameters) -> Array:
    order: Array = (
        MRMR(count, parameters.criterion)
        .fit(_standardize_features(windows.values)[0], windows.primary)
        .order_
    )
    return order


def _fit_labeled_windows(
    windows: WindowDataset, labels: Array, parameters: ClassifierParameters, hyperparameter: float
) -> Classifier:
    z, mean, deviation = _standardize_features(windows.values)
    classes = np.unique(labels)
    if parameters.classifier == "logistic":
        form = fit_logistic_form(z, labels, windows, hyperparameter, parameters.histology_weight)
        return Classifier(windows.names, classes, mean, deviation, *form)
    if np.bincount(labels)[classes].min() < 2:
        raise UsageError("QDA needs at least two windows of each pattern in every fold")
    selected = (
        MRMR(int(hyperparameter), parameters.criterion).fit(z, labels).order_
        if hyperparameter < z.shape[1]
        else np.arange(z.shape[1])
    )
    # A small amount of noise keeps the covariance of constant features nonsingular.
    z = z + np.random.default_rng(0).normal(0, 0.01, z.shape)
    qda = QuadraticDiscriminantAnalysis(
        solver="eigen",
        shrinkage=parameters.shrinkage,
        priors=np.full(len(classes), 1 / len(classes)),
        tol=1e-12,
    )
    return Classifier(
        windows.names[selected],
        classes,
        mean[selected],
        deviation[selected],
        *extract_quadratic_form(qda.fit(z[:, selected], labels)),
    )


def fit_logistic_form(
    z: Array, labels: Array, windows: WindowDataset, strength: float, histology_weight: float = 1
) -> tuple[Array, Array, Array]:
    """Fit logistic regression with weights per specimen, and return its coefficients.

    Classes are not balanced, so a rare pattern needs stronger evidence.
    """
    families, family, family_sizes = np.unique(
        [features.get_family(name) for name in windows.names],
        return_inverse=True,
        return_counts=True,
    )
    scale = np.sqrt(_FAMILY_SIZE / family_sizes[family])
    scale[families[family] == "histology"] *= histology_weight
    weights = windows.window_weights
    # Scaling the weights is the same as setting C, which scikit-learn is renaming.
    weights *= strength / weights.mean()
    model = LogisticRegression(max_iter=500).fit(z * scale, labels, weights)
    return extract_linear_form(model, scale)


def extract_linear_form(model: LogisticRegression, scale: Array) -> tuple[Array, Array, Array]:
    # For two classes, scikit-learn stores only the coefficients of the second.
    pad = len(model.classes_) - len(model.coef_)
    return (
        np.empty(0),
        np.pad(model.coef_ * scale, ((pad, 0), (0, 0))),
        np.pad(model.intercept_, (pad, 0)),
    )


def extract_quadratic_form(qda: QuadraticDiscriminantAnalysis) -> tuple[Array, Array, Array]:
    precision = np.array([r / s @ r.T for r, s in zip(qda.rotations_, qda.scalings_, strict=True)])
    linear = np.einsum("kij,kj->ki", precision, qda.means_)
    log_determinant = np.array([np.log(scaling).sum() for scaling in qda.scalings_])
    return (
        -precision / 2,
        linear,
        np.log(qda.priors_) - ((linear * qda.means_).sum(1) + log_determinant) / 2,
    )


# Prior variances of the update to one feature weight and to one class bias.
_WEIGHT_VARIANCE, _BIAS_VARIANCE = 0.01, 1.0


def refit_with_prior(base: Classifier, values: Array, labels: Array, weights: Array) -> Classifier:
    """Refit logistic regression with a normal prior centered on the classifier `base`.

    The per-window `weights` of each specimen should sum to 1.
    """
    z = base.standardize(values).clip(-CLIP, CLIP)
    scores, one_hot = z @ base.linear.T + base.constant, labels[:, None] == base.classes
    scale = np.sqrt(np.r_[np.full(z.shape[1], _WEIGHT_VARIANCE), _BIAS_VARIANCE])
    inputs = np.c_[z, np.ones(len(z))] * scale

    def compute_loss(coefficients: Array) -> tuple[float, Array]:
        log_probabilities = special.log_softmax(
            scores + inputs @ coefficients.reshape(len(scale), -1), 1
        )
        gradient = inputs.T @ ((np.exp(log_probabilities) - one_hot) * weights[:, None])
        return coefficients @ coefficients / 2 - weights @ log_probabilities[
            one_hot
        ], coefficients + gradient.ravel()

    solution = optimize.minimize(
        compute_loss, np.zeros(len(scale) * len(base.classes)), jac=True, method="L-BFGS-B"
    )
    update = solution.x.reshape(len(scale), -1).T * scale
    return base._replace(
        linear=base.linear + update[:, :-1], constant=base.constant + update[:, -1]
    )
