"""`wsi train colors`: the decision tree that assigns each pixel one of four color classes."""

from collections.abc import Iterator, Sequence

import numpy as np
import shapely

from wsi.errors import UsageError
from wsi.imaging import raster, stains
from wsi.imaging.boxes import Box
from wsi.io.annotations import annotation_files
from wsi.models import Card, Model
from wsi.phantoms.stain_mixtures import generate_stain_mixtures
from wsi.slides.plane import ANALYSIS_MPP
from wsi.training.labels import (
    PHANTOMS,
    LabeledImage,
    ModelCardParameters,
    TrainOptions,
    read_labeled_images,
)
from wsi.training.vessels import classifiers
from wsi.types import Array
from wsi.vessels import colors

Options, Settings = TrainOptions, ModelCardParameters
_PIXELS_PER_REGION, _SIMULATED_PIXELS = 20_000, 400_000
_ALIASES = {
    **dict.fromkeys(["background", "glass", "lumen"], "white"),
    **dict.fromkeys(["haematoxylin", "hematoxylin", "nuclei"], "blue"),
    **dict.fromkeys(["dab", "endothelium", "cd31", "cd34"], "brown"),
    **dict.fromkeys(["sma", "pericyte", "pericytes"], "red"),
}


def fit(
    sources: Sequence[str], _: str, options: TrainOptions, settings: ModelCardParameters
) -> Model:
    if list(sources) == [PHANTOMS]:
        rgb, names = generate_stain_mixtures(_SIMULATED_PIXELS, settings.seed)
        levels = colors.quantize_colors(rgb, np.array(stains.WHITE))
        groups = np.arange(len(rgb)) % 5
        origin = "simulated pixels (synthetic mixtures of haematoxylin, DAB and red)"
    else:
        regions = [
            region
            for item in read_labeled_images(sources, options.mpp)
            for region in _sample_regions(item)
        ]
        if not {name for _, name in regions} > {"brown"}:
            raise UsageError("annotate brown, and at least one of white, blue and red")
        sizes = [len(pixels) for pixels, _ in regions]
        levels = np.vstack([pixels for pixels, _ in regions])
        names = np.repeat([name for _, name in regions], sizes)
        # Holding out a class's only region leaves no training data for it, so split it into five
        # groups.
        is_only_region = np.repeat(
            [sum(other_name == name for _, other_name in regions) == 1 for _, name in regions],
            sizes,
        )
        fifths = np.concatenate([np.arange(size) * 5 // size for size in sizes])
        groups = np.repeat(np.arange(len(regions)), sizes) * 5 + fifths * is_only_region
        origin = f"pixels of {len(regions)} annotated regions"
    classes = np.vectorize(colors.CLASSES.get)(names)
    tree = classifiers.fit_color_tree(levels, classes)
    predicted = classifiers.predict_out_of_fold(tree, levels, classes, groups, options.workers)
    recall = {
        name: float((predicted == classes)[names == name].mean())
        for name in colors.CLASSES
        if (names == name).any()
    }
    card = Card(
        stage="colors",
        method="decision tree on colour, compiled to a look-up table",
        mpp=ANALYSIS_MPP,
        training_data=f"{len(levels):,} {origin}. {settings.credit}",
        licence=settings.licence,
        limits=f"Knows only these classes: {', '.join(recall)}. {settings.limits}",
        scores={"cross_validated_accuracy": float((predicted == classes).mean()), "recall": recall},
    )
    return Model(card, {"classes": classifiers.compile_tree(tree)})


def _sample_regions(item: LabeledImage) -> Iterator[tuple[Array, str]]:
    """Yield the color levels of a pixel sample of each annotated region, with its class name."""
    slide = item.entry.open_slide()
    plane = slide.plane(ANALYSIS_MPP)
    for annotation in annotation_files.read_annotations(item.get_labels_file(), slide):
        name = _ALIASES.get(annotation.label.casefold(), annotation.label.casefold())
        if name not in colors.CLASSES:
            raise item.row.create_error(
                f"the class {annotation.label!r} is not one of {', '.join(colors.CLASSES)}"
            )
        # A line or a point annotates the pixels within one pixel of it.
        shape = (
            annotation.geometry
            if annotation.has_area
            else shapely.buffer(annotation.geometry, plane.scale[0])
        )
        box: Box = raster.compute_bounding_box(shape, plane.scale) & plane.box
        if box.is_empty or box.shape[0] * box.shape[1] > 25_000_000:
            raise item.row.create_error(f"a {name} region is outside the slide or over 2.5 mm wide")
        pixels = plane.read(box)[raster.rasterize_geometry(shape, box, plane.scale)]
        if len(pixels):
            yield (
                colors.quantize_colors(
                    pixels[:: len(pixels) // _PIXELS_PER_REGION + 1], slide.tissue.glass
                ),
                name,
            )
