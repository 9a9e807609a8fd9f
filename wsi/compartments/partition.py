"""From the class scores of a grid of cells to polygons that partition the tissue."""

from collections.abc import Sequence

import contourpy
import cv2
import numpy as np
import shapely

from wsi.imaging.polygons import extract_polygons
from wsi.types import Array


def smooth_planes(planes: Array, tissue: Array, sigma_cells: float) -> Array:
    """Return the Gaussian mean of each of the (plane, row, column) `planes`, over the tissue.

    `tissue` is the fraction of each cell. Cells with glass weigh little, as few are annotated.
    The mean also extends into the cells around the tissue, between which outlines interpolate.
    """

    def blur_plane(plane: Array) -> Array:
        return cv2.GaussianBlur(plane, (0, 0), sigma_cells, borderType=cv2.BORDER_CONSTANT)

    weights = tissue**4
    totals = np.maximum(blur_plane(weights), 1e-35)
    return np.stack([blur_plane(plane * weights) / totals for plane in planes])


def _trace_positive_area(field: Array, cell_px: Sequence[float]) -> shapely.Geometry:
    """Return the area where `field`, interpolated between the cell centers, is positive."""
    padded = np.pad(field, 1, "edge")
    y, x = ((np.arange(n) - 0.5) * size for n, size in zip(padded.shape, cell_px, strict=True))
    generator = contourpy.contour_generator(x, y, padded, fill_type="ChunkCombinedOffsetOffset")
    (points,), (ring_offsets,), (polygon_offsets,) = generator.filled(0, np.inf)  # type: ignore[misc]
    if points is None:
        return shapely.MultiPolygon()
    offsets = [np.asarray(values, np.int64) for values in (ring_offsets, polygon_offsets)]
    polygons = shapely.from_ragged_array(shapely.GeometryType.POLYGON, points, offsets)
    area = shapely.multipolygons(polygons)
    # Rings touch only where `field` is exactly 0, and the repair takes superlinear time.
    if area.is_valid:
        return area
    return shapely.make_valid(area, method="structure", keep_collapsed=False)


def partition_area(
    area: shapely.Geometry, logits: Array, cell_px: Sequence[float]
) -> list[shapely.Geometry]:
    """Divide `area` by the highest of the (class, row, column) `logits`, with no gap or overlap.

    `cell_px` is the (height, width) of a cell in the units of `area`.
    """
    parts = []
    for index in range(len(logits) - 1):
        # Earlier classes are already subtracted, so only the later ones compete.
        class_area = _trace_positive_area(logits[index] - logits[index + 1 :].max(0), cell_px)
        parts.append(extract_polygons(area & class_area))
        area = extract_polygons(area - class_area)
    return [*parts, area]


def override_parts(
    area: shapely.Geometry,
    parts: Sequence[shapely.Geometry],
    drawings: Sequence[tuple[int, shapely.Geometry]],
) -> list[shapely.Geometry]:
    """Return the `parts` of `area` after each (class index, shape) of `drawings`, in order."""
    if not drawings:
        return list(parts)
    # The drawings are combined first, because each operation on a part costs all its vertices.
    drawn_parts = [shapely.MultiPolygon()] * len(parts)
    for class_index, shape in drawings:
        drawn_parts = [
            part | shape if index == class_index else part - shape
            for index, part in enumerate(drawn_parts)
        ]
    drawn_area = shapely.union_all(drawn_parts)
    return [
        extract_polygons(part - drawn_area) | extract_polygons(area & drawn_part)
        for part, drawn_part in zip(parts, drawn_parts, strict=True)
    ]
