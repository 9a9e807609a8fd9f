"""Agreement statistics for automatic and manual counts of the same fields."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from wsi.report import charts, html
from wsi.study.corrections.log import ValidationSample
from wsi.types import Array
from wsi.validation.counting import MATCH_TOLERANCE_UM

_RESAMPLE_COUNT, _MIN_UNITS = 4000, 5
_COUNT_COLUMNS = ["n_marked", "n_found", "n_marked_and_found", "n_found_and_marked"]


class Estimate(NamedTuple):
    """A point estimate with its 95% interval [`low`, `high`]. Undefined values are NaN."""

    value: float
    low: float
    high: float

    def format_parts(self, digits: int = 2) -> tuple[str, str | None]:
        """Return the value and the interval as text. Every display uses this rounding."""
        value, low, high = (f"{number:z.{digits}f}" for number in self)
        return (
            "undefined" if np.isnan(self.value) else value,
            None if np.isnan(self.low) else f"{low} to {high}",
        )

    def __str__(self) -> str:
        value, interval = self.format_parts()
        return f"{value} (95% CI {interval})" if interval else value


def compute_icc(pairs: Array, weights: Array | None = None) -> Array:
    """Compute ICC(2,1), the absolute agreement of single counts, of `pairs` (field, rater).

    If `weights` (resample, field) gives each field's multiplicity, return one ICC per resample.
    """
    weights = np.ones(len(pairs)) if weights is None else weights
    field_count = weights.sum(-1)

    def compute_variance(values: Array) -> Array:
        numerator = field_count * (weights @ values**2) - (weights @ values) ** 2
        return numerator / (field_count * (field_count - 1))

    total, difference = pairs.sum(1), pairs[:, 0] - pairs[:, 1]
    # The mean squares of the two-way ANOVA, simplified for two raters.
    between, error = compute_variance(total) / 2, compute_variance(difference) / 2
    raters = (weights @ difference) ** 2 / field_count / 2
    return (between - error) / (between + error + 2 * (raters - error) / field_count)


class ResamplingUnits(NamedTuple):
    """A grouping of correlated fields into patients, slides or cores, for the cluster bootstrap."""

    kind: str
    indices: Array
    """The zero-based unit index of each field."""

    @property
    def unit_count(self) -> int:
        return int(self.indices.max()) + 1


def _list_groupings(counts: pd.DataFrame) -> list[ResamplingUnits]:
    """Return the groupings of the fields in `counts`, coarsest first.

    A slide without a patient, or a field without a core, forms its own unit.
    """

    def assign_indices(names: pd.Series[str], fallback_indices: Array) -> Array:
        codes = pd.factorize(names)[0]
        return np.unique(np.where(codes < 0, -1 - fallback_indices, codes), return_inverse=True)[1]

    fields = np.arange(len(counts))
    slides = assign_indices(counts["slide"], fields)
    cores = counts["slide"].str.cat(counts["core"].astype("str"), sep="/")
    groupings = [ResamplingUnits("slide", slides), ResamplingUnits("field", fields)]
    if cores.notna().any():
        groupings.insert(1, ResamplingUnits("core", assign_indices(cores, fields)))
    if counts["patient"].notna().any():
        groupings.insert(0, ResamplingUnits("patient", assign_indices(counts["patient"], slides)))
    return groupings


def _select_resampling_units(counts: pd.DataFrame) -> ResamplingUnits | None:
    """Return the coarsest grouping with at least `_MIN_UNITS` units, or None if there is none."""
    return next(
        (units for units in _list_groupings(counts) if units.unit_count >= _MIN_UNITS), None
    )


def compute_estimates(counts: pd.DataFrame) -> dict[str, Estimate]:
    """Compute precision, recall and ICC from `counts`, with cluster bootstrap intervals."""
    values, units = counts[_COUNT_COLUMNS].to_numpy(np.float64), _select_resampling_units(counts)
    weights = np.ones((1, len(counts)))
    if units:
        unit_weights = np.random.default_rng(0).multinomial(
            units.unit_count, [1 / units.unit_count] * units.unit_count, _RESAMPLE_COUNT
        )
        weights = np.vstack([weights, unit_weights[:, units.indices]])
    marked, detected, recalled, confirmed = (weights @ values).T
    with np.errstate(invalid="ignore", divide="ignore"):
        series = {"precision": confirmed / detected, "recall": recalled / marked}
        series["ICC"] = (
            compute_icc(values[:, :2], weights) if len(counts) > 2 else np.array([np.nan])
        )
    return {name: _summarize_bootstrap(samples, units) for name, samples in series.items()}


def _summarize_bootstrap(series: Array, units: ResamplingUnits | None) -> Estimate:
    """Return `series[0]`, the observed value, with an expanded percentile interval of `series`."""
    if not np.isfinite(series[0]):
        return Estimate(np.nan, np.nan, np.nan)
    if units is None:
        return Estimate(float(series[0]), np.nan, np.nan)
    # Percentile intervals are too narrow for few units, so they are widened with Student's t.
    z_score = special.stdtrit(units.unit_count - 1, 0.975) * np.sqrt(
        units.unit_count / (units.unit_count - 1)
    )
    low, high = np.quantile(series[np.isfinite(series)], special.ndtr([-z_score, z_score])).tolist()
    return Estimate(float(series[0]), low, high)


def _describe_resampling(counts: pd.DataFrame) -> str:
    """Return sentences that state the resampling unit and the scope of the intervals."""
    coarsest, units = _list_groupings(counts)[0], _select_resampling_units(counts)
    if units is None:
        return f"Intervals need {_MIN_UNITS} fields or more."
    source = f"Intervals are from resampling the {units.unit_count} {units.kind}s"
    if units.kind == coarsest.kind:
        return f"{source}, each with all its fields."
    return (
        f"{source}. With only {html.format_count(coarsest.unit_count, coarsest.kind)}, "
        "they exclude "
        f"variation between {coarsest.kind}s and do not apply to other {coarsest.kind}s."
    )


def compute_agreement_limits(counts: pd.DataFrame) -> Estimate:
    """Compute the mean of automatic minus manual counts, and the 95% limits of agreement."""
    difference = counts["n_found"] - counts["n_marked"]
    mean, spread = float(difference.mean()), 1.96 * float(difference.std())
    return Estimate(mean, mean - spread, mean + spread)


def render_bland_altman_plot(counts: pd.DataFrame, sample: ValidationSample) -> str:
    """Render the Bland-Altman plot of `counts` as SVG."""
    points = [
        ((row.n_found + row.n_marked) / 2, row.n_found - row.n_marked, f"{row.slide}, {row.field}")
        for row in counts.itertuples()
    ]
    labeled_levels = zip(
        compute_agreement_limits(counts), ("mean", "\u22121.96 SD", "+1.96 SD"), strict=True
    )
    levels = [
        (level, f"{name}: {level:z.1f}") for level, name in labeled_levels if not np.isnan(level)
    ]
    # If all differences are equal, the three lines coincide.
    levels = levels[:1] if len({level for level, _ in levels}) == 1 else levels
    x_label = f"Mean of both counts, {sample.table} per field"
    return charts.render_scatter_plot(x_label, "Automatic minus manual", points, levels, width=460)


def _describe_deviations(counts: pd.DataFrame, sample: ValidationSample) -> Iterator[str]:
    """Yield a sentence for each way in which `counts` deviates from a complete, blinded sample."""
    if len(counts) < len(sample.frames):
        yield (
            f"These are {len(counts)} of the {len(sample.frames)} frames that were sampled, "
            "so they may not represent the tissue."
        )
    if unblinded_count := int((~counts["is_blind"]).sum()):
        yield (
            f"The marks of {html.format_count(unblinded_count, 'frame')} were made or changed "
            "after the observer had seen the automatic result."
        )


def format_methods_paragraph(counts: pd.DataFrame, sample: ValidationSample) -> str:
    """Return a paragraph for a publication that describes the method and the agreement."""
    metrics = compute_estimates(counts)
    mean, limits = compute_agreement_limits(counts).format_parts(1)
    blinding = ", blind to the automatic result," if counts["is_blind"].all() else ""
    design = "systematic random " if len(counts) == len(sample.frames) else ""
    frames = html.format_count(len(counts), f"{design}unbiased counting frame")
    slides = html.format_count(counts["slide"].nunique(), "slide")
    spread = f" (limits of agreement {limits})" if limits else ""
    sentences = [
        f"One observer{blinding} marked {counts['n_marked'].sum():,} {sample.table} in {frames} "
        f"of {sample.side_um:g} µm a side, on {slides}.",
        *_describe_deviations(counts, sample),
        f"A mark matched one uncorrected outline within {MATCH_TOLERANCE_UM} µm.",
        f"Precision was {metrics['precision']}, recall {metrics['recall']}, "
        f"and the ICC(2,1) of the counts per field {metrics['ICC']}.",
        _describe_resampling(counts),
        f"The automatic minus the manual count was {mean} per field{spread}.",
    ]
    return " ".join(sentences)
