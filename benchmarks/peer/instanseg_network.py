"""Print the megapixels per CPU second of InstanSeg's default network, with random weights.

The argument is an RGB image at 0.5 µm per pixel. Overlap between tiles, reading, and the step
from the network's output to instances are omitted, so InstanSeg as a whole is slower.
"""

import sys
import time

import torch
from instanseg.utils.model_loader import build_model_from_dict
from skimage.io import imread

# The defaults of InstanSeg's training script, and its tile size for inference.
SETTINGS = {
    "model_str": "InstanSeg_UNet",
    "layers": [32, 64, 128, 256],
    "norm": "BATCH",
    "dim_in": 3,
    "dim_coords": 2,
    "n_sigma": 2,
    "dim_seeds": 1,
    "multihead": False,
    "cells_and_nuclei": False,
}
TILE_SIZE, REPEATS = 512, 4


@torch.inference_mode()
def main():
    torch.set_num_threads(1)
    network = build_model_from_dict(SETTINGS, random_seed=0).eval()
    rgb = torch.from_numpy(imread(sys.argv[1])[:TILE_SIZE, :TILE_SIZE])
    batch, times = rgb.permute(2, 0, 1)[None].contiguous() / 255, []
    for _ in range(REPEATS):
        start = time.process_time()
        network(batch)
        times.append(time.process_time() - start)
    print(TILE_SIZE**2 / 1e6 / min(times))


if __name__ == "__main__":
    main()
