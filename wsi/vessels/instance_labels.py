"""Instance labeling: assignment of the pixels of an evidence image to vessels.

Each core is one vessel, with two exceptions: a core is split where a weak boundary separates its
lumina, and an uncertain core is merged into an adjacent confident one. A vessel includes the
nearest body pixels and the holes that they enclose.
"""

from typing import NamedTuple

import numpy as np

from wsi.imaging import spans
from wsi.imaging.watershed import find_root
from wsi.jit import compile_kernel, compile_step
from wsi.types import Array
from wsi.vessels.evidence import BODY, CONFIDENT_CORE, CORE, NEAR_STAIN, STRONG_STAIN, WALL

MAX_MESHES = 3
"""Maximum number of large holes in one vessel; with more, the stain surrounds other tissue."""
_MIN_MESH_UM2 = 100
# A smaller core is a boundary artifact or debris in a lumen.
_MIN_CORE_UM2 = 8
# The core of a narrow capillary is almost entirely lumen, and seldom has confident pixels.
_MIN_LUMEN_FRACTION = 0.9
# A confident part of a core is a separate vessel if it has this area and lumen area.
_MIN_PART_UM2, _MIN_PART_LUMEN_UM2 = 45, 25
# A border is open if this length and this fraction of it are not near any stain.
_MIN_OPEN_UM, _MIN_OPEN_FRACTION = 8, 0.45
# Maximum 4-connected distance from a vessel's core to its wall.
_MAX_WALL_DISTANCE_UM = 6
# Fractions of a hole's boundary: the minimum that one vessel must cover to include the hole, and
# the minimum of wall for the hole to count as a mesh.
_MIN_OWNER_FRACTION, _MIN_WALL_FRACTION = 0.8, 0.3


class VesselLabels(NamedTuple):
    labels: Array
    coreless_um2: Array
    """Area of strong stain beyond `_MAX_WALL_DISTANCE_UM` from any core, indexed by label."""


def label_vessels(image: Array) -> VesselLabels:
    """Label each vessel of the evidence image `image`, whose border pixels must be zero."""
    labels, body = np.zeros(image.shape, np.int32), spans.find_spans(image, BODY)
    confident, uncertain, label_count = _find_cores(image)
    coreless = np.zeros(label_count, np.int64)
    # Confident cores expand first and absorb adjacent uncertain cores. An isolated uncertain core
    # becomes a vessel.
    for cores, span_labels in (confident, uncertain):
        spans.fill_spans(cores, span_labels * (labels[cores[:, 0], cores[:, 1]] == 0), labels)
        _expand_labels(labels, image, body, coreless)
    root_labels = _join_open_borders(labels, image, body, label_count)
    _fill_lumina(labels, image, label_count)
    return VesselLabels(labels, np.bincount(root_labels, coreless, label_count))


def _find_cores(image: Array) -> tuple[tuple[Array, Array], tuple[Array, Array], int]:
    """Return (spans, labels) of the confident and of the uncertain cores, and the label count."""
    cores, parts = spans.find_components(image, CORE), spans.find_components(image, CONFIDENT_CORE)
    area, part_area = cores.compute_areas(), parts.compute_areas()
    lumen = area - cores.count_matching_pixels(image, WALL)
    part_lumen = part_area - parts.count_matching_pixels(image, WALL)
    core_of_part = np.empty(len(part_area), np.intp)
    core_of_part[parts.component_indices] = cores.get_component_indices(*parts.spans[:, :2].T)

    # A core with several qualifying confident parts is replaced by those parts.
    is_separate_vessel = (part_area >= _MIN_PART_UM2) & (part_lumen >= _MIN_PART_LUMEN_UM2)
    is_split = np.bincount(core_of_part, is_separate_vessel, len(area)) > 1
    has_confident_part = np.bincount(core_of_part, minlength=len(area)) > 0
    is_hollow = lumen >= _MIN_LUMEN_FRACTION * area
    is_retained = (area >= _MIN_CORE_UM2) & ~is_split
    confident = np.r_[
        is_retained & (has_confident_part | is_hollow), is_separate_vessel & is_split[core_of_part]
    ]
    uncertain = np.r_[
        is_retained & ~has_confident_part & ~is_hollow, np.zeros_like(is_separate_vessel)
    ]

    all_spans = np.concatenate([cores.spans, parts.spans])
    span_component = np.concatenate([cores.component_indices, parts.component_indices + len(area)])

    def select_spans(selection: Array) -> tuple[Array, Array]:
        return all_spans[selection[span_component]], span_component[selection[span_component]] + 1

    return select_spans(confident), select_spans(uncertain), len(confident) + 1


@compile_kernel("void(i4[:, ::1], u1[:, ::1], i4[:, ::1], i8[::1])")
def _expand_labels(labels: Array, image: Array, body: Array, coreless: Array) -> None:
    """Expand `labels` in place over the unlabeled body pixels, by breadth-first search."""
    flat_labels, bits, width = labels.ravel(), image.ravel(), labels.shape[1]
    queue = np.empty((body[:, 2] - body[:, 1]).sum(), np.int32)
    start, end = 0, _seed_queue(flat_labels, width, body, queue)
    core_distance = np.ones(len(queue), np.int32)
    while start < end:
        pixel = queue[start]
        distance = 0 if bits[pixel] & CORE else core_distance[start]
        start += 1
        coreless[flat_labels[pixel]] += (
            distance > _MAX_WALL_DISTANCE_UM and bits[pixel] & STRONG_STAIN != 0
        )
        for neighbor in (pixel - width, pixel - 1, pixel + 1, pixel + width):
            if flat_labels[neighbor] == 0 and bits[neighbor] & BODY:
                flat_labels[neighbor] = flat_labels[pixel]
                queue[end] = neighbor
                core_distance[end] = distance + 1
                end += 1


@compile_step
def _seed_queue(flat_labels: Array, width: int, body: Array, queue: Array) -> int:
    """Label and enqueue the unlabeled body pixels adjacent to a label, and return their count."""
    # Branchless compaction: both loops write every pixel and advance the index conditionally.
    unlabeled_count = 0
    for span in range(len(body)):
        first = body[span, 0] * width
        for pixel in range(np.uint64(first + body[span, 1]), np.uint64(first + body[span, 2])):
            queue[np.uint64(unlabeled_count)] = pixel
            unlabeled_count += flat_labels[pixel] == 0
    seed_labels, end = np.empty(unlabeled_count, np.int32), 0
    for pixel in queue[:unlabeled_count]:
        label = (
            flat_labels[pixel - width]
            or flat_labels[pixel - 1]
            or flat_labels[pixel + 1]
            or flat_labels[pixel + width]
        )
        queue[end], seed_labels[end] = pixel, label
        end += label != 0
    for i in range(end):
        flat_labels[queue[i]] = seed_labels[i]
    return end


@compile_kernel("i4[::1](i4[:, ::1], u1[:, ::1], i4[:, ::1], i8)")
def _join_open_borders(labels: Array, image: Array, body: Array, label_count: int) -> Array:
    """Merge adjacent labels with no wall between them, and return the old-to-new label map."""
    parent = np.arange(label_count).astype(np.int32)
    for (first, second), (border_length, unstained_length) in _measure_borders(
        labels, image, body
    ).items():
        if unstained_length >= max(_MIN_OPEN_UM, _MIN_OPEN_FRACTION * border_length):
            parent[find_root(parent, second)] = find_root(parent, first)
    for label in range(label_count):
        parent[label] = find_root(parent, label)
    for span in range(len(body)):
        row = np.uint64(body[span, 0])
        for column in range(np.uint64(body[span, 1]), np.uint64(body[span, 2])):
            labels[row, column] = parent[np.uint32(labels[row, column])]
    return parent


@compile_step
def _measure_borders(
    labels: Array, image: Array, body: Array
) -> dict[tuple[int, int], tuple[int, int]]:
    """Return the total and the unstained border length of each pair of adjacent labels."""
    # The dummy entry lets Numba infer the key and value types.
    lengths, one = {(0, 0): (0, 0)}, np.uint64(1)
    for span in range(len(body)):
        row = np.uint64(body[span, 0])
        for column in range(np.uint64(body[span, 1]), np.uint64(body[span, 2])):
            label = np.int64(labels[row, column])
            for neighbor_label in (labels[row, column + one], labels[row + one, column]):
                if (neighbor_label != label) & (neighbor_label != 0):
                    pair = int(min(label, neighbor_label)), int(max(label, neighbor_label))
                    border_length, unstained_length = lengths.get(pair, (0, 0))
                    lengths[pair] = (
                        border_length + 1,
                        unstained_length + (image[row, column] & NEAR_STAIN == 0),
                    )
    return lengths


def _fill_lumina(labels: Array, image: Array, label_count: int) -> None:
    """Fill the holes of vessels in `labels`.

    The center of a wide lumen is outside the network's receptive field of any wall.
    """
    background = spans.find_components((labels == 0).view(np.uint8), 1)
    # Component 0 is the background around all vessels.
    holes = background.spans[background.component_indices > 0]
    hole = background.component_indices[background.component_indices > 0]
    boundary_pixels, span_indices = _find_boundary_pixels(holes, labels)
    boundary_holes = hole[span_indices]
    # Encode each (hole, label) pair as one integer.
    pairs, lengths = np.unique(
        boundary_holes.astype(np.int64) * label_count + labels.ravel()[boundary_pixels],
        return_counts=True,
    )
    border_length = np.bincount(boundary_holes, minlength=len(background.boxes))
    # A hole bounded by several vessels is assigned to none of them.
    owner_pairs = pairs[lengths > _MIN_OWNER_FRACTION * border_length[pairs // label_count]]
    owner = np.zeros(len(border_length), np.int32)
    owner[owner_pairs // label_count] = owner_pairs % label_count
    wall = np.bincount(
        boundary_holes, image.ravel()[boundary_pixels] & WALL > 0, len(border_length)
    )
    mesh = (wall > _MIN_WALL_FRACTION * border_length) & (
        background.compute_areas() >= _MIN_MESH_UM2
    )
    owner[mesh & (np.bincount(owner, mesh)[owner] > MAX_MESHES)] = 0
    spans.fill_spans(holes, owner[hole], labels)


@compile_kernel("i8[:, ::1](i4[:, ::1], i4[:, ::1])")
def _find_boundary_pixels(holes: Array, labels: Array) -> Array:
    """Return a (2, n) array: each labeled neighbor of a span pixel, and the span's index.

    A pixel is listed once for each side on which it is adjacent.
    """
    flat_labels, width, pixel_count = labels.ravel(), labels.shape[1], 0
    boundary = np.empty((2, 2 * (holes[:, 2] - holes[:, 1] + 1).sum()), np.int64)
    for span in range(len(holes)):
        first = holes[span, 0] * width
        for pixel in range(first + holes[span, 1], first + holes[span, 2]):
            for neighbor in (pixel - width, pixel - 1, pixel + 1, pixel + width):
                if flat_labels[neighbor]:
                    boundary[0, pixel_count] = neighbor
                    boundary[1, pixel_count] = span
                    pixel_count = pixel_count + 1
    return boundary[:, :pixel_count].copy()
