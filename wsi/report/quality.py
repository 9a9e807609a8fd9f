"""Comparison of the slides' quality columns: outliers, and differences between groups."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import scipy

from wsi.report import html

COMPARED_COLUMNS = ("focus_score", "hematoxylin_od", "eosin_od")
"""The quality columns that depend on the laboratory. The DAB density depends on the marker."""
PLOTTED_COLUMNS = (*COMPARED_COLUMNS, "dab_od")

_MIN_SLIDE_COUNT = 4
# The limit for the modified z-score, of Iglewicz and Hoaglin.
_MAX_Z_SCORE = 3.5
# Sections of one uniform batch differ by their tissue, so smaller ratios are never reported.
_MIN_RATIOS = {"focus_score": 1.15, "hematoxylin_od": 1.35, "eosin_od": 1.35}
_MAX_P_VALUE = 0.05
_MIN_VALUE = 1e-3


def find_outliers(summary: pd.DataFrame) -> dict[str, dict[str, str]]:
    """Return a description of each outlying value of `summary`, by slide name and column."""
    outliers: dict[str, dict[str, str]] = defaultdict(dict)
    for column in COMPARED_COLUMNS:
        for rows in _split_comparable_rows(summary, column):
            median = rows[column].median()
            for slide, value in rows.loc[_is_outlier(rows[column]), ["slide", column]].to_numpy():
                outliers[slide][column] = (
                    f"{column} is {html.format_value(value)}, against a median of "
                    f"{html.format_value(median)}"
                )
    return dict(outliers)


def _split_comparable_rows(summary: pd.DataFrame, column: str) -> Iterator[pd.DataFrame]:
    """Yield the sets of rows within which `column` is comparable.

    The counterstain of an immunostain is paler than the hematoxylin of H&E by design.
    """
    rows = summary[["slide", "dab_od", column]][summary[column].notna()]
    is_counterstain = rows["dab_od"].notna() & (column == "hematoxylin_od")
    for subset in (rows[is_counterstain], rows[~is_counterstain]):
        if len(subset) >= _MIN_SLIDE_COUNT:
            yield subset


def _is_outlier(values: pd.Series) -> pd.Series:
    """Return whether each of `values` is far from their median, on a logarithmic scale."""
    logarithms = values.clip(lower=_MIN_VALUE).apply(np.log)
    deviations = (logarithms - logarithms.median()).abs()
    robust_deviation = 1.4826 * deviations.median()
    return deviations > max(_MAX_Z_SCORE * robust_deviation, np.log(_MIN_RATIOS[str(values.name)]))


def describe_batch_effects(summary: pd.DataFrame, group_columns: Sequence[str]) -> Iterator[str]:
    """Yield a sentence for each quality column that differs between the groups of a column.

    Outliers do not reveal a batch that is a large part of the cohort.
    """
    for group_column in group_columns:
        for column in COMPARED_COLUMNS:
            for rows in _split_comparable_rows(summary, column):
                groups = rows[column].groupby(summary[group_column])
                medians = groups.median().sort_values()
                if len(medians) < 2 or medians.iloc[-1] <= _MIN_RATIOS[column] * medians.iloc[0]:
                    continue
                if scipy.stats.kruskal(*(values for _, values in groups)).pvalue < _MAX_P_VALUE:
                    lowest, highest = (
                        f"{html.format_value(medians.iloc[index])} in {medians.index[index]}"
                        for index in (0, -1)
                    )
                    yield (
                        f"{column} differs by {group_column}: "
                        f"its median ranges from {lowest} to {highest}"
                    )
