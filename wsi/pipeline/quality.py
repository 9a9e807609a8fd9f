"""The focus and the stain strength of a slide, from a fixed sample of its tissue."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from wsi import limits
from wsi.errors import SlideError
from wsi.imaging import focus, stains
from wsi.nuclei.staining import StainSample
from wsi.parameters import Parameters
from wsi.slides import sampling
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import Slide
from wsi.slides.tissue.detection import Tissue
from wsi.slides.tissue.parameters import TissueParameters
from wsi.types import Array, Json

_OUT_OF_FOCUS_BLUR_UM = 1.0
_PIXEL_STRIDE = 4
# Nuclei and other stained structures are the densest pixels, whatever their share of the tissue.
_DENSE_PERCENTILE = 98
_DECIMALS = 4


def is_too_coarse(slide: Slide) -> bool:
    """Return whether the pixel size of `slide` exceeds the limit of the analyses by over 2%."""
    return max(slide.require_pixel_size()) > limits.COARSEST_ANALYSIS_MPP * 1.02


@dataclass(frozen=True)
class TissueSample:
    """A sample of `tissue`, which an analysis and the quality columns read and measure once."""

    slide: Slide
    tissue: Tissue

    def __getstate__(self) -> Json:
        # Every worker receives the plan, but only the quality columns need the sample after it.
        state = {"slide": self.slide, "tissue": self.tissue}
        return state | {"quality": self.quality} if vars(self).keys() - state.keys() else state

    @cached_property
    def pixels(self) -> StainSample:
        """The sample at `ANALYSIS_MPP`, or at the pixel size of a scan too coarse for analysis."""
        mpp = max(self.slide.require_pixel_size()) if is_too_coarse(self.slide) else ANALYSIS_MPP
        rgb = sampling.sample_tissue_image(self.slide, self.tissue.mask, mpp)
        return StainSample(rgb, self.tissue.glass)

    @cached_property
    def blurs_um(self) -> Array:
        """The blur of each patch that has edges."""
        return focus.estimate_patch_blurs_um(self.pixels.rgb, sampling.PATCH_SIDE_PX)

    @cached_property
    def quality(self) -> Json:
        """The quality columns, or {} without brightfield tissue."""
        if self.tissue.rejection_reason or not self.tissue.mask.cells.any():
            return {}
        values = {} if is_too_coarse(self.slide) else _measure_focus(self.blurs_um)
        values |= _measure_stains(self.pixels)
        return {name: round(float(value), _DECIMALS) for name, value in values.items()}


def measure_quality(slide: Slide, sample: TissueSample | None, parameters: Parameters) -> Json:
    """Return the quality columns of `slide`, or {} without a pixel size or brightfield tissue.

    They depend on the slide alone, so `sample` is reused only if `parameters` have the default
    tissue settings.
    """
    if slide.pixel_size is None:
        return {}
    changed_names = parameters.model_dump(exclude_defaults=True).keys()
    if changed_names & TissueParameters.model_fields.keys():
        sample = None
    try:
        return (sample or TissueSample(slide, slide.tissue)).quality
    except SlideError as error:
        # A corrupt tile outside the analyzed regions must not fail the analysis.
        if error.code:
            raise
        return {}


def _measure_focus(estimates: Array) -> Json:
    if not len(estimates):
        return {}
    return {
        "focus_score": np.mean([focus.compute_focus_score(blur_um) for blur_um in estimates]),
        "blur_um": np.median(estimates),
        "out_of_focus_share": np.mean(estimates > _OUT_OF_FOCUS_BLUR_UM),
    }


def _measure_stains(sample: StainSample) -> Json:
    """Return the hematoxylin density of `sample`, and that of its eosin or DAB."""
    kind, pixels = sample.kind, sample.rgb[::_PIXEL_STRIDE, ::_PIXEL_STRIDE].reshape(-1, 3)
    # Fixed stain vectors make the values of different slides comparable.
    unmixing = stains.build_unmixing_matrix(
        stains.HEMATOXYLIN, stains.DAB if kind == "dab" else stains.EOSIN
    )
    hematoxylin, second = (stains.compute_density(pixels, sample.glass) @ unmixing[:, :2]).clip(0).T
    if kind == "dab":
        # Dense DAB is nearly black, so it unmixes partly as hematoxylin.
        hematoxylin = hematoxylin * (hematoxylin > second)
    values = {"hematoxylin_od": np.percentile(hematoxylin, _DENSE_PERCENTILE)}
    if kind != "other":
        name = "dab_od" if kind == "dab" else "eosin_od"
        values[name] = np.percentile(second, _DENSE_PERCENTILE)
    return values
