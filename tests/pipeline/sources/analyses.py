"""Small analyses with known results: a source of regions, a consumer, and a registration."""

import io
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import shapely

from wsi import storage
from wsi.analyses import (
    AREA,
    OUTLINE,
    Analysis,
    AnalysisOptions,
    Column,
    Job,
    Plan,
    RegionParameters,
    Table,
    analyse,
)
from wsi.analyses.registration.job import RegistrationJob
from wsi.io import edits
from wsi.parameters import Parameters
from wsi.phantoms import canvas
from wsi.pipeline.options import SlideOptions
from wsi.pipeline.scope import find_scope
from wsi.registration.transform import Transform
from wsi.study.records import Outcome

TISSUE = shapely.box(200, 200, 1400, 1000)
"""In pixels of 1 µm, on a slide of 1600 x 1200."""
SHIFT_PX = 100
TUMOR = {"roi": "result:zones", "roi_class": "Tumor"}
LEFT_MM2 = pytest.approx(0.48, rel=0.02)
"""The area of the tissue whose x is below 800 µm."""


@cache
def _encode_slide(seed, tissue):
    rgb = np.full((1200, 1600, 3), 242, np.uint8)
    texture = np.random.default_rng(seed).integers(-25, 25, (300, 400, 1)).repeat(4, 0).repeat(4, 1)
    for left, top, right, bottom in shapely.bounds(tissue).astype(int):
        rgb[top:bottom, left:right] = texture[top:bottom, left:right] + (200, 130, 180)
    canvas.save_slide(buffer := io.BytesIO(), rgb, mpp=1.0)
    return buffer.getvalue()


def write_slide(path, seed=0, tissue=(TISSUE,)):
    """Write a slide whose tissue is the boxes `tissue`."""
    Path(path).write_bytes(_encode_slide(seed, tuple(tissue)))


def is_left(tile):
    """Return the mask of the pixels of `tile`, at 4 µm, whose x is below 800 µm."""
    columns = tile.origin[1] + np.arange(tile.rgb.shape[1])
    return np.broadcast_to(columns * 4 < 800, tile.rgb.shape[:2])


class ZoneParameters(RegionParameters):
    border_x: float = 800
    flag: str | None = None


class ZoneJob(Job):
    """Divides the tissue into Tumor on the left and Stroma. Drawings add to the tumor."""

    def plan(self, entry, slide):
        return Plan(None, None)

    def reduce(self, work, parts):
        drawings = edits.filter_by_type(work.entry.edits, edits.CompartmentDrawing).values()
        tumor = shapely.union_all(
            [TISSUE & shapely.box(0, 0, self.p.border_x, 1e4), *(d.shape for d in drawings)]
        )
        shapes = {"Tumor": tumor, "Stroma": TISSUE - tumor}
        rows = [{"geometry": shape.wkb, "class_name": name} for name, shape in shapes.items()]
        work.write_table("zones", [pd.DataFrame(rows).assign(x=0.0, y=0.0)])
        return Outcome(measures={"needs_review": self.p.flag})


class AreaJob(Job):
    def plan(self, entry, slide):
        return Plan(find_scope(entry, slide, self.p), None)

    def reduce(self, work, parts):
        return work.outcome(lambda region: {"tissue_mm2": work.scope.area_mm2(region)})


class ShiftParameters(Parameters):
    flag: str | None = None


class ShiftJob(Job):
    """Registers a section whose x is `SHIFT_PX` greater than that of its reference."""

    prepare_entries = RegistrationJob.prepare_entries

    def plan(self, entry, slide):
        return Plan(None, None)

    def reduce(self, work, parts):
        if not work.entry.reference:
            return Outcome()
        transform = Transform.from_affine([[1, 0, -SHIFT_PX], [0, 1, 0]])
        storage.write_file(work.file("transform.json"), transform.to_json())
        return Outcome(measures={"needs_review": self.p.flag})


ANALYSES = {
    "zones": Analysis(
        name="zones",
        summary="Divide the tissue.",
        job=f"{__name__}:ZoneJob",
        parameters=ZoneParameters,
        options=AnalysisOptions,
        edits=("compartment",),
        tables={"zones": Table({**OUTLINE, "class_name": Column("string", "The class.")})},
    ),
    "areas": Analysis(
        name="areas",
        summary="Measure the tissue.",
        job=f"{__name__}:AreaJob",
        parameters=RegionParameters,
        options=AnalysisOptions,
        measures=AREA,
    ),
    "registration": Analysis(
        name="registration",
        summary="Shift each section.",
        job=f"{__name__}:ShiftJob",
        parameters=ShiftParameters,
        options=SlideOptions,
        edits=(),
    ),
}


def run_analysis(name, inputs="a.tif", out="out", **options):
    return analyse(ANALYSES[name], inputs, out, {"no_report": True} | options)


def get_areas(results, slide="a"):
    """Return the tissue area in mm² of each region of `slide`."""
    rows = results.regions.query("slide == @slide")
    return dict(zip(rows["region"], rows["tissue_mm2"], strict=True))
