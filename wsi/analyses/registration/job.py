"""The registration job, which aligns a slide in its reduce step and has no tiles."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from wsi import storage
from wsi.analyses.registration.pair import register_slides
from wsi.engine.parts import Part
from wsi.io import references
from wsi.io.cohort import SlideInput
from wsi.pipeline.job import Job
from wsi.pipeline.work import Plan, Work
from wsi.registration.section import compute_scale
from wsi.results.registration import TRANSFORM_FILE_NAME
from wsi.slides.slide import Slide
from wsi.study.records import Outcome, Record
from wsi.types import Array, Json

if TYPE_CHECKING:
    from wsi.report.slide import Page


class RegistrationJob(Job):
    def prepare_entries(self, entries: list[SlideInput]) -> list[SlideInput]:
        references.check_reference_column(entries)
        return references.attach_references(entries)

    def validate_inputs(self, entry: SlideInput, slide: Slide) -> None:
        if entry.reference:
            entry.reference.open_slide()

    def plan(self, entry: SlideInput, slide: Slide) -> Plan:
        """Return a plan whose context is the fixed slide, or None if `slide` is a reference."""
        return Plan(None, None, entry.reference and entry.reference.open_slide())

    def reduce(self, work: Work, parts: Iterable[Part]) -> Outcome:
        slide = work.slide
        measures: Json = {"mpp": slide.mpp, "mpp_source": slide.mpp_source} if slide.mpp else {}
        if work.entry.reference is None:
            return Outcome(measures=measures, warnings=list(slide.warnings))
        registration = register_slides(work.plan.context, slide)
        measures |= {
            "reference_slide": work.entry.reference.stem,
            "needs_review": registration.needs_review,
        }
        if transform := registration.transform:
            storage.write_file(work.file(TRANSFORM_FILE_NAME), transform.to_json())
            measures |= {
                "registration_score": registration.score,
                "tissue_overlap": registration.tissue_overlap,
                **_describe_pose(transform.affine),
            }
        return Outcome(measures=measures, warnings=[*slide.warnings, *registration.warnings])

    def page(self, work: Work, record: Record) -> Page:
        from wsi.analyses.registration.page import build_page

        return build_page(work, record)


def _describe_pose(matrix: Array) -> Json:
    """Return the columns of the similarity transform that is nearest to the affine `matrix`."""
    is_flipped = bool(np.linalg.det(matrix) < 0)
    (a, b), (c, d) = matrix[:2, :2] * (-1 if is_flipped else 1, 1)
    return {
        "rotation_degrees": float(np.degrees(np.arctan2(c - b, a + d))),
        "flipped": is_flipped,
        "registration_scale": compute_scale(matrix),
    }
