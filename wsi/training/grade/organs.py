"""Training of the classifier that tells prostate from other organs."""

import logging
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression

from wsi.errors import UsageError
from wsi.grading import network
from wsi.grading.organ import OrganClassifier
from wsi.io.annotations import class_names
from wsi.models import Model
from wsi.training.grade.dataset import LabeledWindows
from wsi.training.grade.labels import Label
from wsi.training.labels import read_labeled_images
from wsi.types import Array

# The inverse strength of the regularization, per window.
_STRENGTH = 0.01
# The fraction of known prostate specimens that may be sent to review as another organ.
_MAX_REJECTED_FRACTION = 0.05
# A classifier that rejects more before its limit is lowered does not suit the laboratory.
_MAX_INITIAL_REJECTED_FRACTION = 0.2
_log = logging.getLogger("wsi")


def read_organ_labels(sources: Sequence[str], default_mpp: float | None) -> dict[str, list[Label]]:
    """Return the images of the tables `sources` by their `organ`, with a placeholder grade."""
    labels: dict[str, list[Label]] = {}
    for item in read_labeled_images(sources, default_mpp, {"organ": ("organ",)}):
        organ = unicodedata.normalize("NFKC", item.row.require_text("organ")).casefold()
        is_similar = "prostat" in organ or class_names.is_misspelling(organ, "prostate")
        if is_similar and organ != "prostate":
            raise item.row.create_error(
                f"organ is {organ!r}; write prostate, or the name of another organ"
            )
        labels.setdefault(organ, []).append(Label(replace(item, labels=None), (0, 0)))
    if sources and not labels.keys() > {"prostate"}:
        raise UsageError(f"organs: expected prostate and other organs, not {', '.join(labels)}")
    return labels


def update_classifier(
    backbone: Model,
    organ_labels: dict[str, list[Label]],
    prostate_set: LabeledWindows,
    measure: Callable[[list[Label], Array], LabeledWindows],
) -> Model:
    """Return `backbone` with a classifier, new or its own, that accepts most of `prostate_set`."""
    classifier = OrganClassifier.from_network(backbone)
    if organ_labels:
        classifier = _fit_classifier(backbone, organ_labels, measure)
    if not classifier:
        return backbone
    scores = _compute_scores(classifier, backbone, prostate_set)
    if (fraction := np.mean(scores < classifier.min_score)) > _MAX_INITIAL_REJECTED_FRACTION:
        _log.warning(
            "the model omits the organ check, which rejects %.0f%% of its prostate", 100 * fraction
        )
        return backbone.drop_array_groups("organ")
    # The margin keeps the specimen at the bound above it, despite rounding.
    bound = np.quantile(scores, _MAX_REJECTED_FRACTION, method="lower") - 0.01
    limit = np.minimum(classifier.min_score, bound)
    min_score = limit if organ_labels else classifier.min_score
    return OrganClassifier(classifier.weights, min_score, min_score - limit).add_to_network(
        backbone
    )


def _fit_classifier(
    backbone: Model,
    organ_labels: dict[str, list[Label]],
    measure: Callable[[list[Label], Array], LabeledWindows],
) -> OrganClassifier:
    """Fit logistic regression, with equal total weights for prostate and for the other organs.

    The other organs have equal weights, as do the images of one organ.
    """
    sets = [measure(labels, np.ones(len(labels))) for labels in organ_labels.values()]
    is_prostate = np.array([organ == "prostate" for organ in organ_labels])
    set_weights = 0.5 / np.where(is_prostate, 1, len(sets) - 1)
    window_weights = [labeled.windows.window_weights for labeled in sets]
    weights = np.concatenate(
        [total * w / w.sum() for total, w in zip(set_weights, window_weights, strict=True)]
    )
    values = np.concatenate([_select_features(labeled, backbone) for labeled in sets])
    mean, deviation = values.mean(0), values.std(0).clip(1e-6)
    regression = LogisticRegression(max_iter=500).fit(
        (values - mean) / deviation,
        is_prostate.repeat(list(map(len, window_weights))),
        _STRENGTH * len(weights) * weights,
    )
    coefficients = regression.coef_[0] / deviation
    return OrganClassifier(coefficients, np.array(mean @ coefficients - regression.intercept_[0]))


def _compute_scores(
    classifier: OrganClassifier, backbone: Model, labeled: LabeledWindows
) -> list[float]:
    values = _select_features(labeled, backbone)
    tissue_fractions = labeled.window_metadata["tissue_fraction"].to_numpy()
    return [
        classifier.compute_score(values[indices], tissue_fractions[indices])
        for indices in labeled.split_original_windows()
    ]


def _select_features(labeled: LabeledWindows, backbone: Model) -> Array:
    is_selected = np.isin(labeled.windows.names, network.get_feature_names(backbone, "histology"))
    return labeled.windows.values[:, is_selected].astype(np.float64)
