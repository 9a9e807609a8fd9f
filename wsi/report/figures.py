"""Slide images with overlays, as data for SVG. Coordinates are full-resolution pixels."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np
import orjson
import pandas as pd
import shapely
from markupsafe import Markup

from wsi.imaging.boxes import Box
from wsi.slides.plane import Plane
from wsi.slides.readers.source import downsample_by_averaging
from wsi.slides.slide import Slide
from wsi.types import Array, Json

_CORE_COLOR = "#2858dc"
_THUMBNAIL_PX = 160
_COLOR_SCALE_QUANTILE = 0.995
_VIRIDIS_BGR = cv2.applyColorMap(np.arange(256, dtype=np.uint8)[:, None], cv2.COLORMAP_VIRIDIS)[
    :, 0
]


class Layer(NamedTuple):
    """Outlines of one color, as SVG path data."""

    name: str
    color: str
    path: str


class Heatmap(NamedTuple):
    """A map to draw over a figure, as a PNG data URL."""

    image: str
    box: tuple[float, float, float, float]
    """Left, top, width and height."""
    max_value: float | None
    """The upper end of the color scale; None for a map of classes."""


@dataclass
class Figure:
    """A region of a slide with its overlays. `image` is `rgb` as a JPEG data URL."""

    title: str
    rgb: Array
    image: str
    left: float
    top: float
    width: float
    height: float
    mpp: float | None
    layers: list[Layer] = field(default_factory=list)
    heatmap: Heatmap | None = None
    cores: list[Json] = field(default_factory=list)
    legend: list[tuple[str, str]] = field(default_factory=list)

    @property
    def scale_bar(self) -> tuple[str, float] | None:
        """The label of the scale bar, and its length as a fraction of the figure width."""
        if not self.mpp:
            return None
        max_length_um = self.width * self.mpp / 5
        decade = 10 ** np.floor(np.log10(max_length_um))
        length_um = max(step * decade for step in (1, 2, 5) if step * decade <= max_length_um)
        label = f"{length_um / 1000:g} mm" if length_um >= 1000 else f"{length_um:g} µm"
        return label, length_um / self.mpp / self.width

    def select_visible_shapes(self, shapes: Array) -> Array:
        """Return the `shapes` whose bounding boxes intersect the figure."""
        left, top, right, bottom = shapely.bounds(shapes).T
        return shapes[
            (right > self.left)
            & (left < self.left + self.width)
            & (bottom > self.top)
            & (top < self.top + self.height)
        ]


def encode_image(pixels: Array, image_format: str) -> bytes:
    """Encode the BGR or BGRA array `pixels` in `image_format`, "jpeg" or "png"."""
    settings = [cv2.IMWRITE_JPEG_QUALITY, 82] if image_format == "jpeg" else []
    _, content = cv2.imencode(f".{image_format}", pixels, settings)
    return content.tobytes()


def _encode_data_url(pixels: Array, image_format: str) -> str:
    content = base64.b64encode(encode_image(pixels, image_format)).decode()
    # Base64 needs no escaping, which would scan the overview again for each map.
    return Markup(f"data:image/{image_format};base64,{content}")


def read_figure(title: str, slide: Slide, plane: Plane, box: Box | None = None) -> Figure:
    """Read `box` of `plane`, or the whole plane, into a figure without overlays."""
    box, (scale_y, scale_x) = box or plane.box, plane.scale
    rgb = plane.read(box)
    frame = box.left * scale_x, box.top * scale_y, box.shape[1] * scale_x, box.shape[0] * scale_y
    return Figure(
        title,
        rgb,
        _encode_data_url(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), "jpeg"),
        *frame,
        slide.pixel_size and slide.pixel_size[1],
    )


def replace_image(figure: Figure, title: str, rgb: Array) -> Figure:
    """Return `figure` with `title` and the image `rgb`, which covers the same area."""
    image = _encode_data_url(cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR), "jpeg")
    return replace(figure, title=title, rgb=rgb, image=image)


def encode_thumbnail(figure: Figure) -> bytes:
    """Return the image of `figure` as a JPEG of at most `_THUMBNAIL_PX` pixels per side."""
    scale = min(_THUMBNAIL_PX / max(figure.rgb.shape), 1)
    size = [max(round(side * scale), 1) for side in figure.rgb.shape[1::-1]]
    # Area averaging is ten times as slow by a fractional factor as by an integer one.
    resized = cv2.resize(downsample_by_averaging(figure.rgb, int(1 / scale)), size)
    return encode_image(cv2.cvtColor(resized, cv2.COLOR_RGB2BGR), "jpeg")


def _format_svg_path(rings: Iterable[Array]) -> str:
    """Return SVG path data for `rings`, each an (n, 2) array of x, y."""
    # SVG accepts commas between numbers, so only the JSON brackets need replacing.
    text = orjson.dumps([ring.ravel() for ring in rings], option=orjson.OPT_SERIALIZE_NUMPY)
    return Markup(text.decode()[1:-1].replace("],", "]").replace("[", "M").replace("]", "Z"))


def build_shape_layer(name: str, color: str, shapes: Iterable[shapely.Geometry]) -> Layer:
    """Return a layer with the outlines of the polygons `shapes`."""
    rings = shapely.get_rings(shapely.get_parts(np.array(list(shapes), object)))
    points = shapely.get_coordinates(rings).round(1)
    bounds = pairwise([0, *shapely.get_num_coordinates(rings).cumsum().tolist()])
    return Layer(name, color, _format_svg_path(points[start:stop] for start, stop in bounds))


def trace_mask_rings(cells: Array, cell_px: tuple[float, float]) -> list[Array]:
    """Return the simplified outlines of the boolean mask `cells` as (n, 2) arrays of x, y.

    `cell_px` is the (height, width) of a mask cell in full-resolution pixels.
    """
    outlines = cv2.findContours(cells.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]
    tolerance = max(max(cells.shape) / 1500, 0.7)
    simplified = (cv2.approxPolyDP(outline, tolerance, True) for outline in outlines)
    return [np.round((corners[:, 0] + 0.5) * cell_px[::-1], 1) for corners in simplified]


def build_mask_layer(name: str, color: str, cells: Array, cell_px: tuple[float, float]) -> Layer:
    """Return a layer with the outlines of the boolean mask `cells`."""
    return Layer(name, color, _format_svg_path(trace_mask_rings(cells, cell_px)))


def build_heatmap_figure(
    base: Figure,
    title: str,
    values: Array,
    y_um: Array,
    x_um: Array,
    slide: Slide,
    classes: Mapping[int, tuple[str, str]] | None = None,
) -> Figure:
    """Return `base` with the map `values` over it, whose cell centers are at `y_um` and `x_um`.

    `classes` maps each value to a (name, color). Without it, the color scale starts at 0.
    """
    is_finite = np.isfinite(values)
    max_value = None
    if classes:
        palette = np.zeros((max(classes) + 1, 3), np.uint8)
        palette[list(classes)] = [
            list(bytes.fromhex(color[1:]))[::-1] for _, color in classes.values()
        ]
        bgr = palette[np.nan_to_num(values).astype(np.intp)]
    else:
        max_value = _compute_scale_maximum(values[is_finite])
        levels = np.where(is_finite, values, 0) / max_value * 255
        bgr = _VIRIDIS_BGR[levels.clip(0, 255).astype(np.uint8)]
    size_y, size_x = slide.require_pixel_size()
    (top, height), (left, width) = compute_span(y_um / size_y), compute_span(x_um / size_x)
    heatmap = Heatmap(
        _encode_data_url(np.dstack([bgr, is_finite * np.uint8(255)]), "png"),
        (left, top, width, height),
        max_value,
    )
    return replace(
        base, title=title, layers=[], heatmap=heatmap, legend=list((classes or {}).values())
    )


def _compute_scale_maximum(values: Array) -> float:
    """Return the positive upper end of a color scale, which ignores the few highest `values`."""
    if not len(values):
        return 1.0
    # `np.percentile` takes ten times as long on a small map.
    index = int(_COLOR_SCALE_QUANTILE * len(values))
    return float(np.partition(values, index)[index] or values.max() or 1)


def compute_span(centers: Array) -> tuple[float, float]:
    """Return the start and length of the interval that evenly spaced cell `centers` cover."""
    step = np.ptp(centers) / (len(centers) - 1) if len(centers) > 1 else 2 * centers[0]
    return float(centers[0] - step / 2), float(step * len(centers))


def build_core_figure(base: Figure, cores: pd.DataFrame, styles: Mapping[str, Json] = {}) -> Figure:
    """Return `base` with a circle for each of `cores`, labeled with its name and patient.

    `styles` maps a core name to an optional ``color``, ``text`` and ``status``.
    """
    circles = []
    for core in cores.to_dict("records"):
        style = styles.get(core["core"], {})
        lines = [core["core"], "control" if core["control"] else core["patient"], style.get("text")]
        circles.append(
            {
                **{name: core[name] for name in ("x", "y", "missing")},
                "radius": core["diameter_px"] / 2,
                "color": style.get("color", _CORE_COLOR),
                "lines": [line for line in lines if line],
                "status": style.get("status", ""),
            }
        )
    return replace(base, title="Cores", layers=[], cores=circles)
