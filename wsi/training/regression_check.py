"""Detection of trained models that score worse than their base model."""

from wsi.models import Card

# Per stage: the card keys of the new and the base model's scores, and the metrics to compare.
_COMPARED_SCORES = {
    "grade": ("cross_validated", "before", ("accuracy", "quadratic_kappa", "auc")),
    "nuclei": ("held_out", "held_out_before", ("pq", "f1", "type_accuracy")),
    "vessels": ("held_out", "held_out_before", ("precision", "recall", "count_agreement")),
}


def describe_regression(card: Card) -> str | None:
    """Return a warning that compares the scores in `card` if any decreased, or else None."""
    if card.stage not in _COMPARED_SCORES:
        return None
    new_key, base_key, metrics = _COMPARED_SCORES[card.stage]
    after, before = card.scores.get(new_key, {}), card.scores.get(base_key, {})
    decreased: list[str] = []
    not_decreased: list[str] = []
    for metric in metrics:
        if after.get(metric) is not None and before.get(metric) is not None:
            base_score, new_score = round(before[metric], 2), round(after[metric], 2)
            (decreased if new_score < base_score else not_decreased).append(
                f"{metric} from {base_score:.2f} to {new_score:.2f}"
            )
    if not decreased:
        return None
    suffix = f" (but {', '.join(not_decreased)})" if not_decreased else ""
    return (
        "on held-out labels, the new model scores worse than its base model: "
        f"{', '.join(decreased)}{suffix}; consider keeping the base model, or add labels"
    )
