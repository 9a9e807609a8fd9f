"""Deterministic samples of a slide's tissue, for statistics that must not depend on tiling."""

from typing import TYPE_CHECKING

import numpy as np

from wsi import storage
from wsi.imaging import normalization
from wsi.imaging.boxes import Box
from wsi.slides.plane import ANALYSIS_MPP, Plane
from wsi.slides.tissue.mask import Mask
from wsi.types import Array

if TYPE_CHECKING:
    from wsi.slides.slide import Slide
    from wsi.slides.tissue.detection import Tissue

PATCH_SIDE_PX, _PATCH_COUNT = 160, 64
_STAIN_PATCH_COUNT, _STAIN_PATCH_SIDE_PX = 100, 32
_MIN_FULL_TISSUE_FRACTION = 0.9


def sample_boxes(mask: Mask, plane: Plane, mpp: float, count: int, side: int) -> list[Box]:
    """Return `count` boxes of `side` pixels in `plane`, at `mpp`, stratified over `mask`."""
    cells = np.flatnonzero(mask.cells) if mask.cells.any() else np.zeros(1, np.intp)
    quantiles = (np.arange(count) + np.random.default_rng(0).random(count)) / count
    sampled_cells = cells[(quantiles * len(cells)).astype(np.intp)]
    centers = (
        (np.transpose(np.divmod(sampled_cells, mask.cells.shape[1])) + 0.5) * mask.cell_um / mpp
    )
    max_corner = np.array(plane.shape) - side
    corners = np.maximum(np.minimum(centers - side / 2, max_corner), 0).astype(int)
    return [
        Box.from_shape((side, side)).translate(*corner) & plane.box for corner in corners.tolist()
    ]


def read_boxes(slide: Slide, plane: Plane, boxes: list[Box]) -> list[Array]:
    """Return the pixels of each of `boxes` in `plane`. A remote `slide` is read concurrently."""
    if storage.is_local(slide.url):
        return [plane.read(box) for box in boxes]
    return storage.map_concurrently(plane.read, boxes)


def sample_tissue_image(slide: Slide, mask: Mask, mpp: float) -> Array:
    """Return an RGB sample of `mask` at `mpp`, continuous within squares of `PATCH_SIDE_PX`."""
    plane = slide.plane(mpp)
    if plane.shape[0] * plane.shape[1] <= 2 * _PATCH_COUNT * PATCH_SIDE_PX**2:
        box = Box.from_mask(mask.sample_box(plane.box, mpp))
        return plane.read(plane.box if box.is_empty else box)
    boxes = sample_boxes(mask, plane, mpp, _PATCH_COUNT, min(PATCH_SIDE_PX, *plane.shape))
    return np.vstack(read_boxes(slide, plane, boxes))


def sample_tissue_pixels(slide: Slide, mask: Mask) -> Array:
    """Return uint8 (n, 3) pixels of `slide` on `mask`, at 0.5 µm or the coarser scanned size."""
    mpp = max(ANALYSIS_MPP, *slide.require_pixel_size())
    plane = slide.plane(mpp)
    boxes = sample_boxes(mask, plane, mpp, _STAIN_PATCH_COUNT, _STAIN_PATCH_SIDE_PX)
    patches = zip(boxes, read_boxes(slide, plane, boxes), strict=True)
    return np.concatenate([rgb[mask.sample_box(box, mpp)] for box, rgb in patches])


def fit_slide_normalizer(
    slide: Slide, method: str | None, tissue: Tissue | None = None
) -> normalization.Normalizer | None:
    """Fit the stain normalization `method` to `tissue`, by default that of `slide`.

    Return None if `method` is None or there is no tissue. Raise `SlideError` if the tissue is
    not stained with both hematoxylin and eosin.
    """
    if method is None:
        return None
    normalization.check_method(method)
    tissue = tissue or slide.tissue
    if not tissue.mask.cells.any():
        return None
    pixels = sample_tissue_pixels(slide, tissue.mask)
    # An image that is full of tissue has no bare glass, so `tissue.glass` is only a default.
    is_full = float(tissue.mask.cells.mean()) > _MIN_FULL_TISSUE_FRACTION
    try:
        return normalization.fit_normalizer(method, pixels, tissue.glass, is_glass_assumed=is_full)
    except normalization.StainError as error:
        raise slide.make_error(f"{error}; omit normalize for this slide") from None
