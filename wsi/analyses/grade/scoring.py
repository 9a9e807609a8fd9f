"""Application of reviewer scores to specimen rows, and slide summaries of those rows."""

from collections import Counter
from itertools import product

from wsi.analyses.grade import columns
from wsi.grading import isup
from wsi.grading.windows import WINDOW_PX
from wsi.report.html import format_count
from wsi.slides.plane import ANALYSIS_MPP
from wsi.study.records import Record
from wsi.types import Json

SCORES = ("benign", *(f"{first}+{second}" for first, second in product("345", repeat=2)))
_WINDOW_MM2 = (WINDOW_PX / 2 * ANALYSIS_MPP / 1000) ** 2


def parse_score(text: str) -> str | None:
    """Return the entry of `SCORES` for `text`, or None.

    A single number is ambiguous (pattern, sum or grade group) and is rejected.
    """
    patterns = isup.parse_patterns(text)
    if patterns is None or len(patterns) == 1:
        return None
    return "+".join(map(str, patterns)) or "benign"


def get_proposed_score(row: Json) -> str | None:
    """Return the score that accepting `row` would assign."""
    return row.get("gleason_score") or row.get("model_gleason_score") or row.get("suggested_score")


def apply_score(row: Json, score: str) -> Json:
    """Return `row` with `score`. Pattern fractions are kept only if it is the model's score."""
    row, model_score = dict(row), get_proposed_score(row)
    fractions = [row.get(f"share_{pattern}", 0) for pattern in (3, 4, 5)]
    if score != model_score:
        area_mm2 = row.get("graded_mm2") or max(row["n_windows"], 1) * _WINDOW_MM2
        row = {name: value for name, value in row.items() if not name.startswith("share_")}
        row["scored_tumour_mm2"] = 0 if score == "benign" else area_mm2 * (sum(fractions) or 1)
    percent = (
        100 * fractions[1] / sum(fractions)
        if score == model_score != "benign" and any(fractions)
        else None
    )
    score_columns = {"primary": None, "secondary": None, "grade_group": 0}
    if patterns := isup.parse_patterns(score):
        parsed = isup.Score(*patterns)
        score_columns = {
            "primary": parsed.primary,
            "secondary": parsed.secondary,
            "grade_group": parsed.group,
        }
    return (row | score_columns) | {
        "status": "graded",
        "gleason_score": score,
        "model_gleason_score": model_score,
        "percent_pattern_4": percent,
        "minor_pattern": row.get("minor_pattern") if score == model_score else None,
        "highest_plausible_group": score_columns["grade_group"],
    }


def get_slide_measures(grades: list[Json]) -> Json:
    single_row = grades[0] if len(grades) == 1 else {}
    return {
        name: single_row.get(name) for name in (*columns.SINGLE_SPECIMEN_COLUMNS, "needs_review")
    }


def count_graded(grades: list[Json]) -> int:
    return sum(row["status"] == "graded" for row in grades)


def build_warnings(grades: list[Json]) -> list[str]:
    """Return one warning per ungraded status in `grades`.

    A single specimen that needs review gets none, because the slide's row reports it.
    """
    expected = {"graded", "rejected"}
    if len(grades) == 1:
        expected.add("needs_review")
    gradable_rows = [row for row in grades if row["status"] not in ("missing", "control")]
    statuses = Counter(row["status"] for row in gradable_rows if row["status"] not in expected)
    kind = "region" if any(row.get("region") for row in grades) else "core"
    messages = []
    for status, count in statuses.most_common():
        subject = (
            f"{count} of {format_count(len(gradable_rows), kind)}" if len(grades) > 1 else "it"
        )
        messages.append(f"{subject} got no grade: {status.replace('_', ' ')}")
    return messages


def update_slide_summary(record: Record) -> Record:
    """Return `record` with measures and warnings recomputed from its corrected grades."""
    grades = record.tables["grades"]
    return record.with_changes(
        measures=record.measures | get_slide_measures(grades) | {"n_graded": count_graded(grades)},
        warnings=[text for text in record.warnings if text not in record.row_warnings]
        + build_warnings(grades),
    )
