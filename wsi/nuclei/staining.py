"""Stain identification from a tissue sample, and the color of a slide's counterstain."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from wsi.errors import SlideError
from wsi.imaging import stain_recognition, stains
from wsi.models import load_bundled_model
from wsi.types import Array

Stain = Literal["he", "dab", "other"]

_IMMUNOSTAIN_CLASSES = "dab", "hematoxylin", "red_chromogen"
_BLUE_BESIDE_RED = "it has pure blue beside red, as a trichrome or Giemsa does"
_UNSUPPORTED_CLASSES = {
    "trichrome": _BLUE_BESIDE_RED,
    "giemsa": _BLUE_BESIDE_RED,
    "pas": "it has magenta that is darker than its nuclei, as PAS does",
    "green": "much of it is green or yellow",
    "silver": "it is grey and black, as a silver stain is",
}
_REMEDY = "say which with --stain he, dab or other"
_REVIEW_REASONS = {
    "he": f"it could be H&E or an immunostain; {_REMEDY}",
    "hematoxylin": f"it could be pale H&E or a negative DAB stain; {_REMEDY}",
    "red_chromogen": f"it has a red chromogen, which the DAB scores do not allow for; {_REMEDY}",
}
_SPECIAL_STAIN_REASON = f"its colours could be those of a special stain; {_REMEDY}"
# A slide needs review unless H&E, DAB or the unsupported stains have this probability.
_MIN_PROBABILITY = 0.7
_CERTAIN_PROBABILITY = 0.9
# Hues of absorption, in degrees: 0 absorbs red alone, 120 green and 240 blue.
_BLUE_HUES, _MAX_HUE_DEVIATION = (15, 90), 25
_MIN_BLUE_PIXEL_COUNT = 50


class Staining(NamedTuple):
    kind: Stain
    hematoxylin: Array = stains.HEMATOXYLIN
    """The unit optical density vector of hematoxylin."""
    review_reason: str | None = None
    is_dab_nuclear: bool = True
    """False if DAB marks cytoplasm, membranes or vessels."""

    @property
    def unmixing(self) -> Array:
        """Return the unmixing matrix, whose columns are hematoxylin, then DAB or eosin."""
        return stains.build_unmixing_matrix(
            self.hematoxylin, stains.DAB if self.kind == "dab" else stains.EOSIN
        )


@dataclass(frozen=True)
class StainSample:
    """RGB pixels of a slide, whose stain is classified once."""

    rgb: Array
    glass: Array

    @cached_property
    def densities(self) -> Array:
        """The (n, 3) optical densities of some of the stained pixels."""
        return stain_recognition.sample_densities(self.rgb, self.glass)

    @cached_property
    def _probabilities(self) -> dict[str, float]:
        """The probability of each stain class, or {} if there are too few `densities`."""
        if len(self.densities) < stain_recognition.MIN_PIXEL_COUNT:
            return {}
        return stain_recognition.predict_stain(self.densities, load_bundled_model("stains").arrays)

    @property
    def kind(self) -> Stain:
        return _classify_stain(self._probabilities)[0]

    @property
    def is_certainly_he(self) -> bool:
        """Whether the stain is H&E, with enough certainty to reject the slide."""
        return self._probabilities.get("he", 0) > _CERTAIN_PROBABILITY

    def identify_staining(
        self, requested_stain: Stain | Literal["auto"] = "auto", reject_other: bool = True
    ) -> Staining:
        """Return the staining, classifying it if `requested_stain` is "auto".

        A stain that is classified as neither H&E nor DAB raises `SlideError` if `reject_other` is
        true, and otherwise has the kind "other".
        """
        kind, review_reason = (
            (requested_stain, None)
            if requested_stain != "auto"
            else _classify_stain(self._probabilities)
        )
        if kind == "other" and review_reason and reject_other:
            raise SlideError(
                f"its stain is neither H&E nor haematoxylin with DAB: {review_reason}. Train a "
                "model on this stain, or pass --stain other for unvalidated outlines (or he or "
                "dab, if the stain was misidentified)"
            )
        if kind == "dab":
            return Staining(kind, _estimate_counterstain(self.densities), review_reason)
        return Staining(kind, review_reason=review_reason if kind == "he" else None)


def _classify_stain(probabilities: dict[str, float]) -> tuple[Stain, str | None]:
    """Return the stain for the class `probabilities`, and any reason for review or rejection."""
    if not probabilities:
        return "he", None
    get_probability = probabilities.__getitem__
    unsupported_probability = sum(map(get_probability, _UNSUPPORTED_CLASSES))
    if unsupported_probability > _MIN_PROBABILITY:
        return "other", _UNSUPPORTED_CLASSES[max(_UNSUPPORTED_CLASSES, key=get_probability)]
    is_immunostain = sum(map(get_probability, _IMMUNOSTAIN_CLASSES)) > probabilities["he"]
    kind: Stain = "dab" if is_immunostain else "he"
    if probabilities[kind] > _MIN_PROBABILITY:
        return kind, None
    alternative = max(probabilities.keys() - {kind}, key=get_probability)
    reason_key = "he" if alternative == "dab" else alternative
    return kind, _REVIEW_REASONS.get(reason_key, _SPECIAL_STAIN_REASON)


def _estimate_counterstain(densities: Array) -> Array:
    """Return the unit optical density vector of the darkest pixels of the prevailing blue.

    With a fixed vector, slate-gray nuclei would unmix as DAB. Blue ink is darker than nuclei, but
    covers less of the tissue.
    """
    red, green, blue = densities.T
    hues = np.degrees(np.arctan2(np.sqrt(3) * (green - blue), 2 * red - green - blue))
    is_blue = (hues >= _BLUE_HUES[0]) & (hues < _BLUE_HUES[1]) & (red > 1.2 * blue)
    if is_blue.sum() < _MIN_BLUE_PIXEL_COUNT:
        return stains.HEMATOXYLIN
    prevailing_hue = np.percentile(hues[is_blue], 50, method="nearest")
    pixels = densities[is_blue & (abs(hues - prevailing_hue) < _MAX_HUE_DEVIATION)]
    color = np.median(pixels[pixels[:, 0] >= np.percentile(pixels[:, 0], 75)], 0).astype(np.float64)
    return color / np.linalg.norm(color)
