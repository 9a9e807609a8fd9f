"""Engineered features of one window, in groups so that only the requested groups are computed."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property, partial

import cv2
import numpy as np

from wsi.grading import glands, graphs, texture
from wsi.imaging import morphology, stains
from wsi.types import Array

SHAPE_COLUMNS = (
    "area_overlap_ratio",
    "radial_ratio",
    "compactness",
    "convexity",
    "area_um2",
    "perimeter_um",
    "diameter_um",
)
FAMILIES = {
    "shape": "shape",
    "graph": "graph",
    "texture": "texture",
    "haralick": "texture",
    "gabor": "gabor",
    "gland": "gland",
    "network": "network",
    "histology": "histology",
    "encoder": "encoder",
}
NUCLEAR_FAMILIES = ("shape", "graph", "gland")
QUALITY_METRICS = ("pink_share", "sharpness")


@dataclass(frozen=True)
class Window:
    """RGB pixels and tissue mask at 1 µm per pixel, and nuclei with `x` and `y` in those pixels."""

    rgb: Array
    tissue: Array
    nuclei: Mapping[str, Array]
    background: Array

    @cached_property
    def _densities(self) -> Array:
        return cv2.LUT(self.rgb, stains.build_density_table(self.background))

    @cached_property
    def _relative_densities(self) -> Array:
        gain = stains.compute_normalization_gain(self._densities, self.tissue)
        # Smoothing reduces the differences in sharpness between scanners.
        return morphology.apply_gaussian_filter(cv2.transform(self._densities, np.diag(gain)), 0.6)

    @cached_property
    def channels(self) -> dict[str, Array]:
        densities = stains.scale_channels(self._relative_densities, stains.STANDARD_DENSITY)
        return texture.split_channels(stains.convert_density_to_rgb(densities))

    def is_on_tissue(self, points: Array) -> Array:
        inside = np.all((points >= 0) & (points < self.tissue.shape[::-1]), 1)
        inside[inside] = self.tissue[*points[inside, ::-1].astype(np.intp).T]
        return inside

    def compute_shape_features(self) -> Array:
        nucleus_count = len(self.nuclei["x"])
        return np.array(
            [self.nuclei[name].mean() if nucleus_count else np.nan for name in SHAPE_COLUMNS]
        )

    def compute_graph_features(self) -> Array:
        return graphs.compute_graph_features(
            np.c_[self.nuclei["x"], self.nuclei["y"]], self.is_on_tissue
        )

    def compute_first_order_features(self, channel: str) -> Array:
        return texture.compute_first_order(self.channels[channel], self.tissue)

    def compute_cooccurrence_features(self, channel: str) -> Array:
        return texture.compute_cooccurrence(self.channels[channel], self.tissue)

    def compute_gabor_features(self) -> Array:
        return texture.compute_gabor(self.channels["intensity"], self.tissue)

    def compute_gland_features(self) -> Array:
        red, green, blue = cv2.split(self._relative_densities)
        return glands.compute_gland_features(self.nuclei, (red + green + blue) / 3, self.tissue)

    def compute_quality_metrics(self) -> Array:
        """Compute the H&E pixel fraction and the ratio of fine to coarse Laplacian energy."""
        green = cv2.extractChannel(self._densities, 1)
        fine, coarse = (
            np.square(
                cv2.Laplacian(green[::stride, ::stride], -1)[self.tissue[::stride, ::stride]]
            ).mean()
            for stride in (1, 3)
        )
        rows, columns = np.nonzero(self.tissue[::2, ::2])
        sample = 2 * (rows * green.shape[1] + columns)
        return np.array(
            [
                stains.compute_pink_fraction(self._densities.reshape(-1, 3).take(sample, 0)),
                fine / (coarse + 1e-9),
            ]
        )


_GROUPS: list[tuple[tuple[str, ...], Callable[[Window], Array]]] = [
    (tuple(f"shape_{name}" for name in SHAPE_COLUMNS), Window.compute_shape_features),
    (graphs.NAMES, Window.compute_graph_features),
    *(
        (texture.get_first_order_names(c), partial(Window.compute_first_order_features, channel=c))
        for c in texture.CHANNELS
    ),
    *(
        (
            texture.get_cooccurrence_names(c),
            partial(Window.compute_cooccurrence_features, channel=c),
        )
        for c in texture.CHANNELS
    ),
    (texture.GABOR_NAMES, Window.compute_gabor_features),
    (glands.NAMES, Window.compute_gland_features),
]
NAMES = tuple(name for names, _ in _GROUPS for name in names)


def get_family(name: str) -> str:
    return FAMILIES[name.partition("_")[0]]


def get_column_names(requested: Collection[str]) -> list[str]:
    """Return the names of the values that `compute_window_features` returns for `requested`."""
    return [
        *QUALITY_METRICS,
        *(name for names, _ in _GROUPS if any(n in requested for n in names) for name in names),
    ]


def compute_window_features(window: Window, requested: Collection[str]) -> Array:
    groups = [compute(window) for names, compute in _GROUPS if any(n in requested for n in names)]
    return np.concatenate([window.compute_quality_metrics(), *groups])
