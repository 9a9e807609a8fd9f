"""Evaluation of vessel detection against fields in which every vessel is marked."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from scipy.optimize import linear_sum_assignment

from wsi.models import Model
from wsi.types import Array, Json
from wsi.vessels import classification, clusters, evidence, profiles
from wsi.vessels.parameters import VesselParameters

MATCH_DISTANCE_UM = 4
"""Maximum distance between a mark and its vessel."""


class MarkedField(NamedTuple):
    amounts: Array
    marks: Array
    """A Shapely point or line on each vessel, in µm."""
    marked: Array
    """The mask of the area in which every vessel is marked."""


def match_outlines(outlines: Array, marks: Array, max_distance: float) -> Array:
    """Return the mask of `outlines` matched one-to-one to `marks` within `max_distance`."""
    distance = shapely.distance(outlines[:, None], marks)
    i, j = linear_sum_assignment(np.where(distance < max_distance, distance, 1e6))
    return np.isin(np.arange(len(outlines)), i[distance[i, j] < max_distance])


def score_model(model: Model, fields: Sequence[MarkedField], parameters: VesselParameters) -> Json:
    """Return the precision, recall and count agreement of `model` on `fields`.

    An unmatched vessel is a false positive if its center is in the marked area.
    """
    counts = []
    for field in fields:
        logits = evidence.predict_field_logits(field.amounts, model)
        image = evidence.compute_evidence(field.amounts, logits, parameters)
        runs = clusters.encode_runs(image, 0, 0)
        vessels = profiles.find_vessels(runs, (1, 1), parameters).to_pandas()
        outlines = shapely.from_wkb(vessels["geometry"].to_numpy())
        is_vessel = ~classification.is_debris(vessels, vessels)
        is_matched = match_outlines(outlines[is_vessel], field.marks, MATCH_DISTANCE_UM)
        in_marked_area = field.marked[*vessels[["y", "x"]].to_numpy(int)[is_vessel].T]
        counts.append((len(field.marks), (is_matched | in_marked_area).sum(), is_matched.sum()))
    marked, detected, true_positives = np.transpose(counts)
    return {
        "fields": len(fields),
        "marked": int(marked.sum()),
        "found": int(detected.sum()),
        "precision": float(true_positives.sum() / max(detected.sum(), 1)),
        "recall": float(true_positives.sum() / max(marked.sum(), 1)),
        "count_agreement": float(
            1 - abs(detected - marked).sum() / max(np.maximum(detected, marked).sum(), 1)
        ),
    }
