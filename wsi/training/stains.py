"""`wsi train stains`: the classifier that identifies a slide's stain."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from pydantic import Field

from wsi.errors import UsageError
from wsi.imaging import stain_recognition
from wsi.imaging.stain_recognition import CLASSES, MIN_PIXEL_COUNT
from wsi.io import cohort
from wsi.models import Card, Model
from wsi.phantoms import restaining
from wsi.pipeline.options import Paths
from wsi.slides import sampling
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.labels import ModelCardParameters, TrainOptions
from wsi.types import Array

_FIELD_SIDE_PX, _MAX_FIELD_COUNT, _PIXELS_PER_EXAMPLE = 256, 24, 1500
_HIDDEN_UNIT_COUNT, _EPOCH_COUNT, _WEIGHT_DECAY = 64, 30, 0.03
# These weights are proportional to the prior probabilities of the classes.
_CLASS_WEIGHTS = dict.fromkeys(CLASSES, 1) | {"he": 10, "dab": 9, "giemsa": 1.5}
_REAL_PROBABILITIES = {"he": 0.65, "dab": 0.2, "red_chromogen": 0.15}
_INK_PROBABILITY, _PIGMENT_PROBABILITY = 0.4, 0.3


class Options(TrainOptions):
    dab: Paths = Field((), description="Slides stained with hematoxylin and DAB.")
    red_chromogen: Paths = Field((), description="Immunostains that have a red chromogen.")


class Settings(ModelCardParameters):
    examples: int = Field(16_000, ge=500, description="Number of augmented training fields.")


def fit(sources: Sequence[str], _: str, options: Options, settings: Settings) -> Model:
    """Train on the H&E slides `sources`, and on copies of them in simulated stains."""
    inputs = {"he": sources, "dab": options.dab, "red_chromogen": options.red_chromogen}
    slides = {name: list(_read_slides(urls, options.mpp)) for name, urls in inputs.items() if urls}
    if not slides.get("he"):
        raise UsageError("labels must include an H&E slide with stained tissue")
    rng = np.random.default_rng(settings.seed)
    priors = np.array([_CLASS_WEIGHTS[name] for name in CLASSES])
    labels = rng.choice(len(CLASSES), settings.examples, p=priors / priors.sum())
    features = np.array([_generate_features(slides, CLASSES[label], rng) for label in labels])
    counts = ", ".join(f"{len(fields)} {name}" for name, fields in slides.items())
    card = Card(
        stage="stains",
        method="perceptron on the distribution of the tissue's colours",
        mpp=ANALYSIS_MPP,
        **settings.build_card_fields(
            f"Real images ({counts}), and synthetic stains, inks and pigments on their tissue.",
            None,
        ),
        limits=f"Special stains, inks and pigments were only simulated. {settings.limits}",
        settings=settings.model_dump(include={"examples", "seed"}),
    )
    return Model(card, _fit_perceptron(features, labels, settings.seed))


def _read_slides(urls: Sequence[str], mpp: float | None) -> Iterator[list[Array]]:
    """Yield the stained densities of sampled fields, for each slide that has any."""
    for entry in cohort.find_slides(urls):
        slide = replace(entry, default_mpp=mpp).open_slide()
        plane, tissue = slide.plane(ANALYSIS_MPP), slide.tissue
        field_mm2 = (_FIELD_SIDE_PX * ANALYSIS_MPP / 1000) ** 2
        count = int(np.clip(tissue.area_mm2 / field_mm2 / 2, 2, _MAX_FIELD_COUNT))
        boxes = sampling.sample_boxes(tissue.mask, plane, ANALYSIS_MPP, count, _FIELD_SIDE_PX)
        fields = [stain_recognition.sample_densities(plane.read(b), tissue.glass) for b in boxes]
        if fields := [field for field in fields if len(field) >= MIN_PIXEL_COUNT]:
            yield fields


def _generate_features(
    slides: Mapping[str, Sequence[list[Array]]], stain: str, rng: np.random.Generator
) -> Array:
    """Return the features of an augmented example of `stain`."""
    is_real = bool(slides.get(stain)) and rng.random() < _REAL_PROBABILITIES[stain]
    candidates = slides[stain if is_real else "he"]
    fields = candidates[int(rng.integers(len(candidates)))]
    # A single field of a double stain may lack its red chromogen.
    is_single_field = rng.random() < 0.5 and not (is_real and stain == "red_chromogen")
    pixels = fields[rng.integers(len(fields))] if is_single_field else np.vstack(fields)
    pixels = pixels[rng.integers(len(pixels), size=_PIXELS_PER_EXAMPLE)]
    if not is_real:
        pixels = restaining.restain_pixels(pixels, stain, rng)
    if stain == "he" and rng.random() < _PIGMENT_PROBABILITY:
        pixels = restaining.add_he_pigment(pixels, rng)
    if stain in ("he", "dab") and rng.random() < _INK_PROBABILITY:
        pixels = restaining.add_ink(pixels, rng)
    pixels = stain_recognition.select_stained(restaining.simulate_scanner(pixels, rng))
    if len(pixels) < MIN_PIXEL_COUNT:
        return _generate_features(slides, stain, rng)
    return stain_recognition.compute_color_features(pixels)


def _fit_perceptron(features: Array, labels: Array, seed: int) -> dict[str, Array]:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    network = MLPClassifier(
        _HIDDEN_UNIT_COUNT,
        alpha=_WEIGHT_DECAY,
        learning_rate_init=2e-3,
        max_iter=_EPOCH_COUNT,
        random_state=seed,
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        network.fit(features, labels)
    names = "hidden_weights", "output_weights", "hidden_bias", "output_bias"
    return dict(zip(names, [*network.coefs_, *network.intercepts_], strict=True))
