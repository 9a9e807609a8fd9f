"""The methods paragraph of a cohort report, for quotation in a publication."""

import re
from collections import Counter
from collections.abc import Iterator

from wsi.io.edits import CompartmentDrawing, Drawing, VesselEdit
from wsi.report.html import format_count
from wsi.study.corrections.log import ReviewDecision
from wsi.study.corrections.overlay import CorrectionOverlay
from wsi.study.records import Record


def build_methods_paragraph(review: CorrectionOverlay) -> str:
    """Return the methods paragraph of a cohort, or an empty string if no slide is done."""
    records = [record for record in review.records if record.status == "done"]
    if not records:
        return ""
    # The longest text comes first, so that its opening sentences stay adjacent.
    methods = dict.fromkeys((r.methods, r.analysis, r.package_version) for r in records)
    texts = dict.fromkeys(
        text or f"Slides were analysed with wsi {version}."
        for text, _, version in sorted(methods, key=lambda method: (-len(method[0]), method[1]))
    )
    sentences = (part for text in texts for part in re.split(r"(?<=\.) (?=[A-Z])", text))
    return " ".join(
        [*dict.fromkeys(sentences), *_describe_regions(records), *_describe_corrections(review)]
    )


def _join_with_and(items: list[str]) -> str:
    """Join the non-empty list `items` with commas and a final conjunction."""
    return " and ".join(filter(None, (", ".join(items[:-1]), items[-1])))


def _describe_regions(records: list[Record]) -> Iterator[str]:
    """Yield sentences on the region classes that `records` include and exclude."""
    slide_regions = {(record.slide, row.get("region")) for record in records for row in record.rows}
    slide_counts = Counter(region for _, region in slide_regions if region)
    whole_slides = {record.slide for record in records} - {
        slide for slide, region in slide_regions if region
    }
    if slide_counts:
        class_descriptions = [
            f"{name} ({format_count(count, 'slide')})"
            for name, count in sorted(slide_counts.items())
        ]
        classes = _join_with_and(class_descriptions)
        yield f"Measurements were confined to regions of the class {classes}."
    if whole_slides:
        yield f"On {format_count(len(whole_slides), 'slide')}, all tissue was analysed."
    if excluded_classes := sorted(
        {name for record in records for name in record.recipe.get("exclude_class", ())}
    ):
        yield f"Regions of the class {_join_with_and(excluded_classes)} were left out."
    yield from _describe_region_sources(records)


def _describe_region_sources(records: list[Record]) -> Iterator[str]:
    """Yield sentences on regions that come from other results, and on the invasive margin."""
    for source in sorted({r.inputs["roi_source"] for r in records if "roi_source" in r.inputs}):
        name = source.partition(":")[2]
        yield f"Regions were taken from {f'the result {name}' if name else 'drawings'}."
    if any("roi_source" in r.inputs and any("/" in key for key in r.uses) for r in records):
        yield "A section without regions of its own took those of its registered reference."
    for margin_um in sorted({r.recipe["margin_um"] for r in records if r.recipe.get("margin_um")}):
        yield (
            f"The invasive margin extended {margin_um:g} µm to each side of the tumour's border "
            "with other tissue, and the centre was the rest of the tumour."
        )


def _describe_corrections(review: CorrectionOverlay) -> Iterator[str]:
    """Yield sentences on the applied corrections and the specimens that need review."""
    entries = review.study.correction_log.entries
    applied = [entries[row["id"]] for row in review.correction_rows if row["state"] == "applied"]
    if applied:
        counts = Counter(_describe_change(entry.change) for entry in applied)
        actions = [f"{verb} {format_count(count, noun)}" for (verb, noun), count in counts.items()]
        reviewers = format_count(len({entry.who for entry in applied}), "reviewer")
        slides = format_count(len({entry.slide for entry in applied}), "slide")
        yield f"On {slides}, {reviewers} {_join_with_and(actions)}."
    else:
        yield "No result was corrected by hand."
    if review.needs_review_count:
        specimens = format_count(review.needs_review_count, "specimen")
        yield f"Excluded pending review: {specimens}."


def _describe_change(change: object) -> tuple[str, str]:
    """Return the past-tense verb and the noun that describe the correction `change`."""
    if isinstance(change, ReviewDecision):
        return "scored" if change.is_score else change.description, "specimen"
    if isinstance(change, VesselEdit):
        return "added" if change.add else "removed", "vessel"
    if isinstance(change, CompartmentDrawing):
        return "drew", "compartment outline"
    if isinstance(change, Drawing):
        return "drew", "region" if change.label else "exclusion"
    return "placed or named", "core"
