"""A rigid pose for each tissue fragment, since fragments drift apart when a section is mounted."""

from dataclasses import replace

import cv2
import numpy as np
from scipy import fft

from wsi.imaging import morphology
from wsi.registration import deformation, matching, smoothing
from wsi.registration.descriptors import compute_descriptors, get_pixel_positions
from wsi.registration.section import TISSUE, Section
from wsi.registration.transform import Transform, apply_affine
from wsi.types import Array

NODE_COUNT, CELL_PX = 48, 4
# Block matching corrects smaller errors.
_MIN_MISPLACEMENT_PX = 4
_ANGLES_DEGREES = range(-60, 61, 5)
_MAX_SHIFT_FRACTION = 0.33
# The smallest disk as a fraction of the tissue, and the extent of a fragment around its disk.
_MIN_AREA_FRACTION, _MAX_DISK_RADII = 0.01, 2.5
_MAX_FRAGMENTS = 12
_MIN_GLASS_BORDER_FRACTION = 0.5
# A pose counts if it is this many times better than any that is over `_PEAK_RADIUS_PX` away.
_MIN_PEAK_RATIO, _PEAK_RADIUS_PX = 1.25, 8


def align_fragments(fixed: Section, moving: Section, transform: Transform) -> Transform | None:
    """Return `transform` with each misplaced fragment at its best pose, or None if none is."""
    transform = deformation.subdivide_grid(transform, NODE_COUNT)
    samples = matching.sample_fixed(fixed, transform, CELL_PX)
    is_tissue, is_scanned = samples[..., TISSUE] > 0.5, samples[..., -1] > 0.5
    labels = label_fragments(is_tissue & is_scanned)
    masks = [labels == label for label in range(1, labels.max() + 1)]
    is_detached = [_is_detached(mask, is_scanned & ~is_tissue) for mask in masks]
    if len(masks) < 2 or not any(is_detached):
        return None
    poses = _find_fragment_poses(compute_descriptors(samples), masks, moving, transform)
    nodes = get_pixel_positions(transform.displacements.shape[:2], 1)
    targets, weights = transform.displacements.copy(), np.zeros(nodes.shape[:2])
    has_drift = False
    for mask, pose, can_drift in zip(masks, poses, is_detached, strict=True):
        is_inside = _compute_cell_coverage(mask) > 0.5
        if pose is not None and is_inside.any():
            weights[is_inside] = 1
            offsets = (apply_affine(pose, nodes) - nodes)[is_inside]
            distances = np.linalg.norm(offsets - targets[is_inside], axis=1)
            if distances.mean() * CELL_PX > _MIN_MISPLACEMENT_PX:
                targets[is_inside], has_drift = offsets, has_drift or can_drift
    if not has_drift:
        return None
    field = smoothing.interpolate_field(targets, weights, _compute_cell_coverage(labels > 0))
    return replace(transform, displacements=field)


def _is_detached(mask: Array, is_glass: Array) -> bool:
    """Return whether enough of the border of `mask` is glass for it to move on its own."""
    border = morphology.dilate_mask(mask, 1) & ~mask
    return bool((border & is_glass).sum() > _MIN_GLASS_BORDER_FRACTION * border.sum())


def _compute_cell_coverage(mask: Array) -> Array:
    return mask.reshape(len(mask) // CELL_PX, CELL_PX, -1, CELL_PX).mean((1, 3))


def label_fragments(tissue: Array) -> Array:
    """Return a label image that divides the mask `tissue` among its largest inscribed disks.

    Connected components would not separate the fragments that touch.
    """
    distances = morphology.compute_distance_transform(np.pad(tissue, 1))[1:-1, 1:-1]
    positions = get_pixel_positions((tissue.shape[0], tissue.shape[1]), 1)
    min_radius = np.sqrt(_MIN_AREA_FRACTION * tissue.sum() / np.pi)
    labels, nearest = np.zeros(tissue.shape, np.int32), np.full(tissue.shape, _MAX_DISK_RADII)
    for label in range(1, _MAX_FRAGMENTS + 1):
        center = np.unravel_index(distances.argmax(), distances.shape)
        if (radius := distances[center]) <= min_radius:
            break
        offsets = np.linalg.norm(positions - positions[center], axis=2)
        labels[tissue & (offsets / radius < nearest)] = label
        nearest = np.minimum(nearest, offsets / radius)
        distances[offsets < radius + distances] = 0
    return labels


def _find_fragment_poses(
    descriptors: Array, masks: list[Array], moving: Section, transform: Transform
) -> list[Array | None]:
    """Return for each of `masks` the rigid map in grid cells that best matches `moving`."""
    radius = int(_MAX_SHIFT_FRACTION * np.sqrt(masks[0].size))
    shape = [fft.next_fast_len(side + 2 * radius, True) for side in masks[0].shape]
    spectra = np.stack(
        [fft.rfft2(descriptors * morphology.dilate_mask(mask, 2), shape).conj() for mask in masks]
    )
    positions = (get_pixel_positions((shape[0], shape[1]), 1) + 0.5 - radius) / CELL_PX - 0.5
    rotations, correlations = [], []
    for angle in _ANGLES_DEGREES:
        center = np.subtract(transform.displacements.shape[1::-1], 1) / 2
        rotation = np.vstack([cv2.getRotationMatrix2D(center, angle, 1), (0, 0, 1)])
        samples = moving.sample_channels(
            transform.grid_to_moving @ rotation, positions, 1 / CELL_PX
        )
        products = np.einsum("fcyx,cyx->fyx", spectra, fft.rfft2(compute_descriptors(samples)))
        rotations.append(rotation)
        correlations.append(fft.irfft2(products, shape)[:, : 2 * radius + 1, : 2 * radius + 1])
    return [
        _select_pose(volume, np.array(rotations), np.argwhere(mask).mean(0)[::-1] / CELL_PX)
        for volume, mask in zip(np.stack(correlations, 1), masks, strict=True)
    ]


def _select_pose(correlations: Array, rotations: Array, centroid: Array) -> Array | None:
    """Return the pose at the peak of the (angle, y, x) `correlations`, if that is distinct."""
    shifts = (get_pixel_positions(correlations.shape[1:], 1) - len(correlations[0]) // 2) / CELL_PX
    destinations = np.stack([apply_affine(rotation, shifts + centroid) for rotation in rotations])
    peak = np.unravel_index(correlations.argmax(), correlations.shape)
    is_far = np.linalg.norm(destinations - destinations[peak], axis=3) > _PEAK_RADIUS_PX / CELL_PX
    if correlations[peak] <= _MIN_PEAK_RATIO * correlations.max(where=is_far, initial=0):
        return None
    translation = np.eye(3)
    translation[:2, 2] = shifts[peak[1:]]
    return rotations[peak[0]] @ translation
