"""Normalization and comparison of annotation class names."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

import numpy as np

# Tokens that distinguish the classes of a series: Gleason 3, grade II, zone B, CD8+.
_SERIES_TOKEN = re.compile(r"\d+|\b(?:[ivx]+|[a-z])\b|\+|-(?!\w)")
_MAX_ACRONYM_LENGTH = 5
# Minimum letter counts at which an edit distance of 1, and of 2, counts as a misspelling.
_MIN_LENGTHS_PER_EDIT = (4, 8)


def normalize_name(name: str) -> str:
    """Return `name` case-folded, in Unicode NFC, and without spaces around colons."""
    parts = unicodedata.normalize("NFC", name).casefold().split(":")
    return ":".join(part.strip() for part in parts)


def find_common_spellings(names: Iterable[str]) -> dict[str, str]:
    """Map each of `names` to the most frequent spelling of the same class."""
    counts = Counter(names)
    spelling_by_key: dict[str, str] = {}
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        spelling_by_key.setdefault(normalize_name(name), name)
    return {name: spelling_by_key[normalize_name(name)] for name in counts}


def list_ancestry(name: str) -> list[str]:
    """Return the parent classes of `name`, then `name`: ``Tumor``, ``Tumor: Positive``."""
    parts = name.split(":")
    return [":".join(parts[: count + 1]).strip() for count in range(len(parts))]


def list_ancestry_keys(name: str) -> list[str]:
    """Return the normalized names of the parent classes of `name`, then that of `name`."""
    return list(map(normalize_name, list_ancestry(name)))


def is_misspelling(first: str, second: str) -> bool:
    """Return whether `first` may be a misspelling of `second` rather than another class."""
    first_tokens, first_letters = _split_series_tokens(first)
    second_tokens, second_letters = _split_series_tokens(second)
    if first_tokens != second_tokens:
        return False
    length = max(len(first_letters), len(second_letters))
    # Distinct acronyms, such as DCIS and LCIS, often differ in one letter.
    are_acronyms = first.isupper() and second.isupper() and length <= _MAX_ACRONYM_LENGTH
    max_edits = 0 if are_acronyms else sum(length >= minimum for minimum in _MIN_LENGTHS_PER_EDIT)
    return _compute_edit_distance(first_letters, second_letters) <= max_edits


def _split_series_tokens(name: str) -> tuple[list[str], str]:
    words = name.casefold().replace("_", " ")
    return _SERIES_TOKEN.findall(words), re.sub(r"\W", "", _SERIES_TOKEN.sub("", words))


def _compute_edit_distance(first: str, second: str) -> int:
    """Count the insertions, deletions, substitutions and transpositions between two strings."""
    cost = np.add.outer(np.arange(len(first) + 1), np.arange(len(second) + 1))
    for i, j in np.ndindex(len(first), len(second)):
        candidates = [cost[i, j + 1] + 1, cost[i + 1, j] + 1, cost[i, j] + (first[i] != second[j])]
        if i and j and (first[i], first[i - 1]) == (second[j - 1], second[j]):
            candidates.append(cost[i - 1, j - 1] + 1)
        cost[i + 1, j + 1] = min(candidates)
    return int(cost[-1, -1])


def split_synonyms(specifications: Iterable[str]) -> list[list[str]]:
    """Return the names of each class in `specifications`, such as ``tumor,stroma=spindle``."""
    return [text.split("=") for texts in specifications for text in texts.split(",")]
