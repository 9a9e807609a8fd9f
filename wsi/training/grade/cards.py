"""The card of a grade model, and its table of out-of-fold predictions."""

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from wsi import storage
from wsi.grading import features, windows
from wsi.grading.decision import Thresholds
from wsi.grading.parameters import PATTERNS
from wsi.grading.specimen import Specimen
from wsi.io import spreadsheets
from wsi.models import Card, Model
from wsi.training.grade import calibration
from wsi.training.grade.dataset import LabeledWindows
from wsi.training.grade.feature_job import FeatureJob
from wsi.training.grade.fitting import ClassifierParameters
from wsi.training.grade.settings import Settings
from wsi.types import Array, Json


def inherit_card(card: Card, base_model: Model, settings: Settings) -> Card:
    """Return `card` with the attribution, licence and stain limit of `base_model` merged in."""
    new_settings, base_settings = card.settings, base_model.card.settings
    stain_limit = {
        "min_pink_share": min(new_settings["min_pink_share"], base_settings["min_pink_share"])
    }
    credits = settings.build_card_fields(
        card.training_data.removesuffix(f" {settings.credit}"), base_model
    )
    return card.model_copy(
        update=credits | {"settings": new_settings | stain_limit | {"adapted": True}}
    )


def count_laboratory_outcomes(
    held_out: list[Specimen], specimen_table: pd.DataFrame, thresholds: Thresholds
) -> Json:
    outcomes = {}
    for laboratory, rows in specimen_table.groupby("laboratory"):
        specimens, is_cancer = [held_out[i] for i in rows.index], rows["primary"].to_numpy() > 0
        name = str(laboratory) or "held_out"
        outcomes[name] = calibration.count_outcomes(specimens, is_cancer, thresholds)
        if 0 < is_cancer.mean() < 1:
            outcomes[name]["auc"] = float(
                roc_auc_score(is_cancer, [s.peak_probability for s in specimens])
            )
    return outcomes


def build_card(
    training_set: LabeledWindows,
    thresholds: Thresholds,
    novelty_threshold: float,
    job: FeatureJob,
    settings: Settings,
) -> Card:
    specimens, names = training_set.specimens, training_set.windows.names.tolist()
    counts = ", ".join(f"{k}: {n}" for k, n in sorted(specimens["label"].value_counts().items()))
    pink_fractions = training_set.window_metadata["pink_share"][training_set.windows.is_original]
    return Card(
        stage="grade",
        method="mRMR and QDA" if settings.classifier == "qda" else "logistic regression",
        mpp=job.mpp,
        training_data=(
            f"{len(specimens)} specimens ({counts}) in "
            f"{specimens['group'].nunique()} groups. {settings.credit}"
        ),
        licence=settings.licence,
        limits=(
            f"{_describe_disabled_decisions(thresholds)}"
            f"Its scores hold for material like its training data. {settings.limits}"
        ),
        settings={
            **settings.model_dump(
                mode="json",
                include=set(ClassifierParameters.model_fields) | {"variants", "evidence"},
            ),
            "families": list(dict.fromkeys(map(features.get_family, names))),
            "window_um": windows.WINDOW_PX * job.mpp,
            "min_tissue": job.windows.min_tissue,
            **{n: job.recipe[n] for n in ("nuclei_model", "segmenter") if n in job.recipe},
            "min_pink_share": min(0.45, float(pink_fractions.quantile(0.02)) * 0.6),
            "max_strangeness": novelty_threshold,
            "thresholds": thresholds._asdict(),
        },
    )


def _describe_disabled_decisions(thresholds: Thresholds) -> str:
    decisions = {
        "calls nothing benign": thresholds.benign_below == 0,
        "calls nothing cancer": thresholds.cancer_above == 1,
        "tells no patterns apart": thresholds.pattern_odds is None,
    }
    disabled = " and ".join(decision for decision, is_disabled in decisions.items() if is_disabled)
    return (
        f"It {disabled}, as it did not do so reliably on held-out specimens. " if disabled else ""
    )


def write_predictions(url: str, training_set: LabeledWindows, probabilities: Array) -> None:
    _, mean = training_set.windows.average_by_specimen(probabilities)
    table = training_set.specimens[["image", "core", "region", "group", "label"]].assign(
        predicted=np.array(PATTERNS)[mean.argmax(1)],
        **{f"p_{name}": mean[:, k] for k, name in enumerate(PATTERNS)},
    )
    storage.write_file(url, spreadsheets.to_csv(table))
