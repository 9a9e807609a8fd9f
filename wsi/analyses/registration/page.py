"""The report page of a registered slide."""

from dataclasses import replace

import cv2
import numpy as np

from wsi.analyses.registration.pair import find_tissue_view, get_view_matrix
from wsi.pipeline.work import Work
from wsi.registration import section
from wsi.registration.alignment import MIN_SCORE
from wsi.registration.descriptors import get_pixel_positions
from wsi.registration.transform import Transform, apply_affine
from wsi.report import figures, slide_figures
from wsi.report.figures import Figure
from wsi.report.slide import Page
from wsi.results.registration import TRANSFORM_FILE_NAME, read_transform
from wsi.slides.slide import Slide
from wsi.study.records import Record
from wsi.types import Array

_FIGURE_PIXEL_COUNT = 800_000
_CHECKERBOARD_SQUARES = 8
_OVERLAY_GAIN = 1.3
_OVERLAY_LEGEND = [("reference", "#00d000"), ("this slide", "#e000e0"), ("both", "#404040")]


def build_page(work: Work, record: Record) -> Page:
    """Return the slide, followed by its overlays on the reference if it has a transform."""
    overviews = [slide_figures.build_overview_figure(work)]
    if "registration_score" in record.measures:
        transform = read_transform(work.file(TRANSFORM_FILE_NAME))
        overviews += _build_overlay_figures(work.plan.context, work.slide, transform)
    methods = (
        f"Serial sections were aligned with wsi {record.package_version}: an exhaustive search "
        "over rotation, flip, scale and translation, a rigid fit of each fragment, elastic block "
        "matching and symmetric optical flow, on stain-normalized overviews. An alignment was "
        "accepted if the tissue's internal structure, at a finer resolution than was fitted, "
        f"correlated at least {MIN_SCORE:g} standard deviations above chance."
    )
    return Page(overviews, methods)


def _build_overlay_figures(fixed: Slide, moving: Slide, transform: Transform) -> list[Figure]:
    """Return figures in the coordinates of `fixed`."""
    plane, box = find_tissue_view(fixed, _FIGURE_PIXEL_COUNT)
    reference = figures.read_figure("Reference", fixed, plane, box)
    points = apply_affine(get_view_matrix(plane, box), get_pixel_positions(box.shape, 1) + 0.5)
    aligned = _sample_slide(moving, transform.inverse.transform_points(points))
    green, magenta = map(_compute_brightness, (reference.rgb, aligned))
    rows, columns = np.indices(box.shape) * _CHECKERBOARD_SQUARES // max(box.shape)
    checkerboard = np.where((rows + columns)[..., None] % 2, aligned, reference.rgb)
    return [
        replace(
            figures.replace_image(reference, "Overlay", cv2.merge([green, magenta, green])),
            legend=_OVERLAY_LEGEND,
        ),
        reference,
        figures.replace_image(reference, "Aligned to the reference", aligned),
        figures.replace_image(reference, "Checkerboard", checkerboard),
    ]


def _sample_slide(slide: Slide, points: Array) -> Array:
    """Return the colors of `slide` at the (y, x, 2) full-resolution `points`."""
    plane, box = find_tissue_view(slide, 2 * _FIGURE_PIXEL_COUNT)
    indices = apply_affine(np.linalg.inv(get_view_matrix(plane, box)), points) - 0.5
    return cv2.remap(
        plane.read(box), indices.astype(np.float32), None, cv2.INTER_LINEAR, borderValue=(255,) * 3
    )


def _compute_brightness(rgb: Array) -> Array:
    """Return `rgb` in uint8 gray, with the same contrast for any stain."""
    density = section.Section.from_rgb(rgb).pyramid[0][..., section.DENSITY]
    return (255 * (1 - _OVERLAY_GAIN * density).clip(0)).astype(np.uint8)
