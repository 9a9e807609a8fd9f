"""Tissue masks of real slides, compared with LazySlide's at the defaults of both.

Times include opening the slide, and exclude imports. The slides have no labelled masks, so Dice
measures agreement, not accuracy.
"""

import json

import numpy as np
import shapely

import wsi
from benchmarks.common import (
    DATA,
    KIDNEY,
    PANCREAS,
    SVS,
    measure_cpu_seconds,
    print_row,
    run_peer_script,
)
from wsi.engine import process_settings

SLIDES = (
    PANCREAS,
    SVS,
    KIDNEY,
    DATA / "slides/kidney-cd20-20x.tif",
    DATA / "slides/gut-synaptophysin-20x.tif",
)


def rasterize_outline(outline, slide):
    """Return which cells of the tissue mask of `slide` have their centers in the WKT `outline`."""
    mask, (pixel_height, pixel_width) = slide.tissue.mask, slide.pixel_size
    y, x = (np.indices(mask.cells.shape) + 0.5) * mask.cell_um
    return shapely.contains_xy(shapely.from_wkt(outline), x / pixel_width, y / pixel_height)


def main():
    process_settings.prepare_process()
    print_row("slide", "CPU s", "LazySlide", "times as fast", "mm²", "LazySlide", "Dice")
    peer_results = json.loads(run_peer_script("lazyslide_tissue", *SLIDES))
    for path, (peer_s, outline) in zip(SLIDES, peer_results, strict=True):
        seconds = measure_cpu_seconds(lambda path=path: wsi.open_slide(path).tissue, 2)
        slide = wsi.open_slide(path)
        mask, peer_cells = slide.tissue.mask, rasterize_outline(outline, slide)
        areas = np.sum([mask.cells, peer_cells, mask.cells & peer_cells], (1, 2))
        area, peer_area, shared_area = areas * (mask.cell_um / 1000) ** 2
        dice = 2 * shared_area / (area + peer_area)
        print_row(path.stem, seconds, peer_s, peer_s / seconds, area, peer_area, dice)


if __name__ == "__main__":
    main()
