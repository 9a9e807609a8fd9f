"""Simulated stains, inks and scanners, applied to the pixels of real tissue.

All arrays of pixels are (n, 3) optical densities.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from wsi.imaging import stains
from wsi.phantoms.stain_mixtures import RED_RANGE
from wsi.phantoms.vessel_shapes import sample_log_uniform
from wsi.types import Array

type Palette = Sequence[Sequence[float] | Array]
"""Colors whose mixtures are the range of one dye."""

_VIOLET_HEMATOXYLIN = stains.HEMATOXYLIN, (0.6, 0.74, 0.29), (0.62, 0.7, 0.35)
_BLUE_HEMATOXYLIN = (0.66, 0.61, 0.44), (0.8, 0.55, 0.22), (0.72, 0.64, 0.25), (0.68, 0.6, 0.4)
_HE_HEMATOXYLIN = *_VIOLET_HEMATOXYLIN, (0.52, 0.77, 0.38), (0.69, 0.68, 0.26)
_EOSIN = stains.EOSIN, (0.07, 0.97, 0.2), (0.3, 0.85, 0.42), (0.17, 0.88, 0.42), (0.03, 0.9, 0.42)
_DAB = stains.DAB, (0.42, 0.61, 0.67), (0.3, 0.67, 0.68), (0.33, 0.53, 0.78)
_BLOOD = (0.1, 0.76, 0.64), (0.2, 0.82, 0.53)
_BLACK = (0.58, 0.58, 0.58), (0.55, 0.62, 0.55), (0.5, 0.58, 0.65)
_MELANIN = (0.35, 0.58, 0.73), (0.48, 0.58, 0.65)
_COLLAGEN_BLUE = (0.83, 0.52, 0.2), (0.88, 0.42, 0.2), (0.78, 0.6, 0.2)
_MUSCLE_RED = (0.16, 0.82, 0.55), (0.3, 0.8, 0.52)
_AZURE = (0.83, 0.51, 0.2), (0.8, 0.58, 0.16)
_MAGENTA = (0.18, 0.97, 0.16), (0.27, 0.92, 0.26)
_GREEN = (0.82, 0.22, 0.54), (0.85, 0.32, 0.4), (0.65, 0.3, 0.7)
_YELLOW = (0.05, 0.2, 0.97), (0.1, 0.4, 0.9)
_INK_CYAN = (0.96, 0.25, 0.05), (0.9, 0.38, 0.2)
_INK_BLUE = (0.9, 0.41, 0.15), (0.75, 0.64, 0.15), (0.75, 0.55, 0.35)
_INKS = _BLACK, _BLACK, _INK_BLUE, _INK_CYAN, _INK_CYAN, _GREEN, _YELLOW, _BLOOD
_MAX_INK_FRACTION = 0.45
_TINT_PROBABILITY = 0.3


class _Section(NamedTuple):
    """The amounts of nuclear and of other tissue in each pixel, with dense values near 1."""

    nuclei: Array
    stroma: Array
    rng: np.random.Generator

    @classmethod
    def from_he(cls, densities: Array, rng: np.random.Generator) -> _Section:
        darkness = densities.clip(0).sum(1)
        # Hematoxylin absorbs red, and eosin hardly does.
        redness = densities[:, 0] / (darkness + 0.1)
        low, high = np.percentile(redness, (10, 97))
        nuclei = darkness * ((redness - low) / (high - low + 1e-3)).clip(0, 1) ** rng.uniform(1, 2)
        amounts = nuclei, darkness - nuclei
        nuclei, stroma = (amount / (np.percentile(amount, 95) + 1e-3) for amount in amounts)
        return cls(nuclei, stroma, rng)

    def dye(self, amounts: Array, palette: Palette, low: float, high: float) -> Array:
        """Return `amounts` of a color of `palette`, with a strength from `low` to `high`."""
        strength = sample_log_uniform(self.rng, low, high)
        return amounts[:, None] * strength * _sample_color(self.rng, palette)

    def select_fraction(self, low: float, high: float) -> Array:
        return self.rng.random(len(self.nuclei)) < sample_log_uniform(self.rng, low, high)

    def counterstain(self, palette: Palette) -> Array:
        return self.dye(self.nuclei + self.rng.uniform(0.1, 0.5) * self.stroma, palette, 0.1, 1)

    def mark(self, palette: Palette, low: float, high: float) -> Array:
        """Return a chromogen on a fraction of the nuclei, the cytoplasm or arbitrary pixels."""
        patterns = self.nuclei**2, self.stroma, self.rng.random(len(self.nuclei))
        amounts = patterns[self.rng.integers(len(patterns))].clip(0, 1.3)
        return self.dye(amounts * self.select_fraction(low, high), palette, 0.5, 1.8)


def _sample_color(rng: np.random.Generator, palette: Palette) -> Array:
    return rng.dirichlet(np.full(len(palette), 0.5)) @ np.array(palette) + rng.normal(0, 0.01, 3)


def _stain_he(section: _Section) -> Array:
    nuclei, stroma, rng = section
    hematoxylin = section.dye(nuclei + rng.uniform(0, 0.3) * stroma, _HE_HEMATOXYLIN, 0.4, 1.4)
    return hematoxylin + section.dye(stroma + rng.uniform(0, 0.4) * nuclei, _EOSIN, 0.14, 1)


def _stain_dab(section: _Section) -> Array:
    if section.rng.random() < 0.15:
        return section.counterstain(_BLUE_HEMATOXYLIN)
    counterstain = section.counterstain(
        _BLUE_HEMATOXYLIN if section.rng.random() < 0.6 else _VIOLET_HEMATOXYLIN
    )
    dab = section.mark(_DAB, 0.008, 2)
    # Some scanners render the densest DAB dark red.
    dab[:, 0] *= np.exp(-0.4 * section.rng.random() ** 2 * dab[:, 2])
    dab[:, 1] += 0.25 * section.rng.random() ** 2 * dab[:, 2] ** 2
    # Dense DAB displaces the counterstain.
    counterstain *= np.exp(-section.rng.uniform(0, 2) * dab[:, 2:])
    return counterstain + dab + section.dye(section.stroma, _DAB, 0.005, 0.25)


def _stain_red_chromogen(section: _Section) -> Array:
    base = section.counterstain((*_BLUE_HEMATOXYLIN, *_VIOLET_HEMATOXYLIN))
    dab = section.mark(_DAB, 0.005, 0.3) * (section.rng.random() < 0.7)
    return base + dab + section.mark(RED_RANGE, 0.02, 0.3)


def _stain_trichrome(section: _Section) -> Array:
    is_collagen = section.rng.random(len(section.nuclei)) < section.rng.uniform(0.04, 0.95)
    collagen = section.dye(section.stroma * is_collagen, _COLLAGEN_BLUE, 0.35, 1.2)
    muscle = section.dye(section.stroma * ~is_collagen, _MUSCLE_RED, 0.35, 1.2)
    return section.dye(section.nuclei, _BLACK, 0.4, 1.2) + collagen + muscle


def _stain_giemsa(section: _Section) -> Array:
    nuclei, stroma, rng = section
    azure = section.dye(nuclei + rng.uniform(0.03, 0.25) * stroma, _AZURE, 0.6, 1.6)
    eosin_amounts = stroma + rng.uniform(0, 0.3) * nuclei
    return azure + section.dye(eosin_amounts, ((0.1, 0.95, 0.28), _EOSIN[3]), 0.12, 0.6)


def _stain_pas(section: _Section) -> Array:
    membranes = section.select_fraction(0.05, 0.3) * section.rng.uniform(
        0.7, 1, len(section.nuclei)
    )
    magenta = section.dye(
        membranes + section.rng.uniform(0.05, 0.25) * section.stroma, _MAGENTA, 0.55, 1.2
    )
    return magenta + section.dye(section.nuclei, _VIOLET_HEMATOXYLIN, 0.25, 0.6)


def _stain_green(section: _Section) -> Array:
    nuclei = section.dye(section.nuclei, (*_BLACK, *_VIOLET_HEMATOXYLIN), 0.3, 1.1)
    palette = _GREEN if section.rng.random() < 0.7 else _YELLOW
    return nuclei + section.dye(section.stroma + 0.1, palette, 0.3, 1.1)


def _stain_silver(section: _Section) -> Array:
    amounts = section.nuclei + section.rng.uniform(0.2, 0.7) * section.stroma
    return section.dye(amounts, _BLACK[:2], 0.4, 1.6)


_RECIPES: dict[str, Callable[[_Section], Array]] = {
    "he": _stain_he,
    "dab": _stain_dab,
    "hematoxylin": lambda section: section.counterstain(_VIOLET_HEMATOXYLIN),
    "red_chromogen": _stain_red_chromogen,
    "trichrome": _stain_trichrome,
    "giemsa": _stain_giemsa,
    "pas": _stain_pas,
    "green": _stain_green,
    "silver": _stain_silver,
}


def restain_pixels(he_densities: Array, stain: str, rng: np.random.Generator) -> Array:
    """Return the tissue of `he_densities` in a random variant of `stain`."""
    return _RECIPES[stain](_Section.from_he(he_densities, rng))


def add_ink(densities: Array, rng: np.random.Generator) -> Array:
    """Return `densities` with a random ink on some pixels, as a dye or as an opaque layer."""
    fraction = _MAX_INK_FRACTION * rng.random() ** 1.5
    coverage = (
        (fraction - rng.random((len(densities), 1))) / (rng.uniform(0.1, 1) * fraction)
    ).clip(0, 1)
    ink = sample_log_uniform(rng, 0.45, 2.4) * _sample_color(rng, _INKS[rng.integers(len(_INKS))])
    if rng.random() < 0.4:
        return densities + coverage * ink
    return -np.log10((1 - coverage) * 10**-densities + coverage * 10**-ink)


def add_he_pigment(densities: Array, rng: np.random.Generator) -> Array:
    """Return the H&E `densities` with melanin, which has the color of DAB, or with blood."""
    is_covered = rng.random(len(densities)) < sample_log_uniform(rng, 0.01, 0.6)
    amounts = is_covered * rng.exponential(sample_log_uniform(rng, 0.15, 0.7), len(densities))
    palette = _MELANIN if rng.random() < 0.6 else _BLOOD
    return densities + amounts[:, None] * _sample_color(rng, palette)


def simulate_scanner(densities: Array, rng: np.random.Generator) -> Array:
    """Return `densities` with random strength, color response, stray light, noise and glass."""
    saturation = np.exp(rng.normal(0, 0.16))
    response = saturation * np.eye(3) + (1 - saturation) / 3 + rng.normal(0, 0.02, (3, 3))
    densities = densities @ response * np.exp(rng.normal(0, 0.25))
    if rng.random() < _TINT_PROBABILITY:
        # In an image without bare glass, the tint of the illumination is read as stain.
        densities = densities * (rng.random((len(densities), 1)) > 0.5 * rng.random() ** 2)
        densities += rng.uniform(0, 0.07) * rng.uniform((0.2, 0, 0.2), (1.3, 0.9, 1.5))
    flare = 0.06 * rng.random() ** 2
    noise = rng.normal(0, sample_log_uniform(rng, 0.002, 0.022), densities.shape)
    transmittance = (flare + (1 - flare) * 10**-densities + noise).clip(0.004)
    return -np.log10(transmittance) + rng.normal(0, 0.005, 3)
