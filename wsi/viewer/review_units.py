"""Review units: the result of one analysis for a slide, core or region, as a card displays it."""

from collections.abc import Iterator

from wsi import storage
from wsi.pipeline.corrections import core_edits
from wsi.report import html
from wsi.results.reader import Results
from wsi.results.registration import TRANSFORM_FILE_NAME
from wsi.results.slide import SlideResults
from wsi.study import columns
from wsi.study.corrections import decisions
from wsi.study.corrections.overlay import UNMEASURED_STATUSES
from wsi.study.records import Record
from wsi.types import Json

_NON_MEASUREMENT_COLUMNS = {
    *columns.PIXEL_SIZE_COLUMNS,
    *columns.NEEDS_REVIEW_COLUMNS,
    *columns.REVIEWED_COLUMNS,
    "status",
}


def compute_version(displayed_data: object) -> str:
    """Return the digest that a request sends to state which data the page displayed."""
    return storage.compute_digest(repr(displayed_data))


def compute_image_version(slide: SlideResults) -> str:
    return compute_version([slide.name, slide.slide_record.version])


def iter_review_units(results: Results, slide: SlideResults) -> Iterator[Json]:
    """Yield the review units of each finished analysis: the whole slide, its cores and regions."""
    stale_analyses = {r.analysis for r in results.review.stale_records if r.slide == slide.name}
    cores = core_edits.get_current_cores(results, slide)
    image_version = compute_image_version(slide)
    for masked_record in (record for record in slide.records if record.status == "done"):
        key = slide.name, masked_record.analysis
        record = results.review.unmasked_records.get(key, masked_record)
        rows = record.rows
        for row in rows if len(rows) == 1 else [record.measures, *rows]:
            unit = _describe_unit(results, record, row) | _identify_core(record, row, cores)
            is_stale = key[1] in stale_analyses and unit["status"] not in UNMEASURED_STATUSES
            yield unit | {
                "version": compute_version([image_version, unit]),
                "is_stale": is_stale,
                "is_leaf": row is not record.measures or not rows,
            }


def _identify_core(record: Record, row: Json, current_cores: dict[str, Json]) -> Json:
    """Return the position of the core of `row`, and its name in `record` and in `current_cores`."""
    name = row.get("core")
    if (core := record.cores.get(name or "")) is None:
        return {"core": name, "measured_core": name, "core_at": None}
    position = core["x"], core["y"]
    current_name = name
    if current_cores.get(name or "") != core:
        current_name = decisions.find_core_at(current_cores, position) or name
    identity = {"core": current_name, "measured_core": name, "core_at": position}
    # The patient of a renamed core is unknown until the map is applied again.
    return identity if current_name == name else identity | {"patient": None}


def _describe_unit(results: Results, record: Record, row: Json) -> Json:
    analysis = results.analyses.get(record.analysis)
    scoring = decisions.load_scoring_module(analysis) if row is not record.measures else None
    names = (
        html.get_headline_columns([analysis])
        if analysis
        else [name for name in row if name not in _NON_MEASUREMENT_COLUMNS][:12]
    )
    names = [*names, *(f"model_{name}" for name in names)]
    is_score_summary = row is record.measures and bool(analysis and analysis.scoring)
    return {
        "slide": record.slide,
        "analysis": record.analysis,
        **{name: row.get(name) for name in ("region", "patient", "status")},
        **{name: row.get(name) for name in ("corrections", "reviewed_by")},
        "reference": row.get("reference_slide") if TRANSFORM_FILE_NAME in record.files else None,
        "review_reason": row.get("needs_review") or None,
        "measurements": [
            (html.format_label(name), html.format_value(row[name]))
            for name in names
            if row.get(name) is not None
        ],
        "scores": scoring.SCORES if scoring else None,
        "proposal": scoring.get_proposed_score(row) if scoring else None,
        "is_reviewable": row.get("status") not in ("missing", "control"),
        "can_accept": not is_score_summary
        and (not scoring or bool(scoring.get_proposed_score(row))),
    }
