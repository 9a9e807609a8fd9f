"""The twelve features of each half-overlapping subimage (Mete et al. 2009), and their SVM.

In feature names, p is pericytes (red), e is endothelium (brown) and w is white. Γ of two colors,
such as `gamma_pe`, counts the pixels of the second color within the dilation of the first.
"""

from collections.abc import Mapping

import cv2
import numpy as np

from wsi.jit import compile_kernel, compile_step
from wsi.types import Array
from wsi.vessels.colors import BLUE, BROWN, RED, WHITE

SIZE, STRIDE = 300, 150
FEATURES = (
    *("area_p", "area_e", "area_white", "area_blue", "circularity_p"),
    *("gamma_pe", "gamma_ep", "gamma_ew", "gamma_pe_per_p", "gamma_pe_per_e"),
    *("fractal_p", "fractal_e"),
)
RED_FEATURES = tuple(name for name in FEATURES if "_p" in name or name == "gamma_ep")
# For the four areas and the three Γ: the pixel's class, and the class whose dilation contains it.
_PAIRS_WITHOUT_RED = (BROWN, BROWN), (WHITE, WHITE), (BLUE, BLUE), (WHITE, BROWN)
_PAIRS = np.array([*_PAIRS_WITHOUT_RED, (RED, RED), (BROWN, RED), (RED, BROWN)], np.uint8)
_DILATION_PX = 2
# Box sizes in counting order: each is pooled from an earlier one.
_BOX_SIZES = (2, 4, 8, 16, 32, 64, 128, 3, 6, 12)


def compute_subimage_features(classes: Array, corners: Array, *, red: bool = True) -> Array:
    """Return a row of `FEATURES` for each top-left (row, column) of `corners` in `classes`.

    `classes` must be denoised, and `corners` must differ by multiples of `STRIDE`. If `red` is
    false, `RED_FEATURES` are NaN.
    """
    if not len(corners):
        return np.empty((0, len(FEATURES)))
    origin = corners.min(0)
    cells = np.ascontiguousarray((corners - origin) // STRIDE)
    classes, origin = _pad_for_dilation(classes, origin, corners.max(0) + SIZE)
    area_e, white, blue, ew, area_p, pe, ep = _compute_areas(classes, origin, cells, red).T
    boxes = _count_boxes(classes, origin[0], origin[1], cells)
    fractal_p, fractal_e = fit_box_dimension(boxes, _BOX_SIZES).T
    circularity = np.zeros(len(corners))
    for i in np.flatnonzero(area_p):
        row, column = origin + STRIDE * cells[i]
        circularity[i] = compute_mean_circularity(
            classes[row : row + SIZE, column : column + SIZE] & RED
        )
    per_p, per_e = pe / np.maximum(area_p, 1), pe / np.maximum(area_e, 1)
    areas, gammas = (area_p, area_e, white, blue), (pe, ep, ew, per_p, per_e)
    out = np.column_stack([*areas, circularity, *gammas, fractal_p, fractal_e])
    if not red:
        out[:, [FEATURES.index(name) for name in RED_FEATURES]] = np.nan
    return out


def fit_box_dimension(counts: Array, sizes: tuple[int, ...]) -> Array:
    """Fit the slope of log `counts` against log 1/`sizes` on the last axis; 0 if empty."""
    scale = np.log(sizes).mean() - np.log(sizes)
    return (np.log(np.maximum(counts, 1)) * scale).sum(-1) / (scale**2).sum()


def compute_mean_circularity(mask: Array) -> float:
    """Return the area-weighted mean of 4πA/P² over the regions of `mask`.

    Regions are 8-connected, and P is Crofton's perimeter.
    """
    count, labels = cv2.connectedComponents(mask, connectivity=8, ltype=cv2.CV_16U)
    area, straight, diagonal = _count_intercepts(labels, count)[1:].T
    perimeter = np.pi / 4 * (straight + diagonal / np.sqrt(2))
    return float(np.average(np.minimum(4 * np.pi * area / perimeter**2, 1), weights=area))


@compile_kernel("i8[:, ::1](u2[:, ::1], i8)")
def _count_intercepts(labels: Array, count: int) -> Array:
    """Return each label's area and its numbers of axis-aligned and diagonal intercepts."""
    height, width = labels.shape
    out = np.zeros((count, 3), np.int64)
    for y in range(height):
        for x in range(width):
            label = labels[y, x]
            if label:
                top, left, right = y == 0, x == 0, x == width - 1
                out[label, 0] += 1
                out[label, 1] += (top or not labels[y - 1, x]) + (left or not labels[y, x - 1])
                out[label, 2] += top or left or not labels[y - 1, x - 1]
                out[label, 2] += top or right or not labels[y - 1, x + 1]
    return out


def _pad_for_dilation(classes: Array, origin: Array, end: Array) -> tuple[Array, Array]:
    """Return `classes` as a contiguous image with a dilation margin, and the adjusted `origin`."""
    if min(*origin, *(classes.shape - end)) >= _DILATION_PX:
        return np.ascontiguousarray(classes), origin
    padded = cv2.copyMakeBorder(classes, *[_DILATION_PX] * 4, cv2.BORDER_CONSTANT)
    return padded, origin + _DILATION_PX


def _compute_areas(classes: Array, origin: Array, cells: Array, red: bool) -> Array:
    """Return the areas and Γ of each subimage, as sums over its four stride-sized cells."""
    rows, columns = cells.max(0) + 2
    sums = np.zeros((rows, columns, len(_PAIRS)), np.int64)
    (top, left), width = origin - _DILATION_PX, classes.shape[1]
    pair_count = len(_PAIRS if red else _PAIRS_WITHOUT_RED)
    _count_cells(classes.ravel(), top * width + left, width, pair_count, sums)
    subimage_sums = sums[:-1, :-1] + sums[1:, :-1] + sums[:-1, 1:] + sums[1:, 1:]
    return subimage_sums[cells[:, 0], cells[:, 1]]


@compile_step
def _count_pairs(pixels: Array, dilated: Array, bit: int, dilated_bit: int, totals: Array) -> None:
    for x in range(len(totals)):
        totals[x] += np.uint8(
            (pixels[x] & np.uint8(bit) != 0) & (dilated[x] & np.uint8(dilated_bit) != 0)
        )


@compile_step
def _combine_five_rows(a: Array, b: Array, c: Array, d: Array, e: Array, out: Array) -> None:
    for x in range(len(out)):
        out[x] = a[x] | b[x] | c[x] | d[x] | e[x]


@compile_kernel("void(u1[::1], i8, i8, i8, i8[:, :, ::1])")
def _count_cells(padded: Array, start: int, row_length: int, pair_count: int, sums: Array) -> None:
    width = sums.shape[1] * STRIDE
    column_union, dilated = np.empty(width + 4, np.uint8), np.empty(width, np.uint8)
    for row in range(sums.shape[0]):
        totals = np.zeros((len(_PAIRS), width), np.uint8)
        for y in range(row * STRIDE, (row + 1) * STRIDE):
            # The bitwise OR over a 5 x 5 window dilates all classes at once.
            rows, stride = padded[start + y * row_length :], row_length
            _combine_five_rows(
                rows,
                rows[stride:],
                rows[2 * stride :],
                rows[3 * stride :],
                rows[4 * stride :],
                column_union,
            )
            _combine_five_rows(
                column_union,
                column_union[1:],
                column_union[2:],
                column_union[3:],
                column_union[4:],
                dilated,
            )
            for k in range(pair_count):
                _count_pairs(rows[2 * stride + 2 :], dilated, _PAIRS[k, 0], _PAIRS[k, 1], totals[k])
        for k in range(pair_count):
            for column in range(sums.shape[1]):
                sums[row, column, k] = totals[k, column * STRIDE : (column + 1) * STRIDE].sum()


@compile_step
def _pool_2x2(boxes: Array, top: int, left: int, height: int, width: int) -> Array:
    """Return the bitwise OR of each 2 x 2 block of a window, including partial edge blocks."""
    out = np.empty(((height + 1) // 2, (width + 1) // 2), np.uint8)
    for y in range(len(out)):
        upper = boxes[top + 2 * y, left:]
        lower = boxes[top + min(2 * y + 1, height - 1), left:]
        line = out[y]
        for x in range(width // 2):
            line[x] = upper[2 * x] | upper[2 * x + 1] | lower[2 * x] | lower[2 * x + 1]
        if width % 2:
            line[-1] = upper[width - 1] | lower[width - 1]
    return out


@compile_step
def _pool_3x3(classes: Array, top: int, left: int, height: int, width: int) -> Array:
    """Return the bitwise OR of each 3 x 3 block of a window."""
    out, column_union = np.empty((height // 3, width // 3), np.uint8), np.empty(width, np.uint8)
    for y in range(len(out)):
        row, line = top + 3 * y, out[y]
        a, b, c = classes[row, left:], classes[row + 1, left:], classes[row + 2, left:]
        for x in range(len(column_union)):
            column_union[x] = a[x] | b[x] | c[x]
        for x in range(len(line)):
            line[x] = column_union[3 * x] | column_union[3 * x + 1] | column_union[3 * x + 2]
    return out


@compile_step
def _count_occupied_boxes(boxes: Array) -> tuple[int, int]:
    """Return the numbers of the flat `boxes` that contain red and that contain brown."""
    red = brown = np.int32(0)
    for i in range(len(boxes)):
        red, brown = np.int32(red + (boxes[i] & RED)), np.int32(brown + (boxes[i] & BROWN))
    return int(red) // RED, int(brown) // BROWN


@compile_step
def _count_shared_boxes(boxes: Array, step: int, cells: Array, counts: Array) -> None:
    """Add to `counts` each subimage's red and brown `boxes`, of which `step` span a stride."""
    totals = np.zeros((2, len(boxes) // step, boxes.shape[1]), np.uint8)
    for y in range(len(boxes)):
        line, red, brown = boxes[y], totals[0, y // step], totals[1, y // step]
        for x in range(len(line)):
            red[x] += line[x] & RED != 0
            brown[x] += line[x] & BROWN != 0
    for i in range(len(cells)):
        for color in range(2):
            for row in range(cells[i, 0], cells[i, 0] + 2):
                left = cells[i, 1] * step
                counts[i, color] += totals[color, row, left : left + 2 * step].sum()


@compile_kernel("i8[:, :, ::1](u1[:, ::1], i8, i8, i8[:, ::1])")
def _count_boxes(classes: Array, row: int, column: int, cells: Array) -> Array:
    """Return box counts with the axes (subimage, red or brown, size).

    Boxes of 2, 3 and 6 px divide the stride, so they are pooled and counted once for all subimages.
    """
    counts, zero = np.zeros((len(cells), 2, len(_BOX_SIZES)), np.int64), np.int64(0)
    height, width = cells[:, 0].max() * STRIDE + SIZE, cells[:, 1].max() * STRIDE + SIZE
    boxes_2px = _pool_2x2(classes, row, column, height, width)
    boxes_3px = _pool_3x3(classes, row, column, height, width)
    boxes_6px = _pool_2x2(boxes_3px, zero, zero, height // 3, width // 3)
    for shared_boxes, k in (boxes_2px, 0), (boxes_3px, 7), (boxes_6px, 8):
        _count_shared_boxes(shared_boxes, STRIDE // _BOX_SIZES[k], cells, counts[:, :, k])
    for i in range(len(cells)):
        for boxes, first, stop in (boxes_2px, 1, 7), (boxes_6px, 9, 10):
            step = STRIDE // _BOX_SIZES[first - 1]
            top, left, side = cells[i, 0] * step, cells[i, 1] * step, 2 * step
            for k in range(first, stop):
                boxes = _pool_2x2(boxes, top, left, side, side)
                top, left, side = zero, zero, len(boxes)
                counts[i, 0, k], counts[i, 1, k] = _count_occupied_boxes(boxes.ravel())
    return counts


def predict_angiogenesis(arrays: Mapping[str, Array], features: Array) -> Array:
    """Return the probability of angiogenesis for each row of `features`.

    The sums avoid BLAS, so that a row's value is independent of the other rows.
    """
    gamma, intercept, slope, shift = arrays["constants"]
    scaled = features * arrays["scale"] + arrays["offset"]
    distances = ((scaled[:, None] - arrays["vectors"]) ** 2).sum(-1)
    decision = (np.exp(-gamma * distances) * arrays["weights"]).sum(-1) + intercept
    return 1 / (1 + np.exp(np.minimum(slope * decision + shift, 500)))
