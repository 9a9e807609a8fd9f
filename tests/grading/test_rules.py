"""Tests of the rules that convert window probabilities to scores, reviews and patient grades."""

import cv2
import numpy as np
import pytest

from wsi.analyses.grade import scoring
from wsi.analyses.grade.pooling import compute_patient_grade
from wsi.grading import decision, isup, specimen
from wsi.grading.decision import Thresholds
from wsi.grading.parameters import ScoreParameters
from wsi.grading.specimen import Specimen
from wsi.training.grade import calibration

PARAMETERS = ScoreParameters()
WINDOWS = {
    ".": (0.97, 0.01, 0.01, 0.01),
    "3": (0.01, 0.97, 0.01, 0.01),
    "4": (0.01, 0.01, 0.97, 0.01),
    "5": (0.01, 0.01, 0.01, 0.97),
    "?": (0.5, 0.4, 0.05, 0.05),
    "~": (0.02, 0.46, 0.5, 0.02),
    "f": (0.02, 0.34, 0.62, 0.02),
}


def build_specimen(text, rows=1):
    """Build a specimen with one column of windows per character of `text`."""
    row, column = np.indices((rows, len(text))).reshape(2, -1)
    probabilities = np.array([WINDOWS[text[index]] for index in column])
    return Specimen.from_windows(probabilities, np.full(len(row), 0.0074), row, column)


def predict_score(specimen, rule="resection", thresholds=None):
    prediction = decision.predict_grade(specimen, thresholds or Thresholds(), rule, PARAMETERS)
    score = isup.compute_score_columns(
        specimen.sum_pattern_areas(prediction.patterns)[1:], rule, 0.05
    )["gleason_score"]
    return score, prediction.review_reason


@pytest.mark.parametrize(
    ("areas", "resection", "biopsy", "minor"),
    [
        ((100, 0, 0), "3+3", "3+3", None),
        ((85, 15, 0), "3+4", "3+4", None),
        ((98, 2, 0), "3+4", "3+4", None),
        ((4, 96, 0), "4+4", "4+4", None),
        ((5, 95, 0), "4+3", "4+3", None),
        ((45, 30, 25), "3+5", "3+5", None),
        ((60, 35, 5), "3+4", "3+5", 5),
        ((37, 60, 3), "4+3", "4+5", 5),
        ((30, 60, 10), "4+5", "4+5", None),
        ((3, 94, 3), "4+5", "4+5", None),
        ((30, 10, 60), "5+3", "5+4", None),
        ((2, 3, 95), "5+5", "5+5", None),
    ],
)
def test_scores_follow_isup(areas, resection, biopsy, minor):
    areas = np.array(areas) * 0.003
    columns = isup.compute_score_columns(areas, "resection", 0.05)
    assert (columns["gleason_score"], columns["minor_pattern"]) == (resection, minor)
    assert columns["percent_pattern_4"] == pytest.approx(areas[1] / 0.003)
    assert isup.compute_score(areas, "biopsy")[1:] == (int(biopsy[-1]), None)


def test_scores_map_to_grade_groups():
    scores = [(3, 3), (3, 4), (4, 3), (4, 4), (3, 5), (5, 3), (4, 5), (5, 4), (5, 5)]
    assert [isup.Score(*pair).group for pair in scores] == [1, 2, 3, 4, 4, 4, 5, 5, 5]


@pytest.mark.parametrize(
    ("text", "score", "review_reason"),
    [
        ("." * 20, "benign", None),
        ("3" * 17 + "444", "3+4", None),
        ("3" * 9 + "4" * 6 + "5" * 5, "3+5", None),
        ("." * 12 + "4" * 8, "4+4", None),
        ("3" * 10 + "4" + "3" * 9, "3+3", None),
        ("3" * 14 + "~" * 6, "3+3", None),
        ("?" * 20, "3+3", "it could be benign or cancer"),
        ("." * 30 + "555" + "." * 30, "benign", "a small part looks like cancer"),
        ("~" * 20, "4+4", "it is cancer, between patterns 3 and 4"),
        ("3" * 15 + "f" * 5, "3+4", "it is cancer, between 3+3 and 3+4"),
        ("3" * 21 + "4" * 19, "3+4", "it is cancer, between 3+4 and 4+3"),
    ],
)
def test_ambiguous_scores_get_review_reason(text, score, review_reason):
    assert predict_score(build_specimen(text)) == (score, review_reason)


def test_minimum_tumor_area_requires_connected_focus():
    assert predict_score(build_specimen("." * 200 + "4" * 16, 6)) == ("4+4", None)
    assert (
        predict_score(build_specimen(("." * 25 + "44") * 8, 6))[1]
        == "a small part looks like cancer"
    )


def build_benign_specimen(side, focus_probability, focus_side=2):
    """Build a square specimen with one focus in its center, from smoothed probabilities."""
    cancer, start = np.full((side, side), 0.05), (side - focus_side) // 2
    cancer[start : start + focus_side, start : start + focus_side] = focus_probability
    probabilities = np.c_[1 - cancer.ravel(), np.outer(cancer, [0.8, 0.15, 0.05])]
    return Specimen(
        probabilities, np.full(side**2, 0.0074), tuple(np.indices((side, side)).reshape(2, -1))
    )


@pytest.mark.parametrize(
    ("side", "focus_probability", "field_side", "is_benign"),
    [
        (2, 0.35, 7, False),
        (7, 0.35, 7, True),
        (60, 0.35, 7, True),
        # Models of earlier releases have no field_side.
        (7, 0.35, 1, False),
        (7, 0.69, 7, False),
        (60, 0.75, 7, False),
    ],
)
def test_benign_decision_depends_on_specimen_size(side, focus_probability, field_side, is_benign):
    specimen = build_benign_specimen(side, focus_probability)
    result = predict_score(specimen, thresholds=Thresholds(field_side=field_side))
    assert (result == ("benign", None)) == is_benign


def test_field_probability_has_mean_odds_of_windows():
    specimen = build_benign_specimen(3, 0.5, focus_side=1)
    odds = (1 + 8 * 0.05 / 0.95) / 9
    assert specimen.compute_field_probability(5) == pytest.approx(odds / (1 + odds))
    assert specimen.compute_field_probability(1) == pytest.approx(specimen.peak_probability)


def simulate_cohort(rng, count, separation):
    """Simulate single-window specimens, and return them with their primary patterns."""
    truth = rng.choice(4, count, p=(0.5, 0.2, 0.2, 0.1))
    odds = np.exp(rng.normal(0, 1.5, (count, 4)) + separation * np.eye(4)[truth])
    origin = np.zeros(1, int), np.zeros(1, int)
    return [
        Specimen(window_odds[None] / window_odds.sum(), np.ones(1) * 0.03, origin)
        for window_odds in odds
    ], truth


@pytest.mark.parametrize("seed", range(5))
def test_chance_level_model_disables_all_decisions(seed):
    specimens, truth = simulate_cohort(np.random.default_rng(seed), 200, 0)
    thresholds = calibration.fit_cancer_thresholds(specimens, truth > 0)
    cancers = [s for s, pattern in zip(specimens, truth, strict=True) if pattern]
    assert calibration.fit_pattern_odds(cancers, truth[truth > 0], truth[truth > 0]) is None
    assert calibration.count_outcomes(specimens, truth > 0, thresholds)["decided"] == 0


def test_thresholds_bound_error_rates_on_new_specimens():
    rng = np.random.default_rng(0)
    specimens, truth = simulate_cohort(rng, 400, 3.5)
    thresholds = calibration.fit_cancer_thresholds(specimens, truth > 0)
    specimens, truth = simulate_cohort(rng, 1500, 3.5)
    outcomes = calibration.count_outcomes(specimens, truth > 0, thresholds)
    assert outcomes["benign_called_cancer"] / outcomes["benign"] <= 0.05
    assert outcomes["cancer_called_benign"] / outcomes["cancer"] <= 0.03
    assert outcomes["decided"] > 0.5


def build_core_row(fractions, highest_plausible_group=None, rule="resection"):
    row = {
        f"share_{k}": fraction for k, fraction in zip(("benign", 3, 4, 5), fractions, strict=True)
    }
    row |= {"graded_mm2": 0.3, "rule": rule}
    if highest_plausible_group is not None:
        return row | {"highest_plausible_group": highest_plausible_group}
    return row | isup.compute_score_columns(np.array(fractions[1:]), rule, 0.05)


BENIGN, THREE, FOUR = (1, 0, 0, 0), (0, 1, 0, 0), (0, 0, 1, 0)


@pytest.mark.parametrize(
    ("graded", "pending", "score", "highest"),
    [
        ([build_core_row(BENIGN), build_core_row((0.5, 0.4, 0.1, 0))], [], "3+4", 2),
        ([build_core_row(BENIGN)], [build_core_row(BENIGN, 1)], None, None),
        ([build_core_row(THREE)], [build_core_row(THREE, 2)], None, None),
        ([build_core_row(FOUR)], [build_core_row(THREE, 3)], "4+4", 4),
        (
            [build_core_row(THREE), build_core_row(THREE), build_core_row(FOUR)],
            [build_core_row(FOUR, 4)],
            None,
            4,
        ),
        ([], [build_core_row(FOUR, 4)], None, None),
        ([build_core_row((0, 0.6, 0.38, 0.02), rule="biopsy")], [], "3+5", 4),
    ],
)
def test_patient_grade_is_withheld_if_review_could_raise_it(graded, pending, score, highest):
    result = compute_patient_grade(graded, PARAMETERS.model_dump(), pending)
    assert (result.get("gleason_score"), result.get("highest_grade_group")) == (score, highest)


@pytest.mark.parametrize(
    ("lines", "width_um", "expected"),
    [
        ([[(1, 1), (13, 2)]], 900, True),
        ([[(1, 1), (5, 2), (7, 5), (6, 9)]], 600, True),
        ([[(1, 1), (5, 1)], [(1, 3), (6, 4)], [(9, 9), (9.5, 9)]], 800, True),
        ([[(5, 5), (5, 5)]], 600, False),
        ([[(5, 5), (5, 5)]], 2000, False),
        ([[(3, 5), (11, 5)]], 4000, False),
        ([[(4, 4), (4, 4)], [(9, 1), (9, 5)]], 6000, False),
        ([], 0, False),
    ],
)
def test_needle_biopsy_is_detected_by_shape(lines, width_um, expected):
    tissue = np.zeros((700, 700), np.uint8)
    for line in lines:
        cv2.polylines(tissue, [(np.array(line) * 50).astype(np.int32)], False, 1, width_um // 20)
    lumina = cv2.dilate(
        (np.random.default_rng(0).random((700, 700)) < 0.003).astype("u1"), None, iterations=3
    )
    assert specimen.is_needle_biopsy(tissue > lumina, 20) is expected


def test_warning_counts_exclude_missing_and_control_cores():
    statuses = [*["graded"] * 13, "needs_review", "needs_review", "missing", "control"]
    cores = [{"status": status, "core": f"A{i}"} for i, status in enumerate(statuses)]
    assert scoring.build_warnings(cores) == ["2 of 15 cores got no grade: needs review"]
    assert scoring.build_warnings([{"status": "no_tissue"}]) == ["it got no grade: no tissue"]
