"""`wsi train grade`: feature extraction on the cluster, classifier fitting and calibration."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pandas as pd
import threadpoolctl

from wsi import models
from wsi.analyses.grade.encoder import load_encoder
from wsi.analyses.grade.grader import migrate_model
from wsi.errors import UsageError
from wsi.grading import features, network
from wsi.grading.classifier import Classifier
from wsi.grading.decision import Thresholds
from wsi.grading.parameters import ANY_CANCER
from wsi.grading.specimen import Specimen
from wsi.models import Model, novelty
from wsi.training.grade import (
    calibration,
    cards,
    dataset,
    fitting,
    network_training,
    organs,
    validation,
)
from wsi.training.grade.dataset import LabeledWindows
from wsi.training.grade.feature_job import FeatureJob, VariantParameters
from wsi.training.grade.fitting import WindowDataset
from wsi.training.grade.labels import Label, read_labels
from wsi.training.grade.settings import Options, Settings
from wsi.training.labels import check_source_count, is_study
from wsi.types import Array, Json

_ENGINEERED_FAMILIES = tuple(dict.fromkeys(map(features.get_family, features.NAMES)))


def fit(sources: Sequence[str], url: str, options: Options, settings: Settings) -> Model:
    """Train or adapt a grade model, and write its out-of-fold predictions beside `url`."""
    labels, weights = _read_weighted_labels(sources, options, settings.weights)
    organ_labels = organs.read_organ_labels(options.organs, options.mpp)
    user_models = models.load_user_models(FeatureJob.stages, options.model)
    initial_model = migrate_model(user_models.get("grade") or models.load_bundled_model("grade"))
    families, user_encoder = _select_families(options, settings), load_encoder(options.encoder)
    backbone = None
    if "network" in families:
        backbone = network_training.prepare_network(
            initial_model, user_models.get("encoder"), labels, weights, settings
        )
    if options.organs and not (backbone and network.extract_tissue_encoder(backbone)):
        raise UsageError("organs: the network has no tissue encoder; add one with --model")
    job = FeatureJob(
        options,
        VariantParameters.parse(settings.model_dump(include=set(VariantParameters.model_fields))),
        not set(families).isdisjoint(_ENGINEERED_FAMILIES),
        backbone,
        user_encoder,
    )
    names = job.select_feature_names((*families, "histology", "encoder"))
    base_model = (
        initial_model if _should_adapt(initial_model, sources, settings, names, backbone) else None
    )
    if base_model and "variants" not in settings.model_fields_set:
        # The model is adapted to the stain of these slides, so other stains do not help.
        job, settings = job.copy_without_variants(), settings.model_copy(update={"variants": 0})
    measure = partial(
        dataset.extract_features,
        names=names,
        cache_directory=options.features or f"{url.rpartition('/')[0]}/grade-features",
        options=options,
    )
    training_set = measure(job, labels, weights)
    data = training_set.windows
    fit_classifier: Callable[[WindowDataset], Classifier] = partial(
        validation.fit_tuned_classifier, parameters=settings
    )
    if base_model:
        fit_classifier = partial(
            fitting.fit_classifier,
            parameters=settings,
            hyperparameter=0,
            base=Classifier.from_model(base_model),
        )
    # Thread pools cost more than they save on matrices this small.
    with threadpoolctl.threadpool_limits(1):
        probabilities = validation.predict_out_of_fold(
            data, settings.folds, fit_classifier, adapting=bool(base_model)
        )
        classifier = fit_classifier(data)
        diagnostics = (
            _score_base_model(data, base_model)
            if base_model
            else validation.evaluate_features(data, settings)
        )
        whitening, novelty_threshold = _fit_novelty_detector(
            data, classifier, base_model, settings.folds
        )
    held_out, specimen_table = training_set.to_specimens(probabilities), training_set.specimens
    odds = _fit_pattern_odds(held_out, specimen_table)
    calibration_set = training_set
    if options.calibration:
        calibration_set = measure(
            job.copy_without_variants(), *_read_weighted_labels(options.calibration, options)
        )
        held_out = _predict_calibration_set(
            calibration_set, training_set, classifier, fit_classifier
        )
        specimen_table = calibration_set.specimens
    is_cancer = specimen_table["primary"].to_numpy() > 0
    thresholds = calibration.fit_cancer_thresholds(held_out, is_cancer)._replace(pattern_odds=odds)
    if base_model:
        base_thresholds = Thresholds.from_model(base_model)
        odds = base_thresholds.pattern_odds and max(base_thresholds.pattern_odds, odds or 0)
        thresholds = calibration.tighten_thresholds(base_thresholds, held_out, is_cancer)._replace(
            pattern_odds=odds
        )
    if backbone:
        backbone = organs.update_classifier(
            backbone, organ_labels, calibration_set, partial(measure, job)
        )
    scores = {
        "cross_validated": validation.compute_scores(data, probabilities),
        "where_thresholds_were_set": cards.count_laboratory_outcomes(
            held_out, specimen_table, thresholds
        ),
        **diagnostics,
        **(
            {"chosen_features": classifier.features.tolist()}
            if settings.classifier == "qda"
            else {}
        ),
    }
    cards.write_predictions(f"{url}.predictions.csv", training_set, probabilities)
    card = cards.build_card(training_set, thresholds, novelty_threshold, job, settings).model_copy(
        update={"scores": scores}
    )
    base_digests = base_model.arrays["seen"] if base_model else np.empty(0, str)
    return Model(
        cards.inherit_card(card, base_model, settings) if base_model else card,
        {
            **models.prefix_arrays("classifier", classifier._asdict()),
            **models.prefix_arrays("network", backbone.arrays if backbone else {}),
            **({"encoder/probe": user_encoder.probe} if user_encoder else {}),
            novelty.WHITENING_KEY: whitening,
            "seen": np.union1d(training_set.specimens["digest"].to_numpy(str), base_digests),
        },
    )


def _select_families(options: Options, settings: Settings) -> Sequence[str]:
    uses_nuclei = settings.classifier == "qda" or options.segmenter
    default_families = _ENGINEERED_FAMILIES if uses_nuclei else ("network",)
    families = default_families if settings.families is None else settings.families
    if options.organs and "network" not in families:
        raise UsageError("organs: families must include network")
    if not families and options.encoder is None:
        raise UsageError("families: select at least one, or pass an encoder")
    return families


def _should_adapt(
    model: Model,
    sources: Sequence[str],
    settings: Settings,
    feature_names: Sequence[str],
    backbone: Model | None,
) -> bool:
    """Return whether to adapt `model`. Raise if `settings.adapt` is true and that is impossible."""
    if not (all(map(is_study, sources)) if settings.adapt is None else settings.adapt):
        return False
    classifier = Classifier.from_model(model)
    is_linear = settings.classifier == "logistic" and not classifier.quadratic.size
    has_same_features = set(classifier.features) == set(feature_names)
    is_adaptable = is_linear and has_same_features and network.extract_network(model) == backbone
    if settings.adapt and not is_adaptable:
        raise UsageError(
            "adapt: only logistic regression can be adapted, on its own features and network"
        )
    return is_adaptable


def _score_base_model(data: WindowDataset, base_model: Model) -> Json:
    return {
        "before": validation.compute_scores(data, data.predict(Classifier.from_model(base_model)))
    }


def _fit_novelty_detector(
    data: WindowDataset, classifier: Classifier, base_model: Model | None, folds: int
) -> tuple[Array, float]:
    """Return the whitening matrix and the novelty threshold.

    An adapted model keeps those of `base_model`, with the threshold raised to cover `data`.
    """
    z = classifier.standardize(data.values[:, data.get_feature_indices(classifier)])
    if not base_model:
        return novelty.fit_whitening(z), novelty.fit_novelty_threshold(
            z, validation.iterate_folds(data, folds)
        )
    whitening = novelty.get_whitening(base_model)
    percentile_99 = float(np.quantile(novelty.compute_novelty_score(z, whitening), 0.99))
    return whitening, max(percentile_99, base_model.card.settings["max_strangeness"])


def _read_weighted_labels(
    sources: Sequence[str], options: Options, weights: Sequence[float] = ()
) -> tuple[list[Label], Array]:
    check_source_count("weights", weights, sources)
    tables = [read_labels(source, options.mpp) for source in sources]
    label_weights = np.repeat(weights or np.ones(len(tables)), list(map(len, tables)))
    return [label for table in tables for label in table], label_weights


def _fit_pattern_odds(held_out: list[Specimen], specimen_table: pd.DataFrame) -> float | None:
    graded_cancers = specimen_table[~specimen_table["primary"].isin((0, ANY_CANCER))]
    return calibration.fit_pattern_odds(
        [held_out[i] for i in graded_cancers.index],
        graded_cancers["primary"].to_numpy(),
        graded_cancers["secondary"].to_numpy(),
    )


def _predict_calibration_set(
    calibration_set: LabeledWindows,
    training_set: LabeledWindows,
    classifier: Classifier,
    fit_classifier: Callable[[WindowDataset], Classifier],
) -> list[Specimen]:
    """Predict `calibration_set`.

    A laboratory that is also in `training_set` is predicted by a classifier fitted without that
    laboratory.
    """
    calibration_laboratories, training_laboratories = (
        labeled.specimens["laboratory"].to_numpy()[labeled.windows.specimen]
        for labeled in (calibration_set, training_set)
    )
    probabilities = calibration_set.windows.predict(classifier)
    shared_laboratories = ({*calibration_laboratories} & {*training_laboratories}) - {""}
    for laboratory in shared_laboratories:
        is_scored = calibration_laboratories == laboratory
        remaining_windows = training_set.windows.select_rows(training_laboratories != laboratory)
        scored_windows = calibration_set.windows.select_rows(is_scored)
        probabilities[is_scored] = scored_windows.predict(fit_classifier(remaining_windows))
    is_duplicate = calibration_set.specimens["digest"].isin(training_set.specimens["digest"])
    is_duplicate &= ~calibration_set.specimens["laboratory"].isin(shared_laboratories)
    if is_duplicate.any():
        raise UsageError(
            f"{calibration_set.specimens['image'][is_duplicate].iloc[0]} is among the labels too; "
            "calibration specimens must not be in the training set"
        )
    return calibration_set.to_specimens(probabilities)
