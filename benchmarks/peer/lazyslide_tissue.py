"""Print as JSON the CPU seconds of LazySlide's default tissue detection, and its WKT outline.

The arguments are slides.
"""

import json
import sys
import time

import lazyslide
import torch
from wsidata import open_wsi


def measure_slide(path):
    start = time.process_time()
    slide = open_wsi(path, reader="openslide", store=None, attach_thumbnail=False)
    lazyslide.pp.find_tissues(slide)
    return time.process_time() - start, slide["tissues"].union_all().wkt


def main():
    torch.set_num_threads(1)
    # The first call imports and compiles.
    measure_slide(sys.argv[1])
    print(json.dumps([measure_slide(path) for path in sys.argv[1:]]))


if __name__ == "__main__":
    main()
