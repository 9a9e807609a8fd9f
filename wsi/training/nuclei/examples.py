"""Training examples and their per-pixel targets."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from wsi.imaging import morphology, watershed
from wsi.imaging.contours import trace_label_outlines
from wsi.nuclei.staining import Stain
from wsi.types import Array

# "merged": touching nuclei may share one outline. "partial": some nuclei have no outline.
OutlineKind = Literal["complete", "merged", "partial"]
# The quantization step of `Targets.center_offsets`.
OFFSET_STEP_UM = 0.1

# An outline with a lower solidity probably encloses several nuclei.
_MIN_SOLIDITY = 0.85
# With "merged" outlines, so does one with a concavity deeper than this fraction of its inradius.
_MAX_CONCAVITY = 0.25
_CONTACT_UM = 1.0
# Class targets are discs of this radius, so that the loss does not depend on nuclear size.
_CLASS_RADIUS_UM = 2.0
# Loss weights as uint8: between nuclei, elsewhere, and inside an outline of low solidity.
_CONTACT_WEIGHT, _DEFAULT_WEIGHT, _CONCAVE_WEIGHT = 255, 85, 20


@dataclass(frozen=True)
class Example:
    """An image at `mpp` µm per pixel, with optional instance labels and classified centers."""

    rgb: Array
    mpp: float
    stain: Stain
    labels: Array | None = None
    """Instance label image; 0 is background."""
    centers: Array = field(default_factory=lambda: np.zeros((0, 3)))
    """Rows of x, y and class index."""
    outline_kind: OutlineKind = "complete"
    source_index: int = 0
    """Index of the table or directory that lists the image."""

    def crop_rows(self, top: int, bottom: int) -> Example:
        """Return the example restricted to pixel rows `top` to `bottom`."""
        y = self.centers[:, 1]
        return replace(
            self,
            rgb=self.rgb[top:bottom],
            labels=None if self.labels is None else self.labels[top:bottom],
            centers=self.centers[(top <= y) & (y < bottom)] - (0, top, 0),
        )

    @property
    def instance_count(self) -> int:
        return 0 if self.labels is None else int(np.count_nonzero(np.unique(self.labels)))


class Targets(NamedTuple):
    """Per-pixel outline targets at the resolution of the example."""

    planes: Array
    """uint8 (y, x, 4): foreground, normalized depth, depth loss weight and annotation mask."""
    center_offsets: Array
    """int16 (y, x, 2): the (x, y) offset to the nucleus centroid, in `OFFSET_STEP_UM`."""


def draw_class_map(example: Example) -> Array:
    """Return a uint8 image with a disc of value class index + 1 at each of `example.centers`."""
    class_map = np.zeros(example.rgb.shape[:2], np.uint8)
    radius_px = round(_CLASS_RADIUS_UM / example.mpp)
    for x, y, class_index in example.centers.astype(int).tolist():
        cv2.circle(class_map, (x, y), radius_px, class_index + 1, cv2.FILLED)
    return class_map


def compute_targets(labels: Array, mpp: float, outline_kind: OutlineKind) -> Targets:
    """Compute the targets of the instance label image `labels`, at `mpp` µm per pixel."""
    labels = np.pad(labels, 1, mode="edge")
    depth = np.zeros(labels.shape, np.float32)
    offsets = np.zeros((*labels.shape, 2), np.int16)
    weight = np.where(_find_contacts(labels, mpp), _CONTACT_WEIGHT, _DEFAULT_WEIGHT)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        window = tuple(slice(max(side.start - 1, 0), side.stop + 1) for side in box)
        mask = labels[window] == label
        distance = morphology.compute_distance_transform(mask)
        depth[window][mask] = distance[mask] / distance.max()
        pixels = np.argwhere(mask)[:, ::-1]
        offsets[window][mask] = np.rint((pixels.mean(0) - pixels) * mpp / OFFSET_STEP_UM)
        outlines, _ = cv2.findContours(
            mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE
        )
        outline = max(outlines, key=len)
        max_concavity_px = max(_MAX_CONCAVITY * distance.max(), 1)
        if outline_kind == "merged" and _measure_concavity(outline) > max_concavity_px:
            weight[window][mask] = 0
        elif not _is_solid(outline):
            weight[window][mask] = _CONCAVE_WEIGHT
    annotated = np.ones(labels.shape, np.uint8)
    if outline_kind == "partial":
        annotated = cv2.dilate((labels > 0).view(np.uint8), _create_contact_kernel(mpp))
    planes = np.dstack(
        [(labels > 0) * 255, np.rint(depth * 255), weight * annotated, annotated * 255]
    )
    return Targets(np.ascontiguousarray(planes[1:-1, 1:-1], np.uint8), offsets[1:-1, 1:-1].copy())


def _create_contact_kernel(mpp: float) -> Array:
    return np.ones((2 * round(_CONTACT_UM / mpp) + 1,) * 2, np.uint8)


def _find_contacts(labels: Array, mpp: float) -> Array:
    """Return the mask of pixels within `_CONTACT_UM` of two different instances."""
    kernel, values = _create_contact_kernel(mpp), labels.astype(np.float32)
    highest = cv2.dilate(values, kernel)
    lowest = cv2.erode(np.where(labels > 0, values, values.max()), kernel)
    return np.greater(highest, lowest)


def _measure_concavity(outline: Array) -> float:
    """Return the largest distance in px from a point of `outline` to its convex hull."""
    hull = cv2.convexHull(outline)
    points = outline[::2, 0].tolist()
    return max(cv2.pointPolygonTest(hull, point, measureDist=True) for point in points)


def _is_solid(outline: Array) -> bool:
    points = outline.astype(np.float32)
    area, hull_area = cv2.contourArea(points), cv2.contourArea(cv2.convexHull(points))
    return area + 1 >= _MIN_SOLIDITY * (hull_area + 1)


def find_isolated_outlines(labels: Array) -> list[Array]:
    """Return the outlines of solid instances that touch no other instance and no image border."""
    labels = labels.astype(np.int32)
    label_count = int(labels.max())
    boxes = watershed.compute_label_boxes(labels, label_count)
    border = np.pad(np.zeros(np.subtract(labels.shape, 2), np.bool_), 1, constant_values=True)
    # With mpp=_CONTACT_UM, the contact radius is one pixel.
    touching = np.unique(labels[border | _find_contacts(labels, mpp=_CONTACT_UM)])
    points, offsets = trace_label_outlines(labels, boxes)
    isolated = np.setdiff1d(np.arange(1, label_count + 1), touching)
    outlines = [points[offsets[label - 1] : offsets[label]] for label in isolated]
    return [outline for outline in outlines if len(outline) >= 16 and _is_solid(outline)]
