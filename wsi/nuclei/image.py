"""Nucleus segmentation of one in-memory image, without Dask."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi import models
from wsi.errors import UsageError
from wsi.nuclei import network
from wsi.nuclei.detector import ALIGNMENT, Detector, add_classifications, analyze_appearance
from wsi.nuclei.parameters import NucleiParameters, StainParameters
from wsi.nuclei.staining import StainSample
from wsi.parameters import collect_fields, expand_keywords
from wsi.slides.plane import ANALYSIS_MPP
from wsi.slides.slide import make_array_plane
from wsi.slides.tissue.detection import estimate_glass_color
from wsi.types import Array, Location


class ImageParameters(StainParameters, NucleiParameters):
    pass


@expand_keywords(collect_fields(ImageParameters))
def segment(
    rgb: Array,
    *,
    source_mpp: float,
    model: Location | None = None,
    segmenter: Callable[[Array], Array] | None = None,
    **parameters: Any,
) -> pd.DataFrame:
    """Segment and measure the nuclei of one image in memory.

    Parameters
    ----------
    rgb : (y, x, 3) array
        uint8 pixels.
    source_mpp : float
        The pixel size of `rgb` in µm.
    model : path, optional
        A nuclei model from `wsi.train`.
    segmenter : callable, optional
        Replaces AdACM. Maps uint8 RGB at 0.5 µm per pixel to integer labels.

    Returns
    -------
    pandas.DataFrame
        One row per nucleus, as in ``nuclei.parquet``, with shapely polygons in pixels of `rgb`.

    Examples
    --------
    >>> field = wsi.open_slide("slides/a.tif").array(mpp=0.5)[400:700, 400:700].to_numpy()
    >>> nuclei = wsi.nuclei.segment(field, source_mpp=0.5)
    """
    rgb = np.asarray(rgb)
    if rgb.ndim != 3 or rgb.shape[2] not in (3, 4) or rgb.dtype.kind != "u" or not rgb.size:
        raise UsageError(f"expected uint8 pixels of shape (y, x, 3), not {rgb.dtype} {rgb.shape}")
    nuclei_model = models.select_models(["nuclei"], [model] if model else [])["nuclei"]
    image_parameters = ImageParameters.parse(parameters)
    nuclei: pd.DataFrame = detect_image_nuclei(
        rgb, source_mpp, Detector(image_parameters, nuclei_model, segmenter), image_parameters
    ).to_pandas()
    ids = np.lexsort((nuclei["x"], nuclei["y"])).argsort() + 1
    return nuclei.assign(geometry=shapely.from_wkb(nuclei["geometry"]), id=ids)


def detect_image_nuclei(
    rgb: Array, source_mpp: float, detector: Detector, parameters: StainParameters
) -> pa.Table:
    """Return a table of the nuclei of `rgb`, with coordinates in its pixels."""
    plane = make_array_plane(rgb, source_mpp, ANALYSIS_MPP)
    padded_box = plane.box.align_to_grid(ALIGNMENT).expand(network.RECEPTIVE_RADIUS)
    pixels, image_slices = plane.read(padded_box), plane.box.get_relative_slices(padded_box)
    mask = np.zeros(padded_box.shape, np.bool_)
    mask[image_slices] = True
    glass = estimate_glass_color(pixels[image_slices][::8, ::8], 8 * ANALYSIS_MPP)
    appearance = analyze_appearance(detector, StainSample(pixels[image_slices], glass), parameters)
    if review_reason := appearance.staining.review_reason:
        logging.getLogger("wsi").warning("The image needs review: %s", review_reason)

    def to_source_pixels(xy: Array) -> Array:
        return np.clip(
            (xy - network.RECEPTIVE_RADIUS) * (ANALYSIS_MPP / source_mpp), 0, rgb.shape[1::-1]
        )

    table = detector.detect_nuclei(pixels, mask, appearance).to_table(to_source_pixels)
    return add_classifications(table, detector.get_classes(appearance.staining), parameters)
