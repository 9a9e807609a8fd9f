"""Handlers that validate a request against the current results, and return its corrections.

Each takes the `version` of what the page displayed, and rejects the request if that has changed.
`wsi.viewer.transactions` stores the corrections.
"""

from typing import Annotated

import shapely
from pydantic import Field

from wsi.analyses.mvd.edits import is_counted_by_model
from wsi.errors import CorrectionConflictError, UsageError
from wsi.io.annotations import regions
from wsi.io.edits import CompartmentDrawing, CoreEdit, Drawing, Edit, Name, Point, VesselEdit
from wsi.pipeline.corrections import core_edits, submission
from wsi.study.corrections.log import Correction, Undo
from wsi.viewer import compartment_handlers, object_handlers, review_units
from wsi.viewer.workspace import Workspace

# Clicks within this distance of each other refer to the same vessel.
_VESSEL_TOLERANCE_UM = 4


def build_decision(
    workspace: Workspace, who: Name, slide: str, version: str, word: Name
) -> list[Correction]:
    """Return the decision `word` (accept, reject or a score) on the review unit with `version`."""
    results, slide_results = workspace.results, workspace.get_slide_results(slide)
    units = review_units.iter_review_units(results, slide_results)
    if (unit := next((unit for unit in units if unit["version"] == version), None)) is None:
        raise CorrectionConflictError(
            "this result has changed since it was displayed; check it and decide again"
        )
    decisions = submission.build_decisions(
        results, slide_results, word, unit["measured_core"], unit["region"], unit["analysis"]
    )
    return [Correction.create(decision, who, slide_results.slide_record) for decision in decisions]


def build_drawing(
    workspace: Workspace,
    who: Name,
    slide: str,
    version: str,
    drawing: Annotated[Drawing | CompartmentDrawing, Field(discriminator="kind")],
) -> list[Correction]:
    """Return `drawing`, which is a region, an exclusion or a compartment of `slide`."""
    _check_image_version(workspace, slide, version)
    reader = workspace.open_reader(slide)
    clipped = drawing.shape & shapely.box(0, 0, reader.width, reader.height)
    if (area_um2 := clipped.area * (reader.mpp or 1) ** 2) < regions.MIN_AREA_UM2:
        raise UsageError(
            f"the drawing covers {area_um2:.0f} µm² of the slide; "
            f"the minimum is {regions.MIN_AREA_UM2:g} µm²"
        )
    # The analysis rejects a region that is mostly out of bounds as belonging to another slide.
    if clipped.area < regions.MIN_FRACTION_ON_SLIDE * drawing.shape.area:
        raise UsageError(
            f"{clipped.area / drawing.shape.area:.0%} of the drawing is inside the slide; "
            f"the minimum is {regions.MIN_FRACTION_ON_SLIDE:.0%}"
        )
    if isinstance(drawing, CompartmentDrawing):
        drawing = compartment_handlers.normalize_drawing(workspace.results, drawing)
    return _build_edit(workspace, who, slide, drawing)


def build_core_edit(
    workspace: Workspace, who: Name, slide: str, version: str, edit: CoreEdit
) -> list[Correction]:
    """Return `edit`, which adds, moves or renames a TMA core of `slide`."""
    results, slide_results = workspace.results, workspace.get_slide_results(slide)
    if version != review_units.compute_version(
        core_edits.get_current_cores(results, slide_results)
    ):
        raise CorrectionConflictError(
            "the cores have changed since they were displayed; check them and edit again"
        )
    _check_point_in_bounds(workspace, slide, edit.at)
    edit = core_edits.validate_core_edit(results, slide_results, edit)
    return _build_edit(workspace, who, slide, edit)


def build_vessel_edit(
    workspace: Workspace, who: Name, slide: str, version: str, add: bool, at: Point
) -> list[Correction]:
    """Return the addition or removal of the vessel at `at`, or the undo of the opposite edit."""
    results, slide_results = workspace.results, workspace.get_slide_results(slide)
    _check_image_version(workspace, slide, version)
    _check_point_in_bounds(workspace, slide, at)
    tolerance_px = _VESSEL_TOLERANCE_UM / (workspace.open_reader(slide).mpp or 1)
    click = shapely.Point(at)
    rows, shapes = object_handlers.find_objects_near(
        workspace, slide, "vessels", *at, 0 if add else tolerance_px
    )
    outline = next(iter(shapes[is_counted_by_model(rows.to_pandas())]), None)
    vessel_edits = results.study.correction_log.get_active_edits(
        slide_results.slide_record, ["vessel"]
    )
    for correction_id, previous in reversed(vessel_edits.items()):
        assert isinstance(previous, VesselEdit)
        is_same_vessel = (
            previous.shape.dwithin(click, tolerance_px)
            if previous.add
            else previous.shape.intersects(outline)
        )
        if is_same_vessel:
            if previous.add == add:
                raise CorrectionConflictError(
                    f"this vessel is already {'added' if add else 'removed'}"
                )
            return build_undo(workspace, who, [correction_id])
    interior_point = outline and outline.representative_point().coords[0]
    if add:
        return _build_edit(
            workspace, who, slide, VesselEdit(add=True, at=at, besides=interior_point)
        )
    if interior_point is None:
        raise UsageError(f"there is no microvessel at ({at[0]:.0f}, {at[1]:.0f})")
    return _build_edit(workspace, who, slide, VesselEdit(add=False, at=interior_point))


def build_undo(
    workspace: Workspace, who: Name, ids: list[str], restore: bool = False
) -> list[Correction]:
    """Return the entries that undo the corrections with `ids`, or restore them if `restore`."""
    log = workspace.results.study.correction_log
    if not ids or set(ids) - log.entries.keys():
        raise UsageError(f"ids must name existing corrections; got {ids}")
    if any((key in log.undo_entries) != restore for key in ids):
        raise CorrectionConflictError(
            f"this correction is already {'restored' if restore else 'undone'}"
        )
    targets = [log.undo_entries[key].id if restore else key for key in ids]
    return [Correction.create(Undo(of=key), who) for key in targets]


def _check_image_version(workspace: Workspace, slide: str, version: str) -> None:
    if version != review_units.compute_image_version(workspace.get_slide_results(slide)):
        raise CorrectionConflictError(
            f"the file of {slide} was replaced since it was displayed; reload the page"
        )


def _check_point_in_bounds(workspace: Workspace, slide: str, point: Point) -> None:
    reader = workspace.open_reader(slide)
    if not (0 <= point[0] < reader.width and 0 <= point[1] < reader.height):
        raise UsageError(f"the point ({point[0]:.0f}, {point[1]:.0f}) is outside the slide")


def _build_edit(workspace: Workspace, who: str, slide: str, edit: Edit) -> list[Correction]:
    return [Correction.create(edit, who, workspace.get_slide_results(slide).slide_record)]
