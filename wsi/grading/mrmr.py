"""Minimum-redundancy, maximum-relevance feature selection (Peng et al. 2005)."""

from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from wsi.types import Array


class MRMR(SelectorMixin, BaseEstimator):  # type: ignore[misc]
    """Greedy feature selection by mutual information, as a scikit-learn selector.

    After fitting, `order_` holds the indices of the selected features, best first.

    Parameters
    ----------
    n_features : int
        Number of features to select.
    criterion : {"MID", "MIQ"}
        "MID" maximizes relevance minus mean redundancy; "MIQ" maximizes their quotient.
    bins : int
        Number of equal-frequency intervals into which each feature is discretized.

    Examples
    --------
    >>> wsi.MRMR(1).fit([[0, 1], [0, 2], [0, 3], [0, 4]], [0, 0, 1, 1]).order_.tolist()
    [1]
    """

    def __init__(
        self, n_features: int = 28, criterion: Literal["MID", "MIQ"] = "MID", bins: int = 4
    ) -> None:
        self.n_features = n_features
        self.criterion = criterion
        self.bins = bins

    def fit(self, X: Any, y: Any) -> Self:
        if self.criterion not in ("MID", "MIQ"):
            raise ValueError(f"criterion must be 'MID' or 'MIQ', not {self.criterion!r}")
        values, labels = validate_data(self, X, y)
        edges = np.quantile(values, np.arange(1, self.bins) / self.bins, axis=0)
        codes = (values[None] > edges[:, None]).sum(0)
        self.relevance_ = compute_mutual_information(
            codes, np.unique(labels, return_inverse=True)[1]
        )
        order, redundancy = [int(self.relevance_.argmax())], np.zeros(values.shape[1])
        while len(order) < min(self.n_features, values.shape[1]):
            redundancy += compute_mutual_information(codes, codes[:, order[-1]])
            mean_redundancy = redundancy / len(order)
            scores = (
                self.relevance_ - mean_redundancy
                if self.criterion == "MID"
                else self.relevance_ / (mean_redundancy + 1e-4)
            )
            scores[order] = -np.inf
            order.append(int(scores.argmax()))
        self.order_ = np.array(order)
        return self

    def _get_support_mask(self) -> Array:
        check_is_fitted(self)
        return np.isin(np.arange(self.n_features_in_), self.order_)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags


def compute_mutual_information(codes: Array, target: Array) -> Array:
    """Compute the mutual information, in nats, of each column of `codes` with `target`.

    Both arrays hold small non-negative integers.
    """
    sample_count, feature_count = codes.shape
    shape = feature_count, codes.max() + 1, target.max() + 1
    bin_indices = (np.arange(feature_count) * shape[1] + codes) * shape[2] + target[:, None]
    joint = np.bincount(bin_indices.ravel(), minlength=np.prod(shape)).reshape(shape) / sample_count
    independent = joint.sum(1, keepdims=True) * joint.sum(2, keepdims=True)
    ratio = np.divide(joint, independent, out=np.ones(shape), where=joint > 0)
    return (joint * np.log(ratio)).sum((1, 2))
