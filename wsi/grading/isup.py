"""ISUP rules that convert the area of each pattern to a Gleason score."""

import re
from typing import Literal, NamedTuple

from wsi.types import Array, Json

Rule = Literal["resection", "biopsy"]
_BENIGN_LABELS = ("benign", "normal", "negative", "0", "0+0", "benign+benign")


class Score(NamedTuple):
    primary: int
    secondary: int
    minor: int | None = None

    def __str__(self) -> str:
        return f"{self.primary}+{self.secondary}"

    @property
    def group(self) -> int:
        """The ISUP 2014 grade group."""
        return {6: 1, 7: self.primary - 1, 8: 4}.get(self.primary + self.secondary, 5)


def compute_score(areas: Array, rule: Rule, min_fraction: float = 0.05) -> Score:
    """Compute the score from the `areas` of patterns 3, 4 and 5. The higher pattern wins ties."""
    # Rounding keeps floating-point error from moving a fraction across `min_fraction`.
    fractions = dict(zip((3, 4, 5), (areas / areas.sum()).round(9).tolist(), strict=True))
    primary, *other_patterns = sorted(
        fractions, key=lambda pattern: (-fractions[pattern], -pattern)
    )
    other_patterns = [
        k for k in other_patterns if fractions[k] and (k > primary or fractions[k] >= min_fraction)
    ]
    if not other_patterns:
        return Score(primary, primary)
    if rule == "biopsy" or (5 in other_patterns and fractions[5] > min_fraction):
        return Score(primary, max(other_patterns))
    second, third = other_patterns[0], other_patterns[-1]
    return Score(primary, second, third if third > max(primary, second) else None)


def compute_score_columns(areas: Array, rule: Rule, min_fraction: float) -> Json:
    """Return the score columns of a table row. If all `areas` are 0, the score is benign."""
    if not areas.any():
        return {"gleason_score": "benign", "grade_group": 0}
    gleason_score = compute_score(areas, rule, min_fraction)
    return {
        "primary": gleason_score.primary,
        "secondary": gleason_score.secondary,
        "gleason_score": str(gleason_score),
        "grade_group": gleason_score.group,
        "percent_pattern_4": float(100 * areas[1] / areas.sum()),
        "minor_pattern": gleason_score.minor,
    }


def parse_patterns(text: str) -> tuple[int, ...] | None:
    """Return the patterns in `text`, such as "G3", "3+4=7" or "7 (3+4)".

    Return an empty tuple for a benign label, and None for invalid text.
    """
    normalized = re.sub(r"gleason|score|pattern|^gs?|[\s_]", "", text.casefold().strip())
    if normalized in _BENIGN_LABELS:
        return ()
    normalized = re.sub(r"^(\d+)(?:\((.*)\)|=(.*\+.*))$", r"\2\3=\1", normalized)
    match = re.fullmatch(
        r"([345])(?:[.,]0+)?(?:\+([345])(?:[.,]0+)?(?:[=(](\d+)\)?)?)?", normalized
    )
    if not match:
        return None
    patterns = tuple(int(pattern) for pattern in match.groups()[:2] if pattern)
    return patterns if int(match[3] or sum(patterns)) == sum(patterns) else None
