"""Print LazySlide's tile count and CPU seconds for tissue detection and for reading batches.

Arguments: the slide, and the tile's side in pixels, pixel size in µm and minimum tissue fraction.
"""

import sys
import time
from itertools import islice

import lazyslide
import torch
from wsidata import open_wsi

BATCH_SIZE = 32


def measure_slide(path, size, mpp, min_tissue, max_batch_count=None):
    start = time.process_time()
    slide = open_wsi(path, reader="openslide", store=None, attach_thumbnail=False)
    lazyslide.pp.find_tissues(slide)
    mask_end = time.process_time()
    lazyslide.pp.tile_tissues(
        slide, int(size), mpp=float(mpp), background_fraction=1 - float(min_tissue)
    )
    loader = torch.utils.data.DataLoader(slide.ds.tile_images(), batch_size=BATCH_SIZE)
    tile_count = sum(len(batch["image"]) for batch in islice(loader, max_batch_count))
    return tile_count, mask_end - start, time.process_time() - mask_end


torch.set_num_threads(1)
# The first call imports and compiles.
measure_slide(*sys.argv[1:], max_batch_count=1)
print(*measure_slide(*sys.argv[1:]))
