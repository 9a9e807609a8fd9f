"""Accuracy of a detector's outlines and types on labelled examples."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import shapely
from scipy.spatial import KDTree

from wsi.imaging import raster
from wsi.imaging.boxes import Box
from wsi.nuclei import network
from wsi.nuclei.detector import Detector
from wsi.nuclei.image import detect_image_nuclei
from wsi.nuclei.parameters import StainParameters
from wsi.training.nuclei.examples import Example
from wsi.types import Array, Json

_MAX_MATCH_DISTANCE_UM = 3.0


def compute_matched_ious(truth: Array, predicted: Array) -> Array:
    """Return the IoUs above 0.5 between two instance label images. Such matches are one to one."""
    overlap = (truth > 0) & (predicted > 0)
    pair_keys = truth[overlap].astype(np.int64) << 32 | predicted[overlap]
    pairs, intersection = np.unique(pair_keys, return_counts=True)
    true_label, predicted_label = np.divmod(pairs, 2**32)
    true_area, predicted_area = np.bincount(truth.ravel()), np.bincount(predicted.ravel())
    union = true_area[true_label] + predicted_area[predicted_label] - intersection
    ious: Array = intersection / union
    return ious[ious > 0.5]


def predict_example(detector: Detector, example: Example) -> Example:
    """Return `example` with its labels and centers replaced by the predictions of `detector`."""
    table = detect_image_nuclei(
        example.rgb, example.mpp, detector, StainParameters.parse({"stain": example.stain})
    )
    shapes = shapely.from_wkb(table["geometry"].to_numpy())
    labels = raster.rasterize_labels(
        shapes, Box.from_shape(example.rgb.shape[:2]), np.arange(len(shapes)) + 1
    )
    centers = _get_typed_centers(table, network.get_classes(detector.model))
    return replace(example, labels=labels.astype(np.int32), centers=centers)


def _get_typed_centers(table: pa.Table, classes: list[str]) -> Array:
    if "cell_type" not in table.column_names:
        return np.zeros((0, 3))
    indices = [classes.index(name) for name in table["cell_type"].to_pylist()]
    return np.column_stack([table["x"].to_numpy(), table["y"].to_numpy(), indices])


def score_detector(detector: Detector, examples: Sequence[Example], *, score_types: bool) -> Json:
    """Return the mean panoptic quality and F1 at IoU 0.5, and the type accuracy of matches.

    Only examples with complete outlines enter the panoptic quality and F1.
    """
    outline_scores, is_type_correct = [], []
    for example in examples:
        prediction = predict_example(detector, example)
        is_complete = example.outline_kind == "complete"
        if is_complete and example.labels is not None and prediction.labels is not None:
            ious = compute_matched_ious(example.labels, prediction.labels)
            instance_count = max(prediction.instance_count + example.instance_count, 1)
            outline_scores.append((2 * ious.sum() / instance_count, 2 * len(ious) / instance_count))
        if score_types and len(prediction.centers):
            distance, nearest = KDTree(prediction.centers[:, :2]).query(example.centers[:, :2])
            is_equal = prediction.centers[nearest, 2] == example.centers[:, 2]
            is_type_correct += is_equal[distance * example.mpp <= _MAX_MATCH_DISTANCE_UM].tolist()
    scores: Json = {"images": len(examples)}
    if outline_scores:
        scores["pq"], scores["f1"] = np.mean(outline_scores, 0).tolist()
    if is_type_correct:
        scores["type_accuracy"] = float(np.mean(is_type_correct))
    return scores
