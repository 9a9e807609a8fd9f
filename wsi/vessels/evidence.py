"""The evidence image: per-pixel bit flags from the vessel network and the stain, at 1 µm."""

import cv2
import numpy as np

from wsi.imaging import morphology
from wsi.imaging.boxes import Box
from wsi.jit import compile_kernel, compile_step
from wsi.models import Model, runtime
from wsi.types import Array
from wsi.vessels.colors import RED
from wsi.vessels.parameters import VesselParameters
from wsi.vessels.staining import decode_amount, downsample_by_two, encode_amount

OUTPUTS = "body", "core", "foreign"
LOGIT_STEP = 1 / 12
STRIDE, CONTEXT_PX = 16, 48
STAIN_NETWORK_KEY = "stain_onnx"
"""Key of the base network in an adapted model's arrays. It predicts the `foreign` output."""

# Bit flags of the evidence image.
BODY = 1
"""A vessel's wall or lumen."""
CORE = 2
"""The body, excluding a boundary strip wherever two vessels touch."""
WALL = 4
"""The stained part of the body."""
NEAR_RED = 8
STRONG_STAIN = 16
"""DAB above 0.75 of the reference wall density."""
NONVASCULAR = 32
"""Stain in the pattern of cells, nuclei or sheets."""
NEAR_STAIN = 64
CONFIDENT_CORE = 128
"""Core pixels whose predicted odds exceed about 3:1."""

_ZERO_LOGIT, _CONFIDENT_LOGIT = 128, 128 + round(np.log(3.2) / LOGIT_STEP)
_CELL_PX = 4
_RED_RADIUS_UM = 2.3
_PEAK_WINDOW = np.ones((5, 5), np.uint8)
_STRONG_LEVEL, _VISIBLE_LEVEL = int(encode_amount(0.75)), int(encode_amount(0.3))


def compute_input_box(box: Box) -> Box:
    """Return the input box that makes the network's output on `box` independent of tiling."""
    return box.expand(1).align_to_grid(STRIDE).expand(CONTEXT_PX)


def predict_logits(amounts: Array, model: Model, mask: Array | None = None) -> list[Array]:
    """Return a logit image for each of `OUTPUTS`, which is undefined outside the boolean `mask`.

    `amounts` is the result of `Staining.compute_amounts` on a box from `compute_input_box`.
    """
    if mask is not None:
        # Upsampling blends adjacent cells.
        mask = morphology.dilate_mask(morphology.pool_mask(mask, _CELL_PX), 1.5)
    logits = _run_network(amounts, model, mask)
    if STAIN_NETWORK_KEY in model.arrays:
        stain_model = Model(
            model.card, {"onnx": model.arrays[STAIN_NETWORK_KEY]}, f"{model.digest} judge"
        )
        logits[-1] = _run_network(amounts, stain_model, mask)[-1]
    return logits


def _run_network(amounts: Array, model: Model, cell_mask: Array | None) -> list[Array]:
    height, width = amounts.shape[:2]
    cells = runtime.run_network(model, amounts.reshape(height, width // 2, 4), cell_mask)[0]
    planes = np.empty((len(OUTPUTS), height // 2, width // 2), np.uint8)
    _shuffle_pixels(cells, planes)
    return [upsample_by_two(logits) for logits in planes]


def predict_field_logits(amounts: Array, model: Model) -> list[Array]:
    """Return a logit image for each of `OUTPUTS`, for `amounts` of any size padded with glass."""
    field = Box.from_shape(amounts.shape)
    frame = compute_input_box(field)
    padded = np.zeros((*frame.shape, 2), np.uint8)
    padded[field.get_relative_slices(frame)] = amounts
    return [logits[field.get_relative_slices(frame)] for logits in predict_logits(padded, model)]


def compute_evidence(amounts: Array, logits: list[Array], parameters: VesselParameters) -> Array:
    """Return the evidence image for the stain `amounts` and the network's `logits`."""
    dab = cv2.extractChannel(amounts, 0)
    # A wall ends where DAB falls to `edge_share` of the local peak, independent of the peak's
    # height.
    wall_thresholds = encode_amount(
        np.maximum(parameters.edge_share * decode_amount(np.arange(256)), parameters.wall_share)
    )
    peak, image = cv2.dilate(dab, _PEAK_WINDOW), np.empty(dab.shape, np.uint8)
    _combine_flags(
        *(array.ravel() for array in (*logits, dab, peak, cv2.LUT(peak, wall_thresholds), image))
    )
    return image


def mark_red_neighbors(image: Array, classes: Array) -> None:
    """Set `NEAR_RED` in `image` from the color `classes`, which are at 0.5 µm per pixel."""
    # Red inside a wall is dense DAB.
    red = (downsample_by_two(classes & RED) > RED // 2) & (image & WALL == 0)
    image |= morphology.dilate_mask(red, _RED_RADIUS_UM) * np.uint8(NEAR_RED)


@compile_kernel("void(u1[:, :, ::1], u1[:, :, ::1])")
def _shuffle_pixels(cells: Array, planes: Array) -> None:
    """Rearrange each cell's four channels of an output into 2 x 2 pixels of its plane."""
    for output in range(len(planes)):
        for y in range(planes.shape[1]):
            source, row = cells[y // 2], planes[output, y]
            channel = 4 * output + 2 * (y % 2)
            for x in range(len(source)):
                row[2 * x], row[2 * x + 1] = source[x, channel], source[x, channel + 1]


@compile_kernel("u1[:, ::1](u1[:, ::1])")
def upsample_by_two(image: Array) -> Array:
    """Return the bilinear upsampling of `image`, rounded as by the slower `cv2.resize` on x86."""
    height, width = image.shape
    out, rows = np.empty((2 * height, 2 * width), np.uint8), np.empty((2, 2 * width), np.uint16)
    _upsample_row(image[0], rows[1])
    for y in range(height + 1):
        upper, lower = rows[(y + 1) % 2], rows[y % 2]
        _upsample_row(image[min(y, height - 1)], lower)
        if y > 0:
            _blend_rows(upper, lower, out[2 * y - 1])
        if y < height:
            _blend_rows(lower, upper, out[2 * y])
    return out


@compile_step
def _upsample_row(row: Array, out: Array) -> None:
    """Write four times the interpolated values of `row` to `out`."""
    out[0], out[-1], inner = 4 * row[0], 4 * row[-1], out[1:]
    for x in range(len(row) - 1):
        inner[2 * x], inner[2 * x + 1] = 3 * row[x] + row[x + 1], row[x] + 3 * row[x + 1]


@compile_step
def _blend_rows(near: Array, far: Array, out: Array) -> None:
    for x in range(len(out)):
        out[x] = np.uint16((np.uint16(3 * near[x]) >> 2) + (far[x] >> 2) + 2) >> 2


@compile_kernel("void(u1[::1], u1[::1], u1[::1], u1[::1], u1[::1], u1[::1], u1[::1])")
def _combine_flags(
    body: Array,
    core: Array,
    nonvascular: Array,
    dab: Array,
    peak: Array,
    wall_threshold: Array,
    out: Array,
) -> None:
    for i in range(len(out)):
        inside = body[i] > _ZERO_LOGIT
        wall, strong = inside & (dab[i] > wall_threshold[i]), dab[i] > _STRONG_LEVEL
        out[i] = (
            BODY * inside
            + CORE * (inside & (core[i] > _ZERO_LOGIT))
            + CONFIDENT_CORE * (inside & (core[i] > _CONFIDENT_LOGIT))
            + WALL * wall
            + STRONG_STAIN * strong
            + NONVASCULAR * ((wall | (strong & (not inside))) & (nonvascular[i] > _ZERO_LOGIT))
            + NEAR_STAIN * (peak[i] > _VISIBLE_LEVEL)
        )
