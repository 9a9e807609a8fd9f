"""Stain normalization of 224 px tiles on one core, compared with torchstain and TIAToolbox.

The peers fit every tile, as their interfaces require. Our time includes the one fit, divided among
all tiles of the slide. They run from `.venv-normalization`, or from the interpreter that
WSI_NORMALIZATION_PYTHON names.
"""

import json
import os
import subprocess

import numpy as np

import wsi
from benchmarks.common import PANCREAS, ROOT, SCRATCH, measure_cpu_seconds, print_row
from wsi.engine import process_settings
from wsi.slides.sampling import fit_slide_normalizer

PEER_PYTHON = os.environ.get("WSI_NORMALIZATION_PYTHON", ROOT / ".venv-normalization/bin/python")
SIZE, SAMPLE_TILE_COUNT = 224, 100


def measure_peers(tiles):
    SCRATCH.mkdir(parents=True, exist_ok=True)
    np.save(path := SCRATCH / "normalization.npy", tiles)
    # The same allocator settings as `prepare_process`, so that no peer pays for page faults.
    settings = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**27)}
    settings |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [PEER_PYTHON, ROOT / "benchmarks/peer/normalize_tiles.py", path]
    return json.loads(subprocess.check_output(command, env=os.environ | settings).splitlines()[-1])


def measure_wsi(slide, method, tiles):
    """Return the CPU seconds of the fit, including its reads, and of normalizing `tiles`."""
    normalizer = fit_slide_normalizer(slide, method)
    return (
        measure_cpu_seconds(lambda: fit_slide_normalizer(slide, method)),
        measure_cpu_seconds(lambda: [normalizer.apply(rgb) for rgb in tiles]),
    )


def main():
    process_settings.prepare_process()
    slide = wsi.open_slide(PANCREAS)
    slide_tile_count = len(slide.tiles(SIZE, 0))
    # The peers fail on tiles without tissue.
    tiles = slide.tiles(SIZE, 0, min_tissue=1)
    tiles = tiles[np.linspace(0, len(tiles) - 1, SAMPLE_TILE_COUNT).astype(int)].to_numpy()
    print_row("method", "peer", "its ms per tile", "ours", "ours without the fit", "times as fast")
    for method, peer_seconds in measure_peers(tiles).items():
        fit_s, apply_s = measure_wsi(slide, method, tiles)
        apply_ms = 1000 * apply_s / len(tiles)
        total_ms = apply_ms + 1000 * fit_s / slide_tile_count
        for name, seconds in peer_seconds.items():
            peer_ms = 1000 * seconds / len(tiles)
            print_row(method, name, peer_ms, total_ms, apply_ms, f"{peer_ms / total_ms:.1f}")


if __name__ == "__main__":
    main()
