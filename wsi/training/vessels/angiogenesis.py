"""`wsi train angiogenesis`: the SVM on the twelve subimage features."""

from collections.abc import Iterator, Sequence
from functools import lru_cache

import imagecodecs
import numpy as np
import shapely
from pydantic import Field

from wsi import models
from wsi.errors import UsageError
from wsi.imaging import stains
from wsi.imaging.boxes import Box
from wsi.io.annotations import annotation_files
from wsi.models import Card, Model
from wsi.phantoms import canvas
from wsi.phantoms.vessels import generate_vessel_phantom
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import open_slide
from wsi.training.labels import (
    PHANTOMS,
    LabeledImage,
    ModelCardParameters,
    TrainOptions,
    read_labeled_images,
)
from wsi.training.vessels import classifiers
from wsi.types import Array
from wsi.vessels import colors, noise, subimages

Options = TrainOptions
type Sample = tuple[Array, int, str]

_PHANTOM_SLIDES, _MIN_PER_CLASS = 24, 5
_COLUMNS = {"label": ("label", "class", "angiogenesis"), "x": ("x",), "y": ("y",)}
_LABEL_VALUES = {
    **dict.fromkeys(["positive", "pos", "1", "true", "yes", "angiogenesis"], 1),
    **dict.fromkeys(["negative", "neg", "0", "false", "no"], 0),
}


class Settings(ModelCardParameters):
    folds: int = Field(
        10, ge=2, description="Folds of cross-validation, by slide where there are several."
    )
    repeats: int = Field(10, ge=1, description="Repetitions of the cross-validation.")


def fit(sources: Sequence[str], _: str, options: TrainOptions, settings: Settings) -> Model:
    classes = models.select_models(["colors"], options.model)["colors"].arrays["classes"]
    synthetic = list(sources) == [PHANTOMS]
    samples = list(
        _generate_phantom_samples(classes, settings.seed)
        if synthetic
        else _read_labeled_samples(sources, options.mpp, classes)
    )
    labels = np.array([label for _, label, _ in samples], np.int64)
    if np.bincount(labels, minlength=2).min() < _MIN_PER_CLASS:
        raise UsageError(
            f"at least {_MIN_PER_CLASS} positive and {_MIN_PER_CLASS} negative subimages are needed"
        )
    features = np.array([values for values, _, _ in samples])
    groups = np.array([group for _, _, group in samples])
    card = Card(
        stage="angiogenesis",
        method="RBF support vector machine on twelve features of 150 µm subimages",
        mpp=ANALYSIS_MPP,
        training_data=f"{len(labels)} subimages, {labels.sum()} positive"
        + (", of synthetic phantoms only. " if synthetic else ". ")
        + settings.credit,
        licence=settings.licence,
        limits=f"For a brown endothelial and a red pericyte stain. {settings.limits}",
        scores=classifiers.validate_svm(features, labels, groups, settings.folds, settings.repeats),
        settings={"folds": settings.folds, "repeats": settings.repeats},
    )
    return Model(card, classifiers.export_svm_arrays(classifiers.fit_svm(features, labels, groups)))


def _compute_features(rgb: Array, corners: Array, palette: colors.Palette) -> Array:
    return subimages.compute_subimage_features(
        noise.remove_noise(colors.classify_pixels(rgb, palette)), corners
    )


def _generate_phantom_samples(classes: Array, seed: int) -> Iterator[Sample]:
    rng = np.random.default_rng(seed)
    palette = colors.create_palette(classes, np.array(canvas.GLASS))
    corners = np.indices((7, 7)).reshape(2, -1).T * subimages.STRIDE
    for slide in range(_PHANTOM_SLIDES):
        phantom = generate_vessel_phantom(
            10_000 + 100 * seed + slide,
            (1200, 1200),
            per_mm2=rng.uniform(30, 200),
            coverage=rng.uniform(0.1, 0.7),
        )
        rgb = stains.scale_stain_density(phantom.rgb, rng.uniform(0.7, 1.3), canvas.GLASS)
        rgb = imagecodecs.jpeg_decode(imagecodecs.jpeg_encode(rgb, level=int(rng.integers(70, 96))))
        labels = phantom.label_subimages(corners, subimages.SIZE)
        # As in Mete et al., train on unambiguous subimages only.
        for values, label in zip(
            _compute_features(rgb, corners, palette)[labels >= 0],
            labels[labels >= 0].tolist(),
            strict=True,
        ):
            yield values, label, str(slide)


def _read_labeled_samples(
    sources: Sequence[str], mpp: float | None, classes: Array
) -> Iterator[Sample]:
    # A table may have one row per subimage, so consecutive rows reuse the open slide.
    open_cached = lru_cache(1)(open_slide)
    for item in read_labeled_images(sources, mpp, _COLUMNS):
        entry = item.entry
        slide = open_cached(entry.url, scene=entry.scene, source_mpp=entry.mpp, default_mpp=mpp)
        plane = slide.plane(ANALYSIS_MPP)
        palette = colors.create_palette(classes, slide.tissue.glass)
        for (x, y), text in _read_centers(item, (slide.width / 2, slide.height / 2)):
            if text.casefold() not in _LABEL_VALUES:
                raise item.row.create_error(f"the label {text!r} is neither positive nor negative")
            if not (0 <= x <= slide.width and 0 <= y <= slide.height):
                raise item.row.create_error(f"the point x={x:g}, y={y:g} lies off the image")
            box = (
                Box(0, 0, 0, 0)
                .expand(subimages.STRIDE + noise.MARGIN_PX)
                .translate(round(y / plane.scale[0]), round(x / plane.scale[1]))
            )
            yield (
                _compute_features(plane.read(box), np.full((1, 2), noise.MARGIN_PX), palette)[0],
                _LABEL_VALUES[text.casefold()],
                item.group or item.entry.url,
            )


def _read_centers(
    item: LabeledImage, image_center: tuple[float, float]
) -> list[tuple[Sequence[float], str]]:
    """Return each subimage's center and label.

    The center is the row's x and y, else `image_center`; a row with no label uses the centroids of
    its annotations.
    """
    if label := item.row.get_text("label"):
        return [(item.get_point() or image_center, label)]
    return [
        (center, annotation.label)
        for annotation in annotation_files.read_annotations(
            item.get_labels_file(), item.entry.open_slide()
        )
        for center in shapely.get_coordinates(
            shapely.centroid(shapely.get_parts(annotation.geometry))
        ).tolist()
    ]
