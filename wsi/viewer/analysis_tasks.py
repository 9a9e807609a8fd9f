"""The analyses that the viewer runs in a subprocess. Each returns its error messages."""

from dataclasses import replace
from pkgutil import resolve_name

import wsi
from wsi.analyses.compartments.declaration import ANALYSIS, CompartmentOptions
from wsi.errors import WsiError
from wsi.io.cohort import SlideInput
from wsi.pipeline import cohort_files
from wsi.pipeline.corrections.rerun import build_slide_input, rerun_corrected_slides
from wsi.pipeline.launch import launch_on_study
from wsi.pipeline.options import RunOptions
from wsi.results.reader import Results, open_results
from wsi.study.store import Store


def remeasure_slides(url: str) -> list[str]:
    """Remeasure the stale results of the study at `url`."""
    store = Store(url)
    results = cohort_files.update_cohort_files(store, report=False)
    if not results.review.stale_records:
        return []
    setup_errors = rerun_corrected_slides(results, RunOptions.parse({}))
    results = cohort_files.update_cohort_files(store, report=False)
    attempts = (
        results.study.attempts.get((r.slide, r.analysis)) for r in results.review.stale_records
    )
    return [attempt.error for attempt in attempts if attempt and attempt.error] + setup_errors


def train_compartments(url: str, model_url: str, first_slide: str | None) -> list[str]:
    """Train a model on the drawings of the study at `url`, and apply it to all of its slides.

    The model is saved at `model_url`. The slide `first_slide` is analyzed before the others.
    """
    wsi.train("compartments", url, model_url)
    results = open_results(url)
    entries, error_messages = [], []
    for name in sorted(results.slides, key=lambda name: name != first_slide):
        try:
            entries.append(_build_compartment_input(results, name))
        except WsiError as error:
            error_messages.append(f"{name} cannot be analysed: {error}")
    stored = results.study.recipes.get(ANALYSIS.name)
    parameters = ANALYSIS.parameters.from_recipe(stored.recipe if stored else {})
    options = CompartmentOptions.parse({"model": [model_url], "overwrite": True})
    job = resolve_name(ANALYSIS.job)(ANALYSIS, options, parameters)
    entries = job.attach_sources(results.study, entries)
    failures = launch_on_study(job, entries, results.study, options).failed
    return error_messages + [
        f"{name} cannot be analysed: {text}" for name, text in failures.items()
    ]


def _build_compartment_input(results: Results, name: str) -> SlideInput:
    """Return the entry of the slide `name`, with the input files of its earlier results."""
    slide, finished_records = results[name], results.study.finished_records
    if record := finished_records.get((name, ANALYSIS.name)):
        return build_slide_input(results, record)
    if other_records := [record for record in slide.records if record.status == "done"]:
        # Another analysis's TMA map and pixel size describe the slide, but its regions do not.
        record = max(other_records, key=lambda record: bool(record.cores))
        return replace(build_slide_input(results, record), roi=None, roi_source=None)
    slide_record = slide.slide_record
    return SlideInput(
        slide.find_source_url(), name=name, mpp=slide_record.mpp, scene=slide_record.scene
    )
