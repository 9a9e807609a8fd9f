"""Print as JSON the CPU seconds that torchstain and TIAToolbox take to normalize tiles.

The argument is a .npy file of uint8 (tile, y, x, 3).
"""

import json
import sys
import time

import cv2
import numpy as np
import torch
import torchstain
from tiatoolbox.tools import stainnorm


def create_functions(method, target):
    """Return each peer's function of one uint8 tile, with `target` as the reference."""
    normalizer_type = getattr(torchstain.normalizers, f"{method.title()}Normalizer")
    with_numpy, with_torch = normalizer_type(backend="numpy"), normalizer_type(backend="torch")
    toolbox = stainnorm.get_normalizer(method)
    with_numpy.fit(target)
    with_torch.fit(convert_to_tensor(target))
    toolbox.fit(target)
    options = {"stains": False} if method == "macenko" else {}
    return {
        "torchstain, NumPy": lambda rgb: with_numpy.normalize(rgb, **options),
        "torchstain, PyTorch": lambda rgb: with_torch.normalize(convert_to_tensor(rgb), **options),
        "TIAToolbox": toolbox.transform,
    }


def convert_to_tensor(rgb):
    return torch.from_numpy(rgb).permute(2, 0, 1).contiguous()


def measure_cpu_seconds(function, tiles):
    function(tiles[0].copy())
    start = time.process_time()
    for rgb in tiles.copy():
        function(rgb)
    return time.process_time() - start


torch.set_num_threads(1)
cv2.setNumThreads(1)
tiles = np.load(sys.argv[1])
seconds = {
    method: {
        name: measure_cpu_seconds(function, tiles)
        for name, function in create_functions(method, tiles[0].copy()).items()
    }
    for method in ("macenko", "reinhard")
}
print(json.dumps(seconds))
