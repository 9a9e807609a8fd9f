"""Training examples at 1 µm per pixel, and their random augmented crops."""

from typing import NamedTuple

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.types import Array
from wsi.vessels import staining

CROP = 128
UNKNOWN = -1
WEIGHT_STEP = 1 / 16
# Half the width of the gap between the cores of two adjacent vessels.
_BOUNDARY_RADIUS_UM = 2.3
_SMALL_VESSEL_UM2 = 400


class Example(NamedTuple):
    amounts: Array
    targets: Array
    """Four bytes per pixel: body, core, the loss weight of both, and that of `foreign`."""
    is_nonvascular: bool
    """Whether the stain marks something other than vessels."""
    is_real: bool = False


def create_vessel_example(amounts: Array, labels: Array) -> Example:
    """Return the example for `labels`: positive on vessels, 0 on background, or `UNKNOWN`."""
    known, labels = labels != UNKNOWN, labels.clip(0).astype(np.uint16)
    # Dilate thin vessels, which the network's 2 µm output pixels could not represent.
    thin = labels * ~morphology.dilate_mask(morphology.open_mask(labels > 0, 1.5), 1)
    labels = np.where(labels, labels, cv2.dilate(thin, morphology.make_disk(1)))
    body, footprint = labels > 0, morphology.make_disk(_BOUNDARY_RADIUS_UM)
    # Unsigned negation turns the local minimum label into the maximum, and keeps the background 0.
    max_label, min_label = cv2.dilate(labels, footprint), -cv2.dilate(-labels, footprint)
    boundary = max_label != min_label
    # Weight small vessels and small false positives more, since each changes the count by one.
    size_weight = np.sqrt(_SMALL_VESSEL_UM2 / np.bincount(labels.ravel()).clip(20)).clip(0.7, 4)
    stained = _threshold_dab(amounts)
    # Weight the rim more: a gap there splits a vessel in two, and a gap in the interior does not.
    rim = ~morphology.erode_mask(body, 4)
    body_weight = np.maximum(size_weight[labels], 1.5 * rim)
    weight = np.where(body, body_weight, 0.7 + 1.3 * stained) + 3 * boundary
    planes = (
        255 * body,
        255 * (body & ~boundary),
        weight * known / WEIGHT_STEP,
        stained / WEIGHT_STEP,
    )
    return Example(amounts, np.dstack(planes).astype(np.uint8), False)


def create_nonvascular_example(amounts: Array) -> Example:
    """Return an example of nonvascular stain, in which only unstained tissue has vessel targets."""
    stained = _threshold_dab(amounts)
    zeros, unstained = np.zeros_like(stained), ~morphology.dilate_mask(stained, 10)
    planes = zeros, zeros, 0.5 * unstained / WEIGHT_STEP, stained / WEIGHT_STEP
    return Example(amounts, np.dstack(planes).astype(np.uint8), True)


def _threshold_dab(amounts: Array) -> Array:
    return amounts[..., 0] > staining.encode_amount(0.3)


def sample_crop(example: Example, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return amounts at 1 µm and targets at 2 µm, with random rotation, scale and intensity."""
    angle = np.pi / 2 * (rng.integers(4) + rng.random() * (rng.random() < 0.7))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    rotation *= np.exp(rng.normal(0, 0.13) + rng.normal(0, 0.05, 2)) * (rng.choice([-1, 1]), 1)
    size = np.array(example.amounts.shape[1::-1])
    margin = np.minimum(0.4 * CROP, size / 2)
    center = rng.uniform(margin, size - margin)
    warp = np.c_[rotation, center - rotation @ (CROP / 2, CROP / 2)]
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    amounts, targets = (
        cv2.warpAffine(image, warp, (CROP, CROP), flags=flags) for image in example[:2]
    )
    if rng.random() < 0.3:
        # Simulate differences in sharpness between scanners.
        blurred, amount = cv2.GaussianBlur(amounts, (5, 5), 1), rng.uniform(-0.7, 0.9)
        amounts = cv2.addWeighted(amounts, 1 - amount, blurred, amount, 0)
    multiples = staining.decode_amount(np.arange(256))[:, None]
    table = staining.encode_amount(
        multiples ** np.exp(rng.normal(0, 0.1, 2)) * np.exp(rng.normal(0, (0.24, 0.35)))
    )
    return cv2.LUT(amounts, table[None]), staining.downsample_by_two(targets)


def replace_counterstain(donor: Array, amounts: Array) -> Array:
    """Return the DAB of `amounts` with the counterstain of `donor`.

    This prevents the network from inferring the marker from a slide's counterstain.
    """
    dab = amounts[..., 0]
    return np.dstack([dab, np.minimum(donor[..., 1], 255 - cv2.add(dab, dab))])
