"""Per-region measures and hot spots of a slide's vessels."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import shapely

from wsi.analyses.mvd.edits import compute_model_measures
from wsi.imaging.boxes import Box
from wsi.io import parquet
from wsi.pipeline.scope import Region, Scope
from wsi.slides.tissue.mask import Mask
from wsi.types import Array, Json
from wsi.vessels import hotspots, maps, quality_checks
from wsi.vessels.cell_statistics import CellAreas
from wsi.vessels.defocus import Defocus
from wsi.vessels.parameters import VesselParameters
from wsi.vessels.staining import Staining

# Maximum distance from a microvessel's center to a part of it under the graticule.
_VESSEL_MARGIN_UM = 250
_CHALKLEY_GROWTH = 1.05
_MIN_FOCUS_PATCHES = 3


@dataclass
class VesselMeasures:
    scope: Scope
    cell_areas: CellAreas
    vessels: pd.DataFrame
    subimages: pd.DataFrame
    staining: Staining
    defocus: Defocus
    parameters: VesselParameters
    hotspot_rows: list[Json] = field(default_factory=list)
    """The hot-spot fields of the regions measured so far, each with its region's `row`."""

    def __post_init__(self) -> None:
        self.maps = self._compute_maps()
        # The whole slide is measured first; regions with too little stain inherit its review
        # reason.
        self._slide_review_reason: str | None = None

    def _get_centers_um(self, table: pd.DataFrame) -> Array:
        return np.column_stack(self.scope.to_um(table["x"].to_numpy(), table["y"].to_numpy()))

    def _compute_maps(self) -> dict[str, Array]:
        height, width = (int(np.ceil(side / maps.CELL_UM)) for side in self.scope.tissue.extent_um)
        cell_um, tissue, stained = self.cell_areas[:3]
        coverage = np.zeros_like(tissue)
        box, covered = self.scope.compute_coverage(self.scope.extent, cell_um, coverage.shape)
        coverage[box.slices] = covered
        points = self._get_centers_um(self.vessels[self.vessels["kind"] == "microvessel"])
        layers = maps.compute_density_maps(
            points, tissue * coverage, stained * coverage, cell_um, (height, width)
        )
        if self.staining.double:
            probability = maps.compute_subimage_map(
                self._get_centers_um(self.subimages),
                self.subimages["p_angiogenesis"].to_numpy(),
                (height, width),
            )
            layers["p_angiogenesis"] = np.where(
                np.isnan(layers["mvd_per_mm2"]), np.nan, probability
            )
        return layers

    def measure_region(self, region: Region, *, hot_spots: bool) -> Json:
        vessels, cell_areas = self.vessels, self.cell_areas
        box, coverage = self.scope.compute_coverage(
            region, self.cell_areas.cell_um, cell_areas.tissue_um2.shape
        )
        tissue = cell_areas.tissue_um2[box.slices] * coverage
        area = float(tissue.sum(dtype=np.float64)) / 1e6
        if region.geometry is not None and not cell_areas.excluded.cells[box.slices].any():
            # The tissue mask has finer cells, which follow a region's edge more accurately.
            area = self.scope.area_mm2(region)

        def sum_area_um2(cells: Array) -> float:
            return float((cells[box.slices] * coverage).sum(dtype=np.float64))

        region_vessels = vessels[region.holds(vessels["x"].to_numpy(), vessels["y"].to_numpy())]
        microvessels = region_vessels[region_vessels["kind"] == "microvessel"]
        by_kind = region_vessels.groupby("kind", observed=False)["stain_area_um2"]
        counts, stain = by_kind.size(), by_kind.sum()
        walls = sum_area_um2(cell_areas.stained_um2)
        unassigned = sum_area_um2(cell_areas.unassigned_um2)
        unresolved = (
            unassigned + region_vessels["stain_area_um2"][region_vessels["unresolved"]].sum()
        )
        row: Json = {
            "tissue_mm2": area,
            "n_vessels": len(microvessels),
            "mvd_per_mm2": _divide_or_none(len(microvessels), area),
            **compute_model_measures(region_vessels, area),
            "area_fraction": _divide_or_none(walls / 1e6, area),
            "n_vessels_unsplit": round(microvessels["unsplit_share"].sum()),
            "n_large": int(counts["large"]),
            "n_tufts": int(counts["tuft"]),
            **{
                f"{kind}_stain_share": _divide_or_none(stain[kind], stain.sum())
                for kind in ("large", "tuft")
            },
            "unresolved_stain_share": _divide_or_none(
                min(unresolved, walls + unassigned), walls + unassigned
            ),
            "other_stain_share": _divide_or_none(
                sum_area_um2(cell_areas.nonvascular_um2), walls + unassigned
            ),
            **{
                f"{name}_mm2": sum_area_um2(excluded) / 1e6
                for name, excluded in cell_areas.excluded_um2.items()
            },
        }
        points = self._get_centers_um(microvessels)
        review_reason = (
            quality_checks.check_focus(row, self._get_blurs_um(region, box, tissue), self.defocus)
            or self._check_stain_presence(region, walls + unassigned, area)
            or quality_checks.find_review_reason(
                row, walls + unassigned, microvessels, points, self.parameters
            )
        )
        if not quality_checks.has_enough_stain(walls + unassigned, area):
            review_reason = review_reason or self._slide_review_reason
        if region is self.scope.extent:
            self._slide_review_reason = review_reason
        if review_reason and not self.parameters.accept_stain:
            row |= {
                "needs_review": review_reason,
                "mvd_per_mm2": None,
                "suggested_mvd_per_mm2": row["mvd_per_mm2"],
            }
        if self.staining.double:
            mature = int(microvessels["mature"].sum())
            row |= {
                "n_mature": mature,
                "pericyte_coverage": _divide_or_none(mature, len(microvessels)),
                "mature_mvd_per_mm2": _divide_or_none(mature, area),
                "immature_mvd_per_mm2": _divide_or_none(len(microvessels) - mature, area),
                **self._measure_angiogenesis(region, points, tissue, box),
            }
        if hot_spots:
            self.hotspot_rows += self._find_hotspots(region, row, microvessels, tissue, box)
        return row

    def _get_blurs_um(self, region: Region, box: Box, tissue: Array) -> Array:
        """Return the blur of the patches on `tissue`, and of the slide's sample if it applies."""
        blur_nm = self.cell_areas.blur_nm[box.slices]
        blurs_um = blur_nm[(blur_nm > 0) & (tissue > 0)] / 1000
        if len(blurs_um) >= _MIN_FOCUS_PATCHES and region.geometry is not None:
            return blurs_um
        # The sample includes the blurred areas that are excluded from `tissue`.
        if len(blurs_um) and self.cell_areas.excluded_um2["blur"].any():
            return blurs_um
        return np.r_[blurs_um, self.defocus.sample_blurs_um]

    def _check_stain_presence(self, region: Region, stain_um2: float, area: float) -> str | None:
        """Return a review reason if the staining may have failed.

        A region of a stained slide can be avascular, as necrosis is. A whole specimen is not.
        """
        is_specimen = region.geometry is None or region.identity.keys() & {"core", "region"} == {
            "core"
        }
        is_unstained = is_specimen and quality_checks.is_unstained(stain_um2, area)
        is_flagged = area and (self.staining.negative or is_unstained)
        return quality_checks.NO_STAIN_REASON if is_flagged else None

    def _measure_angiogenesis(self, region: Region, points: Array, tissue: Array, box: Box) -> Json:
        positive = Mask(self.maps["p_angiogenesis"] > 0.5, maps.CELL_UM)
        region_subimages = self.subimages[
            region.holds(self.subimages["x"].to_numpy(), self.subimages["y"].to_numpy())
        ]
        area = (
            tissue[positive.sample_box(box, self.cell_areas.cell_um)].sum(dtype=np.float64) / 1e6
            if tissue.size
            else 0
        )
        return {
            "n_subimages": len(region_subimages),
            "angiogenic_share": _divide_or_none(
                (region_subimages["p_angiogenesis"] > 0.5).sum(), len(region_subimages)
            ),
            "angiogenic_mvd_per_mm2": _divide_or_none(
                positive.sample_points(*points.T).sum(), area
            ),
        }

    def _find_hotspots(
        self, region: Region, row: Json, microvessels: pd.DataFrame, tissue: Array, box: Box
    ) -> Iterator[Json]:
        cell_um, parameters = self.cell_areas.cell_um, self.parameters
        corner = np.array([box.left, box.top]) * cell_um
        px_per_um_y, px_per_um_x = self.scope.get_cell_size_px(1)
        points = self._get_centers_um(microvessels) - corner
        weidner = hotspots.HotspotSearch(
            tissue, cell_um, parameters.hotspot_mm2, parameters.hotspot_growth
        )
        chalkley = hotspots.HotspotSearch(
            tissue, cell_um, parameters.chalkley_mm2, _CHALKLEY_GROWTH
        )
        densest = weidner.find_densest_fields(points, parameters.hotspots)
        unsplit = weidner.find_densest_fields(points, 1, microvessels["unsplit_share"].to_numpy())
        row |= {
            "n_hotspots": len(densest),
            "hotspot_mvd_per_mm2": _divide_or_none(
                sum(spot.density for spot in densest), len(densest)
            ),
            "weidner_mvd_per_mm2": unsplit[0].density if unsplit else None,
        }
        for kind, fields in (
            ("weidner", densest),
            ("unsplit", unsplit),
            ("chalkley", chalkley.find_densest_fields(points, parameters.hotspots)),
        ):
            for rank, spot in enumerate(fields, 1):
                position = {
                    "x": (spot.x + corner[0]) * px_per_um_x,
                    "y": (spot.y + corner[1]) * px_per_um_y,
                    "radius_um": spot.radius,
                }
                counts = {
                    "tissue_mm2": spot.tissue_mm2,
                    "n_vessels": spot.count,
                    "mvd_per_mm2": spot.density,
                }
                yield {
                    "kind": kind,
                    **region.identity,
                    "rank": rank,
                    **position,
                    **counts,
                    "row": row,
                }

    def compute_chalkley_counts(self, vessels_url: str) -> None:
        """Compute each Chalkley field's count, and store their mean in each region's row."""
        fields = [spot for spot in self.hotspot_rows if spot["kind"] == "chalkley"]
        px_per_um = self.scope.get_cell_size_px(1)[::-1]
        squares = [
            (spot["x"], spot["y"], (spot["radius_um"] + _VESSEL_MARGIN_UM) * max(px_per_um))
            for spot in fields
        ]
        nearby = parquet.read_table(vessels_url, ["geometry", "x", "y", "kind"], squares)
        outlines = shapely.STRtree(
            shapely.from_wkb(nearby["geometry"][nearby["kind"] == "microvessel"].to_numpy())
        )
        for spot in fields:
            spot["chalkley"] = hotspots.count_max_hits(
                hotspots.create_graticule(spot["radius_um"]) * px_per_um + (spot["x"], spot["y"]),
                outlines,
            )
            mean = spot["row"].get("chalkley", 0)
            spot["row"]["chalkley"] = mean + (spot["chalkley"] - mean) / spot["rank"]


def _divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None
