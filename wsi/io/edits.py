"""Corrections that change what an analysis measures. Coordinates are in full-resolution pixels."""

from collections.abc import Mapping
from typing import Annotated, Literal

import shapely
from pydantic import Field

from wsi import limits
from wsi.io.annotations.annotation import IGNORE, Annotation
from wsi.parameters import Parameters

# These aliases and `Edit` are not `type` statements: pydantic and isinstance evaluate them.
Point = tuple[float, float]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Vertices = Annotated[tuple[Point, ...], Field(min_length=3, max_length=limits.REGION_VERTICES)]


class _PolygonEdit(Parameters):
    points: Vertices

    @property
    def shape(self) -> shapely.Geometry:
        polygon = shapely.Polygon(self.points)
        return shapely.make_valid(polygon, method="structure", keep_collapsed=False)


class Drawing(_PolygonEdit):
    """A region to analyze, or an exclusion if `label` is None."""

    kind: Literal["region"] = "region"
    label: Name | None = None

    @property
    def description(self) -> str:
        return f"region {self.label} drawn" if self.label else "exclusion drawn"


class CompartmentDrawing(_PolygonEdit):
    """An area of the compartment class `label`. It does not restrict the analyzed area."""

    kind: Literal["compartment"] = "compartment"
    label: Name

    @property
    def description(self) -> str:
        return f"compartment {self.label} drawn"


class CoreEdit(Parameters):
    """The corrected name, center and diameter of a TMA core."""

    kind: Literal["core"] = "core"
    was_at: Point | None = None
    """A point in the core before the edit, or None for a new core."""
    name: Name
    at: Point
    diameter_px: float = Field(gt=0)

    @property
    def shape(self) -> shapely.Geometry:
        return shapely.Point(self.at)

    @property
    def description(self) -> str:
        return f"core {self.name} {'placed and named' if self.was_at else 'added'}"


class VesselEdit(Parameters):
    """The addition of an undetected vessel, or the removal of a false positive."""

    kind: Literal["vessel"] = "vessel"
    add: bool
    at: Point
    besides: Point | None = None
    """For an addition inside an existing outline, a point in the vessel detected there."""

    @property
    def shape(self) -> shapely.Geometry:
        return shapely.Point(self.at)

    @property
    def description(self) -> str:
        return f"vessel {'added' if self.add else 'removed'}"


Edit = Drawing | CompartmentDrawing | CoreEdit | VesselEdit
type Edits = Mapping[str, Edit]
"""Edits keyed by correction id, oldest first."""


def filter_by_type[E: Edit](edits: Edits, edit_type: type[E]) -> dict[str, E]:
    """Return the `edits` that are instances of `edit_type`."""
    return {key: edit for key, edit in edits.items() if isinstance(edit, edit_type)}


def to_annotations(edits: Edits) -> list[Annotation]:
    """Convert each `Drawing` in `edits` to an `Annotation`."""
    return [
        Annotation(drawing.shape, drawing.label or IGNORE)
        for drawing in filter_by_type(edits, Drawing).values()
    ]
