"""The cores of a TMA with the edits that are not measured yet, and validation of a new edit."""

import re
from collections.abc import Mapping

import pandas as pd

from wsi.errors import UsageError
from wsi.io import edits
from wsi.io.edits import CoreEdit
from wsi.io.tma_map import read_tma_map
from wsi.pipeline.corrections.submission import normalize_core_name
from wsi.pipeline.microarray import apply_core_edits
from wsi.results.reader import Results
from wsi.results.slide import SlideResults
from wsi.study import input_copies
from wsi.study.records import Record
from wsi.tma import layout
from wsi.types import Json

# A name may extend the grid by an undetected row or column, and by a blank one before it.
_MAX_GRID_EXTENSION = 2
# The limits of a diameter, as multiples of the smallest and of the largest core.
_MIN_DIAMETER_RATIO, _MAX_DIAMETER_RATIO = 0.25, 2
_CORE_COLUMNS = ["x", "y", "diameter_px", "missing", "needs_review"]


def _find_tma_record(slide: SlideResults) -> Record | None:
    """Return the newest record of `slide` that has cores, which includes the most core edits."""
    records = (record for record in slide.records if record.cores)
    return max(records, key=lambda record: record.finished or 0, default=None)


def _get_pending_edits(
    results: Results, slide: SlideResults, record: Record
) -> dict[str, CoreEdit]:
    active_edits = results.study.correction_log.get_active_edits(slide.slide_record, ["core"])
    return {
        key: edit
        for key, edit in edits.filter_by_type(active_edits, CoreEdit).items()
        if key not in record.edit_ids
    }


def _build_core_table(cores: Mapping[str, Json]) -> pd.DataFrame:
    """Return `cores` with the columns that `apply_core_edits` and the map alignment read."""
    rows = [
        core | {"core": name} | dict(zip(("row", "col"), _parse_position(name), strict=True))
        for name, core in cores.items()
    ]
    return pd.DataFrame(rows).assign(coverage=1.0, detached=False)


def _parse_position(name: str) -> tuple[int, int]:
    position = layout.parse_core_name(name)
    assert position is not None
    return position


def get_current_cores(results: Results, slide: SlideResults) -> dict[str, Json]:
    """Return the cores of `slide` by name, including the edits that are not measured yet."""
    if (record := _find_tma_record(slide)) is None:
        return {}
    if not (pending_edits := _get_pending_edits(results, slide, record)):
        return record.cores
    table, _ = apply_core_edits(_build_core_table(record.cores), pending_edits)
    return {row["core"]: {n: row[n] for n in _CORE_COLUMNS} for row in table.to_dict("records")}


def validate_core_edit(results: Results, slide: SlideResults, edit: CoreEdit) -> CoreEdit:
    """Return `edit` with a canonical name. Raise `UsageError` if it does not fit the TMA."""
    if (record := _find_tma_record(slide)) is None:
        raise UsageError(f"{slide.name} was not analysed as a TMA; rerun it with --layout tma")
    log = results.study.correction_log
    undone_ids = log.undo_entries.keys() & record.edit_ids
    if any(isinstance(log.entries[key].change, CoreEdit) for key in undone_ids):
        raise UsageError("a core edit was undone; wait until the measurements are updated")
    cores, name = get_current_cores(results, slide), normalize_core_name(edit.name)
    if name not in cores:
        _check_position(edit.name, cores)
    elif not edit.was_at and not cores[name]["missing"]:
        raise UsageError(f"core {name} already exists; rename or move it instead")
    _check_diameter(edit.diameter_px, cores)
    edit = edit.model_copy(update={"name": name})
    pending_edits = _get_pending_edits(results, slide, record)
    if problem := _find_map_problem(slide, record, pending_edits | {"": edit}):
        raise UsageError(f"with a core {name} there, no core would have a patient: {problem}")
    return edit


def _check_position(text: str, cores: Mapping[str, Json]) -> None:
    """Raise `UsageError` if the core name `text` is not in or next to the grid of `cores`."""
    position, axes = _parse_position(text), list(zip(*map(_parse_position, cores), strict=True))
    is_near_grid = all(
        min(indices) - _MAX_GRID_EXTENSION <= index <= max(indices) + _MAX_GRID_EXTENSION
        for index, indices in zip(position, axes, strict=True)
    )
    # An index below 1 is deliberate in R0C2, and a typing error in A0.
    if not is_near_grid or (min(position) < 1 and not re.match(r"(?i)R-?\d+C", text)):
        first, last = (layout.format_core_name(*map(extreme, axes)) for extreme in (min, max))
        raise UsageError(f"the core name {text} is outside the grid from {first} to {last}")


def _check_diameter(diameter_px: float, cores: Mapping[str, Json]) -> None:
    diameters = [core["diameter_px"] for core in cores.values()]
    low, high = _MIN_DIAMETER_RATIO * min(diameters), _MAX_DIAMETER_RATIO * max(diameters)
    if not low <= diameter_px <= high:
        raise UsageError(
            f"the diameter must be between {_MIN_DIAMETER_RATIO:g} times the smallest core's and "
            f"{_MAX_DIAMETER_RATIO:g} times the largest core's; it is "
            f"{diameter_px / max(diameters):.2g} times the largest"
        )


def _find_map_problem(
    slide: SlideResults, record: Record, new_edits: Mapping[str, CoreEdit]
) -> str | None:
    """Return why the TMA map, which fits the cores of `record`, would not fit after `new_edits`."""
    map_url = input_copies.get_input_urls(slide.store, record).get("tma_map")
    if not (map_url and (orientation := record.measures.get("tma_orientation"))):
        return None
    controls = layout.parse_control_words(record.recipe.get("controls", ()))
    cells = read_tma_map(map_url, record.inputs.get("tma_sheet"), controls).cells
    stored_cores = slide.table("cores", ["core", "detached"])
    cores = _build_core_table(record.cores)
    cores["detached"] = cores["core"].isin(stored_cores["core"][stored_cores["detached"]])
    before, after = (
        layout.assign_patients(table, cells, orientation, controls).problem
        for table in (cores, apply_core_edits(cores, new_edits)[0])
    )
    return None if before else after
