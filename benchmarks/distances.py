"""`wsi distances` and model-sized regions, on a synthetic slide of 24 x 24 mm.

Usage: python -m benchmarks.distances [NUCLEUS_COUNT]. The default of 5 million needs 3 GB of disk.
"""

import sys
import time
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import shapely

import wsi
from benchmarks.common import WSI_COMMAND, measure_command, print_row, reset_scratch_directory
from wsi import registry
from wsi.analyses import Job, Plan, RegionParameters, analyse
from wsi.io.cohort import SlideInput
from wsi.phantoms import canvas
from wsi.pipeline.entry_regions import read_entry_regions
from wsi.pipeline.scope import build_scope
from wsi.pipeline.sources.region_sources import attach_region_sources
from wsi.study.records import Outcome

# Neither measurement reads pixels at full resolution, so a coarse image stands in for the scan.
MPP, SIDE_PX, TILE_PX = 4.0, 6000, 250
NUCLEI_PER_VESSEL = 50
SAMPLE_COUNT = 10_000


def generate_objects(count, radius_um, vertex_count, columns):
    """Yield `count` polygons with the `columns` of values to choose from, tile by tile."""
    rng, tiles_per_side = np.random.default_rng(count), SIDE_PX // TILE_PX
    angles = np.linspace(0, 2 * np.pi, vertex_count, endpoint=False)
    outline = radius_um / MPP * np.c_[np.cos(angles), 0.7 * np.sin(angles)]
    id_ranges = np.array_split(np.arange(count) + 1, tiles_per_side**2)
    for origin, ids in zip(np.ndindex(tiles_per_side, tiles_per_side), id_ranges, strict=True):
        centers = (rng.random((len(ids), 2)) + origin[::-1]) * TILE_PX
        polygons = shapely.polygons(centers[:, None] + outline)
        yield pd.DataFrame(
            {
                "id": ids,
                "x": centers[:, 0],
                "y": centers[:, 1],
                "geometry": shapely.to_wkb(polygons),
            }
            | {name: rng.choice(values, len(ids)) for name, values in columns.items()}
        )


class SyntheticJob(Job):
    """Writes the table of nuclei or of vessels, with random objects."""

    def measure_quality(self, work):
        return {}

    def plan(self, entry, slide):
        return Plan(None, None)

    def reduce(self, work, parts):
        count = int(work.entry.metadata["nuclei"])
        if self.analysis.name == "nuclei":
            types = {"cell_type": ["epithelial", "inflammatory", "stromal"]}
            work.write_table("nuclei", generate_objects(count, 4, 24, types))
        else:
            kinds = {"kind": ["microvessel"]}
            work.write_table("vessels", generate_objects(count // NUCLEI_PER_VESSEL, 12, 64, kinds))
        return Outcome()


def tumor(tile):
    """Return a mask of a tumor with a rough border, many holes and satellites."""
    rng, side = np.random.default_rng(0), SIDE_PX // 2
    y, x = np.indices((side, side), np.float32) / side
    field = 10 * (0.35 - np.hypot(x - 0.4, y - 0.5))
    for cell_count, weight in (30, 0.6), (300, 0.8), (1000, 0.8):
        noise = rng.standard_normal((cell_count, cell_count), np.float32)
        field += weight * cv2.resize(noise, (side, side), interpolation=cv2.INTER_CUBIC)
    return field > 0


def create_study(nucleus_count):
    """Return an output directory with the results nuclei, mvd and tumor."""
    (directory := reset_scratch_directory("distances")).mkdir()
    rgb = np.full((SIDE_PX, SIDE_PX, 3), 242, np.uint8)
    texture = np.random.default_rng(0).integers(0, 50, (SIDE_PX - 400, SIDE_PX - 400, 1), np.uint8)
    rgb[200:-200, 200:-200] = texture + np.array([175, 105, 155], np.uint8)
    canvas.save_slide(directory / "slide.tif", rgb, MPP)
    manifest = pd.DataFrame({"image": [directory / "slide.tif"], "nuclei": [nucleus_count]})
    options = {"no_report": True, "workers": 1}
    for name in "nuclei", "mvd":
        analysis = replace(registry.get_analysis(name), job="benchmarks.distances:SyntheticJob")
        analyse(analysis, manifest, directory / "out", options)
    wsi.map_tiles(tumor, manifest, directory / "out", mpp=2 * MPP, size=SIDE_PX // 2, **options)
    return directory / "out"


def compute_max_error(slide, target):
    """Return the largest difference in µm from GEOS, for a sample of the distances to vessels."""
    rows = slide.table(f"distances_nuclei_to_{target}", ["x", "y", "distance_um"])
    rows, outlines = rows.sample(SAMPLE_COUNT, random_state=0), slide.table(target)["geometry"]
    _, distances = shapely.STRtree(outlines).query_nearest(
        shapely.points(rows[["x", "y"]]), return_distance=True, all_matches=False
    )
    return abs(rows["distance_um"].clip(lower=0) - distances * MPP).max()


def measure_regions(results, point_count):
    """Print the CPU time that the tumor's center and margin add to an analysis."""
    slide = results["slide"].slide
    entry = SlideInput(slide.url, name="slide", roi_source="result:tumor")
    (entry,), tissue = attach_region_sources(results.study, "", [entry]), slide.tissue
    parameters, start = RegionParameters.parse({"margin_um": 500}), time.process_time()
    scope = build_scope(
        slide, tissue, read_entry_regions(entry, slide, parameters), parameters, None
    )
    for region in scope.regions:
        scope.area_mm2(region)
    planning_s, rng = time.process_time() - start, np.random.default_rng(0)
    tiles_per_side = SIDE_PX // TILE_PX
    for origin in np.ndindex(tiles_per_side, tiles_per_side):
        x, y = ((rng.random((point_count // tiles_per_side**2, 2)) + origin) * TILE_PX).T
        is_inside = scope.extent.holds(x, y)
        scope.locate_points(x[is_inside], y[is_inside])
    print_row("Vertices", "Centre and margin, CPU s", "Assigning the nuclei, CPU s")
    vertex_count = shapely.count_coordinates(scope.classes["tumor"])
    print_row(f"{vertex_count:,}", planning_s, time.process_time() - start - planning_s)


def main():
    nucleus_count = int(sys.argv[1]) if sys.argv[1:] else 5_000_000
    out = create_study(nucleus_count)
    wsi.measure_distances(out, "vessels", "tumor", no_report=True)  # This compiles the kernels.
    wsi.measure_distances(out, "vessels", "vessels", no_report=True)
    print_row(f"{nucleus_count:,} nuclei", "Wall s", "CPU s", "Peak MB")
    for source, target in (
        ("nuclei", "vessels"),
        ("nuclei", "tumor"),
        ("nuclei", "nuclei"),
        ("vessels", "nuclei"),
    ):
        usage = measure_command(*WSI_COMMAND, "distances", out, "--from", source, "--to", target)
        print_row(f"{source} to {target}", usage)
    results = wsi.open_results(out)
    max_error_um = compute_max_error(results["slide"], "vessels")
    print(f"Largest error of {SAMPLE_COUNT:,} nuclei: {max_error_um:.1e} µm")
    measure_regions(results, nucleus_count)


if __name__ == "__main__":
    main()
