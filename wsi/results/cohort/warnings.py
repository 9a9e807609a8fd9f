"""Cohort warnings: detection of inconsistent slides, and grouping of repeated warnings."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from wsi.declarations import Analysis
from wsi.study.records import Record

_MIN_GROUP_SIZE = 3


class WarningGroup(NamedTuple):
    """A warning that several slides have in common."""

    summary: str
    """The common text. If the slides' texts differ, each number is replaced by an ellipsis."""
    text_by_slide: dict[str, str]
    """The complete text, by slide name."""


def list_slide_warnings(records: Sequence[Record]) -> list[str]:
    """Return the warnings of one slide's `records`, which may repeat.

    A record that only names the cores of a TMA is superseded by any later one with cores.
    """
    return [
        text
        for record in records
        if record.warnings and not _has_superseded_cores(record, records)
        for text in record.warnings
    ]


def _has_superseded_cores(record: Record, records: Sequence[Record]) -> bool:
    if record.rows or not record.cores:
        return False
    return any(other.cores and (other.finished or 0) > (record.finished or 0) for other in records)


def get_warnings_by_slide(
    records: Sequence[Record], analyses: Mapping[str, Analysis]
) -> dict[str, list[str]]:
    """Return the distinct cohort and analysis warnings of `records`, by slide name."""
    warnings: dict[str, list[str]] = defaultdict(list, find_inconsistent_slides(records, analyses))
    records_by_slide = defaultdict(list)
    for record in records:
        records_by_slide[record.slide].append(record)
    for slide, slide_records in records_by_slide.items():
        warnings[slide] += list_slide_warnings(slide_records)
    return {slide: list(dict.fromkeys(texts)) for slide, texts in warnings.items() if texts}


def group_warnings(
    warnings: Mapping[str, list[str]],
) -> tuple[list[WarningGroup], dict[str, list[str]]]:
    """Group the `warnings` that differ only in their numbers.

    Return the groups of at least `_MIN_GROUP_SIZE` slides, and the other warnings by slide name.
    """
    texts_by_pattern: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for slide, texts in warnings.items():
        for text in texts:
            texts_by_pattern[re.sub(r"\d+(\.\d+)?", "…", text)][slide].append(text)
    groups = []
    ungrouped: dict[str, list[str]] = defaultdict(list)
    for pattern, slides in texts_by_pattern.items():
        if len(slides) >= _MIN_GROUP_SIZE:
            text_by_slide = {slide: "; ".join(texts) for slide, texts in slides.items()}
            distinct_texts = set(text_by_slide.values())
            groups.append(
                WarningGroup(
                    distinct_texts.pop() if len(distinct_texts) == 1 else pattern, text_by_slide
                )
            )
        else:
            for slide, texts in slides.items():
                ungrouped[slide] += texts
    return groups, dict(ungrouped)


def find_inconsistent_slides(
    records: Sequence[Record], analyses: Mapping[str, Analysis]
) -> dict[str, list[str]]:
    """Return warnings for slides that are inconsistent with the cohort, by slide name.

    A slide is inconsistent if its value in an `Analysis.alike` column is not that of the majority,
    or if its method differs from that of the most recent result.
    """
    warnings = defaultdict(list)
    for analysis in analyses.values():
        finished_records = [
            r for r in records if r.analysis == analysis.name and r.status == "done"
        ]
        for name in analysis.alike:
            values = {r.slide: r.measures[name] for r in finished_records if r.measures.get(name)}
            counts = Counter(values.values())
            distribution = " and ".join(
                f"{count} {value}" for value, count in sorted(counts.items())
            )
            for slide, value in values.items():
                if 2 * counts[value] <= len(values):
                    warnings[slide].append(
                        f"the cohort mixes {name} types ({distribution}); this is {value}"
                    )
    for name in find_mixed_analyses(records):
        finished_records = [r for r in records if r.analysis == name and r.status == "done"]
        latest_record = max(finished_records, key=lambda record: record.finished or 0)
        for record in finished_records:
            if record.method_key != latest_record.method_key:
                warnings[record.slide].append(
                    f"{name} was measured by wsi {record.package_version}, whose method differs "
                    f"from that of {latest_record.package_version}; "
                    "run it again to pool or compare it"
                )
    return dict(warnings)


def find_mixed_analyses(records: Sequence[Record]) -> list[str]:
    """Return the names of the analyses whose finished `records` have more than one method."""
    # Most records share one recipe object, whose key need not be computed again.
    distinct_records = {
        (r.analysis, r.revision, id(r.recipe)): r for r in records if r.status == "done"
    }
    methods = {(r.analysis, r.method_key) for r in distinct_records.values()}
    counts = Counter(analysis for analysis, _ in methods)
    return sorted(analysis for analysis, count in counts.items() if count > 1)
