"""Aggregation of core and specimen grades into a patient grade."""

from collections.abc import Sequence

import numpy as np

from wsi.declarations import highest, ratio_over, total
from wsi.grading import isup
from wsi.grading.parameters import PATTERNS
from wsi.types import Array, Json


def compute_patient_grade(rows: Sequence[Json], recipe: Json, pending_rows: Sequence[Json]) -> Json:
    """Compute a patient's grade from the tumor areas in `rows`, ignoring benign tissue.

    A grade is omitted if a review of `pending_rows` could raise it.
    """
    mean_columns = [f"{kind}_{name}" for kind in ("p", "share") for name in PATTERNS]
    pooled: Json = {name: ratio_over("graded_mm2")(rows, name) for name in mean_columns}
    pooled["graded_mm2"] = total(rows, "graded_mm2")
    if not rows:
        return pooled
    if is_rescored := any("scored_tumour_mm2" in row for row in rows):
        pooled |= {name: None for name in mean_columns if name.startswith("share_")}
    min_fraction, tumor_areas = recipe["min_second_share"], _sum_tumor_areas(rows)
    if "doubtful" in rows[0]:
        # Format 1 ignored any pattern below `min_fraction`, whether higher or lower.
        tumor_areas[tumor_areas < min_fraction * tumor_areas.sum()] = 0
    is_biopsy = any(row.get("rule") == "biopsy" and row["grade_group"] for row in rows)
    rule: isup.Rule = "biopsy" if is_biopsy else "resection"
    score = isup.compute_score_columns(tumor_areas, rule, min_fraction)
    highest_group = highest(rows, "grade_group")
    score |= {"percent_pattern_4": None} if is_rescored else {}
    highest_pending_group = max(
        (row.get("highest_plausible_group", 5) for row in pending_rows), default=0
    )
    if highest_pending_group > highest_group:
        return pooled
    group_with_pending = isup.compute_score_columns(
        tumor_areas + _sum_tumor_areas(pending_rows), rule, min_fraction
    )["grade_group"]
    is_final = max(highest_pending_group, group_with_pending) <= score["grade_group"]
    return pooled | {"highest_grade_group": highest_group} | (score if is_final else {})


def _sum_tumor_areas(rows: Sequence[Json]) -> Array:
    """Sum the areas of patterns 3, 4 and 5 over the `rows` that are not benign."""
    row_areas = [_get_pattern_areas(row) for row in rows if row.get("grade_group") != 0]
    areas: Array = np.reshape(row_areas, (-1, 3)).sum(0)
    return areas


def _get_pattern_areas(row: Json) -> list[float]:
    """Return the areas of patterns 3, 4 and 5. A reviewer's score splits the area 2 to 1."""
    if "scored_tumour_mm2" in row:
        weights = (2 * (row["primary"] == k) + (row["secondary"] == k) for k in (3, 4, 5))
        return [row["scored_tumour_mm2"] * weight / 3 for weight in weights]
    return [row.get(f"share_{k}", 0) * row.get("graded_mm2", 0) for k in PATTERNS[1:]]
