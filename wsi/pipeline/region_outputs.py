"""The outputs that every analysis with regions has: their outlines, and the slide's row."""

from wsi import storage
from wsi.pipeline.work import Work
from wsi.results.analyzed_area import format_regions_file_name, serialize_regions
from wsi.study.records import Outcome

_REMAINING_AREA_CLASS = "Analysed"


def write_regions_file(work: Work) -> None:
    """Write the regions of `work` as they were measured, unless it covers the entire slide."""
    if (scope := work.plan.scope) and scope.extent.geometry is not None:
        classes = scope.classes or {_REMAINING_AREA_CLASS: scope.extent.geometry}
        url = work.file(format_regions_file_name(work.analysis.name))
        storage.write_file(url, serialize_regions(classes))


def add_tumor_measures(work: Work, outcome: Outcome) -> Outcome:
    """With a margin, give the slide's row the tumor's measures, which exclude the outer margin."""
    if not (scope := work.plan.scope) or scope.tma:
        return outcome
    for row in outcome.tables.get("regions", ()) if scope.tumor_class else ():
        if row["region"] == scope.tumor_class:
            measures = {name: row[name] for name in row if name not in ("region", "status")}
            return outcome.with_changes(measures=outcome.measures | measures)
    return outcome
