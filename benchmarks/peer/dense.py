"""Print the CPU seconds of HistomicsTK's nuclei detection in one image: labels, then total."""

import sys
import time

import histomicstk as htk
import imageio.v3 as imageio
import numpy as np
from histomicstk.cli import utils
from histomicstk.preprocessing import color_deconvolution, color_normalization

rgb = imageio.imread(sys.argv[1])
stain_vectors = htk.preprocessing.color_deconvolution.stain_color_map
matrix = list(
    zip(stain_vectors["hematoxylin"], stain_vectors["eosin"], stain_vectors["null"], strict=True)
)
TILE_SIZE = 1024
start, outline_s = time.process_time(), 0.0
for top, left in np.mgrid[: rgb.shape[0] : TILE_SIZE, : rgb.shape[1] : TILE_SIZE].reshape(2, -1).T:
    tile = rgb[top : top + TILE_SIZE, left : left + TILE_SIZE]
    normalized = color_normalization.reinhard(tile, [8.632, -0.115, 0.0387], [0.575, 0.104, 0.0136])
    hematoxylin = (
        color_deconvolution.color_deconvolution(normalized, np.array(matrix))
        .Stains[..., 0]
        .astype(float)
    )
    labels = htk.segmentation.nuclear.detect_nuclei_kofahi(
        hematoxylin, hematoxylin < 110, 4, 10, 30, 5
    )
    height, width = labels.shape
    tile_info = {
        "gx": 0,
        "gy": 0,
        "gwidth": width,
        "gheight": height,
        "width": width,
        "height": height,
    }
    outline_start = time.process_time()
    utils.create_tile_nuclei_annotations(labels, tile_info, "boundary")
    outline_s += time.process_time() - outline_start
total_s = time.process_time() - start
print(total_s - outline_s, total_s)
