"""JSON description of one slide's results, cores, layers and corrections. Reads no pixels."""

from collections.abc import Iterator

from wsi.io.edits import VesselEdit
from wsi.pipeline.corrections import core_edits
from wsi.report import html
from wsi.results.cohort.warnings import list_slide_warnings
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study.corrections.log import Change, ReviewDecision
from wsi.types import Json
from wsi.validation import marks
from wsi.viewer import compartment_handlers, grid_tiles, object_tables, review_units, sections
from wsi.viewer.workspace import Workspace


def describe_slide(workspace: Workspace, slide: str) -> Json:
    """Return the metadata, review units, cores, layers and corrections of `slide`."""
    results = workspace.refresh_results()
    slide_results = workspace.get_slide_results(slide)
    finished_records = [record for record in slide_results.records if record.status == "done"]
    analyses = [
        results.analyses[r.analysis] for r in finished_records if r.analysis in results.analyses
    ]
    edit_kinds = {kind for analysis in analyses for kind in analysis.edits}
    cores = core_edits.get_current_cores(results, slide_results)
    active_corrections = results.study.correction_log.get_active_corrections(
        slide_results.slide_record
    )
    return {
        "name": slide,
        "patient": slide_results.slide_record.patient,
        "metadata": slide_results.slide_record.metadata,
        "result_version": review_units.compute_version([r.finished for r in finished_records]),
        "image_version": review_units.compute_image_version(slide_results),
        "cores_version": review_units.compute_version(cores),
        **_read_slide_size(slide_results),
        "unfinished": [
            f"{r.analysis}: {r.error or r.status}"
            for r in slide_results.records
            if r.status != "done"
        ],
        "warnings": list(dict.fromkeys(list_slide_warnings(finished_records))),
        "units": list(review_units.iter_review_units(results, slide_results)),
        "cores": cores,
        "edits": sorted(edit_kinds | ({"compartment"} if workspace.is_study else set())),
        "compartment_classes": compartment_handlers.list_classes(results),
        "sections": sections.list_sections(results, slide),
        "classes": [name for r in finished_records for name in r.recipe.get("roi_class", ())],
        "layers": [
            *_describe_table_layers(results, slide_results),
            *grid_tiles.describe_map_layers(slide_results),
        ],
        "corrections": describe_corrections(results, slide),
        "vessel_edits": [
            entry.change.model_dump()
            for entry in active_corrections
            if isinstance(entry.change, VesselEdit)
        ],
        "counting_frames": [
            {"id": sample_id, "frame": index, "table": sample.table, "box": frame.box}
            for sample_id, sample in marks.get_active_samples(results.study.correction_log).items()
            for index, frame in enumerate(sample.frames)
            if frame.slide == slide
        ],
    }


def describe_corrections(results: Results, slide: str | None = None) -> list[Json]:
    """Return the correction rows of `slide`, or of all slides, each with its change's `kind`."""
    entries = results.study.correction_log.entries
    # The row of a corrupt correction file has no id.
    return [
        row | (_describe_change(entries[row["id"]].change) if "id" in row else {})
        for row in results.review.correction_rows
        if slide is None or row.get("slide") == slide
    ]


def _describe_change(change: Change) -> Json:
    original_core = change.core if isinstance(change, ReviewDecision) else None
    return {"kind": change.kind, "original_core": original_core}


def _read_slide_size(slide: SlideResults) -> Json:
    """Return the slide's width, height and mpp from a table's provenance, or {} without tables."""
    for name in slide.list_urls(".parquet"):
        provenance = slide.open_spatial_table(name).provenance
        height, width = provenance["source_shape"]
        return {
            "width": width,
            "height": height,
            "mpp": (provenance["source_pixel_um"] or [None])[-1],
        }
    return {}


def _describe_table_layers(results: Results, slide: SlideResults) -> Iterator[Json]:
    declarations = {
        n: t for analysis in results.analyses.values() for n, t in analysis.tables.items()
    }
    for name in slide.list_urls(".parquet"):
        table, spatial_table = declarations.get(name), slide.open_spatial_table(name)
        has_features = table and table.geojson and not table.objects
        is_drawable = has_features or spatial_table.has_coordinates
        if name == "cores" or not is_drawable or not spatial_table.footer.num_rows:
            continue
        layer = {"id": name, "title": html.format_label(name.replace("hotspots", "hot_spots"))}
        layer["analysis"] = slide.get_record(f"{name}.parquet").analysis
        if table and has_features:
            yield layer | {"kind": "annotations", "is_default": not table.repeats_rows}
        else:
            is_default = table is None or bool(table.objects)
            yield layer | {
                "kind": "objects",
                "is_default": is_default,
                "columns": object_tables.list_color_columns(spatial_table),
            }
