"""Storage of in-memory images and regions as files, so that workers and reruns can read them."""

import hashlib
import json
import os
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import shapely

from wsi import storage
from wsi.errors import SlideError, UsageError
from wsi.imaging.boxes import Box
from wsi.io.annotations.shape_tables import decode_class, infer_classes
from wsi.slides.readers.color import to_rgb
from wsi.types import Array


def save_images(inputs: Any, directory: str) -> list[Any]:
    """Save each image in `inputs` in `directory`, and return the inputs with URLs for images.

    The keys of a mapping are used as the slide names.
    """
    if isinstance(inputs, Mapping):
        if not all(map(_is_image, inputs.values())):
            raise UsageError("a dict of inputs must map slide names to arrays")
        return [_save_image(image, str(name), directory) for name, image in inputs.items()]
    is_single_input = isinstance(inputs, str | pd.DataFrame) or _is_image(inputs)
    items = [inputs] if is_single_input or not hasattr(inputs, "__iter__") else list(inputs)
    return [_save_image(item, "image", directory) if _is_image(item) else item for item in items]


def _is_image(value: Any) -> bool:
    if isinstance(value, pd.DataFrame):
        return False
    return hasattr(value, "array_keys") or getattr(value, "ndim", 0) >= 2


def _save_image(image: Any, name: str, directory: str) -> str:
    """Write `image` as OME-Zarr under the digest of its content, and return its URL."""
    from wsi.io import omezarr

    pixels, axes, pixel_um = _get_image_layout(image)
    shape = pixels.shape[axes.index("y")], pixels.shape[axes.index("x")]
    read_block = partial(_read_block, pixels, axes)
    digest = hashlib.sha256(repr([shape, pixel_um]).encode())
    for block in Box.from_shape(shape).iterate_blocks(omezarr.BLOCK_SIZE_PX):
        digest.update(read_block(block).data)
    url = f"{directory}/{digest.hexdigest()[:16]}/{name.replace('/', '_')}.ome.zarr"
    if omezarr.get_pyramid_state(url) != "complete":
        omezarr.write_rgb(url, read_block, shape, pixel_um)
    return url


def _get_image_layout(image: Any) -> tuple[Any, list[str], tuple[float, float] | None]:
    """Return the array of `image`, its axis names, and its (y, x) pixel size in µm or None."""
    pixel_um, axes = None, None
    if hasattr(image, "array_keys"):
        multiscales = dict(image.attrs.get("ome", image.attrs)).get("multiscales")
        if not multiscales:
            raise UsageError("this Zarr group has no OME multiscales; pass one of its arrays")
        level, axis_metadata = multiscales[0]["datasets"][0], multiscales[0]["axes"]
        axes = [axis["name"] for axis in axis_metadata]
        if axis_metadata[-1 if axes[-1] == "x" else -2].get("unit") == "micrometer":
            scale = level["coordinateTransformations"][0]["scale"]
            pixel_um = scale[axes.index("y")], scale[axes.index("x")]
        image = image[level["path"]]
    elif hasattr(image, "dims"):
        pixel_um = _get_pixel_size(image)
        if {"y", "x"} <= set(image.dims):
            axes = list(map(str, image.dims))
        image = image.data
    axes = axes or list(
        "cyx" if image.ndim == 3 and image.shape[0] <= 4 < image.shape[2] else "yxc"
    )
    lengths = zip(axes, image.shape, strict=False)
    nonspatial_lengths = [length for axis, length in lengths if axis not in "yx" and length > 1]
    if len(axes) != image.ndim or nonspatial_lengths not in ([3], [4]) or not all(image.shape):
        raise UsageError(f"an image must be RGB, such as (y, x, 3), not of shape {image.shape}")
    return image, axes, pixel_um


def _get_pixel_size(image: Any) -> tuple[float, float] | None:
    """Return the (y, x) pixel size in µm of the DataArray `image`, or None.

    Coordinates take precedence over the ``mpp`` attribute, which strided slicing does not update.
    """
    coordinates = [image.coords.get(axis) for axis in "yx"]
    if all(
        axis is not None and len(axis) > 1 and axis.attrs.get("units") == "µm"
        for axis in coordinates
    ):
        y, x = (round(abs(float(axis[-1] - axis[0])) / (len(axis) - 1), 9) for axis in coordinates)
        return y, x
    return (float(mpp), float(mpp)) if (mpp := image.attrs.get("mpp")) else None


def _read_block(pixels: Any, axes: list[str], box: Box) -> Array:
    """Return `box` of `pixels` as a contiguous (y, x, 3) RGB array."""
    slice_by_axis = dict(zip("yx", box.slices, strict=True))
    block = np.asarray(pixels[tuple(slice_by_axis.get(axis, slice(None)) for axis in axes)])
    block = np.moveaxis(block, [axes.index("y"), axes.index("x")], [0, 1])
    try:
        return np.ascontiguousarray(to_rgb(block.reshape(*box.shape, -1)))
    except SlideError as error:
        raise UsageError(f"in-memory image: {error}") from None


def save_region(roi: Any, directory: str) -> Any:
    """Save the shapely geometries or GeoDataFrame `roi` as GeoJSON in `directory`; return its URL.

    A path or None is returned unchanged.
    """
    if roi is None or isinstance(roi, str | os.PathLike):
        return roi
    is_table = isinstance(roi, pd.DataFrame)
    shapes = np.atleast_1d(np.asarray(getattr(roi, "geometry", None) if is_table else roi, object))
    if not shapely.is_geometry(shapes).all():
        raise UsageError(
            "roi must be a path, shapely shapes, or a GeoDataFrame, or a dict of these"
        )
    columns = infer_classes(roi.columns).columns if is_table else ()
    classes = roi[columns[0]].tolist() if columns else [None] * len(shapes)
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"classification": None if pd.isna(label) else decode_class(label)},
        }
        for shape, label in zip(shapes, classes, strict=True)
    ]
    content = json.dumps({"type": "FeatureCollection", "features": features})
    storage.write_file(
        url := f"{directory}/region-{storage.compute_digest(content)}.geojson", content
    )
    return url
