"""A TMA map, and a small synthetic TMA that is faster to grade than that of real cores."""

import io
from functools import cache
from pathlib import Path

import numpy as np

import wsi
from tests.helpers import save_corrections
from wsi.io.edits import CoreEdit
from wsi.phantoms import canvas
from wsi.phantoms.prostate import assemble_tma, generate_prostate_phantom

MAP_CELLS = np.array(
    [["", "P1", "P2", "P3"], ["P4", "P5", "", "P6"], ["P7", "P8", "P9", "Liver"]], object
)


@cache
def _encode_small_tma():
    core = generate_prostate_phantom("4", (520, 520), 0, round_core=True)
    canvas.save_slide(buffer := io.BytesIO(), assemble_tma([[core] * 3] * 2, 640))
    return buffer.getvalue()


def grade_small_tma():
    """Write tma.tif and map.csv to the working directory, grade them, and return the output."""
    Path("tma.tif").write_bytes(_encode_small_tma())
    Path("map.csv").write_text("P1,P2,P3\nP4,P5,P6\n")
    wsi.grade("tma.tif", "out", tma_map="map.csv", tma_orientation="identity")
    return Path("out").resolve()


def save_core_edit(out, core_name, **changes):
    """Save a change of the `name` or `diameter_px` of a core, and return the core as it was."""
    core = wsi.open_results(out).records[0].cores[core_name]
    center, fields = (core["x"], core["y"]), {"name": core_name, "diameter_px": core["diameter_px"]}
    save_corrections(out, "tma", CoreEdit(was_at=center, at=center, **fields | changes))
    return core
