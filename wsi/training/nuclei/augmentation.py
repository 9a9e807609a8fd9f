"""Random crops with geometric, stain, focus, compression and artifact augmentation."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import stains
from wsi.training.nuclei.examples import OFFSET_STEP_UM, Example, compute_targets, draw_class_map
from wsi.training.nuclei.immunostain import generate_smooth_noise, simulate_immunostain
from wsi.types import Array

CROP_PX = 128

_STAINS = stains.build_stain_basis(stains.HEMATOXYLIN, stains.EOSIN)
_UNMIXING = np.linalg.inv(_STAINS)
DENSITY_TABLE = stains.compute_density(np.arange(256), (255.0,))
_PIXEL_GRID = np.dstack(np.meshgrid(range(CROP_PX), range(CROP_PX))).astype(np.float32)
_INKS = np.array([[1, 1, 1], [1, 0.25, 0.7], [1, 0.6, 0.1], [0.1, 1, 0.8], [0.7, 0.8, 1]])
_IMMUNOSTAIN_PROBABILITY, _OVERLAY_PROBABILITY, _ARTIFACT_PROBABILITY = 0.24, 0.12, 0.05
# Plane indices of `Crop.target`.
_FOREGROUND, _DEPTH, _WEIGHT, _ANNOTATED, _OFFSET_X, _OFFSET_Y = range(6)


class Crop(NamedTuple):
    rgb: Array
    target: Array
    """float32 (6, y, x): the `Targets.planes` from 0 to 1, then the center offsets in µm."""
    class_map: Array
    """Class index + 1 around classified centers, and 0 elsewhere."""
    is_typable: bool
    """False if the crop is unlabelled, restained or overlaid, so that it has no type target."""


class Cropper:
    """Samples augmented crops at `mpp` µm per pixel from one example."""

    def __init__(self, example: Example, mpp: float) -> None:
        self.zoom, self.labels = mpp / example.mpp, example.labels
        self.is_labelled = example.labels is not None or len(example.centers) > 0
        self.has_all_outlines = example.labels is not None and example.outline_kind != "partial"
        self.is_restainable = self.has_all_outlines and example.stain == "he"
        self.class_map = draw_class_map(example)
        # Low-pass filtered once, against aliasing. OpenCV warps 4 channels faster than 3.
        sigma = 0.3 * np.sqrt(max(self.zoom**2 - 1, 1e-3))
        self.rgba = cv2.GaussianBlur(cv2.cvtColor(example.rgb, cv2.COLOR_RGB2RGBA), (0, 0), sigma)
        if example.labels is not None:
            planes, self.offsets = compute_targets(
                example.labels, example.mpp, example.outline_kind
            )
            self.planes = cv2.GaussianBlur(planes, (0, 0), sigma)

    def sample_crop(self, rng: np.random.Generator) -> Crop:
        matrix = _sample_transform(self.rgba.shape, self.zoom, rng)
        interpolation = cv2.INTER_CUBIC if self.zoom < 1.5 else cv2.INTER_LINEAR
        rgb = cv2.cvtColor(warp_image(self.rgba, matrix, interpolation), cv2.COLOR_RGBA2RGB)
        densities = cv2.LUT(rgb, DENSITY_TABLE)
        class_map = warp_image(self.class_map, matrix, cv2.INTER_NEAREST)
        target = self._warp_target(matrix)
        draw, is_typable = rng.random(), self.is_labelled
        if self.labels is not None and self.is_restainable and draw < _IMMUNOSTAIN_PROBABILITY:
            labels = warp_image(self.labels, matrix, cv2.INTER_NEAREST).astype(np.intp)
            densities = simulate_immunostain(densities, target[_FOREGROUND], labels, rng)
            is_typable = False
        else:
            if self.has_all_outlines and draw > 1 - _OVERLAY_PROBABILITY:
                _overlay_mirror_image(densities, target, rng)
                is_typable = False
            densities = jitter_stains(densities, rng)
        if self.labels is not None and rng.random() < _ARTIFACT_PROBABILITY:
            class_map[_add_artifacts(densities, target, rng)] = 0
        tint = rng.uniform(0, 30 if rng.random() < 0.1 else 5, 3)
        glass = (255 - 35 * rng.random() ** 2 - tint).astype(np.float32)
        rgb = degrade_image(stains.convert_density_to_rgb(densities, glass), rng)
        return Crop(rgb, target, class_map * is_typable, is_typable)

    def _warp_target(self, matrix: Array) -> Array:
        target = np.zeros((6, CROP_PX, CROP_PX), np.float32)
        if self.labels is not None:
            planes = warp_image(self.planes, matrix, cv2.INTER_LINEAR)
            target[:_OFFSET_X] = planes.transpose(2, 0, 1) * np.float32(1 / 255)
            offsets = _warp_vectors(self.offsets, matrix).transpose(2, 0, 1)
            target[_OFFSET_X:] = offsets * (self.zoom * OFFSET_STEP_UM)
        return target


def _sample_transform(shape: tuple[int, ...], zoom: float, rng: np.random.Generator) -> Array:
    spread = 0.7 if rng.random() < 0.1 else 0.2
    scales = zoom * np.exp(rng.uniform(-spread, 0.75 * spread) + rng.uniform(-0.1, 0.1, 2))
    size = np.array(shape[1::-1])
    margin = np.minimum(0.3 * CROP_PX * zoom, size / 2)
    return sample_affine_matrix(scales, (margin, size - margin), CROP_PX, rng)


def sample_affine_matrix(
    scales: Array, center_range: tuple[Array, Array], side: int, rng: np.random.Generator
) -> Array:
    """Return a 2 x 3 matrix from a crop of `side` pixels to an image, with random orientation.

    It stretches x and y by `scales`, and maps the crop's center to an (x, y) in `center_range`.
    """
    angle = rng.uniform(0, 2 * np.pi)
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    linear = rotation * scales * [1 - 2 * rng.integers(2), 1]
    return np.column_stack([linear, rng.uniform(*center_range) - linear.sum(1) * side / 2])


def warp_image(image: Array, matrix: Array, interpolation: int, side: int = CROP_PX) -> Array:
    """Return the crop of `side` pixels that `matrix` maps into `image`, reflected at borders."""
    flags = interpolation | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, matrix, (side, side), flags=flags, borderMode=cv2.BORDER_REFLECT)


def _warp_vectors(vectors: Array, matrix: Array) -> Array:
    """Warp a vector field, and transform its vectors by `matrix` and by border reflections."""
    size = np.array(vectors.shape[1::-1], np.float32)
    is_reflected = np.floor((cv2.transform(_PIXEL_GRID, matrix) + 0.5) / size).astype(np.int8) & 1
    warped = warp_image(vectors, matrix, cv2.INTER_NEAREST) * (1 - 2 * is_reflected)
    return cv2.transform(warped.astype(np.float32), np.linalg.inv(matrix[:, :2]))


def jitter_stains(densities: Array, rng: np.random.Generator) -> Array:
    strength = np.exp(rng.uniform(-0.55, 0.35) + rng.normal(0, [0.17, 0.28, 0.2]))
    colors = _STAINS + rng.normal(0, 0.05, (3, 3))
    return cv2.transform(densities, (_UNMIXING * strength @ colors).T)


def _overlay_mirror_image(densities: Array, target: Array, rng: np.random.Generator) -> None:
    """Superimpose the mirrored nuclei on `densities` and `target`, to simulate a thick section."""
    axis = int(rng.integers(2))
    mirrored_densities, mirrored = np.flip(densities, axis), np.flip(target, axis + 1).copy()
    mirrored[_OFFSET_X if axis else _OFFSET_Y] *= -1
    opacity = cv2.GaussianBlur(mirrored[_FOREGROUND], (0, 0), 0.9)[..., None]
    overlap = np.minimum(target[_FOREGROUND], mirrored[_FOREGROUND])
    # The densities of overlapping nuclei are partly additive.
    added = densities * (overlap * np.float32(rng.uniform(0.1, 0.6)))[..., None]
    densities += opacity * (np.maximum(mirrored_densities + added, densities) - densities)
    kernel = np.ones((3, 3))
    contact = cv2.dilate(target[_FOREGROUND], kernel) * cv2.dilate(mirrored[_FOREGROUND], kernel)
    depth = np.abs(target[_DEPTH] - mirrored[_DEPTH])
    # The depth is ambiguous where two centers nearly coincide.
    shared_depth = cv2.dilate(np.minimum(target[_DEPTH], mirrored[_DEPTH]), np.ones((11, 11)))
    np.copyto(target[_WEIGHT:], mirrored[_WEIGHT:], where=mirrored[_DEPTH] > target[_DEPTH])
    target[_FOREGROUND] = np.maximum(target[_FOREGROUND], mirrored[_FOREGROUND])
    target[_DEPTH] = depth
    target[_WEIGHT, contact > 0.25] = 1
    target[_WEIGHT, shared_depth > 0.55] = 0.02


def _add_artifacts(densities: Array, target: Array, rng: np.random.Generator) -> Array:
    """Replace a random half-plane by glass with ink or dust, and return its mask."""
    rows, columns = np.mgrid[:CROP_PX, :CROP_PX] - CROP_PX / 2
    angle = rng.uniform(0, 2 * np.pi)
    distance = rows * np.cos(angle) + columns * np.sin(angle)
    mask: Array = distance > rng.uniform(-CROP_PX, CROP_PX / 4)
    noise = generate_smooth_noise(mask.shape, int(rng.integers(3, 28)), rng)
    opacity = np.clip((noise - rng.uniform(-1, 2.5)) * rng.uniform(0.5, 6), 0, 1)
    ink = _INKS[0 if rng.random() < 0.4 else rng.integers(len(_INKS))] * rng.uniform(0.1, 1.4)
    densities[mask] = opacity[mask][:, None] * ink
    target[:, mask] = np.array([0, 0, 1 / 3, 1, 0, 0])[:, None]
    return mask


def degrade_image(rgb: Array, rng: np.random.Generator) -> Array:
    """Apply random blur or sharpening, noise and JPEG compression to `rgb`."""
    draw = rng.random()
    if draw < 0.25:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.35, 1.1))
    elif draw < 0.5:
        rgb = _sharpen_image(rgb, rng.uniform(0.2, 0.9))
    if rng.random() < 0.12:
        noise = rng.standard_normal(rgb.shape, np.float32) * rng.uniform(1, 6)
        rgb = np.clip(rgb + noise, 0, 255).astype(np.uint8)
    return _compress_jpeg(rgb, rng) if rng.random() < 0.3 else rgb


def simulate_rescan(rgb: Array, rng: np.random.Generator) -> Array:
    """Return `rgb` with the focus, chroma resolution and compression of another scanner."""
    draw = rng.random()
    if draw < 0.45:
        rgb = cv2.GaussianBlur(rgb, (0, 0), rng.uniform(0.4, 0.8))
    elif draw < 0.65:
        rgb = _sharpen_image(rgb, rng.uniform(0.2, 0.8))
    if rng.random() < 0.4:
        ycrcb = cv2.cvtColor(rgb, cv2.COLOR_RGB2YCrCb)
        ycrcb[..., 1:] = cv2.GaussianBlur(ycrcb, (0, 0), rng.uniform(0.7, 2))[..., 1:]
        rgb = cv2.cvtColor(ycrcb, cv2.COLOR_YCrCb2RGB)
    return _compress_jpeg(rgb, rng)


def _sharpen_image(rgb: Array, amount: float) -> Array:
    return cv2.addWeighted(rgb, 1 + amount, cv2.GaussianBlur(rgb, (0, 0), 1), -amount, 0)


def _compress_jpeg(rgb: Array, rng: np.random.Generator) -> Array:
    """Encode and decode `rgb` as 4:2:0 JPEG, with a random offset of the block grid."""
    top, left = rng.integers(8, size=2).tolist()
    padded = cv2.copyMakeBorder(rgb[..., ::-1], top, 0, left, 0, cv2.BORDER_REFLECT)
    jpeg = cv2.imencode(".jpg", padded, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 95))])[1]
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR_RGB))[top:, left:]
