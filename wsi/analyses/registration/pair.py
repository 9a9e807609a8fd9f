"""The registration of one pair of slides."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from wsi.errors import SlideError
from wsi.imaging.boxes import Box
from wsi.registration import section
from wsi.registration.alignment import align_sections
from wsi.registration.section import Section
from wsi.registration.transform import Transform
from wsi.slides.plane import Plane
from wsi.slides.slide import Slide
from wsi.types import Array

_OVERVIEW_SIDE_PX = 1024
# The limits of the image of the tissue's bounding box, whose margin is a fraction of its side.
_MAX_SECTION_PX, _MAX_SECTION_SIDE_PX = 2_500_000, 4096
_MARGIN_FRACTION = 0.08
# Sections shrink or stretch by less than this factor.
_MAX_SCALE_RATIO = 1.3


@dataclass(frozen=True)
class Registration:
    """The alignment of two slides, as returned by ``register(fixed, moving)``.

    Attributes
    ----------
    transform : Transform or None
        The best estimate of the map from the moving slide to the fixed one, even if it needs
        review. ``transform.inverse`` maps the other way. None if a slide has no tissue.
    needs_review : str or None
        The reason why the alignment cannot be trusted.
    score : float
        The correlation of internal structure, in standard deviations above chance.
    tissue_overlap : float
        The fraction of the tissue that maps to tissue, for the section in which it is higher.
    warnings : tuple of str
        Problems that do not invalidate the alignment, such as a wrong pixel size.
    """

    transform: Transform | None = field(repr=False)
    needs_review: str | None
    score: float
    tissue_overlap: float
    warnings: tuple[str, ...] = ()

    def transform_points(self, xy: ArrayLike) -> Array:
        """Map points from the moving slide to the fixed slide.

        Parameters
        ----------
        xy : array_like
            (n, 2) x, y in full-resolution pixels.

        Returns
        -------
        numpy.ndarray
            (n, 2) x, y in full-resolution pixels.

        Raises
        ------
        SlideError
            If the alignment needs review. `transform` maps points without this check.

        Examples
        --------
        >>> slide = wsi.open_slide("slides/a.tif")
        >>> wsi.register(slide, slide).transform_points([[400, 300]]).round().tolist()
        [[400.0, 300.0]]
        """
        return self._require_transform().transform_points(xy)

    def transform_geometries(self, geometries: Any) -> Any:
        """Map shapes from the moving slide to the fixed slide, unless the alignment needs review.

        Parameters
        ----------
        geometries : shapely.Geometry or array_like of them
            In full-resolution pixels.

        Returns
        -------
        shapely.Geometry or numpy.ndarray
            See `Transform.transform_geometries`.

        Examples
        --------
        >>> import shapely
        >>> slide = wsi.open_slide("slides/a.tif")
        >>> region = wsi.register(slide, slide).transform_geometries(shapely.box(0, 0, 400, 300))
        """
        return self._require_transform().transform_geometries(geometries)

    def _require_transform(self) -> Transform:
        if self.transform is None or self.needs_review:
            remedy = "; its attribute transform has the best estimate" if self.transform else ""
            raise SlideError(f"the registration needs review: {self.needs_review}{remedy}")
        return self.transform


def register_slides(fixed: Slide, moving: Slide) -> Registration:
    """Return the alignment of `moving` to `fixed`."""
    alignment = align_sections(read_section(fixed), read_section(moving))
    warnings = []
    if alignment.transform and not alignment.review_reason and fixed.mpp and moving.mpp:
        ratio = section.compute_scale(alignment.transform.affine) * fixed.mpp / moving.mpp
        if not 1 / _MAX_SCALE_RATIO < ratio < _MAX_SCALE_RATIO:
            warnings.append(
                f"the tissue is {1 / ratio:.2f} times as long as on the reference; check the pixel "
                f"sizes, {moving.mpp:.4g} µm and {fixed.mpp:.4g} µm for the reference"
            )
    return Registration(
        alignment.transform,
        alignment.review_reason,
        alignment.score,
        alignment.tissue_overlap,
        tuple(warnings),
    )


def read_section(slide: Slide) -> Section:
    """Read the tissue of `slide` from a low level of its pyramid."""
    plane, box = find_tissue_view(slide, _MAX_SECTION_PX)
    return Section.from_rgb(plane.read(box), get_view_matrix(plane, box), slide.mpp)


def find_tissue_view(slide: Slide, max_pixel_count: int) -> tuple[Plane, Box]:
    """Return a plane, and a box of at most `max_pixel_count` pixels around the tissue in it."""
    overview = slide.overview(_OVERVIEW_SIDE_PX)
    densities = section.compute_densities(overview.read())
    box = Box.from_mask(section.find_tissue_mask(densities[..., section.DENSITY]))
    if box.is_empty:
        return overview, overview.box
    box = box.expand(int(_MARGIN_FRACTION * max(box.shape))) & overview.box
    zoom = min(np.sqrt(max_pixel_count / np.prod(box.shape)), _MAX_SECTION_SIDE_PX / max(box.shape))
    plane = slide.overview(int(max(overview.shape) * zoom))
    zoom = overview.scale[0] / plane.scale[0]
    return plane, Box(*(round(side * zoom) for side in box)) & plane.box


def get_view_matrix(plane: Plane, box: Box) -> Array:
    """Return the 3 x 3 matrix from x, y in `box` of `plane` to full-resolution pixels."""
    y, x = plane.scale
    return np.array([[x, 0, box.left * x], [0, y, box.top * y], [0, 0, 1]])
