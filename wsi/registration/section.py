"""A section as stain-normalized channels, which can be sampled on any grid."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from wsi.imaging import morphology, stains
from wsi.registration.transform import apply_affine
from wsi.types import Array

DENSITY, HEMATOXYLIN, TISSUE = range(3)
"""The indices of the channels."""
MASK_MARGIN_PX = 4
"""The tissue mask extends up to this far into the glass."""

# The mean over R, G and B, and a combination in which DAB and eosin nearly cancel.
_CHANNEL_WEIGHTS = np.array([[1 / 3] * 3, [1, 0, -stains.DAB[0] / stains.DAB[2]]], np.float32)
_WHITE_PADDING_LEVEL, _BLACK_PADDING_LEVEL, _PADDING_RADIUS_PX = 253, 24, 3
_GLASS_PERCENTILE = 90
_MIN_TISSUE_DENSITY, _MIN_TISSUE_CONTRAST = 0.015, 0.004
_GAP_RADIUS_PX = 3
# Fractions of the total tissue area.
_MAX_DEBRIS_FRACTION, _MAX_HOLE_FRACTION = 0.002, 0.01
_MIN_PYRAMID_SIDE_PX = 8
_MAX_TISSUE_POINTS = 20_000


@dataclass(frozen=True, eq=False)
class Section:
    """An overview of one section. Methods use the slide's full-resolution x, y."""

    pyramid: list[Array]
    """(y, x, channel) float32 images, each with pixels twice as large as the one before."""
    image_to_slide: Array
    """The 3 x 3 matrix from the first image, with its corner at the origin, to the slide."""
    mpp: float | None
    """µm per full-resolution pixel."""

    @classmethod
    def from_rgb(
        cls, rgb: Array, image_to_slide: Array | None = None, mpp: float | None = None
    ) -> Section:
        """Return the section in the uint8 image `rgb`, which by default is the whole slide."""
        densities = compute_densities(rgb)
        tissue = find_tissue_mask(densities[..., DENSITY])
        channels = [_equalize_density(densities[..., index], tissue) for index in range(2)]
        pyramid = [cv2.merge([*channels, tissue.astype(np.float32)])]
        while min(pyramid[-1].shape[:2]) >= 2 * _MIN_PYRAMID_SIDE_PX:
            pyramid.append(cv2.pyrDown(pyramid[-1], borderType=cv2.BORDER_REPLICATE))
        return cls(pyramid, np.eye(3) if image_to_slide is None else image_to_slide, mpp)

    @property
    def pixel_size(self) -> float:
        """The side of a pixel of the finest image."""
        return compute_scale(self.image_to_slide)

    @cached_property
    def tissue_area(self) -> float:
        return float(np.count_nonzero(self.pyramid[0][..., TISSUE])) * self.pixel_size**2

    @cached_property
    def tissue_points(self) -> Array:
        """(n, 2) evenly spaced points on the tissue."""
        stride = int(np.sqrt(self.tissue_area / self.pixel_size**2 / _MAX_TISSUE_POINTS)) + 1
        indices = np.argwhere(self.pyramid[0][::stride, ::stride, TISSUE])[:, ::-1]
        return apply_affine(self.image_to_slide, indices * stride + 0.5)

    @cached_property
    def enclosing_circle(self) -> tuple[Array, float]:
        """The center and the diameter of the smallest circle around the tissue."""
        center, radius = cv2.minEnclosingCircle(self.tissue_points.astype(np.float32))
        return np.array(center), 2 * radius

    def sample_channels(self, grid_to_slide: Array, positions: Array, step: float) -> Array:
        """Return the channels at the float32 (y, x, 2) grid `positions`, which are `step` apart.

        A last channel is added, which is 1 inside the image and 0 outside it.
        """
        grid_to_image = np.linalg.inv(self.image_to_slide) @ grid_to_slide
        downsample = compute_scale(grid_to_image) * step
        level = int(np.clip(np.log2(downsample) + 0.25, 0, len(self.pyramid) - 1))
        # `pyrDown` retains the even pixels, so the center of the first pixel does not move.
        grid_to_level = (grid_to_image[:2] - [0, 0, 0.5]) / 2**level
        indices, image = cv2.transform(positions, grid_to_level), self.pyramid[level]
        channels = cv2.remap(image, indices, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
        is_inside = cv2.inRange(indices, (-0.5, -0.5), np.subtract(image.shape[1::-1], 0.5))
        return cv2.merge([channels, is_inside * np.float32(1 / 255)])


def compute_scale(matrix: Array) -> float:
    """Return the geometric mean of the scale factors of the affine `matrix`."""
    return float(np.sqrt(abs(np.linalg.det(matrix[:2, :2]))))


def compute_densities(rgb: Array) -> Array:
    """Return the total and the hematoxylin optical density of `rgb`. Black padding is glass."""
    smoothed_rgb = cv2.blur(rgb, (3, 3))
    is_black = cv2.inRange(rgb, (0,) * 3, (_BLACK_PADDING_LEVEL,) * 3) > 0
    is_black = morphology.open_mask(is_black, _PADDING_RADIUS_PX)
    is_black = morphology.dilate_mask(is_black, _PADDING_RADIUS_PX)
    is_white = cv2.inRange(smoothed_rgb, (_WHITE_PADDING_LEVEL,) * 3, (255,) * 3) > 0
    is_padding = is_black | morphology.dilate_mask(is_white, _PADDING_RADIUS_PX)
    colors = smoothed_rgb[::3, ::3][~is_padding[::3, ::3]]
    glass = np.percentile(colors, _GLASS_PERCENTILE, 0) if len(colors) else stains.WHITE
    densities = cv2.LUT(rgb, stains.build_density_table(np.asarray(glass)))
    densities[is_black] = 0
    return np.maximum(cv2.transform(densities, _CHANNEL_WEIGHTS), 0)


def find_tissue_mask(density: Array) -> Array:
    """Return the stained or textured areas of `density`, without debris and small holes.

    Unlike `wsi.slides.tissue`, this needs no pixel size.
    """
    smoothed = morphology.apply_gaussian_filter(density, 1.5)
    contrast = morphology.apply_gaussian_filter(abs(density - smoothed), 1.5)
    mask = (smoothed > _MIN_TISSUE_DENSITY) & (contrast > _MIN_TISSUE_CONTRAST)
    mask = morphology.close_mask(mask | (smoothed > 5 * _MIN_TISSUE_DENSITY), _GAP_RADIUS_PX)
    area = np.count_nonzero(mask)
    mask = morphology.remove_small_objects(mask, _MAX_DEBRIS_FRACTION * area)
    return ~morphology.remove_small_objects(~mask, _MAX_HOLE_FRACTION * area, 4)


def _equalize_density(density: Array, tissue: Array) -> Array:
    """Map `density` to [0, 1), so that pale and dark stains have the same contrast."""
    values = density[::3, ::3][tissue[::3, ::3]]
    typical_density = max(float(values.mean()) if len(values) else 0, _MIN_TISSUE_DENSITY)
    return density / (density + np.float32(typical_density))
