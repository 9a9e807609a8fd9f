"""Dry runs: validate slide headers and input tables without writing any file."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from wsi import storage
from wsi.errors import WsiError
from wsi.io.cohort import SlideInput
from wsi.pipeline.job import Job
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import Slide
from wsi.types import Json

_COLUMNS = ["source", "mpp", "mpp_source", "patient", "roi", "tma_map", "problems"]


def build_dry_run_table(
    job: Job, entries: Sequence[SlideInput], conflict: str | None
) -> pd.DataFrame:
    """Return one row per entry with its inputs and problems, including the recipe `conflict`."""

    def build_row(entry: SlideInput) -> Json:
        row: Json = dict(entry.auxiliary_files)
        row |= {"roi": entry.roi_source} if entry.roi_source else {}
        row |= {"source": entry.url, "patient": entry.patient or None}
        problems = [conflict] if conflict else []
        try:
            slide = entry.open_slide()
            row |= {"mpp": slide.mpp, "mpp_source": slide.mpp_source}
            review_reasons = (source.review_reason for source in entry.sources.values())
            for warning in (*slide.warnings, *filter(None, review_reasons)):
                logging.getLogger("wsi").warning("%s: %s", slide.name, warning)
            problems += _find_problems(job, entry, slide)
        except WsiError as error:
            problems.append(str(error))
        return dict.fromkeys(_COLUMNS) | row | {"problems": "; ".join(problems) or None}

    return pd.DataFrame(storage.map_concurrently(build_row, entries), columns=_COLUMNS)


def _find_problems(job: Job, entry: SlideInput, slide: Slide) -> list[str]:
    """Return the distinct error messages of `job.validate_inputs` for `entry`.

    The check stops at its first error, so it is repeated with a fallback pixel size, and then
    without the TMA files.
    """
    calibrated_slide = slide if slide.mpp else replace(slide, pixel_size=(ANALYSIS_MPP,) * 2)
    problems = []
    for entry_variant, slide_variant in (
        (entry, slide),
        (entry, calibrated_slide),
        (entry.remove_tma_settings(), calibrated_slide),
    ):
        try:
            job.validate_inputs(entry_variant, slide_variant)
        except WsiError as error:
            problems.append(str(error))
    return list(dict.fromkeys(problems))
