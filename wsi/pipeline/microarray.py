"""Detection, correction and patient assignment of the cores of a tissue microarray."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import cv2
import numpy as np
import pandas as pd
import pyarrow as pa
import shapely

from wsi import storage
from wsi.errors import UsageError, WsiError
from wsi.io import edits, geojson, parquet, spreadsheets
from wsi.io.cohort import SlideInput
from wsi.io.cores import read_cores
from wsi.io.edits import CoreEdit
from wsi.io.tma_map import TmaMap, read_tma_map
from wsi.pipeline import core_table
from wsi.pipeline.options import TmaParameters
from wsi.slides.slide import Slide
from wsi.slides.tissue.detection import Tissue
from wsi.study.corrections.decisions import find_core_at
from wsi.tma import dearray, layout
from wsi.types import Array, Json

_DIAMETER_RANGE_UM = (200, 3500)
# The analyzed radius as a fraction of the diameter. Above 0.5, since cores are irregular.
_RADIUS_FRACTION = 0.62
# A TMA covers at most this fraction of the image, and this many of its largest inscribed disc.
_MAX_TISSUE_FRACTION, _MIN_DISC_COUNT = 0.97, 1.7
_AMBIGUOUS_GRID = (
    "the grid is ambiguous: a block of cores lies between rows or columns; "
    "correct cores.csv and pass it with --cores"
)
_DERIVED_COLUMNS = ("patient", "control", "needs_review")


@dataclass(frozen=True)
class Microarray:
    """The cores of a TMA, with their names and patients."""

    cores: pd.DataFrame
    map_cells: Array | None
    """The (row, column) patient ids of the TMA map, or None without a map."""
    orientation: str | None
    warnings: list[str]
    patient_details: dict[str, list[dict[str, str]]]
    """The metadata columns of the map, by patient."""
    unapplied_edits: dict[str, str] = field(default_factory=dict)
    """The reason for each correction that was not applied, by correction id."""

    @property
    def outcome_fields(self) -> Json:
        """The `Outcome` fields that store the cores and the patient metadata."""
        circles = self.cores.set_index("core")[["x", "y", "diameter_px", "missing", "needs_review"]]
        return {"patient_details": self.patient_details, "cores": circles.to_dict("index")}

    @property
    def measures(self) -> Json:
        return {"n_cores": int((~self.cores["missing"]).sum()), "tma_orientation": self.orientation}

    def generate_outlines(self) -> Iterator[tuple[shapely.Geometry, Json, str]]:
        """Yield (geometry, identity, status) for each core. Present cores do not overlap."""
        centers = shapely.points(self.cores[["x", "y"]].to_numpy())
        circles = shapely.buffer(centers, self.cores["diameter_px"].to_numpy() * _RADIUS_FRACTION)
        is_present = ~self.cores["missing"].to_numpy()
        if is_present.sum() > 1:
            bounding_box = shapely.box(*shapely.total_bounds(circles))
            voronoi_cells = shapely.voronoi_polygons(
                shapely.multipoints(centers[is_present]), extend_to=bounding_box, ordered=True
            )
            circles[is_present] = shapely.intersection(
                circles[is_present], shapely.get_parts(voronoi_cells)
            )
        for circle, core in zip(circles, self.cores.to_dict("records"), strict=True):
            identity = {"core": core["core"]}
            # With a map, a core never inherits the patient of the slide's manifest row.
            if self.map_cells is not None:
                identity["patient"] = core["patient"]
            if core["needs_review"]:
                identity["needs_review"] = core["needs_review"]
            status = "missing" if core["missing"] else "control" if core["control"] else "done"
            yield circle, identity, status

    def write_files(self, output_directory: str, provenance: Json) -> None:
        """Write cores.parquet to `output_directory`, and editable copies as CSV and GeoJSON."""
        parquet.write_table(
            f"{output_directory}/cores.parquet",
            parquet.build_schema(core_table.COLUMNS),
            [self.cores],
            provenance,
        )
        editable_cores = self.cores[
            [name for name in core_table.COLUMNS if name not in _DERIVED_COLUMNS]
        ]
        storage.write_file(
            f"{output_directory}/cores.csv", spreadsheets.to_csv(editable_cores.round(1))
        )
        table = pa.Table.from_pandas(self.cores[list(core_table.COLUMNS)])
        storage.write_file(
            f"{output_directory}/cores.geojson",
            geojson.serialize_collection(core_table.to_geojson(table, provenance)),
        )


def read_tma_inputs(
    entry: SlideInput, slide: Slide, parameters: TmaParameters
) -> tuple[TmaMap | None, pd.DataFrame | None]:
    """Validate the TMA options of `entry`, and return its map and cores, each None if absent."""
    if parameters.layout == "single" and (entry.tma_map or entry.cores):
        raise UsageError("tma_map or cores is set, but the layout is single")
    if entry.tma_orientation and not layout.parse_orientation(entry.tma_orientation):
        raise UsageError(
            f"the orientation {entry.tma_orientation!r} is none of {', '.join(layout.ORIENTATIONS)}"
        )
    tma_map = (
        read_tma_map(
            entry.tma_map, entry.tma_sheet, layout.parse_control_words(parameters.controls)
        )
        if entry.tma_map
        else None
    )
    return tma_map, read_cores(entry.cores, slide) if entry.cores else None


def list_map_patients(entry: SlideInput, parameters: object) -> list[str]:
    """Return the patients in the TMA map of `entry`, for a slide that has no result yet."""
    with suppress(WsiError):
        if entry.tma_map and isinstance(parameters, TmaParameters):
            controls = layout.parse_control_words(parameters.controls)
            cells = read_tma_map(entry.tma_map, entry.tma_sheet, controls).cells.ravel()
            return sorted({c for c in cells if c and not layout.is_control(c, controls)})
    return []


def find_microarray(
    entry: SlideInput, slide: Slide, parameters: TmaParameters, tissue: Tissue | None
) -> Microarray | None:
    """Return the TMA on `slide`, or None for a single specimen. `tissue=None` asserts a TMA."""
    tma_map, cores = read_tma_inputs(entry, slide, parameters)
    is_known_tma = (
        tissue is None or parameters.layout == "tma" or tma_map is not None or cores is not None
    )
    if (
        tissue
        and not is_known_tma
        and (parameters.layout == "single" or not _is_tma_candidate(tissue))
    ):
        return None
    is_ambiguous = False
    if cores is None:
        if (grid := _find_grid(slide, is_known_tma)) is None:
            return None
        cores, is_ambiguous = grid.cores, grid.is_ambiguous
    cores, unapplied = apply_core_edits(
        _add_core_names(cores), edits.filter_by_type(entry.edits, edits.CoreEdit)
    )
    tma = _assign_patients(
        cores, tma_map, entry, layout.parse_control_words(parameters.controls), is_ambiguous
    )
    return replace(tma, unapplied_edits=unapplied)


def _find_grid(slide: Slide, is_known_tma: bool) -> dearray.TmaGrid | None:
    """Detect the grid in full-resolution pixels. Raise if `is_known_tma` and there is none."""
    overview = slide.overview(dearray.OVERVIEW_PX)
    scale_y, scale_x = overview.scale
    min_diameter, max_diameter = np.divide(_DIAMETER_RANGE_UM, scale_x * (slide.mpp or 1))
    grid = dearray.find_grid(
        overview.read(), None if is_known_tma else (min_diameter, max_diameter)
    )
    if grid is None and is_known_tma:
        raise slide.make_error(
            "no TMA cores were found; give them with --cores, or use --layout single"
        )
    if grid is None:
        return None
    cores = grid.cores.assign(
        x=grid.cores["x"] * scale_x,
        y=grid.cores["y"] * scale_y,
        diameter_px=grid.cores["diameter_px"] * scale_x,
    )
    return replace(grid, cores=cores)


def _add_core_names(cores: pd.DataFrame) -> pd.DataFrame:
    """Add the columns core and needs_review, which is set if the grid position is ambiguous."""
    names = [
        layout.format_core_name(row, col) for row, col in cores[["row", "col"]].to_numpy().tolist()
    ]
    review_reasons = [
        alternative_name
        and f"it lies between {name} and {alternative_name}; name it in wsi view, or with --cores"
        for name, alternative_name in zip(
            names, cores.get("alternative", [None] * len(cores)), strict=True
        )
    ]
    return cores.assign(core=names, needs_review=pd.Series(review_reasons, cores.index, object))


def _is_tma_candidate(tissue: Tissue) -> bool:
    """Return False for a small image, an image full of tissue, or one compact tissue piece."""
    cells = tissue.mask.cells
    if max(tissue.extent_um) < 2 * _DIAMETER_RANGE_UM[0] or cells.mean() > _MAX_TISSUE_FRACTION:
        return False
    radius = cv2.distanceTransform(np.pad(cells, 1).view(np.uint8), cv2.DIST_L2, 3).max()
    return bool(cells.sum() > _MIN_DISC_COUNT * np.pi * radius**2)


def _assign_patients(
    cores: pd.DataFrame,
    tma_map: TmaMap | None,
    entry: SlideInput,
    controls: set[str],
    is_ambiguous: bool,
) -> Microarray:
    assignment = layout.Assignment(None)
    cells, details = tma_map or (None, {})
    if is_ambiguous:
        assignment = layout.Assignment(None, problem=_AMBIGUOUS_GRID)
    elif cells is not None:
        requested_orientation = layout.parse_orientation(entry.tma_orientation or "")
        assignment = layout.assign_patients(cores, cells, requested_orientation, controls)
    entries = assignment.entries or [""] * len(cores)
    control_mask = np.array([layout.is_control(text, controls) for text in entries])
    patients = [
        None if is_control else text or None
        for text, is_control in zip(entries, control_mask, strict=True)
    ]
    cores = cores.assign(patient=pd.Series(patients, cores.index, object), control=control_mask)
    return Microarray(
        cores, cells, assignment.orientation, list(_generate_warnings(cores, assignment)), details
    )


def _generate_warnings(cores: pd.DataFrame, assignment: layout.Assignment) -> Iterator[str]:
    if assignment.problem:
        yield f"no patients were assigned: {assignment.problem}"
    if assignment.entries:
        is_unmapped = ~cores["missing"] & ~cores["detached"] & (np.array(assignment.entries) == "")
        if is_unmapped.any():
            names = ", ".join(cores["core"][is_unmapped])
            yield f"the map is blank where there is tissue, at {names}"
    for name, reason in cores[["core", "needs_review"]].dropna().to_numpy():
        yield f"the core {name} needs review: {reason}"


_CORE_NAME_COLUMNS = ("core", "row", "col")


def apply_core_edits(
    cores: pd.DataFrame, edit_by_id: Mapping[str, CoreEdit]
) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return `cores` with `edit_by_id` applied, and the reason for each unapplied edit.

    If another core has the requested name, the two cores swap names.
    """
    if not edit_by_id:
        return cores, {}
    rows, unapplied = cores.to_dict("records"), {}
    for correction_id, edit in edit_by_id.items():
        core_by_name = {row["core"]: row for row in rows}
        current_name = find_core_at(core_by_name, edit.was_at or edit.at) or find_core_at(
            core_by_name, edit.at
        )
        name_owner = core_by_name.get(edit.name)
        if current_name:
            core = core_by_name[current_name]
        elif edit.was_at:
            unapplied[correction_id] = "no core lies there any more"
            continue
        elif name_owner is None:
            rows.append(core := _create_core(rows))
        elif name_owner["missing"]:
            core = name_owner
        else:
            unapplied[correction_id] = f"another core is named {edit.name}"
            continue
        if name_owner is not None:
            name_owner |= {name: core[name] for name in _CORE_NAME_COLUMNS}
        _update_core(core, edit)
    table = pd.DataFrame(rows).sort_values(["row", "col"], ignore_index=True)
    review_reasons = [text if isinstance(text, str) else None for text in table["needs_review"]]
    return table.assign(needs_review=pd.Series(review_reasons, dtype=object)), unapplied


def _create_core(cores: list[Json]) -> Json:
    """Return a copy of the core with the highest coverage, whose color is not that of a marker."""
    reference_core = max(cores, key=lambda core: core["coverage"])
    return reference_core | {"detached": False}


def _update_core(core: Json, edit: CoreEdit) -> None:
    position = layout.parse_core_name(edit.name)
    assert position is not None
    core |= dict(
        zip((*_CORE_NAME_COLUMNS, "x", "y"), (edit.name, *position, *edit.at), strict=True)
    )
    core |= {"diameter_px": edit.diameter_px, "missing": False, "needs_review": None}
