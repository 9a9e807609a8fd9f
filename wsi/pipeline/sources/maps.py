"""Conversion of a user function's map to polygons by class."""

import math
from typing import Any

import numpy as np
import shapely

from wsi import storage
from wsi.errors import SlideError
from wsi.imaging.object_spans import ObjectSpans
from wsi.imaging.pixel_outlines import trace_pixel_outlines
from wsi.io.annotations.annotation import Annotation
from wsi.types import Array

_MAX_CELLS = 2**25
_MAX_CLASSES = 255
_VALUES_PER_READ = 2**23


def read_map_regions(url: str, name: str) -> list[Annotation]:
    """Return the outlines of the classes of the map `name` at `url`, in full-resolution pixels.

    A map of more than `_MAX_CELLS` is sampled at regular intervals.
    """
    import zarr

    group = zarr.open_group(storage.open_zarr_store(url), mode="r")
    array: Any = group.get(name)
    if array is None or array.ndim > 3:
        raise SlideError(f"{name} is not a map of classes or of their probabilities")
    height, width = array.shape[:2]
    stride = min(math.ceil(math.sqrt(height * width / _MAX_CELLS)), height, width)
    labels, class_names = _read_labels(array, stride, name)
    pixel_um: Any = group.attrs["source_pixel_um"]
    y_edges, x_edges = (
        np.append(np.arange(count) * stride, length) * 2 * group[axis][0] / size  # type: ignore[index]
        for axis, count, length, size in zip(
            "yx", labels.shape, (height, width), pixel_um, strict=True
        )
    )
    present_labels = np.flatnonzero(np.bincount(labels.ravel())[1:])
    outlines = trace_pixel_outlines(ObjectSpans.from_labels(labels), x_edges, y_edges)
    geometries = shapely.from_wkb(outlines.to_numpy(zero_copy_only=False))
    return [Annotation(g, class_names[i]) for g, i in zip(geometries, present_labels, strict=True)]


def _read_labels(array: Any, stride: int, name: str) -> tuple[Array, list[str]]:
    """Return an image of 1-based indices into the returned class names; 0 is the background."""
    rows, columns = (np.arange(stride // 2, length, stride) for length in array.shape[:2])
    labels = np.zeros((len(rows), len(columns)), np.uint8)
    label_by_value: dict[int, int] = {}
    row_count = max(_VALUES_PER_READ // (len(columns) * math.prod(array.shape[2:])), 1)
    for start in range(0, len(rows), row_count):
        band = slice(rows[start], rows[start] + row_count * stride, stride)
        values, is_classified = _classify_values(array[band, columns[0] :: stride], name)
        for value in np.unique(values[is_classified]).tolist():
            if label_by_value.setdefault(value, len(label_by_value) + 1) > _MAX_CLASSES:
                raise SlideError(f"the map {name} has more than {_MAX_CLASSES} classes")
            mask = is_classified & (values == value)
            labels[start : start + row_count][mask] = label_by_value[value]
    is_binary = math.prod(array.shape[2:]) == 1 and array.dtype.kind in "bf"
    return labels, [name if is_binary else str(value) for value in label_by_value]


def _classify_values(values: Array, name: str) -> tuple[Array, Array]:
    """Return the class number of each cell of the map `values`, and whether it has a class."""
    if values.ndim == 3 and values.shape[2] > 1:
        if values.dtype.kind != "f":
            raise SlideError(f"the channels of the map {name} must be floating-point class scores")
        return values.argmax(2), ~np.isnan(values).any(2)
    values = values.reshape(values.shape[:2])
    if values.dtype.kind == "f":
        if (values < 0).any() or (values > 1).any():
            raise SlideError(
                f"the map {name} has values outside 0 to 1; return probabilities, booleans or "
                "integer classes"
            )
        values = values >= 0.5
    return values, values != 0
