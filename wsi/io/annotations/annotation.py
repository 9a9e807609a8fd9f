"""The format-independent annotation type, and limits on its coordinates."""

from dataclasses import dataclass

import shapely

from wsi import limits
from wsi.types import Array

UNCLASSIFIED = "Unclassified"
IGNORE = "Ignore*"
"""QuPath's class for excluded areas. It is also assigned to the exclusions of other formats."""

_MAX_COORDINATE_PX = 1e8


@dataclass(frozen=True)
class Annotation:
    """A geometry in full-resolution pixels, with its class in `label`."""

    geometry: shapely.Geometry
    label: str
    name: str | None = None
    is_missing: bool = False
    """Whether it is a TMA core that is marked as missing."""
    other_labels: tuple[str, ...] = ()
    """Additional class names that select it, such as the ancestors of its ASAP group."""
    is_child: bool = False
    """Whether it is nested in another QuPath object. A TMA core is never a child."""

    @property
    def has_area(self) -> bool:
        return bool(shapely.area(self.geometry) > 0)


def check_points(points: Array, max_count: int | None = None) -> None:
    """Raise if the (n, 2) array `points` exceeds the vertex limit or the coordinate range."""
    if len(points) > (max_count := max_count or limits.REGION_VERTICES):
        raise OSError(f"{len(points):,} vertices exceed the limit of {max_count:,} vertices")
    if not (abs(points) < _MAX_COORDINATE_PX).all():
        raise ValueError(f"a coordinate is not finite, or exceeds {_MAX_COORDINATE_PX:,.0f} px")


def check_vertex_estimate(vertex_estimate: int) -> None:
    """Raise if `vertex_estimate` is far above the limit. Parsing needs 20 times the file size."""
    if vertex_estimate > 4 * limits.REGION_VERTICES:
        raise OSError(f"the file exceeds the limit of {limits.REGION_VERTICES:,} vertices")
